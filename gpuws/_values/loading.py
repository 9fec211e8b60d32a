"""Putting a value together from its skeleton and the memory of its buffers."""

import bisect
import collections
from collections.abc import Callable, Sequence
from typing import IO, Any, NamedTuple

import numpy as np

from .._memory.backend import Array
from .._process import identity, uninterrupted
from . import code, collector, containers, nodes
from .adapters import frames, tensors
from .containers import Containers
from .header import TOO_NEW, Header, split
from .reducer import stays_in_place
from .regions import SMALL_BYTES, Region, part_of, place_of
from .steps import FILL, NODE, REGION, STEP_PREFIX, STEPS, Unloadable, apply_state
from .unpicklers import Refills, SubstitutingUnpickler, Unpickler
from .walk import walk


class Loaded(NamedTuple):
    value: object
    containers: Containers  # The value's containers keep their ids for as long as this is held.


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
        self.container_ids = header.containers()
        # Live containers, by their index in the memo: those to use as they are, and those to give the stored contents.
        self.shared: dict[int, object] = {}
        self.to_refill: dict[int, object] = {}
        self.refills = Refills()
        self.storages: dict[int, object] = {}  # By the position of the region.
        self._last_region = 0
        self.last_started: object = None  # For the message, if it fails.

    def resolve(self, name: str) -> Any:
        if not name.startswith(STEP_PREFIX):
            module, _, qualname = name.partition(":")
            return code.resolve(module, qualname)
        steps = {**STEPS, NODE.name: self.node, FILL.name: self.fill, REGION.name: self._region}
        steps[tensors.storage_on.name] = self._storage
        if name.removeprefix(STEP_PREFIX) not in steps:
            raise Unloadable(TOO_NEW)
        return steps[name.removeprefix(STEP_PREFIX)]

    def _region(self, position: int) -> Array:
        memory, offset, nbytes = self.header.regions[position]
        self._last_region = position
        return part_of(self._memories[memory], offset, nbytes)

    def _storage(self, memory: Array) -> object:
        storage = self.storages[self._last_region] = tensors.storage_on(memory)
        return storage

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


def put_together(skeleton: bytes, memories: Sequence[Array], *, anew: bool = False) -> object:
    return load_shared(skeleton, memories, anew=anew).value


@collector.paused()
def load_shared(skeleton: bytes, memories: Sequence[Array], *, anew: bool = False) -> Loaded:
    """Build the value on `memories`, which are 1-D uint8 arrays with the bytes of its buffers.

    A node or a container that is alive in this process is used as it is. With `anew`, a node that has to be rebuilt to
    lie on `memories` is rebuilt and takes over its id, and the containers that held the old one get the new one.
    """
    header, stream = split(skeleton)
    alive = [nodes.find(node) if node else None for node in header.nodes]
    ids = header.containers()
    live = containers.find(ids.values())
    misplaced = _misplaced([*alive, *live.values()], header, memories) if anew else set()
    alive = [None if identity(node) in misplaced else node for node in alive]
    if header.root_node and (root := alive[header.nodes.index(header.root_node)]) is not None:
        return Loaded(root, containers.register(live))
    builder = Builder(header, memories, alive)
    for place, key in ids.items() if live else ():
        if key in live and identity(live[key]) not in misplaced:
            builder.shared[place] = live[key]
        elif key in live and containers.can_refill(type(live[key])):
            builder.to_refill[place] = live[key]
    return load(stream, builder)


def _unpickle(stream: IO[bytes], builder: Builder) -> tuple[object, dict[int, object]]:
    """The value, and its containers by id."""
    unpickler: Any
    if builder.shared or builder.to_refill:
        unpickler = SubstitutingUnpickler(stream, builder.resolve, builder.shared, builder.to_refill, builder.refills)
    else:
        unpickler = Unpickler(stream, builder.resolve)
    with builder.refills.undone_on_failure():
        value, memo = unpickler.load(), unpickler.memo.copy()
    return value, {key: memo[place] for place, key in builder.container_ids.items()}


def load(stream: IO[bytes], builder: Builder) -> Loaded:
    """Unpickle the value, and give the objects that were built their lasting ids."""
    header = builder.header
    found = [nodes.find(node) for node in header.nodes if node]
    try:
        value, by_id = _unpickle(stream, builder)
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
        for position, node in header.storages:
            # A storage with no users was made for a tensor that is alive, and that has stayed on its own.
            if position in builder.storages and tensors.count_users(builder.storages[position]):
                nodes.register(node, builder.storages[position])
        return Loaded(value, containers.register(by_id))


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
