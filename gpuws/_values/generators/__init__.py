"""The random numbers that a declaration draws, and what reusing it does to their generators."""

from .cupy_streams import follow_cupy
from .draws import Draws, DrawWatch, advance, judge, renewed, watching
from .seedings import hearing_seeds, note_earlier_cells, note_seeds

__all__ = [
    "DrawWatch",
    "Draws",
    "advance",
    "follow_cupy",
    "hearing_seeds",
    "judge",
    "note_earlier_cells",
    "note_seeds",
    "renewed",
    "watching",
]
