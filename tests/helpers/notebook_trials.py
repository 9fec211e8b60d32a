"""Run generated notebooks with gpuws and as plain Python, and compare them after every cell.

    python tests/helpers/notebook_trials.py --count 10000          on all cores
    python tests/helpers/notebook_trials.py --first 17 --show      one notebook's session

Each kernel is a process forked from one that has imported everything, and it talks to a real keeper. So a restart
is a real one, and takes milliseconds. The backend is the host's, because a CUDA context takes a second to make.
"""

import argparse
import collections
import contextlib
import gc
import json
import os
import pickle
import random
import sys
import tempfile
import traceback
from pathlib import Path

os.environ.update(GPUWS_BACKEND="host", OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
sys.path.insert(0, str(Path(__file__).parents[2]))

import internals
import numpy as np
from harness import keeper_pid, kill
from notebook_generator import IMPORTS, session
from shell import Shell

import gpuws
import gpuws._notebook.extension

OUTCOMES = ("created", "rebuilt", "reused", "reattached", "asked", "set aside", "modified", "earlier random numbers")
HELD_OBJECTS = {"held": lambda held: held.run(), "net": lambda net: net.weight}
GENERATORS = {"np.random", "random", "rng", "torch"}


def start_child(function, *arguments):
    """Returns a function that waits for the result."""
    reading, writing = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            with open(writing, "wb") as pipe:
                pickle.dump(function(*arguments), pipe)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
    os.close(writing)

    def result():
        with open(reading, "rb") as pipe:
            try:
                return pickle.load(pipe)
            finally:
                os.waitpid(pid, 0)

    return result


def arrays_in(namespace):
    arrays = {name: value for name, value in namespace.items() if name[0] == "x" and name[1:].isdigit()}
    arrays |= {name: read(namespace[name]) for name, read in HELD_OBJECTS.items() if name in namespace}
    return {name: array.tolist() for name, array in arrays.items()}


def write_files(cell):
    """Another program would see none of the notebook's variables."""
    exec(IMPORTS + cell.plain, {})


def run_plainly(steps, directory):
    """The arrays after each step, up to a restart or a crash."""
    os.chdir(directory)
    exec(IMPORTS, namespace := {})
    values = []
    for action, cell, _ in steps:
        if action == "run":
            exec(cell.plain, namespace)
        elif action == "write":
            write_files(cell)
        elif action != "refresh":
            return [*values, {}]
        values.append(arrays_in(namespace))
    return values


def answer(shell, cell, question, in_run_all):
    """Paste the offered line that discards the work. Outside Run All, later cells would miss what that takes along."""
    free = next(line.strip() for line in question.splitlines() if line.startswith("    %gpu free "))
    cells = [free, cell.with_gpuws] if in_run_all else [cell.with_gpuws.replace("%gpu", "%gpu --fresh")]
    return f"asked: {cells[0].partition('#')[0]}\n{shell.run(*cells)}"


def run_kernel(steps, directory, shell):
    """What each step printed, and the arrays after it. The last step may be a restart or a crash."""
    os.environ["GPUWS_WORKSPACE"] = str(directory)
    np.random.seed()
    random.seed()
    results = []
    with shell.working_in(directory):
        shell.run("%load_ext gpuws", IMPORTS)
        for action, cell, in_run_all in steps:
            if action in ("restart", "crash"):
                if action == "restart":
                    internals.leave()
                return [*results, ("", {})]
            said = ""
            if action == "write":
                write_files(cell)
            elif action == "refresh":
                said = shell.run("%gpu refresh")
            elif (result := shell.attempt(cell.with_gpuws)).error == "Error" and "modified" in result.traceback:
                said = answer(shell, cell, result.traceback, in_run_all)
            else:
                assert not (result.error or result.stderr or "Please report" in result.stdout), (
                    f"{cell.with_gpuws}\n{result.stdout}{result.stderr}{result.traceback}"
                )
                said = result.stdout
            results.append((said, arrays_in(sys.modules["__main__"].__dict__)))
        shell.run("%gpu free --all")
    return results


def run_with_restarts(run, steps, *arguments):
    results = []
    while len(results) < len(steps):
        results += start_child(run, steps[len(results) :], *arguments)()
    return results


def judge(steps, plain, ours):
    """Count the outcomes, and list what went wrong.

    A declaration must give what plain Python gives, plus what cells have written to it. A value may differ only if it
    was computed from one that differs, or is an earlier draw that was run again alone or that has been written to.
    """
    counts, problems = collections.Counter(), []
    differing, as_built, kept, has_writes = set(), {}, set(), False
    for index, (step, expected, (said, values)) in enumerate(zip(steps, plain, ours, strict=True)):
        action, cell, in_run_all = step
        unequal = {name for name in expected if values.get(name) != expected[name]}
        if action == "refresh":
            rebuilt = {line.split()[0] for line in said.splitlines() if "  rebuilt" in line}
            as_built |= {name: (None, values[name]) for name in rebuilt}
            differing |= unequal | GENERATORS
        if action != "run":
            continue
        name, is_excused, is_earlier_draw = (
            cell.declares,
            bool(cell.reads & differing),
            "earlier random numbers" in said,
        )
        if name is None:
            has_writes |= bool(cell.writes & cell.reads & as_built.keys())
        else:
            counts["declarations"] += 1
            counts.update(word for word in OUTCOMES if word in said)
            if said.startswith("asked: %gpu free"):
                freed = set(said.splitlines()[0].split()[3:])
                differing, kept = differing | freed - {name}, kept - freed
            if "out of date" in said or "not checked" in said:
                problems.append(("stale", index, said.strip()))
            if "  rebuilt" in said or "  created" in said:
                could_reuse = "asked" not in said and ("  rebuilt" in said or name in kept)
                if could_reuse and as_built.get(name) == (cell.plain, values[name]):
                    problems.append(("needless", index, said.strip()))
                as_built[name] = cell.plain, values[name]
            kept |= {name} if cell.keep else set()
            is_excused |= "modified" in said and has_writes and as_built[name][1] == expected[name]
            is_excused |= is_earlier_draw and (has_writes or not in_run_all)
        if (unequal - differing) | (unequal & cell.writes) and not is_excused:
            problems.append(("stale", index, f"{sorted(unequal)} differ from plain Python"))
        # A generator is astray until it is seeded again, or the kernel restarts and Run All seeds it.
        astray = {g for g in cell.writes & GENERATORS if is_earlier_draw or g in cell.reads & differing}
        differing = unequal | astray | (differing & GENERATORS) - cell.writes
        counts["compared"] += len(cell.writes - GENERATORS)
        counts["equal"] += len(cell.writes - GENERATORS - unequal)
    counts.update(kind for kind, _, _ in problems)
    return counts, problems


def trial(shell, seed, show=False):
    steps = session(seed)
    with tempfile.TemporaryDirectory(prefix="gpuws-") as one, tempfile.TemporaryDirectory(prefix="gpuws-") as other:
        plain = run_with_restarts(run_plainly, steps, one)
        ours = run_with_restarts(run_kernel, steps, other, shell)
    for index, ((action, cell, _), (said, _)) in enumerate(zip(steps, ours, strict=True) if show else ()):
        print(f"{index:3} {action:8} {cell.with_gpuws if cell else ''}" + f"\n{'':16}{said.strip()}" * bool(said))
    counts, problems = judge(steps, plain, ours)
    counts.update(notebooks=1, restarts=sum(step.action in ("restart", "crash") for step in steps))
    return counts, [f"{kind}: notebook {seed}, step {index}: {text}" for kind, index, text in problems]


def hold_keeper():
    """A keeper that holds nothing exits, and would have to be started again for each notebook."""
    os.environ["GPUWS_WORKSPACE"] = "anchor"
    gpuws.workspace().linger = 86400
    gpuws.workspace().declare("anchor", lambda: 0, keep=True)


@contextlib.contextmanager
def own_keeper():
    with tempfile.TemporaryDirectory(prefix="gpuws-") as directory:
        os.environ["GPUWS_RUNTIME_DIR"] = os.environ["GPUWS_PARK_DIR"] = directory
        try:
            start_child(hold_keeper)()
            yield
        finally:
            if pid := keeper_pid(directory):
                kill(pid)


def trials(shell, seeds, show):
    counts, problems = collections.Counter(), []
    with own_keeper():
        for seed in seeds:
            try:
                more, found = trial(shell, seed, show=show)
            except EOFError:
                more, found = {"failed": 1}, [f"failed: notebook {seed}"]
            counts.update(more)
            problems += found
    return counts, problems


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--first", type=int, default=0, help="the first notebook's seed")
    parser.add_argument("--count", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--show", action="store_true", help="print each step")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="gpuws-") as directory:
        os.environ["IPYTHONDIR"] = directory
        shell = Shell()
        exec(IMPORTS, {})
        gc.collect()
        gc.freeze()
        seeds = range(options.first, options.first + options.count)
        shares = [seeds[job :: options.jobs] for job in range(min(options.jobs, options.count))]
        results = [wait() for wait in [start_child(trials, shell, share, options.show) for share in shares]]
    counts = dict(sum((counts for counts, _ in results), collections.Counter()))
    problems = [problem for _, found in results for problem in found]
    print(json.dumps({"stale": 0, "needless": 0} | counts | {"problems": problems[:50]}, indent=1))


if __name__ == "__main__":
    main()
