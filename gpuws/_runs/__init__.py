"""Protecting a cell while it runs: automatic checkpoints, and resuming."""
