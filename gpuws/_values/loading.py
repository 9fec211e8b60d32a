"""Putting a value together from its skeleton and the memory of its buffers."""

import bisect
import collections
import pickle
from collections.abc import Callable, Sequence
from typing import IO, Any

import numpy as np

from .._memory.backend import Array
from .._process import identity, uninterrupted
from . import code, collector, nodes
from .adapters import frames, tensors
from .header import TOO_NEW, Header, split
from .reducer import stays_in_place
from .regions import SMALL_BYTES, Region, part_of, place_of
from .steps import FILL, NODE, REGION, STEP_PREFIX, STEPS, Unloadable, apply_state
from .walk import walk


class Builder:
    """The steps that depend on one load."""

    def __init__(self, header: Header, memories: Sequence[Array], alive: list[object | None]) -> None:
        if [memory.nbytes for memory in memories] != header.buffer_sizes:
            raise Unloadable("Its buffers do not match its stored pickle. Declare it again.")
        self.header = header
        self._memories = [*memories, *(np.frombuffer(small, np.uint8).copy() for small in header.small_memories)]
        self.alive = alive
        self.untouched = set(map(identity, alive))
        self.built: dict[int, object] = {}
        self.last_started: object = None  # For the message, if it fails.

    def resolve(self, name: str) -> Any:
        if not name.startswith(STEP_PREFIX):
            module, _, qualname = name.partition(":")
            return code.resolve(module, qualname)
        steps = {**STEPS, NODE.name: self.node, FILL.name: self.fill, REGION.name: self._region}
        if name.removeprefix(STEP_PREFIX) not in steps:
            raise Unloadable(TOO_NEW)
        return steps[name.removeprefix(STEP_PREFIX)]

    def _region(self, position: int) -> Array:
        memory, offset, nbytes = self.header.regions[position]
        return part_of(self._memories[memory], offset, nbytes)

    def node(self, position: int, make: Callable[..., object], arguments: tuple[object, ...]) -> object:
        if self.alive[position] is not None:
            return self.alive[position]
        if position not in self.built:  # Pickle asks twice for an object whose arguments lead back to it.
            self.last_started = arguments[0] if arguments and isinstance(arguments[0], type) else make
            self.built[position] = make(*arguments)
            self.last_started = None
        return self.built[position]

    def fill(self, instance: Any, contents: tuple[Any, ...]) -> None:
        if identity(instance) in self.untouched:
            return
        state, items, pairs, set_state = contents
        self.last_started = type(instance)
        for item in items or ():
            instance.append(item)
        for key, value in pairs or ():
            instance[key] = value
        if state is not None:
            (set_state or apply_state)(instance, state)
        self.last_started = None


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: IO[bytes], builder: Builder) -> None:
        super().__init__(stream)
        self._builder = builder

    def find_class(self, module: str, name: str) -> Any:
        return self._builder.resolve if (module, name) == ("pkgutil", "resolve_name") else code.resolve(module, name)


@collector.paused()
def put_together(skeleton: bytes, memories: Sequence[Array], *, anew: bool = False) -> object:
    """Build the value on `memories`, which are 1-D uint8 arrays with the bytes of its buffers.

    A node that is alive in this process is used as it is. With `anew`, one that has to be rebuilt to lie on
    `memories` is rebuilt, and the new object takes over its id.
    """
    header, stream = split(skeleton)
    alive = [nodes.find(node) if node else None for node in header.nodes]
    if anew:
        misplaced = _misplaced(alive, header, memories)
        alive = [None if identity(node) in misplaced else node for node in alive]
    if header.root_node and (root := alive[header.nodes.index(header.root_node)]) is not None:
        return root
    return load(stream, Builder(header, memories, alive))


def load(stream: IO[bytes], builder: Builder) -> object:
    """Unpickle the value, and give the objects that were built their lasting ids."""
    header = builder.header
    found = [nodes.find(node) for node in header.nodes if node]
    try:
        value = _Unpickler(stream, builder).load()
    except (Unloadable, MemoryError):
        raise
    except Exception as error:
        name = getattr(builder.last_started, "__qualname__", None)
        subject = f"Its {name}" if name else "It"
        raise Unloadable(
            f"{subject} cannot be rebuilt ({type(error).__name__}: {error}). "
            "If a class or library has changed, go back to the version that it was made with."
        ) from None
    with uninterrupted():
        frames.link_shared_memory([*found, *builder.built.values()])
        for position, built in builder.built.items():
            if (node := header.nodes[position]) and type(built).__weakrefoffset__:
                nodes.register(node, built)
    return value


def _misplaced(alive: list[object | None], header: Header, memories: Sequence[Array]) -> set[int]:
    """The identities of the live nodes that lead to memory outside `memories`, and that may be rebuilt."""
    spans = sorted((*_place(*place_of(memory)), memory.nbytes) for memory in memories)
    small = {identity(node) for node in map(nodes.find, header.small_nodes)}
    parents, children = collections.defaultdict(list), {}
    fixed, elsewhere, visited = [], [], []
    for visit, below in walk(alive):
        value, key = visit.value, identity(visit.value)
        visited.append(value)
        children[key] = [identity(child.value) for child in below]
        for child in children[key]:
            parents[child].append(key)
        if stays_in_place(value) or key in small or tensors.keeps_identity(value, nodes.known_id(value) is not None):
            fixed.append(key)
        elif isinstance(value, Region) and not _lies_in(value, spans):
            is_copied = value.nbytes < SMALL_BYTES and value.may_lie_in_skeleton and not nodes.known_id(value.holder)
            elsewhere += [] if is_copied else [key]
    # What a module holds is not rebuilt either, or the module and its other holders would part ways.
    staying = _reachable(fixed, children, set())
    return _reachable(elsewhere, parents, staying) & {identity(node) for node in alive if node is not None}


def _place(address: int, device: int | None) -> tuple[int, int]:
    return -1 if device is None else device, address


def _lies_in(region: Region, spans: list[tuple[int, int, int]]) -> bool:
    device, address = _place(region.address, region.device)
    position = bisect.bisect(spans, (device, address + 1))
    return position > 0 and spans[position - 1][0] == device and address < sum(spans[position - 1][1:])


def _reachable(starts: list[int], edges: dict[int, list[int]], barred: set[int]) -> set[int]:
    reached: set[int] = set()
    while starts:
        key = starts.pop()
        if key not in reached and key not in barred:
            reached.add(key)
            starts += edges.get(key, ())
    return reached
