"""Entries as they were at one moment: checkpoints, dumps, work on disk, and other workspaces' entries."""
