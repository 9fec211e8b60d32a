"""The words of `%gpu` lines: spellings, slips, help and completion."""

import random
import re

import pytest
from harness import ROOT

# What was typed, the cause that is given, and the start of the usage line.
SLIPS = [
    ("%gpu keep y = xp.ones(3)", "takes names, not an assignment", "%gpu keep [--object] NAME ..."),
    ("%gpu y --keep = xp.ones(3)", "Unknown subcommand y", "%gpu [flags] NAME = EXPRESSION"),
    ("%gpu -keep y = 1", "Unknown flag -keep. Did you mean --keep?", "%gpu [--keep] [--once]"),
    ("%gpu --kee y = 1", "Unknown flag --kee", "%gpu [--keep]"),
    ("%gpu --device 0 --device 0 y = 1", "Give only one --device N", "%gpu [--keep]"),
    ("%gpu del k", "Unknown subcommand del", "%gpu [flags] NAME = EXPRESSION"),
    ("%gpu free ''", "needs a name", "%gpu free NAME ..., or %gpu free --all"),
    ("%gpu free --all --checkpoint best", "Unexpected argument --checkpoint", "%gpu free NAME ..."),
    ("%gpu free -- k", "Unknown flag --", "%gpu free NAME ..."),
    ("%gpu rollback $nothing", "needs a name", "%gpu rollback [--label L] [NAME ...]"),
    ("%gpu rollback --label=", "--label needs a checkpoint's label", "%gpu rollback"),
    ("%gpu why k,u", "Give only one NAME", "%gpu why [--deep] [NAME]"),
    ("%gpu dump k", "required: --to", "%gpu dump [NAME ...] --to DIR"),
    ("%gpu load y", "required: PATH", "%gpu load [--keep] [--once]"),
    ("%gpu load --object y a.npy", "Unknown flag --object", "%gpu load"),
    ("%gpu save k k.npy --compress=no", "--compress takes no value", "%gpu save NAME PATH [--compress]"),
    ("%gpu attach k", "required: --from", "%gpu attach NAME --from WORKSPACE"),
    ("%%gpu y z\ny = z = 1", "Unknown subcommand y", "%%gpu build NAME ..."),
    ("%%gpu build y --kep\ny = 1", "Did you mean --keep?", "%%gpu build [--keep]"),
]
ESCAPE = "\x1b"


def prepare(sh):
    sh.run("u = xp.ones(2); nothing = ''; np.save('a.npy', [1])")
    sh.run("%gpu --keep k = xp.ones(2)\n%gpu checkpoint --label best\nk += 1")


def test_a_slip_gets_its_cause_and_the_usage_line_and_changes_nothing(sh):
    prepare(sh)
    state = "([(a.id, a.kept) for a in ws.snapshot().arrays], len(ws.snapshot().checkpoints), os.listdir(), k.tolist())"
    before = sh.value(state)
    for cell, cause, usage in SLIPS:
        first, second = sh.refusal(cell).splitlines()
        assert cause in first and f"rite: {usage}" in second, cell
    assert sh.value(state) == before


def test_no_jumble_of_words_gets_more_than_a_refusal(sh):
    commands = ["free", "why", "ls", "load", "save", "unkeep", "rollback", "refresh", "--device", "--watch"]
    words = [
        *"=,'\"-;#",
        "--",
        "-1",
        "%s",
        "''",
        "k",
        "u",
        "--all",
        "--key",
        "--key=--",
        "--label",
        "--keep",
        "--watch=",
    ]
    chance = random.Random(0)
    prepare(sh)
    for _ in range(200):
        line = " ".join([chance.choice(commands), *chance.choices(words, k=chance.randrange(5))])
        result = sh.attempt(f"get_ipython().run_line_magic('gpu', {line!r})")
        assert result.error in (None, "Error", "UnknownName", "MissingFile") and not result.stderr, line


@pytest.mark.parametrize(
    "cell",
    [
        "%gpu --once y = xp.ones(1)",
        "%gpu --device=0 --watch 'a.npy' --keep y, z=xp.ones(1), 1  # --fresh",
        "%gpu --keep \\\n    y = xp.ones(1)",
        "%gpu --keep y: object = xp.ones(\n    1,  # One.\n);",
        "%gpu --keep --watch=a.npy load y a.npy",
        "%gpu load y --keep \\\n    a.npy;  # A comment.",
        "%%gpu build z, --once y;\ny, z = xp.ones(1), 2",
        "%%gpu --keep build y\ny = xp.ones(1)",
        "y, name = xp.ones(1), 'y'\n%gpu keep $name;",
    ],
)
def test_spellings_of_a_kept_entry(sh, cell):
    sh.run("np.save('a.npy', [1])", cell)
    assert sh.value("(y.tolist(), row('y').kept)") == ([1], True)


def test_every_subcommand_is_in_the_help_and_the_manual_and_can_be_declared(sh):
    manual, usage = (ROOT / "docs/magics.md").read_text(), sh.run("%gpu help")
    lines = [line for magic in ("%gpu ", "%%gpu ") for line in sh.complete(magic) if "--" not in line]
    assert {"%gpu keep", "%gpu load", "%%gpu build"} <= set(lines)
    assert [word for word in (*lines, *re.findall(r"--\w+", usage)) if word not in manual or word not in usage] == []
    assert [line.split()[:2] for line in sh.run("%gpu park --help").splitlines()] == [["%gpu", "park"]] * 2
    for name in (line.split()[1] for line in lines):
        sh.run(f"%gpu {name} = 1", f"%gpu --keep {name} , _ = 2, 3")
        assert sh.value(f"int({name})") == 2
        sh.run(f"%gpu free {name}")
    assert sh.value("list(ws)") == []


def test_a_name_error_gets_the_line_that_mends_it(lab):
    k = lab.kernel()
    k.run("%gpu --keep w = xp.arange(3)")
    k.restart()
    k.run("%load_ext gpuws")
    assert k.attempt("unheard_of").stdout == ""
    for cell, remedy in (
        ("xp.ones(3)", "from gpuws import xp"),
        ("w", "%gpu restore w"),
        ("del w; w", "%gpu restore w"),
    ):
        result = k.attempt(cell)
        assert result.error == "NameError" and result.stdout.strip().endswith(f": {remedy}"), cell
        k.run(remedy)
    assert k.value("(w + xp.ones(3)).tolist()") == [1, 2, 3]


def test_names_are_normalised_as_python_does(sh):
    micro = "\N{MICRO SIGN}"
    sh.run("np.save('f.npy', [1])", f"%gpu load {micro} f.npy", f"%%gpu build {micro}2\n{micro}2 = {micro} + 1")
    sh.run(f"{micro}3 = {micro}2 + 1", f"%gpu keep {micro} {micro}3", f"%gpu why {micro}", f"%gpu save {micro} g.npy")
    sh.run(f"%gpu checkpoint {micro}", f"{micro} += 5", f"%gpu rollback {micro}")
    assert sh.value(f"({micro}.tolist(), {micro}3.tolist())") == ([1], [3])
    sh.run(f"odd = ws.declare('{micro}', lambda: xp.asarray([7]))", f"%gpu free {micro}")
    assert sh.value("sorted(ws)") == ["\N{GREEK SMALL LETTER MU}" + end for end in ("", "2", "3")]


@pytest.mark.parametrize("name", ["a b", "a,b=c", "--all", "it's {$x} #1", "a' \" #b", f"{ESCAPE}[2J\nnext"])
def test_any_name_can_be_typed_and_none_reaches_the_terminal_raw(sh, name):
    sh.run(f"odd = ws.declare({name!r}, lambda: xp.asarray([1]), keep=True)", "%gpu other = xp.asarray([2])")
    lines = ["why {}", "unkeep {}", "keep {}", "park {}", "unpark {}", "checkpoint {}", "rollback {}", "restore {}"]
    lines += ["save {} a.npy", "dump {} --to saved", "ls", "why"]
    said = {line: sh.run(f"%gpu {line.format(repr(name))}") for line in lines}
    assert f"%gpu free {name!r}" in said["why {}"]
    said["free"] = sh.run(f"%gpu free {name!r}")
    said["again"] = sh.refusal(f"%gpu free {name!r}")
    assert sh.value("list(ws)") == ["other"]
    assert {line: text for line, text in said.items() if ESCAPE in text or "\nnext" in text} == {}


def test_a_path_is_escaped_in_errors(sh):
    sh.run(r"path, a = 'x\x1b[2J\ny', [1]")
    for cell in ("%gpu load a {path}.npy", "%gpu save a {path}/a.npy", "%gpu save a {path}.csv", "gpuws.load(path)"):
        assert r"x\x1b[2J\ny" in sh.attempt(cell).traceback, cell


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("load x my", r"load x my\ data/"),
        (r"load x my\ data/", r"load x my\ data/scan\ 1.npy"),
        ("load x 'my data/sc", "load x 'my data/scan 1.npy'"),
        ('save plain "my d', 'save plain "my data/'),
        ("load --keep x $folder/s", r"load --keep x $folder/scan\ 1.npy"),
        ("dump --to my", r"dump --to my\ data/"),
        ("save pl", "save plain"),
        ("y = xp.zeros_l", "y = xp.zeros_like"),
        ("y = 2 * xp.linalg.chol", "y = 2 * xp.linalg.cholesky"),
        ("y = gpuws.to_device_a", "y = gpuws.to_device_async"),
        ("--keep load x my", r"--keep load x my\ data/"),
        ("load --on", "load --once"),
        ("keep odd,pl", "keep odd,plain"),
        ("--keep x = xp.zeros_l", "--keep x = xp.zeros_like"),
        ("free 'a", "free 'a b'"),
    ],
)
def test_completion(sh, tmp_path, typed, expected):
    (tmp_path / "my data").mkdir()
    (tmp_path / "my data/scan 1.npy").touch()
    sh.run("plain, folder, odd = xp.ones(2), 'my data', ws.declare('a b', lambda: xp.asarray([1])); del xp, gpuws")
    assert sh.complete(f"%gpu {typed}") == [f"%gpu {expected}"]
