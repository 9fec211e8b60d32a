"""Turning snapshots and the timeline into the items that the browser shows."""

import threading
from collections.abc import Callable
from typing import Any

from ..._workspace.reports.overview import Overview
from ..._workspace.reports.snapshot import ArrayInfo, Snapshot
from ..._workspace.reports.timeline import CellRecord, Timeline
from ..notebook import Notebook
from . import encoding
from .feed import Feed


class Publisher:
    """May be called from any thread. It reads bookkeeping only, and never waits for the device."""

    def __init__(
        self, overview: Overview, notebook: Notebook, timeline: Timeline, send: Callable[[dict[str, Any]], None]
    ) -> None:
        self._overview = overview
        self._notebook = notebook
        self._timeline = timeline
        self._lock = threading.RLock()
        self._feed = Feed(send)
        self._arrays: tuple[ArrayInfo, ...] = ()
        self._rows: dict[str, tuple[ArrayInfo, list[str]]] = {}  # By id, with the keys of its items.
        self._others: set[str] = set()  # The keys of the variables, checkpoints and runs.
        self._cells: dict[str, CellRecord] = {}
        self._owes_everything = False

    def publish(self, sure: bool, everything: bool = False) -> Snapshot:
        """`sure` says that this thread's messages always arrive."""
        with self._lock:
            snapshot = self._overview.snapshot()
            self._feed.put("summary", encoding.summary(snapshot))
            self._put_arrays(snapshot.arrays)
            self._put_others(snapshot)
            self._put_cells()
            self._put_status()
            everything, self._owes_everything = everything or self._owes_everything, False
            self._feed.flush(sure, everything)
            return snapshot

    def send_everything_next(self) -> None:
        self._owes_everything = True

    def put_docked(self, docked: bool) -> None:
        """It is only a wish, which some front ends cannot meet."""
        with self._lock:
            self._feed.put("docked", docked)

    def publish_status(self) -> None:
        with self._lock:
            self._put_status()
            self._feed.flush(sure=False)

    def _put_status(self) -> None:
        if self._notebook.session.cell is not None:  # Otherwise a click is being carried out, which is no cell.
            self._feed.put("status", {"busy": self._notebook.is_busy, "cell": self._notebook.session.cell})

    def _put_arrays(self, arrays: tuple[ArrayInfo, ...]) -> None:
        if arrays is self._arrays:
            return
        earlier, rows = self._rows, {}
        for info in arrays:
            known = earlier.get(info.id)
            if known is None or known[0] != info:
                items = {f"row:{id_}": row for id_, row in encoding.array_rows(info)}
                self._feed.drop(key for key in (known[1] if known else ()) if key not in items)
                for key, row in items.items():
                    self._feed.put(key, row)
                known = info, list(items)
            rows[info.id] = known
        self._feed.drop(key for id_ in earlier.keys() - rows.keys() for key in earlier[id_][1])
        self._arrays, self._rows = arrays, rows

    def _put_others(self, snapshot: Snapshot) -> None:
        items = {f"row:{id_}": row for id_, row in map(encoding.variable_row, snapshot.variables)}
        items |= {item["id"]: item for item in map(encoding.checkpoint, snapshot.checkpoints)}
        items |= {item["id"]: item for item in map(encoding.automatic_checkpoint, snapshot.automatic_checkpoints)}
        items |= {item["id"]: item for item in map(encoding.run, snapshot.runs)}
        self._feed.drop(self._others - items.keys())
        for key, item in items.items():
            self._feed.put(key, item)
        self._others = set(items)

    def _put_cells(self) -> None:
        cells = {f"cell:{record.serial}": record for record in self._timeline.records()}
        self._feed.drop(self._cells.keys() - cells.keys())
        for key, record in cells.items():
            if self._cells.get(key) is not record:
                self._feed.put(key, encoding.cell(record))
        self._cells = cells
