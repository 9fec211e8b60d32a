"""Merging the regions of a value into its distinct pieces of memory."""

import bisect
import operator
from collections.abc import Mapping

from .._memory.backend import Array
from .._process import uninterrupted
from . import object_ids
from .adapters import tensors
from .adapters.tensors import StorageRegion
from .members import Members, Role
from .regions import Region, part_of, place_of, view_bytes

_WIDEST_ALIGNMENT = 16


def merge(members: Members, widened: Mapping[int, tuple[int, int]], temporary: set[int]) -> list["Buffer"]:
    """A buffer for each group of regions that overlap, in the order in which the regions first reach them.

    `widened` gives, for the positions of some regions, the address and size of a larger stretch to take with each.
    `temporary` has the positions of those that pickling made.
    """
    regions = members.regions
    if widened:
        regions = [Region(r.holder, *widened[p], r.device) if p in widened else r for p, r in enumerate(regions)]
    places = sorted((-1 if r.device is None else r.device, r.address, position) for position, r in enumerate(regions))
    buffers: list[Buffer] = []
    last_device, end = None, 0
    for device, address, position in places:
        region = regions[position]
        if device != last_device or address >= end:
            buffers.append(Buffer(members, region, position, position in temporary))
            last_device, end = device, address + region.nbytes
            continue
        buffer, end = buffers[-1], max(end, address + region.nbytes)
        if (address - buffer.address) % region.alignment():
            # A copy starts at an aligned address, and must leave each view aligned.
            buffer.address -= buffer.address % _WIDEST_ALIGNMENT
        buffer.nbytes = end - buffer.address
        buffer.is_temporary &= position in temporary
        bisect.insort(buffer.positions, position)
    return sorted(buffers, key=operator.attrgetter("positions"))


class Buffer:
    """One distinct piece of memory, however many tensors, arrays and libraries view it."""

    __slots__ = ("_members", "address", "device", "is_temporary", "nbytes", "number", "positions")

    def __init__(self, members: Members, first: Region, position: int, is_temporary: bool) -> None:
        self.address, self.nbytes, self.device = first.address, first.nbytes, first.device
        self.positions = [position]  # Of its regions, among the value's.
        self.is_temporary = is_temporary  # Pickling made it, so rebuilding would not put the object on it.
        self.number = 0  # Its position among the value's buffers.
        self._members = members

    def regions(self) -> list[Region]:
        return [self._members.regions[position] for position in self.positions]

    @property
    def path(self) -> str:
        """The way to it from the value, as in a state dict. No two buffers of a value have the same."""
        paths = (self._members.paths.get((region.device, region.address)) for region in self.regions())
        return next(filter(None, paths), f"#{self.number}")

    @property
    def role(self) -> Role:
        return self._members.role_of(self.regions())

    @property
    def dtype(self) -> str:
        return self._layout()[0]

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout()[1]

    def _layout(self) -> tuple[str, tuple[int, ...]]:
        for region in self.regions():
            if region.nbytes == self.nbytes:
                layout = region.layout() or tensors.covering_layout(self._members.tensors_on(region), self.nbytes)
                if layout:
                    return layout
        return "uint8", (self.nbytes,)

    @property
    def holders(self) -> list[str]:
        """The lasting ids of the storages and arrays through which all of it may be overwritten in place.

        A tensor's own id would not do, since `tensor.data = other` puts it on memory that was never saved.
        """
        whole = (region for region in self.regions() if region.nbytes == self.nbytes and not region.has_gaps())
        holders = (region.holder for region in whole if not self.is_temporary and self._members.is_writable(region))
        return list(filter(None, map(object_ids.known_id, holders)))

    @property
    def storage_ids(self) -> list[str]:
        storages = (region.holder for region in self.regions() if isinstance(region, StorageRegion))
        return list(filter(None, map(object_ids.known_id, storages)))

    def as_bytes(self) -> Array:
        """A 1-D uint8 view. It keeps the memory alive, and does not count as an outside user of it."""
        regions = self.regions()
        for region in regions:
            region.wait()
        return view_bytes(self.address, self.nbytes, self.device, regions)

    def can_move(self) -> bool:
        """Whether every user of this memory is inside the value, and can be pointed elsewhere in place."""
        return not self.is_temporary and all(map(self._members.can_move, self.regions()))

    def can_rebuild(self) -> bool:
        """Whether it cannot move, but the value can be built anew on a copy without cutting off any outside view.

        If the value is itself an array, the caller must hold exactly one reference to it.
        """
        return not (self.is_temporary or self.can_move()) and all(map(self._members.can_rebuild, self.regions()))

    def move_to(self, memory: Array) -> None:
        """Put those users on `memory`, which already holds the bytes, and let go of the old memory."""
        with uninterrupted():
            for position in self.positions:
                region = self._members.regions[position]
                self._members.move(position, part_of(memory, region.address - self.address, region.nbytes))
            self.address, self.device = place_of(memory)
