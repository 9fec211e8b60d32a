"""The live objects of a value that was taken apart, and what they say about who holds its memory."""

import collections
import functools
import gc
import itertools
import sys
from collections.abc import Callable, Iterable
from types import FunctionType, ModuleType
from typing import Any, Literal

import numpy as np

from .._memory import system
from .._memory.backend import Array
from .._process import gc_disabled, identity
from . import object_ids
from .adapters import arrays, modules, tables, tensors
from .adapters.arrays import ArrayRegion
from .adapters.tensors import StorageRegion
from .pickling import Slot, own_attributes, slots_of
from .reducer import SCALARS, Rules, stays_in_place, walk
from .regions import Region, place_of

Role = Literal["parameter", "buffer", "optimizer state", "data"]

_IMMUTABLE = (tuple, frozenset, slice, str, int, float, bytes)  # A subclass has to be made with its contents.


def of_kinds(objects: list[Any], test: Callable[[type], object]) -> list[Any]:
    """The objects whose type passes a test. There may be a great many, so the loops run in C."""
    kinds = set(filter(test, set(map(type, objects))))
    return list(itertools.compress(objects, map(kinds.__contains__, map(type, objects)))) if kinds else []


class Members:
    """Arrays are held by their regions alone, so that each is let go as soon as it has moved."""

    def __init__(self, root: object, label: str, objects: list[Any], regions: list[Region]) -> None:
        self.root, self.label = root, label
        self.objects = objects  # The mutable ones, other than arrays.
        self.regions = regions
        self.bases: set[int] = set()  # The addresses of the arrays outside the workspace that it has views of.

    @functools.cached_property
    def _attribute_tables(self) -> list[Any]:
        instances = of_kinds(self.objects, lambda kind: kind.__dictoffset__)
        owners = itertools.chain(instances, (r.holder for r in self.regions if isinstance(r, ArrayRegion)))
        return [table for table in map(own_attributes, owners) if table is not None]

    @functools.cached_property
    def _containers(self) -> dict[int, Any]:
        items = [*self.objects, *self._attribute_tables]
        return dict(zip(map(identity, items), items, strict=True))

    @functools.cached_property
    def identities(self) -> frozenset[int]:
        holders = (r.holder for r in self.regions if not isinstance(r, StorageRegion) and object_ids.known_id(r.holder))
        attributes = (value for owner in self._torch_owners for value in vars(owner).values())
        hook_tables = (value for value in attributes if type(value) is collections.OrderedDict)
        return frozenset(itertools.chain(self._containers, map(identity, itertools.chain(holders, hook_tables))))

    @functools.cached_property
    def _torch_owners(self) -> list[Any]:
        return of_kinds(self.objects, lambda kind: modules.is_module_type(kind) or modules.is_optimizer_type(kind))

    @functools.cached_property
    def _inside_tables(self) -> set[int]:
        """What pandas' objects hold. A table is always built anew, and its lazy copies count on these not changing."""
        level, found = of_kinds(self.objects, tables.is_pandas_type), set[int]()
        known = {*self._containers, *(identity(region.holder) for region in self.regions)} if level else set()
        while level:
            found.update(map(identity, level))
            below = {identity(item): item for item in (*gc.get_referents(*level), *map(own_attributes, level))}
            level = [item for key, item in below.items() if key not in found and (key in known or type(item) is tuple)]
        return found

    def plain_containers(self, rules: Rules) -> list[Any]:
        """The objects that need a table of containers to have an id, and that another value could hold too."""
        parts = of_kinds(self.objects, lambda kind: rules[kind].nature == "part" and not issubclass(kind, _IMMUTABLE))
        private = set(map(identity, self._attribute_tables))
        private.update(identity(table) for owner in self._torch_owners for table in modules.own_tables(owner))
        private |= self._inside_tables
        return [item for item in parts if identity(item) not in private] if private else parts

    @functools.cached_property
    def tensors(self) -> list[Any]:
        return of_kinds(self.objects, tensors.is_tensor_type)

    @functools.cached_property
    def _tensors_by_storage(self) -> dict[int, list[Any]]:
        """A view keeps its base alive, and the base keeps the memory, so bases count as members."""
        found: dict[int, dict[int, Any]] = collections.defaultdict(dict)
        with tensors.without_overrides():
            for member in self.tensors:
                for tensor in (member, member._base):
                    if tensor is not None and tensors.is_dense(tensor):
                        found[tensor.untyped_storage()._cdata][identity(tensor)] = tensor
        return {storage: list(users.values()) for storage, users in found.items()}

    def tensors_on(self, region: Region) -> list[Any]:
        return self._tensors_by_storage.get(region.holder._cdata, []) if isinstance(region, StorageRegion) else []

    @functools.cached_property
    def _roles(self) -> dict[int, Role]:
        roles: dict[int, Role] = {}
        for owner in self._torch_owners:
            attributes = vars(owner)
            roles |= dict.fromkeys(map(identity, attributes.get("_buffers", {}).values()), "buffer")
            for state in attributes.get("state", {}).values() if modules.is_optimizer(owner) else ():
                values = state.values() if isinstance(state, dict) else [state]
                items = (item for value in values for item in (value if type(value) is list else [value]))
                roles |= dict.fromkeys(map(identity, items), "optimizer state")
        return roles

    def role_of(self, regions: Iterable[Region]) -> Role:
        users = [tensor for region in regions for tensor in self.tensors_on(region)]
        if any(map(tensors.is_parameter, users)):
            return "parameter"
        return next((self._roles[key] for key in map(identity, users) if key in self._roles), "data")

    @functools.cached_property
    @gc_disabled()
    def paths(self) -> dict[tuple[int | None, int], str]:
        """The path, without the label, of the first region at each device and address."""
        found: dict[tuple[int | None, int], str] = {}
        taken: collections.Counter[str] = collections.Counter()
        for visit, _ in walk(self.root):
            region = visit.value
            if isinstance(region, Region) and (region.device, region.address) not in found:
                path = visit.path("").removeprefix(".") or self.label
                taken[path] += 1
                found[region.device, region.address] = path if taken[path] == 1 else f"{path}#{taken[path]}"
        return found

    @functools.cached_property
    def _slots(self) -> dict[int, list[Slot]]:
        found: dict[int, list[Slot]] = {identity(r.holder): [] for r in self.regions if isinstance(r, ArrayRegion)}
        for parent in self._containers.values():
            for key, value in slots_of(parent):
                if identity(value) in found:
                    found[identity(value)].append(Slot(parent, key))
        return found

    @functools.cached_property
    def _replaceable(self) -> set[int]:
        """The arrays for which every reference, to them or to what holds their memory, is accounted for."""
        expected = collections.Counter({key: len(slots) for key, slots in self._slots.items()})
        expected.update(identity(region.holder) for region in self.regions)
        return private_arrays([r.holder for r in self.regions if isinstance(r, ArrayRegion)], expected)

    @functools.cached_property
    @gc_disabled()
    def _rebuildable(self) -> set[int]:
        """The arrays that only such parts of the value reach as are built anew with it."""
        expected, found = references_within(self.root)
        reached = set(expected) | {identity(self.root)}
        expected.update(identity(region.holder) for region in self.regions)
        expected[identity(self.root)] += 2  # This object's reference, and the caller's.
        found += [region.holder for region in self.regions if isinstance(region, ArrayRegion)]
        private = private_arrays(found, expected)
        immutable = (r.holder for r in self.regions if r.is_rebuilt_to_move)
        return private | {key for key in map(identity, immutable) if key in reached or not self._torch_owners}

    def is_writable(self, region: Region) -> bool:
        """Whether a region's memory may be overwritten in place.

        That of an array inside a table or a compiled object may not, as that may count on its never changing.
        """
        if not isinstance(region, ArrayRegion):
            return bool(self.tensors_on(region))
        array = region.holder
        is_plainly_held = array is self.root or bool(self._slots.get(identity(array)))
        is_writable = region.device is not None or array.flags.writeable
        return is_plainly_held and is_writable and identity(array) not in self._inside_tables

    def can_rebuild(self, region: Region) -> bool:
        return identity(region.holder) in self._rebuildable

    @functools.cached_property
    def _private_file_mappings(self) -> list[range]:
        """Where safetensors and `torch.load(mmap=True)` leave weights. No write to these reaches anyone else."""
        mappings = system.load_psutil().Process().memory_maps(grouped=False)
        spans = (m.addr.split("-") for m in mappings if m.perms.endswith("p") and m.path.startswith("/"))
        return [range(int(start, 16), int(end, 16)) for start, end in spans]

    def can_move(self, region: Region) -> bool:
        if isinstance(region, ArrayRegion):
            return identity(region.holder) in self._replaceable
        users = self.tensors_on(region)
        if not users or tensors.count_users(region.holder) != len(users) or tensors.is_pinned(users[0]):
            return False
        if not tensors.is_borrowed(region.holder):
            return True
        return region.device is None and any(region.address in span for span in self._private_file_mappings)

    def move(self, index: int, memory: Array) -> None:
        """Put the users of one region on `memory`. The old region lives on only in views that were taken of it."""
        region = self.regions[index]
        address, device = place_of(memory)
        self.bases.discard(region.whole()[0])
        if isinstance(region, ArrayRegion):
            holder = region.twin_on(memory)
            slots = self._slots[identity(holder)] = self._slots.pop(identity(region.holder))
            self._replaceable.discard(identity(region.holder))
            for slot in slots:
                slot.put(holder)
            vars(self).pop("identities", None)
        else:
            holder = tensors.storage_on(memory, region.holder.resizable())
            users = self._tensors_by_storage[holder._cdata] = self._tensors_by_storage.pop(region.holder._cdata)
            tensors.point_at(users, holder)
        if node := object_ids.known_id(region.holder):
            object_ids.register(node, holder)
        if "paths" in vars(self) and (path := self.paths.get((region.device, region.address))):
            self.paths[device, address] = path
        self.regions[index] = type(region)(holder, address, region.nbytes, device)


def other_references(objects: list[Any]) -> list[int]:
    """How many references each object has besides the one from this list."""
    return [count - 2 for count in map(sys.getrefcount, objects)]


def drop_temporaries(objects: list[Any]) -> None:
    """Take from the list what nothing else holds, which is what pickling made."""
    while not all(counts := other_references(objects)):
        objects[:] = itertools.compress(objects, counts)


def private_arrays(candidates: list[Any], expected: collections.Counter[int]) -> set[int]:
    """The identities of the arrays that have only the expected references, as has all that holds their memory.

    It empties `candidates`, whose own references would count otherwise.
    """
    keys = set(map(identity, candidates))
    links, supports = _links_under(candidates)
    expected = expected + collections.Counter(key for below in supports.values() for key in below or ())
    counts = dict(zip(map(identity, links), other_references(links), strict=True))

    def is_private(key: int) -> bool:
        below = supports[key]
        return counts[key] == expected[key] and below is not None and all(map(is_private, below))

    return set(filter(is_private, keys))


def _links_under(holders: list[Any]) -> tuple[list[Any], dict[int, list[int] | None]]:
    """The arrays and all that they hold their memory through, with the identities of what each holds directly."""
    links, supports = [], {}
    while holders:
        link = holders.pop()
        if identity(link) not in supports:
            below = arrays.supports_of(link)
            supports[identity(link)] = None if below is None else list(map(identity, below))
            links.append(link)
            holders += below or ()
    return links, supports


def references_within(root: object) -> tuple[collections.Counter[int], list[Any]]:
    """How often each object is referred to by the parts of a value that can be built anew, and the arrays among those.

    A tuple that is also held from outside would go on showing the old arrays, so its references do not count.
    """
    counts, found, tuples = _count_references(root)
    for items, count in zip(tuples, other_references(tuples), strict=True):
        if items is not root and count > counts[identity(items)]:
            counts.subtract(map(identity, items))
    return counts, found


def _count_references(root: object) -> tuple[collections.Counter[int], list[Any], list[Any]]:
    array_types = (np.ndarray, getattr(sys.modules.get("cupy"), "ndarray", np.ndarray))
    counts: collections.Counter[int] = collections.Counter()
    found, tuples, pending = [], [], [root]
    while pending:
        item = pending.pop()
        kind, referents = type(item), list[Any]()
        if issubclass(kind, array_types):
            found.append(item)
            referents = [own_attributes(item)]
        elif not issubclass(kind, type | ModuleType | FunctionType) and not stays_in_place(item):
            tuples += [item] if issubclass(kind, tuple) else []
            referents = gc.get_referents(item)
        for referent in _without_scalars(referents):
            counts[identity(referent)] += 1
            if counts[identity(referent)] == 1 and referent is not root:
                pending.append(referent)
    return counts, found, tuples


def _without_scalars(objects: list[Any]) -> Iterable[Any]:
    return (item for item in objects if type(item) not in SCALARS)
