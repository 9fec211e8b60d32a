"""An earlier spelling, until the last callers have moved."""

from .entry import Entry


def held_by(entry: Entry) -> Entry:
    return entry
