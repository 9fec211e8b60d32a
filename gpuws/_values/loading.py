"""Putting a value together from its skeleton and the memory of its buffers."""

import bisect
import collections
import contextlib
import copy
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, Any, ClassVar, NamedTuple

import numpy as np

from .._memory.backend import Array
from .._process import gc_disabled, identity, uninterrupted
from . import code, object_ids
from .adapters import tables, tensors
from .header import TOO_NEW, Header, split
from .object_ids import Containers
from .pickling import (
    FILL,
    NODE,
    REBUILDER_PREFIX,
    REBUILDERS,
    REGION,
    TENSOR,
    Slot,
    Unloadable,
    apply_state,
    own_attributes,
    slots_of,
)
from .reducer import stays_in_place, walk
from .regions import SMALL_BYTES, Region, part_of, place_of


class Loaded(NamedTuple):
    value: object
    containers: Containers  # The value's containers keep their ids for as long as this is held.


class Builder:
    """The rebuilders that depend on one load."""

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
        if not name.startswith(REBUILDER_PREFIX):
            module, _, qualname = name.partition(":")
            return code.resolve(module, qualname)
        rebuilders: dict[str, Any] = {
            **REBUILDERS,
            NODE.name: self.node,
            FILL.name: self.fill,
            REGION.name: self._region,
            TENSOR.name: self._tensor,
            tensors.storage_on.name: self._storage,
        }
        if name.removeprefix(REBUILDER_PREFIX) not in rebuilders:
            raise Unloadable(TOO_NEW)
        return rebuilders[name.removeprefix(REBUILDER_PREFIX)]

    def _region(self, position: int) -> Array:
        memory, offset, nbytes = self.header.regions[position]
        self._last_region = position
        return part_of(self._memories[memory], offset, nbytes)

    def _storage(self, memory: Array, is_resizable: bool = True) -> object:
        """Pickle asks for a storage's region just before this."""
        if self._last_region not in self.storages:
            self.storages[self._last_region] = tensors.storage_on(memory, is_resizable)
        return self.storages[self._last_region]

    def _tensor(self, position: int, region: int, form: tuple[Any, ...]) -> object:
        if self.alive[position] is not None:
            return self.alive[position]
        is_resizable, kind, requires_grad, *geometry = form
        storage = self._storage(self._region(region), is_resizable)
        return self.node(position, tensors.dense_tensor, (kind, requires_grad, storage, *geometry))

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


@gc_disabled()
def load_shared(skeleton: bytes, memories: Sequence[Array], *, anew: bool = False) -> Loaded:
    """Build the value on `memories`, which are 1-D uint8 arrays with the bytes of its buffers.

    A node or a container that is alive in this process is used as it is. With `anew`, a node that has to be rebuilt to
    lie on `memories` is rebuilt and takes over its id, and the containers that held the old one get the new one.
    """
    header, stream = split(skeleton)
    alive = [object_ids.find(node) if node else None for node in header.nodes]
    ids = header.containers()
    live = object_ids.find_containers(ids.values())
    misplaced = _misplaced([*alive, *live.values()], header, memories) if anew else set()
    alive = [None if identity(node) in misplaced else node for node in alive]
    if header.root_node and (root := alive[header.nodes.index(header.root_node)]) is not None:
        return Loaded(root, object_ids.register_containers(live))
    builder = Builder(header, memories, alive)
    for place, key in ids.items() if live else ():
        if key in live and identity(live[key]) not in misplaced:
            builder.shared[place] = live[key]
        elif key in live and object_ids.can_refill(type(live[key])):
            builder.to_refill[place] = live[key]
    return load(stream, builder)


def unpickle(stream: IO[bytes], builder: Builder) -> tuple[object, dict[int, object]]:
    """The value, and its containers by id."""
    unpickler: Any
    if builder.shared or builder.to_refill:
        unpickler = SubstitutingUnpickler(stream, builder.resolve, builder.shared, builder.to_refill, builder.refills)
    else:
        unpickler = Unpickler(stream, builder.resolve)
    try:
        with builder.refills.undone_on_failure():
            value, memo = unpickler.load(), unpickler.memo.copy()
    except (Unloadable, MemoryError):
        raise
    except Exception as error:
        name = getattr(builder.last_started, "__qualname__", None)
        subject = f"Its {name}" if name else "It"
        raise Unloadable(
            f"{subject} cannot be rebuilt ({type(error).__name__}: {error}). "
            "If a class or library has changed, go back to the version that it was made with."
        ) from None
    return value, {key: memo[place] for place, key in builder.container_ids.items()}


def load(stream: IO[bytes], builder: Builder) -> Loaded:
    """Unpickle the value, and give the objects that were built their lasting ids."""
    header = builder.header
    found = [object_ids.find(node) for node in header.nodes if node]
    value, by_id = unpickle(stream, builder)
    with uninterrupted():
        tables.link_shared_memory([*found, *builder.built.values()])
        for position, built in builder.built.items():
            if (node := header.nodes[position]) and type(built).__weakrefoffset__:
                object_ids.register(node, built)
        for position, node in header.storages:
            # A storage with no users was made for a tensor that is alive, and that has stayed on its own.
            if position in builder.storages and tensors.count_users(builder.storages[position]):
                object_ids.register(node, builder.storages[position])
        return Loaded(value, object_ids.register_containers(by_id))


def _misplaced(alive: list[object | None], header: Header, memories: Sequence[Array]) -> set[int]:
    """The identities of the live nodes that lead to memory outside `memories`, and that may be rebuilt."""
    spans = sorted((*_place(*place_of(memory)), memory.nbytes) for memory in memories)
    small = {identity(node) for node in map(object_ids.find, header.small_nodes)}
    parents, children = collections.defaultdict(list), {}
    fixed, elsewhere, visited = [], [], []
    for visit, below in walk(alive):
        value, key = visit.value, identity(visit.value)
        visited.append(value)
        children[key] = [identity(child.value) for child in below]
        for child in children[key]:
            parents[child].append(key)
        if (
            stays_in_place(value)
            or key in small
            or tensors.keeps_identity(value, object_ids.known_id(value) is not None)
        ):
            fixed.append(key)
        elif isinstance(value, Region) and not _lies_in(value, spans):
            is_copied = (
                value.nbytes < SMALL_BYTES and value.may_lie_in_skeleton and not object_ids.known_id(value.holder)
            )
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


Resolve = Callable[[str], Any]


def _find_class(resolve: Resolve, module: str, name: str) -> Any:
    return resolve if (module, name) == ("pkgutil", "resolve_name") else code.resolve(module, name)


class Unpickler(pickle.Unpickler):
    def __init__(self, stream: IO[bytes], resolve: Resolve) -> None:
        super().__init__(stream)
        self._resolve = resolve

    def find_class(self, module: str, name: str) -> Any:
        return _find_class(self._resolve, module, name)


class Refills:
    """Empties live objects so that a load can fill them, and gives them back what they had if the load fails."""

    def __init__(self) -> None:
        self._earlier: list[tuple[Any, Any, dict[str, Any]]] = []

    def empty(self, live: Any) -> dict[str, Any]:
        """Return the attributes that it had."""
        items = copy.copy(live) if object_ids.is_built_in(live) else list(slots_of(live))
        attributes = dict(own_attributes(live) or {})
        self._earlier.append((live, items, attributes))
        _clear(live)
        return attributes

    @contextlib.contextmanager
    def undone_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            for live, items, attributes in self._earlier:
                _clear(live)
                _put_back(live, items, attributes)
            raise
        finally:
            self._earlier.clear()


def _clear(live: Any) -> None:
    if attributes := own_attributes(live):
        attributes.clear()
    if object_ids.is_built_in(live):
        live.clear()
        return
    for base in (collections.OrderedDict, dict, list):
        if issubclass(type(live), base):
            base.clear(live)
    for member, _ in list(slots_of(live)):
        member.__delete__(live)


def _put_back(live: Any, items: Any, attributes: dict[str, Any]) -> None:
    if attributes:
        vars(live).update(attributes)
    if object_ids.is_built_in(live):
        (live.update if isinstance(live, dict | set) else live.extend)(items)
        return
    for key, value in items:
        if type(key) is int and isinstance(live, list):
            list.append(live, value)
        elif isinstance(live, collections.OrderedDict):
            collections.OrderedDict.__setitem__(live, key, value)
        else:
            Slot(live, key).put(value)


def _unless_shared(opcode: bytes, operands: int | None) -> Callable[[Any], None]:
    """An instruction that fills an object. None stands for all the operands since the last mark."""
    run = pickle._Unpickler.dispatch[opcode[0]]

    def fill(self: Any) -> None:
        target = self.metastack[-1][-1] if operands is None else self.stack[-1 - operands]
        if identity(target) not in self.untouched:
            run(self)
        elif operands is None:
            self.pop_mark()
        else:
            del self.stack[-operands:]

    return fill


class SubstitutingUnpickler(pickle._Unpickler):
    """Pickle notes each container in its memo as soon as it has made it, which is the moment to swap it.

    Only the unpickler that is written in Python lets one step in there. It is ten times slower, so it is used only if
    some container is alive. `shared` ones are used as they are, and those `to_refill` get the stored contents.
    """

    stack: list[Any]
    memo: dict[int, Any]

    def __init__(
        self,
        stream: IO[bytes],
        resolve: Resolve,
        shared: Mapping[int, Any],
        to_refill: Mapping[int, Any],
        refills: Refills,
    ) -> None:
        super().__init__(stream)
        self._resolve, self._shared, self._to_refill, self._refills = resolve, shared, to_refill, refills
        self.untouched = set(map(identity, shared.values()))

    def find_class(self, module: str, name: str) -> Any:
        return _find_class(self._resolve, module, name)

    def _memoize(self) -> None:
        place, made = len(self.memo), self.stack[-1]
        if place in self._shared:
            made = self._shared[place]
        elif place in self._to_refill and type(live := self._to_refill[place]) is type(made):
            self._refills.empty(live)
            if type(live) is bytearray:  # It is made with its contents.
                live += made
            made = live
        self.memo[place] = self.stack[-1] = made

    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = {
        **pickle._Unpickler.dispatch,
        pickle.MEMOIZE[0]: _memoize,
        pickle.APPEND[0]: _unless_shared(pickle.APPEND, 1),
        pickle.BUILD[0]: _unless_shared(pickle.BUILD, 1),
        pickle.SETITEM[0]: _unless_shared(pickle.SETITEM, 2),
        pickle.APPENDS[0]: _unless_shared(pickle.APPENDS, None),
        pickle.SETITEMS[0]: _unless_shared(pickle.SETITEMS, None),
        pickle.ADDITEMS[0]: _unless_shared(pickle.ADDITEMS, None),
    }
