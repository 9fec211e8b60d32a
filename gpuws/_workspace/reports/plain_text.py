"""Snapshots as text."""

import time
from collections.abc import Sequence

from ..._memory.backend import fatal_error_notice
from ..._units import as_word, format_age, format_count, format_list, format_moment, format_size, plural, printable
from .readers import loan_text
from .runs import RunInfo, shown_title
from .snapshot import ArrayInfo, CheckpointInfo, DeviceInfo, Snapshot

COLUMNS = ("name", "shape", "dtype", "size", "location", "notes")
SIZE_COLUMN = COLUMNS.index("size")
MOST_ROWS = 100
EMPTY = "The workspace is empty. Declare an array, a model or a table: %gpu x = xp.zeros(1000)"
_MOST_PARTS = 25
_MOST_ENTRIES = 10


def shape_text(info: ArrayInfo) -> str:
    if info.kind:
        return f"{format_count(info.parameters)} parameters" if info.parameters > 1 else ""
    if info.worker is not None:
        return plural(info.shape[0], "chunk")
    return plural(len(info.members), "array") if info.dtype == "dict" else str(info.shape)


def chunks_text(info: ArrayInfo) -> str:
    """Of an array on a cluster."""
    chunks = plural(info.chunks, "chunk")
    if info.missing_chunks is None:
        return f"{chunks}, no Dask client"
    if info.missing_chunks:
        return f"{info.missing_chunks} of {chunks} to be computed again"
    return f"{chunks} on {plural(len(info.members), 'worker')}"


def notes(info: ArrayInfo) -> str:
    found = ["kept"] if info.kept else []
    if info.on_disk:
        found.append("on disk")
    if info.attached_from:
        found.append(f"attached read-only from {info.attached_from}")
    if info.readers:
        found.append(f"{'also ' if info.attached_from else ''}attached by {format_list(info.readers, 3)}")
    if info.chunks:
        found.append(chunks_text(info))
    if info.lacks_variable:
        found.append(f"no variable: %gpu restore {as_word(info.name)}")
    if info.out_of_date:
        found.append(f"out of date: {info.out_of_date}")
    if info.at_risk:
        found.append(f"lost at a restart, as {info.at_risk}")
    if info.unrecorded:
        found.append(f"unrecorded, as {info.unrecorded}: a restart would lose its latest changes")
    if info.left_out:
        found.append(f"a restart would lose {format_list(info.left_out, 2)}")
    if info.shared_bytes:
        found.append(f"shares {format_size(info.shared_bytes)} more")
    if info.copied_bytes:
        found.append(f"{format_size(info.copied_bytes)} held as a copy")
    if info.torn:
        found.append("possibly torn")
    if info.rescued and info.kind:
        found += ["rescued"] if info.location == "waiting" else []
    elif info.rescued:
        found.append("rescued, possibly half-written")
    if info.parked and info.location == "waiting":
        found.append("parked")
    if info.expires is not None:
        found.append(f"until {format_moment(info.expires)}")
    if info.location == "pending":
        found.append("freed when earlier device work ends")
    elif info.holders and info.name not in info.holders:
        found.append(f"{'name gone, ' if info.dropped else ''}held by {format_list(info.holders, 3)}")
    elif info.dropped:
        found.append(f"name gone, still held: %gpu why {as_word(info.name)}")
    return "; ".join(found)


def rows(snapshot: Snapshot) -> list[tuple[str, ...]]:
    """A row for each run and each entry; past `MOST_ROWS`, for the largest entries."""
    arrays: Sequence[ArrayInfo] = snapshot.arrays
    if len(arrays) > MOST_ROWS:
        arrays = sorted(arrays, key=lambda info: -info.nbytes)[:MOST_ROWS]
    shown = (each for info in arrays for each in (info, *(info.members[:MOST_ROWS] if info.chunks else ())))
    return [*(_row(info, snapshot.backend) for info in shown), *map(_run_row, snapshot.runs)]


def progress_text(run: RunInfo) -> str:
    if run.state in ("finished", "unreadable"):
        return run.state
    return f"{run.state}{', last saved' if run.state == 'running' else ''} at {run.where or 'its start'}"


def run_notes(run: RunInfo) -> str:
    aside = "; an earlier finished run is set aside" if run.has_set_aside else ""
    return f"{progress_text(run)}, {format_age(time.time() - run.saved)} ago{aside}"


def _run_row(run: RunInfo) -> tuple[str, ...]:
    location = "waiting" if run.waiting or run.on_disk else "RAM"
    return run.name, "", "run", format_size(run.nbytes), location, "on disk; " * run.on_disk + run_notes(run)


def _row(info: ArrayInfo, backend: str) -> tuple[str, ...]:
    name = f"  {info.name}" if info.worker else info.name
    location = "RAM" if backend == "host" and info.location in ("device", "host") else info.location
    return name, shape_text(info), info.dtype, format_size(info.nbytes), location, notes(info)


def aligned(table: Sequence[Sequence[str]], right: int | None = None) -> str:
    cells = [[printable(cell) for cell in row] for row in table]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = (
        "  ".join(c.rjust(w) if i == right else c.ljust(w) for i, (c, w) in enumerate(zip(row, widths, strict=True)))
        for row in cells
    )
    return "\n".join(line.rstrip() for line in lines)


def device_line(device: DeviceInfo, backend: str) -> str:
    name = f"device {device.index} ({device.name})" if backend == "cuda" else device.name
    if device.free_bytes is None:
        return f"{name}: {format_size(device.total_bytes)}, free memory unavailable"
    return f"{name}: {format_size(device.free_bytes)} free of {format_size(device.total_bytes)}"


def _count(snapshot: Snapshot) -> str:
    objects = sum(info.kind is not None for info in snapshot.arrays)
    counts = (("array", len(snapshot.arrays) - objects), ("object", objects), ("run", len(snapshot.runs)))
    *others, last = [plural(count, noun) for noun, count in counts if count] or ["no entries"]
    return f"{', '.join(others)} and {last}" if others else last


def checkpoint_text(info: CheckpointInfo, backend: str = "cuda") -> str:
    on_device = "in RAM" if backend == "host" else "on the device"
    place = {"device": on_device, "parked": "parked", "host": "in host RAM", "disk": "on disk"}[info.location]
    place += f" ({format_size(info.shared_bytes)} of it shared)" if info.shared_bytes else ""
    title = shown_title(f"checkpoint {info.label}")
    return printable(f"{title}: {format_list(info.names)}; {format_size(info.nbytes)} {place}")


def summary(snapshot: Snapshot) -> list[str]:
    totals = f"{snapshot.backend} backend: {_count(snapshot)}"
    totals += f" (the {MOST_ROWS} largest are listed)" if len(snapshot.arrays) > MOST_ROWS else ""
    totals += f", {format_size(snapshot.device_bytes)} in use"
    totals += f" of a capacity of {format_size(snapshot.capacity)}" if snapshot.capacity else ""
    totals += f", {format_size(snapshot.pending_bytes)} of it pending" if snapshot.pending_bytes else ""
    totals += f", {format_size(snapshot.parked_bytes)} parked" if snapshot.parked_bytes else ""
    checkpoints = (*snapshot.checkpoints, *snapshot.automatic_checkpoints)
    on_disk = sum(info.nbytes for info in snapshot.arrays if info.on_disk)
    on_disk += sum(run.nbytes for run in snapshot.runs if run.on_disk)
    on_disk += sum(info.nbytes for info in checkpoints if info.location == "disk")
    totals += f", {format_size(on_disk)} on disk" if on_disk else ""
    totals += f", {format_size(snapshot.ram_bytes)} in host RAM" if snapshot.ram_bytes else ""
    totals += f", {format_size(snapshot.pinned_bytes)} of host memory pinned" if snapshot.pinned_bytes else ""
    totals += f", {format_size(snapshot.adopted_bytes)} adopted" if snapshot.adopted_bytes else ""
    fault = [fatal_error_notice(snapshot.fatal_error)]
    devices = [device_line(device, snapshot.backend) for device in snapshot.devices]
    copies = [f"{checkpoint_text(c, snapshot.backend)}, {format_age(time.time() - c.taken)} old" for c in checkpoints]
    loans = [printable(loan_text(loan)) for loan in snapshot.loans if loan.is_left_behind or loan.checkpoint]
    return [*copies[-_MOST_PARTS:], *loans[:_MOST_PARTS], totals, *devices, *(fault if snapshot.fatal_error else [])]


def listing(snapshot: Snapshot) -> str:
    table = aligned([COLUMNS, *rows(snapshot)], SIZE_COLUMN) if snapshot.arrays or snapshot.runs else EMPTY
    return "\n".join([table, *summary(snapshot)])


def _entry_lines(entries: Sequence[tuple[str, int]]) -> list[str]:
    shown, folded = list(entries[:_MOST_ENTRIES]), entries[_MOST_ENTRIES:]
    shown += [(f"{len(folded)} more", sum(nbytes for _, nbytes in folded))] if folded else []
    return aligned([("", format_size(nbytes), label) for label, nbytes in shown], right=1).splitlines()


def account(device: DeviceInfo, backend: str) -> str:
    variables = [part for part in device.parts if part.kind == "variable"]
    folded = variables[_MOST_PARTS:]
    table = []
    for part in device.parts:
        if folded and part is folded[0]:
            table.append(("", format_size(sum(p.nbytes for p in folded)), f"{len(folded)} smaller variables"))
        elif not any(part is other for other in folded):
            table.append(("", format_size(part.nbytes), part.label))
            table += [("", "", line) for line in _entry_lines(part.entries)]
    if device.total_bytes is not None and device.free_bytes is not None:
        table.append(("", format_size(device.total_bytes - device.free_bytes), "in use in all"))
    return "\n".join([device_line(device, backend), aligned(table, right=1), *device.notes])
