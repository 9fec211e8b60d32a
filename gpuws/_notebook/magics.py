"""`%gpu` and `%%gpu`: telling what kind of line was typed, and handing it on."""

import functools
import re
from collections.abc import Callable
from types import ModuleType
from typing import Any

from IPython.core.magic import no_var_expand

from .._api.runtime import Runtime
from .._api.workspace import GPUWorkspace
from .._declare import recipe
from .._errors import Error, hide_own_frames, suggestion
from . import checkpoint_lines, file_lines, parsing, remedies, sharing_lines
from .declarations import Declarations
from .help_text import HELP
from .parsing import CELL_SUBCOMMANDS
from .subcommands import SUBCOMMANDS, Subcommands

# Every subcommand, with its flags.
FLAGS = {name: usage.known_flags for name, usage in SUBCOMMANDS.items()}
FLAGS |= {name: (*FLAGS.get(name, ()), *flags) for name, flags in (file_lines.FLAGS | checkpoint_lines.FLAGS).items()}
FLAGS["attach"] = sharing_lines.FLAGS


class GPUMagics:
    def __init__(
        self, shell: Any, ws: GPUWorkspace, runtime: Runtime, package: ModuleType, show_panel: Callable[[bool], None]
    ) -> None:
        self._shell = shell
        self._ws = ws
        self._runtime = runtime
        self._declarations = Declarations(shell, ws, runtime, package)
        self._subcommands = Subcommands(shell, ws, runtime, show_panel)
        self._checkpoints = checkpoint_lines.CheckpointMagics(runtime)

    def as_function(self) -> Callable[[str, str | None], None]:
        def gpu(line: str, cell: str | None = None) -> None:
            try:
                self._line(line) if cell is None else self._cell(line, cell)
            except BaseException as error:
                hide_own_frames(error)
                if isinstance(error, NameError):
                    remedies.add_missing_import(error, line, cell is not None)
                if isinstance(error, Error):  # The message is all that there is to see.
                    remedies.add_line_meant(error, line, cell is not None, self._shell, self._runtime.store, FLAGS)
                    text = f"gpuws.{'OutOfMemory' if isinstance(error, MemoryError) else 'Error'}: {error}"
                    vars(error)["_render_traceback_"] = functools.partial(list, [text])
                raise

        gpu.__doc__ = HELP
        return no_var_expand(gpu)

    def _line(self, line: str) -> None:
        namespace = self._shell.user_ns
        if (command := file_lines.command_of(line)) == "load":
            self._declarations.load(file_lines.parse("load", line, namespace, self._ws))
        elif command == "save":
            file_lines.save(self._runtime, file_lines.parse("save", line, namespace, self._ws), namespace)
        elif command := checkpoint_lines.command_of(line):
            self._checkpoints.run(checkpoint_lines.parse(command, line, namespace, self._ws))
        elif sharing_lines.is_attach(line):
            sharing_lines.attach(self._runtime, sharing_lines.parse(line, namespace), namespace)
        else:
            self._subcommand_or_declaration(line)

    def _subcommand_or_declaration(self, line: str) -> None:
        line, quiet = parsing.strip_ending(line)
        command, *words = parsing.words_of(line) or ["ls"]
        if command in ("-h", "--help"):
            command = "help"
        if command in SUBCOMMANDS and not parsing.has_equals_sign(line):
            self._subcommands.run(command, words)
            return
        flags, rest = parsing.take_flags(line, self._shell.user_ns)
        command = next(iter(parsing.words_of(rest)), "")
        if (
            command in SUBCOMMANDS
            and not parsing.is_assignment(rest)
            and not rest[len(command) :].lstrip().startswith("=")
        ):
            raise Error(f"%gpu {command} takes neither a declaration nor its flags. %gpu help shows the usage.")
        if command in CELL_SUBCOMMANDS and "=" not in rest:
            raise Error(f"{command} is a cell magic. Make %%gpu {command} the first line of a cell.")
        if rest == line and "=" not in rest:
            hint = suggestion(command, FLAGS) or " To declare a value, write %gpu NAME = EXPRESSION."
            raise Error(f"Unknown subcommand {command}.{hint} %gpu help lists them.")
        parsing.refuse_late_flags(rest)
        self._declarations.declare(recipe.from_assignment(rest), flags, quiet)

    def _cell(self, line: str, body: str) -> None:
        if kernel := re.match(r"\s*kernel\b", line):
            from . import kernel_cells  # Only a notebook with kernels pays for importing the compiler.

            kernel_cells.run(self._shell.user_ns, line[kernel.end() :], body)
            return
        line, quiet = parsing.strip_ending(line)
        command, _, rest = line.replace("\t", " ").partition(" ")
        if command not in CELL_SUBCOMMANDS:
            hint = suggestion(command, CELL_SUBCOMMANDS)
            raise Error(
                f"Unknown cell subcommand {command or '(none)'}.{hint} Write %%gpu build NAME ... or %%gpu kernel"
            )
        flags, names = parsing.parse_build_line(rest, self._shell.user_ns)
        self._declarations.declare(recipe.from_body(names, self._shell.transform_cell(body)), flags, quiet)
