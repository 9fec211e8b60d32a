"""What the workspace needs to know of a Jupyter kernel, with or without the extension."""

import contextlib
import os
import sys
from pathlib import Path
from typing import Any

from .._entries.notebook_file import NotebookFile
from .._entries.ownership import Kernel
from .._entries.settings import NOTEBOOK_VARIABLE
from .._memory import system
from .._units import format_size
from .._workspace.runtime import Runtime
from . import exit_note, front_ends, shutdown

# They differ by more than a spare takes, so that starting one does not end it.
_RAM_TO_START_SPARE, _RAM_TO_KEEP_SPARE = 4 << 30, 2 << 30


def _running_app() -> Any:
    app_class = getattr(sys.modules.get("ipykernel.kernelapp"), "IPKernelApp", None)
    return app_class.instance() if app_class is not None and app_class.initialized() else None


def join(runtime: Runtime) -> None:
    """Find out whose workspace this is, and have a deliberate exit reported as one."""
    if runtime.has_joined_kernel or (app := _running_app()) is None or app.shell is None:
        return
    connection_file = Path(app.abs_connection_file)
    # A batch run must give the numbers of a clean run. Like a script, it has a keeper only if it is given a name.
    is_batch_run = front_ends.is_batch_run(app)
    notebook = None if is_batch_run else front_ends.find_notebook(connection_file, app.shell.user_ns)
    if runtime.has_joined_kernel:  # Another thread was quicker.
        return
    runtime.has_joined_kernel = True
    if not is_batch_run:
        runtime.store.keeper.set_kernel(_kernel(str(connection_file), notebook, app.shell.user_ns))
        os.environ[NOTEBOOK_VARIABLE] = runtime.store.keeper.workspace_name or ""
        if spare := getattr(app, "gpuws_spare", None):
            spare.obstacle = lambda: _why_no_spare(runtime, has_one=spare.pid is not None)
    # Set by a shutdown request and by exit(). The kernel is often killed before atexit would run.
    app.shell.observe(lambda change: shutdown.leave(runtime, app.kernel) if change["new"] else None, "exit_now")


def _why_no_spare(runtime: Runtime, has_one: bool) -> str | None:
    """The kernel "Python (gpuws)" asks this on a thread of its own."""
    if not runtime.store.names() and not runtime.store.checkpoints():
        return "the workspace holds nothing"
    return "RAM is short" if system.available_ram() < (_RAM_TO_KEEP_SPARE if has_one else _RAM_TO_START_SPARE) else None


def describe_spare() -> str | None:
    if (app := _running_app()) is None:
        return None
    if (spare := getattr(app, "gpuws_spare", None)) is None:
        return 'none, as this is not the kernel "Python (gpuws)" of a Jupyter server on Linux'
    psutil, state, pid = system.load_psutil(), str(spare.state), spare.pid
    if pid is not None:
        with contextlib.suppress(psutil.Error):
            memory = psutil.Process(pid).memory_info()
            return f"{state}; process {pid}, with {format_size(memory.rss - memory.shared)} of RAM of its own"
    return state


def _kernel(connection_file: str, notebook: NotebookFile | None, namespace: dict[str, Any]) -> Kernel:
    return Kernel(connection_file, notebook, exit_note.arm() if front_ends.VS_CODE_VARIABLE in namespace else None)


def learn_notebook(runtime: Runtime, namespace: dict[str, Any]) -> bool:
    """VS Code names its notebook only after a profile has loaded the extension. True if that has just happened."""
    kernel = runtime.store.keeper.choice.kernel
    if kernel is None or kernel.notebook is not None or not (notebook := front_ends.notebook_in_vs_code(namespace)):
        return False
    runtime.store.keeper.set_kernel(_kernel(kernel.connection_file, notebook, namespace))
    return True


def expect_crash(runtime: Runtime) -> None:
    """After a fatal CUDA error a restart must rescue everything, however it is done."""
    kernel = runtime.store.keeper.choice.kernel
    if kernel is not None and kernel.exit_note is not None:
        exit_note.disarm(kernel.exit_note)
