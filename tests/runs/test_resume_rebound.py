"""What a run changes is its own, although a name has come to hold something else, or the run has let go of it."""

import pytest

DEFINITIONS = """
import cuts, types
class Model:
    def __init__(self): self.w, self.steps = xp.zeros(4), 0
    def learn(self, rate): self.w += rate; self.steps += 1
"""
ARRAY, OBJECT = "x = xp.zeros(4)", "x = Model()"
# The declaration, the cell between it and the run, a step, the cell after the run, and the result.
CASES = {
    "a view": (ARRAY, "x = x.reshape(2, 2)", "x += rate", "", "x.sum()"),
    "a part": (OBJECT, "x = x.w", "x += rate", "", "x.sum()"),
    "a wrapper": (OBJECT, "x = types.SimpleNamespace(inner=x)", "x.inner.learn(rate)", "", "x.inner.w * x.inner.steps"),
    "another name": (OBJECT, "y = x; del x", "y.learn(rate)", "", "y.w * y.steps"),
    "wrapped afterwards": (OBJECT, "", "x.learn(rate)", "x = [x]", "x[0].w * x[0].steps"),
    "deleted afterwards": (OBJECT, "", "x.learn(rate)", "y = x.w * x.steps; del x", "y"),
    "replaced afterwards": (ARRAY, "", "x += rate", "x = x * 2", "x"),
}


def cells_of(case, flag="--keep", rate=1):
    declaration, between, step, after, _ = CASES[case]
    run = f"%%gpu resume learning\nfor _ in range(6):\n    tick(); {step}"
    return DEFINITIONS, f"%gpu {flag} {declaration}", f"{between}\nrate = {rate}", run, after


def numbers(shell, case, cells, plan=""):
    """The result, and the steps that were taken for it."""
    shell.run(f"import cuts; cuts.plan({plan})")
    said = "".join(shell.run(cell) for cell in cells)
    assert "since the run is set aside" not in said
    return shell.value(f"({CASES[case][-1]}).tolist(), cuts.tick.count")


def plainly(shell, case, rate):
    cells = [cell.removeprefix("%%gpu resume learning\n") for cell in cells_of(case, "", rate)]
    return numbers(shell, case, [cell.removeprefix("%gpu  ") for cell in cells])[0]


@pytest.mark.parametrize("flag", ["--keep", ""])
@pytest.mark.parametrize("case", CASES)
def test_run_all_does_no_work_twice_and_starts_over_from_the_declared_value(sh, case, flag):
    first, second = plainly(sh, case, 1), plainly(sh, case, 2)
    for rate, expected in (1, (first, 6)), (1, (first, 0)), (1, (first, 0)), (2, (second, 6)), (1, (first, 0)):
        assert numbers(sh, case, cells_of(case, flag, rate)) == expected


@pytest.mark.parametrize(("case", "flag"), [*((case, "--keep") for case in CASES), ("a wrapper", "")])
def test_a_killed_run_goes_on(forked, case, flag):
    expected, cells = plainly(forked, case, 1), cells_of(case, flag)
    forked.run(*cells[:3], "cuts.plan(True, 4, 'kill')")
    forked.crash_in(cells[3])
    assert numbers(forked, case, cells) == (expected, 3)
    forked.restart(crash=True)
    assert numbers(forked, case, cells) == (expected, 0)


def test_starting_over_takes_the_changes_out_of_the_entry_and_leaves_the_new_value_of_its_name(sh):
    cells = cells_of("replaced afterwards")
    numbers(sh, "replaced afterwards", cells)
    sh.run(cells[3])
    assert sh.value("float(x[0]), float(ws['x'][0])") == (18, 0)
    assert numbers(sh, "replaced afterwards", cells) == ([12] * 4, 0)


@pytest.mark.parametrize(("declaration", "step"), [(ARRAY, "x += 1"), (OBJECT, "x.learn(1)")])
@pytest.mark.parametrize("is_run_all", [True, False])
def test_an_entry_that_was_declared_anew_is_the_runs_before_it_has_saved_again(sh, declaration, step, is_run_all):
    declaration, total = f"%gpu {declaration}", "float(getattr(x, 'w', x).sum())"
    cell = f"%%gpu resume learning\nfor _ in range(3): tick()\n{step}; tick()"
    sh.run(DEFINITIONS, declaration)
    for above in ("cuts.plan([1], 3)", f"del x\n{declaration}\ncuts.plan([], 3)"):
        sh.run(above)
        assert sh.attempt(cell).error == "KeyboardInterrupt"
    assert sh.value(total) == 4
    assert "goes on" in sh.run(declaration if is_run_all else "pass", "cuts.plan()", cell)
    assert sh.value(total) == 4


def test_what_restore_puts_into_an_entry_that_was_an_ordinary_variable_is_handed_back(sh):
    declaration = "%gpu --keep x = Model()"
    sh.run(DEFINITIONS, "x = Model()", "%%gpu resume learning\nx.learn(1)", declaration, "%gpu restore")
    assert sh.value("x.steps") == 1
    sh.run(declaration)
    assert sh.value("x.steps") == 0


def test_restore_does_not_have_a_killed_stage_pass_for_the_first(forked):
    declaration, first = "%gpu --keep x = Model()", "%%gpu resume first\nx.learn(1); rate += 1"
    forked.run(DEFINITIONS, declaration, "rate = 1", first, "x = [x]", "cuts.plan((), 1, 'kill')")
    forked.crash_in("%%gpu resume second\ntick(); x[0].learn(1)")
    forked.run(DEFINITIONS, "rate = 1", "%gpu restore x", declaration)
    assert forked.value("x.steps") == 0


def test_a_declaration_by_the_api_hands_the_entry_back_too(sh):
    for rate in (1, 1, 2):
        sh.run(f"x, rate = ws.declare('state', lambda: xp.zeros(4), keep=True), {rate}")
        sh.run("%%gpu resume adding\nx += rate")
        assert sh.value("float(x[0])") == rate


@pytest.mark.parametrize("call", ["ws['state']", "ws.declare('state', lambda: xp.zeros(4))"])
def test_a_run_cannot_change_an_entry_behind_its_variables(sh, call):
    sh.run("x = ws.declare('state', lambda: xp.zeros(4))", f"def state(): return {call}")
    assert "Do that in a cell above" in sh.refusal("%%gpu resume adding\nstate()[0] += 1")
    sh.run("%%gpu resume adding\nx[0] += 1")
    assert sh.value("float(x[0])") == 1


def test_another_thread_may_ask_for_an_entry_during_a_run(sh):
    sh.run("%gpu x = xp.ones(4)", "from concurrent.futures import ThreadPoolExecutor")
    sh.run(
        "%%gpu resume asking\nwith ThreadPoolExecutor() as pool: size = pool.submit(ws.__getitem__, 'x').result().size"
    )
    assert sh.value("size") == 4


def test_a_run_does_not_start_over_on_what_it_did_to_an_entry_that_it_declares(sh):
    cell = "%%gpu resume adding\n%gpu --keep fixed = xp.ones(4)\n%gpu --keep x = xp.zeros(4)\nx += fixed * rate"
    sh.run("rate = 1", cell, cell)
    assert sh.value("float(x[0])") == 1
    sh.run("rate = 2")
    assert "%gpu free x." in sh.refusal(cell)
    sh.run("%gpu free x", cell)
    assert sh.value("float(x[0])") == 2


@pytest.mark.parametrize(
    ("above", "body"),
    [
        ("part = xp.zeros(4000); whole = part[:2000]", "whole += 1; whole = whole * 2"),
        ("part = np.zeros(4000); whole = part[:2]", "whole += 1; del whole"),
        ("model = Model(); part = model.w; whole = dict(first=model)", "whole['first'].learn(1); del whole"),
        ("model = Model(); part = model.w; whole = [model, Model()]", "while whole: whole.pop().learn(1)"),
        ("part = xp.zeros(4); whole = [part]", "whole[0] += 1; whole[0] = whole[0] * 2"),
    ],
)
def test_a_part_that_the_run_changed_and_let_go_of_comes_back_in_its_own_variable(sh, above, body):
    for _ in range(2):
        said = sh.run(DEFINITIONS, above, f"%%gpu resume letting_go\n{body}")
        assert sh.value("float(part[0])") == 1
    assert "finished" in said
    sh.run(f"%%gpu resume --fresh letting_go\n{body}")
    assert sh.value("float(part[0])") == 1
