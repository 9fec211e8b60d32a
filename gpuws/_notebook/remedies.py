"""Adding the line that was meant to the error of a `%gpu` line."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from .._errors import Error
from .._store.store import Store
from .._units import printable
from . import slips
from .history import visible_variables

_IMPORTS = {
    "cp": "cupy as cp",
    "cupy": "cupy",
    "np": "numpy as np",
    "numpy": "numpy",
    "pd": "pandas as pd",
    "torch": "torch",
    "jax": "jax",
    "jnp": "jax.numpy as jnp",
}


def _vocabulary(shell: Any, store: Store, flags: Mapping[str, Collection[str]]) -> slips.Vocabulary:
    declarations: dict[str, str | None] = {}
    for entry in store.entries():
        signature, source = entry.origin.signature, entry.origin.source
        is_one_line = signature and (not source.is_body if source else signature.text.startswith("load "))
        declarations[entry.name] = signature.text if signature and is_one_line else None
    labels = [entry.checkpoint.label for entry in store.checkpoints() if entry.checkpoint]
    return slips.Vocabulary(flags, declarations, visible_variables(shell).keys(), labels)


def add_line_meant(
    error: Error, line: str, is_cell: bool, shell: Any, store: Store, flags: Mapping[str, Collection[str]]
) -> None:
    vocabulary, cause = _vocabulary(shell, store, flags), None
    if is_cell:
        meant = slips.correct_cell_line(line, vocabulary)
    elif correction := slips.correct(line, vocabulary):
        meant, cause = f"%gpu {correction.line}", correction.cause
    else:
        meant = None
    if meant is not None:
        error.args = (f"{cause or error}\nTry: {printable(meant)}",)


def add_missing_import(error: NameError, line: str, is_cell: bool) -> None:
    name = error.name or ""
    if name not in _IMPORTS:
        return
    remedy = f"Run `import {_IMPORTS[name]}` first"
    if name in ("cp", "cupy"):
        remedy += ", or write xp, which needs no import and works without a GPU too"
        meant = re.sub(rf"(?<![\w.]){name}\.", "xp.", line.strip())
        remedy += "" if is_cell or meant == line.strip() else f".\nTry: %gpu {meant}"
    error.args = (f"{error}. {remedy}",)
