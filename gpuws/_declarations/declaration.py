"""A request to declare, whether it comes from a magic, the Python API or a refresh."""

import os
from collections.abc import Callable, Iterable
from typing import NamedTuple

from .._entries.entry import Entry, Namespace, Source
from .._entries.recording import Lineage
from .._errors import Error
from .._memory.backend import Backend
from .file_reads import tidy
from .inputs.survey import Survey

DISCARDED = "_"


class Declaration(NamedTuple):
    names: tuple[str, ...]
    text: str
    module: str
    add_inputs: Callable[[Survey], None] = lambda survey: None
    evaluate: Callable[[], list[object]] = list  # One value for each name.
    keep: bool = False
    fresh: bool = False
    device: int | None = None
    watch: tuple[str, ...] = ()  # Files and directories that count as read.
    namespace: Namespace | None = None  # Where to bind the names; None for the Python API.
    in_loop: bool = False
    source: Source | None = None  # None if it cannot be run again from its text.
    is_refresh: bool = False  # `fresh` then only permits the loss of work.
    as_object: bool = False  # Hold even what would convert to arrays as what it is.
    on_cluster: bool = False  # The values are Dask arrays, whose chunks the workers are to hold.
    once: bool = False  # Evaluate again only if the text changes. It implies `keep`.

    @property
    def entry_names(self) -> list[str]:
        return [name for name in self.names if name != DISCARDED or self.namespace is None]

    def survey(self, backend: Backend, lineages: list[Lineage], called: Iterable[str]) -> Survey:
        """`lineages` are those of its objects, and `called` the methods that its evaluation was seen to run."""
        live_classes = (name for lineage in lineages for name in lineage.live_classes)
        reads_shared_data = any(lineage.has_computed_data for lineage in lineages)
        linked = () if reads_shared_data else (key for lineage in lineages for key in lineage.links)
        survey = Survey(backend, self.namespace, live_classes, called, linked)
        self.add_inputs(survey)
        return survey


def ids_of(sources: list[Entry], declaration: Declaration) -> dict[str, str]:
    return {entry.name: entry.id for entry in sources if entry.name not in declaration.names}


def require_same_module(entry: Entry, module: str) -> None:
    if entry.origin.module != module and not entry.is_waiting and not entry.has_lost_name():
        owner = (
            "the notebook or main script" if entry.origin.module == "__main__" else f"the module {entry.origin.module}"
        )
        raise Error(
            f"{entry.name} is already declared by {owner}. Use another name, read it with "
            f"ws[{entry.name!r}], or free it first."
        )


def paths_to_watch(given: object) -> tuple[str, ...]:
    """One path or several, each in the one spelling under which it is recorded."""
    paths = []
    for path in given if isinstance(given, Iterable) and not isinstance(given, str | bytes) else [given]:
        text = os.fsdecode(path) if isinstance(path, str | bytes | os.PathLike) else ""
        if not text or "\0" in text or "://" in text:
            raise Error(f"Only a file or a directory can be watched, not {path!r:.80}. Give its path.")
        paths.append(tidy(os.path.expanduser(text)).rstrip("/") or "/")
    return tuple(dict.fromkeys(paths))
