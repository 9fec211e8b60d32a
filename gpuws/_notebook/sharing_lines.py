"""The `%gpu attach` line."""

import re
from typing import NamedTuple

from .._api.runtime import Runtime
from .._errors import Error
from .._sharing import lookup
from .._sharing.lookup import Wanted
from .._store.entry import Namespace
from .._units import is_name
from . import callers, parsing, status_lines, words

USAGE = "%gpu attach NAME --from WORKSPACE [--as NAME] [--checkpoint LABEL]"
FLAGS = ("--from", "--as", "--checkpoint")
_COMMAND = re.compile(rf"\s*attach(?:\s*$|\s*[;#]|{parsing.NOT_DECLARED})")


class Line(NamedTuple):
    wanted: Wanted
    variable: str
    quiet: bool


def is_attach(line: str) -> bool:
    return _COMMAND.match(line) is not None


def parse(line: str, namespace: Namespace) -> Line:
    given, quiet = words.split(line)
    names, options, remaining = [], {}, iter(given[1:])
    for word in remaining:
        if not word.is_flag:
            names.append(word.expanded(namespace))
            continue
        flag, value = parsing.take_option(word, remaining, namespace, FLAGS)
        if not value or flag in options:
            raise Error(f"{flag} takes one value. Write: {USAGE}")
        options[flag] = value
    if len(names) != 1 or "--from" not in options:
        raise Error(f"Write: {USAGE}. A path with spaces goes in quotes. %gpu ls --workspaces lists the workspaces.")
    variable = options.get("--as", names[0])
    if not is_name(variable):
        raise Error(f"{variable!r:.60} cannot be a variable's name. Give one that can with --as.")
    return Line(lookup.checked(names[0], options["--from"], options.get("--checkpoint")), variable, quiet)


def attach(runtime: Runtime, line: Line, namespace: Namespace) -> None:
    if callers.is_inside_function(namespace):
        call = f"gpuws.attach({line.wanted.name!r}, {line.wanted.workspace!r})"
        raise Error(f"%gpu cannot bind a name inside a function or class. Write: {line.variable} = {call}")
    runtime.store.refresh()
    outcome = runtime.attacher().attach(line.wanted, line.variable, namespace)
    status_lines.show(runtime.overview, [outcome], line.quiet)
