"""`%%gpu kernel`: compile the cell, and bind its kernels."""

from ..._entries.entry import Namespace
from ..._errors import Error
from ..._native import kernels, programs
from ..._native.state import native
from .. import callers
from . import words


def run(namespace: Namespace, line: str, body: str) -> None:
    if callers.is_inside_function(namespace):
        raise Error("%%gpu kernel cannot bind a name inside a function. Give it a cell of its own.")
    given, quiet = words.split(line)
    source, launches = programs.source_of(body, [words.expanded(word, namespace) for word in given]), native().launches
    build = kernels.build_for(launches, source)
    bound = kernels.kernels_of(launches, source, build)
    for name, kernel in bound.items():
        if type(namespace.get(name)).__module__ == kernels.__name__:
            kernel.succeed(namespace[name])
    namespace.update(bound)
    status, build.is_new = "compiled" if build.is_new else "unchanged", False
    if build.warnings and status == "compiled":
        print(build.warnings)
    if not quiet:
        print("\n".join(f"{text}  {status}" for kernel in bound.values() for text in repr(kernel).splitlines()))
