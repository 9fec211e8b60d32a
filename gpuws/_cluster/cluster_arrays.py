"""The notebook's side: declaring arrays on a cluster, and keeping the cluster up with the workspace.

The workspace's entries are the truth. The scheduler is sent all of them, never a change, so a new scheduler, or one
that missed a message, catches up in the same way.
"""

import atexit
import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import dask
import numpy as np
from distributed import Client

from .._entries import out_of_date, reach
from .._entries.cluster import CAME_OUT_DIFFERENTLY, Leftover, Share, Spread
from .._entries.entry import OutOfDate
from .._errors import Error
from .._memory.dtypes import name_of
from .._process import identity, in_forked_child
from .._units import plural
from .._workspace.runtime import Runtime
from . import chunk_layer, cupy_frames, names, recipes, spreading
from .link import Claim, SchedulerLink

_REPORT_SECONDS = 1.0  # How often the scheduler is asked where the chunks are.
_PATIENCE_SECONDS = 6.0
_LEAVING_SECONDS = 1.0


class ClusterArrays:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._store = runtime.store
        self._links: list[SchedulerLink] = []  # The current client's is the last.
        self._known: dict[str, Leftover] = {}  # By id: the entries' arrays, and those that have left but are in use.
        self._leftovers: list[Leftover] = []
        self._unfinished: dict[str, tuple[int, Spread]] = {}  # Each with the thread that is declaring it.
        self._shown: dict[str, tuple[Share, ...]] | None = None
        self._shown_leftovers: list[Leftover] = []
        self._nameless_owner = os.urandom(8).hex()
        self._has_left = False
        self._lock = threading.RLock()
        runtime.housekeeper.start()
        runtime.session.machinery.append(self)
        in_forked_child(self._leave_to_parent)
        atexit.register(self.leave)  # It then runs before Dask's own handler closes the client.

    def _leave_to_parent(self) -> None:
        self._has_left, self._lock = True, threading.RLock()

    # Declaring.

    @contextlib.contextmanager
    def declaring(self) -> Iterator[None]:
        link = self._required_link()
        self._store.refresh()
        link.wait(self._send(link))
        try:
            yield
        finally:
            with self._lock:
                thread = threading.get_ident()
                self._unfinished = {id_: pair for id_, pair in self._unfinished.items() if pair[0] != thread}
            self.catch_up()

    def plan(self, names: Sequence[str], evaluate: Callable[[], list[object]]) -> list[object]:
        # The other method, P2P, cannot compute one lost chunk by itself.
        with dask.config.set({"array.rechunk.method": dask.config.get("array.rechunk.method", None) or "tasks"}):
            values = evaluate()
        known = {array_id: each.spread.recipes for array_id, each in list(self._known.items())}
        pairs = zip(names, values, strict=True)
        return [None if name == "_" and len(names) > 1 else spreading.plan_for(name, v, known) for name, v in pairs]

    def spread(self, plan: spreading.Plan) -> tuple[object, Spread]:
        link = self._required_link()
        backend, array_id = link.census().backend, names.new_array_id(plan.name, self._owner())
        needed = {**plan.inherited, array_id: recipes.encode(plan.recipe)}
        spread = Spread(array_id, (), name_of(plan.dtype), len(plan.recipe.keys), backend, needed)
        with self._lock:
            self._unfinished[array_id] = (threading.get_ident(), spread)
        link.wait(self._send(link))
        shapes = spreading.hold(link.client, array_id, plan.recipe, range(spread.chunks))
        chunks = spreading.measured_chunks(plan, shapes)
        xp = self._runtime.backend().xp if backend == "cuda" else np
        array = chunk_layer.array_over(array_id, chunks, xp.empty((0,) * len(chunks), plan.dtype))
        link.wait(self._send(link))
        checksum = _checksum_of(spread, (link.shares or {}).get(array_id))
        return array, spread._replace(shape=tuple(map(sum, chunks)), checksum=checksum)

    def mend(self, name: str, spread: Spread) -> list[str]:
        link = self._required_link()
        census = link.census(spread.id)
        if census.backend != spread.backend:
            raise Error(
                f"{name} was made by workers on the {spread.backend} backend, and these use the {census.backend} "
                "backend. --fresh or fresh=True makes it again on these."
            )
        if not (lost := [number for number in range(spread.chunks) if number not in census.held]):
            return []
        spreading.hold(link.client, spread.id, recipes.decode(spread.recipes[spread.id]), lost)
        link.wait(self._send(link))  # Its answer has the checksums, which show whether they came out the same.
        with self._lock:
            self._show_changes()
        return [f"{len(lost)} of {plural(spread.chunks, 'chunk')} computed again"]

    def _required_link(self) -> SchedulerLink:
        if (client := _current_client()) is None:
            raise Error(
                "There is no Dask client to declare on. Make one first: client = distributed.Client(), "
                "or distributed.Client(ADDRESS) for a running scheduler."
            )
        if client.asynchronous:
            raise Error("A declaration waits for its chunks, so it needs a Client made without asynchronous=True.")
        return self._link_to(client)

    def _link_to(self, client: Any) -> SchedulerLink:
        cupy_frames.register(self._runtime.backend.started)
        with self._lock:
            link = next((link for link in self._links if link.client is client), None) or SchedulerLink(client)
            self._links = [*(other for other in self._links if other is not link and other.client), link]
            return link

    # Keeping up.

    def _owner(self) -> str:
        name = self._store.keeper.workspace_name
        return self._nameless_owner if name is None else names.owner_for(name)

    def _claim(self) -> Claim:
        """Call with the lock held, and send it before letting go, so that no older claim overtakes it."""
        with self._store.transaction():
            entries = [(entry, entry.spread) for entry in self._store.object_entries() if entry.spread]
        arrays = {spread.id: (entry.kept, spread) for entry, spread in entries}
        self._known |= {spread.id: Leftover(entry.name, spread) for entry, spread in entries}
        self._known = {id_: each for id_, each in self._known.items() if id_ in arrays or id_ in chunk_layer.leases()}
        self._leftovers = [each for id_, each in self._known.items() if id_ not in arrays]
        unnamed = [*(each.spread for each in self._leftovers), *(spread for _, spread in self._unfinished.values())]
        linger = self._runtime.settings.linger if self._store.keeper.workspace_name else 0.0
        return Claim(self._owner(), linger, {spread.id: (False, spread) for spread in unnamed} | arrays)

    def _send(self, link: SchedulerLink) -> Any:
        with self._lock:
            return link.send(self._claim())

    def _let_go_of_hidden(self) -> None:
        """An old output or a traceback does not keep chunks. If it is used after all, they are computed again."""
        plugins = self._runtime.plugins
        if not self._leftovers or (namespace := self._runtime.session.namespace) is None:
            return
        variables = plugins.variables()
        reached = reach.reach_of(set(variables), namespace, plugins.machinery())
        for leftover in self._leftovers:
            array_id = leftover.spread.id
            if reached.is_unbounded or identity(chunk_layer.leases().get(array_id)) in reached.identities:
                holders = tuple(name for name, value in variables.items() if chunk_layer.reads(value, array_id))
                self._known[array_id] = leftover._replace(holders=holders)
            else:
                del self._known[array_id]

    def tend(self, is_users_thread: bool) -> None:
        self._tend(is_users_thread, _REPORT_SECONDS)

    def _tend(self, is_users_thread: bool, oldest_report: float) -> None:
        if self._has_left:
            return
        with self._lock:
            claim = self._claim()
            if is_users_thread and self._leftovers:
                self._let_go_of_hidden()
                claim = self._claim()
            if claim.arrays and (client := _current_client()) is not None and not client.asynchronous:
                self._link_to(client)
            for link in self._links:
                is_idle = link.sending is None or link.sending.done()
                age = time.monotonic() - link.sent_at if is_idle else 0.0
                if link.claim != claim or (claim.arrays and age >= oldest_report):
                    with contextlib.suppress(Error, RuntimeError):  # Its client has closed.
                        link.send(claim)
            self._show_changes()

    def _show_changes(self) -> None:
        shares = next((link.shares for link in reversed(self._links) if link.client), None)
        if (shares, self._leftovers) != (self._shown, self._shown_leftovers):
            self._shown, self._shown_leftovers = shares, self._leftovers
            self._store.note_cluster_changed()
        with self._store.transaction():
            for entry in self._store.object_entries():
                if (
                    (spread := entry.spread)
                    and spread.checksum is not None
                    and entry.out_of_date is None
                    and _checksum_of(spread, self.shares(spread)) not in (None, spread.checksum)
                ):
                    out_of_date.mark(self._store, entry, OutOfDate(CAME_OUT_DIFFERENTLY))

    def catch_up(self) -> None:
        if self._has_left:
            return
        self._store.retire_abandoned()
        self._tend(True, 0.0)
        self._wait_for_answers(_PATIENCE_SECONDS)
        with self._lock:
            self._show_changes()

    def _wait_for_answers(self, seconds: float) -> None:
        for link in self._links:
            if link.sending is not None:
                with contextlib.suppress(Error, OSError):  # The next claim says it all again.
                    link.wait(link.sending, seconds)

    def shares(self, spread: Spread) -> tuple[Share, ...] | None:
        return None if self._shown is None else self._shown.get(spread.id)

    def leftovers(self) -> list[Leftover]:
        return self._shown_leftovers

    def leave(self) -> None:
        if self._has_left or self._runtime.backend.fatal_error():  # After one, a restart counts as a crash.
            return
        self._has_left = True
        with self._lock:
            claim = self._claim()
            kept = {id_: pair for id_, pair in claim.arrays.items() if pair[0] and claim.linger}
            for link in self._links:
                with contextlib.suppress(Error, RuntimeError):
                    link.send(claim._replace(arrays=kept))
        self._wait_for_answers(_LEAVING_SECONDS)


def _checksum_of(spread: Spread, shares: tuple[Share, ...] | None) -> int | None:
    """None while a chunk is missing."""
    if shares is None or sum(share.chunks for share in shares) != spread.chunks:
        return None
    return sum(share.checksum for share in shares)


def _current_client() -> Any:
    try:
        client = Client.current()
    except ValueError:
        return None
    return client if client.status == "running" else None
