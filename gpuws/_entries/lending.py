"""What an owner knows of the processes that have attached its entries.

Whoever tells it of a change holds the store's lock.
"""

from collections.abc import Iterable
from typing import NamedTuple

from .._keeper.protocol import Message
from .._memory.backend import Block
from .ledger import Ledger

LOAN_VERSION = 1


class Loan(NamedTuple):
    """One entry, or one entry of a checkpoint, that one other process has mapped."""

    entry_id: str | None  # None for a loan that a later release described.
    name: str
    checkpoint: str | None
    reader: str  # For people: its workspace or script, and its process id.
    reader_name: str  # What the entry is called there.
    nbytes: int
    blocks: list[Message]


def reader_of(facts: Message) -> str:
    return f"{facts['reader']} (process {facts['pid']})" if facts.get("reader") else f"process {facts['pid']}"


def loan_from(facts: Message) -> Loan:
    if facts.get("version") != LOAN_VERSION:
        nbytes = sum(block["size"] for block in facts["blocks"])
        return Loan(None, "an entry", None, f"process {facts['pid']}", "", nbytes, facts["blocks"])
    known = (facts["entry"], facts["name"], facts["checkpoint"], reader_of(facts), facts["as"], facts["nbytes"])
    return Loan(*known, facts["blocks"])


class Lending:
    def __init__(self, ledger: Ledger) -> None:
        self._heap = ledger.heap
        self._ledger = ledger
        self._loans: dict[str, Loan] = {}
        self._moves: dict[str, dict[str, int]] = {}  # For each loan, how often its blocks had moved when it began.
        # A reader that has lost its connection, or its forked child, still has the pages. So these outlast the loans.
        self._ever_lent: set[str] = set()

    def hear(self, events: list[Message]) -> None:
        """Take the events about loans out of the list."""
        for event in events:
            if "lent" in event:
                self._begin(event["lent"]["id"], loan_from(event["lent"]))
            elif "returned" in event:
                self._end(event["returned"])
        events[:] = [event for event in events if "lent" not in event and "returned" not in event]

    def _begin(self, loan_id: str, loan: Loan) -> None:
        self._loans[loan_id], self._moves[loan_id] = loan, {}
        for facts in loan.blocks:
            self._ever_lent.add(facts["id"])
            if (block := self._heap.blocks.get(facts["id"])) is not None:
                self._moves[loan_id][block.id] = block.moves
                self._heap.slabs.stop_reuse_of(block)
        self._touch(loan)

    def _end(self, loan_id: str) -> None:
        if (loan := self._loans.pop(loan_id, None)) is not None:
            del self._moves[loan_id]
            self._ever_lent.difference_update(facts["id"] for facts in loan.blocks if self._is_gone(facts["id"]))
            self._touch(loan)

    def _is_gone(self, block_id: str) -> bool:
        return block_id not in self._heap.blocks

    def _touch(self, loan: Loan) -> None:
        for entry in self._ledger.entries(checkpoints_too=True):
            if entry.id == loan.entry_id:
                self._ledger.touch(entry)

    def forget(self) -> None:
        """The connection has ended. The next one is told of the loans anew."""
        for loan_id in list(self._loans):
            self._end(loan_id)

    def loans(self) -> list[Loan]:
        return list(self._loans.values())

    def were_ever_lent(self, blocks: Iterable[Block]) -> bool:
        """Whether a reader may have these mapped. That is certain only of blocks that the keeper has let go."""
        return any(block.id in self._ever_lent for block in blocks)

    def left_behind(self) -> dict[str, list[Message]]:
        """For each loan's entry, the blocks whose pages readers still have and the workspace does not."""
        found: dict[str, list[Message]] = {}
        with self._ledger.lock.held():
            for loan_id, loan in self._loans.items():
                for facts in loan.blocks:
                    block, moves = self._heap.blocks.get(facts["id"]), self._moves[loan_id].get(facts["id"], 0)
                    if block is None or block.parked != facts["parked"] or block.moves != moves:
                        found.setdefault(loan.entry_id or "", []).append(facts)
        return found
