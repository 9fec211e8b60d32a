"""Earlier spellings, until the last callers have moved."""

from .recording import BufferFacts, CopyKey, Footprint, Lineage, Pristine, Recording, Undo

__all__ = ["BufferFacts", "CopyKey", "Footprint", "Lineage", "Pristine", "Recording", "Undo"]
