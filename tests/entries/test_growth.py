"""Memory stays in proportion to what is live, however an object changes, and work in proportion to its parts."""

import pytest
from frameworks import SETUP
from harness import require

STEPS = {
    "a small array is appended": ("run['w'] = run['w'] + 1", "run['log'].append(xp.ones(4))"),
    "a large array is appended": ("run['w'] = run['w'] + 1", "run['log'].append(xp.ones(2 << 20, 'u1'))"),
    "the places change": ("run[step] = run.pop(step - 1 if step else 'w') + 1", "run['log'].insert(0, xp.ones(4))"),
}


@pytest.mark.parametrize("lines", STEPS.values(), ids=STEPS)
def test_what_a_loop_appends_does_not_hold_on_to_what_it_replaces(sh, lines):
    sh.run("%gpu --keep run = {'w': xp.zeros(8 << 20, 'u1'), 'log': []}")
    sh.run(*("\n".join([f"step = {step}", *lines]) for step in range(8)))
    assert sh.value("len(run['log']), row('run').copied_bytes") == (8, 0)
    assert sh.value("settled().device_bytes - row('run').nbytes") <= 2 << 20


COUNTING = """
import sys
def calls(cell):
    events = []
    sys.setprofile(lambda frame, event, argument: events.append(None))
    try: get_ipython().run_cell(cell).raise_error()
    finally: sys.setprofile(None)
    return len(events)
"""


@pytest.mark.parametrize("item", ["np.ones(4)", "xp.ones(512)", "torch.ones(4)"])
def test_a_long_list_is_recorded_and_rolled_back_with_work_in_proportion(sh, item):
    require("torch")
    sh.run(SETUP, COUNTING)
    counts = []
    for length in (100, 1000):
        sh.run(f"%gpu --keep --fresh x = [{item} for _ in range({length})]", "%gpu checkpoint", "x[0] += 1")
        sh.run(f"x.append({item}); recording = calls('%gpu keep x')", "rollback = calls('%gpu rollback')")
        assert sh.value("len(x), float(x[0][0])") == (length, 1)
        counts.append(sh.value("recording, rollback"))
    assert all(few < many <= 12 * few for few, many in zip(*counts, strict=True)), counts


def test_a_freed_model_that_its_optimizer_held_is_one_row_after_a_rollback(sh):
    require("torch")
    sh.run(SETUP, "%gpu --keep model = mlp()", "%gpu --keep opt = torch.optim.AdamW(model.parameters())")
    sh.run("train(model, opt, 2);", "%gpu checkpoint")
    rows = "sorted((each.name, each.nbytes, each.dropped) for each in settled().arrays)"
    before = sh.value(rows)
    sh.run("%gpu free model", "%gpu rollback")
    assert sh.value(rows) == before
    assert sh.value("next(model.parameters()) is opt.param_groups[0]['params'][0]")
