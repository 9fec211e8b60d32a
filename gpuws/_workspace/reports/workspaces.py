"""Listing every workspace of this user on this machine."""

from ..._entries import descriptions, lending
from ..._errors import Error
from ..._keeper import client
from ..._keeper.client import HeldWorkspace
from ..._keeper.rendezvous import Unavailable
from ..._units import format_list, format_size
from . import plain_text
from .runs import shown_titles

_COLUMNS = ("workspace", "process", "size", "entries", "attached")


def _row(workspace: HeldWorkspace, own_name: str | None) -> tuple[str, ...]:
    process = "waiting" if workspace.pid is None else str(workspace.pid)
    nbytes = sum(block["size"] for block in workspace.memory_blocks().values())
    names = shown_titles(descriptions.outline_of(record).name for record in workspace.arrays)
    loans = [f"{loan.name} by {loan.reader}" for loan in map(lending.loan_from, workspace.loans)]
    process += " (this one)" if workspace.name == own_name and workspace.pid is not None else ""
    return workspace.name, process, format_size(nbytes), format_list(names, 8), format_list(loans, 3)


def listing(runtime_dir: str, own_name: str | None) -> str:
    try:
        workspaces = client.survey(runtime_dir)[1]
    except Unavailable as error:
        raise Error(f"The workspaces cannot be listed: {error}.") from None
    if not workspaces:
        return "No workspace has any entries."
    table = plain_text.aligned([_COLUMNS, *(_row(workspace, own_name) for workspace in workspaces)], right=2)
    return f"{table}\n%gpu attach NAME --from WORKSPACE maps an entry here, read-only."
