"""The random numbers that a declaration draws, and what reusing it does to their generators."""

from .cupy_streams import follow_cupy
from .draws import Draws, advance, judge, note_seeds, renewed, watching

__all__ = ["Draws", "advance", "follow_cupy", "judge", "note_seeds", "renewed", "watching"]
