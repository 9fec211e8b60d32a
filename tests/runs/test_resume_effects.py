"""What a resume cell changes besides its variables: classes, functions, modules, settings and files."""

import os

import pytest
from harness import PRELUDE, eventually, is_running, require

LOOP = "%%gpu resume r\n{}\nfor i in range(6):\n    tick()\n    {}"
MODULE = """
import logging, threading
STEP, SEEN, LOCK, log, _lazy = 0, [], threading.Lock(), logging.getLogger("helper"), None
class Total: n = 0
def note(x):
    global STEP, _lazy
    _lazy = _lazy or threading.Lock()
    with LOCK: STEP += 1; SEEN.append(x); Total.n += x; log.debug("")
"""
SIX = [0, 1, 2, 3, 4, 5]

# The cell above, the cell's first line, a step, and a result with its value.
STATES = {
    "class": ("class S: n = 0; seen = []", "", "S.n += i; S.seen.append(i)", "S.n, S.seen", (15, SIX)),
    "new attribute": ("class S: pass", "", "S.n = getattr(S, 'n', 0) + i", "S.n", 15),
    "class in the cell": ("pass", "class S: n = 0", "S.n += i", "S.n", 15),
    "base class": (
        "class B: n = 0\nclass S(B):\n    def add(self, x): B.n += x\ns = S()",
        "",
        "s.add(i)",
        "B.n",
        15,
    ),
    "function": (
        "def f(x, seen=[]): f.n += x; seen.append(x)\nf.n = 0",
        "",
        "f(i)",
        "f.n, f.__defaults__[0]",
        (15, SIX),
    ),
    "module": (
        "from helper import note",
        "",
        "note(i)",
        "[(m.STEP, m.SEEN, m.Total.n) for m in [sys.modules['helper']]]",
        [(6, SIX, 15)],
    ),
    "directory and environment": (
        "os.chdir(os.path.dirname(os.environ['IPYTHONDIR'])); os.makedirs('sub', exist_ok=True); seen = set()",
        "os.chdir('sub'); os.environ['MODE'] = 'a'\n%env OTHER=b",
        "seen.add(os.getcwd()[-3:] + os.environ['MODE'] + os.getenv('OTHER'))",
        "seen, os.getcwd()[-3:], os.environ['MODE']",
        ({"subab"}, "sub", "a"),
    ),
}


def kill_within(kernel, cell, at=4):
    kernel.run(f"import cuts; cuts.plan(True, {at}, 'kill')")
    pid = kernel.pid
    kernel.start(cell)
    eventually(lambda: not is_running(pid), 60)
    restart(kernel)


def restart(kernel):
    kernel.restart()
    kernel.run(PRELUDE, "import cuts")


def run_all(kernel, *cells):
    """Returns the number of steps that were taken."""
    kernel.run("cuts.plan()", *cells)
    return kernel.value("cuts.tick.count")


@pytest.mark.parametrize("where", STATES)
def test_state_outside_variables_comes_back(lab, where):
    above, first, step, result, expected = STATES[where]
    (lab.directory / "helper.py").write_text(MODULE)
    kernel, cell = lab.kernel(), LOOP.format(first, step)
    kernel.run(above)
    kill_within(kernel, cell)
    assert (run_all(kernel, above, cell), kernel.value(result)) == (3, expected)
    assert (run_all(kernel, cell), kernel.value(result)) == (0, expected)
    assert (run_all(kernel, cell + "  ; pass"), kernel.value(result)) == (6, expected)
    restart(kernel)
    assert (run_all(kernel, above, cell + "  ; pass"), kernel.value(result)) == (0, expected)


def test_freeing_a_run_leaves_a_module_that_it_imported_whole(lab):
    (lab.directory / "helper.py").write_text(MODULE)
    kernel = lab.kernel()
    kernel.run("import cuts", LOOP.format("from helper import note", "note(i)"), "%gpu free r", "note(1)")
    assert kernel.value("sys.modules['helper'].SEEN[-1]") == 1


def test_a_header_that_counts_on_a_class_is_evaluated_as_it_first_was(lab):
    above = "class C: epoch = 0\ndef items():\n    C.epoch += 1\n    yield from range(C.epoch, C.epoch + 3)\nseen = []"
    kernel, cell = lab.kernel(), "%%gpu resume r\nfor e in range(2):\n    for i in items(): tick(); seen.append(i)"
    kernel.run(above)
    kill_within(kernel, cell, at=5)
    assert (run_all(kernel, above, cell), kernel.value("seen, C.epoch")) == (2, ([1, 2, 3, 2, 3, 4], 2))


@pytest.mark.slow
def test_pytorchs_settings_come_back_and_a_with_block_still_undoes_its_own(lab):
    require("torch")
    above = """
        import torch
        def fix(): os.environ['PYTHONHASHSEED'] = '0'; torch.backends.cudnn.deterministic = True
        def now(): return str(torch.ones(1).dtype), torch.backends.cudnn.deterministic, torch.is_grad_enabled()
        seen = set()
    """
    cell = """
        %%gpu resume r
        fix(); torch.set_default_dtype(torch.float64)
        with torch.no_grad():
            for i in range(6):
                tick(); seen.add(now())
                with torch.set_grad_enabled(True): pass
    """
    kernel = lab.kernel()
    kernel.run(above)
    kill_within(kernel, cell)
    for steps in 3, 0:
        assert run_all(kernel, above, cell) == steps
        assert kernel.value("seen, now()") == ({("torch.float64", True, False)}, ("torch.float64", True, True))
    kernel.run("%gpu free r")
    assert kernel.value("now(), os.getenv('PYTHONHASHSEED')") == (
        ("torch.float32", False, True),
        os.getenv("PYTHONHASHSEED"),
    )


@pytest.fixture
def sh(sh, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sh.run("import cuts, pathlib; cuts.plan()")
    return sh


def test_a_run_that_was_set_aside_does_not_come_back_to_another_runs_file(sh):
    cell = LOOP.format("", "np.save('best.npy', [rate])")
    assert [run_all(sh, f"rate = {rate}", cell) for rate in (1, 1, 2, 1)] == [6, 0, 6, 6]
    assert sh.value("np.load('best.npy').item()") == 1


@pytest.mark.parametrize("change", ["os.remove('log.txt')", "pathlib.Path('log.txt').write_text('step')"])
def test_a_finished_run_asks_once_about_its_files_unless_they_have_only_grown(sh, change):
    cell = LOOP.format("", "with open('log.txt', 'a') as f: print(i, file=f)")
    sh.run(cell)
    assert run_all(sh, "with open('log.txt', 'a') as f: print('done', file=f)", cell) == 0
    sh.run(f"{change};")
    assert "has finished, and log.txt changed" in sh.refusal(cell)
    assert run_all(sh, "%gpu restore r", cell, cell) == 0


@pytest.mark.parametrize(
    ("above", "step"),
    [
        ("import shutil; shutil.rmtree('out', True); os.mkdir('out')", "np.save(f'out/{i}.npy', [i])"),
        ("out = np.lib.format.open_memmap('out.npy', 'w+', 'f4', (6,))", "out[i] = i + 1"),
    ],
    ids=["folder", "memmap"],
)
def test_a_run_does_not_go_on_after_a_cell_above_has_wiped_its_results(lab, above, step):
    kernel, cell = lab.kernel(), LOOP.format("", step)
    kernel.run(above)
    kill_within(kernel, cell)
    kernel.run(above)
    assert "not written again" in kernel.refusal(cell)
    assert run_all(kernel, "%gpu free r", cell) == 6


def test_what_a_run_did_to_its_files_after_its_last_save_is_no_change(lab):
    above = "import pathlib; os.makedirs('out', exist_ok=True)"
    step = "np.save('last', [i]); np.save(f'out/{i}', [i]); pathlib.Path(f'out/{i - 1}.npy').unlink(True); tick()"
    kernel, cell = lab.kernel(), LOOP.format("", step)
    kernel.run(above)
    kill_within(kernel, cell, at=6)
    assert "goes on from iteration 3" in kernel.run(above, cell)
    assert os.listdir(lab.directory / "out") == ["5.npy"]


def test_a_log_is_no_result(sh):
    sh.run("import logging", cell := LOOP.format("", "logging.FileHandler('train.txt', 'w').close()"))
    assert run_all(sh, "os.remove('train.txt')", cell) == 0


def test_a_writer_is_not_made_again_for_a_file_that_the_run_has_closed(sh):
    cell = LOOP.format("f = open('rows.csv', 'a'); rows = csv.writer(f)", "rows.writerow([i])\nf.close()")
    sh.run("import csv", cell)
    assert run_all(sh, "del f, rows", cell) == 0


def test_richs_progress_comes_back_with_its_tasks(sh):
    require("rich")
    cell = """
        %%gpu resume r
        with Progress(disable=True) as progress:
            progress.remove_task(progress.add_task("loading"))
            task = progress.add_task("training", total=6, loss=1)
            for i in range(6): tick(); progress.advance(task)
    """
    sh.run("import cuts; from rich.progress import Progress; cuts.plan(True, 4)")
    assert sh.attempt(cell).error == "KeyboardInterrupt"
    assert "goes on" in sh.run("cuts.plan()", cell)
    assert sh.value("[(t.description, t.completed, t.fields) for t in progress.tasks]") == [
        ("training", 6, {"loss": 1})
    ]


def test_a_loop_is_not_saved_while_its_rows_are_uncommitted(sh):
    sh.run("import sqlite3; db = sqlite3.connect('rows.db'); db.execute('create table t(i)'); cuts.plan(True)")
    assert "not saved while db has changes" in sh.run(LOOP.format("", "db.execute('insert into t values (1)')"))
    sh.run("db.close()")


@pytest.mark.parametrize(
    ("above", "step", "cause"),
    [
        ("import queue; q = queue.Queue(); q.put(1)", "q.get()", "q is a queue"),
        (
            "import threading\nclass Buffer:\n    def __init__(self): self.lock, self.items = threading.Lock(), []\n"
            "class S: buffer = Buffer()",
            "S.buffer.items.append(i)",
            "S.buffer.lock is a lock",
        ),
        ("import numba\n@numba.njit\ndef draw(): return np.random.rand()", "draw()", "Numba's own random generator"),
    ],
    ids=["queue", "on a class", "numba"],
)
def test_state_that_cannot_be_saved_is_refused_at_once(sh, above, step, cause):
    require("numba" if "numba" in above else "queue")
    sh.run(above)
    assert cause in sh.refusal(LOOP.format("", step))
    assert sh.value("cuts.tick.count") <= 1


def test_an_attribute_that_restore_has_added_is_no_edit_to_its_class(sh):
    above, cell = "class S: pass", LOOP.format("", "S.last = i")
    assert run_all(sh, above, cell) == 6
    assert run_all(sh, above, "%gpu restore", cell) == 0


def test_starting_over_takes_away_an_attribute_that_restore_has_added_after_a_restart(forked):
    cell = "%%gpu resume r\nn += 1\nif n == 1: S.last = n"
    forked.run("class S: pass", "n = 0", cell)
    forked.restart()
    assert forked.run("class S: pass", "n = 5", "%gpu restore", "S.last") == "1"
    forked.run(cell)
    assert forked.value("n, hasattr(S, 'last')") == (6, False)


FORKED = """
import contextlib, random
@contextlib.contextmanager
def forked():
    state = random.getstate()
    yield
    random.setstate(state)
"""


@pytest.mark.parametrize("inside", ["pass", "random.seed(7)"])
def test_a_run_that_holds_a_generators_state_depends_on_its_seed_until_it_has_put_that_back(sh, inside):
    cell = f"%%gpu resume work\nwith forked():\n    {inside}\n    for i in range(4): tick()"
    sh.run(FORKED, "import cuts; cuts.plan(True, 3); random.seed(0)")
    assert sh.attempt(cell).error == "KeyboardInterrupt"
    sh.run("cuts.plan(); random.seed(1)")
    assert "the seed of random changed" in sh.attempt(cell).traceback
    assert "work finished" in sh.run("%gpu free work", "random.seed(1)", cell, "random.seed(2)", cell)
    assert sh.value("random.random() == random.Random(2).random()")


def test_a_finished_run_sets_its_seed_although_that_was_the_seed_when_it_ran(sh):
    cell = "%%gpu resume work\nrandom.seed(0); done = True"
    assert "work finished" in sh.run("import random; random.seed(0)", cell, "random.seed(1)", cell)
    assert sh.value("random.random() == random.Random(0).random()")


def test_an_attribute_that_a_library_loads_on_first_use_is_no_change(sh):
    sh.run("from concurrent import futures; vars(futures).pop('ThreadPoolExecutor', None);")
    cell = "%%gpu resume work\nwith futures.ThreadPoolExecutor() as pool: total = pool.submit(sum, [1, 2]).result()"
    assert "work finished" in sh.run(cell, "from concurrent import futures", cell)


def test_what_holds_the_global_generator_goes_on_drawing_from_it(sh):
    above = "import cuts; np.random.seed(0); drawn = []"
    cell = "own = [np.random.rand]\nfor i in range(5): tick(); drawn += [own[0](), np.random.rand()]"
    sh.run(above, "cuts.plan(True, 3)")
    assert sh.attempt(f"%%gpu resume work\n{cell}").error == "KeyboardInterrupt"
    assert "work goes on" in sh.run(above, "del own; cuts.plan()", f"%%gpu resume work\n{cell}")
    assert sh.value("drawn == np.random.RandomState(0).rand(10).tolist()")
