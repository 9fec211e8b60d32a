"""The lines `%gpu load` and `%gpu save`. A load is carried out as a declaration."""

import re
from collections.abc import Container
from typing import NamedTuple

from .._api import files
from .._api.runtime import Runtime
from .._errors import Error
from .._files.loading import path_text
from .._store.entry import Namespace
from .._units import format_size, is_name, printable
from . import callers, parsing, words
from .parsing import Flags

USAGES = {
    "load": "%gpu load [--keep] [--fresh] [--torch] [--device N] NAME PATH [--key MEMBER]",
    "save": "%gpu save NAME PATH [--compress]",
}
FLAGS = {"load": ("--keep", "--once", "--fresh", "--device", "--watch", "--key", "--torch"), "save": ("--compress",)}
_LEADING_FLAG = r"(?:--device[= ]\s*\d+|--watch[= ]\s*\S+|--(?!watch)[a-z]+)"
_COMMAND = re.compile(rf"\s*(?:{_LEADING_FLAG}\s+)*(load|save)(?:\s*$|{parsing.NOT_DECLARED})")


class FileLine(NamedTuple):
    name: str
    path: str
    flags: Flags
    key: str | None
    compress: bool
    quiet: bool


def command_of(line: str) -> str | None:
    """`load` or `save`, unless the line declares a value of that name."""
    match = _COMMAND.match(line)
    return match[1] if match else None


def parse(command: str, line: str, namespace: Namespace, existing: Container[str]) -> FileLine:
    """`existing` are the workspace's names."""
    given, quiet = words.split(line)
    plain: list[str] = []
    options: dict[str, str | None] = {}
    watch: list[str | None] = []
    remaining = iter(given)
    for word in remaining:
        if not word.is_flag:
            is_quoted_name = command == "save" and len(plain) == 1 and word.text[0] in "'\""
            names = parsing.names_in(word.text, ()) if is_quoted_name else []
            plain.append(names[0] if names and names[0] in existing else word.expanded(namespace))
            continue
        flag, equals, value = word.expanded(namespace).partition("=")
        if flag not in FLAGS[command]:
            raise parsing.unknown_flag(flag, FLAGS[command])
        following = next(remaining, None) if flag in ("--key", "--device", "--watch") and not equals else None
        options[flag] = value if equals else following.expanded(namespace) if following else None
        watch += [options.pop(flag)] if flag == "--watch" else []
    if len(plain) != 3 or None in watch or options.get("--key", "") is None:
        raise Error(f"Write: {USAGES[command]}. A path with spaces goes in quotes.")
    _, name, path = plain
    is_entry = command == "save" and name in existing
    name = name if is_entry else parsing.normalised(name, ())
    if not is_entry and (not is_name(name) or name == "_"):
        raise Error(f"{printable(name)} is not a name for an array. The name comes before the path: {USAGES[command]}")
    key, compress = options.pop("--key", None), options.pop("--compress", False) is not False
    as_tensors = options.pop("--torch", False) is not False
    written = (flag if value is None else f"{flag}={value}" for flag, value in options.items())
    flags, _ = parsing.take_flags(
        " ".join(written), namespace, Flags(watch=tuple(filter(None, watch)), as_object=as_tensors)
    )
    return FileLine(name, path, flags, key, compress, quiet)


def save(runtime: Runtime, line: FileLine, namespace: Namespace) -> None:
    store, path = runtime.store, path_text(line.path)
    if callers.is_inside_function(namespace):
        raise Error(f"%gpu cannot see a function's variables. Write: gpuws.save({path!r}, {line.name})")
    store.refresh()
    entry = store.entry(line.name) if line.name in namespace else store.require([line.name])[0]
    if entry is not None and entry.object and (line.name not in namespace or entry.is_bound()):
        nbytes = files.save_buffers(path, entry, line.compress)
    else:
        value = namespace[line.name] if entry is None or line.name in namespace else store.values.value_of(entry)
        nbytes = files.save_as(path, line.name, value, line.compress)
    if not line.quiet:
        print(f"saved {printable(line.name)} ({format_size(nbytes)}) to {printable(path)}")
