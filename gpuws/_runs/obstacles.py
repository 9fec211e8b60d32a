"""What a save leaves out, and what would keep a run from being resumed exactly."""

import ast
import builtins
import contextlib
import inspect
import io
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from .._declarations.inputs import syntax
from .._errors import Error, suggestion
from .._origins import library_class
from .._values.adapters import modules, tensors
from .._values.reducer import walk
from .bars import is_bar
from .cell import Cell
from .flow import names_read

# They report to the outside or do work for the cell, and what it computes does not depend on their state.
_TOOLS = re.compile(
    r"(logging|tqdm|rich|wandb|mlflow|tensorboardX|torch\.utils\.tensorboard|comet_ml|neptune|aim|trackio|ipywidgets)\..*"
    r"|IPython\.core\.display.*Handle|_csv\.writer|csv\.DictWriter|concurrent\..*Executor|multiprocessing\.pool\.Pool"
    r"|jaxlib\..*PjitFunction"
)
_MOST_NODES = 200


def is_file(value: object) -> bool:
    return isinstance(value, io.IOBase) and not isinstance(value, io.StringIO | io.BytesIO)


def is_tool(value: object) -> bool:
    """A file, a logger, a progress bar or the like. It is not saved. If the cell made it, it is made again."""
    return is_file(value) or any(_TOOLS.fullmatch(f"{k.__module__}.{k.__name__}") for k in type(value).__mro__)


def is_closed(value: Any) -> bool:
    if inspect.isgenerator(value):
        return value.gi_frame is None
    return bool(value.closed if is_file(value) else is_bar(value) and value.disable)


def is_overwriting(file: Any) -> bool:
    """The interpreter's own streams are open for writing too."""
    is_standard = any(file is stream for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__))
    return not is_standard and str(getattr(file, "mode", "")).startswith(("w", "x"))


def flush_hdf5(value: Any) -> None:
    if issubclass(type(value), library_class("h5py", "HLObject")) and value:  # One that has been closed is false.
        value.file.flush()


def position_of(tool: Any) -> int | None:
    """Of a progress bar that is moved by hand, or of a file that is read."""
    if is_bar(tool) and tool.iterable is None:
        return int(tool.n)
    if is_file(tool) and not tool.closed and not tool.writable():
        with contextlib.suppress(OSError):  # A text file does not tell while a loop goes over it.
            return int(tool.tell())
    return None


def unsaved_parts(name: str, value: object) -> dict[str, Any]:
    """By path, the parts of a value that cannot be stored."""
    return {visit.path(name): visit.value for visit, _ in walk(value) if visit.error}


def iterator_refusal(path: str) -> Error:
    return Error(
        f"{path} is an iterator that cannot be saved or made again, so a resumed run would repeat or skip data. Make "
        "it in the header of the loop that uses it, as in `for step, batch in zip(range(n), batches(data)):`."
    )


def refuse_cudnn_dropout(values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        torch = sys.modules.get("torch")
        for layer in value.modules() if torch and modules.is_module(value) and torch.backends.cudnn.enabled else ():
            is_dropping = torch and isinstance(layer, torch.nn.RNNBase) and layer.dropout and layer.num_layers > 1
            if is_dropping and layer.training and any(weight.is_cuda for weight in layer.parameters()):
                raise Error(
                    f"The {type(layer).__name__} in {name} has its dropout drawn by cuDNN, whose random state cannot "
                    "be saved. Stack single layers with nn.Dropout between them, or set torch.backends.cudnn.enabled = "
                    "False in a cell above."
                )


def refuse_numbas_draws(definitions: Iterable[Any]) -> None:
    compiled = library_class("numba.core.dispatcher", "Dispatcher")
    for function in (each.py_func for each in definitions if issubclass(type(each), compiled)):
        for read in syntax.of_function(function.__code__, None).paths:
            root = function.__globals__.get(read.root)
            if inspect.ismodule(root) and "random" in (root.__name__.rpartition(".")[2], *read.steps[:1]):
                raise Error(
                    f"{function.__name__} draws from Numba's own random generator, whose state cannot be saved. Make "
                    "one with np.random.default_rng(seed), and pass it to the function."
                )


def has_live_handle(value: Any) -> bool:
    """A handle that is stored apart from its module comes back unable to remove its hook."""
    handles = (
        part
        for part in (value, *_near_parts(value))
        if type(part) is library_class("torch.utils.hooks", "RemovableHandle")
    )
    return not modules.is_module(value) and any(each.id in (each.hooks_dict_ref() or ()) for each in handles)


def holds_graph(value: Any) -> bool:
    """Whether it has a tensor through which `backward` could still go. A save would cut that tensor's graph off."""
    level = [value]
    for _ in range(3):
        if any(_is_unspent(item.grad_fn) for item in level if tensors.is_tensor(item) and item.grad_fn is not None):
            return True
        level = [part for item in level for part in _near_parts(item)]
    return False


def is_uncommitted(value: Any) -> bool:
    connection = value.connection if type(value) is library_class("sqlite3", "Cursor") else value
    if not issubclass(type(connection), library_class("sqlite3", "Connection")):
        return False
    with contextlib.suppress(sys.modules["sqlite3"].ProgrammingError):  # It has been closed.
        return bool(connection.in_transaction)
    return False


def _near_parts(value: Any) -> list[Any]:
    """Of a long list, the last items: those are the newest."""
    if isinstance(value, list | tuple):
        return list(value[-8:])
    fields = value if isinstance(value, dict) else getattr(value, "__dict__", None)
    return list(fields.values())[-64:] if isinstance(fields, dict) and not inspect.ismodule(value) else []


def _is_unspent(root: Any) -> bool:
    """A backward pass frees the tensors that the graph's nodes have saved."""
    nodes = [root]
    for node in nodes:  # The list grows as the loop runs.
        for name in (name for name in dir(node) if name.startswith("_raw_saved_")):
            try:
                # Unpacking what activation checkpointing has saved would compute it again.
                if getattr(getattr(node, name), "unpack_hook", None) is None:
                    getattr(node, name.removeprefix("_raw"))
            except RuntimeError:
                return False
        if len(nodes) < _MOST_NODES:
            nodes += [following for following, _ in node.next_functions if following is not None]
    return True


def refuse_missing_names(cell: Cell, namespace: Mapping[str, Any]) -> None:
    """A name that the cell is sure to need, perhaps after hours. Code that binds names unseen is trusted to do so."""
    missing = cell.reads - cell.binds - namespace.keys() - vars(builtins).keys()
    if not missing or "*" in cell.binds or not cell.reads.isdisjoint({"exec", "globals", "get_ipython"}):
        return
    functions = [value for value in namespace.values() if inspect.isfunction(value)]
    missing -= {name for function in functions for name in function.__code__.co_names}
    missing -= {name for node in cell.statements for name in _declared_global(node)}
    for node in _sure_to_run(cell.body):
        for name in sorted(missing & names_read(node)):
            raise NameError(
                f"name {name!r} is not defined. Line {getattr(node, 'lineno', 1)} needs it, so the cell was not "
                f"started.{suggestion(name, {*namespace, *cell.binds})}",
                name=name,
            )


def _declared_global(node: ast.AST) -> Iterator[str]:
    return (name for inner in ast.walk(node) if isinstance(inner, ast.Global) for name in inner.names)


def _sure_to_run(block: Iterable[ast.stmt]) -> Iterator[ast.AST]:
    for node in block:
        if isinstance(node, ast.For | ast.With):
            yield from [node.iter] if isinstance(node, ast.For) else [item.context_expr for item in node.items]
            yield from _sure_to_run(node.body)
        elif isinstance(node, ast.While | ast.If):
            yield node.test
        elif isinstance(node, ast.Expr | ast.Assign | ast.AugAssign):
            is_plain = not any(isinstance(inner, ast.IfExp | ast.BoolOp | ast.Lambda) for inner in ast.walk(node))
            yield from [node] if is_plain else []
