"""The scheduler plugin: it restricts each task that reads a chunk to the worker that has it.

While a dead worker is expected back, its tasks stay restricted to its old address, so Dask has them wait.
"""

import asyncio
import contextlib
import math
import time
from collections.abc import Coroutine, Mapping, Sequence
from typing import Any, NamedTuple

import dask
from dask.utils import parse_timedelta
from distributed import SchedulerPlugin

from .._entries.settings import WorkspaceSettings
from . import names
from .directory import Directory, Held, Listing
from .tasks import chunks_used_by

_NOWHERE = "no worker yet"  # No worker has this address, so a task that is restricted to it waits.
_LONGEST_START_SECONDS = 120.0  # For a nanny to bring its worker back, and for a worker to open its workspace.
_ANSWER_SECONDS = 5.0
_POLL_SECONDS = 0.25


class _Worker(NamedTuple):
    name: str
    nanny: str | None
    backend: str


class Router(SchedulerPlugin):
    name = names.PLUGIN
    idempotent = True

    async def start(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._directory = Directory()
        self._workers: dict[str, _Worker] = {}  # By address, those that have said what they hold.
        self._away: dict[str, _Worker] = {}  # Those that have died, and may be back.
        self._starting = dict.fromkeys(scheduler.workers, time.monotonic())
        self._declined: dict[str, str] = {}  # With the reason.
        self._routed: dict[Any, tuple[str, int]] = {}  # By key, the chunk that decides where a task runs.
        self._chores: set[asyncio.Task[None]] = set()
        scheduler.handlers[names.PLUGIN] = self._answer
        self._in_background(self._watch_clocks())

    async def close(self) -> None:
        for chore in self._chores:
            chore.cancel()

    def _in_background(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._chores.add(chore := asyncio.ensure_future(work))
        chore.add_done_callback(self._chores.discard)
        return chore

    async def _answer(self, action: str, **details: Any) -> Any:
        """The scheduler's `gpuws` handler. Workers and notebooks reach each `_on_ACTION` method through it."""
        return await getattr(self, f"_on_{action}")(**details)

    # Routing tasks.

    def update_graph(self, scheduler: Any, *, tasks: list[Any], **others: Any) -> None:
        if not self._directory.arrays:
            return
        # A task that reads a chunk depends on nothing. One that holds a chunk may, and is seen only in a declaration.
        is_declaring = any(str(key[0] if type(key) is tuple else key).startswith("hold-") for key in others["keys"])
        found = []
        for task in map(scheduler.tasks.__getitem__, tasks):
            if task.key not in self._routed and (is_declaring or not task.dependencies):
                uses = [use for use in chunks_used_by(task.run_spec) if use[0] in self._directory.arrays]
                if uses:
                    found.append((max(uses, key=lambda use: use[2])[:2], task))
        # In the order of the chunks, so that arrays of one shape are dealt out to the workers alike.
        for chunk, task in sorted(found, key=lambda pair: pair[0]):
            self._routed[task.key] = chunk
            self._restrict(task)

    def transition(self, key: Any, start: Any, finish: Any, *args: Any, **others: Any) -> None:
        if finish == "forgotten":
            self._routed.pop(key, None)

    def restart(self, scheduler: Any) -> None:
        self._routed.clear()

    def _home(self, listing: Listing, number: int) -> str:
        if number not in listing.homes:
            if self._starting or not self._workers:  # One that is starting may have the chunk.
                return _NOWHERE
            listing.settle(number, min(self._workers, key=lambda at: (listing.load[at], self._workers[at].name)))
        return listing.homes[number]

    def _restrict(self, task: Any) -> None:
        array_id, number = self._routed[task.key]
        listing = self._directory.arrays.get(array_id)
        task.worker_restrictions = None if listing is None else {self._home(listing, number)}
        task.host_restrictions, task.loose_restrictions = None, False

    def _reroute(self) -> None:
        tasks = [task for task in map(self._scheduler.tasks.get, self._routed) if task is not None]
        for task in tasks:
            self._restrict(task)
        stuck = {task.key: "processing" for task in reversed(tasks) if task.state == "no-worker"}
        self._scheduler.transitions(stuck, f"gpuws-{time.time()}")

    # Workers coming and going.

    def add_worker(self, scheduler: Any, worker: str) -> None:
        self._starting[worker] = time.monotonic()

    def remove_worker(self, scheduler: Any, worker: str, **others: Any) -> None:
        self._declined.pop(worker, None)
        if self._starting.pop(worker, None) is not None:
            self._reroute()
        if worker in self._workers:
            self._away[worker] = self._workers.pop(worker)
            self._in_background(self._wait_for_return(worker, self._away[worker]))

    def valid_workers_downscaling(self, scheduler: Any, workers: list[Any]) -> list[Any]:
        """To an adaptive cluster, a worker that holds only chunks would look empty."""
        listings = self._directory.arrays.values()
        return [state for state in workers if not any(listing.load[state.address] for listing in listings)]

    async def _wait_for_return(self, address: str, worker: _Worker) -> None:
        start = time.monotonic()
        patience = parse_timedelta(dask.config.get("distributed.deploy.lost-worker-timeout"))
        while self._away.get(address) is worker and (waited := time.monotonic() - start) < _LONGEST_START_SECONDS:
            if waited >= patience and not self._starting and not await self._is_running(worker.nanny):
                break
            await asyncio.sleep(_POLL_SECONDS)
        if self._away.get(address) is worker:
            self._give_up(address)
            self._reroute()

    async def _is_running(self, nanny: str | None) -> bool:
        if nanny is None:
            return False
        try:
            await asyncio.wait_for(self._scheduler.rpc(nanny).identity(), _ANSWER_SECONDS / 2)
        except OSError:
            return False
        return True

    def _give_up(self, address: str) -> None:
        del self._away[address]
        for listing in self._directory.arrays.values():
            listing.evict(address)

    async def _on_enrol(self, address: str, backend: str, chunks: Sequence[tuple[str, int, Any]]) -> dict[str, Any]:
        if (state := self._scheduler.workers.get(address)) is None:
            return {"surplus": {}, "marks": {}}
        for gone in [at for at, away in self._away.items() if at == address or (state.nanny or at) == away.nanny]:
            self._give_up(gone)
        self._workers[address] = _Worker(str(state.name), state.nanny, backend)
        self._starting.pop(address, None)
        surplus: dict[str, list[int]] = {}
        marks, expires = {}, time.monotonic() + WorkspaceSettings().linger
        for array_id, number, facts in chunks:
            listing = self._directory.listing_for_found(array_id, expires)
            if listing is None or not listing.note_held(number, address, Held(*facts), self._workers):
                surplus.setdefault(array_id, []).append(number)
            elif listing.kept is not None:
                marks[array_id] = listing.kept
        self._reroute()
        return {"surplus": surplus, "marks": marks}

    async def _on_decline(self, address: str, reason: str) -> None:
        self._declined[address] = reason
        self._starting.pop(address, None)
        self._reroute()

    # What tasks ask.

    async def _on_held(self, address: str, array_id: str, number: int, facts: Sequence[int]) -> bool | None:
        """Whether the chunk is to be kept. None if it is to be freed."""
        if (listing := self._directory.arrays.get(array_id)) is None or address not in self._workers:
            return None
        return bool(listing.kept) if listing.note_held(number, address, Held(*facts), self._workers) else None

    async def _on_missed(self, address: str, array_id: str, number: int) -> str:
        if array_id not in self._directory.recipes:
            return "unknown"
        if (listing := self._directory.arrays.get(array_id)) is None:
            return "compute"
        return "hold" if self._home(listing, number) == address else "elsewhere"

    async def _on_recipe(self, array_id: str) -> str:
        return self._directory.recipes[array_id]

    # What notebooks ask.

    async def _on_claim(
        self, client: str, owner: str, linger: float, wanted: Mapping[str, Any], recipes: Mapping[str, str]
    ) -> dict[str, Any]:
        directory = self._directory
        directory.recipes.update(recipes)
        await self._tell_workers(directory.claim(client, owner, linger, wanted))
        directory.forget_recipes(array_id for array_id, _ in self._routed.values())
        listings = {array_id: directory.arrays[array_id] for array_id in wanted if array_id in directory.arrays}
        return {
            "shares": {array_id: self._shares(listing) for array_id, listing in listings.items()},
            "lacks": list({s for listing in listings.values() for s in listing.sources} - directory.recipes.keys()),
        }

    def _shares(self, listing: Listing) -> list[tuple[str, int, int, int, bool]]:
        """The fields of a `Share` for each worker."""
        by_worker: dict[str, list[Held]] = {}
        for number, facts in listing.held.items():
            by_worker.setdefault(listing.homes[number], []).append(facts)
        known = self._away | self._workers
        return sorted(
            (known[at].name, len(held), sum(h.nbytes for h in held), sum(h.checksum for h in held), at in self._away)
            for at, held in by_worker.items()
        )

    async def _on_census(self, array_id: str | None) -> dict[str, Any]:
        listing = self._directory.arrays.get(array_id or "")
        is_awaited = listing is not None and any(listing.load[address] for address in self._away)
        return {
            "is_settled": not self._starting and not is_awaited,
            "is_restarting": bool(self._away),
            "names": {address: str(state.name) for address, state in self._scheduler.workers.items()},
            "backends": {address: worker.backend for address, worker in self._workers.items()},
            "declined": self._declined,
            "held": list(listing.held) if listing else [],
        }

    def remove_client(self, scheduler: Any, client: str) -> None:
        for listing in self._directory.arrays.values():
            if listing.client == client and math.isinf(listing.expires):
                listing.expires = time.monotonic() + listing.linger

    async def _tell_workers(self, marks: Mapping[str, bool | None]) -> None:
        async def tell(address: str) -> None:
            with contextlib.suppress(OSError):  # It has died, and is told when it enrols again.
                await self._scheduler.rpc(address).gpuws(marks=marks)

        if marks and self._workers:
            self._reroute()
            calls = [self._in_background(tell(address)) for address in self._workers]
            await asyncio.wait(calls, timeout=_ANSWER_SECONDS)

    async def _watch_clocks(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            now = time.monotonic()
            for address in [at for at, since in self._starting.items() if now - since > _LONGEST_START_SECONDS]:
                await self._on_decline(address, "it did not open its workspace in time")
            expired = [array_id for array_id, listing in self._directory.arrays.items() if listing.expires <= now]
            for array_id in expired:
                self._directory.free(array_id)
            await self._tell_workers(dict.fromkeys(expired))
