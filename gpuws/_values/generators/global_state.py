"""The positions of the global generators, and of any in variables, as plain data for a checkpoint."""

from collections.abc import Mapping
from typing import Any

from .kinds import all_streams, make_cupy_global
from .stream import UNREACHABLE


def capture(variables: Mapping[str, object] = {}) -> dict[str, Any]:
    """It moves no generator. One that could not be put back is noted by its state, so that a change shows."""
    positions = {}
    for key, stream in all_streams(variables).items():
        if stream.has_position():
            position = stream.position()
            positions[key] = {UNREACHABLE: stream.state().hex()} if position == UNREACHABLE else position
    return positions


def unreachable(positions: dict[str, Any]) -> list[str]:
    """The generators that cannot be put back there once they have moved."""
    return [key for key, position in positions.items() if isinstance(position, dict) and UNREACHABLE in position]


def restore(positions: dict[str, Any], variables: Mapping[str, object] = {}) -> list[str]:
    """Returns the generators that could not be put back. Passes over those of libraries that are not imported."""
    streams, fixed, astray = all_streams(variables, positions), unreachable(positions), []
    for key, position in positions.items():
        if (stream := streams.get(key) or make_cupy_global(key)) is None:
            continue
        if key not in fixed:
            stream.move_to(position)
        elif position[UNREACHABLE] != stream.state().hex():
            astray.append(key)
    return astray
