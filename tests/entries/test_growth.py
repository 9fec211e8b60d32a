"""Memory stays in proportion to what is live, however an object changes."""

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


def test_a_freed_model_that_its_optimizer_held_is_one_row_after_a_rollback(sh):
    require("torch")
    sh.run(SETUP, "%gpu --keep model = mlp()", "%gpu --keep opt = torch.optim.AdamW(model.parameters())")
    sh.run("train(model, opt, 2);", "%gpu checkpoint")
    rows = "sorted((each.name, each.nbytes, each.dropped) for each in settled().arrays)"
    before = sh.value(rows)
    sh.run("%gpu free model", "%gpu rollback")
    assert sh.value(rows) == before
    assert sh.value("next(model.parameters()) is opt.param_groups[0]['params'][0]")
