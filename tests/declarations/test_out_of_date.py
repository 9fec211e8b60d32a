"""Entries that are out of date, and `%gpu refresh`."""

import pytest
from harness import PRELUDE

MAKE = "def make(): return xp.full(2, {})"
CHAIN = "%gpu a = make();\n%gpu b = a + 1;\n%gpu c = b[:1] * 2;\n%gpu other = xp.ones(2);"
MARKS = "{a.name: a.out_of_date for a in ws.snapshot().arrays if a.out_of_date}"


def statuses(text):
    return {line.split("  ")[0]: line.split("  ")[-1] for line in text.splitlines()}


@pytest.fixture
def edited(sh):
    """`make` has been edited, and the declaration of `a` run again, but not those of `b` and `c`."""
    sh.run(MAKE.format(1), CHAIN, MAKE.format(5), "%gpu a = make();")
    return sh


def test_it_passes_to_all_that_was_declared_from_the_entry(edited):
    assert edited.value(MARKS) == {"b": "a was rebuilt", "c": "declared from b, which is out of date"}
    assert "out of date: a was rebuilt" in edited.run("%gpu ls")
    assert edited.run(CHAIN) == ""
    assert edited.value(f"({MARKS}, c.tolist())") == ({}, [12])


@pytest.mark.parametrize(
    ("setup", "expression"),
    [("view = a[1:]", "view + 1"), ("both = [a, other]", "xp.stack(both)"), ("def f(): return a + 1", "f()")],
)
def test_an_entry_is_marked_however_it_reaches_its_source(edited, setup, expression):
    edited.run(setup, f"%gpu d = {expression}", MAKE.format(7), "%gpu a = make()")
    assert edited.value(MARKS)["d"] == "a was rebuilt"


def test_no_declaration_returns_an_entry_that_is_out_of_date(edited):
    assert statuses(edited.run("%gpu c = b[:1] * 2\n%gpu d = b + 1")) == {"c": "reused", "d": "created"}
    assert list(edited.value(MARKS)) == ["b"]
    edited.run("del a")
    assert edited.attempt("%gpu b = a + 1").error == "NameError"


def test_undoing_the_edit_ends_it_when_the_line_runs(edited):
    assert statuses(edited.run(MAKE.format(1), "%gpu a = make();", "%gpu b = a + 1")) == {"b": "reused"}
    assert edited.value(MARKS) == {}


def test_an_entry_that_steps_on_from_itself_is_not_refreshed(edited):
    edited.run("%gpu b = b + a", MAKE.format(7), "%gpu a = make()")
    assert statuses(edited.run("%gpu refresh b"))["b"].startswith("passed over, as it reads itself")
    assert edited.value("b.tolist()") == [7, 7]


def test_refresh_rebuilds_sources_first(edited):
    edited.run("%gpu b = a + 2", "%gpu --fresh c = b[:1] * 2", "%gpu b = a + 2", MAKE.format(6))
    said = statuses(edited.run("%gpu refresh"))
    assert list(said.items()) == [
        ("a", "rebuilt (make changed)"),
        ("b", "rebuilt (a changed)"),
        ("c", "rebuilt (b[:1] changed)"),
    ]
    assert edited.value(f"({MARKS}, c.tolist())") == ({}, [16])
    assert edited.run("%gpu refresh") == "nothing is out of date"
    assert statuses(edited.run("%gpu a = make()")) == {"a": "reused"}


def test_refresh_with_a_name_takes_its_sources_along_and_nothing_else(edited):
    assert list(statuses(edited.run(MAKE.format(6), "%gpu refresh b"))) == ["a", "b"]
    assert edited.value(MARKS) == {"c": "b was rebuilt"}
    assert edited.value("ws.refresh('other', 'c')") == {"other": "up to date", "c": "rebuilt (b[:1] changed)"}


def test_refresh_finds_an_edit_by_itself_but_not_a_variable_that_was_used_again(sh):
    sh.run(MAKE.format(1), CHAIN, "n = 2\n%gpu d = xp.ones(n)\nn = 3", MAKE.format(5))
    assert list(statuses(sh.run("%gpu refresh"))) == ["a", "b", "c"]


def test_refresh_stops_where_an_edit_made_no_difference(sh):
    sh.run(MAKE.format(1), CHAIN, MAKE.format("int('1')"))
    assert statuses(sh.run("%gpu refresh")) == {"a": "rebuilt (make changed)", "b": "reused"}
    assert sh.value(MARKS) == {}


def test_refresh_runs_a_cell_body_and_a_tuple_once_and_goes_on_watching(sh, tmp_path):
    (tmp_path / "v").touch()
    body = "%%gpu build --watch v p q\nprint('evaluated')\np = make()\nq = p * 2"
    sh.run(MAKE.format(1), body, "%gpu r, _ = make()", MAKE.format(5))
    assert sh.run("%gpu refresh").count("evaluated") == 1
    assert sh.value("(q.tolist(), r.tolist())") == ([10, 10], 5)
    assert sh.run(body).count("reused") == 2


def test_refresh_passes_over_work_unless_fresh(edited):
    edited.run("%gpu keep b", "b += 100")
    said = statuses(edited.run("%gpu refresh"))
    assert said["b"].startswith("passed over, as b is kept and has been modified: %gpu refresh --fresh b")
    assert (edited.value("b.tolist()"), sorted(edited.value(MARKS))) == ([102, 102], ["b"])
    edited.run("%gpu refresh --fresh")
    assert edited.value(f"({MARKS}, c.tolist(), row('b').kept)") == ({}, [12], True)


def test_refresh_does_not_overwrite_a_variable_that_was_rebound(edited):
    edited.run("%gpu keep a", "a = 'mine'", MAKE.format(6))
    assert "the variable a now holds something else" in edited.run("%gpu refresh a")
    assert edited.value("a") == "mine"


def test_a_failure_during_refresh_leaves_the_entries_as_they_were(edited):
    edited.run(MAKE.format("1 / 0"))
    assert edited.attempt("%gpu refresh").error == "ZeroDivisionError"
    assert (edited.value("a.tolist()"), sorted(edited.value(MARKS))) == ([5, 5], ["a", "b", "c"])


def test_refresh_leaves_alone_what_is_evaluated_once(sh):
    sh.run(MAKE.format(1), "%gpu --once a = make()\n%gpu b = make()\n%gpu --once c = b + 1", MAKE.format(5))
    assert statuses(sh.run("%gpu refresh")) == {"b": "rebuilt (make changed)"}
    assert sh.value(f"({MARKS}, a.tolist(), c.tolist())") == ({}, [1, 1], [2, 2])


def test_bad_refresh_lines_are_refused(edited):
    assert "nothing called never_declared" in edited.refusal("%gpu refresh never_declared")
    assert "--fresh" in edited.refusal("%gpu refresh --all")
    assert edited.complete("%gpu refresh ") == [f"%gpu refresh {word}" for word in ("--fresh", "b", "c")]


@pytest.mark.parametrize("crash", [False, True])
def test_it_lasts_over_a_restart_and_refresh_needs_only_the_definitions(lab, crash):
    kernel = lab.kernel()
    kernel.run(MAKE.format(1), CHAIN, "%gpu keep a b c other", "step = 1\n%gpu --keep d = b + other * step")
    kernel.run(MAKE.format(5), "%gpu a = make();")
    marks = kernel.value(MARKS)
    kernel.restart(crash)
    kernel.run(PRELUDE)
    assert kernel.value(MARKS) == marks and len(marks) == 3
    assert "it needs step, which the notebook has not defined yet" in kernel.run("%gpu refresh d")
    kernel.run(MAKE.format(5), "step = 1", "%gpu refresh")
    assert kernel.value(f"({MARKS}, c.tolist(), d.tolist())") == ({}, [12], [7, 7])


def test_keeping_a_variable_again_says_what_it_replaces(sh):
    cell = "t = xp.zeros(3)\n%gpu keep t"
    assert "replaces" not in sh.run(cell)
    said = sh.run("t += 1", cell)
    assert "it replaces the earlier kept t" in said and "still holds" not in said
    assert "%gpu restore t" in sh.run("t += 1", "t = xp.zeros(3)")
    assert statuses(sh.run("%gpu restore t")) == {"t": "already live, and bound again"}
    assert statuses(sh.run("%gpu restore t")) == {"t": "already live"}
    assert sh.value("t.tolist()") == [1, 1, 1]


def test_a_long_cell_says_that_a_variable_was_rebound_only_if_it_still_is(sh):
    sh.run("import time\nt = xp.zeros(3)\n%gpu keep t")
    rebinding = "t = xp.zeros(3)\ntime.sleep(0.6)"  # Housekeeping looks at the variables meanwhile.
    assert "still holds" not in sh.run(f"{rebinding}\n%gpu keep t")
    assert sh.run(rebinding).count("still holds") == 1


def test_keeping_a_variable_over_a_waiting_entry_offers_restore(lab):
    kernel = lab.kernel()
    kernel.run("t = xp.zeros(3)\n%gpu keep t", "t += 1")
    kernel.restart()
    kernel.run(PRELUDE)
    assert "%gpu restore t" in kernel.refusal("t = xp.zeros(3)\n%gpu keep t")
    kernel.run("%gpu restore t")
    assert kernel.value("t.tolist()") == [1, 1, 1]
