"""Kernels' parameters as the compiler saw them, read from a debug build's DWARF.

No macro, typedef or comment can mislead this, as it would a parser of the source.
"""

import io
import math
import re
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from .._memory.dtypes import as_dtype

_IS_KERNEL = 0x10  # In a symbol's st_other.
_ST_OTHER = 5
_KINDS = {2: "b", 4: "f", 5: "i", 6: "i", 7: "u", 8: "u", 16: "u"}  # By DW_AT_encoding.
_RECORDS = ("structure_type", "class_type", "union_type")
_POINTERS = ("pointer_type", "reference_type", "rvalue_reference_type")
_HALVES = {"__half": "float16", "float16": "float16", "__nv_bfloat16": "bfloat16"}
# NVRTC 12 gives a class in a namespace its mangled name.
_MANGLED_COMPLEX = re.compile(r"_Z\w*7complexI([fd])EE?")
_VECTORS = (
    "char",
    "uchar",
    "short",
    "ushort",
    "int",
    "uint",
    "long",
    "ulong",
    "longlong",
    "ulonglong",
    "float",
    "double",
)
_ALIGNED_VECTORS = {f"{name}{count}" for name in _VECTORS for count in (2, 4)}


class CType(NamedTuple):
    """`dtype` is that of a number; or of all the members of a record, if they are alike."""

    kind: Literal["number", "pointer", "record", "void", "task", "channel"]
    text: str
    size: int = 0
    dtype: np.dtype[Any] | None = None
    target: "CType | None" = None  # What a pointer points to, or a channel carries.
    alignment: int = 1


class Parameter(NamedTuple):
    name: str
    type: CType


class KernelSignature(NamedTuple):
    name: str  # With its template arguments.
    symbol: str
    parameters: tuple[Parameter, ...]

    @property
    def given(self) -> list[Parameter]:
        """Those that the caller passes."""
        return [parameter for parameter in self.parameters if parameter.type.kind != "task"]

    def __str__(self) -> str:
        return f"{self.name}({', '.join(f'{p.type.text} {p.name}' for p in self.given)})"


def _tag(entry: Any) -> str:
    return str(entry.tag).removeprefix("DW_TAG_")


def _value(entry: Any, name: str, default: Any = None) -> Any:
    attribute = entry.attributes.get(f"DW_AT_{name}")
    value = default if attribute is None else attribute.value
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _type_of(entry: Any, follows_pointers: bool = True) -> CType:
    """Pointers in records are not followed, so that a linked list has an end."""
    if "DW_AT_type" not in entry.attributes:
        return CType("void", "void")
    entry = entry.get_DIE_from_attribute("DW_AT_type")
    tag, name, size = _tag(entry), _value(entry, "name", ""), _value(entry, "byte_size", 0)
    if tag in _POINTERS:
        target = _type_of(entry, False) if follows_pointers or not _leads_to_record(entry) else CType("void", "void")
        return CType("pointer", f"{target.text}*", 8, np.dtype("u8"), target, 8)
    if tag in ("base_type", "enumeration_type"):
        # An enum's own type is not recorded.
        is_unsigned = any(_value(value, "const_value", 0) >= 1 << 8 * size - 1 for value in entry.iter_children())
        kind = "u" if is_unsigned else _KINDS.get(_value(entry, "encoding", 5))
        if kind is None or size not in (1, 2, 4, 8):
            return CType("record", name, size)
        return CType("number", name, size, np.dtype(f"{kind}{size}"), alignment=size)
    if tag in _RECORDS:
        return _record(entry, name, size)
    inner = _type_of(entry, follows_pointers)
    if tag == "array_type":
        count = math.prod(_value(r, "count") or _value(r, "upper_bound", 0) + 1 for r in entry.iter_children())
        return inner._replace(kind="record", text=f"{inner.text}[{count}]", size=inner.size * count)
    text = name if tag == "typedef" else f"const {inner.text}" if tag == "const_type" else inner.text
    return inner._replace(text=inner.text if inner.kind == "pointer" and tag != "typedef" else text)


def _leads_to_record(entry: Any) -> bool:
    while "DW_AT_type" in entry.attributes and _tag(entry) not in _RECORDS:
        entry = entry.get_DIE_from_attribute("DW_AT_type")
    return _tag(entry) in _RECORDS


def _record(entry: Any, name: str, size: int) -> CType:
    if mangled := _MANGLED_COMPLEX.fullmatch(name):
        name = "complex<float>" if mangled[1] == "f" else "complex<double>"
    if name in _HALVES:
        return CType("number", name, size, as_dtype(_HALVES[name]), alignment=size)
    parts = [c for c in entry.iter_children() if _tag(c) in ("member", "inheritance") and not _value(c, "declaration")]
    first = _value(parts[0], "name") if parts else None
    if first == "gpuws_host":
        return CType("task", "gpuws::task", size)
    if first == "gpuws_inbox":
        return CType("channel", f"gpuws::{name}", size, target=_type_of(parts[0]).target)
    members = [_type_of(part, False) for part in parts]
    dtypes = {member.dtype for member in members}
    dtype = dtypes.pop() if len(dtypes) == 1 and sum(member.size for member in members) == size else None
    if name.startswith("complex<") and size in (8, 16):
        return CType("number", name, size, np.dtype(f"c{size}"), alignment=size)
    alignment = min(size, 16) if name in _ALIGNED_VECTORS else max((m.alignment for m in members), default=1)
    return CType("record", name or "struct", size, dtype, alignment=alignment)


def _subprograms(entry: Any) -> Iterator[Any]:
    for child in entry.iter_children():
        if _tag(child) == "subprogram":
            yield child
        elif _tag(child) == "namespace":
            yield from _subprograms(child)


def variables(image: bytes) -> list[str]:
    """The `__device__` variables outside any namespace that an optimised cubin holds."""
    from elftools.elf.elffile import ELFFile

    if not image.startswith(b"\x7fELF"):
        return []
    elf = ELFFile(io.BytesIO(image))
    table: Any = elf.get_section_by_name(".symtab")
    places = {number for number, section in enumerate(elf.iter_sections()) if section.name.startswith(".nv.global")}
    return [
        symbol.name for symbol in table.iter_symbols() if symbol["st_shndx"] in places and symbol.name[:1].isalpha()
    ]


def read(cubin: bytes) -> tuple[list[KernelSignature], bool]:
    """Return the kernels in the order of the source, and whether any code prints."""
    from elftools.elf.elffile import ELFFile  # Only kernel cells should pay for the import.

    elf = ELFFile(io.BytesIO(cubin))
    table: Any = elf.get_section_by_name(".symtab")
    flags = table.data()[_ST_OTHER :: table["sh_entsize"]]
    symbols = {symbol.name: flag for symbol, flag in zip(table.iter_symbols(), flags, strict=True)}
    kernels = {name for name, flag in symbols.items() if flag & _IS_KERNEL}
    found = []
    for unit in elf.get_dwarf_info(relocate_dwarf_sections=False).iter_CUs() if kernels else ():
        for entry in _subprograms(unit.get_top_DIE()):
            symbol = _value(entry, "MIPS_linkage_name") or _value(entry, "linkage_name") or _value(entry, "name")
            if symbol in kernels and "DW_AT_low_pc" in entry.attributes:
                entries = (child for child in entry.iter_children() if _tag(child) == "formal_parameter")
                parameters = tuple(Parameter(_value(p, "name", f"#{n}"), _type_of(p)) for n, p in enumerate(entries, 1))
                found.append(
                    (_value(entry, "decl_line", 0), KernelSignature(_value(entry, "name"), symbol, parameters))
                )
    return [signature for _, signature in sorted(found, key=lambda pair: pair[0])], "vprintf" in symbols
