"""Declarations that draw random numbers, and the libraries' defaults that shape results."""

from typing import NamedTuple

import pytest
from harness import PRELUDE, require


class Source(NamedTuple):
    library: str
    seed: str  # A statement, with {} for the seed.
    draw: str  # An expression for a few numbers.
    is_variable: bool = False


CUDA_GENERATOR = "rng = torch.Generator('cuda').manual_seed({})"
ON_THE_HOST = {
    "python": Source("random", "random.seed({})", "np.array([random.gauss(0, 1) for _ in range(3)])"),
    "python variable": Source("random", "rng = random.Random({})", "np.array([rng.random(), rng.random()])", True),
    "numpy": Source("numpy", "np.random.seed({})", "np.random.randn(3)"),
    "numpy, many": Source("numpy", "np.random.seed({})", "np.random.rand(5000)[-3:]"),
    "numpy variable": Source("numpy", "rng = np.random.default_rng({})", "rng.random(3)", True),
    "numpy spawning": Source("numpy", "rng = np.random.default_rng({})", "rng.spawn(1)[0].random(3)", True),
    "numpy legacy variable": Source("numpy", "rng = np.random.RandomState({})", "rng.randn(3)", True),
    "numpy in a dict": Source("numpy", "own = dict(a=np.random.default_rng({}))", "own['a'].random(3)", True),
    "xp": Source("numpy", "xp.random.seed({})", "xp.random.rand(3) + xp.random.randn(3)"),
    "torch": Source("torch", "torch.manual_seed({})", "torch.randn(3)"),
    "torch variable": Source("torch", "rng = torch.Generator().manual_seed({})", "torch.rand(3, generator=rng)", True),
}
ON_THE_DEVICE = {
    "cupy, many": Source("cupy", "cupy.random.seed({})", "cupy.random.randn(9_000_001, dtype='f4')[-3:]"),
    "cupy kernels": Source("cupy", "cupy.random.seed({})", "cupy.random.gamma(2, size=3) + cupy.random.permutation(3)"),
    "cupy legacy variable": Source("cupy", "rng = cupy.random.RandomState({})", "rng.rand(3)", True),
    "cupy variable": Source("cupy", "rng = cupy.random.default_rng({})", "rng.random(3)", True),
    "torch.cuda": Source("torch", "torch.manual_seed({})", "torch.randn(3, device='cuda')"),
    "torch.cuda variable": Source("torch", CUDA_GENERATOR, "torch.rand(3, device='cuda', generator=rng)", True),
}
EARLIER_DRAW = "reused (keeps its earlier random numbers)"


def status(line):
    return line.splitlines()[-1].split("  ")[-1]


@pytest.fixture(params=[*ON_THE_HOST, *(pytest.param(name, marks=pytest.mark.gpu) for name in ON_THE_DEVICE)])
def source(request, sh):
    source = (ON_THE_HOST | ON_THE_DEVICE)[request.param]
    require(source.library)
    sh.run(f"import {source.library}")
    return source


def run_all(runner, source, seed=0):
    """Returns the statuses and the values."""
    runner.run(source.seed.format(seed) + ";")
    statuses = [status(runner.run(f"%gpu --keep {name} = {source.draw}")) for name in ("train", "test")]
    runner.run(f"held_out = {source.draw}")
    return statuses, runner.value("[a.tolist() for a in (train, test, held_out)]")


def test_a_second_run_all_gives_what_the_first_did(sh, source):
    _, first = run_all(sh, source)
    statuses, second = run_all(sh, source)
    # The state of that generator is too large to record, so only drawing again can move it on.
    assert second == first and (statuses == ["reused"] * 2 or source == ON_THE_DEVICE["cupy variable"])
    assert len(set(map(tuple, first))) == 3


def test_declaring_changes_no_draw(sh, source):
    _, declared = run_all(sh, source)
    sh.run(source.seed.format(0) + ";")
    assert declared == [sh.value(f"({source.draw}).tolist()") for _ in range(3)]


def test_running_the_line_again_reuses_the_draw(sh, source):
    declaration = f"%gpu x = {source.draw}"
    sh.run(source.seed.format(0) + ";", declaration)
    first = sh.value("x.tolist()")
    assert [status(sh.run(f"{source.draw};", declaration)) for _ in range(2)] == [EARLIER_DRAW] * 2
    assert sh.value("x.tolist()") == first


def test_a_draw_that_is_taken_out_above_gives_the_numbers_of_a_clean_run(sh, source):
    seed, declaration = source.seed.format(0) + ";", f"%gpu x = {source.draw}"
    sh.run(seed, f"{source.draw};", declaration)
    assert "would draw other numbers" in sh.run(seed, declaration)
    ours = sh.value(f"[x.tolist(), ({source.draw}).tolist()]")
    sh.run(seed)
    assert ours == [sh.value(f"({source.draw}).tolist()") for _ in range(2)]


def test_an_earlier_draw_with_work_in_it_is_kept_and_is_never_drawn_again(sh, source):
    seed, declaration = source.seed.format(0) + ";", f"%gpu --keep x = {source.draw}"
    sh.run(seed, f"{source.draw};", declaration, "first = x.tolist(); x += 1")
    later = []
    for _ in range(2):  # The generator now stands one draw before the entry's.
        assert sh.run(seed, declaration).endswith(EARLIER_DRAW.removeprefix("reused"))
        later.append([sh.value(f"({source.draw}).tolist()") for _ in range(3)])
    assert later[0] == later[1] and sh.value("first") not in later[0]


def test_another_seed_rebuilds_or_asks(sh, source):
    _, first = run_all(sh, source)
    statuses, second = run_all(sh, source, seed=1)
    assert all(each.startswith("rebuilt (the seed of ") for each in statuses) and second[0] != first[0]
    assert run_all(sh, source)[1] == first
    sh.run("train += 1", source.seed.format(2) + ";")
    assert "the seed of" in sh.refusal(f"%gpu --keep train = {source.draw}")
    sh.run("%gpu restore train", f"%gpu --keep train = {source.draw}")
    assert run_all(sh, source, seed=2)[0][0].startswith("reused (modified")


@pytest.mark.parametrize("cell", ["# The seed is above.", "seed = 3", "np.random.default_rng(seed=1);"])
def test_a_cell_that_only_speaks_of_a_seed_sets_none(sh, cell):
    assert status(sh.run("np.random.seed(0)", *[f"{cell}\n%gpu x = np.random.rand(3)"] * 2)) == EARLIER_DRAW


@pytest.mark.parametrize(
    "above",
    [
        ["np.random.seed({}); np.random.rand(5000);"],
        ["start(); np.random.rand({});"],
        ["from numpy.random import seed", "seed(0); np.random.rand({});"],
        ["starts[0]()", "np.random.rand({});"],
        ["%gpu y = (np.random.seed(0), np.random.rand({}))[1]"],
    ],
    ids=["hidden by draws", "in a function", "imported by name", "in no code that is seen", "in a declaration"],
)
def test_seeding_is_noticed_however_it_is_done(sh, above):
    sh.run("def start(): np.random.seed(0)\nstarts = [start]", "np.random.seed(1)", "start(); np.random.rand();")
    for n in (3, 6):
        sh.run(*(cell.format(n) for cell in above), "%gpu x = np.random.rand(3)")
    sh.run(*(cell.format(6) for cell in above))
    assert sh.value("x.tolist() == np.random.rand(3).tolist()")


HIDDEN_SEEDS = {
    "numpy": ("np.random.seed({}); junk = np.random.rand(5000)", "np.random.rand(3)"),
    "python": ("random.seed({}); junk = random.sample(range(5000), 5000)", "np.array([random.random()])"),
    "in a declaration": ("%gpu junk = (np.random.seed({}), np.random.rand(5000))[1]", "np.random.rand(3)"),
    "numpy variable": ("rng = np.random.RandomState({}); junk = rng.rand(5000)", "rng.rand(3)"),
    "python variable": ("rng = random.Random({}); junk = rng.sample(range(5000), 5000)", "np.array([rng.random()])"),
    "text": ("rng = random.Random('seed {}')", "np.array([rng.random()])"),
}


@pytest.mark.parametrize("how", HIDDEN_SEEDS)
def test_another_seed_rebuilds_although_draws_have_hidden_it(sh, how):
    above, draw = HIDDEN_SEEDS[how]
    line = f"%gpu x = {draw}"
    sh.run("import random", above.format(0), line)
    assert status(sh.run(above.format(0), line)) == "reused"
    assert status(sh.run(line)) == EARLIER_DRAW
    assert status(sh.run(above.format(1), line)).startswith("rebuilt")
    sh.run(above.format(1))
    assert sh.value(f"x.tolist() == ({draw}).tolist()")


@pytest.mark.parametrize("how", ["numpy", "python", "in a declaration"])
def test_work_is_asked_about_another_seed_although_draws_have_hidden_it(sh, how):
    above, draw = HIDDEN_SEEDS[how]
    line = f"%gpu --keep x = {draw}"
    sh.run("import random", above.format(0), line, "x += 1")
    assert "reused" in sh.run(above.format(0), f"junk = {draw}", line)
    sh.run(above.format(1))
    assert "the seed of" in sh.refusal(line)
    assert sh.value("[type(f).__name__ for f in (random.seed, random.setstate)]") == ["method"] * 2


def test_seeding_one_generator_leaves_the_draws_of_another_alone(lab):
    kernel = lab.kernel()  # Its Python generator has never been seeded.
    kernel.run("import random\ndef seed_numpy(n): np.random.seed(n)")
    cells = "%gpu x = np.array([random.random()])", "%%gpu resume r\ny = random.random()"
    kernel.run(*cells)
    first = kernel.value("x.tolist(), y")
    for top in "np.random.seed(0); junk = random.random()", "seed_numpy(0)":
        kernel.run(top, *cells)
        assert kernel.value("x.tolist(), y") == first


@pytest.mark.parametrize("how", ["numpy", "python"])
def test_a_hidden_seed_from_before_the_extension_was_loaded_counts(lab, how):
    above, line = f"import numpy as np, random; {HIDDEN_SEEDS[how][0]}", f"%gpu --keep x = {HIDDEN_SEEDS[how][1]}"
    kernel = lab.kernel()
    kernel.run(above.format(0), line)
    kernel.restart()
    assert status(kernel.run(above.format(1), PRELUDE, line)).startswith("rebuilt")
    assert status(kernel.run("%reload_ext gpuws", line)) == EARLIER_DRAW


@pytest.mark.parametrize(("own_seed", "word"), [("pass", "rebuilt"), ("np.random.seed(5)", "reused")])
def test_a_draw_that_is_taken_back_depends_on_the_seed_unless_it_set_its_own(sh, own_seed, word):
    sh.run(
        f"def draw(): at = np.random.get_state(); {own_seed}; x = np.random.rand(3); np.random.set_state(at); return x"
    )
    sh.run("np.random.seed(0)", line := "%gpu x = draw()")
    assert "reused" in sh.run(line) and word in sh.run("np.random.seed(1)", line)
    assert sh.value("x.tolist() == draw().tolist()")


def test_a_seed_that_is_set_later_rebuilds_only_what_no_work_rests_on(lab):
    cell = "\n".join(f"%gpu --keep {name} = np.random.rand(3)" for name in ("trained", "data", "loose"))
    kernel = lab.kernel()
    kernel.run(cell, "%gpu --keep model = data * 2", "trained += 1; model += 1; np.random.seed(42)")
    said = list(map(status, kernel.run(cell, "np.random.seed(42)", cell).splitlines()))
    assert said[0].startswith("reused (modified") and said[1] == EARLIER_DRAW
    assert kernel.run("%gpu --keep model = data * 2").endswith("reused (modified since it was declared)")
    kernel.restart()
    kernel.run(PRELUDE, "%gpu free --all", "%gpu x = np.random.rand(3)")
    assert (
        status(kernel.run("np.random.seed(0)", "%gpu x = np.random.rand(3)")) == "rebuilt (numpy.random now has a seed)"
    )
    assert kernel.value("x.tolist() == np.random.RandomState(0).rand(3).tolist()")


def test_a_checkpoint_changes_no_draw_and_a_rollback_repeats_them(sh, source):
    if source.is_variable:
        pytest.skip("a checkpoint has only the global generators")
    start, draw = f"{source.seed.format(0)}\n{source.draw};", f"({source.draw}).tolist()"
    sh.run("%gpu --keep x = xp.zeros(3)", start)
    plain = [sh.value(draw) for _ in range(2)]
    sh.run(start, "%gpu checkpoint")
    assert [sh.value(draw) for _ in range(2)] == plain
    assert "not put back" not in sh.run("%gpu rollback") and [sh.value(draw) for _ in range(2)] == plain


@pytest.mark.gpu
def test_a_rollback_says_when_cupys_generator_has_drawn_too_often_to_be_put_back(sh):
    sh.run("%gpu --keep x = xp.zeros(3)", "xp.random.seed(0)\nfor _ in range(2001): xp.random.rand(2)")
    assert "not put back" not in sh.run("%gpu checkpoint", "%gpu rollback")
    assert "the generator of cupy.random:0 was not put back" in sh.run("xp.random.rand(2);", "%gpu rollback")


@pytest.mark.parametrize("name", ["python", "numpy", "xp", "torch"])
def test_a_declaration_that_seeds_for_itself_is_simply_reused(sh, name):
    source = ON_THE_HOST[name]
    require(source.library)
    sh.run(f"import {source.library}\ndef make():\n    {source.seed.format(5)}\n    return {source.draw}")
    runs = [(status(sh.run("%gpu x = make()")), sh.value(f"({source.draw}).tolist()")) for _ in range(2)]
    assert runs[1] == ("reused", runs[0][1])


def test_a_declaration_that_draws_nothing_leaves_the_generators_alone(sh):
    sh.run("np.random.seed(0)", "%gpu x = np.random.default_rng(1).random(2)", "np.random.seed(1)")
    assert status(sh.run("%gpu x = np.random.default_rng(1).random(2)")) == "reused"
    assert sh.value("np.random.rand() == np.random.RandomState(1).rand()")


def test_a_generator_that_is_only_copied_counts_by_its_seed(sh):
    declaration = "%gpu x = copy.deepcopy(rng).random(2)"
    sh.run("import copy; rng = np.random.default_rng(0)", declaration)
    assert status(sh.run("rng = np.random.default_rng(0)", declaration)) == "reused"
    assert status(sh.run("rng = np.random.default_rng(1)", declaration)) == "rebuilt (the seed of rng changed)"


def test_a_generators_state_that_is_only_read_counts_by_its_seed(sh):
    sh.run("np.random.seed(0)", line := "%gpu x = np.random.get_state()[1][:2]")
    assert "reused" in sh.run("np.random.seed(0)", line) and "rebuilt" in sh.run("np.random.seed(1)", line)
    assert sh.value("x.tolist() == np.random.get_state()[1][:2].tolist()")


def test_several_names_move_the_generator_once(sh):
    cell = "np.random.seed(0)\n%gpu a, b = np.random.rand(2, 3);\nprint(np.random.rand())"
    assert sh.run(cell) == sh.run(cell)


@pytest.mark.parametrize("name", ["numpy variable", "xp", pytest.param("torch.cuda", marks=pytest.mark.gpu)])
def test_draws_are_remembered_over_a_restart(lab, name):
    source, kernel = (ON_THE_HOST | ON_THE_DEVICE)[name], lab.kernel()
    require(source.library)
    kernel.run(f"import {source.library}")
    _, first = run_all(kernel, source)
    kernel.restart()
    kernel.run(PRELUDE, f"import {source.library}")
    assert run_all(kernel, source) == (["reattached"] * 2, first)


def test_pytorchs_default_dtype_rebuilds_only_what_may_use_pytorch(sh):
    require("torch")
    cell = "%gpu t = make()\n%gpu a = np.ones(2)"
    sh.run("import torch\ndef make(): return torch.ones(2)", cell)
    try:
        statuses = list(map(status, sh.run("torch.set_default_dtype(torch.float64)", cell).splitlines()))
        assert statuses == ["rebuilt (PyTorch's default dtype changed)", "reused"]
        assert sh.value("str(t.dtype)") == "torch.float64" and sh.run(cell).count("reused") == 2
    finally:
        sh.run("torch.set_default_dtype(torch.float32)")
