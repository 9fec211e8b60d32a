"""Naming a worker's workspace, so that the process that takes the worker's place finds it again."""

import os
import sys
import threading
from typing import Any

import psutil
import xxhash
from distributed import Worker, get_worker

from .._entries.settings import NOTEBOOK_VARIABLE
from .._process import lasting_state, once
from .._workspace.workspace import the_runtime

_NAMED = "the workspace is a Dask worker's"


def running_worker() -> Any:
    """This process's worker, also outside a task. None if it has none."""
    try:
        return get_worker()
    except ValueError:
        workers = list(getattr(Worker, "_instances", ()))
        return next((worker for worker in workers if worker.status.name == "running"), None)


def has_own_process(worker: Any) -> bool:
    return not worker.address.startswith("inproc") and the_runtime().store.keeper.choice.kernel is None


def _starter(worker: Any) -> str:
    """Tells apart the clusters on one machine, whose workers may have the same names."""
    if notebook := os.environ.get(NOTEBOOK_VARIABLE):
        return notebook
    command = psutil.Process(os.getppid()).cmdline() if worker.nanny else sys.orig_argv
    return f"command {xxhash.xxh32_hexdigest(ascii(command[1:]).encode())}"


def join(worker: Any) -> None:
    if _NAMED in lasting_state() or worker is None or not has_own_process(worker):
        return
    with once("naming a worker's workspace", threading.Lock):
        if _NAMED in lasting_state():
            return
        runtime = the_runtime()
        # A worker that was given no name goes by its address, which does not last. The keeper numbers such workers.
        name = "" if "://" in str(worker.name) else f" {worker.name!s:.100}"
        card = os.environ.get("CUDA_VISIBLE_DEVICES", "").partition(",")[0]
        place = f" on device {card}" if card and not name else ""
        runtime.store.keeper.choice.process_identity = f"Dask worker {worker.nanny or worker.address}"
        runtime.settings.name = f"worker{name}{place} of {runtime.settings.name or _starter(worker):.800}"
        lasting_state()[_NAMED] = True
