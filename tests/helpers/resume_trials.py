"""Runs random notebooks with resume cells, cuts them short, edits them, and compares them with plain Python.

After every cell, each variable and each generator must be as in a plain run that was never cut short. A run that is cut
short by Ctrl-C or by SIGKILL must go on from its last save, and one that has finished must do no step again.
"""

import argparse
import builtins
import collections
import contextlib
import io
import json
import multiprocessing
import os
import random
import re
import tempfile

os.environ["GPUWS_BACKEND"] = "host"

import numpy as np
from forked import ForkedShells
from harness import Lab
from resume_generator import Notebook

_MOST_TICKS = 150
_RESTORES = ("%gpu restore", "%gpu restore", "%gpu restore w", "%gpu restore box")
_ROLLBACK = "%gpu checkpoint --label now\n%gpu rollback --label now"
_HARMLESS = (  # None of these may change a number.
    "%gpu checkpoint",
    _ROLLBACK,
    "%gpu park --all",
    "%gpu trim",
    "%gpu ls\n%gpu why",
    "%gpu dump --to dump",
    "%gpu refresh",
    "%reload_ext gpuws",
)


def plain_data(value):
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if type(value).__name__ == "Box":
        return plain_data(vars(value))
    if isinstance(value, list | tuple):
        return [plain_data(item) for item in value]
    if isinstance(value, dict):
        return {key: plain_data(item) for key, item in value.items()}
    return value if isinstance(value, int | float | str) else None


def state_of(namespace, names):
    found = {name: plain_data(namespace[name]) if name in namespace else "missing" for name in names}
    return found | {"random": hash(random.getstate()[1]), "np.random": hash(tuple(np.random.get_state()[1].tolist()))}


def run_plainly(cells):
    """After each cell, the variables, what it printed, and its ticks."""
    namespace, results = {}, []
    for cell in cells:
        ticks = []
        builtins.tick = lambda ticks=ticks: ticks.append(1)
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(re.sub(r"^(%%gpu.*|%gpu (--keep )?)", "", cell, flags=re.MULTILINE), namespace)
        names = [name for name, value in namespace.items() if name[0] != "_" and plain_data(value) is not None]
        results.append((names, state_of(namespace, names), printed.getvalue(), len(ticks)))
    return results


class Trial:
    def __init__(self, shell, seed, counts, log):
        self.shell, self.counts, self.log = shell, counts, log
        self.random, self.commands = random.Random(seed), random.Random(f"commands {seed}")
        while True:
            self.notebook = Notebook(self.random.random())
            if max(ticks for *_, ticks in run_plainly(self.notebook.cells())) <= _MOST_TICKS:
                break
        self.finished, self.unfinished = set(), set()  # The runs, since the last edit.
        self.may_ask = False

    def run(self):
        self.log("\n---\n".join(self.notebook.cells()[3:]))
        for is_last in (False, False, False, True):
            if self.finished | self.unfinished and self.random.random() < 0.3:
                self.log(f"edit {self.notebook.edit()}")
                self.finished, self.may_ask = set(), True
            if self.finished and self.random.random() < 0.1:
                self.log("restart")
                self.shell.restart()
                self.shell.run("import cuts, resume_trials")
            self.run_all(is_cut=not is_last and self.random.random() < 0.75)

    def run_all(self, is_cut):
        cells = self.notebook.cells()
        expected = run_plainly(cells)
        runs = [number for number, cell in enumerate(cells) if cell.startswith("%%")]
        victim = self.random.choice(runs) if is_cut else None
        for number, (cell, (names, state, printed, ticks)) in enumerate(zip(cells, expected, strict=True)):
            if number in (1, runs[-1]) and self.commands.random() < 0.25:  # Before the variables, or the last run.
                # By name it overwrites a variable that a run has rebound, so only the cell that binds them may follow.
                self.try_command(_RESTORES if number == 1 else _RESTORES[:1])
            if self.commands.random() < 0.08:
                # If a plain cell has rebound a kept name, a rollback writes the new value to the entry.
                self.try_command([c for c in _HARMLESS if c != _ROLLBACK or not any(self.notebook.rebindings)])
            if not cell.startswith("%%"):
                self.shell.run(cell)
            elif not self.run_resumed(cell, printed, ticks, number == victim):
                return
            elif self.commands.random() < 0.1:
                assert self.run_resumed(cell, printed, ticks, False)  # This cell alone, once more.
            found = self.shell.value(f"resume_trials.state_of(globals(), {names})")
            different = {name: (found[name], state[name]) for name in state if found[name] != state[name]}
            assert not different, f"after cell {number}: {different}"
            self.counts["compared"] += len(state)

    def try_command(self, choices):
        result = self.shell.attempt(command := self.commands.choice(choices))
        self.log(f"{command}\n{result.stdout}")
        assert result.error in (None, "Error", "UnknownName"), result.traceback

    def run_resumed(self, cell, printed, ticks, is_cut):
        """False if the notebook stops here."""
        name, how = cell.split()[2], self.random.choice(["interrupt"] * 5 + ["kill"])
        cut = self.random.randint(1, max(ticks // (1 + (name in self.unfinished)), 1)) if is_cut else None
        saves = [tick for tick in (self.random.randint(1, cut or 1), (cut or 0) - self.random.randint(1, 4)) if cut]
        self.log(f"run {name}: saves at {saves}, {how} at {cut}")
        self.shell.value(f"cuts.plan({saves}, {cut}, {how!r})")
        try:
            result = self.shell.attempt(cell)
        except EOFError:
            self.shell.restart(crash=True)
            self.shell.run("import cuts, resume_trials")
            return self.note_cut(name, "killed")
        self.log(result.stdout + (result.traceback or ""))
        for outcome in ("goes on", "starts over", "finished"):
            self.counts[outcome] += f"{name} {outcome}" in result.stdout
        if result.error == "KeyboardInterrupt":
            self.note_cut(name, "interrupted")
            return self.random.random() < 0.4 and self.run_resumed(cell, printed, ticks, False)  # This cell alone.
        if result.error == "Error" and f"%gpu free {name}" in result.traceback and "was cut short" in result.traceback:
            assert self.may_ask and name in self.unfinished, result.traceback
            self.counts["asked"] += 1
            self.unfinished.remove(name)
            self.shell.run(f"%gpu free {name}")
            return self.run_resumed(cell, printed, ticks, is_cut)
        assert result.error is None and not result.stderr, result.traceback or result.stderr
        done = self.shell.value("cuts.tick.count")
        assert not (name in self.finished and done), f"{name} was finished, and ran again"
        assert re.sub(r"gpuws: .*\n", "", result.stdout) == printed, result.stdout
        self.counts["steps spared"] += ticks - done
        self.finished.add(name)
        return True

    def note_cut(self, name, how):
        assert name not in self.finished, f"{name} was finished, and ran again"
        self.counts[how] += 1
        self.unfinished.add(name)
        return False


def run_share(seeds, show=False):
    counts, problems = collections.Counter(), []
    with tempfile.TemporaryDirectory(prefix="gpuws-") as directory, contextlib.closing(Lab(directory)) as lab:
        shells = ForkedShells(lab, imports=("numpy", "tqdm", "resume_trials", "gpuws._notebook.resume_cells"))
        shell = shells.start(lab)
        for seed in seeds:
            shell.run("%gpu free --all", "import cuts, resume_trials")
            try:
                Trial(shell, seed, counts, print if show else lambda text: None).run()
            except AssertionError as error:
                problems.append(f"seed {seed}: {str(error)[-600:]}")
            counts["notebooks"] += 1
        shell.stop()
    return counts, problems


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--first", type=int, default=0, help="the first notebook's seed")
    parser.add_argument("--count", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--show", action="store_true", help="print each step")
    options = parser.parse_args()
    seeds = range(options.first, options.first + options.count)
    shares = [(seeds[job :: options.jobs], options.show) for job in range(min(options.jobs, options.count))]
    with multiprocessing.get_context("fork").Pool(len(shares)) as pool:
        results = pool.starmap(run_share, shares)
    counts = dict(sum((counts for counts, _ in results), collections.Counter()))
    problems = [problem for _, found in results for problem in found]
    print(json.dumps(counts | {"failed": len(problems), "problems": problems[:20]}, indent=1))


if __name__ == "__main__":
    main()
