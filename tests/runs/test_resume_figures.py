"""A resume cell draws the pictures that a plain cell would."""

import pytest
from harness import PRELUDE, eventually, is_running, require

ABOVE = "import cuts, matplotlib.pyplot as plt\nplt.rcParams['figure.figsize'] = 2, 1"
CELLS = {
    "current figure": "for i in range(4):\n    tick(); plt.figure(7); plt.plot([0, i]); plt.figure(2); plt.bar(i, i)",
    "axes": "fig, axes = plt.subplots(2)\nfor ax in [*axes, *axes]:\n    tick(); ax.plot([0, 1])\nplt.grid()",
}


@pytest.fixture(autouse=True)
def _matplotlib():
    require("matplotlib")


def pictures(kernel, cell):
    result = kernel.attempt(cell)
    assert result.error is None, result.traceback
    return [bundle["image/png"] for bundle in result.shown if "image/png" in bundle]


@pytest.mark.parametrize("case", CELLS)
def test_figures_are_shown_once_and_whole(lab, case):
    k, cell = lab.kernel(MPLBACKEND="inline"), f"%%gpu resume drawing\n{CELLS[case]}"
    k.run(ABOVE)
    assert (expected := pictures(k, CELLS[case]))
    k.run("cuts.plan([2], 3)")
    assert k.attempt(cell).error == "KeyboardInterrupt"
    k.run("cuts.plan()")
    assert (pictures(k, cell), k.value("cuts.tick.count")) == (expected, 2)
    k.run("%gpu free drawing", "cuts.plan([2], 3, 'kill')")
    pid = k.pid
    k.start(cell)
    eventually(lambda: not is_running(pid), 60)
    k.restart(crash=True)
    k.run(PRELUDE, ABOVE)
    assert (pictures(k, cell), pictures(k, cell), k.value("cuts.tick.count")) == (expected, expected, 2)


def test_a_finished_run_leaves_its_figure_open_for_the_next_cell(lab):
    k = lab.kernel(MPLBACKEND="agg")
    k.run(ABOVE)
    for above in ("pass", "pass", "plt.close('all')"):
        k.run(above, "%%gpu resume drawing\nfor i in range(3): tick(); plt.plot([0, i])")
        assert k.value("plt.get_fignums(), len(plt.gca().lines), cuts.tick.count") == ([1], 3, 3)


def test_a_figure_that_is_made_again_above_the_run_is_no_change(lab):
    k = lab.kernel(MPLBACKEND="agg")
    for _ in range(2):
        k.run(ABOVE, "fig, ax = plt.subplots()", "%%gpu resume drawing\nfor i in range(3): tick(); ax.plot([0, i])")
        assert k.value("plt.gca() is ax, len(ax.lines), cuts.tick.count") == (True, 3, 3)


def test_keeping_a_figure_opens_no_other(lab):
    k = lab.kernel(MPLBACKEND="agg")
    k.run(ABOVE, "fig, ax = plt.subplots()", "%gpu keep --all", "%gpu checkpoint", "ax.plot([1]);", "%gpu rollback")
    assert k.value("plt.get_fignums(), plt.gca() is ax, len(ax.lines)") == ([1], True, 0)
