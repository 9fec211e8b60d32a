"""Saying which other processes hold an entry's memory."""

from collections.abc import Iterable
from dataclasses import dataclass

from ..._entries.entry import Attached, Entry
from ..._entries.lending import Loan
from ..._entries.store import Store
from ..._units import format_list, format_size, printable
from ..._values.holders.holder import Holder, named_holder

_MOST_NOTES = 5


@dataclass(frozen=True, slots=True)
class LoanInfo:
    """An entry that other processes have attached."""

    name: str
    checkpoint: str | None  # The label that they attached it from.
    nbytes: int
    readers: tuple[str, ...]
    is_left_behind: bool  # The workspace has freed, rebuilt or parked it, and they still have the old memory.


def loans_of(store: Store, entry: Entry) -> list[Loan]:
    return [loan for loan in store.keeper.lending.loans() if loan.entry_id == entry.id]


def names_of(loans: Iterable[Loan]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(loan.reader for loan in loans))


def describe_loans(store: Store) -> tuple[LoanInfo, ...]:
    groups: dict[tuple[str | None, str], list[Loan]] = {}
    for loan in store.keeper.lending.loans():
        groups.setdefault((loan.entry_id, loan.name), []).append(loan)
    if not groups:
        return ()
    present = {
        entry.id for entry in (*store.current(), *store.checkpoints())
    } - store.keeper.lending.left_behind().keys()
    return tuple(
        LoanInfo(name, loans[0].checkpoint, loans[0].nbytes, names_of(loans), entry_id not in present)
        for (entry_id, name), loans in groups.items()
    )


def loan_text(info: LoanInfo) -> str:
    title = info.name if info.checkpoint is None else f"{info.name} in checkpoint {info.checkpoint}"
    size, readers = format_size(info.nbytes), format_list(info.readers, 3)
    if info.is_left_behind:
        return f"the earlier memory of {title} ({size}) is still held by {readers}, and goes back with its last reader"
    return f"{title} ({size}) is attached by {readers}"


def left_behind(store: Store, names: Iterable[str]) -> list[str]:
    """What to add when these have been freed or parked."""
    names = set(names)
    return [loan_text(info) for info in describe_loans(store) if info.is_left_behind and info.name in names]


def notes(store: Store) -> list[str]:
    """The loans that no entry's row shows."""
    unseen = [info for info in describe_loans(store) if info.is_left_behind or info.checkpoint]
    lines = [printable(loan_text(info)) for info in unseen[:_MOST_NOTES]]
    return lines + ([f"and {len(unseen) - len(lines)} more: %gpu ls --workspaces"] if unseen[_MOST_NOTES:] else [])


def bytes_left_behind(store: Store, card: str) -> int:
    blocks = (block for blocks in store.keeper.lending.left_behind().values() for block in blocks)
    return sum({b["id"]: b["size"] for b in blocks if b["card"] == card and not b["parked"]}.values())


def _owner_as_holder(facts: Attached) -> Holder:
    process = "waiting" if facts.owner_pid is None else f"process {facts.owner_pid}"
    line = f"%gpu free {facts.name}" if facts.checkpoint is None else f"%gpu free --checkpoint {facts.checkpoint}"
    return named_holder(f"{facts.workspace} ({process})", "the workspace that owns it", f"{line}  # there")


def other_processes(store: Store, entry: Entry) -> list[Holder]:
    what = "another process, which has attached it"
    if (facts := entry.attached) is not None:
        owner = [_owner_as_holder(facts)] if facts.is_still_owned else []
        return owner + [named_holder(reader, what, "# free it there") for reader in facts.other_readers]
    lines = ((loan.reader, f"%gpu free {loan.reader_name}  # there") for loan in loans_of(store, entry))
    return [named_holder(reader, what, line) for reader, line in dict.fromkeys(lines)]
