"""What a whole cell depends on."""

import json

import numpy as np
import pytest

from gpuws._declarations.cell_inputs import CellInputs
from gpuws._entries.signature import Signature
from gpuws._memory.host import HostBackend
from gpuws._values.generators import global_state

ABOVE = """
import glob, os, numpy as np
rate, losses, rng = 1, [], np.random.default_rng(0)
np.random.seed(0)
def step(): return rate * batch
"""
CELL = """
for batch in np.load('data.npy'):
    losses.append(step() + np.random.rand() + rng.random())
    with open('log.txt', 'a') as log: log.write('.')
    np.save(f'out/{len(glob.glob("out/*.npy"))}.npy', os.path.getsize('log.txt'))
total = sum(each for each in losses)
"""


@pytest.fixture
def ran(tmp_path, monkeypatch):
    """The cell, its signature as it would be stored, and the namespace with only the cells above it run again."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "out").mkdir()
    np.save("data.npy", [1, 2])
    exec(ABOVE, namespace := {"__name__": "__main__"})
    cell = CellInputs(CELL, namespace, HostBackend(False))
    with cell.watching() as watch:
        exec(CELL, namespace)
        stored = json.dumps(watch.signature().as_json())
        exec(CELL, namespace)  # It goes on writing after the save.
    exec(ABOVE, namespace)
    return cell, Signature.from_json(json.loads(stored)), namespace


def test_the_names_that_it_reads_and_binds(ran):
    cell, _, _ = ran
    assert cell.binds == {"batch", "log", "total"} and cell.reads >= {"losses", "step", "rng"}
    assert cell.variables() == {"glob", "losses", "np", "os", "rate", "rng", "step"}


@pytest.mark.parametrize(
    ("edit", "changes"),
    [
        ("batch = total = None", []),
        ("np.random.rand()", []),
        ("rate = 2", [("rate", "data")]),
        ("losses.append(1)", [("losses", "data")]),
        ("def step(): return rate + batch", [("step", "code")]),
        ("np.save('data.npy', [1, 2, 3])", [("data.npy", "file")]),
        ("np.random.seed(1)", [("the seed of numpy.random", "seed")]),
        ("rng = np.random.default_rng(0); rng.random()", [("the state of rng", "draw")]),
    ],
)
def test_each_change_is_named_and_can_be_accepted(ran, edit, changes):
    cell, signature, namespace = ran
    exec(edit, namespace)
    assert [change[:2] for change in cell.changes(signature)] == changes
    assert cell.changes(cell.as_it_is_now(signature, takes_seeds=True)) == []


def test_comments_are_no_change_to_its_text(ran):
    _, signature, namespace = ran
    assert CellInputs(f"# Train.{CELL}", namespace, HostBackend(False)).changes(signature) == []
    assert CellInputs(f"{CELL}pass", namespace, HostBackend(False)).changes(signature)[0].kind == "text"


def test_its_generators_can_be_put_back(ran):
    cell, _, namespace = ran
    state = json.loads(json.dumps(global_state.capture(cell.generators())))
    first = np.random.rand(), namespace["rng"].random()
    assert global_state.restore(state, cell.generators()) == global_state.unreachable(state) == []
    assert (np.random.rand(), namespace["rng"].random()) == first
