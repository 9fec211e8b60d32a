"""Arrow's buffers, on which its arrays and pandas' text columns lie, and pandas' record of shared memory.

A table and a selection from it share memory until either is written to. Pandas knows that from a list of weak
references, which pickling drops. Without the list, a write to one table would change the other.
"""

import importlib
import operator
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ... import _origins as origins
from ..._memory.backend import Array
from ..._process import identity, once
from ..pickling import PROTOCOL, Reduction, Traversal, new_instance, own_attributes, rebuilder
from ..regions import Elements, Region


class ArrowRegion(Region):
    __slots__ = ()

    may_lie_in_skeleton = True
    is_rebuilt_to_move = True


def reduce_buffer(buffer: Any, traversal: Traversal) -> Reduction:
    if not buffer.size or not buffer.is_cpu:
        reduction: Reduction = buffer.__reduce_ex__(PROTOCOL - 1)
        return reduction
    return _buffer, (ArrowRegion(buffer, buffer.address, buffer.size, None), buffer.is_mutable)


@rebuilder("arrow buffer")
def _buffer(memory: Array, is_mutable: bool) -> Any:
    view = memoryview(memory)
    return importlib.import_module("pyarrow").py_buffer(view if is_mutable else view.toreadonly())


def reduce_pandas_column(column: Any, traversal: Traversal) -> Reduction:
    """Pandas' own pickling would join the chunks, and so copy all of a column's text each time."""
    return new_instance, (type(column),), dict(vars(column))


def elements_of(column: Any) -> Elements:
    """An array or chunked array, read in a form that does not show how it was sliced or chunked."""

    def read() -> Array:
        arrow = sys.modules["pyarrow"]
        chunks = getattr(column, "chunks", [column])
        try:
            whole = arrow.concat_arrays(chunks)
        except (arrow.ArrowInvalid, arrow.ArrowNotImplementedError, arrow.ArrowCapacityError):
            whole = column  # It has no chunks, or more text than one array can index.
        table, sink = arrow.table([whole], names=[""]), arrow.BufferOutputStream()
        with arrow.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        return np.frombuffer(sink.getvalue(), np.uint8)

    return Elements(str(column.type), (len(column),), read)


class _Use(NamedTuple):
    start: int
    end: int
    references: Any  # Pandas' list of the blocks and indexes that share this memory.


def is_pandas_type(kind: type) -> bool:
    return any(str(base.__module__).partition(".")[0] == "pandas" for base in kind.__mro__)


def link_shared_memory(objects: Iterable[object]) -> None:
    """Link the blocks and indexes among `objects` with each other, and with those that were linked earlier."""
    index_type = origins.library_class("pandas", "Index")
    manager_type = origins.library_class("pandas.core.internals.managers", "BaseBlockManager")
    new = [use for item in objects for use in _uses_of(item, manager_type, index_type)] if index_type else []
    if not new:
        return
    known: list[_Use] = once("pandas memory", list)
    uses = sorted([*new, *(use for use in known if _holders(use.references))], key=operator.itemgetter(0))
    successors: dict[int, Any] = {}  # Of the lists that have been merged into others. `uses` keeps them alive.

    def present(references: Any) -> Any:
        while identity(references) in successors:
            references = successors[identity(references)]
        return references

    first, end = None, 0
    for use in uses:
        if use.start >= end:
            first = use.references
        elif (source := present(use.references)) is not (target := present(first)):
            _merge(source, target, index_type)
            successors[identity(source)] = target
        end = max(end, use.end)
    known[:] = {use._replace(references=present(use.references)) for use in uses}


def _uses_of(item: Any, manager_type: Any, index_type: Any) -> Iterator[_Use]:
    holdings = []
    if issubclass(type(item), manager_type):
        holdings = [(block.values, block.refs) for block in item.blocks]
    elif issubclass(type(item), index_type):
        holdings = [(vars(item).get("_data"), getattr(item, "_references", None))]
    for values, references in holdings:
        if values is not None and references is not None:
            # A text column is written to by replacing what its array holds, so the array object counts as memory too.
            yield _Use(id(values), id(values) + 1, references)
            for array in (values, getattr(values, "_ndarray", None), *(own_attributes(values) or {}).values()):
                if isinstance(array, np.ndarray) and array.size:
                    yield _Use(*np.lib.array_utils.byte_bounds(array), references)


def _holders(references: Any) -> list[Any]:
    return [holder for link in references.referenced_blocks if (holder := link()) is not None]


def _merge(source: Any, target: Any, index_type: Any) -> None:
    for holder in _holders(source):
        if isinstance(holder, index_type):
            holder._references = target
            target.add_index_reference(holder)
        else:
            holder.refs = target
            target.add_reference(holder)
