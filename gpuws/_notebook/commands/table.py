"""Every `%gpu` and `%%gpu` command. A new one is a row here, and its handler."""

from argparse import Namespace as Arguments

from . import copies, declarations, entries, grammar, runs, values
from .context import Context
from .grammar import Argument, Command, Value

_INTRODUCTION = """\
Declare arrays, models and tables that survive re-runs, reloads and crashes. `xp` is CuPy, or NumPy without a GPU.
Running a declaration again reuses its entry if nothing that it depends on has changed, and otherwise rebuilds it.
If that would discard work, it fails instead: %gpu free discards the work, and %gpu restore accepts it as it is.
Arrays and numbers become xp arrays. Lists, tensors, tables and everything else stay what they are."""


def help_text() -> str:
    return f"{_INTRODUCTION}\n\n{grammar.help_for(COMMANDS)}\n\n%config GPUWorkspace lists the settings."


def _show_help(context: Context, arguments: Arguments) -> None:
    print(help_text())


def _names(value: Value[Context] = values.ENTRY, *, required: bool) -> Argument[Context]:
    return Argument("names", value, required=required, many=True)


_ALL: Argument[Context] = Argument("--all", required=True)
_LABEL = Argument("--label", values.LABEL._replace(placeholder="L"))
_DECLARATION_FLAGS: tuple[Argument[Context], ...] = (
    Argument("--keep", help="outlive the variable, and a restart"),
    Argument("--once", help="evaluate again only if the expression itself changes; implies --keep"),
    Argument("--fresh", help="evaluate again in any case"),
    Argument("--device", values.DEVICE, "on that device"),
    Argument("--watch", values.PATH, "depend on this file, or on everything in this directory", many=True),
)
_EXPRESSION_FLAGS: tuple[Argument[Context], ...] = (
    *_DECLARATION_FLAGS,
    Argument("--object", help="hold even an array, a number, text, None or a function as it is"),
    Argument("--cluster", help="the value is a Dask array; hold its chunks in the workers' workspaces"),
)

DECLARATION = Command(
    "%gpu", _EXPRESSION_FLAGS, declarations.assign, "declare a value; q, r = ... unpacks several", "NAME = EXPRESSION"
)

COMMANDS: tuple[Command[Context], ...] = (
    DECLARATION,
    Command(
        "%%gpu build",
        (*_EXPRESSION_FLAGS, _names(values.VARIABLE, required=True)),
        declarations.build,
        "declare by a cell that assigns these names; its other variables are dropped",
    ),
    Command(
        "%%gpu resume",
        (Argument("--fresh"), Argument("name", values.RUN, required=True)),
        runs.resume,
        "run the cell once: it goes on after a crash, and is not run again unless something changed",
    ),
    Command(
        "%gpu load",
        (
            *_DECLARATION_FLAGS,
            Argument("--torch", help="as PyTorch tensors"),
            Argument("name", values.VARIABLE, required=True),
            Argument("path", values.PATH, required=True),
            Argument("--key", values.MEMBER, "only this member of an archive"),
        ),
        declarations.load,
        "declare from a .npy, .npz or .safetensors file",
    ),
    Command(
        "%gpu save",
        (
            Argument("name", values.ENTRY_OR_ARRAY, required=True),
            Argument("path", values.PATH, required=True),
            Argument("--compress"),
        ),
        copies.save,
        "write such a file",
    ),
    Command("%gpu ls", (), entries.ls, "list what the workspace holds, as %gpu alone does"),
    Command("%gpu ls", (Argument("--workspaces", required=True),), entries.ls_workspaces, "list the workspaces"),
    Command("%gpu panel", (Argument("--dock"),), entries.panel, "a live view; docked, it stays in sight"),
    Command(
        "%gpu why",
        (Argument("--deep"), Argument("name", values.ENTRY_OR_ARRAY)),
        entries.why,
        "what holds it, and the line that lets it go; or what fills the device",
    ),
    Command(
        "%gpu free",
        (_names(values.ENTRY_OR_RUN, required=True),),
        runs.free,
        "discard the entry and delete its variable; or undo a run, and discard it",
    ),
    Command("%gpu free", (_ALL,), entries.free_all, "discard every entry, run and checkpoint"),
    Command(
        "%gpu free",
        (Argument("--checkpoint", values.LABEL, required=True),),
        copies.free_checkpoint,
        "discard one checkpoint",
    ),
    Command(
        "%gpu keep",
        (Argument("--object"), _names(values.ENTRY_OR_VARIABLE, required=True)),
        entries.keep,
        "keep as --keep does, also an ordinary variable",
    ),
    Command("%gpu keep", (_ALL,), entries.keep_all, "keep every variable that can be stored, as it is; list the rest"),
    Command("%gpu unkeep", (_names(required=True),), entries.unkeep, "let it go with its variable again"),
    Command(
        "%gpu restore",
        (Argument("--torn"), _names(values.RESTORABLE_ENTRY, required=False)),
        runs.restore,
        "bind what is waiting from before a restart; with a name, accept its work as it is",
    ),
    Command(
        "%gpu refresh",
        (Argument("--fresh"), _names(values.OUT_OF_DATE_ENTRY, required=False)),
        entries.refresh,
        "run the lines of entries whose sources changed; --fresh discards their work",
    ),
    Command("%gpu park", (_names(required=True),), entries.park, "move to host RAM; views and tensors stay valid"),
    Command("%gpu park", (_ALL,), entries.park_all, "move every entry there"),
    Command("%gpu unpark", (_names(required=True),), entries.unpark, "move back to the device"),
    Command("%gpu unpark", (_ALL,), entries.unpark_all, "move every entry back"),
    Command(
        "%gpu checkpoint",
        (_LABEL, _names(required=False)),
        copies.checkpoint,
        "copy the kept entries, or these, and the random state",
    ),
    Command("%gpu rollback", (_LABEL, _names(required=False)), copies.rollback, "put them back"),
    Command(
        "%gpu dump",
        (_names(required=False), Argument("--to", values.DIRECTORY, required=True)),
        copies.dump,
        "write entries to a folder",
    ),
    Command(
        "%gpu restore",
        (
            _names(values.ENTRY_ELSEWHERE, required=False),
            Argument("--from", values.DIRECTORY, required=True),
            Argument("--trust"),
        ),
        copies.restore_dump,
        "bring them back from it",
    ),
    Command(
        "%gpu attach",
        (
            Argument("name", values.ENTRY_ELSEWHERE, required=True),
            Argument("--from", values.WORKSPACE, required=True),
            Argument("--as", values.VARIABLE),
            Argument("--checkpoint", values.LABEL_ELSEWHERE),
        ),
        declarations.attach,
        "map another workspace's entry, read-only",
    ),
    Command("%gpu trim", (), entries.trim, "give back every cache"),
    Command(
        "%%gpu kernel", (), declarations.kernel, "compile CUDA C++, and bind each __global__ function", "[OPTION ...]"
    ),
    Command("%gpu doctor", (), entries.doctor, "check the set-up"),
    Command("%gpu help", (), _show_help, "this text; --help after a command gives its part"),
)

FORMS = {
    name: tuple(command for command in COMMANDS if command.name == name)
    for name in dict.fromkeys(command.name for command in COMMANDS)
}


def subcommands(magic: str) -> list[str]:
    """The words that can follow `%gpu`, or `%%gpu`."""
    return [name.removeprefix(f"{magic} ") for name in FORMS if name.startswith(f"{magic} ")]
