"""The tasks that put a chunk in a worker's workspace and read it from there."""

import os
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
from dask.task_spec import Task
from distributed import get_client, get_worker, worker_client
from distributed.utils import sync

from .._errors import Error
from .._memory.backend import Array
from .._workspace.workspace import the_runtime
from . import names, recipes
from .worker_chunks import worker_chunks

_INTRODUCTION_SECONDS = 10.0  # For the notebook to notice a new client, and tell its scheduler of the arrays.
_POLL_SECONDS = 0.1


def hold_chunk(array_id: str, number: int, value: Any) -> tuple[int, ...]:
    """Returns the chunk's shape."""
    return tuple(_hold(get_worker(), array_id, number, value).shape)


def read_chunk(array_id: str, number: int) -> Array:
    """The scheduler's plugin sends this task to the worker that has the chunk, or is to compute it again."""
    if (array := worker_chunks().get(array_id, number)) is not None:
        return array
    try:
        worker = get_worker()
    except ValueError:  # One of Dask's local schedulers is running the graph.
        return _read_elsewhere(get_client(), array_id, number)
    with worker_client() as client, worker_chunks().computing(array_id, number):
        advice = _advice(worker, array_id, number)
        if (array := worker_chunks().get(array_id, number)) is not None:
            return array
        if advice != "elsewhere":
            value = _computed(client, worker, array_id, number)
            return _hold(worker, array_id, number, value) if advice == "hold" else _on_backend(value)
    with worker_client() as client:
        return _read_elsewhere(client, array_id, number)


def chunks_used_by(task: Any) -> Iterator[tuple[str, int, bool]]:
    """Each with whether it is read. Dask fuses a chain of tasks into one, which has them in a dict."""
    due = [task]
    while due:
        if type(part := due.pop()) is dict:
            due += (inner for inner in part.values() if isinstance(inner, Task))
        elif isinstance(part, Task):
            if getattr(part.func, "__module__", None) == __name__:
                yield str(part.args[0]), int(part.args[1]), part.func.__name__ == read_chunk.__name__
            due += part.args


def _ask(worker: Any, action: str, **details: Any) -> Any:
    return sync(worker.loop, worker.scheduler.gpuws, action=action, **details)


def _hold(worker: Any, array_id: str, number: int, value: Any) -> Array:
    held, xp = worker_chunks(), the_runtime().backend().xp
    if type(value) not in (np.ndarray, np.memmap, xp.ndarray) and not np.isscalar(value):
        raise Error(
            f"A chunk of {names.name_of(array_id)} is a {type(value).__name__}, which this worker's "
            f"{the_runtime().backend().name} backend cannot hold. "
            "Make the chunks NumPy or CuPy arrays, with map_blocks."
        )
    array, facts = held.put(array_id, number, value)
    kept = _ask(worker, "held", address=worker.address, array_id=array_id, number=number, facts=tuple(facts))
    if kept is None:  # The declaration has failed meanwhile, or another worker has the chunk.
        held.drop(array_id, [number])
    elif kept:
        held.mark(array_id, True, [number])
    return array


def _on_backend(value: Any) -> Array:
    return the_runtime().backend().xp.asarray(value)


def _advice(worker: Any, array_id: str, number: int) -> str:
    deadline = time.monotonic() + _INTRODUCTION_SECONDS
    while True:
        if names.PLUGIN in worker.plugins:
            advice: str = _ask(worker, "missed", address=worker.address, array_id=array_id, number=number)
            if advice != "unknown":
                return advice
        if time.monotonic() > deadline:
            raise Error(
                f"This cluster does not have {names.name_of(array_id)}: it was freed, or declared on another cluster. "
                "Run its declaration again, and then the code that reads it."
            )
        time.sleep(_POLL_SECONDS)


def _read_elsewhere(client: Any, array_id: str, number: int) -> Array:
    key = f"read-{os.urandom(16).hex()}"
    return client.get({key: Task(key, read_chunk, array_id, number)}, key)


class _Decoded:
    """A recipe that the tasks which are using it share."""

    in_use: ClassVar[weakref.WeakValueDictionary[str, "_Decoded"]] = weakref.WeakValueDictionary()
    lock = threading.Lock()

    def __init__(self, text: str) -> None:
        self.recipe = recipes.decode(text)


def _computed(client: Any, worker: Any, array_id: str, number: int) -> Any:
    """Through the scheduler, so that what several lost chunks need is computed once."""
    with _Decoded.lock:
        if (decoded := _Decoded.in_use.get(array_id)) is None:
            decoded = _Decoded.in_use[array_id] = _Decoded(_ask(worker, "recipe", array_id=array_id))
    graph, key = decoded.recipe.graph_for([number]), decoded.recipe.keys[number]
    return client.get(graph, key, workers=[worker.address], allow_other_workers=True)
