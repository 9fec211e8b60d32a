"""A value stays what it is: in a declaration, under `%gpu keep`, and when `%gpu keep --all` takes the whole session."""

import re

import pytest
from frameworks import SETUP
from harness import PRELUDE, require
from releases import LAST

KINDS = """
import collections, decimal, enum, fractions, types
class Level(enum.IntEnum): LOW = 1
class Labelled(np.ndarray): pass
class ViaArray:
    def __array__(self, dtype=None, copy=None): return np.arange(3)
    def __repr__(self): return "ViaArray()"
"""
THEMSELVES = [
    *("[]", "[[1, 2], [3, 4]]", "(1.5, 2)", "range(3)", "b'ab'", "bytearray(2)", "{1, 2}", "[xp.ones(2), xp.ones(2)]"),
    *("{}", "{'train': [], 'val': []}", "{'lr': 0.1, 'epochs': 3}", "{'w': xp.ones(2), 'step': 1}"),
    *("{'a': {'w': xp.ones(2)}}", "{(0, 1): xp.ones(2)}", "collections.OrderedDict(w=xp.ones(2))"),
    *("2**70", "Level.LOW", "decimal.Decimal('0.1')", "fractions.Fraction(1, 3)", "np.datetime64('2020-01-01')"),
    *("np.array(['a', 'b'])", "np.zeros(2, 'M8[s]')", "np.zeros(2, [('a', 'i4')])", "np.array([None, 1])"),
    *("np.ma.masked_less([1, 2, 3], 2)", "np.arange(3).view(Labelled)", "ViaArray()"),
]


@pytest.mark.parametrize("expression", THEMSELVES)
def test_what_is_not_a_plain_array_stays_itself(sh, expression):
    sh.run(KINDS, f"plain = {expression}", f"taken = {expression}", "%gpu keep taken")
    assert sh.run(f"%gpu declared = {expression}").endswith("created")
    sh.run(f"made = ws.declare('made', lambda: {expression})")
    assert sh.value("[(type(v), repr(v)) == (type(plain), repr(plain)) for v in (taken, declared, made)]") == [True] * 3
    assert sh.run(f"%gpu declared = {expression}").endswith("reused")


@pytest.mark.parametrize(
    ("module", "opening"),
    [
        ("numpy", "np.save('a.npy', np.arange(4)); stored = np.load('a.npy', mmap_mode='r')"),
        ("h5py", "import h5py; stored = h5py.File('a.h5', 'w').create_dataset('a', data=np.arange(4))"),
        ("zarr", "import zarr; stored = zarr.array(np.arange(4), store='a.zarr')"),
    ],
)
def test_an_array_in_a_file_is_read(sh, module, opening):
    require(module)
    sh.run(opening, "%gpu x = stored", "%gpu d = {'a': stored, 1: np.arange(4)}")
    assert sh.value("[(type(a) is xp.ndarray, a.tolist()) for a in (x, *d.values())]") == [(True, [0, 1, 2, 3])] * 3


def test_an_open_archive_is_read_as_a_flat_dict(sh):
    sh.run("np.savez('a.npz', a=np.arange(2))", "%gpu d = np.load('a.npz')")
    assert sh.value("(type(d) is dict, type(d['a']) is xp.ndarray, d['a'].tolist())") == (True, True, [0, 1])


def test_keeping_a_new_value_leaves_the_declaration_as_it_was(sh):
    lines = ["%gpu --keep losses = []", "%gpu --keep --object n = 1", "%gpu --keep best = 9.5"]
    sh.run(*lines, "losses = losses + [0.5]; n += 1; best = 0.3", "%gpu keep losses n", "%gpu keep --all", *lines)
    assert sh.value("(losses, n, type(n) is int, best, type(best) is float)") == ([0.5], 2, True, 0.3, True)


DECLARED = [
    "import jax.numpy as jnp, pandas as pd",
    "%gpu --keep losses = []",
    "%gpu --keep hist = {'train': [], 'val': []}",
    "%gpu --keep results = {}",
    "%gpu --keep model = mlp()",
    "%gpu --keep best = model.state_dict()",
    "%gpu --keep table = pd.DataFrame({'id': 2**53 + 1 + np.arange(2000), 'score': np.ones(2000)})",
    "%gpu --keep column = pd.Series([1.5, 2], index=['a', 'b'], name='s')",
    "%gpu --keep params = jnp.arange(2000.0)",
    "%gpu --keep masked = np.ma.masked_less(np.arange(2000), 2)",
]
WORK = """
opt = torch.optim.SGD(model.parameters(), 0.1)
losses.append(train(model, opt)[0]); hist['train'].append(1); results['a'] = xp.ones(2000); results['note'] = 'text'
masked[5] = np.ma.masked; table.loc[0, 'score'] = 7; table['flag'] = True
(t * 2).sum().backward(); t.data += t.grad
"""
PROBE = """(
    losses, hist, int(results['a'].sum()), results['note'], type(best).__name__, total(*best.values()),
    best['0.weight'].data_ptr() == model[0].weight.data_ptr(), str(mlp().load_state_dict(best)),
    table['id'].tolist()[:2], float(table['score'].sum()), list(table), column.to_dict(), column.name,
    float(params.at[0].set(5)[:3].sum()), int(masked.count()), t.tolist(), t.requires_grad, t.device == X.device,
)"""


@pytest.mark.slow
def test_kept_values_work_as_themselves_after_a_crash_and_from_a_dump(lab):
    for module in ("torch", "jax", "pandas"):
        require(module)
    k = lab.kernel(XLA_PYTHON_CLIENT_PREALLOCATE="false")
    k.run("internals.record_patiently()", SETUP, *DECLARED)
    k.run("t = same = torch.ones(2, device=DEVICE, requires_grad=True)", "%gpu keep t", WORK)
    assert k.value("t is same and total(*best.values()) == total(*model.parameters())")
    before = k.value(PROBE)
    assert len(before[0]) == 1 and before[1:5] == ({"train": [1], "val": []}, 2000, "text", "OrderedDict")
    assert before[6:11] == (
        True,
        "<All keys matched successfully>",
        [2**53 + 1, 2**53 + 2],
        2006,
        ["id", "score", "flag"],
    )
    assert before[11:] == ({"a": 1.5, "b": 2}, "s", 8, 1997, [3, 3], True, True)
    k.run(*DECLARED)
    assert k.value(PROBE) == before

    k.restart(crash=True)
    k.run(PRELUDE, SETUP, *DECLARED, "%gpu restore t")
    assert k.value(PROBE) == before

    k.run("%gpu dump --to saved", "%gpu free --all", "gc.collect()", "%gpu restore --from saved")
    assert k.value(PROBE) == before


IMPORTS = """
import collections, dataclasses, datetime, functools, pathlib, random, threading
from typing import Optional
from numpy import sqrt
@dataclasses.dataclass
class Config: rate: float; layers: list
def double(x): return 2 * x
@functools.cache
def cached(x): return x
"""
SESSION = """
n = 5; step = 1000; rate = 0.1; z = 1j; done = False; nothing = None; title = 'run 1'; raw = b'ab'; _own = 7
shape = (2, 3); empty = (); losses = [0.5, 0.25]; seen = {1, 2}; steps = range(3); options = {'a': 1}
counts = collections.Counter('aab'); config = Config(0.1, [1]); path = pathlib.Path('a'); day = datetime.date.max
scalar = np.float32(2); small = np.arange(3); large = np.arange(5000); words = np.array(['a', 'b'])
alone = xp.arange(5000); grid = xp.arange(5000); view = grid[::2]; weights = {'w': xp.ones(5000)}
twin = grid; same_config = config; same_losses = losses
"""
VARIABLES = re.findall(r"(\w+) = ", SESSION)
DESCRIBE = f"[(str(type(value)), repr(value)) for value in ({', '.join(VARIABLES)})]"


def test_keep_all_and_restore_bring_back_a_session(lab):
    assert len(VARIABLES) == 30
    k = lab.kernel()
    k.run("internals.record_patiently()", IMPORTS, SESSION)
    k.run("lock = threading.Lock(); pending = [(i for i in ())]", "with open('log', 'w') as log: pass")
    before = k.value(DESCRIBE)
    kept, *skipped, left = k.run("%gpu keep --all").splitlines()
    assert kept.startswith("kept 30 variables (") and kept.endswith(" and 20 more")
    assert [line.partition(", which")[0] for line in skipped] == [
        "skipped lock: lock is a lock",
        "skipped pending: pending[0] is a generator",
        "skipped log: log is a TextIOWrapper",
    ]
    assert left.startswith("functions and classes are left to their cells") and not re.search(r"\b(ws|xp)\b", left)
    assert sorted(k.value("list(ws)")) == sorted(VARIABLES) and k.value(DESCRIBE) == before

    k.restart()
    k.run(PRELUDE, IMPORTS, "%gpu restore")
    assert k.value(DESCRIBE) == before
    k.run("view[1] = -1")
    assert k.value("int(grid[2]) == -1 and twin is grid and same_config is config and same_losses is losses")


def test_keep_all_keeps_the_present_values_each_time(lab):
    k = lab.kernel()
    k.run("step, rate, name, losses, best = 0, 0.1, 'a', [], None", "%gpu keep --all")
    said = k.run("step += 1; name = 'b'; losses.append(1); best = xp.ones(2)")
    assert len(said.splitlines()) == 1 and "%gpu keep --all keeps the new ones" in said
    assert k.run("%gpu keep --all") == k.run("%gpu keep --all")
    assert "take the place of earlier kept values: best" in k.run("best = best * 1", "%gpu keep --all")
    k.restart(crash=True)
    k.run(PRELUDE, "rate, name = 0.1, 'c'")
    said = k.run("%gpu keep --all")
    assert said.startswith("kept 1 variable (0 B): rate\nskipped name: an earlier one is waiting.")
    k.run("%gpu restore", "%gpu restore name")
    assert k.value("(step, rate, name, losses, best.tolist())") == (1, 0.1, "b", [1], [1, 1])


def test_keep_all_does_not_give_up_kept_data_for_a_number_or_none(sh):
    sh.run(
        "%gpu --keep x = xp.zeros(9)", "%gpu --keep y = xp.zeros(9)", "x += 1; y += 2", "x = None\nfor y in [3]: pass"
    )
    said = sh.run("%gpu keep --all")
    assert "skipped x: it would replace the data" in said and "skipped y: it would replace the data" in said
    assert sh.value("int(ws['x'][0]), int(ws['y'][0])") == (1, 2)


def test_entries_that_hold_the_same_number_or_none_are_not_taken_for_each_other(sh):
    sh.run("n = m = 5; a = b = None", "%gpu keep --all", "del a", "%gpu free n a")
    assert sh.value("(sorted(ws), m, b, 'n' in globals())") == (["b", "m"], 5, None, False)
    assert sh.run("%gpu n = xp.zeros(m)").endswith("created") and sh.run("%gpu n = xp.zeros(m)").endswith("reused")
    assert "rebuilt (m changed)" in sh.run("m = 6", "%gpu n = xp.zeros(m)")
    sh.run("%gpu checkpoint", "m = 7", "%gpu rollback", "%gpu why", "%gpu ls")
    assert sh.value("(m, b)") == (6, None)
    sh.run("%gpu unkeep m b", "del m, b")
    assert sh.value("list(ws)") == ["n"]


def test_keep_all_leaves_each_variable_the_very_object_that_others_hold(sh):
    require("pandas")
    sh.run("import pandas as pd", "table = pd.DataFrame({'a': np.arange(5000)}); tables = {'t': table}")
    sh.run("pair = (xp.ones(5000), 1); a = xp.ones(5000)\ndef read(a=a): return a", "ids = id(table), id(pair)")
    sh.run("%gpu keep --all")
    assert sh.value("(tables['t'] is table, read() is a, ids == (id(table), id(pair)))") == (True, True, True)


def test_keep_all_says_little_of_many_variables(sh):
    sh.run("import threading", "globals().update({f'v{n}': [n] if n % 3 else threading.Lock() for n in range(300)})")
    said = sh.run("%gpu keep --all")
    assert said.startswith("kept 200 variables") and len(said.splitlines()) == 23
    assert all(f"v{n}" in said for n in range(0, 300, 3))


def test_an_entry_that_the_last_release_converted_stays_an_array_until_it_is_rebuilt(lab, released):
    lines = ["%gpu --keep listed = [1, n]", "%gpu --keep hist = {'train': [n], 'val': [3]}", "%gpu --keep edited = [n]"]
    old = lab.kernel(GPUWS_WORKSPACE="w", **released(LAST))
    old.run("n = 2", *lines, "edited += 5")
    old.stop(now=False)
    k = lab.kernel(GPUWS_WORKSPACE="w")
    k.run("n = 2")
    assert all("reattached" in k.run(line) for line in lines) and all("reused" in k.run(line) for line in lines)
    found = k.value("[(type(a) is xp.ndarray, a.tolist()) for a in (listed, hist['train'], edited)]")
    assert found == [(True, [1, 2]), (True, [2]), (True, [7])]
    assert "rebuilt (n changed)" in k.run("n = 4", lines[0])
    assert k.value("(type(listed) is list, listed)") == (True, [1, 4])


def test_a_state_dict_follows_its_model_until_that_has_other_memory(sh):
    require("torch")
    lines = ["%gpu best = model.state_dict()", "%gpu copied = copy.deepcopy(model.state_dict())"]
    sh.run(
        SETUP, "import copy", "%gpu model = mlp()", *lines, "train(model, torch.optim.SGD(model.parameters(), 0.1));"
    )
    assert "reused" in sh.run(lines[0]) and "rebuilt" in sh.run(lines[1])
    assert "rebuilt" in sh.run("model.double();", lines[0])
    assert sh.value("best['0.weight'].data_ptr() == model[0].weight.data_ptr()")
