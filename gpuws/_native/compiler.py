"""Compiling CUDA C++ with NVRTC, which needs no GPU."""

import functools
import importlib.util
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .._errors import Error

_NAME = "cell"
_POSITION = re.compile(rf"\b{_NAME}\((\d+)\)")
_CLUTTER = re.compile(
    r"^(Remark: The warnings can be.*|\d+ (catastrophic )?errors? detected in.*|Compilation terminated\.)?$\n?", re.M
)
_MOST_LOG_LINES = 60

_INTEGERS = "".join(
    f"typedef signed {kind} int{bits}_t; typedef unsigned {kind} uint{bits}_t;\n"
    for bits, kind in ((8, "char"), (16, "short"), (32, "int"), (64, "long long"))
)
_INTEGERS += "typedef long long intptr_t; typedef unsigned long long uintptr_t;\n"

# NVRTC has no standard library, but it has what kernels use of these built in, and pasted code includes them.
_HEADERS = dict.fromkeys(("assert.h", "cassert", "cmath", "cstdio", "cstdlib", "math.h", "stdio.h", "stdlib.h"), "")
_HEADERS |= {"stdint.h": _INTEGERS, "cstdint": "#include <stdint.h>\n"}


class Compiled(NamedTuple):
    image: bytes  # A cubin, or PTX.
    symbol: str | None  # That of the template instance which was asked for.
    warnings: str


@functools.cache
def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise Error(
            f"Kernel cells need NVRTC, which is not installed ({error!s:.80}). In the gpuws folder, "
            'pip install ".[cuda13]" or ".[cuda12]"; without a GPU, ".[nvrtc]".'
        ) from None
    return nvrtc


def architectures() -> list[int]:
    return sorted(_nvrtc().nvrtcGetSupportedArchs()[1])


@functools.cache
def _include_directories() -> list[str]:
    """CuPy's own copy of CUB and Thrust, CuPy's headers, and CUDA's, as far as they are installed."""
    from cuda.pathfinder import find_nvidia_header_directory

    cupy = importlib.util.find_spec("cupy")
    directories = [str(Path(__file__).parent)]
    if cupy is not None and cupy.origin is not None:
        headers = Path(cupy.origin).parent / "_core/include"
        directories += [*(str(headers / "cupy/_cccl" / part) for part in ("libcudacxx", "cub", "thrust")), str(headers)]
    directories += filter(None, map(find_nvidia_header_directory, ("cudart", "cccl")))
    return [directory for directory in directories if os.path.isdir(directory)]


def _read(program: Any, what: str) -> bytes:
    nvrtc = _nvrtc()
    buffer = bytearray(getattr(nvrtc, f"nvrtcGet{what}Size")(program)[1])
    if buffer:
        getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
    return bytes(buffer)


def _tidy(log: bytes) -> str:
    text = _POSITION.sub(r"line \1", _CLUTTER.sub("", log.rstrip(b"\0").decode(errors="replace")))
    lines = text.splitlines()
    return "\n".join(lines[:_MOST_LOG_LINES] + ["..."] * (len(lines) > _MOST_LOG_LINES))


def compile_cell(body: str, options: Sequence[str], instance: str | None) -> Compiled:
    """The header takes the place of the cell's first line, so the compiler's line numbers are the cell's."""
    nvrtc = _nvrtc()
    source = f"#include <gpuws.cuh>\n{body}\n".encode(errors="replace")
    texts, names = [text.encode() for text in _HEADERS.values()], [name.encode() for name in _HEADERS]
    _, program = nvrtc.nvrtcCreateProgram(source, _NAME.encode(), len(names), texts, names)
    try:
        if instance is not None:
            nvrtc.nvrtcAddNameExpression(program, instance.encode())
        words = [*options, *(f"-I{directory}" for directory in _include_directories())]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(words), list(map(os.fsencode, words)))
        log = _tidy(_read(program, "ProgramLog"))
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise Error(
                f"{instance or 'The cell'} does not compile, so the kernels are as they were.\n{log or status.name}"
            )
        symbol = None if instance is None else nvrtc.nvrtcGetLoweredName(program, instance.encode())[1].decode()
        return Compiled(_read(program, "CUBIN") or _read(program, "PTX"), symbol, log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
