"""Merging the regions of a value into its distinct pieces of memory."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .._memory.backend import Array
from .._process import uninterrupted
from . import object_ids
from .adapters import tensors
from .adapters.tensors import StorageRegion
from .members import Members, Role
from .regions import Region, part_of, place_of, view_bytes

_WIDEST_ALIGNMENT = 16


class Piece(NamedTuple):
    """Regions that overlap, by their positions in a list, and the memory that they cover together."""

    address: int
    nbytes: int
    device: int | None
    positions: list[int]


def merge(regions: Sequence[Region], widened: Mapping[int, tuple[int, int]]) -> list[Piece]:
    """The pieces, in the order in which the regions first reach them.

    `widened` gives, for the positions of some regions, the address and size of a larger stretch to take with each.
    """
    if widened:
        regions = [Region(r.holder, *widened[p], r.device) if p in widened else r for p, r in enumerate(regions)]
    places = sorted((-1 if r.device is None else r.device, r.address, position) for position, r in enumerate(regions))
    groups: list[list[int]] = []
    last_device, end = None, 0
    for device, address, position in places:
        if device != last_device or address >= end:
            groups.append([])
            last_device, end = device, 0
        groups[-1].append(position)
        end = max(end, address + regions[position].nbytes)
    return [_piece(regions, positions) for positions in sorted(map(sorted, groups))]


def _piece(regions: Sequence[Region], positions: list[int]) -> Piece:
    first = regions[positions[0]]
    if len(positions) == 1:
        return Piece(first.address, first.nbytes, first.device, positions)
    group = [regions[position] for position in positions]
    start, end = min(region.address for region in group), max(region.address + region.nbytes for region in group)
    if any((region.address - start) % region.alignment() for region in group):
        start -= start % _WIDEST_ALIGNMENT  # A copy starts at an aligned address, and must leave each view aligned.
    return Piece(start, end - start, first.device, positions)


class Buffer:
    """One distinct piece of memory, however many tensors, arrays and libraries view it."""

    def __init__(self, piece: Piece, members: Members, number: int, is_temporary: bool) -> None:
        self.address, self.nbytes, self.device, self._positions = piece
        self.is_temporary = is_temporary  # Pickling made it, so rebuilding would not put the object on it.
        self._members = members
        self._number = number

    def _regions(self) -> list[Region]:
        return [self._members.regions[position] for position in self._positions]

    @property
    def path(self) -> str:
        """The way to it from the value, as in a state dict. No two buffers of a value have the same."""
        paths = (self._members.paths.get((region.device, region.address)) for region in self._regions())
        return next(filter(None, paths), f"#{self._number}")

    @property
    def role(self) -> Role:
        return self._members.role_of(self._regions())

    @property
    def dtype(self) -> str:
        return self._layout()[0]

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout()[1]

    def _layout(self) -> tuple[str, tuple[int, ...]]:
        for region in self._regions():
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
        whole = (region for region in self._regions() if region.nbytes == self.nbytes and not region.has_gaps())
        holders = (region.holder for region in whole if not self.is_temporary and self._members.is_writable(region))
        return list(filter(None, map(object_ids.known_id, holders)))

    @property
    def storage_ids(self) -> list[str]:
        storages = (region.holder for region in self._regions() if isinstance(region, StorageRegion))
        return list(filter(None, map(object_ids.known_id, storages)))

    def as_bytes(self) -> Array:
        """A 1-D uint8 view. It keeps the memory alive, and does not count as an outside user of it."""
        regions = self._regions()
        for region in regions:
            region.wait()
        return view_bytes(self.address, self.nbytes, self.device, regions)

    def can_move(self) -> bool:
        """Whether every user of this memory is inside the value, and can be pointed elsewhere in place."""
        return not self.is_temporary and all(map(self._members.can_move, self._regions()))

    def can_rebuild(self) -> bool:
        """Whether it cannot move, but the value can be built anew on a copy without cutting off any outside view.

        If the value is itself an array, the caller must hold exactly one reference to it.
        """
        return not (self.is_temporary or self.can_move()) and all(map(self._members.can_rebuild, self._regions()))

    def move_to(self, memory: Array) -> None:
        """Put those users on `memory`, which already holds the bytes, and let go of the old memory."""
        with uninterrupted():
            for position in self._positions:
                region = self._members.regions[position]
                self._members.move(position, part_of(memory, region.address - self.address, region.nbytes))
            self.address, self.device = place_of(memory)
