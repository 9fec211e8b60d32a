"""The workspace's data as JSON for the browser. `nbextension/types.d.ts` describes the same shapes.

Text that comes from the user is clipped, so that no single item can make a message large.
"""

import math
from collections.abc import Iterator
from typing import Any

from ..._units import format_list, format_moment, printable
from ..._workspace.reports.plain_text import chunks_text, shape_text
from ..._workspace.reports.runs import RunInfo
from ..._workspace.reports.snapshot import (
    ROLE_WORDS,
    ArrayInfo,
    CheckpointInfo,
    DeviceInfo,
    Explanation,
    Snapshot,
    VariableInfo,
)
from ..._workspace.reports.statistics import HeatMap, Statistics
from ..._workspace.reports.timeline import CellRecord

Json = dict[str, Any]

VARIABLE_PREFIX = "variable "
_MOST_HOLDERS = 12
_SHADES = 255


def _line(text: str, most: int = 256) -> str:
    text = printable(text[: most + 1])
    return text if len(text) <= most else f"{text[:most]}…"


def _lines(text: str, most: int = 1500) -> str:
    shown = "\n".join(map(printable, text[: most + 1].expandtabs(4).split("\n")))
    return shown if len(shown) <= most else f"{shown[:most]}…"


def _device(device: DeviceInfo) -> Json:
    parts = dict.fromkeys(("workspace", "waiting", "variable", "cache", "other"), 0)
    for part in device.parts:
        parts[part.kind] += part.nbytes
    # Host arrays that were never written to count in full, though the system has given them no pages.
    other_is_known = device.free_bytes is not None and device.total_bytes is not None and parts["other"] >= 0
    return {
        "index": device.index,
        "name": device.name,
        "total": device.total_bytes,
        "utilisation": device.utilisation,
        "notes": [_line(note, 500) for note in device.notes],
        "parts": {**parts, "other": parts["other"] if other_is_known else None, "free": device.free_bytes},
    }


def summary(snapshot: Snapshot) -> Json:
    return {
        "backend": snapshot.backend,
        "devices": [_device(device) for device in snapshot.devices],
        "used": snapshot.device_bytes,
        "capacity": snapshot.capacity,
        "parked": snapshot.parked_bytes,
        "pending": snapshot.pending_bytes,
        "inRam": snapshot.ram_bytes,
        "pinned": snapshot.pinned_bytes,
        "fatalError": snapshot.fatal_error,
    }


def array_rows(info: ArrayInfo) -> Iterator[tuple[str, Json]]:
    """The entry's row by its id, and one for each member of a dict or part of an object."""
    yield info.id, _array_row(info, None)
    for member in info.members:
        yield member_id(info.id, member.id), _array_row(member, info.id)
    for role, nbytes in info.roles:
        row = {"name": ROLE_WORDS[role], "shape": "", "count": 0, "dtype": "", "size": nbytes, "isPart": True}
        row |= {"location": info.location, "parent": info.id} | ({"dropped": True} if info.dropped else {})
        row |= {"device": info.device} if info.device else {}
        yield f"{info.id}/{role}", row
        if role == "optimizer state":  # The user thinks of it as the model's too.
            for owner in info.borrows_from:
                yield f"{info.id}/{role}/{owner}", row | {"parent": owner, "countedIn": _line(info.name)}


def member_id(parent: str, full_id: str) -> str:
    """A member's own id holds its key, which may be of any length."""
    return f"{parent}/{hash(full_id):x}"


def _array_row(info: ArrayInfo, parent: str | None) -> Json:
    holders = [path for path in info.holders if info.dropped or path != info.name]
    optional = {
        "parent": parent,
        "isDict": info.dtype == "dict" and info.kind is None,
        "isObject": info.kind is not None,
        "onCluster": bool(info.chunks or info.worker),
        "chunks": info.chunks and chunks_text(info),
        "hasParts": bool(info.roles or (info.chunks and info.members)),
        "shared": info.shared_bytes,
        "copied": info.copied_bytes,
        "torn": info.torn,
        "unrecorded": info.unrecorded and _line(info.unrecorded),
        "leftOut": info.left_out and _line(format_list(info.left_out, 3)),
        "lacksVariable": info.lacks_variable,
        "attachedFrom": info.attached_from and _line(info.attached_from),
        "readers": info.readers and _line(format_list(info.readers, 3)),
        "kept": info.kept,
        "rescued": info.rescued,
        "atRisk": info.at_risk and _line(info.at_risk),
        "outOfDate": info.out_of_date and _line(info.out_of_date),
        "dropped": info.dropped,
        "parked": info.parked,
        "onDisk": info.on_disk,
        "device": info.device,
        "holders": [_line(path, 100) for path in holders[:3]],
        "moreHolders": max(len(holders) - 3, 0),
        "declaration": None if parent else _lines(info.declaration or ""),
        "madeIn": info.made_in,
        "namedIn": info.named_in,
        "expires": info.expires and format_moment(info.expires),
    }
    return {
        "name": _line(info.name),
        "shape": shape_text(info),
        "count": info.parameters if info.kind else math.prod(info.shape),
        "dtype": _line(info.dtype),
        "size": info.nbytes,
        "location": info.location,
        **{key: value for key, value in optional.items() if value},
    }


def variable_row(info: VariableInfo) -> tuple[str, Json]:
    """Views of one allocation share a row, which goes by the first of their names."""
    return VARIABLE_PREFIX + _line(info.name.partition(", ")[0]), {
        "name": _line(info.name),
        "shape": str(info.shape),
        "count": math.prod(info.shape or ()),
        "dtype": _line(info.dtype or ""),
        "size": info.nbytes,
        "location": "device",
        "device": info.device,
        "family": info.family,
    }


def checkpoint_id(info: CheckpointInfo) -> str:
    """Its label changes when a newer one takes it, but its moment does not."""
    return f"checkpoint:{info.taken!r}"


def checkpoint(info: CheckpointInfo) -> Json:
    return {
        "id": checkpoint_id(info),
        "label": _line(info.label),
        "names": _line(format_list(info.names, 3)),
        "size": info.nbytes,
        "taken": info.taken,
        "location": info.location,
        "nonFinite": _line(format_list(info.non_finite, 3)),
    }


def automatic_checkpoint(info: CheckpointInfo) -> Json:
    return checkpoint(info) | {"label": "automatic", "isAutomatic": True}


def run_id(info: RunInfo) -> str:
    """It changes with each save, so that a click frees no more work than was shown."""
    return f"run:{info.saved!r}"


def run(info: RunInfo) -> Json:
    return {
        "id": run_id(info),
        "name": _line(info.name),
        "state": info.state,
        "where": info.where and _line(info.where),
        "saved": info.saved,
        "size": info.nbytes,
        "location": "on disk" if info.on_disk else "waiting" if info.waiting else "RAM",
        "hasSetAside": info.has_set_aside,
    }


def cell(record: CellRecord) -> Json:
    return {**record._asdict(), "caption": printable(record.caption)}


def holders(explanation: Explanation) -> Json:
    shown = explanation.holders[:_MOST_HOLDERS]
    return {
        "holders": [
            {"path": _line(h.path, 100), "what": _line(h.what, 80), "release": _line(h.release)} for h in shown
        ],
        "more": len(explanation.holders) - len(shown),
        "isPartial": explanation.is_partial,
        "note": "" if shown else _lines(explanation.text),
    }


def _digits(low: float | None, high: float | None) -> int:
    """Enough significant digits to tell apart the values between these two."""
    if low is None or high is None or not (half_range := high / 2 - low / 2):
        return 8 if low == high else 6
    return min(max(math.ceil(math.log10(max(abs(low), abs(high)) / half_range)) + 1, 6), 17)


def _number(value: float | None, digits: int) -> str | None:
    """As text, because JavaScript would round a large integer."""
    return None if value is None else str(value) if isinstance(value, int) else f"{value:.{digits}g}"


def _heat_map(heat_map: HeatMap) -> Json | None:
    finite = [value for row in heat_map.values for value in row if math.isfinite(value)]
    if not finite:
        return None
    low, high = min(finite), max(finite)
    half_range = (high / 2 - low / 2) or 1.0
    shades = [
        [round((value / 2 - low / 2) / half_range * _SHADES) if math.isfinite(value) else -1 for value in row]
        for row in heat_map.values
    ]
    digits = _digits(low, high)
    return {"index": heat_map.index, "low": _number(low, digits), "high": _number(high, digits), "shades": shades}


def statistics(found: Statistics, part: str | None) -> Json:
    digits = _digits(found.minimum, found.maximum)
    return {
        "part": part,
        "minimum": _number(found.minimum, digits),
        "maximum": _number(found.maximum, digits),
        "mean": _number(found.mean, digits),
        "nans": found.nans,
        "infinities": found.infinities,
        "histogram": found.histogram,
        "heatMap": found.heat_map and _heat_map(found.heat_map),
        "ofMagnitudes": found.of_magnitudes,
    }
