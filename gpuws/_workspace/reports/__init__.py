"""Read-only views of the workspace: snapshots, accounting, statistics and text."""
