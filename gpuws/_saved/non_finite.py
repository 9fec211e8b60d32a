"""Finding NaNs and infinities, so that a run that has diverged does not replace its last good checkpoint."""

from .._entries.entry import Entry, Member
from .._memory import scans
from .._memory.backend import Backend


def non_finite_in(entries: list[Entry], backend: Backend) -> dict[str, int]:
    """The worst that each array or buffer holds, by its title. Those with only finite numbers are left out."""
    by_place: dict[tuple[str, int], dict[scans.Scan, tuple[Entry, Member]]] = {}
    for entry in entries:
        for member in entry.members:
            if format := scans.FORMATS.get(member.buffer.dtype if member.buffer else member.layout.dtype.name):
                block = member.span.block
                memory = scans.Scan(member.span.address + member.start, member.layout.nbytes, format)
                by_place.setdefault((block.card, block.device or 0), {}).setdefault(memory, (entry, member))
    found = {}
    for (card, device), users in by_place.items():
        for user, scanned in zip(users.values(), backend.serving(card).scan(device, list(users)), strict=True):
            if scanned.worst:
                found[_title_of(*user)] = scanned.worst
    return found


def _title_of(entry: Entry, member: Member) -> str:
    if member.key is None or member.key == entry.name:
        return entry.name
    if entry.object is None:
        return f"{entry.name}[{member.key!r}]"
    return f"{entry.name}{member.key}" if str(member.key).startswith("[") else f"{entry.name}.{member.key}"
