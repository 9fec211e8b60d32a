"""How each front end tells a kernel which notebook it is running. docs/front-ends.md has the table."""

import contextlib
import os
import time
from pathlib import Path
from typing import Any

from .._entries.notebook_file import NotebookFile
from . import jupyter_server

VS_CODE_VARIABLE = "__vsc_ipynb_file__"
_COLAB_PREFIX = "fileId="
_CLOCK_SLACK_SECONDS = 0.05


def notebook_in_vs_code(namespace: dict[str, Any]) -> NotebookFile | None:
    path = namespace.get(VS_CODE_VARIABLE)
    return NotebookFile(path) if isinstance(path, str) and path else None


def _session_name() -> str | None:
    """The notebook's path when the kernel started. A runner that was started from a notebook inherits that one's."""
    name = os.environ.get("JPY_SESSION_NAME", "")
    if not name.endswith(".ipynb"):  # Front ends that have no path put something else there, which others may share.
        return None
    with contextlib.suppress(OSError, KeyError):
        launchers = Path("/proc", os.environ["JPY_PARENT_PID"], "environ").read_bytes().split(b"\0")
        if os.fsencode(f"JPY_SESSION_NAME={name}") in launchers:
            return None
    return name


def _kernel_start() -> float:
    """psutil's figure may be a second out, as it counts from a boot time that is rounded."""
    ticks_after_boot = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks_after_boot / os.sysconf("SC_CLK_TCK")


def find_notebook(connection_file: Path, namespace: dict[str, Any]) -> NotebookFile | None:
    if notebook := notebook_in_vs_code(namespace):
        return notebook
    started_as = _session_name()
    if sessions := jupyter_server.sessions_of(connection_file):
        paths = [os.path.normpath(os.path.join(session.root, session.path.lstrip("/"))) for session in sessions]
        if sessions[0].path.startswith(_COLAB_PREFIX):  # The notebook is in Drive, and this is its id there.
            notebook = NotebookFile(os.path.basename(started_as or sessions[0].path))
            notebook.identity = sessions[0].path
            return notebook
        return NotebookFile(started_as if started_as in paths else paths[0])
    if started_as is None:
        return None
    notebook = NotebookFile(started_as)
    if notebook.identity is not None and notebook.is_newer_than(_kernel_start() + _CLOCK_SLACK_SECONDS):
        notebook.forget()  # The notebook may have been renamed since, and another given its name.
    return notebook


def is_batch_run(app: Any) -> bool:
    """Whether nbclient started this kernel, as it does for nbconvert, papermill and `jupyter execute`."""
    has_no_history = app.config.get("HistoryManager", {}).get("hist_file") == ":memory:"
    if not has_no_history or not Path(app.connection_file).name.startswith("tmp"):
        return False
    return not app.kernel.get_parent("shell").get("content", {}).get("allow_stdin", False)
