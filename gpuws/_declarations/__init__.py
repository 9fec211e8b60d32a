"""Declarations: deciding on reuse, evaluating, and committing the result."""
