"""What becomes of a run when its cell is executed again, and how the cell feels. These need no framework."""

import pytest

SETUP = """
%gpu --keep x = np.zeros(4)
rate, seen = 1, []
"""
LOOP = """
%%gpu resume adding
for step in range(6):
    tick()
    x += rate
    seen.append(step)
"""


@pytest.fixture
def sh(sh):
    sh.run("import cuts; cuts.plan()")
    return sh


def cut_short(sh, cell, at=4):
    sh.value(f"cuts.plan(True, {at})")
    assert (result := sh.attempt(cell)).error == "KeyboardInterrupt", result
    sh.value("cuts.plan()")


def ticks(sh):
    return sh.value("(cuts.tick.count, cuts.plan())")[0]


def outcome(sh):
    return sh.value("x.tolist()[0], seen")


@pytest.mark.parametrize("above", [(), (SETUP,)], ids=["alone", "run all"])
def test_a_run_that_was_cut_short_goes_on(sh, above):
    sh.run(SETUP)
    cut_short(sh, LOOP)
    assert "adding goes on from iteration 4 of line 2" in sh.run(*above, LOOP)
    assert (outcome(sh), ticks(sh)) == ((6, [0, 1, 2, 3, 4, 5]), 3)


def test_a_finished_run_is_put_back_and_its_declaration_gives_what_it_began_with(sh):
    sh.run(SETUP, LOOP)
    ticks(sh)
    assert "as before the run adding" in sh.run(SETUP)
    assert outcome(sh) == (0, [])
    sh.run("holder = [seen, x[1:]]")
    assert "adding finished" in sh.run(LOOP)
    assert (outcome(sh), ticks(sh)) == ((6, [0, 1, 2, 3, 4, 5]), 0)
    assert sh.value("holder[0] is seen, holder[1].tolist()") == (True, [6, 6, 6])


def test_an_edit_starts_over_from_the_same_values_and_undoing_it_brings_the_run_back(sh):
    sh.run(SETUP, LOOP)
    assert "adding starts over, as rate changed. The finished run is set aside" in sh.run("rate = 2", LOOP)
    assert outcome(sh) == (12, [0, 1, 2, 3, 4, 5])
    ticks(sh)
    sh.run("rate = 1", LOOP, LOOP.replace("rate", "rate  # A comment.\n"))
    assert (outcome(sh)[0], ticks(sh)) == (6, 0)
    assert "starts over" in sh.run(LOOP.replace("resume", "resume --fresh"))
    assert (outcome(sh)[0], ticks(sh)) == (6, 6)


def test_a_run_that_was_cut_short_never_displaces_the_finished_one(sh):
    sh.run(SETUP, LOOP, "rate = 2")
    cut_short(sh, LOOP)
    sh.run("rate = 3")
    question = sh.refusal(LOOP)
    assert "was cut short at iteration 4 of line 2, and rate changed" in question
    assert "%gpu free adding" in question and "%gpu restore adding" in question
    assert outcome(sh)[0] == 6  # As at its last save.
    assert "still set aside" in sh.run("%gpu free adding")
    assert outcome(sh) == (0, [])
    sh.run(SETUP, LOOP)
    assert (outcome(sh)[0], ticks(sh)) == (6, 0)


def test_freeing_the_run_that_was_cut_short_leaves_the_finished_one_its_way_back(sh):
    cell = "%%gpu resume adding\nfor step in range(6): tick(); grid += rate\ngrid = grid * 2"
    sh.run("grid = np.zeros(3); view = grid[1:]; rate = 1", cell, "rate = 2")
    cut_short(sh, cell)
    sh.run("grid = np.zeros(3); view = grid[1:]; rate = 1", cell, "rate = 3")
    assert "%gpu free adding" in sh.refusal(cell)
    sh.run("%gpu free adding", cell)
    assert sh.value("view.tolist(), float(grid[0])") == ([18, 18], 36)


def test_freeing_a_run_leaves_alone_what_was_declared_anew_before_the_question(sh):
    sh.run(SETUP)
    cut_short(sh, LOOP)
    sh.run("%gpu --keep x = np.ones(4)")
    assert "x changed since. Run one" in sh.refusal(LOOP)
    sh.run("%gpu free adding", LOOP)
    assert outcome(sh) == (7, [0, 1, 2, 3, 4, 5])


def test_an_edit_above_counts_although_it_gives_what_the_run_had_left(sh):
    cell = "%%gpu resume adding\ntotal += 1"
    sh.run("total = 1", cell, cell, "total = 2", cell)
    assert sh.value("total") == 3


def test_so_it_does_after_a_reload_and_a_restore(sh):
    cell = "%%gpu resume adding\nfor step in range(4):\n    seen.append(rate)\n    if step: rate = 2\n    tick()"
    sh.run(SETUP)
    cut_short(sh, cell, at=2)
    sh.run("rate, seen = 2, []", "%reload_ext gpuws", "%gpu restore")
    assert "rate changed" in sh.refusal(cell)


def resume_with_a_view(sh, cell):
    sh.run("import contextlib\n@contextlib.contextmanager\ndef doubled(a): a *= 2; yield; a += 10")
    sh.run(above := "grid = np.ones(3); view = grid[1:]")
    cut_short(sh, cell)
    sh.run(above, cell)


def test_a_with_statement_is_entered_again_with_the_array_that_it_had(sh):
    cell = """
        %%gpu resume doubling
        with doubled(grid):
            for step in range(6):
                tick()
                grid = grid + 1
    """
    resume_with_a_view(sh, cell)
    assert (ticks(sh), sh.value("grid.tolist(), view.tolist()")) == (3, ([8, 8, 8], [12, 12]))


def test_nested_with_statements_each_get_the_array_that_they_had(sh):
    cell = """
        %%gpu resume doubling
        with doubled(grid):
            grid = grid + 1
            with doubled(grid):
                for step in range(6): tick()
    """
    resume_with_a_view(sh, cell)
    assert (ticks(sh), sh.value("grid.tolist(), view.tolist()")) == (3, ([16, 16, 16], [12, 12]))


def test_a_run_with_no_save_past_its_start_starts_over(sh):
    sh.run(SETUP)
    assert sh.attempt(LOOP.replace("seen.append(step)", "1 / (2 - step)")).error == "ZeroDivisionError"
    sh.run(LOOP)
    assert outcome(sh) == (6, [0, 1, 2, 3, 4, 5])


def test_restoring_a_run_lets_a_typo_be_mended(sh):
    typo = LOOP + "    if step == 4: x += math.flor(10.5)\n"
    mended = typo.replace("flor", "floor").replace("for step in range(6)", "import math\nfor step in range(8)")
    sh.run(SETUP, "import math; cuts.plan(True)")
    assert sh.attempt(typo).error == "AttributeError"
    sh.run("del math")
    assert "the cell changed" in sh.refusal(mended)
    sh.run("%gpu restore adding", "cuts.plan()", mended)
    assert (outcome(sh), ticks(sh)) == ((18, list(range(8))), 4)
    sh.run(SETUP, mended)
    assert (outcome(sh)[0], ticks(sh)) == (18, 0)


def test_a_restored_run_needs_its_loops(sh):
    sh.run(SETUP)
    cut_short(sh, LOOP)
    sh.run("%gpu restore adding")
    assert "no longer has those loops" in sh.refusal("%%gpu resume adding\nx += 1")


def test_freeing_everything_puts_back_the_ordinary_variables(sh):
    sh.run(SETUP, LOOP)
    assert "freed run adding" in sh.run("%gpu free --all")
    assert sh.value("seen, list(ws), ws.snapshot().runs") == ([], [], ())


def test_a_cell_with_no_loop_is_applied_once(sh):
    cell = "%%gpu resume scaling\nimage /= 255"
    sh.run("%gpu image = np.full(3, 510.0)", cell, cell, "%gpu image = np.full(3, 510.0)", cell)
    assert sh.value("image.tolist()") == [2, 2, 2]


def test_stages_follow_each_other(sh):
    second = "%%gpu resume doubling\ntick(); x *= 2"
    sh.run(SETUP, LOOP, second)
    ticks(sh)
    sh.run(SETUP, LOOP, "between = float(x[0])", second)
    assert (sh.value("between"), outcome(sh)[0], ticks(sh)) == (6, 12, 0)
    sh.run(LOOP)
    assert (outcome(sh)[0], ticks(sh)) == (6, 0)
    sh.run(second, "rate = 2", LOOP, second)
    assert (outcome(sh)[0], ticks(sh)) == (24, 7)


def test_stages_that_rebind_a_kept_name_follow_each_other(sh):
    cells = ["%gpu --keep w = np.zeros(1)", *(f"%%gpu resume {name}\nw = w + 1" for name in "ab")]
    sh.run(*cells)
    assert "b finished" in sh.run(*cells) and sh.value("w.tolist()") == [2]


def test_a_first_stage_may_draw_as_much_as_both_did(sh):
    stages = "%%gpu resume a\nfor _ in range(n): random.random()", "%%gpu resume b\nlast = n + random.random()"
    for n in (1, 2):
        sh.run(f"import random; random.seed(0); n = {n}", *stages)
    assert sh.value("last == 2 + [each.random() for each in [random.Random(0)] * 3][-1]")


def test_a_first_stage_starts_over_with_its_own_numbers_after_a_second_has_seeded(sh):
    first = "%%gpu resume a\nseen.append(random.random())"
    sh.run("import random; random.seed(0); seen = []", first, "%%gpu resume b\nrandom.seed(1); seen.append(1)")
    sh.run(first.replace("resume", "resume --fresh"))
    assert sh.value("seen == [random.Random(0).random()]")


def test_a_first_stage_that_now_changes_more_is_not_taken_for_a_later_one(sh):
    stages = "%%gpu resume a\ntotal *= 2; seen.append(1)", "%%gpu resume b\ntotal += 5"
    for total in (0, 1):
        sh.run(f"total, seen = {total}, []", *stages)
    assert sh.value("total, seen") == (7, [1])


def test_an_edit_above_counts_although_it_gives_what_the_run_was_cut_short_with(sh):
    cell = "%%gpu resume r\nseen.append(total)\nfor step in range(6):\n    total += step == 3\n    tick()"
    sh.run("total, seen = 0, []")
    cut_short(sh, cell)
    sh.run("total, seen = 1, []")
    assert "total changed" in sh.refusal(cell)


def test_what_a_header_changes_is_put_back_although_the_loop_had_undone_that(sh):
    cell = "%%gpu resume r\nfor step in turning(data):\n    tick()\n    if not step: data.reverse()"
    sh.run("def turning(items): items.reverse(); yield from range(6)", "data = [1, 2]")
    cut_short(sh, cell)
    sh.run(cell)
    assert (ticks(sh), sh.value("data")) == (3, [1, 2])


def test_editing_the_declaration_asks_nothing(sh):
    sh.run(SETUP, LOOP)
    assert "rebuilt" in sh.run(SETUP.replace("zeros", "ones"))
    sh.run(LOOP)
    assert outcome(sh)[0] == 7


def test_what_a_plain_cell_did_after_the_run_is_set_aside(sh):
    sh.run(SETUP, LOOP, "x += 100")
    assert "x changed since" in sh.refusal(LOOP)
    assert "%gpu rollback --label x~aside" in sh.run(SETUP).replace("'", "")
    assert outcome(sh)[0] == 0
    sh.run("%gpu rollback --label x~aside")
    assert outcome(sh)[0] == 106


def test_restore_puts_the_changes_back(sh):
    sh.run(SETUP, LOOP, SETUP)
    assert "from the run adding" in sh.run("%gpu restore x")
    assert outcome(sh) == (6, [0, 1, 2, 3, 4, 5])


def test_restore_puts_stages_back_in_their_order_and_never_half_of_one(sh):
    second = "%%gpu resume doubling\nx *= 2; seen.append(9)"
    sh.run(SETUP, LOOP, second, SETUP, LOOP, "%gpu restore")
    assert outcome(sh) == (12, [0, 1, 2, 3, 4, 5, 9])
    assert "the run doubling is not put back, as x changed" in sh.run(SETUP, "rate = 3", LOOP, "%gpu restore")
    assert outcome(sh) == (18, [0, 1, 2, 3, 4, 5])
    sh.run(SETUP, LOOP.replace("resume", "resume --fresh"), "%gpu restore")  # It leaves what the second had found.
    assert outcome(sh) == (12, [0, 1, 2, 3, 4, 5, 9])


def test_restore_and_free_reach_a_list_that_the_run_changed_and_then_replaced(sh):
    setup, cell = (
        "log = []; holder = [log]",
        "%%gpu resume a\nlog.append(9)\nfor i in range(6):\n    tick(); log = log + [i]",
    )
    sh.run(setup)
    cut_short(sh, cell)
    sh.run(setup, "%gpu restore")
    assert sh.value("log, holder") == ([9, 0, 1, 2], [[9]])
    assert "was cut short" in sh.refusal(cell + "\nedited = True")
    sh.run("%gpu free a")
    assert sh.value("log, log is holder[0]") == ([], True)


def test_runs_that_only_bind_one_name_are_no_stages_of_each_other(sh):
    cell = "%%gpu resume {0}\nfor i in range(n):\n    {1} += 1\n    if i: last = {1}"
    sh.run("p, q, n, last = 0, 10, 2, 2")  # The first run finds `last` as it leaves it, so it does not undo the second.
    for _ in range(3):
        sh.run("p, q = 0, 10", cell.format("a", "p"), cell.format("b", "q"))
        assert sh.value("p, q, last") == (2, 12, 12)


def test_putting_the_changes_back_does_not_hide_an_edit(sh, tmp_path):
    (path := tmp_path / "scale.txt").write_text("1")
    cell = f"%%gpu resume adding\nx += rate * float(open({str(path)!r}).read())"
    sh.run(SETUP, cell, SETUP, "rate = 2", "%gpu restore x")
    assert "starts over, as rate changed" in sh.run(cell)
    path.write_text("10")
    assert "scale.txt changed" in sh.run(SETUP, "rate = 2", "%gpu restore x", cell)
    assert outcome(sh)[0] == 20
    assert sh.run(SETUP, "rate = 2", "%gpu restore x", cell).endswith("Put back: x.")


def test_a_loop_can_be_resumed_and_checked_for_edits_at_once(sh):
    above = """
        def clean(text): return text.strip()
        texts = [' a', 'bb ', 'CCC', ' d ', 'e']
        %gpu --keep sizes = np.zeros(5)
    """
    cell = "%%gpu resume embedding\nfor i, text in enumerate(texts):\n    tick()\n    sizes[i] = len(clean(text))"
    sh.run(above)
    cut_short(sh, cell)
    sh.run(above, cell)
    assert (sh.value("sizes.tolist()"), ticks(sh)) == ([1, 2, 3, 1, 1], 2)
    assert "as clean changed" in sh.run(above.replace("strip", "lstrip"), cell)
    assert sh.value("sizes.tolist()") == [1, 3, 3, 2, 1]


def test_a_file_that_it_reads_and_the_seed_are_inputs(sh):
    above = "np.random.seed(0)"
    cell = "%%gpu resume reading\ntick(); value = int(open('n.txt').read()) + np.random.rand()"
    sh.run("open('n.txt', 'w').write('1');", above, cell, above, cell)
    assert ticks(sh) == 1
    assert "n.txt changed" in sh.run("open('n.txt', 'w').write('22');", above, cell)
    assert "the seed of numpy.random changed" in sh.run("np.random.seed(1)", cell)


def test_an_unseeded_draw_gets_its_remedy(sh):
    above = "noise = np.random.default_rng().random(3)"
    cell = "%%gpu resume noisy\nfor _ in range(5):\n    tick()\n    noise *= 2"
    sh.run(above)
    cut_short(sh, cell)
    sh.run(above)
    assert "If noise is drawn at random, declare it with %gpu --keep, or set a seed" in sh.refusal(cell)


def test_names_that_other_cells_use_too_are_no_inputs(sh):
    cell = "%%gpu resume counting\nfor i in range(3):\n    tick()\n    if i: odd = i % 2\nprint(i)"
    sh.run("i, odd = 2, 0", cell, "i, odd = 7, 7", cell)
    assert (sh.value("i, odd"), ticks(sh)) == ((2, 0), 3)


def test_a_variable_that_the_cell_might_have_bound_follows_the_cell_above(sh):
    cell = "%%gpu resume seeking\nfor i in range(3):\n    if i > 5: best = i"
    sh.run("best = 1", cell, "best = 2", cell, cell)
    assert sh.value("best") == 2


def test_definitions_are_run_again_as_they_were(sh):
    cell = """
        %%gpu resume defining
        width = 2
        class Point:
            size = width
        def scaled(a, by=width): return a * by
        points = []
        for width in range(5, 10):
            tick()
            points.append(Point())
            points[-1].at = scaled(Point.size)
    """
    cut_short(sh, cell)
    sh.run("del Point, scaled, points, width", cell)
    assert sh.value("[(point.at, type(point) is Point) for point in points]") == [(4, True)] * 5


def test_the_output_is_shown_again(sh):
    cell = """
        %%gpu resume talking
        for i in range(5):
            tick()
            print(f"\\r{i}", end="")
        display({"text/html": "<b>done</b>"}, raw=True)
        6 * 7
    """
    cut_short(sh, cell)
    assert sh.attempt(cell).shown == [{"text/html": "<b>done</b>"}, {"text/plain": "42"}]
    again = sh.attempt(cell)
    assert again.shown == [{"text/html": "<b>done</b>"}, {"text/plain": "42"}]
    assert again.stdout.startswith("4\ngpuws: talking finished")
    assert sh.attempt("%%gpu resume quiet\n6 * 7;").shown == []


def test_a_traceback_shows_the_users_lines_alone(sh):
    sh.run("def fail(n): return 1 / n")
    result = sh.attempt("%%gpu resume failing\n\n\nfor n in [1, 0]:\n    fail(n)")
    assert "line 5" in result.traceback and "----> 5     fail(n)" in result.traceback
    assert "gpuws" not in result.traceback and "run_cell_magic" not in result.traceback
    frames = "[f.f_code.co_name for f, _ in __import__('traceback').walk_tb(sys.last_traceback)][-2:]"
    assert sh.value(frames) == ["<module>", "fail"]  # What %debug goes through.
    assert "__gpuws_run__" not in sh.value("list(globals())")


def test_other_magics_work_and_their_variables_count(sh):
    cell = "%%gpu resume timing\n%time items.append(n); made = n"
    sh.run("items, n = [], 1", cell, "items = []; del made", cell)
    assert sh.value("items, made") == ([1], 1)
    sh.run("n = 2", cell)
    assert sh.value("items") == [2]


def test_progress_bars_start_at_the_resumed_position(sh):
    cell = """
        %%gpu resume showing
        by_hand = tqdm(total=6, file=io.StringIO())
        bar = tqdm(enumerate("abcdef"), total=6, file=io.StringIO(), mininterval=0)
        for i, letter in bar:
            tick()
            places.append((i, letter, bar.n, by_hand.n))
            by_hand.update()
    """
    above = "import io; from tqdm import tqdm; places = []"
    sh.run(above)
    cut_short(sh, cell)
    sh.run(above, cell)
    assert sh.value("places") == [(i, letter, i, i) for i, letter in enumerate("abcdef")]


def test_a_loops_header_may_name_its_bar_and_its_data(sh):
    cell = """
        %%gpu resume showing
        for epoch in range(2):
            for i in (bar := tqdm(numbers(marks := [0, 0, 0]), file=io.StringIO(), mininterval=0)):
                tick()
                marks[i] += 1 + epoch
                places.append((bar.n, sum(marks)))
    """
    above = "import io; from tqdm import tqdm; places = []\ndef numbers(items): yield from range(len(items))"
    sh.run(above)
    cut_short(sh, cell, at=6)
    sh.run(above, cell)
    assert (ticks(sh), sh.value("places")) == (1, [(0, 1), (1, 2), (2, 3), (0, 2), (1, 4), (2, 6)])


def test_files_are_appended_to_and_read_on(sh):
    cell = """
        %%gpu resume copying
        log = logging.getLogger("copying")
        with open("in.txt") as source, open("out.txt", "a") as target:
            source.readline()
            for line in source:
                tick()
                log.debug(line)
                target.write(line)
    """
    sh.run("import logging; open('in.txt', 'w').write('title\\na\\nb\\nc\\nd\\ne\\n');")
    cut_short(sh, cell)
    sh.run(cell)
    assert sh.value("open('out.txt').read()") == "a\nb\nc\nd\ne\n"


def test_an_iterable_that_gives_other_items_is_not_passed_over_silently(sh):
    cell = "%%gpu resume drawing\nfor item in (os.urandom(8) for _ in range(6)):\n    tick()"
    cut_short(sh, cell)
    assert "does not give the items that it gave before" in sh.refusal(cell)
    sh.run("%gpu restore drawing", cell)
    assert ticks(sh) == 3


@pytest.mark.parametrize(
    ("above", "body", "message"),
    [
        ("items = (i for i in range(9))", "for i in items: tick()", "items is an iterator that cannot be saved"),
        ("", "it = (i for i in range(9))\nfor _ in range(9): tick(); next(it)", "it is an iterator that cannot"),
        (
            "",
            "for i in range(9):\n    tick()\n    box = [threading.Lock()]",
            "box[0] is a lock, which cannot be stored",
        ),
        ("box = [threading.Lock()]", "for i in range(9): tick(); box.append(i)", "box[0] is a lock"),
        ("", "with open('a.txt', 'w') as f:\n    for i in range(9): tick()", "is open for overwriting round a loop"),
        ("import contextlib", "with contextlib.ExitStack() as s:\n    for i in range(9): tick()", "s is an ExitStack"),
        ("import asyncio", "for i in range(9): tick(); await asyncio.sleep(0)", "cannot await"),
        ("f = open('a.txt', 'w')", "for i in range(9): tick(); f.write('.')", "f is open for overwriting"),
        (
            "",
            "for i in range(9):\n    try:\n        for j in 'ab': tick(); box = [threading.Lock()]\n"
            "    except Exception: pass",
            "box[0]",
        ),
    ],
)
def test_what_could_not_be_resumed_is_refused_at_once(sh, above, body, message):
    sh.run(f"import threading; {above}")
    assert message in sh.refusal(f"%%gpu resume refused\n{body}")
    assert ticks(sh) <= 1
    sh.run("globals().get('f') and f.close()")


def test_what_cannot_be_saved_may_be_read(sh):
    sh.run(SETUP, "import threading; guard = [threading.Lock()]")
    cut_short(sh, cell := LOOP + "    with guard[0]: pass\n")
    sh.run(cell)
    assert outcome(sh)[0] == 6


def test_what_cannot_be_saved_at_the_end_is_named_each_time(sh):
    cell = "%%gpu resume ending\nn = 1; lazy = (i for i in range(3))"
    assert "this will not come back with the run: lazy is a generator" in sh.run(cell)
    assert "this has not come back with the run: lazy is a generator" in sh.run(cell)


def test_mistakes_are_reported_before_any_step(sh):
    sh.run(SETUP)
    missing = sh.attempt(LOOP + "print(sean)")
    assert missing.error == "NameError" and "Line 6 needs it" in missing.traceback and "seen?" in missing.traceback
    assert sh.attempt(LOOP + "return").error == "SyntaxError"
    assert "required: NAME" in sh.refusal("%%gpu resume\ntick()")
    assert "Give the run another name" in sh.refusal("%%gpu resume x\ntick()")
    assert "takes a Trainer" in sh.refusal("%%gpu resume other\ngpuws.resume(3)")
    assert ticks(sh) == 0


def test_a_list_that_a_header_read_and_the_loop_replaced_comes_back_to_its_other_holder(sh):
    above = "log = []; holder = [log]"
    cell = """
        %%gpu resume replacing
        for i in (n for n in range(len(log), 6)):
            tick(); log.append(i)
            if i > 1: log = log[-1:]
    """
    sh.run(above)
    cut_short(sh, cell, at=5)
    for _ in range(2):
        sh.run(above, cell)
        assert sh.value("holder, log") == ([[0, 1, 2]], [5])


def test_restore_does_not_take_a_rebuilt_entry_for_the_runs_result_that_it_equals(sh):
    above, cell = "%gpu --keep x = np.full(2, {})\ncount = 0", "%%gpu resume adding\nx += 1; count += 1"
    sh.run(above.format(1), cell, above.format(2), "%gpu restore", cell)
    assert sh.value("x.tolist(), count") == ([3, 3], 1)


@pytest.mark.parametrize("between", [(), (SETUP, "%gpu restore")], ids=["alone", "restored"])
@pytest.mark.parametrize("rest", ["x += 1", "x = x + 1"])
def test_starting_over_gives_back_the_object_that_the_run_replaced_with_an_equal_one(sh, rest, between):
    cell = f"%%gpu resume adding\nx = x.copy()\nfor step in range(3):\n    tick(); rate += 1\n{rest}"
    sh.run(SETUP)
    cut_short(sh, cell, at=3)
    sh.run(*between, cell, "%gpu checkpoint", "%gpu rollback")
    assert outcome(sh)[0] == 1
    sh.run(SETUP)
    assert outcome(sh)[0] == 0


def test_a_generator_that_a_handlers_loop_has_left_is_no_obstacle(sh):
    cell = """%%gpu resume adding
for step in range(4):
    tick()
    try: 1 / step
    except ZeroDivisionError:
        tries = (n for n in range(9))
        for n in tries: break
    seen.append(step)
"""
    sh.run(SETUP)
    cut_short(sh, cell, at=3)
    assert "goes on" in sh.run(SETUP, cell) and outcome(sh)[1] == [0, 1, 2, 3]


@pytest.mark.parametrize("clause", ["except ZeroDivisionError", "finally"])
def test_a_generator_that_is_read_again_after_a_try_body_is_refused(sh, clause):
    cell = f"""%%gpu resume adding
items = (n for n in range(9))
for n in items: break
try:
    for step in range(3): tick()
{clause}: seen.append(next(items))
"""
    sh.run(SETUP, "cuts.plan(True)")
    assert "items is an iterator that cannot be saved" in sh.attempt(cell).traceback
