"""Data in and out: pinned memory, the staging ring, and file formats."""
