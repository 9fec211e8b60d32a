"""Keeping the keeper in step with the ledger, and getting it back after a fault.

The store holds its lock round `is_behind`, `held_back`, `block_moved` and `fetch`. The other public methods take it.
"""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Container

from .._keeper import protocol
from .._keeper.client import PATIENCE_SECONDS, Client, Disconnected, Exchange, Reply
from .._keeper.protocol import Message, ProtocolError
from .._keeper.rendezvous import Unavailable
from .._memory import system
from .._memory.backend import Block
from .._memory.host import memfd_holding
from .._memory.selection import LazyBackend
from . import descriptions
from .dump_plan import dump_plan
from .entry import Entry
from .keeper_copy import BATCH_NAMES, Batch, KeeperCopy, can_send
from .ledger import Ledger
from .lending import Lending
from .notices import Notices
from .ownership import Kernel, WorkspaceChoice
from .settings import WorkspaceSettings

_FIRST_RETRY_SECONDS = 0.5
_LONGEST_RETRY_SECONDS = 30.0
_MOST_RECONNECTIONS = 3
_EXIT_SECONDS = 2.0
_AT_RISK = "will not survive a restart"
_KEEPER = "the keeper (the process that holds memory between kernels)"
_NO_DESCRIPTORS = "the descriptor limit is reached"


class KeeperLink:
    def __init__(
        self,
        settings: WorkspaceSettings,
        ledger: Ledger,
        backend: LazyBackend,
        notices: Notices,
        on_leaving: Callable[[], None],
    ) -> None:
        """`on_leaving` is called just before waiting entries leave the ledger without having been freed."""
        self.problem: str | None = None  # Why there is no working keeper, for as long as an outage lasts.
        self._settings = settings
        self._ledger = ledger
        self._heap = ledger.heap
        self._lock = ledger.lock
        self._backend = backend
        self._notices = notices
        self._on_leaving = on_leaving
        self.choice = WorkspaceChoice(settings, self._request, self._say_once)
        self.lending = Lending(ledger)
        self._name: str | None = None  # The name that the keeper granted, while connected.
        self._client = Client()
        self._copy = KeeperCopy(ledger)
        self._exchange: Exchange[None] | None = None  # One that a stopped keeper has left unfinished.
        self._is_stalled = False
        self._has_ended = False
        self._retry_at, self._retry_seconds = 0.0, _FIRST_RETRY_SECONDS
        self._linger = 0.0  # As the keeper knows it.
        self._dump_terms: tuple[str, float | None] | None = None  # Likewise.
        self._labelling: Message = {}  # Likewise: the label, and the name that was asked for with it.
        self._left_behind: set[str] = set()  # The ids of entries that went on waiting in a workspace that was closed.
        self._next_expiry: float | None = None

    def _say(self, text: str) -> None:
        self._lock.run_afterwards(lambda: self._notices.say(text))

    def _say_once(self, text: str) -> None:
        self._lock.run_afterwards(lambda: self._notices.say_once(text))

    # Whose workspace it is.

    @property
    def workspace_name(self) -> str | None:
        return self._name or self._wanted_name()

    def _wanted_name(self) -> str | None:
        """None if the workspace has no keeper."""
        if self._has_ended or sys.platform != "linux" or not self._settings.linger or not self._settings.shareable:
            return None
        return self.choice.name()

    def wants_to_open(self) -> bool:
        return self._name is None and self._wanted_name() is not None

    def set_kernel(self, kernel: Kernel) -> None:
        with self._lock.held():
            earlier = self.choice.kernel
            self.choice.set_kernel(kernel)
            if earlier is not None:
                self.reopen()

    # What the keeper has.

    def risk_to(self, entry: Entry) -> str | None:
        """Why a current entry would be lost in a crash, although the workspace is meant to have a keeper."""
        return (entry.at_risk or self.problem) if entry.state == "live" and not entry.attached else None

    def _was_sent(self, entry: Entry) -> bool:
        if self._name is None or entry.at_risk or entry.attached or self._ledger.is_on_disk(entry):
            return False
        return all(block.id in self._copy.sent for block in entry.blocks())

    def safe_names(self) -> list[str]:
        """The entries that would be waiting if the process died now."""
        with self._lock.held():
            return [entry.title for entry in self._ledger.by_name.values() if self._was_sent(entry)]

    def has(self, entry: Entry) -> bool:
        """Whether the keeper is known to hold this entry."""
        with self._lock.held():
            return self._was_sent(entry) and self.is_up_to_date()

    def is_up_to_date(self) -> bool:
        """Whether nothing that has left the workspace could still come back after a crash."""
        with self._lock.held():
            return not self.is_behind() and self.problem is None

    def is_behind(self) -> bool:
        return self._copy.is_behind() or self._exchange is not None

    def held_back(self) -> Container[str]:
        """Blocks that a stopped keeper still takes for arrays: they are neither back nor free to reuse."""
        return self._copy.sent if self._exchange else ()

    def block_moved(self, block: Block) -> None:
        if block.id in self._copy.sent:
            self._copy.moved.add(block)

    def check_clocks(self) -> None:
        self._next_expiry = 0.0

    def hear_of_loans(self) -> None:
        with self._lock.held():
            if self._name is not None and self._exchange is None and not self._has_ended:
                with contextlib.suppress(Disconnected, ProtocolError, OSError):  # The next `tick` meets it again.
                    self._client.listen()
            self.lending.hear(self._client.events)

    # Keeping in step.

    def sync(self) -> None:
        """Bring the keeper up to date, starting one if need be. A stopped keeper is waited for only once."""
        with self._lock.held():
            self._sync()

    def _sync(self) -> None:
        if self._name is not None and not self.is_behind() and not self._has_new_terms():
            return
        if self._wanted_name() is None or time.monotonic() < self._retry_at:
            return
        for _ in range(_MOST_RECONNECTIONS):
            try:
                self._drive()
                return
            except Disconnected:
                self._disconnect()
            except (Unavailable, ProtocolError, OSError) as error:
                self._give_up(str(error))
                return
        self._give_up("the keeper keeps exiting")

    def _has_new_terms(self) -> bool:
        settings = self._settings
        if self._labelling != self.choice.labelling():
            return True
        return self._linger != settings.linger or self._dump_terms != (settings.dump_dir, settings.dump_days)

    def _drive(self) -> None:
        self._exchange = self._exchange or self._converse()
        while self._exchange is not None:
            was_stalled = self._is_stalled
            try:
                self._client.drive(self._exchange, 0 if was_stalled else PATIENCE_SECONDS)
            except TimeoutError:
                if was_stalled and not self._is_stalled:  # It has woken up, so it is worth waiting for again.
                    continue
                self._is_stalled = True
                self._begin_outage(
                    "the keeper is stopped or hung",
                    f"{_KEEPER} does not answer. "
                    f"Until it does, new entries {_AT_RISK}, and freed ones do not give their memory back.",
                )
                return
            self._exchange = None
        if self.problem is not None and self._name is not None:
            self._say("the keeper is back, and entries will survive a restart again.")
        self._set_problem(None)
        self._retry_seconds = _FIRST_RETRY_SECONDS

    def _begin_outage(self, problem: str, notice: str) -> None:
        if self.problem is None:
            self._say(f"{notice} %gpu doctor says how to mend it.")
        self._set_problem(problem)

    def _set_problem(self, problem: str | None) -> None:
        if problem != self.problem:
            self.problem = problem
            for entry in self._ledger.by_name.values():
                self._ledger.touch(entry)

    def _give_up(self, reason: str) -> None:
        if self._copy.sent:
            self._heap.slabs.stop_reuse()
        self._disconnect()
        self._retry_at = time.monotonic() + self._retry_seconds
        self._retry_seconds = min(2 * self._retry_seconds, _LONGEST_RETRY_SECONDS)
        self._begin_outage(reason, f"entries {_AT_RISK}, as {_KEEPER} is out of reach: {reason}.")

    def _disconnect(self) -> None:
        self.hear_of_loans()
        self.lending.forget()
        self._client.close()
        self._name = self._exchange = self._dump_terms = None
        self._labelling = {}
        self._is_stalled = False
        self._copy = KeeperCopy(self._ledger)

    def _request(self, message: Message) -> Exchange[Reply]:
        reply = yield from self._client.request(message)
        self._is_stalled = False
        self.lending.hear(self._client.events)  # Before the memory that this request let go is used again.
        return reply

    def _in_memory(self) -> list[Entry]:
        return [entry for entry in self._ledger.by_name.values() if not self._ledger.is_on_disk(entry)]

    def _converse(self) -> Exchange[None]:
        if self._name is None:
            # A keeper that would get nothing would only exit and be started again.
            start = any(can_send(entry) and not entry.at_risk for entry in self._in_memory())
            if not (yield from self._client.connect(self._settings.runtime_dir, start)):
                self._note_refused([entry for entry in self._in_memory() if not can_send(entry)])
                return
            yield from self._open()
        while self._copy.is_behind() or self._has_new_terms():
            yield from self._commit()

    @property
    def _exit_note(self) -> int | None:
        return None if self.choice.kernel is None else self.choice.kernel.exit_note

    def _open(self) -> Exchange[None]:
        self._linger = self._settings.linger
        held = yield from self.choice.open(self._linger)
        if self._exit_note is not None and "exit_note" in self._client.features:
            yield from self._client.send({"op": "exit_note"}, os.dup(self._exit_note))
        attachments = {}
        for block_id in held.attachment_ids():
            if (descriptor := (yield from self._request({"op": "fetch", "id": block_id})).descriptor) is not None:
                attachments[block_id] = system.read_and_close(descriptor)
        self._name = held.name
        for notice in self._copy.admit(held, attachments, self._left_behind):
            self._say_once(notice)
        self._left_behind -= {entry.id for entry in self._ledger.by_name.values()}
        self._labelling = {"label": held.label, "name": None}
        self.check_clocks()
        for block in list(self._heap.blocks.values()):
            # With its own descriptor, this process can hand even a waiting array to a new keeper.
            if block.id in held.blocks and not block.address and block.descriptor is None:
                yield from self._fetch(block, only_if_spare=True)

    def _fetch(self, block: Block, only_if_spare: bool) -> Exchange[None]:
        descriptor = (yield from self._request({"op": "fetch", "id": block.id})).descriptor
        if descriptor is not None and block.users and (not only_if_spare or system.can_spare(descriptor)):
            block.descriptor = descriptor
        else:
            protocol.close_descriptor(descriptor)

    def fetch(self, block: Block) -> None:
        """Try to get the descriptor of a waiting block for which none could be spared earlier."""
        self.sync()
        if self._name is not None and self._exchange is None:
            self._exchange = self._fetch(block, only_if_spare=False)
            self.sync()

    def _commit(self) -> Exchange[None]:
        copy, labelling = self._copy, self.choice.labelling()
        batch = copy.next_batch()
        moves = yield from self._send_blocks(batch)
        self._linger = self._settings.linger or self._linger
        commit = {"op": "commit", "put": batch.put, "drop": batch.drop, "linger": self._linger}
        if self._dump_terms != (terms := (self._settings.dump_dir, self._settings.dump_days)):
            self._dump_terms, commit["dump"] = terms, dump_plan(self._settings, self.choice.owner())
        if self._labelling != labelling:
            self._labelling = labelling
            commit |= labelling
        reply = yield from self._request(commit)
        self._name = reply.done.get("name", self._name)
        copy.sent.update((block_id, moves.get(block_id, 0)) for block_id in reply.done["accepted"])
        for block_id in reply.done["released"]:
            copy.sent.pop(block_id, None)
        refused = [batch.entries.pop(key) for key in reply.done["refused"]]
        self._set_risk(list(batch.entries.values()), None)
        # The keeper still has the old pages of a moved block whose new descriptor did not reach it.
        stale = [b for b in batch.blocks.values() if b.users and copy.sent.get(b.id, b.moves) != b.moves]
        self._note_refused([*batch.unsendable, *refused, *self._ledger.entries_on(set(stale) - copy.moved)])

    def _send_blocks(self, batch: Batch) -> Exchange[dict[str, int]]:
        """Returns which move of each block was sent, as one may be parked before the keeper answers."""
        moves = {}
        for block in batch.blocks.values():
            with contextlib.suppress(OSError):  # The keeper then refuses the entries on it.
                if block.users and (block.address or block.descriptor is not None):
                    descriptor, moves[block.id] = self._new_descriptor(block), block.moves
                    self._copy.note_offered(block.id)
                    yield from self._client.send({"op": "block", "block": descriptions.block_facts(block)}, descriptor)
        for attachment in batch.attachments:
            with contextlib.suppress(OSError):
                descriptor = memfd_holding(attachment.contents)
                yield from self._client.send({"op": "block", "block": attachment.facts()}, descriptor)
        return moves

    def _new_descriptor(self, block: Block) -> int:
        if block.descriptor is None:
            return self._backend().serving(block.card).export(block)
        return os.dup(block.descriptor)

    def _note_refused(self, entries: list[Entry]) -> None:
        if entries := [entry for entry in entries if not entry.attached]:
            self._set_risk(entries, _NO_DESCRIPTORS)
            self._say_once(f"{_NO_DESCRIPTORS}, so further entries {_AT_RISK}. Raise `ulimit -n`.")

    def _set_risk(self, entries: list[Entry], risk: str | None) -> None:
        for entry in entries:
            if entry.is_current and entry.at_risk != risk:
                entry.at_risk = risk
                self._ledger.touch(entry)

    def tick(self) -> None:
        """Notice a dead or mended keeper, a `gpuws free` in a terminal, and rescued entries whose time is up."""
        with self._lock.held():
            self._tick()

    def _tick(self) -> None:
        if self._name is not None and self._exchange is None:
            try:
                self._client.listen()
            except (Disconnected, ProtocolError):
                self._disconnect()
                self.sync()
        elif self.problem is not None:
            self.sync()
        self.choice.follow_notebook()
        if self._name is not None and self._labelling != self.choice.labelling():
            self.sync()
        if self._exit_note is not None:
            with contextlib.suppress(OSError):  # A child that was ended just as it was forked may have written to it.
                os.ftruncate(self._exit_note, 0)
        self.lending.hear(self._client.events)
        keys = {key for event in self._client.events for key in event.get("free", ())}
        self._client.events.clear()
        self._free_waiting([*self._copy.give_up(keys), *self._expired_names()])

    def _expired_names(self) -> list[str]:
        if self._next_expiry is None or self._next_expiry > (now := time.time()):
            return []
        clocks = {e.name: e.expires for e in self._ledger.by_name.values() if e.expires is not None}
        self._next_expiry = min((expires for expires in clocks.values() if expires > now), default=None)
        return [name for name, expires in clocks.items() if expires <= now]

    def _free_waiting(self, names: list[str]) -> None:
        for name in names:
            if (entry := self._ledger.entry(name)) is not None and entry.is_waiting:
                self._ledger.retire(entry)

    # Closing the workspace.

    def _leave(self, names: list[str]) -> Exchange[None]:
        yield from self._exchange or ()
        while self._copy.is_behind() or (self._has_ended and self._labelling != self.choice.labelling()):
            yield from self._commit()
        keys = list(filter(None, map(self._copy.keys.get, names)))
        for start in range(0, len(keys), BATCH_NAMES):
            drop = keys[start : start + BATCH_NAMES]
            yield from self._request({"op": "commit", "put": [], "drop": drop, "linger": self._linger})

    def _hang_up(self, names_to_drop: list[str], deliberate: bool) -> None:
        if self._name is not None:
            patience = PATIENCE_SECONDS / (10 if self._is_stalled else 2)
            with contextlib.suppress(Disconnected, ProtocolError, OSError):  # Then it counts as a crash.
                self._client.drive(self._leave(names_to_drop), patience)
                if deliberate:
                    self._client.drive(self._request({"op": "close"}), patience)
        self._disconnect()

    def reopen(self) -> None:
        """After a change of settings: leave the waiting entries where they are, and take the others along."""
        with self._lock.held():
            entries = list(self._ledger.by_name.values())
            self._on_leaving()
            self._hang_up([entry.name for entry in entries if not entry.is_waiting], deliberate=True)
            self._heap.slabs.stop_reuse()
            self._left_behind |= {entry.id for entry in entries if entry.is_waiting}
            self._free_waiting([entry.name for entry in entries])
            # The same workspace may be opened again, and its entries must then be new to the ledger.
            self._heap.release_finished(False, (), self._ledger.spans_released)
            self._set_problem(None)
            self._set_risk(entries, None)
            self._retry_at = 0.0
            self._sync()

    def say_goodbye(self) -> None:
        """The process is ending on purpose. After a fatal CUDA error that still counts as a crash."""
        if self._lock.bare.acquire(timeout=_EXIT_SECONDS):
            self._lock.bare.release()  # Whoever had it is not stuck.
            with self._lock.held():
                self._has_ended = True
                self.choice.follow_notebook()
                self._hang_up([], deliberate=not self._backend.fatal_error())

    def leave_to_parent(self) -> None:
        with self._lock.held():
            self._has_ended = True  # First, so that nothing is read from the parent's connection.
            self._disconnect()
            self._on_leaving()
            self._free_waiting(list(self._ledger.by_name))
