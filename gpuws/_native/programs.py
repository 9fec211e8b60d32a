"""A kernel cell's source, its builds, and their modules on each device."""

import functools
import os
import re
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from .._errors import Error
from .._memory.system import absolute_path
from .._process import THREAD_PREFIX
from . import compiler, signatures
from .signatures import KernelSignature

if TYPE_CHECKING:
    from .._memory.cuda_code import Function
    from .launches import Launches

LONGEST_SOURCE = 1 << 22

_INCLUDE = re.compile(r"""^[ \t]*#[ \t]*include[ \t]*["<]([^">\n]+)[">]""", re.MULTILINE)
_TAKE_A_VALUE = {"-I": "-I", "--include-path": "-I", "-D": "-D", "-U": "-U"}
_TAKE_A_VALUE |= {
    name: f"{name}=" for name in ("-arch", "--gpu-architecture", "-std", "--std", "-include", "--pre-include")
}
_ARCHITECTURE = re.compile(r"(?:-arch|--gpu-architecture)=(?:sm|compute)_(.*)")
_NOT_WITH_DEBUG = ("-lineinfo", "--generate-line-info", "-G", "--device-debug", "-dopt", "--dopt")


class KernelSource(NamedTuple):
    """All that a build depends on, but the device."""

    body: str
    options: tuple[str, ...]
    headers: tuple[str, ...]  # The text of the user's own.


def _joined(words: Sequence[str]) -> list[str]:
    """Take options as nvcc does. NVRTC wants each in one word, and always optimises."""
    options, remaining = [], iter(words)
    for word in remaining:
        option = _TAKE_A_VALUE[word] + next(remaining, "") if word in _TAKE_A_VALUE else word
        option = option.replace("--include-path=", "-I", 1)
        if not option.startswith("-"):
            raise Error(f"{word} is not a compiler option. Each __global__ function is bound by its own name.")
        if not re.fullmatch(r"-O[0-3]", option):
            options.append(f"-I{absolute_path(os.path.expanduser(option[2:]))}" if option[:2] == "-I" else option)
    return options


def _read_headers(text: str, directories: list[str], found: dict[Path, str]) -> None:
    for name in _INCLUDE.findall(text):
        for path in (Path(os.path.realpath(os.path.join(directory, name))) for directory in directories):
            if path not in found and os.path.isfile(path) and os.access(path, os.R_OK):
                found[path] = path.read_text("utf-8", "surrogateescape")
                _read_headers(found[path], list(dict.fromkeys([str(path.parent), *directories])), found)


def source_of(body: str, words: Sequence[str]) -> KernelSource:
    if len(body) > LONGEST_SOURCE or "\0" in body:
        raise Error(f"A kernel cell is text of at most {LONGEST_SOURCE:,} characters. Move the rest to a header.")
    options = [*_joined(words), f"-I{os.getcwd()}"]
    forced = [option.partition("=")[2] for option in options if option.startswith(("-include=", "--pre-include="))]
    text = "\n".join([body, *(f'#include "{name}"' for name in forced)])
    headers: dict[Path, str] = {}
    _read_headers(text, [option[2:] for option in options if option[:2] == "-I"], headers)
    return KernelSource(body, tuple(options), tuple(headers.values()))


def _require_by_value(found: list[KernelSignature]) -> None:
    for signature in found:
        for name, ctype in signature.parameters:
            if ctype.kind == "pointer" and ctype.target and (kind := ctype.target.kind) in ("task", "channel"):
                raise Error(f"{signature.name} takes {name} by pointer or reference. Take a gpuws::{kind} by value.")


class Build:
    """The kernels of a source, or with an `instance` that one template's, for one architecture."""

    def __init__(self, source: KernelSource, architecture: int | None, instance: str | None) -> None:
        known = compiler.architectures()
        nearest = max((a for a in known if a <= (architecture or 80)), default=known[0])
        # For a card newer than the compiler, the driver compiles PTX.
        own = f"-arch={'sm' if architecture in (None, nearest) else 'compute'}_{nearest}"
        target = next(filter(_ARCHITECTURE.fullmatch, source.options), own)
        options = [option for option in source.options if option != target]
        for_debug = [option for option in options if not option.startswith(_NOT_WITH_DEBUG)]
        for_debug += ["-G", target.replace("compute_", "sm_")]
        with ThreadPoolExecutor(1, f"{THREAD_PREFIX}compiler") as helper:
            debug = helper.submit(compiler.compile_cell, source.body, for_debug, instance)
            self._compiled = compiler.compile_cell(source.body, [*options, target], instance)
        found, self.prints = signatures.read(debug.result().image)
        self.signatures: list[KernelSignature] = [s for s in found if self._compiled.symbol in (None, s.symbol)]
        _require_by_value(self.signatures)
        self.warnings = self._compiled.warnings
        self.variables = signatures.variables(self._compiled.image) if instance else []
        self.is_new = True
        self._functions: dict[int, dict[str, Function]] = {}

    def functions(self, launches: "Launches", device: int) -> "dict[str, Function]":
        """By symbol. The module is unloaded once nothing can launch it and the device is idle."""
        if device not in self._functions:
            code = launches.code
            launches.prepare_to_load(device)
            module = code.load(self._compiled.image, device)
            weakref.finalize(self, launches.idle.add, lambda: code.unload(module, device)).atexit = False
            self._functions[device] = {s.symbol: code.function(module, s.symbol, device) for s in self.signatures}
        return self._functions[device]


build = functools.lru_cache(maxsize=32)(Build)
