"""Turning a Dask array into chunks that the workers hold."""

import math
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask.task_spec import Task, TaskRef

from .._declarations import file_reads
from .._errors import Error
from .._memory import dtypes
from .._values.digest import texts_in
from . import recipes
from .recipes import ChunkGraph
from .tasks import hold_chunk


class Plan(NamedTuple):
    name: str
    recipe: ChunkGraph
    chunks: tuple[tuple[float, ...], ...]  # NaN where Dask does not know a length.
    dtype: np.dtype[Any]
    inherited: Mapping[str, str]  # The recipes of the cluster arrays that it reads.


def plan_for(name: str, array: Any, known: Mapping[str, Mapping[str, str]]) -> Plan:
    """`known` has the recipes that each of the workspace's arrays needs."""
    if not isinstance(array, da.Array):
        remedy = "Call its .to_dask_array()" if hasattr(array, "to_dask_array") else "Make one, as da.from_zarr does"
        raise Error(f"{name} would be a {type(array).__name__}, but a cluster holds only Dask arrays. {remedy}.")
    if advice := dtypes.remedy_for(array.dtype):
        raise Error(f"{name} has dtype {array.dtype}, which a GPU cannot hold. {advice}")
    if type(array._meta) not in (np.ndarray, getattr(sys.modules.get("cupy"), "ndarray", None)):
        kind = type(array._meta).__name__
        raise Error(f"The chunks of {name} are of type {kind}. Make them plain NumPy or CuPy arrays, with map_blocks.")
    recipe = recipes.recipe_for(array)
    try:
        texts = texts_in(recipe.graph)
    except Exception as error:
        raise Error(
            f"The tasks of {name} cannot be sent to the workers ({error}). Open files and make locks inside the tasks."
        ) from None
    file_reads.count_as_read(texts)
    inherited = {id_: text for source in texts & known.keys() for id_, text in known[source].items()}
    return Plan(name, recipe, array.chunks, array.dtype, inherited)


def hold(client: Any, array_id: str, recipe: ChunkGraph, numbers: Sequence[int]) -> list[tuple[int, ...]]:
    """Compute these chunks into the workers' workspaces, and return their shapes."""
    label = f"hold-{os.urandom(16).hex()}"
    tasks = {(label, n): Task((label, n), hold_chunk, array_id, n, TaskRef(recipe.keys[n])) for n in numbers}
    # Fused with the task that makes it, a chunk is computed where it is to lie.
    graph = da.optimize(recipe.graph_for(numbers) | tasks, list(tasks))
    futures = client.get(dict(graph), list(tasks), sync=False)
    try:
        return list(client.gather(futures))
    finally:
        for future in futures:  # A traceback would keep them, and the remaining tasks would go on running.
            future.release()


def measured_chunks(plan: Plan, shapes: Sequence[tuple[int, ...]]) -> tuple[tuple[int, ...], ...]:
    """The chunks' lengths along each axis, with those filled in that Dask did not know."""
    lengths = [list(axis) for axis in plan.chunks]
    for index, shape in zip(np.ndindex(*map(len, lengths)), shapes, strict=True):
        for axis, position, length in zip(lengths, index, shape, strict=False):
            axis[position] = length if math.isnan(axis[position]) else axis[position]
        if tuple(shape) != (expected := tuple(axis[position] for axis, position in zip(lengths, index, strict=True))):
            raise Error(
                f"Chunk {index} of {plan.name} has the shape {tuple(shape)}, and Dask was told {expected}. "
                "Give the right chunks= or shape= where the array is made."
            )
    return tuple(tuple(map(int, axis)) for axis in lengths)
