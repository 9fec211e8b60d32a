"""A snapshot as a static table, in text and in HTML."""

from html import escape

from .._units import printable
from .._workspace.reports import plain_text
from .._workspace.reports.snapshot import Snapshot

_NO_MATH = "tex2jax_ignore mathjax_ignore"  # MathJax would typeset a name between dollar signs.


def _row(cells: tuple[str, ...], tag: str) -> str:
    sides = ("right" if index == plain_text.SIZE_COLUMN else "left" for index in range(len(cells)))
    inner = (
        f'<{tag} style="text-align:{side}">{escape(printable(cell))}</{tag}>'
        for cell, side in zip(cells, sides, strict=True)
    )
    return f"<tr>{''.join(inner)}</tr>"


def as_html(snapshot: Snapshot, css_class: str = "gpuws-table") -> str:
    body = "".join(_row(row, "td") for row in plain_text.rows(snapshot))
    table = f"<table><thead>{_row(plain_text.COLUMNS, 'th')}</thead><tbody>{body}</tbody></table>"
    head = table if snapshot.arrays or snapshot.runs else f"<p>{escape(plain_text.EMPTY)}</p>"
    summary = "<br>".join(map(escape, plain_text.summary(snapshot)))
    return f'<div class="{css_class} {_NO_MATH}">{head}<p>{summary}</p></div>'


def as_bundle(snapshot: Snapshot, css_class: str = "gpuws-table") -> dict[str, str]:
    return {"text/plain": plain_text.listing(snapshot), "text/html": as_html(snapshot, css_class)}
