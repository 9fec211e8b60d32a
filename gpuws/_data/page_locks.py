"""Which host pages are locked, and for whom.

The driver refuses to lock a page twice, and to copy across two locked ranges. So holds that share a
page are locked together as one region, which is locked anew whenever its extent changes.
"""

import bisect
import mmap
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from operator import attrgetter

from .._errors import OutOfMemory
from .._memory.bus import Bus, LockRefused
from .._units import format_size, round_up


@dataclass(eq=False, slots=True)
class Hold:
    start: int
    end: int
    read_only: bool = False

    @property
    def first_page(self) -> int:
        return self.start // mmap.PAGESIZE

    @property
    def end_page(self) -> int:
        return round_up(self.end, mmap.PAGESIZE) // mmap.PAGESIZE

    @property
    def locked_bytes(self) -> int:
        return (self.end_page - self.first_page) * mmap.PAGESIZE


@dataclass(eq=False, slots=True)
class _Region(Hold):
    is_locked: bool = False


_start_of = attrgetter("start")


class _Holds:
    """Sorted starts and ends, so that changing one hold costs no visit to the others in its region."""

    def __init__(self) -> None:
        self._members: set[Hold] = set()
        self._by_start: list[Hold] = []
        self._ends: list[int] = []

    def toggle(self, hold: Hold) -> None:
        """Add a hold, or remove it if it is there."""
        self._members ^= {hold}
        if hold in self._members:
            bisect.insort(self._by_start, hold, key=_start_of)
            bisect.insort(self._ends, hold.end)
        else:
            del self._by_start[self._by_start.index(hold, self._begun_before(hold.start))]
            del self._ends[bisect.bisect_left(self._ends, hold.end)]

    def _begun_before(self, address: int) -> int:
        return bisect.bisect_left(self._by_start, address, key=_start_of)

    def regions(self, start: int, end: int, changed: Hold) -> list[_Region]:
        """The regions between two addresses. They can only be divided within the pages of the hold that `changed`."""
        first, last = self._begun_before(start), self._begun_before(end)
        cuts, boundary = {first, last}, changed.first_page * mmap.PAGESIZE
        while boundary <= changed.end_page * mmap.PAGESIZE:
            ended = bisect.bisect_right(self._ends, boundary)
            if ended == self._begun_before(boundary) and first < ended < last:  # No hold crosses this boundary.
                cuts.add(ended)
            if ended == len(self._ends):
                break
            boundary = round_up(self._ends[ended], mmap.PAGESIZE)
        pairs = ((self._by_start[low], self._ends[high - 1]) for low, high in pairwise(sorted(cuts)))
        return [_Region(lowest.start, highest_end, lowest.read_only) for lowest, highest_end in pairs]


def _extents(regions: list[_Region]) -> list[tuple[int, int]]:
    return [(region.start, region.end) for region in regions]


class PageLocks:
    """The caller keeps other threads out, and has the device idle for any change that `unlocks`."""

    def __init__(self, bus: Callable[[], Bus], limit: Callable[[], int | None]) -> None:
        self._bus = bus
        self._limit = limit
        self._regions: list[_Region] = []  # By address.
        self._holds = _Holds()
        self.nbytes = 0

    def room(self) -> float:
        limit = self._limit()
        return float("inf") if limit is None else max(limit - self.nbytes, 0)

    def _touched_by(self, hold: Hold) -> slice:
        first = bisect.bisect_right(self._regions, hold.first_page, key=lambda region: region.end_page)
        return slice(first, bisect.bisect_left(self._regions, hold.end_page, key=lambda region: region.first_page))

    def _after_toggling(self, hold: Hold) -> tuple[slice, list[_Region]]:
        """Which regions would give way to which others, if this hold were added or removed."""
        place = self._touched_by(hold)
        extents = [hold, *self._regions[place]]
        self._holds.toggle(hold)
        regions = self._holds.regions(min(map(_start_of, extents)), max(each.end for each in extents), hold)
        self._holds.toggle(hold)
        return place, regions

    def touches(self, hold: Hold) -> bool:
        return bool(self._regions[self._touched_by(hold)])

    def unlocks(self, hold: Hold) -> bool:
        """Whether adding this hold, or removing it if it is there, would unlock pages."""
        place, regions = self._after_toggling(hold)
        return bool(self._regions[place]) and _extents(self._regions[place]) != _extents(regions)

    def add(self, hold: Hold) -> None:
        """Raises `OutOfMemory` or `LockRefused`, and then changes nothing."""
        place, regions = self._after_toggling(hold)
        old = self._regions[place]
        if (more := regions[0].locked_bytes - sum(region.locked_bytes for region in old)) > self.room():
            raise OutOfMemory(
                f"No room for {format_size(more)} of pinned host memory: {format_size(self.nbytes)} is pinned, and "
                f"the limit is {format_size(self._limit())}. Drop pinned arrays, or raise GPUWorkspace.pinned_limit."
            )
        self._holds.toggle(hold)
        if refusal := self._replace(place, regions):
            self.remove(hold)
            raise refusal

    def remove(self, hold: Hold) -> None:
        """If the system will not lock the remaining holds again, they go on working as ordinary memory."""
        place, regions = self._after_toggling(hold)
        self._holds.toggle(hold)
        self._replace(place, regions)

    def _replace(self, place: slice, regions: list[_Region]) -> LockRefused | None:
        old, self._regions[place] = self._regions[place], regions
        if _extents(old) == _extents(regions) and all(region.is_locked for region in old):
            for region in regions:
                region.is_locked = True
            return None
        for region in old:
            if region.is_locked:
                self._bus().unlock(region.start, region.end - region.start)
                self.nbytes -= region.locked_bytes
        refusal = None
        for region in regions:
            try:
                self._bus().lock(region.start, region.end - region.start, region.read_only)
            except LockRefused as error:
                refusal = error
            else:
                region.is_locked = True
                self.nbytes += region.locked_bytes
        return refusal
