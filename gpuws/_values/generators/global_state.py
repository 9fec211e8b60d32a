"""The positions of the global generators, as plain data for a checkpoint."""

from typing import Any

from .kinds import global_streams, make_cupy_global
from .stream import UNREACHABLE


def capture() -> dict[str, Any]:
    """It moves no generator. One that could not be put back is noted by its state, so that a change shows."""
    positions = {}
    for key, stream in global_streams().items():
        if stream.has_position():
            position = stream.position()
            positions[key] = {UNREACHABLE: stream.state().hex()} if position == UNREACHABLE else position
    return positions


def restore(positions: dict[str, Any]) -> list[str]:
    """Returns the generators that could not be put back. Passes over those of libraries that are not imported."""
    streams, astray = global_streams(positions), []
    for key, position in positions.items():
        if (stream := streams.get(key) or make_cupy_global(key)) is None:
            continue
        if not isinstance(position, dict) or UNREACHABLE not in position:
            stream.move_to(position)
        elif position[UNREACHABLE] != stream.state().hex():
            astray.append(key)
    return astray
