"""The settings of the process and of libraries that a cell may make, which a run saves as it does variables.

Statements before the saved position are not run again, and neither is a finished cell, so the settings would be lost.
Each has a name with a dot, and a value that is a number or text.
"""

import dis
import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from types import CodeType
from typing import Any, NamedTuple

_ENVIRONMENT = "os.environ."


class _Setting(NamedTuple):
    words: tuple[str, ...]  # Code that has none of these leaves it alone.
    read: Callable[[Any], Any]  # Both are given the module with which the setting's name begins.
    write: Callable[[Any, Any], object]


def _attribute(name: str) -> tuple[str, _Setting]:
    _, *way, last = name.split(".")

    def holder(module: Any) -> Any:
        return functools.reduce(getattr, way, module)

    return name, _Setting((last,), lambda m: getattr(holder(m), last), lambda m, value: setattr(holder(m), last, value))


def _functions(module: str, reader: str, writer: str) -> tuple[str, _Setting]:
    setting = _Setting((writer,), lambda m: getattr(m, reader)(), lambda m, value: getattr(m, writer)(value))
    return f"{module}.{reader}()", setting


def _of_jax(option: str) -> tuple[str, _Setting]:
    setting = _Setting((option,), lambda jax: getattr(jax.config, option), lambda jax, v: jax.config.update(option, v))
    return f"jax.config.{option}", setting


_SETTINGS = dict(
    [
        ("os.getcwd()", _Setting(("chdir", "cd"), lambda os: os.getcwd(), lambda os, path: os.chdir(path))),
        (
            "torch.get_default_dtype()",
            _Setting(
                ("set_default_dtype",),
                lambda torch: str(torch.get_default_dtype()).removeprefix("torch."),
                lambda torch, name: torch.set_default_dtype(getattr(torch, name)),
            ),
        ),
        (
            "torch.get_default_device()",
            _Setting(
                ("set_default_device",),
                lambda torch: str(torch.get_default_device()),
                lambda torch, name: torch.set_default_device(None if name == "cpu" else name),
            ),
        ),
        (
            "torch.are_deterministic_algorithms_enabled()",
            _Setting(
                ("use_deterministic_algorithms",),
                lambda t: (t.are_deterministic_algorithms_enabled(), t.is_deterministic_algorithms_warn_only_enabled()),
                lambda torch, mode: torch.use_deterministic_algorithms(mode[0], warn_only=mode[1]),
            ),
        ),
        _functions("torch", "is_grad_enabled", "set_grad_enabled"),
        _functions("torch", "get_num_threads", "set_num_threads"),
        _functions("torch", "get_float32_matmul_precision", "set_float32_matmul_precision"),
        *(_attribute(f"torch.backends.cudnn.{flag}") for flag in ("benchmark", "deterministic", "allow_tf32")),
        _attribute("torch.backends.cuda.matmul.allow_tf32"),
        *(_attribute(f"torch.backends.{owner}.fp32_precision") for owner in ("cuda.matmul", "cudnn.conv", "cudnn.rnn")),
        *map(_of_jax, ("jax_enable_x64", "jax_default_matmul_precision")),
    ]
)


def is_setting(name: str) -> bool:
    return name in _SETTINGS or name.startswith(_ENVIRONMENT)


def made_by(codes: Iterable[CodeType]) -> set[str]:
    """Those that this code may make."""
    found = set[str]()
    for code in codes:
        words = {*code.co_names, *(each for each in code.co_consts if isinstance(each, str))}
        found |= {name for name, setting in _SETTINGS.items() if not words.isdisjoint(setting.words)}
        found |= {_ENVIRONMENT + key for key in _variables_set_by(code)} if words & {"environ", "env"} else set()
    return found


def _variables_set_by(code: CodeType) -> Iterator[str]:
    """By `os.environ["KEY"] = ...`, `os.environ.setdefault("KEY", ...)` or `%env KEY=...`."""
    steps = [step.argval or step.opname for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for three in zip(steps, steps[1:], steps[2:], strict=False):
        match three:
            case ("environ", str(key), "STORE_SUBSCR") | ("environ", "setdefault", str(key)):
                yield key
            case ("run_line_magic", "env", str(line)) if len(words := line.replace("=", " ").split()) > 1:
                yield words[0]


def read(name: str, default: Any) -> Any:
    if name.startswith(_ENVIRONMENT):
        return os.environ.get(name.removeprefix(_ENVIRONMENT), default)
    try:
        return _SETTINGS[name].read(sys.modules[name.partition(".")[0]])
    except (KeyError, AttributeError, RuntimeError):  # It is not imported, lacks it, or has it in another form now.
        return default


def write(name: str, value: Any) -> None:
    if name.startswith(_ENVIRONMENT):
        os.environ[name.removeprefix(_ENVIRONMENT)] = value
    elif (module := sys.modules.get(name.partition(".")[0])) and read(name, None) != value:
        _SETTINGS[name].write(module, value)


def unset(name: str) -> None:
    if name.startswith(_ENVIRONMENT):
        os.environ.pop(name.removeprefix(_ENVIRONMENT), None)
