"""What the rest of gpuws may ask of the keeper link, and the store's part in an exit and a fork."""

from collections.abc import Iterable

from .._keeper.protocol import Message
from .._memory.backend import HOST_CARD, RAM_CARD, Block
from .._memory.heap import Heap
from .._memory.selection import LazyBackend
from .entry import Entry
from .keeper_link import KeeperLink
from .ledger import Ledger
from .lending import Loan
from .lock import StoreLock
from .ownership import Kernel, Label

_EXIT_SECONDS = 2.0


class Keeper:
    def __init__(self, lock: StoreLock, heap: Heap, ledger: Ledger, link: KeeperLink, backend: LazyBackend) -> None:
        self._lock = lock
        self._heap = heap
        self._ledger = ledger
        self._link = link
        self._backend = backend

    @property
    def workspace_name(self) -> str | None:
        return self._link.name or self._link.wanted_name()

    @property
    def problem(self) -> str | None:
        """Why there is no working keeper, if there should be one."""
        return self._link.problem

    @property
    def label(self) -> Label | None:
        """Which notebook the workspace belongs to, unless the user has named it."""
        return self._link.choice.label()

    @property
    def owner(self) -> str:
        return self._link.choice.owner()

    @property
    def kernel(self) -> Kernel | None:
        return self._link.choice.kernel

    def set_kernel(self, kernel: Kernel) -> None:
        with self._lock.held():
            earlier = self.kernel
            self._link.choice.set_kernel(kernel)
            if earlier is not None:
                self._link.reopen()

    def set_process_identity(self, identity: str) -> None:
        """For a process whose command line does not tell it from others that ask for the same workspace."""
        self._link.choice.process_identity = identity

    def risk_to(self, entry: Entry) -> str | None:
        """Why a current entry would be lost in a crash, although the workspace is meant to have a keeper."""
        return (entry.at_risk or self._link.problem) if entry.state == "live" and not entry.attached else None

    def hear_of_loans(self) -> None:
        with self._lock.held():
            self._link.hear_of_loans()

    def loans(self) -> list[Loan]:
        """What other processes have attached."""
        return self._link.lending.loans()

    def left_behind(self) -> dict[str, list[Message]]:
        """By an entry's id, the blocks whose pages its readers have and the workspace no longer does."""
        with self._lock.held():
            return self._link.lending.left_behind()

    def were_ever_lent(self, blocks: Iterable[Block]) -> bool:
        """Whether a reader may have these mapped. That is certain only of blocks that the keeper has let go."""
        return self._link.lending.were_ever_lent(blocks)

    def safe_names(self) -> list[str]:
        """The entries that would be waiting if the process died now."""
        with self._lock.held():
            return [entry.title for entry in self._ledger.current.values() if self._link.has(entry)]

    def has(self, entry: Entry) -> bool:
        """Whether the keeper is known to hold this entry."""
        with self._lock.held():
            return self._link.has(entry) and self.is_up_to_date()

    def lacks(self, feature: str) -> bool:
        return self._link.lacks(feature)

    def is_up_to_date(self) -> bool:
        """Whether nothing that has left the workspace could still come back after a crash."""
        with self._lock.held():
            return not self._link.is_behind() and self._link.problem is None

    def sync(self) -> None:
        """Have the keeper hold the workspace as it is now."""
        with self._lock.held():
            self._link.sync()

    def reopen(self) -> None:
        with self._lock.held():
            self._link.reopen()

    def tick(self) -> None:
        with self._lock.held():
            self._link.tick()

    def say_goodbye(self) -> None:
        """The process is ending on purpose. After a fatal CUDA error that still counts as a crash."""
        if self._lock.bare.acquire(timeout=_EXIT_SECONDS):
            self._lock.bare.release()  # Whoever had it is not stuck.
            with self._lock.held():
                self._link.end(deliberate=not self._backend.fatal_error())

    def stop_releasing(self) -> None:
        """From here on nothing is unmapped: the system takes it all back."""
        self._heap.closed = True

    def before_fork(self) -> None:
        self._lock.bare.acquire()
        self._heap.slabs.stop_reuse(HOST_CARD, RAM_CARD)  # The child goes on reading the pages that it has not written.

    def after_fork_in_parent(self) -> None:
        self._lock.bare.release()

    def after_fork_in_child(self) -> None:
        """The child must neither keep the parent's memory taken nor free it."""
        self._lock.bare.release()
        with self._lock.held():
            blocks = list(self._heap.blocks.values())
            if self._backend.started:
                self._backend.started.leave_to_parent(blocks)
            for block in blocks:
                block.close_descriptor()
                self._heap.slabs.close(block)
            self._link.leave_to_parent()
