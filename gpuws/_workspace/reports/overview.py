"""Answering questions about the whole workspace: the snapshot, what fills the card, and why there was no room."""

import collections
import dataclasses
import heapq
import os

from ..._data.pinned import PinnedMemory
from ..._entries.entry import Entry
from ..._entries.settings import WorkspaceSettings
from ..._entries.store import Store
from ..._memory import pools
from ..._memory.selection import LazyBackend
from ..._units import as_word, format_size
from ..plugins import TRACEBACK, Plugins
from . import cluster_rows, plain_text, readers
from .accounting import WAITING_HERE, Accountant, waiting_elsewhere
from .runs import AUTOMATIC_TITLE, describe_runs, run_in, shown_title
from .snapshot import (
    ROLE_WORDS,
    ArrayInfo,
    DeviceInfo,
    Explanation,
    Snapshot,
    VariableInfo,
    describe,
    describe_checkpoint,
)
from .why import TRIM, HoldersOf, Why

_LARGEST_SHOWN = 6
_WHY_HINT = "%gpu why accounts for all the memory in use."


class Overview:
    def __init__(
        self,
        settings: WorkspaceSettings,
        store: Store,
        backend: LazyBackend,
        plugins: Plugins,
        accountant: Accountant,
        pinned: PinnedMemory,
        why: Why,
    ) -> None:
        self._settings = settings
        self._store = store
        self._backend = backend
        self._plugins = plugins
        self._accountant = accountant
        self._pinned = pinned
        self._why = why
        self._holders: HoldersOf = {}
        self._has_new_holders = False
        self._version = -1  # Of the store, when the entries were last described.
        self._arrays: tuple[ArrayInfo, ...] = ()

    def find_holders(self) -> None:
        """Search for what holds the entries that have lost their names, for later snapshots to show."""
        with self._store.transaction():
            dropped = {info.id for info in self._described() if info.dropped}
            entries = [entry for entry in self._store.entries() if entry.id in dropped] if dropped else []
        holders = self._why.near_holders(heapq.nlargest(plain_text.MOST_ROWS, entries, key=Entry.nbytes))
        with self._store.transaction():
            self._has_new_holders |= holders != self._holders
            self._holders = holders

    def snapshot(self) -> Snapshot:
        """Report without waiting for anything. `arrays` is the same object while nothing changes."""
        backend = self._backend()
        fatal_error = backend.fatal_error()
        variables = self._accountant.top_level_variables()
        devices = tuple(self._accountant.account(device, variables) for device in backend.active_devices())
        with self._store.transaction():
            totals, copies = self._store.blocks.totals(), self._store.checkpoints()
            automatic = (entry for entry in copies if shown_title(entry.title) == AUTOMATIC_TITLE)
            return Snapshot(
                backend=backend.name,
                name=self._store.keeper.workspace_name,
                arrays=self._described(),
                device_bytes=totals.device_bytes,
                parked_bytes=totals.parked_bytes,
                pending_bytes=totals.pending_bytes,
                pinned_bytes=self._pinned.locks.nbytes,
                adopted_bytes=self._accountant.adopted_bytes(),
                capacity=self._settings.capacity,
                devices=devices,
                variables=tuple(variables),
                fatal_error=fatal_error,
                ram_bytes=totals.ram_bytes,
                loans=readers.describe_loans(self._store),
                checkpoints=tuple(map(describe_checkpoint, self._store.users_checkpoints())),
                # A cell that ended with a fatal error could not note that it had.
                runs=describe_runs(copies, None if fatal_error else os.getpid(), self._store.is_on_disk),
                automatic_checkpoints=tuple(map(describe_checkpoint, automatic)),
            )

    def _described(self) -> tuple[ArrayInfo, ...]:
        """Only the entries that have changed since the last call are described again."""
        if self._version != self._store.version or self._has_new_holders:
            known = {info.id: info for info in self._arrays if not (info.dropped and self._has_new_holders)}
            version, self._has_new_holders = self._version, False
            entries = self._store.entries()
            self._arrays = tuple((e.revision <= version and known.get(e.id)) or self.describe(e) for e in entries)
            if (cluster := self._plugins.cluster) is not None:
                self._arrays += tuple(cluster_rows.leftover_row(each, cluster) for each in cluster.leftovers())
            self._version = self._store.version
        return self._arrays

    def describe(self, entry: Entry) -> ArrayInfo:
        info = describe(entry, self._store.keeper.risk_to(entry), self._holders)
        if self._store.is_on_disk(entry):
            info = dataclasses.replace(info, on_disk=True)
        if loans := readers.loans_of(self._store, entry):
            info = dataclasses.replace(info, readers=readers.names_of(loans))
        if entry.spread:
            return cluster_rows.on_cluster(info, entry.spread, self._plugins.cluster)
        if not info.shared_bytes:
            return info
        users = self._store.entries_using(member.span for member in entry.members if member.is_borrowed)
        owners = (user for user in users if user.born < entry.born and user.nbytes())
        return dataclasses.replace(info, borrows_from=tuple(owner.id for owner in owners))

    def _waiting_elsewhere(self) -> dict[str, int]:
        return waiting_elsewhere(self._settings.runtime_dir) if self._backend().shareable else {}

    def _variables(self) -> list[VariableInfo]:
        return self._accountant.all_variables(TRIM if self._settings.release_history else None)

    def whole_card(self) -> Explanation:
        backend, variables, elsewhere = self._backend(), self._variables(), self._waiting_elsewhere()
        devices = tuple(
            self._with_entries(self._accountant.account(device, variables, elsewhere.get(backend.cards[device], 0)))
            for device in backend.active_devices()
        )
        return Explanation("\n".join(plain_text.account(device, backend.name) for device in devices), devices=devices)

    def _bytes_by_role(self, entry: Entry, device: int) -> collections.Counter[str]:
        """Those on the device, under labels such as `model (parameters)`."""
        card, found = self._backend().cards[device], collections.Counter[str]()
        for member in () if entry.attached else entry.members:
            block = member.span.block
            if member.state != "released" and not member.is_borrowed and block.card == card and not block.parked:
                role = member.buffer and member.buffer.role != "data" and ROLE_WORDS[member.buffer.role]
                found[f"{entry.name} ({role})" if role else shown_title(entry.title)] += member.span.nbytes
        return found

    def _with_entries(self, device: DeviceInfo) -> DeviceInfo:
        live, waiting, has_waiting_object = collections.Counter[str](), collections.Counter[str](), False
        for entry in (*self._store.entries(), *self._store.checkpoints()):
            (waiting if entry.is_waiting else live).update(self._bytes_by_role(entry, device.index))
            has_waiting_object |= entry.is_waiting and entry.is_object
        parts = []
        for part in device.parts:
            if part.kind == "workspace":
                part = dataclasses.replace(part, entries=tuple(live.most_common()))
            elif part.label == WAITING_HERE:
                label = "waiting from before a restart" if has_waiting_object else part.label
                part = dataclasses.replace(part, label=label, entries=tuple(waiting.most_common()))
            parts.append(part)
        return dataclasses.replace(device, parts=tuple(parts))

    def no_room(self, request: str, device: int, obstacle: str | None) -> str:
        """The message for an allocation that nothing could save."""
        snapshot = self.snapshot()
        lines = [f"No room for {request}.", *plain_text.summary(snapshot), *self._largest_holders(device, "free")]
        lines += [note for each in snapshot.devices if each.index == device for note in each.notes]
        if self._backend().has_context(device) and (limit := pools.cupy_limit(self._accountant.cupy_allocator())):
            lines.append(f"CuPy's pool is limited to {format_size(limit)}, by set_limit or CUPY_GPU_MEMORY_LIMIT.")
        lines += [f"Nothing more was parked: {obstacle}."] if obstacle else []
        lines += ["%config GPUWorkspace.capacity changes the capacity."] if snapshot.capacity else []
        return "\n".join([*lines, _WHY_HINT])

    def no_room_for_pytorch(self, device: int, releases_traceback: bool) -> str:
        """What to add to PyTorch's own error."""
        backend = self._backend()
        card = self._accountant.account(device, [])
        lines = [f"gpuws: {plain_text.device_line(card, backend.name)}", *card.notes]
        lines += self._largest_holders(device, "park" if backend.shareable else "free", releases_traceback)
        if releases_traceback:
            lines.append("Tensors that only this traceback holds are released now. %debug still works.")
        return "\n".join([*lines, _WHY_HINT])

    def _largest_holders(self, device: int, verb: str, releases_traceback: bool = False) -> list[str]:
        """`verb` is the subcommand to suggest for an entry."""
        largest = []
        for entry in self._store.entries():
            if roles := self._bytes_by_role(entry, device):
                line = f"%gpu {'why' if entry.has_lost_name() else verb} {as_word(entry.name)}"
                largest.append((roles.total(), roles.most_common(1)[0][0], line))
        runs = collections.Counter[str]()
        for entry in self._store.checkpoints():
            if not entry.checkpoint or not (nbytes := self._bytes_by_role(entry, device).total()):
                continue
            if (run := run_in(entry.title)) is not None:
                runs[run] += nbytes
            elif not entry.checkpoint.is_automatic:
                largest.append((nbytes, entry.title, f"%gpu free --checkpoint {as_word(entry.checkpoint.label)}"))
        largest += [(nbytes, f"run {run}", f"%gpu free {run}") for run, nbytes in runs.items()]
        for variable in self._variables():
            if variable.device == device:
                label = f"{variable.name} ({variable.role})" if variable.role else variable.name
                is_released = releases_traceback and variable.name == TRACEBACK
                largest.append((variable.nbytes, label, "" if is_released else variable.release or "%gpu why"))
        if elsewhere := self._waiting_elsewhere().get(self._backend().cards[device]):
            largest.append((elsewhere, "other workspaces", "!gpuws ls"))
        table = [("", name, format_size(n), line) for n, name, line in sorted(largest, reverse=True)[:_LARGEST_SHOWN]]
        return ["The largest holders, and what to type:", plain_text.aligned(table, right=2)] if table else []
