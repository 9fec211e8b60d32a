"""Comparing what a declaration reads by its contents."""

import pytest
from harness import require

pytestmark = pytest.mark.xdist_group("frameworks")

PRELUDE = """
import copy, threading
class Box:
    def __init__(self, **attributes): vars(self).update(attributes)
def anything(*values): return xp.ones(2)
"""
DECLARATION = "%gpu x = anything(v)"
MODEL = "import torch; torch.manual_seed(0); v = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout())"
TABLE = "import pandas; v = pandas.DataFrame({'x': np.arange(500.0), 'text': ['a'] * 500})"
MATRIX = "import scipy.sparse; v = scipy.sparse.random(50, 50, 0.2, 'csr', random_state=0)"


def status(text):
    return text.splitlines()[-1].split("  ")[-1]


@pytest.mark.parametrize(
    ("library", "setup", "edit"),
    [
        ("numpy", "v = Box(n=1)", "v.n = 2"),
        ("numpy", "v = Box(rows=[Box(a=xp.zeros(999))])", "v.rows[0].a[500] = 1"),
        ("numpy", "v = {'n': 1, 'box': Box(tags={'a', 'b'})}", "v['box'].tags.add('c')"),
        ("numpy", "v = Box(activation=np.sin)", "v.activation = np.cos"),
        ("numpy", "def of(n): return lambda: n\nv = Box(f=of([1]))", "v.f().append(2)"),
        ("numpy", "v = np.array([Box(n=1), 'text'])", "v[0].n = 2"),
        ("pandas", TABLE, "v.loc[3, 'x'] = 0"),
        ("pandas", TABLE, "v.loc[3, 'text'] = 'b'"),
        ("scipy", MATRIX, "v.data[0] = 7"),
        ("torch", MODEL, "v[0].weight.data[0, 0] = 7"),
        ("torch", MODEL, "v.eval();"),
    ],
)
def test_an_edit_in_place_rebuilds_and_an_equal_copy_does_not(sh, library, setup, edit):
    require(library)
    sh.run(PRELUDE, setup, DECLARATION)
    assert status(sh.run("v = copy.deepcopy(v)", DECLARATION)) == "reused"
    assert status(sh.run(setup, DECLARATION)) == "reused"
    assert status(sh.run(edit, DECLARATION)) == "rebuilt (v changed)"
    assert status(sh.run(DECLARATION)) == "reused"


def test_an_object_that_cannot_be_taken_apart_spoils_nothing_beside_it(sh):
    sh.run(
        PRELUDE, "class Other(Box): pass\nshared = [1]; v = [Other(a=shared, guard=threading.Lock()), Box(a=shared)]"
    )
    assert status(sh.run(DECLARATION, DECLARATION)) == "rebuilt (v cannot be compared)"
    assert status(sh.run("shared.append(2)", DECLARATION)) == "rebuilt (v changed)"


def test_a_model_with_a_hook_that_cannot_be_pickled_is_compared_as_far_as_it_can_be(sh):
    require("torch")
    sh.run(PRELUDE, MODEL, "def hook(lock): return lambda *_: lock and None")
    sh.run("v.register_forward_hook(hook(threading.Lock()));", DECLARATION)
    assert status(sh.run(DECLARATION)) == "rebuilt (v cannot be compared)"
    assert status(sh.run("v[0].bias.data += 1", DECLARATION)) == "rebuilt (v changed)"


def test_code_that_an_object_holds_is_followed(sh):
    sh.run(PRELUDE, "n = 1\nclass Inner:\n    def __call__(self): return n\nv = Box(inner=Inner(), f=lambda: m)\nm = 1")
    sh.run(DECLARATION)
    assert status(sh.run("n = 2", DECLARATION)) == "rebuilt (n changed)"
    assert status(sh.run("m = 2", DECLARATION)) == "rebuilt (m changed)"
    assert status(sh.run("v.f = lambda: m + 1", DECLARATION)) == "rebuilt (v changed)"


def test_comparing_runs_only_pickling_methods(sh):
    names = ["__eq__", "__len__", "__iter__", "__repr__", "__bool__", "__getattr__", "__call__"]
    methods = "".join(f"\n    def {name}(self, *_): ran.append('{name}')" for name in names)
    sh.run(PRELUDE, f"ran = []\nclass Loud:{methods}\n    __hash__ = object.__hash__")
    sh.run("v = [Loud(), Loud(), {Loud()}, Box(inner=Loud())]", DECLARATION)
    assert status(sh.run(DECLARATION)) == "reused" and sh.value("ran") == []


def test_a_generator_inside_an_object_is_judged_by_its_draws(sh):
    cell = "v = Box(rng=np.random.default_rng({}))\n%gpu x = anything(v) * (lambda box: box.rng.random(2))(v).sum()"
    assert status(sh.run(PRELUDE, cell.format(0), cell.format(0))) == "reused"
    assert status(sh.run(cell.format(1))) == "rebuilt (the seed of generator 1 in v changed)"


GRID = """
cells = {(i, j): {'at': [i, j]} for i in range(30) for j in range(30)}
for (i, j), cell in cells.items():
    cell['near'] = [cells[at] for at in [(i - 1, j), (i + 1, j), (i, j - 1), (i, j + 1)] if at in cells]
v = cells[0, 0]
"""
TREE = """
nodes = [Box(parent=None, children=[])]
for number in range(1, 5000):
    nodes.append(Box(parent=nodes[number // 2], children=[]))
    nodes[number // 2].children.append(nodes[-1])
v = nodes[-1]
"""
VOCABULARY = "words = {str(n): [n] for n in range(20_000)}; v = [{'id': n, 'words': words} for n in range(20_000)]"
CHAIN = "v = last = []\nfor _ in range(5000): last.append(last := [])"


@pytest.mark.parametrize(
    ("setup", "edit"),
    [
        (GRID, "cells[29, 29]['at'] = 0"),
        (TREE, "nodes[3333].mark = 1"),
        (VOCABULARY, "words['77'][0] = 0"),
        (CHAIN, "last.append(1)"),
    ],
    ids=["grid", "parent links", "shared vocabulary", "chain"],
)
def test_a_tangled_input_is_read_to_its_end(sh, setup, edit):
    """None of these would finish if an object were visited once for each way to it."""
    assert status(sh.run(PRELUDE, setup, DECLARATION, setup, DECLARATION)) == "reused"
    assert status(sh.run(edit, DECLARATION)) == "rebuilt (v changed)"


@pytest.mark.parametrize(
    ("expression", "reads_elements"),
    [
        ("{k: xp.zeros_like(a) for k, a in w.items()}", False),
        ("{k: xp.zeros_like(w[k]) for k in w}", False),
        ("{k: xp.zeros(w[k].shape) for k in w.keys()}", False),
        ("[sum(a.size + len(a) for a in w.values() if a.ndim)]", False),
        ("{k: xp.zeros_like(a) + a for k, a in w.items()}", True),
        ("{k: xp.zeros_like(a) for k, a in w.items() if a.any()}", True),
        ("{k: xp.zeros_like(w[k]) + w[k] for k in w}", True),
        ("[float(size(a)) for a in w.values()]", True),
    ],
)
def test_a_comprehension_that_reads_only_shapes_outlasts_training(sh, expression, reads_elements):
    declaration = f"%gpu x = {expression}"
    sh.run("def size(a): return a.sum()\nw = {'a': xp.ones(3), 'b': xp.ones(4)}", declaration)
    assert status(sh.run("w['a'] += 1", declaration)) == ("rebuilt (w changed)" if reads_elements else "reused")
    assert status(sh.run("w['b'] = xp.ones(5)", declaration)) == "rebuilt (w changed)"


def test_so_does_one_over_the_parameters_of_a_model(sh):
    require("torch")
    declaration = "%gpu x = {name: torch.zeros_like(p) for name, p in v.named_parameters() if p.requires_grad}"
    assert status(sh.run(MODEL, declaration, "v[0].weight.data += 1", declaration)) == "reused"
    assert status(sh.run("v[0].bias.requires_grad = False", declaration)) == "rebuilt (v changed)"


@pytest.mark.parametrize("form", ["%gpu x = {}", "%%gpu build x\nx = {}", "def f(): return {}\n%gpu x = f()"])
def test_a_sum_of_400_terms(sh, form):
    cell = form.format(" + ".join(["a"] + ["n"] * 399))
    assert status(sh.run("a = xp.ones(1); n = 1", cell, cell)) == "reused" and sh.value("x.tolist()") == [400]
    assert status(sh.run("a += 1", cell)) == "rebuilt (a changed)"


def test_a_chain_of_200_functions(sh):
    chain = "".join(f"def f{number + 1}(): return f{number}()\n" for number in range(200))
    sh.run(f"n = 1\ndef f0(): return xp.ones(n)\n{chain}", "%gpu x = f200()")
    assert status(sh.run("%gpu x = f200()")) == "reused"
    assert status(sh.run("n = 2", "%gpu x = f200()")) == "rebuilt (n changed)"


def test_of_a_class_whose_instances_are_held_only_construction_counts(sh):
    source = "class Net:\n def __init__(self): self.reset()\n def reset(self): return {}\n def forward(self): return {}"
    assert status(sh.run(source.format(1, 1), "%gpu x = Net()", source.format(1, 2), "%gpu x = Net()")) == "reused"
    assert status(sh.run(source.format(2, 2), "%gpu x = Net()")) == "rebuilt (Net changed)"


def test_an_index_that_is_a_global_here_and_a_local_there(sh):
    line = "%gpu x = a[i] + total()"
    sh.run("a = xp.ones(9); i = 0\ndef total(): return sum(a[i] for i in range(9))", line)
    assert status(sh.run(line)) == "reused"
    assert status(sh.run("a[5] = 0", line)) == "rebuilt (a changed)"


def test_a_name_that_falls_back_on_a_builtin_has_changed(sh):
    sh.run("def abs(n): return n", "%gpu x = abs(-1)", "del abs", "%gpu x = abs(-1)")
    assert sh.value("int(x)") == 1


@pytest.mark.parametrize("base", ["typing.NamedTuple", "msgspec.Struct"])
def test_the_defaults_of_a_record_count(sh, base):
    source, line = f"import msgspec, typing\nclass Config({base}):\n    n: int = {{}}", "%gpu x = xp.ones(Config().n)"
    assert status(sh.run(source.format(1), line, source.format(1), line)) == "reused"
    assert status(sh.run(source.format(2), line)) == "rebuilt (Config changed)"


def test_an_edit_to_an_unused_method_of_an_annotated_class_is_no_change(sh):
    source = "class Net:\n    n: int = 2\n    def make(self) -> int: return self.n\n    def other(self): return {}"
    line = "%gpu x = Net().make()"
    assert status(sh.run(source.format(1), line, source.format(2), line)) == "reused"
