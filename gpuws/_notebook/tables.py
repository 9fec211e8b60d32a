"""A snapshot as a static table, in text and in HTML."""

from html import escape

from .._core import report
from .._core.snapshot import Snapshot


def _row(cells: tuple[str, ...], tag: str) -> str:
    sides = ("right" if index == report.SIZE_COLUMN else "left" for index in range(len(cells)))
    # MathJax would typeset a name between dollar signs.
    inner = (
        f'<{tag} class="tex2jax_ignore mathjax_ignore" style="text-align:{side}">{escape(cell)}</{tag}>'
        for cell, side in zip(cells, sides, strict=True)
    )
    return f"<tr>{''.join(inner)}</tr>"


def as_html(snapshot: Snapshot) -> str:
    body = "".join(_row(row, "td") for row in report.rows(snapshot))
    table = f"<table><thead>{_row(report.COLUMNS, 'th')}</thead><tbody>{body}</tbody></table>"
    head = table if snapshot.arrays else f"<p>{escape(report.EMPTY)}</p>"
    return f"{head}<p>{'<br>'.join(map(escape, report.summary(snapshot)))}</p>"


def as_bundle(snapshot: Snapshot) -> dict[str, str]:
    return {"text/plain": report.listing(snapshot), "text/html": as_html(snapshot)}
