"""Code that seeds a global generator, and also saves its state and puts that back, in many orders."""

import pytest
from harness import require

# How to seed, draw, read the state and set it.
CALLS = {
    "random": "random.seed, random.random, random.getstate, random.setstate",
    "numpy": "numpy.random.seed, numpy.random.rand, numpy.random.get_state, numpy.random.set_state",
    "torch": "torch.manual_seed, lambda: torch.rand(1).item(), torch.get_rng_state, torch.set_rng_state",
}
# s and S set two seeds, and d draws. [ saves the state, ] puts it back, and ! does so but holds on to it.
FOLLOW = """
def follow(steps):
    seed, draw, get_state, set_state = {calls}
    drawn, states = [], []
    for step in steps:
        if step in "sS": seed(int(step == "S"))
        if step == "d": drawn.append(draw())
        if step == "[": states.append(get_state())
        if step in "]!": set_state(states.pop() if step == "]" else states[-1])
    return drawn
"""
ORDERS = ["[d]", "[sd]", "s[d]", "S[d]", "[d]s", "[d]Sd", "s[d!d]", "[s[d]d]", "[d][sd]", "[s[d]", "[s[!]"]
ABOVE = ["s", "s", "S", "Sd", "sd", "s"]  # As edited between one Run All and the next.


@pytest.mark.parametrize("line", ["%gpu x = follow({!r})", "%%gpu resume drawing\nx = follow({!r})"])
@pytest.mark.parametrize("library", CALLS)
def test_run_all_draws_what_plain_python_does(sh, library, line):
    require(library)
    sh.run(f"import {library}", FOLLOW.format(calls=CALLS[library]))
    for steps in ORDERS:
        sh.run("%gpu free --all")
        for above in ABOVE:
            expected = sh.value(f"follow({above!r}), follow({steps!r}), follow('d')")[1:]
            sh.run(f"follow({above!r});", line.format(steps))
            assert sh.value("x, follow('d')") == expected, (steps, above)


@pytest.mark.parametrize("steps", ["[sd]", "s[d]"])
def test_what_seeds_before_it_draws_does_not_depend_on_the_seed_above(sh, steps):
    sh.run("import random", FOLLOW.format(calls=CALLS["random"]), "random.seed(0)", f"%gpu x = follow({steps!r})")
    assert sh.run("random.seed(1)", f"%gpu x = follow({steps!r})").endswith("reused")
