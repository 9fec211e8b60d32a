"""Kernel templates. Until one is instantiated the compiler says nothing of it, so it is looked for in the text."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._errors import Error
from .._memory.dtypes import as_dtype

_NOT_CODE = re.compile(r"""//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'""", re.DOTALL)
_DIRECTIVE = re.compile(r"^[ \t]*#(?:\\\n|[^\n])*", re.MULTILINE)
_KERNEL_MACRO = re.compile(r"#\s*define\s+(\w+)\s[^\n]*\b__global__\b")
_ATTRIBUTE = re.compile(r"\b__(?:launch_bounds|cluster_dims|maxnreg)__\s*\((?:[^()]|\([^()]*\))*\)")
_LANDMARK = re.compile(
    r"""  namespace\s+(?P<namespace>[\w:]+)\s*\{ | [{}]
        | template\s*<(?P<own>(?:[^<>;{}]|<[^<>;{}]*>)+)>(?P<head>[^(){};]*?)(?P<name>\w+)\s*\((?P<parameters>[^{;]*)\)
    """,
    re.VERBOSE,
)
_TOP_LEVEL_COMMA = re.compile(r",(?![^<]*>)")
_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long long"}
_C_NAMES = {f"int{bits}": name for bits, name in _INTEGERS.items()} | {"int8": "signed char", "bool": "bool"}
_C_NAMES |= {f"uint{bits}": f"unsigned {name}" for bits, name in _INTEGERS.items()}
_C_NAMES |= {"float16": "__half", "bfloat16": "__nv_bfloat16", "float32": "float", "float64": "double"}
_C_NAMES |= {"complex64": "complex<float>", "complex128": "complex<double>"}


class Template(NamedTuple):
    name: str
    path: str  # With its namespaces.
    own: tuple[str, ...]  # The text of each template parameter.
    parameters: tuple[str, ...]  # And of each that the caller passes.

    def __str__(self) -> str:
        return f"{self.name}<{', '.join(self.own)}>({', '.join(self.parameters)})"

    def deduce(self, dtypes: Sequence[np.dtype[Any] | None]) -> str | None:
        """The template's arguments, if each is a default or the element type of an array in the call."""
        found: list[str] = []
        for text in self.own:
            declared = re.fullmatch(r"(?:class|typename) (\w+)(?: ?=.*)?", text)
            holds_it = re.compile(rf"(?:const )?{declared[1]}(?: const)? ?\*[^*]*") if declared else None
            pairs = zip(self.parameters, dtypes, strict=False)
            dtype = next((d for p, d in pairs if d is not None and holds_it and holds_it.fullmatch(p)), None)
            if dtype is None or dtype.name not in _C_NAMES:
                return ", ".join(found) if "=" in text else None
            found.append(_C_NAMES[dtype.name])
        return ", ".join(found)


def _listed(text: str) -> tuple[str, ...]:
    return tuple(filter(None, (" ".join(part.split()) for part in _TOP_LEVEL_COMMA.split(text))))


def find(body: str) -> Iterator[Template]:
    code = _NOT_CODE.sub(" ", body)
    marks = {"__global__", *_KERNEL_MACRO.findall(code)}
    scopes: list[str | None] = []
    for landmark in _LANDMARK.finditer(_ATTRIBUTE.sub(" ", _DIRECTIVE.sub(" ", code))):
        if landmark[0] == "}":
            del scopes[-1:]
        elif landmark["name"] is None:
            scopes.append(landmark["namespace"])
        elif marks.intersection(re.findall(r"\w+", landmark["head"])):
            path = "::".join([*filter(None, scopes), landmark["name"]])
            parameters = tuple(
                p for p in _listed(landmark["parameters"]) if not re.search(r"\btask\b ?\w+$|::task$", p)
            )
            yield Template(landmark["name"], path, _listed(landmark["own"]), parameters)


def argument_text(argument: Any) -> str:
    """A template argument in C++. Text is taken as it is."""
    if isinstance(argument, str):
        return argument
    if isinstance(argument, int | np.integer | np.bool_):
        return str(argument).lower()
    try:
        return _C_NAMES[as_dtype(argument).name]
    except (KeyError, TypeError):
        raise Error(f"{argument!r:.60} is not a template argument. Give C++ text, a dtype or a whole number.") from None
