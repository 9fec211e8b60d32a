"""IPython's hidden references: old outputs, the last traceback, and the namespaces of `%run`."""

import contextlib
import ctypes
import functools
import gc
import operator
import re
import sys
import weakref
from collections.abc import Callable, Iterator
from inspect import CO_OPTIMIZED
from itertools import compress, repeat
from types import FrameType, FunctionType, TracebackType
from typing import Any, NamedTuple

import IPython
from IPython.core.interactiveshell import InteractiveShell

from .._errors import is_own_frame
from .._memory import foreign
from .._memory.backend import Array
from .._origins import loaded_globals
from .._process import identity
from .._values.code import Scope
from .._values.holders.links import instance_dict, is_a, is_one_of
from .._values.holders.search import Root, Search, SearchScope
from .._workspace.plugins import TRACEBACK, copy_without

PLACEHOLDER = "<an array that gpuws has released>"

_RECENT = ("_", "__", "___")
_HISTORY_NAME = re.compile(r"_{1,3}|_i{1,3}|_i?\d+|_[iod]h|In|Out")
# `%reset -f out` alone leaves copies of the last three behind.
_FORGET_OUTPUTS = 'get_ipython().displayhook.flush(); get_ipython().user_ns_hidden.update(_="", __="", ___="")'
if IPython.version_info < (8, 18):  # There it leaves a copy of every output.
    _FORGET_OUTPUTS = f'get_ipython().user_ns_hidden.update((f"_{{n}}", "") for n in Out); {_FORGET_OUTPUTS}'
_LINKS = (BaseException, TracebackType, FrameType)
# Through these, no property or `__setattr__` of the user's own exception class runs.
_FIELDS = {**vars(AttributeError), **vars(BaseExceptionGroup), **vars(BaseException)}
_REPLACE_TRACEBACK = 'raise RuntimeError("a newer error replaces the traceback")'
_PLAIN = (type(None), bool, int, float, complex, str, bytes)
_MOST_INERT = 10_000


class HiddenReference(NamedTuple):
    """One hidden reference, and the gentlest way to let go of it."""

    label: str
    line: str  # What the user could type instead.
    value: Any
    release: Callable[[], None] | None  # None if the user's code still needs it.
    shared: bool = False  # A closure's cell: a function that is still in use may need it.


def is_history_name(name: str) -> bool:
    return name[:1] in "_IO" and _HISTORY_NAME.fullmatch(name) is not None


def visible_variables(shell: Any, without: frozenset[str] = frozenset()) -> dict[str, Any]:
    """The user's variables. `_` is one of them only if the user assigned it."""
    variables = copy_without(shell.user_ns, without)
    hidden = shell.user_ns_hidden
    for name in [name for name in variables if not isinstance(name, str) or name[:1] in "_IOgeqo"]:
        value = variables[name]
        own = name in _RECENT and value is not hidden.get(name) and value is not getattr(shell.displayhook, name)
        if not isinstance(name, str) or (not own and (is_history_name(name) or value is hidden.get(name, hidden))):
            del variables[name]
    return variables


def lasting_machinery(shell: Any) -> list[object]:
    """Everything through which a search could wander into the hidden references."""
    parts = [shell, shell.user_ns, shell.user_ns_hidden, shell.displayhook]
    parts += [shell.history_manager, shell.history_manager.output_hist, shell.InteractiveTB, shell.Completer]
    return [*parts, getattr(shell, "kernel", None)]


def passing_machinery(shell: Any) -> list[object]:
    """The same, of what a cell may replace. A list that held these would keep their arrays."""
    return [shell.last_execution_result, *_run_namespaces(shell)]


def hidden_references(shell: Any) -> list[HiddenReference]:
    return [*_output_references(shell), *_traceback_references(shell), *_run_references(shell)]


def _replace(mapping: Any, key: object, value: object) -> None:
    if mapping.get(key, mapping) is value:
        mapping[key] = PLACEHOLDER


def _output_references(shell: Any) -> Iterator[HiddenReference]:
    """An output is replaced by one placeholder everywhere: IPython stops updating `_` if they disagree."""
    outputs, hidden, hook = shell.history_manager.output_hist, shell.user_ns_hidden, vars(shell.displayhook)
    places = [(outputs, number, f"Out[{number}]") for number in list(outputs)]
    names = [n for n in list(hidden) if is_history_name(n) and (n in _RECENT or n[1:].isdigit())]
    places += [(hidden, name, name) for name in names] + [(hook, name, name) for name in _RECENT]
    for name in names:
        if name not in _RECENT or shell.user_ns.get(name) is hidden.get(name):
            places.append((shell.user_ns, name, name))
    if shell.last_execution_result is not None:
        places.append((vars(shell.last_execution_result), "result", "_"))
    by_value: dict[int, tuple[str, object, list[tuple[Any, object]]]] = {}
    for mapping, key, label in places:
        if (value := mapping.get(key)) is not None and type(value) is not str:
            by_value.setdefault(identity(value), (label, value, []))[2].append((mapping, key))

    def release(value: object, homes: list[tuple[Any, object]]) -> None:
        for mapping, key in homes:
            _replace(mapping, key, value)

    for label, value, homes in by_value.values():
        yield HiddenReference(label, _FORGET_OUTPUTS, value, functools.partial(release, value, homes))


def left_by(result: Any) -> list[object]:
    """What a cell has added to the hidden references."""
    return [] if result is None else [each for each in (result.result, result.error_in_exec) if each is not None]


class ShownVariables:
    """Remembers which variable each output was, so that it can be found by that name after a `del`."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._outputs: dict[str, dict[int, int]] = {}  # For each name, the number and identity of each such output.

    def note(self, result: Any) -> None:
        if result is None or (value := result.result) is None or result.execution_count is None:
            return
        namespace = dict(self._shell.user_ns)
        for name in compress(namespace, map(operator.is_, namespace.values(), repeat(value))):
            if isinstance(name, str) and not is_history_name(name):
                self._outputs.setdefault(name, {})[result.execution_count] = identity(value)

    def outputs_of(self, name: str) -> list[object]:
        outputs = self._shell.history_manager.output_hist
        shown = self._outputs.get(name, {}).items()
        return list({known: outputs[n] for n, known in shown if identity(outputs.get(n)) == known}.values())


def _run_namespaces(shell: Any) -> list[dict[str, Any]]:
    return [vars(module) for module in getattr(shell, "_main_mod_cache", {}).values()]


def _functions_of(value: object) -> list[FunctionType]:
    """A function itself, or the methods of a class or of an instance's class."""
    if type(value) is FunctionType:
        return [value]
    members = instance_dict(value if is_a(type(value), type) else type(value)) or {}
    return [member for member in members.values() if type(member) is FunctionType]


def _globals_in_use(namespace: dict[str, Any], variables: dict[str, Any]) -> set[str]:
    """The names in a script's namespace that its functions need, if the user still has those functions."""
    needed: set[str] = set()
    values = list({identity(v if callable(v) else type(v)): v for v in variables.values()}.values())
    # The list grows as the loop runs.
    for value in values:
        for function in _functions_of(value):
            names = loaded_globals(function.__code__) - needed if function.__globals__ is namespace else set()
            needed |= names
            values += [namespace[name] for name in names if name in namespace]
    return needed


def _run_references(shell: Any) -> Iterator[HiddenReference]:
    for namespace in _run_namespaces(shell):
        needed = _globals_in_use(namespace, visible_variables(shell))
        path = next((key for key, module in shell._main_mod_cache.items() if vars(module) is namespace), "")
        for name, value in list(namespace.items()):
            if not name.startswith("__"):
                line = f"del get_ipython()._main_mod_cache[{path!r}].{name}"
                release = None if name in needed else functools.partial(namespace.pop, name, None)
                yield HiddenReference(f"{name} of a script run with %run", line, value, release)


def _last_errors(shell: Any) -> list[object]:
    """They need not agree: an error that is shown without frames leaves the one before it in `InteractiveTB`."""
    result, printer = shell.last_execution_result, vars(shell.InteractiveTB)
    starts = [getattr(sys, name, None) for name in ("last_value", "last_exc", "last_traceback")] + [printer.get("tb")]
    starts += [result.error_in_exec, result.error_before_exec] if result is not None else []
    debugger = printer.get("pdb")  # %debug keeps the frames that it last showed.
    for name in ("curframe", "botframe", "returnframe", "stopframe", "initial_frame", "enterframe"):
        starts.append(getattr(debugger, name, None))
    return starts + [frame for frame, _ in getattr(debugger, "stack", None) or ()]


def _has_ended(frame: FrameType) -> bool:
    """A frame shows its code to the collector only once it has ended. A live one must not be touched."""
    return any(referent is frame.f_code for referent in gc.get_referents(frame))


def _locals_of(shell: Any, frame: FrameType) -> dict[str, Any]:
    variables, module = frame.f_locals, sys.modules.get(frame.f_globals.get("__name__", ""))
    if variables is shell.user_ns or variables is getattr(module, "__dict__", None):
        return {}
    # `eval` takes any mapping of the user's as its locals.
    return variables if frame.f_code.co_flags & CO_OPTIMIZED or type(variables) in (dict, Scope) else {}


def _remains(shell: Any) -> list[Any]:
    """The exceptions, tracebacks and finished frames that the last errors lead to."""
    queue = _last_errors(shell)
    found: dict[int, object] = {}
    while queue:
        link: Any = queue.pop()
        kind = type(link)
        if not is_a(kind, _LINKS) or identity(link) in found or (kind is FrameType and not _has_ended(link)):
            continue
        found[identity(link)] = link
        if kind is TracebackType:
            queue += [link.tb_next, link.tb_frame]
        elif kind is FrameType:
            queue += [link.f_back, *_locals_of(shell, link).values()]
        else:
            queue += [_FIELDS[name].__get__(link) for name in ("__cause__", "__context__", "__traceback__")]
            queue += _FIELDS["exceptions"].__get__(link) if is_a(kind, BaseExceptionGroup) else ()
    return list(found.values())


def clear_own_frames(shell: Any) -> None:
    """A second Ctrl-C can stop gpuws from tidying its traceback, whose frames would then hold half-made arrays."""
    frames = (link for link in _remains(shell) if type(link) is FrameType and link.f_code.co_flags & CO_OPTIMIZED)
    for frame in filter(is_own_frame, frames):
        variables = frame.f_locals
        frame.clear()
        if type(variables) is dict:  # Before Python 3.13 this is a copy, which the frame keeps.
            variables.clear()


def _overwrite_local(frame: FrameType, name: str, value: object) -> None:
    # Clearing the whole frame would break %debug, and frees nothing on Python 3.11.
    _replace(frame.f_locals, name, value)
    if sys.version_info < (3, 13):
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
    elif sys.version_info >= (3, 14):
        _forget_overwritten(frame, value)


def _forget_overwritten(frame: FrameType, value: object) -> None:
    """A frame keeps what was overwritten in a tuple, in case its stack borrows it. A finished one has no stack."""
    own = set(map(identity, frame.f_locals.values()))
    tuples = ((id(each), each) for each in gc.get_referents(frame) if type(each) is tuple and identity(each) not in own)
    places = [(address, len(each) - 1) for address, each in tuples if each and each[-1] is value]
    # The tuple is passed by its address, because the C API refuses to change one that has a second reference.
    for address, index in places:
        with contextlib.suppress(SystemError):
            ctypes.pythonapi.PyTuple_SetItem(ctypes.c_void_p(address), ctypes.c_ssize_t(index), ctypes.py_object(None))


def _replace_argument(error: BaseException, value: object) -> None:
    arguments = _FIELDS["args"].__get__(error)
    _FIELDS["args"].__set__(error, tuple(PLACEHOLDER if each is value else each for each in arguments))


def _traceback_references(shell: Any) -> Iterator[HiddenReference]:
    def reference(
        value: object, release: Callable[..., None], *arguments: object, shared: bool = False
    ) -> HiddenReference:
        return HiddenReference(TRACEBACK, _REPLACE_TRACEBACK, value, functools.partial(release, *arguments), shared)

    remains = _remains(shell)
    for error in (link for link in remains if isinstance(link, BaseException)):
        yield from (reference(value, _replace_argument, error, value) for value in _FIELDS["args"].__get__(error))
        if is_a(type(error), AttributeError):
            yield reference(_FIELDS["obj"].__get__(error), _FIELDS["obj"].__set__, error, None)
        attributes = instance_dict(error) or {}
        yield from (reference(value, _replace, attributes, name, value) for name, value in list(attributes.items()))
    for frame in (link for link in remains if type(link) is FrameType):
        code, variables = frame.f_code, _locals_of(shell, frame)
        for name, value in list(variables.items()):
            if is_a(type(value), _LINKS):
                continue  # These are among the remains, and are dealt with one reference at a time.
            if name in code.co_freevars and is_own_frame(frame):
                continue  # A function that gpuws goes on using, such as the magic itself, has the same cell.
            if code.co_flags & CO_OPTIMIZED:
                shared = name in code.co_cellvars + code.co_freevars
                yield reference(value, _overwrite_local, frame, name, value, shared=shared)
            else:
                yield reference(value, _replace, variables, name, value)


def _is_inert(value: object) -> bool:
    """Whether dropping a value is sure to run no code of the user's: it is only arrays and built-in containers."""
    parts: list[Any] = [value]
    for part in parts:  # The list grows as the loop runs.
        kind: Any = type(part)
        if family := foreign.family_of(kind):
            has_callback = any(reference.__callback__ for reference in weakref.getweakrefs(part))
            if kind is not family.base or has_callback or foreign.allocation_of(part) is None:
                return False
        elif is_one_of(kind, (list, tuple, dict)) and len(parts) < _MOST_INERT:
            parts += [*kind.__iter__(part), *(kind.values(part) if kind is dict else ())]
        elif not is_one_of(kind, _PLAIN):
            return False
    return True


class HistoryReleaser:
    def __init__(self, shell: InteractiveShell, scope: SearchScope) -> None:
        self._shell = shell
        self._scope = scope

    def release(self, wanted: Callable[[Array], bool], shared_too: bool = False, only_inert: bool = False) -> int:
        """Return how many wanted arrays were reached. `shared_too` includes the variables of a traceback's closures."""
        releasable = [
            (reference.value, reference.release)
            for reference in hidden_references(self._shell)
            if reference.release
            and (shared_too or not reference.shared)
            and (not only_inert or _is_inert(reference.value))
        ]
        roots = [Root(str(index), value) for index, (value, _) in enumerate(releasable)]
        arrays: set[int] = set()
        # A search follows only the shortest ways to an object, so a longer one shows in the next round.
        while chains := Search(self._scope).chains(roots, lambda array: wanted(array) or None):
            arrays.update(identity(chain.array) for chain in chains)
            found = {chain.root.label for chain in chains}
            for label in found:
                releasable[int(label)][1]()
            roots = [root for root in roots if root.label not in found]
        return len(arrays)
