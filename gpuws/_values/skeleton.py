"""Taking a value apart into buffers, which are its large memory, and a skeleton, which is the pickle of the rest."""

import io
import pickle
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np

from .. import _origins as origins
from .._process import gc_disabled, identity
from . import code, object_ids
from .adapters import arrays, modules, tensors
from .adapters.arrays import ArrayRegion
from .adapters.tensors import StorageRegion
from .buffers import Buffer, merge
from .header import Header, join
from .loading import load_shared, put_together
from .members import Members, drop_temporaries, of_kinds, other_references
from .object_ids import Containers
from .pickling import FILL, NODE, PROTOCOL, REGION, TENSOR, Unloadable, Unstorable, in_full
from .reducer import SCALARS, Reducer, Rules, walk
from .regions import SMALL_BYTES, Region
from .trial import NotWhole, Trial

__all__ = ["Parts", "Unloadable", "Unstorable", "load_shared", "put_together", "take_apart"]

_IMMUTABLE = SCALARS | {tuple, frozenset}


class _Pickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream, PROTOCOL)
        self.reducer = Reducer()
        self.trial = Trial()
        self.regions: list[Region] = []
        self.nodes: dict[int, tuple[int, weakref.ref[object]]] = {}
        self.writable_files: set[str] = set()
        self.globals: set[int] = set()  # The identities of what is stored by name, as `torch.float32` is.
        self.latest = 0  # The identity of the object that a failure is about.
        self._positions: dict[int, int] = {}  # Of the regions, by the identities of their holders.
        self._forms: dict[tuple[Any, ...], tuple[Any, ...]] = {}

    def reducer_override(self, value: Any) -> Any:
        if issubclass(type(value), Region):
            return REGION, (self._region_position(value),)
        self.latest = identity(value)
        reduce, nature, needs_trial = self.reducer.rules[type(value)]
        reduction = reduce(value, self.reducer)
        if isinstance(reduction, str):
            self.globals.add(self.latest)
        elif needs_trial:
            reduction = self.trial.completed(value, reduction)
        if nature != "node" or isinstance(reduction, str):
            return reduction
        position, _ = self.nodes.setdefault(self.latest, (len(self.nodes), weakref.ref(value)))
        make, arguments, state, items, pairs, set_state = in_full(reduction)
        head: tuple[Any, ...] = NODE, (position, make, arguments)
        if make is tensors.dense_tensor and (region := tensors.region_of(arguments[2])).nbytes:
            # Most of a model is such tensors, and many of them differ only in their memory, so they have a short form.
            form = (region.holder.resizable(), *arguments[:2], *arguments[3:])
            head = TENSOR, (position, self._region_position(region), self._forms.setdefault(form, form))
        elif file := arrays.file_written_through(make, arguments):
            self.writable_files.add(file)
        if state is None and not items and not pairs:
            return head
        return *head, (state, items, pairs, set_state), None, None, FILL

    def _region_position(self, region: Region) -> int:
        position = self._positions.setdefault(identity(region.holder), len(self.regions))
        if position == len(self.regions):
            self.regions.append(region)
        return position


class Parts:
    """A value taken apart. It keeps the value's objects alive, and is freed as soon as it is dropped."""

    def __init__(
        self,
        header: Header,
        body: bytes,
        buffers: list[Buffer],
        members: Members,
        containers: Containers,
        left_out: list[str],
        definitions: frozenset[tuple[str, str]],
    ) -> None:
        self.skeleton = join(header, body)
        self.buffers = buffers
        self.containers = containers
        self.left_out = left_out  # The paths of hooks and wrapped methods that could not be pickled.
        self.nodes = frozenset(filter(None, header.nodes))
        self.root_node = header.root_node
        self.definitions = definitions  # The user's classes that have instances here, and the named functions.
        self._members = members

    @property
    def identities(self) -> frozenset[int]:
        """Those of the mutable objects that belong to the value."""
        return self._members.identities

    def writable_arrays(self, is_read_only: Callable[[int], object]) -> set[str]:
        """The ids of the NumPy and CuPy arrays, of any size, that may take other values in place."""
        regions = (r for r in self._members.regions if isinstance(r, ArrayRegion) and not is_read_only(r.address))
        return set(filter(None, (object_ids.known_id(r.holder) for r in regions if self._members.is_writable(r))))

    def clear_gradients(self) -> None:
        if self._members.tensors:
            tensors.clear_gradients(self._members.tensors)

    @property
    def parameters(self) -> list[tuple[str, bool]]:
        """The node id and `requires_grad` of each parameter, and of each other tensor that gathers a gradient."""
        if not self._members.tensors:
            return []
        with tensors.without_overrides():
            chosen = [t for t in self._members.tensors if tensors.is_parameter(t) or tensors.wants_gradient(t)]
            return [(object_ids.id_of(tensor), tensor.requires_grad) for tensor in chosen]


@gc_disabled()
def take_apart(value: object, label: str, is_held: Callable[[int], bool] = lambda address: False) -> Parts:
    """Neither reads a buffer nor changes the value. `label` is the name of its variable.

    A small host array lies in the skeleton, unless `is_held` says that its address is in the workspace, or another
    value has a view of the same array.
    """
    stream = io.BytesIO()
    pickler = _dump(value, label, stream)
    regions, links, rules = pickler.regions, list(pickler.nodes.values()), pickler.reducer.rules
    left_out = _paths_of(pickler.reducer.left_out, value, label)
    objects, places_in_memo = _mutable_objects(pickler)
    writable_files = tuple(sorted(pickler.writable_files))
    del pickler
    definitions = _definitions(objects, rules)
    holders = {identity(region.holder) for region in regions}
    objects = of_kinds(objects, lambda kind: rules[kind].nature != "constant")
    objects = [item for item in objects if identity(item) not in holders] if holders else objects
    drop_temporaries(objects)
    unheld, temporary = _made_by_pickling(regions)
    survivors = (link() for _, link in links)
    ids = [None if node is None or identity(node) in unheld else object_ids.id_of(node) for node in survivors]

    members = Members(value, label, objects, regions)
    table = object_ids.name_containers(label, members.plain_containers(rules))
    table.root = weakref.ref(value) if type(value).__weakrefoffset__ else None
    widened = _shared_with_others(regions, temporary, is_held, table)
    members.bases = table.bases
    buffers, small = list[Buffer](), list[Buffer]()
    for buffer in merge(members, widened, temporary):
        is_small = _lies_in_skeleton(buffer, is_held) and widened.keys().isdisjoint(buffer.positions)
        (small if is_small else buffers).append(buffer)
    places = [(0, 0, 0)] * len(regions)
    for number, buffer in enumerate(buffers + small):
        buffer.number = number
        for position in buffer.positions:
            places[position] = (number, regions[position].address - buffer.address, regions[position].nbytes)
    header = Header(
        nodes=ids,
        regions=places,
        buffer_sizes=[buffer.nbytes for buffer in buffers],
        small_memories=[buffer.as_bytes().tobytes() for buffer in small],
        small_nodes=[node for buffer in small for r in buffer.regions() if (node := object_ids.known_id(r.holder))],
        root_node=object_ids.known_id(value),
        writable_files=writable_files,
        storages=tuple(
            (position, object_ids.id_of(region.holder))
            for position, region in enumerate(regions)
            if isinstance(region, StorageRegion) and position not in temporary
        ),
    ).with_containers(list(map(places_in_memo.__getitem__, table.ids)), list(table.by_id))
    return Parts(header, stream.getvalue(), buffers, members, table, left_out, definitions)


def _mutable_objects(pickler: _Pickler) -> tuple[list[Any], dict[int, int]]:
    """Those that were pickled, in that order, and the index in the memo of each, by its identity.

    A global is no part of the value, so two values that refer to one do not belong together.
    """
    by_place = {
        place: item
        for place, item in pickler.memo.copy().values()
        if type(item) not in _IMMUTABLE and identity(item) not in pickler.globals
    }
    places = sorted(by_place)
    objects = list(map(by_place.__getitem__, places))
    return objects, dict(zip(map(identity, objects), places, strict=True))


def _shared_with_others(
    regions: list[Region], temporary: set[int], is_held: Callable[[int], bool], table: Containers
) -> dict[int, tuple[int, int]]:
    """The whole arrays under the regions that lie outside the workspace, in arrays of which other values have views.

    Each value then takes the whole array for its buffer. So they all get one copy, and come back as views of that.
    """
    wholes = {
        p: region.whole() for p, region in enumerate(regions) if p not in temporary and not is_held(region.address)
    }
    table.set_bases({address for address, _ in wholes.values()})
    return {position: whole for position, whole in wholes.items() if whole[0] in table.shared_bases}


def _dump(value: object, label: str, stream: io.BytesIO) -> _Pickler:
    pickler = _Pickler(stream)
    try:
        pickler.dump(value)
        if pickler.trial.run():
            stream.truncate(stream.seek(0))
            pickler = _Pickler(stream)
            pickler.dump(value)
        return pickler
    except NotWhole as error:
        refusal = _find_fault(value, label, error.identity, str(error))
    except MemoryError:
        raise
    except RecursionError:
        remedy = "Hold its parts in a flat list or dict, and let them refer to each other by index."
        refusal = f"{label} is nested too deeply to be stored. {remedy}", label
    except Exception as error:
        refusal = _find_fault(value, label, pickler.latest, str(error))
    del pickler
    raise Unstorable(*refusal)


def _find_fault(value: object, label: str, latest: int, cause: str) -> tuple[str, str]:
    """The message and path for the nearest part that cannot be reduced, or else for where pickle stopped."""
    path, kind = label, type(value)
    for visit, _ in walk(value):
        if visit.error or identity(visit.value) == latest:
            path, kind, cause = visit.path(label), type(visit.value), visit.error or cause
            if visit.error:
                break
    remedy = "Make it again when it is needed" if path == label else "Remove it, or leave it out in __getstate__"
    if modules.is_trainer(value):
        remedy = "Keep only its model, and train in a %%gpu resume cell with gpuws.resume(trainer) as the checkpoint"
    return f"{path} is a {kind.__name__}, which cannot be stored ({' '.join(cause.split()):.200}). {remedy}.", path


def _paths_of(left_out: list[tuple[object, str]], value: object, label: str) -> list[str]:
    paths = dict.fromkeys((identity(owner) for owner, _ in left_out), label)
    unfound = set(paths)
    for visit, _ in walk(value) if unfound - {identity(value)} else ():
        if identity(visit.value) in unfound:
            paths[identity(visit.value)] = visit.path(label)
            unfound.remove(identity(visit.value))
            if not unfound:
                break
    return list(dict.fromkeys(f"{paths[identity(owner)]}.{attribute}" for owner, attribute in left_out))


def _definitions(objects: list[Any], rules: Rules) -> frozenset[tuple[str, str]]:
    kinds: list[Any] = [
        kind.__base__ if modules.is_parametrized(kind) else kind for kind in rules if not issubclass(kind, type)
    ]
    functions = of_kinds(objects, lambda kind: kind is FunctionType)
    own = (item for item in [*kinds, *functions] if not origins.is_library_module(item.__module__))
    return frozenset((item.__module__, item.__qualname__) for item in own if code.current_version(item) is not None)


def _made_by_pickling(regions: list[Region]) -> tuple[set[int], set[int]]:
    """The identities of the arrays that only their regions hold, and the positions of the temporary regions."""
    counts = other_references([region.holder for region in regions])
    unheld, temporary = set(), set()
    for position, (region, count) in enumerate(zip(regions, counts, strict=True)):
        if isinstance(region, StorageRegion):
            if not tensors.count_users(region.holder) and count == 1:
                temporary.add(position)
        elif count == 1:
            unheld.add(identity(region.holder))
            if isinstance(region, ArrayRegion) and not _views_lasting_array(region.holder):
                temporary.add(position)
    return unheld, temporary


def _views_lasting_array(array: Any) -> bool:
    """A view of anything but an array shows the inside of a compiled object, which copies it on loading."""
    bases = [array.base]
    is_array = isinstance(bases[0], np.ndarray) or type(bases[0]) is type(array)
    return is_array and other_references(bases)[0] > 1


def _lies_in_skeleton(buffer: Buffer, is_held: Callable[[int], bool]) -> bool:
    if buffer.device is not None or buffer.nbytes >= SMALL_BYTES:
        return False
    return all(region.may_lie_in_skeleton for region in buffer.regions()) and not is_held(buffer.address)
