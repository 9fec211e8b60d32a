"""What `--cluster` adds to a declaration. Its entry holds the Dask array as an object, and so has the same rules."""

import functools
from collections.abc import Callable

from .._entries.cluster import Cluster, Spread
from .._errors import Error
from .declaration import Declaration
from .results import NewObject, Result


def checked(declaration: Declaration) -> Declaration:
    if declaration.device is not None:
        raise Error("On a cluster each worker uses its own device. Leave the device out.")
    return declaration._replace(as_object=True)


def planning(declaration: Declaration, cluster: Callable[[], Cluster]) -> Callable[[], list[object]]:
    return functools.partial(cluster().plan, declaration.names, declaration.evaluate)


def spread(values: list[object], cluster: Cluster) -> list[Spread]:
    """Replace each plan in `values` by its Dask array.

    The evaluation is no longer watched by now, as a scheduler in this process draws random numbers of its own.
    """
    finished = [cluster.spread(plan) for plan in values]
    values[:] = [array for array, _ in finished]
    return [facts for _, facts in finished]


def marked(results: list[Result], spreads: list[Spread]) -> list[Result]:
    for position, facts in enumerate(spreads):
        new = results[position].content
        assert isinstance(new, NewObject)
        results[position] = results[position]._replace(content=new._replace(lineage=new.lineage._replace(spread=facts)))
    return results
