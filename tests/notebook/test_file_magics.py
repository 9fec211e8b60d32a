"""%gpu load and %gpu save."""

import os

import numpy as np
import pytest
from harness import MiB, repeats

INTERRUPT_AT_THE_BAR = """
import signal
from gpuws import _progress
from gpuws._data import stored
read, show = stored.StoredArray._read, _progress.Progress.show
def slow_read(*given): time.sleep(0.2); read(*given)
def show_and_interrupt(self, *given): show(self, *given); self._bar is None or signal.raise_signal(signal.SIGINT)
_progress.DELAY_SECONDS, _progress.Progress.show, stored.StoredArray._read = 0, show_and_interrupt, slow_read
"""


def test_load_is_a_declaration(sh, tmp_path):
    np.save(tmp_path / "scan.npy", np.arange(6.0))
    assert sh.run("%gpu load x scan.npy") == "x  (6,) float64  48 B  created"
    assert sh.run("%gpu load x 'scan.npy'  # again").endswith("reused") and sh.run("%gpu load x scan.npy;") == ""
    np.save(tmp_path / "scan.npy", np.arange(7.0))
    assert sh.run("%gpu load x scan.npy").endswith("rebuilt (scan.npy changed)") and sh.value("x.size") == 7
    sh.run("%gpu load --keep x scan.npy", "x += 1")
    os.utime(tmp_path / "scan.npy", (0, 0))
    assert "kept and has been modified" in sh.refusal("%gpu load x scan.npy")
    assert sh.run("%gpu load x scan.npy --fresh --device 0").endswith("rebuilt (--fresh)")
    (tmp_path / "scan.npy").unlink()
    assert "no such file" in sh.refusal("%gpu --keep load x scan.npy") and sh.value("x.size") == 7
    assert sh.run("%gpu --once load x scan.npy").endswith("reused")


def test_archives_keys_and_shards(sh, tmp_path):
    sh.run(
        "import ml_dtypes",
        "%gpu w = {'a': np.ones(3, ml_dtypes.bfloat16), 'b c': np.array([1, 2])}",
        "os.mkdir('model')",
    )
    assert sh.run("%gpu save w model/m.safetensors.index.json") == "saved w (22 B) to model/m.safetensors.index.json"
    assert "2 arrays" in sh.run("%gpu load v model") and sh.value("row('v').members[0].dtype") == "bfloat16"
    sh.run("%gpu load b model --key 'b c'", "%gpu save b b.npz --compress", "%gpu load c b.npz --key=b")
    assert sh.value("c.tolist()") == [1, 2]
    os.utime(next((tmp_path / "model").glob("*.safetensors")), (0, 0))
    assert "rebuilt (m-00001-of-00001" in sh.run("%gpu load v model")


def test_loading_a_folder_names_the_file(sh):
    sh.run(
        "os.mkdir('run'); a = xp.ones(2)", *(f"%gpu save a run/{name}" for name in ("a.npy", "b.npz", "c.safetensors"))
    )
    assert sh.run("%gpu load h run").endswith("created (from run/c.safetensors)") and sh.value("list(h)") == ["a"]
    assert sh.run("%gpu load h run").endswith("reused")
    sh.run("os.rename('run/c.safetensors', 'run/d.safetensors')", "%gpu save a run/c.safetensors")
    assert "c.safetensors, d.safetensors. Give the path of one" in sh.refusal("%gpu load h run --fresh")


@pytest.mark.parametrize(
    ("written", "path"),
    [
        ('"my data/a#1.npy"', "my data/a#1.npy"),
        (r"my\ data/a#1.npy", "my data/a#1.npy"),
        ("$folder/year=2020,b.npy", "my data/year=2020,b.npy"),
        ("${folder}/$n.npy", "my data/7.npy"),
        ("{folder}/{n + 1:03}.npy", "my data/008.npy"),
        ("f\"{cfg['to']}.npy\"", "$n {n} --key; 'x'.npy"),
        ('{cfg["to"]}.npy', "$n {n} --key; 'x'.npy"),
        ("it's{{$$}}.npy", "it's{$}.npy"),
        ("r'{$n}.npy'", "{$n}.npy"),
        ("~/é.npy", "my data/é.npy"),
        ("$HOME/b.npy", "my data/b.npy"),
    ],
)
def test_paths_take_quotes_variables_and_expressions(sh, tmp_path, written, path):
    (tmp_path / "my data").mkdir()
    sh.run("from pathlib import Path; folder, n, cfg = Path('my data'), 7, {'to': \"$n {n} --key; 'x'\"}; a = [1, 2]")
    sh.run("home = os.environ['HOME']; os.environ['HOME'] = os.path.abspath('my data')")
    try:
        sh.run(f"%gpu save a {written}", f"%gpu load x {written}")
    finally:
        sh.run("os.environ['HOME'] = home")
    assert np.load(tmp_path / path).tolist() == sh.value("x.tolist()") == [1, 2]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("%gpu load", "Write: %gpu load"),
        ("%gpu load x my file.npy", "goes in quotes"),
        ("%gpu load x a.npz --key", "Write: %gpu load"),
        ("%gpu load a.npy x", "a.npy cannot be a variable's name.\nWrite: %gpu load"),
        ("%gpu load --kep x a.npy", "Did you mean --keep"),
        ("%gpu load x $nowhere.npy", "neither a variable"),
        ("%gpu load x $ws.name.npy", "not text, a path or a number"),
        ("%gpu load x {1 +}.npy", "not a Python expression"),
        ("%gpu load x missing.npy", "no such file"),
        ("%gpu load x cut.npy", "cut.npy: its header claims"),
        ("%gpu laod x a.npy", "Did you mean load"),
        ("%gpu save nothing a.npy", "nothing called nothing"),
        ("%gpu save --keep x a.npy", "Unknown flag --keep"),
        ("%gpu save x a", "suffix names no format"),
    ],
)
def test_a_bad_line_changes_nothing(sh, tmp_path, line, message):
    sh.run("%gpu x = xp.asarray([1, 2])", "%gpu save x cut.npy", "os.truncate('cut.npy', 130)")
    assert message in sh.refusal(line)
    assert sh.value("(x.tolist(), list(ws), os.listdir())") == ([1, 2], ["x"], ["cut.npy"])


def test_load_and_save_can_still_be_names(sh):
    sh.run("%gpu load = xp.asarray([1])", "%gpu save, b = 2, 3", "%gpu load , c = 4, 5")
    assert sh.value("(load.tolist(), save.tolist())") == (4, 2)
    assert "plain Python" in sh.refusal("%gpu load += 1")


def test_completion(sh, tmp_path):
    (tmp_path / "scan.npy").touch()
    sh.run("%gpu weights = xp.asarray([1])")
    assert sh.complete("%gpu lo") == ["%gpu load"] and sh.complete("%gpu save we") == ["%gpu save weights"]
    assert sh.complete("%gpu load x a.npz --ke") == ["%gpu load x a.npz --keep", "%gpu load x a.npz --key"]
    assert "%gpu load x ./scan.npy" in sh.complete("%gpu load x ./sc")


def test_a_long_load_or_save_shows_a_bar_and_can_be_interrupted(lab, tmp_path):
    np.save(tmp_path / "a.npy", np.ones(128 * MiB, "u1"))
    k = lab.kernel()
    k.run("%gpu x = xp.asarray([1, 2])", "big = xp.zeros(1 << 24)", INTERRUPT_AT_THE_BAR)
    for line, label in (("%gpu load x a.npy", "loading x"), ("%gpu save big a.npy", "saving a.npy")):
        result = k.attempt(line)
        assert result.error == "KeyboardInterrupt" and f"{label}: " in result.stdout and not result.stderr
    assert k.value("(x.tolist(), settled().device_bytes)") == ([1, 2], 2 * MiB)
    assert np.load(tmp_path / "a.npy").all() and not list(tmp_path.glob(".gpuws*"))


def test_a_kept_file_is_not_read_again_after_a_restart_or_a_reload(lab, tmp_path):
    np.savez(tmp_path / "a.npz", w=np.arange(MiB))
    k = lab.kernel()
    k.run("%gpu load --keep x a.npz")
    k.restart(crash=True)
    k.run("%load_ext gpuws", "%gpu save x copy.npz")
    assert k.run("%gpu load --keep x a.npz").endswith("reattached")
    k.run("import sys\nfor name in [n for n in sys.modules if n.startswith('gpuws')]: del sys.modules[name]")
    k.run("%reload_ext gpuws", "%gpu load y copy.npz")
    assert k.value("bool((x['w'] == y['w']).all())")


def test_loading_takes_constant_host_memory(lab, tmp_path):
    nbytes = repeats(512, 2048) * MiB
    with open(tmp_path / "a.npy", "wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "u1", "fortran_order": False, "shape": (nbytes,)})
        file.truncate(file.tell() + nbytes)
    k = lab.kernel()
    k.run("%gpu warm = xp.asarray([1])", "import resource\ndef peak(): return resource.getrusage(0).ru_maxrss << 10")
    before = k.value("peak()")
    k.run("%gpu load x a.npy")
    assert k.value("peak() - x.nbytes * (xp is np)") - before < 256 * MiB


def test_a_path_that_goes_up_from_a_link(sh):
    sh.run("os.makedirs('big/run'); os.symlink('big/run', 'link')")
    for values in ([1], [2, 3]):
        sh.run(f"np.save('big/a.npy', {values})", "%gpu load x link/../a.npy")
        assert sh.value("x.tolist()") == values
