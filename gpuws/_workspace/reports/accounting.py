"""Dividing a device's used memory among those who hold it."""

import contextlib
from typing import Any, NamedTuple

from ..._entries.store import Store
from ..._keeper import client
from ..._keeper.rendezvous import Unavailable
from ..._memory import foreign, pools, system
from ..._memory.cupy_allocator import AllocatorHook
from ..._memory.foreign import AdoptedMemory
from ..._memory.selection import LazyBackend
from ..._units import MiB, format_size
from ..plugins import Plugins
from . import readers
from .ordinary import ADOPTED, OrdinaryArrays, by_variable, counted_once
from .snapshot import DeviceInfo, Part, VariableInfo

WAITING_HERE = "waiting arrays"
_POOLED = {"CuPy": "CuPy array", "PyTorch": "PyTorch tensor"}
_HIDDEN_USE = "PyTorch's cache: unavailable, as its pluggable allocator keeps no figures. It is part of the rest."
_WORTH_A_NOTE = 16 * MiB


class Usage(NamedTuple):
    workspace: int
    other: int  # On CUDA, what is in use in CuPy's and PyTorch's pools. On the host, the process's private RAM.


def _shape_and_dtype(value: Any) -> tuple[tuple[int, ...], str]:
    family = foreign.family_of(type(value))
    assert family is not None
    if family.label.startswith("Numba"):
        return tuple(value.shape), str(value.dtype)
    shape, dtype = (getattr(family.base, name).__get__(value) for name in ("shape", "dtype"))
    return tuple(shape), str(dtype).removeprefix("torch.")


def waiting_elsewhere(runtime_dir: str) -> dict[str, int]:
    """For each card, the bytes that the keeper holds for workspaces that no process has open."""
    totals: dict[str, int] = {}
    with contextlib.suppress(Unavailable):
        closed = (workspace for workspace in client.survey(runtime_dir)[1] if workspace.pid is None)
        for block in (block for workspace in closed for block in workspace.blocks.values() if not block["parked"]):
            totals[block["card"]] = totals.get(block["card"], 0) + block["size"]
    return totals


class Accountant:
    """Knows the memory outside the workspace: variables, the frameworks' pools, and what was adopted."""

    def __init__(
        self,
        store: Store,
        backend: LazyBackend,
        plugins: Plugins,
        adopted: AdoptedMemory,
        allocator: AllocatorHook,
    ) -> None:
        self._store = store
        self._backend = backend
        self._plugins = plugins
        self._adopted = adopted
        self._allocator = allocator

    def ordinary_arrays(self) -> OrdinaryArrays:
        return OrdinaryArrays(
            self._backend(), [*self._store.blocks.all(), *self._store.blocks.attached()], self._adopted
        )

    def adopted_bytes(self) -> int:
        return sum(adopted.layout.nbytes for adopted in list(self._adopted.values()))

    def cupy_allocator(self) -> object:
        """The user's own allocator, whose pool counts beside CuPy's default one."""
        return self._allocator.users_allocator()

    def pool_use(self, device: int) -> list[pools.PoolUse]:
        return pools.pool_use(device, self.cupy_allocator()) if self._backend().has_context(device) else []

    def usage(self) -> Usage | None:
        """Takes microseconds and no lock. None until the backend is in use, and after a fatal error."""
        backend, workspace = self._backend.started, self._store.blocks.device_bytes
        if backend is None or backend.fatal_error():
            return None
        if backend.name == "host":  # Plain allocations are private RAM too, and must not count twice.
            return Usage(workspace, max(system.private_ram() - (0 if backend.shareable else workspace), 0))
        uses = (use for device in backend.active_devices() for use in self.pool_use(device))
        return Usage(workspace, sum(use.used_bytes for use in uses))

    def top_level_variables(self) -> list[VariableInfo]:
        """The ordinary arrays that variables hold directly. Cheap enough for a live display."""
        ordinary = self.ordinary_arrays()
        variables = self._plugins.frontend.variables(without=self._store.bound_names())
        sightings = [(name, sighting) for name, value in variables.items() if (sighting := ordinary.match(value))]
        return [
            VariableInfo(
                ", ".join(names), s.family, *_shape_and_dtype(variables[names[0]]), s.allocation.nbytes, s.device
            )
            for s, names in counted_once(sightings)
        ] + self._nameless_adopted({sighting.allocation.address for _, sighting in sightings})

    def _nameless_adopted(self, named: set[int]) -> list[VariableInfo]:
        return [
            VariableInfo(f"at {address:#x}", ADOPTED, layout.shape, layout.dtype.name, layout.nbytes, device)
            for address, device, layout, _ in list(self._adopted.values())
            if address not in named
        ]

    def all_variables(self, line_for_old_models: str | None) -> list[VariableInfo]:
        """The ordinary arrays that variables reach in any way, summed for each variable."""
        listed, addresses = by_variable(self._plugins, self.ordinary_arrays(), line_for_old_models)
        return listed + self._nameless_adopted(addresses)

    def _attached_bytes(self, card: str, counts_waiting: bool) -> int:
        """Leaves out what another part counts: this workspace's own memory, and maybe what waits in others."""
        if not self._store.blocks.attached():
            return 0
        by_source, own_name = {}, self._store.keeper.workspace_name
        for entry in self._store.entries():
            if (facts := entry.attached) is None:
                continue
            is_waiting = counts_waiting and facts.owner_pid is None and facts.is_still_owned
            if facts.workspace != own_name and not is_waiting:
                spans = {m.span for m in entry.live_members() if m.span.block.card == card and not m.span.block.parked}
                by_source[facts.title, facts.is_still_owned] = sum(span.nbytes for span in spans)
        return sum(by_source.values())

    def account(self, device: int, variables: list[VariableInfo], elsewhere: int = 0) -> DeviceInfo:
        backend = self._backend()
        card = backend.cards[device]
        state, (own, waiting) = backend.state(device), self._store.blocks.on_card(card)
        parts = [
            Part("workspace", "workspace", own - waiting),
            Part("waiting", WAITING_HERE, waiting),
            Part("waiting", "waiting in other workspaces", elsewhere),
            Part(
                "other", "freed or parked here, and still held by readers", readers.bytes_left_behind(self._store, card)
            ),
            Part("other", "attached from other workspaces", self._attached_bytes(card, bool(elsewhere))),
        ]
        variables = sorted((v for v in variables if v.device == device), key=lambda v: -v.nbytes)
        parts += [Part("variable", f"{v.name} ({v.role or v.family})", v.nbytes) for v in variables]
        uses = self.pool_use(device)
        pooled = [_POOLED[use.framework] for use in uses]
        unnamed = sum(use.used_bytes for use in uses) - sum(v.nbytes for v in variables if v.family in pooled)
        notes = []
        if backend.has_context(device):
            plans, preallocated = pools.fft_plans(device), pools.jax_pool(device)
            unnamed -= plans.nbytes
            parts += [Part("cache", plans.label, plans.nbytes), Part("other", preallocated.label, preallocated.nbytes)]
            large = (reserve for reserve in (plans, preallocated) if reserve.nbytes >= _WORTH_A_NOTE)
            notes = [f"{each.label}: {format_size(each.nbytes)}. {each.remedy}." for each in large]
            notes += [_HIDDEN_USE] if pools.torch_hides_its_use() else []
        notes += readers.notes(self._store)
        parts.append(Part("variable", "other arrays of CuPy and PyTorch", max(unnamed, 0)))
        parts += [Part("cache", f"{use.framework}'s cache", use.cached_bytes) for use in uses]
        if state.total_bytes is not None and state.free_bytes is not None:
            rest = state.total_bytes - state.free_bytes - sum(part.nbytes for part in parts)
            others = "CUDA contexts, other libraries" if backend.name == "cuda" else "Python itself"
            parts.append(Part("other", f"the rest: {others} and other processes", rest))
        shown = tuple(part for part in parts if part.nbytes or part.kind == "workspace")
        return DeviceInfo(
            device, state.name, state.total_bytes, state.free_bytes, state.utilisation, shown, tuple(notes)
        )
