"""The line that says what became of an entry."""

from collections.abc import Iterable

from .._declarations.results import Outcome, with_notes
from .._units import format_size, printable
from .._workspace.reports import plain_text
from .._workspace.reports.overview import Overview

MOST_LINES = 20  # For one subcommand that acts on many entries.


def status_line(overview: Overview, outcome: Outcome, with_remedy: bool = True) -> str:
    info = overview.describe(outcome.entry)
    kind = info.kind or (plain_text.shape_text(info) if info.dtype == "dict" else f"{info.shape} {info.dtype}")
    risk = f" (lost at a restart, as {info.at_risk})" if info.at_risk else ""
    remedy = "; %gpu refresh rebuilds" if with_remedy else ""
    stale = f" (out of date: {info.out_of_date}{remedy})" if info.out_of_date else ""
    status = printable(with_notes(outcome.status, list(outcome.warnings)) + stale + risk)
    kind += f", {plain_text.chunks_text(info)}" if info.chunks else ""
    return f"{printable(info.name)}  {kind}  {format_size(info.nbytes)}  {status}"


def show(overview: Overview, outcomes: Iterable[Outcome], quiet: bool = False) -> None:
    """A semicolon does not silence a warning, or an entry that is out of date."""
    if shown := [outcome for outcome in outcomes if not quiet or outcome.entry.out_of_date or outcome.warnings]:
        print("\n".join(status_line(overview, outcome) for outcome in shown))
