"""A recipe: the task graph that computes an array's chunks, stored so that lost ones can be computed again."""

import base64
from collections.abc import Iterable
from typing import Any, NamedTuple

from dask.core import flatten, get_dependencies
from distributed.protocol import pickle as dask_pickle


class ChunkGraph(NamedTuple):
    graph: dict[Any, Any]
    keys: list[Any]  # Of the chunks, by number.

    def graph_for(self, numbers: Iterable[int]) -> dict[Any, Any]:
        """Only the tasks that these chunks need."""
        needed: dict[Any, Any] = {}
        due = [self.keys[number] for number in numbers]
        while due:
            if (key := due.pop()) not in needed and key in self.graph:  # A persisted input is not in the graph.
                needed[key] = self.graph[key]
                due += get_dependencies(self.graph, key)
        return needed


def recipe_for(array: Any) -> ChunkGraph:
    keys = array.__dask_keys__()
    return ChunkGraph(dict(array.__dask_optimize__(array.__dask_graph__(), keys)), list(flatten(keys)))


def encode(recipe: ChunkGraph) -> str:
    return base64.b64encode(dask_pickle.dumps(tuple(recipe))).decode()


def decode(text: str) -> ChunkGraph:
    return ChunkGraph(*dask_pickle.loads(base64.b64decode(text)))
