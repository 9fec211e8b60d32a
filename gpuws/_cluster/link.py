"""The notebook's line to one Dask client's scheduler. All talk happens on that client's event loop."""

import asyncio
import concurrent.futures
import time
import weakref
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, NamedTuple, TypeVar

from .._entries.cluster import Share, Spread
from .._errors import Error
from .._units import format_list
from . import versions, worker_plugin
from .scheduler_plugin import Router

T = TypeVar("T")

_POLL_SECONDS = 0.05
_CLIENT_HAS_CLOSED = "The Dask client has closed. Make a new one, and run the declaration again."


class Claim(NamedTuple):
    """All that a workspace wants of the cluster."""

    owner: str
    linger: float
    arrays: Mapping[str, tuple[bool, Spread]]  # By id, each with whether it is kept.


class Inventory(NamedTuple):
    backend: str
    held: frozenset[int]  # The chunks that workers have of the array that was asked about.


class SchedulerLink:
    def __init__(self, client: Any) -> None:
        self.shares: dict[str, tuple[Share, ...]] | None = None  # As last heard.
        self.claim: Claim | None = None  # The newest, whether or not it has been sent.
        self.sending: concurrent.futures.Future[None] | None = None
        self.sent_at = 0.0
        self._client = weakref.ref(client)
        self._scheduler_id: str | None = None  # Of the one that has the plugins.
        self._turn = asyncio.Lock()

    @property
    def client(self) -> Any:
        """None once it has closed."""
        client = self._client()
        return client if client is not None and client.status not in ("closing", "closed") else None

    def _start(self, talk: Callable[[Any], Coroutine[Any, Any, T]]) -> concurrent.futures.Future[T]:
        if (client := self.client) is None:
            raise Error(_CLIENT_HAS_CLOSED)
        return asyncio.run_coroutine_threadsafe(talk(client), client.loop.asyncio_loop)

    def wait(self, future: concurrent.futures.Future[T], seconds: float = float("inf")) -> T:
        """Raises `TimeoutError` after so many seconds. A client that closes never finishes what it had begun."""
        deadline = time.monotonic() + seconds
        while not concurrent.futures.wait([future], _POLL_SECONDS).done:
            if time.monotonic() > deadline:
                raise TimeoutError
            if self.client is None:
                raise Error(_CLIENT_HAS_CLOSED)
        return future.result()

    def send(self, claim: Claim) -> concurrent.futures.Future[None]:
        self.claim, self.sent_at = claim, time.monotonic()
        self.sending = self._start(self._send)
        return self.sending

    async def _send(self, client: Any) -> None:
        async with self._turn:
            await self._install(client)
            claim = self.claim
            assert claim is not None
            wanted = {id_: (kept, list(spread.recipes)) for id_, (kept, spread) in claim.arrays.items()}
            message = {"client": client.id, "owner": claim.owner, "linger": claim.linger, "wanted": wanted}
            answer = await client.scheduler.gpuws(action="claim", recipes={}, **message)
            if lacks := answer["lacks"]:
                known = {id_: text for _, spread in claim.arrays.values() for id_, text in spread.recipes.items()}
                await client.scheduler.gpuws(action="claim", recipes={id_: known[id_] for id_ in lacks}, **message)
            self.shares = {id_: tuple(Share(*row) for row in rows) for id_, rows in answer["shares"].items()}

    async def _install(self, client: Any) -> None:
        # A client connects again by itself to a scheduler that has taken its old one's address.
        if self._scheduler_id != (scheduler_id := (await client.scheduler.identity(n_workers=0))["id"]):
            versions.require_same({"the scheduler": await client.run_on_scheduler(versions.probe())})
            await client.register_plugin(Router())
            await client.register_plugin(worker_plugin.new_plugin())
            self._scheduler_id = scheduler_id

    def census(self, array_id: str | None = None) -> Inventory:
        """Waits for the workers that are starting, or are expected back with chunks of the array."""
        while True:
            found = self.wait(self._start(lambda client: client.scheduler.gpuws(action="census", array_id=array_id)))
            if found["is_settled"] and (found["names"] or not found["is_restarting"]):
                break
            time.sleep(_POLL_SECONDS)
        labels = {at: f"worker {at}" if at == name else f"worker {name} ({at})" for at, name in found["names"].items()}
        if declined := {at: reason for at, reason in found["declined"].items() if at in labels}:
            answers = self.client.run(versions.probe(), workers=list(declined), on_error="ignore")
            versions.require_same({labels[at]: answer for at, answer in answers.items()})
            faults = [f"{labels[at]} cannot hold chunks: {reason.rstrip('.')}" for at, reason in declined.items()]
            raise Error(f"On this cluster, {format_list(faults, 3)}. Mend that, and start the workers again.")
        backends = {backend: labels[at] for at, backend in found["backends"].items()}
        if not backends:
            raise Error("The cluster has no workers. Start some, or wait for them with client.wait_for_workers(1).")
        if len(backends) > 1:
            raise Error(
                f"An array's chunks must be of one kind, but {backends['cuda']} has a GPU and {backends['host']} uses "
                "host memory. Run `gpuws doctor` beside that worker, or set GPUWS_BACKEND=host for them all."
            )
        return Inventory(next(iter(backends)), frozenset(found["held"]))
