"""Names and slips in `%gpu` lines, and completing them."""

import random

import nbformat
import pytest
from harness import ROOT

from gpuws._notebook import magics, slips

SLIPS = {
    "--keep u": "keep u",
    "--keep --object u, k": "keep --object u k",
    "--fresh k": "--fresh k = xp.ones(2)",
    "u": "keep u",
    "k": "why k",
    "keep y = xp.ones(3)": "--keep y = xp.ones(3)",
    "keep --object y = [1]  # A list.": "--object --keep y = [1]",
    "y --keep = xp.ones(3)": "--keep y = xp.ones(3)",
    "y = xp.ones(3) --keep --device 0": "--device 0 --keep y = xp.ones(3)",
    "-keep y = [1]": "--keep y = [1]",
    "\N{EM DASH}keep y = [1]": "--keep y = [1]",
    "--kep y = [1]": "--keep y = [1]",
    "--force y = [1]": "--fresh y = [1]",
    "declare y = [1]": "y = [1]",
    "q r = [1], [2]": "q, r = [1], [2]",
    "xp.ones(3, dtype='f4')": "x = xp.ones(3, dtype='f4')",
    "--keep xp.ones(3)": "--keep x = xp.ones(3)",
    "del k": "free k",
    "rm all": "free --all",
    "clear": "free --all",
    "free all": "free --all",
    "free *": "free --all",
    "free(k)": "free k",
    "free wieghts, k": "free weights k",
    "free best": "free --checkpoint best",
    "free --label best": "free --checkpoint best",
    "fre k": "free k",
    "LS": "ls",
    "--ls": "ls",
    "list": "ls",
    "ls k": "why k",
    "keep all": "keep --all",
    "park all": "park --all",
    "why k deep": "why k --deep",
    "--object keep u": "keep u --object",
    "checkpoint second": "checkpoint --label second",
    "checkpoint k label=second": "checkpoint k --label=second",
    "checkpoint --name second": "checkpoint --label second",
    "checkpoint --all": "checkpoint",
    "chekpoint": "checkpoint",
    "rollback best": "rollback --label best",
    "rollback --to best": "rollback --label best",
    "undo": "rollback",
    "restore best": "rollback --label best",
    "restore --checkpoint best": "rollback --label best",
    "restore saved": "restore --from saved",
    "restore from saved trust": "restore --from saved --trust",
    "restore k --to saved": "restore k --from saved",
    "restore all": "restore",
    "dump out": "dump --to out",
    "dump k to 'my out'": "dump k --to 'my out'",
    "dump --all -o out": "dump --to out",
    "refresh --force k": "refresh k --fresh",
    "--fresh refresh k": "refresh k --fresh",
    "refresh all": "refresh",
    "rebuild k": "refresh k",
    "load a.npy y": "load y a.npy",
    "load a.npy": "load a a.npy",
    "load a.npy as y": "load y a.npy",
    "load y --from a.npy": "load y a.npy",
    "load y = a.npy": "load y a.npy",
    "y = load a.npy": "load y a.npy",
    "laod y a.npy --kep": "load y a.npy --keep",
    "load y my file.npy": 'load y "my file.npy"',
    "save k": "save k k.safetensors",
    "save k out": "save k out.safetensors",
    "save k to k.npy": "save k k.npy",
    "save k.npy k": "save k k.npy",
}
CELL_SLIPS = {
    "y z": "%%gpu build y z",
    "biuld y": "%%gpu build y",
    "--keep build y": "%%gpu build --keep y",
    "build y --kep": "%%gpu build --keep y",
    "y = [1]": "%gpu y = [1]",
    "ls": "%gpu ls",
}
NOT_SLIPS = [
    "%gpu --device=0 --watch 'a b' y,z=None, 1",
    "%gpu keep = None",
    "%gpu --keep load y year=2020,b/missing.npy --key a",
    "%gpu restore gone --from a=b",
    "%gpu rollback --label=nothing k,weights",
    "%gpu free k, unrelated",
    "%gpu k += 1",
    "%%gpu build y --keep\nz = 1",
]
ESCAPE = "\x1b"


def prepare(sh):
    sh.run("u = xp.ones(2); np.save('a.npy', [1]); np.save('my file.npy', [1])")
    sh.run("%gpu --keep k = xp.ones(2)\n%gpu --keep weights = [1]\n%gpu checkpoint --label best\n%gpu dump --to saved")


def test_a_slip_gets_the_line_that_was_meant_and_changes_nothing(sh):
    prepare(sh)
    state = "([(a.id, a.kept) for a in ws.snapshot().arrays], len(ws.snapshot().checkpoints), sorted(os.listdir()))"
    before = sh.value(state)
    lines = {f"%gpu {typed}": f"%gpu {meant}" for typed, meant in SLIPS.items()}
    lines |= {f"%%gpu {typed}\ny = z = [1]": meant for typed, meant in CELL_SLIPS.items()}
    assert {typed: sh.refusal(typed).rpartition("\nTry: ")[2] for typed in lines} == lines
    assert [cell for cell in NOT_SLIPS if "Try:" in sh.refusal(cell)] == []
    assert sh.value(state) == before


def test_every_line_that_is_offered_works(sh):
    for meant in dict.fromkeys(SLIPS.values()):
        if sh.value("'k' not in ws or 'weights' not in ws or not ws.snapshot().checkpoints"):
            sh.run("%gpu free --all")
            prepare(sh)
        assert sh.attempt(f"%gpu {meant}").error is None, meant


def test_no_jumble_of_words_breaks_the_advice():
    chance = random.Random(0)
    words = [*{word for line in SLIPS for word in line.split()}, *"=,'\"({-;#", "--watch", "--key", "--device"]
    words.sort()
    vocabulary, offered = slips.Vocabulary(magics.FLAGS, {"k": None}, ["u"], ["best"]), 0
    for _ in range(3000):
        line = chance.choice([" ", " ", ""]).join(chance.choices(words, k=chance.randrange(5)))
        slips.correct_cell_line(line, vocabulary)
        if correction := slips.correct(line, vocabulary):
            offered += 1
            assert correction.line != line
    assert offered > 100


def test_a_missing_import_is_still_a_name_error_and_gets_its_remedy(sh):
    result = sh.attempt("%gpu --keep y = cp.zeros(3)")
    assert result.error == "NameError" and "import cupy as cp" in result.traceback
    assert "Try: %gpu --keep y = xp.zeros(3)" in result.traceback
    assert "Run `import pandas as pd` first" in sh.attempt("%%gpu build y\ny = pd.Series([1])").traceback


def test_the_model_notebook_says_how_to_get_pytorch(sh):
    first = next(cell for cell in nbformat.read(ROOT / "notebooks/model.ipynb", 4).cells if cell.cell_type == "code")
    sh.run("real = {name: sys.modules[name] for name in ['torch'] if name in sys.modules}; sys.modules['torch'] = None")
    try:
        assert "first: %pip install torch transformers" in sh.attempt(first.source).traceback.splitlines()[-1]
    finally:
        sh.run("del sys.modules['torch']; sys.modules.update(real)")


def test_names_are_normalised_as_python_does(sh):
    micro = "\N{MICRO SIGN}"
    sh.run("np.save('f.npy', [1])", f"%gpu load {micro} f.npy", f"%%gpu build {micro}2\n{micro}2 = {micro} + 1")
    sh.run(f"{micro}3 = {micro}2 + 1", f"%gpu keep {micro} {micro}3", f"%gpu why {micro}", f"%gpu save {micro} g.npy")
    sh.run(f"%gpu checkpoint {micro}", f"{micro} += 5", f"%gpu rollback {micro}")
    assert sh.value(f"({micro}.tolist(), {micro}3.tolist())") == ([1], [3])
    sh.run(f"odd = ws.declare('{micro}', lambda: [7])", f"%gpu free {micro}")
    assert sh.value("sorted(ws)") == ["\N{GREEK SMALL LETTER MU}" + end for end in ("", "2", "3")]


@pytest.mark.parametrize("name", ["a b", "a,b=c", "--all", "it's {$x} #1", f"{ESCAPE}[2J\nnext"])
def test_any_name_can_be_typed_and_none_reaches_the_terminal_raw(sh, name):
    sh.run(f"odd = ws.declare({name!r}, lambda: [1], keep=True)", "%gpu other = [2]")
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
        ("free 'a", "free 'a b'"),
    ],
)
def test_completion(sh, tmp_path, typed, expected):
    (tmp_path / "my data").mkdir()
    (tmp_path / "my data/scan 1.npy").touch()
    sh.run("plain, folder, odd = xp.ones(2), 'my data', ws.declare('a b', lambda: [1]); del xp, gpuws")
    assert sh.complete(f"%gpu {typed}") == [f"%gpu {expected}"]
