"""A persistent GPU workspace for IPython and Jupyter: `%load_ext gpuws`, then `%gpu help`."""

import importlib as _importlib
import sys as _sys
from types import ModuleType as _ModuleType
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

from ._process import importing as _importing

with _importing():
    from . import _errors
    from ._errors import Error, OutOfMemory
    from ._notebook import jupyter_kernel as _jupyter_kernel
    from ._workspace.files import load, save
    from ._workspace.sharing import attach
    from ._workspace.transfers import map_chunks, pin, pinned, to_device, to_device_async, to_host, to_host_async
    from ._workspace.workspace import GPUWorkspace
    from ._workspace.workspace import the_runtime as _the_runtime
    from ._workspace.workspace import the_workspace as _the_workspace

__all__ = [
    "Error",
    "GPUWorkspace",
    "OutOfMemory",
    "adopt",
    "attach",
    "channel",
    "handle",
    "library",
    "load",
    "load_ipython_extension",
    "map_chunks",
    "panel",
    "pin",
    "pinned",
    "resolve",
    "resume",
    "save",
    "to_device",
    "to_device_async",
    "to_host",
    "to_host_async",
    "unload_ipython_extension",
    "workspace",
    "xp",
]

# Stored fingerprints and pickles name a function by its module, which must not change when a private file moves.
for _function in (attach, load, map_chunks, pin, pinned, save, to_device, to_device_async, to_host, to_host_async):
    _function.__module__ = __name__

# Most notebooks have no native code, so these modules of `_native` are imported on first use.
_NATIVE = {
    "adopt": "adoption",
    "channel": "channels",
    "handle": "handles",
    "resolve": "handles",
    "library": "libraries",
}

if _TYPE_CHECKING:
    from ._native.adoption import adopt
    from ._native.channels import channel
    from ._native.handles import handle, resolve
    from ._native.libraries import library

    xp: _ModuleType


def _open_cluster() -> _Any:
    try:
        from ._cluster.cluster_arrays import ClusterArrays
    except ImportError as error:
        raise Error(f'A cluster needs Dask ({error}). Install it with: pip install "gpuws[dask]"') from None
    return ClusterArrays(_the_runtime())


@_errors.public
def workspace() -> GPUWorkspace:
    """Return this process's workspace: the same one after any reload, and in a Dask task after any restart."""
    _jupyter_kernel.join(_the_runtime())
    _the_runtime().plugins.open_cluster = _open_cluster
    if hasattr(_sys.modules.get("distributed"), "Worker"):
        from ._cluster import worker_workspace

        worker_workspace.join(worker_workspace.running_worker())
    return _the_workspace()


@_errors.public
def panel() -> _Any:
    """Return the memory panel as an ipywidgets widget, to put in a layout of your own."""
    from ._notebook.panel import panel as the_panel

    return the_panel()


@_errors.public
def resume(trainer: _Any) -> str | None:
    """In a resume cell, have a Trainer of transformers or Lightning save to memory as it trains.

    Returns None, or after a crash the path of a checkpoint: pass it as `resume_from_checkpoint` or `ckpt_path`.
    """
    return _the_runtime().runs.runner.follow_trainer(trainer)


@_errors.public
def _array_module() -> _ModuleType:
    workspace()
    return _the_runtime().backend().xp


def __getattr__(name: str) -> _Any:
    if name == "xp":  # CuPy or NumPy. Looked up on demand, because choosing initialises CUDA.
        return _array_module()
    if name in _NATIVE:
        return getattr(_importlib.import_module(f"{__name__}._native.{_NATIVE[name]}"), name)
    raise AttributeError(f"module 'gpuws' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*globals(), *_NATIVE]


@_errors.public
def load_ipython_extension(shell: _Any) -> None:
    with _importing():
        from ._notebook import extension  # A plain script should not pay for importing IPython.

    extension.load(shell, _sys.modules[__name__])


def unload_ipython_extension(shell: _Any) -> None:
    from ._notebook import extension

    extension.unload(shell)
