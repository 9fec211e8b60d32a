"""Where a notebook meets the imports that its spare did. Each must be as if it were done now, or else it fails."""

import builtins
import ctypes
import functools
import importlib.machinery
import importlib.util
import itertools
import logging
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from .import_log import Environment, Step, Variables, importer
from .installed import package_of

_CUDA_NOT_INITIALIZED = 3
_READ_NATIVELY = "_NUM_THREADS"  # How the variables of OpenMP and the BLAS libraries end.


class RestartNeeded(RuntimeError):
    """Not an ImportError, which much code takes to mean that the library is not installed."""

    def _render_traceback_(self) -> list[str]:
        return [f"gpuws: {self}"]


@dataclass
class Preloaded:
    """A step that was done ahead of the notebook, with those of its effects that are held back until then."""

    step: Step
    origins: dict[str, str | None] = field(default_factory=dict)  # By module. Only top-level ones have an origin.
    uses: dict[str, None] = field(default_factory=dict)  # Modules of earlier steps, in order.
    variables_read: set[str] = field(default_factory=set)  # By Python code.
    variables_set: Variables = field(default_factory=dict)
    root_handlers: list[logging.Handler] = field(default_factory=list)
    outputs: list[Callable[[], object]] = field(default_factory=list)
    started_cuda: bool = False


def origin_of(name: str) -> str | None:
    """The file that a top-level import of that name would load now."""
    spec = None if "." in name else importlib.machinery.PathFinder.find_spec(name)
    return spec.origin if spec else None


def cuda_state() -> tuple[bool, bool]:
    """Whether the driver has been started in this process, and whether it has a context."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False, False
    context, count, flags, is_active = ctypes.c_void_p(), ctypes.c_int(), ctypes.c_uint(), ctypes.c_int()
    if driver.cuCtxGetCurrent(ctypes.byref(context)) == _CUDA_NOT_INITIALIZED:
        return False, False
    driver.cuDeviceGetCount(ctypes.byref(count))
    for device in range(count.value):
        if not driver.cuDevicePrimaryCtxGetState(device, ctypes.byref(flags), ctypes.byref(is_active)) and is_active:
            return True, True
    return True, bool(context)


class Gate:
    """Wraps the ways to import, since Python asks no finder about a module that it has already."""

    def __init__(self, environment: Environment, shell: Any, on_refusal: Callable[[list[str]], None]) -> None:
        self.steps: list[Step] = []
        self.recording: Preloaded | None = None  # While the spare is importing.
        self._environment = environment
        self._on_refusal = on_refusal
        self._unclaimed: dict[str, Preloaded] = {}  # By module.
        environment.before_notebook_sets = self._before_notebook_sets
        builtins.__import__ = self._guarded(builtins.__import__, _named_by_statement)
        importlib.import_module = self._guarded(importlib.import_module, _named_by_call)
        extensions = shell.extension_manager  # It does not import what is in `sys.modules`.
        extensions.load_extension = self._guarded(extensions.load_extension, _with_parents)

    def _guarded(self, function: Callable[..., Any], named: Callable[..., Iterable[str]]) -> Any:
        @functools.wraps(function)
        def guarded(*arguments: Any, **options: Any) -> Any:
            __tracebackhide__ = True
            try:
                names = [name for name in named(*arguments, **options) if name in self._unclaimed]
            except (ImportError, LookupError, TypeError, AttributeError):  # Python has its own words for a bad call.
                names = []
            if self.recording is not None:
                self.recording.uses |= dict.fromkeys(names)
            elif names and (who := importer()) not in self._unclaimed:  # Else it is a hook or thread of the spare's.
                for name in names:
                    self._claim(name, who)
            return function(*arguments, **options)

        return guarded

    def add(self, preloaded: Preloaded) -> None:
        self.steps.append(preloaded.step)
        self._unclaimed |= dict.fromkeys(preloaded.origins, preloaded)

    def _claim(self, name: str, who: str) -> None:
        if (preloaded := self._unclaimed.get(name)) is None:
            return
        step, now = preloaded.step, self._environment.notebook_variables()
        changed = {variable for variable, _ in now.items() ^ step.notebook_variables.items()}
        if step.importer:  # It may come in the middle of anything, so it fails only for a variable that it reads.
            changed = {name for name in changed if name in preloaded.variables_read or name.endswith(_READ_NATIVELY)}
        # Many libraries import whatever they see in `sys.modules`. In a fresh kernel they would not have seen it.
        if who not in ("", step.importer) and (changed or not step.importer):
            return
        if changed:
            self._refuse(name, "with another value for", sorted(changed))
        is_whole_step = package_of(name) == package_of(step.module)
        modules = [module for module in preloaded.origins if is_whole_step or package_of(module) == package_of(name)]
        for module in modules:
            if (origin := preloaded.origins[module]) and origin_of(module) != origin:
                self._refuse(module, "from another place in", ["sys.path"])
        if is_whole_step:
            for used in preloaded.uses:
                self._claim(used, who)
            self._take_effect(preloaded)
        for module in modules:
            self._unclaimed.pop(module, None)

    def _take_effect(self, preloaded: Preloaded) -> None:
        self._environment.apply(preloaded.variables_set)
        if not logging.root.handlers:  # As `logging.basicConfig` does.
            logging.root.handlers += preloaded.root_handlers
        while preloaded.outputs:
            preloaded.outputs.pop(0)()

    def _before_notebook_sets(self, name: str, value: str | None) -> None:
        # The driver reads its variables as it starts. In a fresh kernel that would still lie ahead.
        if name.startswith("CUDA_") and not cuda_state()[1]:
            for step in [preloaded.step for preloaded in self._unclaimed.values() if preloaded.started_cuda]:
                if value != (self._environment.first | step.variables).get(name):
                    self._refuse(step.module, "with another value for", [name])

    def _refuse(self, module: str, how: str, causes: list[str]) -> None:
        self._on_refusal(causes)
        raise RestartNeeded(
            f"to spare you the wait, {package_of(module)} was imported before this restart, but {how} "
            f"{' and '.join(causes)}. Restart the kernel once more: it will start afresh, and what is kept stays."
        )


def _with_parents(module_str: str) -> Iterable[str]:
    return itertools.accumulate(module_str.split("."), "{}.{}".format)


def _named_by_call(name: str, package: str | None = None) -> Iterable[str]:
    return _with_parents(importlib.util.resolve_name(name, package))


def _named_by_statement(
    name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
) -> Iterable[str]:
    if level:
        name = importlib.util.resolve_name("." * level + name, globals["__package__"])
    return [*_with_parents(name), *(f"{name}.{member}" for member in fromlist or ())]
