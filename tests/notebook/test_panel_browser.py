"""The panel in a real Chromium, against real JupyterLab and Notebook."""

import contextlib
import functools
import importlib.util
import os
import re
import shutil
import subprocess
import textwrap

import pytest
from frameworks import DEVICE
from harness import BACKEND, PRELUDE, ROOT, Lab, MiB, kill, repeats
from panel_browser import NotebookPage, Server, missing, open_browser

IN_MEMORY = "RAM" if BACKEND == "host" else "device"
MARKUP = "<img src=x onerror=window.injected=1>"
WAIT_FOR_FILE = "while not os.path.exists('go'): time.sleep(0.01)\nos.remove('go')"
START_AFRESH = """
%load_ext gpuws
import gc, gpuws, internals
%gpu free --all
gpuws.workspace().capacity = None
%unload_ext gpuws
internals.forget_timeline(); gc.enable()
get_ipython().reset(new_session=True)
"""
in_both = pytest.mark.parametrize("notebook", ["lab", "notebook"], indirect=True)
in_both_if_full = pytest.mark.parametrize("notebook", repeats(["lab"], ["lab", "notebook"]), indirect=True)


def require(lacking):
    if lacking:
        (pytest.fail if os.environ.get("GPUWS_REQUIRE_ALL") == "1" else pytest.skip)(f"needs {', '.join(lacking)}")


def expect(locator):
    from playwright.sync_api import expect

    return expect(locator)


@pytest.fixture(scope="module")
def browser():
    require(missing())
    with open_browser() as browser:
        yield browser


@pytest.fixture(scope="module")
def server(browser, tmp_path_factory):
    with contextlib.closing(Lab(tmp_path_factory.mktemp("jupyter"))) as lab, contextlib.closing(Server(lab)) as server:
        yield server


@pytest.fixture(scope="module")
def pages(browser, server):
    """`pages(app)` is the one page for that application. Loading it costs more than most tests do."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def page_for(app):
            notebook = stack.enter_context(contextlib.closing(NotebookPage(browser, server, app)))
            if app == "lab":
                notebook.command("application:toggle-left-area")
            return notebook

        yield page_for


@pytest.fixture
def notebook(request, pages, server):
    """A notebook that shows the panel, as cell 2. Whatever a test does in it must be quiet, and stay on loopback."""
    notebook = pages(getattr(request, "param", "lab"))
    notebook.resize(1200, 900)
    notebook.run(START_AFRESH)
    (server.directory / "go").unlink(missing_ok=True)
    notebook.clear()
    notebook.errors.clear()  # Jupyter's own, from starting up.
    notebook.run(PRELUDE)
    notebook.show("%gpu panel")
    expect(notebook.panel.locator(".gw-status")).to_have_text("live")
    yield notebook
    (server.directory / "go").touch()  # A test that failed may have left a cell waiting.
    assert notebook.errors == []
    assert [url for url in notebook.requests if not url.startswith((server.url, "blob:", "data:"))] == []


def names(notebook):
    return notebook.panel.locator(".gw-row .gw-name")


@in_both_if_full
def test_rows_come_and_go_and_buttons_work(notebook):
    panel = notebook.panel
    expect(panel.get_by_text("The workspace is empty")).to_be_visible()
    expect(panel.locator(".gw-backend")).to_contain_text(f"{BACKEND} backend")
    expect(notebook.page.locator("[class^=gpuws-table]")).to_be_hidden()
    notebook.run(f"%gpu a = xp.arange({MiB}, dtype='f4').reshape(1024, -1)")
    row = notebook.row("a")
    expect(row).to_contain_text(re.compile(rf"\(1024, 1024\)float324\.0 MiB{IN_MEMORY}\[3\]\[3\]"))
    expect(panel.locator(".gw-figure", has_text="Workspace")).to_contain_text("4.0 MiB")
    row.click()
    expect(panel.locator(".gw-details")).to_contain_text(re.compile("xp.arange.*del a"))
    for label, shown in [("Keep", "kept"), ("Park", "parked"), ("Unpark", IN_MEMORY)]:
        notebook.button(label).click()
        expect(row).to_contain_text(shown)
    notebook.button("Statistics").click()
    expect(panel.locator(".gw-moments")).to_contain_text("mean 524288")
    expect(panel.get_by_role("img", name="Heat map")).to_be_visible()
    notebook.button("Trim").click()
    expect(panel.get_by_role("status")).to_contain_text("Gave back")

    notebook.button("Park").click()
    expect(row).to_contain_text("parked")
    notebook.run("ws.capacity = '2MiB'")
    notebook.button("Unpark").click()
    expect(panel.locator(".gw-error")).to_contain_text("No room for a")

    notebook.button("Free").click()
    notebook.button("Cancel").click()
    assert notebook.run("print('a' in ws)") == "True"
    notebook.button("Free").click()
    notebook.button("Yes, free it").click()
    expect(row).to_have_count(0)
    assert notebook.run("print('a' in globals())") == "False"


@in_both_if_full
def test_a_busy_cell_updates_the_panel_and_queues_clicks(notebook):
    notebook.run("%gpu a = xp.ones(3)", "%gpu b = xp.ones(3)")
    notebook.start(f"%gpu early = xp.ones(3)\n{WAIT_FOR_FILE}\nprint(a.sum())\n%gpu b = xp.ones(4);")
    expect(notebook.row("early")).to_be_visible()
    expect(notebook.panel.locator(".gw-status")).to_have_text("running cell [5]")
    for name in "ab":
        notebook.row(name).click()
        notebook.button("Free").click()
        notebook.button("Yes, free it").click()
        expect(notebook.row(name)).to_contain_text("free queued")
    (notebook.server.directory / "go").touch()
    assert notebook.finish().endswith("3.0")
    expect(notebook.panel.locator(".gw-error")).to_contain_text("nothing was done")
    expect(names(notebook)).to_have_text(["b", "early"])


@in_both_if_full
def test_reload_restart_and_restore(notebook):
    notebook.run("%gpu --keep a = xp.arange(4)")
    notebook.command("docmanager:save")
    notebook.run("""
        from gpuws._notebook.panel import panel
        channel = panel().layout.comm; handle = channel._msg_callback
        channel.on_msg(lambda message: channel.on_msg(handle) if "hello" in str(message) else handle(message))
    """)  # The reloaded page's first greeting is lost.
    assert notebook.errors == []
    notebook.page.reload()
    notebook.wait_for_kernel()
    expect(notebook.row("a")).to_be_visible()
    notebook.errors.clear()  # Jupyter's own again.
    notebook.run("%gpu b = xp.ones(3)")
    notebook.row("b").click()

    notebook.restart()
    expect(notebook.panel.locator(".gw-status")).to_have_text("disconnected", timeout=5000)
    expect(notebook.button("Free")).to_be_disabled()
    notebook.show(notebook.panel.locator(".gw-warning pre").inner_text())
    expect(notebook.page.locator(".gw-status")).to_have_text(["disconnected", "live"])
    expect(notebook.row("a")).to_contain_text("waiting")
    notebook.row("a").click()
    notebook.button("Restore").click()
    expect(notebook.row("a")).to_contain_text(IN_MEMORY)
    assert notebook.run("print(a.tolist())") == "[0, 1, 2, 3]"


def test_a_page_that_is_slow_to_start_it_is_late_but_live(notebook):
    notebook.page.evaluate("""() => {
        const timeout = AbortSignal.timeout;
        AbortSignal.timeout = (ms) => {
            if (ms !== 2000) return timeout.call(AbortSignal, ms);
            AbortSignal.timeout = timeout;
            const early = new AbortController();
            queueMicrotask(() => early.abort());
            window.startedLate = early.signal;
            return early.signal;
        };
    }""")  # anywidget's 2 s run out at once, since throttling alone would not always take that long.
    notebook.clear()
    with notebook.throttled(3):
        notebook.start("%reload_ext gpuws\n%gpu a = xp.ones(3)\n%gpu panel", in_cell=True)
        notebook.start(WAIT_FOR_FILE)
        expect(notebook.panel.locator(".gw-status")).to_contain_text("running cell")
    assert notebook.page.evaluate("window.startedLate?.aborted")
    (notebook.server.directory / "go").touch()
    notebook.row("a").click()
    notebook.button("Keep").click()
    expect(notebook.row("a")).to_contain_text("kept")
    notebook.show("%gpu panel --dock")
    expect(notebook.page.locator(".gw-dock .gw-status")).to_have_text("live")
    notebook.errors.clear()


@pytest.mark.slow
def test_the_dock_is_live_although_its_cell_is_off_screen(browser, server):
    cells = ["# A note.\n" * 12] * 44
    cells[12], cells[43] = "%load_ext gpuws\n%gpu panel --dock", "%gpu a = xp.ones(3)"
    server.set_windowing("full")
    try:
        with contextlib.closing(NotebookPage(browser, server, "lab", 1366, 768, cells=cells)) as notebook:
            dock = notebook.page.locator(".gw-dock")

            def expect_a_live_dock():
                expect(dock.locator(".gw-status")).to_have_text(["live"])
                expect(dock.locator(".gw-row")).to_be_in_viewport()
                expect(notebook.page.locator(".gw-host")).not_to_be_in_viewport()

            def save_and_reload():
                notebook.command("docmanager:save")
                notebook.page.reload()
                notebook.wait_for_kernel()

            notebook.command("notebook:run-all-cells")
            expect_a_live_dock()
            save_and_reload()
            expect_a_live_dock()

            # As it loads, JupyterLab draws as many cells as it has time for. Only a cleared one is surely undrawn.
            notebook.command("notebook:clear-all-cell-outputs")
            save_and_reload()
            expect_a_live_dock()
            expect(notebook.page.locator(".gw-host")).to_have_count(0)

            other = server.directory / "other.ipynb"
            other.write_text(notebook.path.read_text())
            notebook.command("docmanager:open", path=other.name, kernelPreference={"shouldStart": False})
            notebook.command("docmanager:open", path=notebook.path.name)
            notebook.restart()
            expect(dock.locator(".gw-status")).to_have_text("disconnected")
            notebook.command("notebook:run-all-cells")
            expect_a_live_dock()
    finally:
        server.set_windowing("none")


def test_it_catches_up_after_lost_messages(notebook):
    notebook.run("""
        from gpuws._notebook.panel import panel
        panel().comm.send = panel().layout.comm.send = lambda *args, **kwargs: None
        %gpu unheard = xp.ones(3)
    """)
    expect(notebook.row("unheard")).to_have_count(0)
    notebook.run("del panel().comm.send, panel().layout.comm.send")
    expect(notebook.row("unheard")).to_be_visible()


@pytest.mark.parametrize("ending", repeats(["crash"], ["crash", "shutdown"]))
def test_it_notices_the_kernels_end(notebook, ending):
    if ending == "crash":
        kill(int(notebook.run("print(os.getpid())")))
    else:
        notebook.page.evaluate("async () => { await jupyterapp.shell.currentWidget.sessionContext.shutdown() }")
    expect(notebook.panel.locator(".gw-status")).to_have_text("disconnected", timeout=15_000)  # Before any ping.
    expect(notebook.panel).to_contain_text("Run %gpu panel again")
    assert notebook.errors == []
    notebook.start_new_kernel()


def test_sorting_filtering_folding_and_the_keyboard(notebook):
    notebook.run("%gpu w = {'q': xp.ones(20), 'k': xp.ones(30)}\n%gpu b = xp.ones(99)\n%gpu z = xp.ones(2, 'i2')")
    notebook.run("plain = xp.ones(999); head = b[:1]; del b")
    expect(names(notebook)).to_have_text(["b", "w", "z", "plain"])
    expect(notebook.row("b")).to_contain_text("held by head")
    notebook.button("Name").click()
    notebook.button("Name").click()
    expect(names(notebook)).to_have_text(["z", "w", "b", "plain"])
    search = notebook.panel.get_by_role("searchbox")
    for text, expected in [("int16", ["z"]), ("'q", ["w", "w['q']"]), ("nothing", []), ("", ["z", "w", "b", "plain"])]:
        search.fill(text)
        expect(names(notebook)).to_have_text(expected)

    press = notebook.press
    search.focus()
    press("Tab", "ArrowDown", "ArrowDown", "ArrowRight")
    expect(names(notebook)).to_have_text(["z", "w", "w['q']", "w['k']", "b", "plain"])
    press("ArrowDown", "Enter")
    expect(notebook.panel.locator(".gw-title")).to_contain_text("w['q']")
    press("Escape", "ArrowLeft", "d", "d")  # Jupyter would delete the cell.
    expect(notebook.panel.locator(".gw-details")).to_be_hidden()
    expect(names(notebook)).to_have_text(["z", "w", "b", "plain"])
    press("Home", "Delete")
    expect(notebook.button("Cancel")).to_be_focused()
    press("Shift+Tab", "Enter")
    expect(names(notebook)).to_have_text(["w", "b", "plain"])
    expect(notebook.panel.get_by_role("treegrid")).to_be_focused()
    expect(notebook.panel.locator(".gw-active .gw-name")).to_have_text("w")


def test_the_focus_stays_where_the_work_is(notebook):
    notebook.run("%gpu a = xp.ones(2)\n%gpu b = xp.ones(1)")
    expect(names(notebook)).to_have_text(["a", "b"])
    notebook.panel.get_by_role("searchbox").focus()
    notebook.press("ArrowDown", "ArrowUp")
    expect(notebook.button("Name")).to_be_focused()
    notebook.press("ArrowDown", "Enter", "Tab")
    expect(notebook.button("Statistics")).to_be_focused()
    notebook.press("Tab", "Enter")
    expect(notebook.button("Unkeep")).to_be_focused()
    notebook.button("Free").click()
    notebook.button("Yes, free it").click()
    expect(names(notebook)).to_have_text(["b"])
    notebook.press("Delete", "Shift+Tab", "Enter")
    expect(notebook.panel.locator(".gw-empty", has_text="The workspace is empty")).to_be_focused()


@in_both_if_full
def test_a_click_during_run_all_is_done_before_the_next_cell(notebook):
    notebook.run(f"%gpu a = xp.ones(3)\n%gpu b = xp.ones({4 * MiB}, 'u1')")
    notebook.start(WAIT_FOR_FILE)
    notebook.start("del a; print('a' in ws, row('b').location)")
    expect(notebook.panel.locator(".gw-status")).to_contain_text("running")
    for name, label in [("a", "Keep"), ("b", "Park")]:
        notebook.row(name).click()
        notebook.button(label).click()
        expect(notebook.row(name)).to_contain_text("queued")
    notebook.wait_for_delivery()
    (notebook.server.directory / "go").touch()
    assert notebook.finish() == "True parked"


def test_no_double_click_destroys_or_reverses_anything(notebook):
    notebook.run(f"%gpu weights = xp.ones({4 * MiB}, 'u1')")
    notebook.resize(430, 900)
    row = notebook.row("weights")
    row.dblclick()
    free = notebook.button("Free")
    free.dblclick()
    expect(notebook.panel.locator(".gw-question:visible")).to_contain_text("Free weights (4.0 MiB)?")
    below_free = free.bounding_box()["y"] + free.bounding_box()["height"]
    assert notebook.button("Yes, free it").bounding_box()["y"] > below_free
    notebook.button("Cancel").click()

    box = notebook.button("Park").bounding_box()
    notebook.page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    for count in (1, 2):  # However slow the second click is, it lands on Unpark.
        notebook.page.mouse.down(click_count=count)
        notebook.page.mouse.up(click_count=count)
        expect(notebook.button("Unpark")).to_be_enabled()
    assert notebook.run("print(row('weights').location)") == "parked"


def test_old_statistics_are_marked_and_holders_are_found_again(notebook):
    notebook.run("%gpu x = 1e6 + xp.linspace(0, 0.1, 11)")
    notebook.row("x").click()
    notebook.button("Statistics").click()
    details = notebook.panel.locator(".gw-details")
    expect(details).to_contain_text(re.compile(r"min 1000000max 1000000\.1mean 1000000\.05"))
    notebook.run("globals()['x'][:] = np.nan; head = globals()['x'][:1]")
    expect(details).to_contain_text("del head")
    expect(details.locator(".gw-old")).to_contain_text(re.compile(r"as of cell \[3\].*NaN 0"))
    notebook.button("Statistics").click()
    expect(details).to_contain_text("NaN 11")
    expect(details.locator(".gw-old")).to_have_count(0)


def test_statistics_of_an_attached_entry_are_dated(notebook):
    notebook.run("%gpu --keep x = xp.ones(3)", "%gpu attach x --from {ws.snapshot().name} --as theirs")
    notebook.row("theirs").click()
    notebook.button("Statistics").click()
    expect(notebook.panel.locator(".gw-old")).to_contain_text(re.compile("its owner may have changed it.*mean 1"))


def test_details_question_and_outcome_are_at_the_row_and_in_view(notebook):
    notebook.resize(1366, 768)
    notebook.run("for n in range(60): ws.declare(f'a{n}', lambda: xp.zeros(1), keep=True)")
    expect(notebook.panel).to_contain_text("60 declared")
    notebook.panel.get_by_role("treegrid").focus()
    notebook.press("PageDown", "PageDown", "PageDown", "Enter")
    row, details = notebook.panel.locator(".gw-active"), notebook.panel.locator(".gw-details")
    name = row.locator(".gw-name").inner_text()
    expect(details).to_contain_text("the workspace")
    for part in (row, details):
        expect(part).to_be_in_viewport(ratio=0.95)
    assert details.bounding_box()["y"] == pytest.approx(row.bounding_box()["y"] + row.bounding_box()["height"], abs=1)
    notebook.press("Delete")
    expect(details.locator(".gw-question")).to_be_in_viewport(ratio=0.95)
    notebook.press("Shift+Tab", "Enter")
    outcome = notebook.panel.locator(".gw-inset").get_by_text(f"Freed {name}")
    expect(outcome).to_be_in_viewport(ratio=0.95)
    expect(outcome).to_have_count(0)  # It expires.


def test_the_details_go_with_a_row_that_is_filtered_away(notebook):
    notebook.run("%gpu first = xp.ones(2)\n%gpu second = xp.ones(1)")
    notebook.row("first").click()
    expect(notebook.button("Free")).to_be_visible()
    notebook.panel.get_by_role("searchbox").fill("second")
    expect(names(notebook)).to_have_text(["second"])
    expect(notebook.button("Free")).to_have_count(0)
    expect(notebook.panel.get_by_role("searchbox")).to_be_focused()


def test_a_kept_array_with_no_variable_is_marked_and_can_be_restored(notebook):
    notebook.run("%gpu --keep a = xp.arange(3)", "del a")
    expect(notebook.row("a")).to_contain_text("no variable")
    notebook.row("a").click()
    notebook.button("Restore").click()
    expect(notebook.row("a")).not_to_contain_text("no variable")
    assert notebook.run("print(a.tolist())") == "[0, 1, 2]"


def test_trim_and_park_give_true_figures(notebook):
    notebook.run(f"%gpu a = xp.ones({4 * MiB}, 'u1')", "%gpu trim")
    notebook.run(f"gc.disable(); cycle = [xp.ones({128 * MiB}, 'u1')]; cycle.append(cycle); del cycle")
    notebook.button("Trim").click()
    expect(notebook.panel.get_by_role("status")).to_contain_text(re.compile(r"Gave back 1[23]\d\.\d MiB"))
    notebook.row("a").click()
    for label, location in [("Park", "parked"), ("Unpark", IN_MEMORY)]:
        notebook.button(label).click()
        expect(notebook.row("a")).to_contain_text(f"{location}[3][3]")


def test_thirty_views_are_one_holder_and_no_text_is_cut_at_690_pixels(notebook):
    notebook.run("%gpu attention_scores = xp.ones((32, 12, 16, 16), 'f4')")
    notebook.run("validation_views = list(attention_scores[:30]); del attention_scores")
    notebook.row("attention_scores").click()
    expect(notebook.panel.locator(".gw-release")).to_have_text(["del validation_views"])
    for width in (690, 1000, 1150, 1366):  # One for each layout.
        notebook.resize(width, 900)
        notebook.page.wait_for_function(
            """width => innerWidth === width && [...document.querySelectorAll(".gw-row > div")].every(
                (cell) => cell.scrollWidth <= cell.clientWidth && cell.getBoundingClientRect().right < width)""",
            arg=width,
        )


def test_a_model_opens_into_its_parts_and_can_be_refreshed(notebook):
    require([] if importlib.util.find_spec("torch") else ["torch"])
    make = f"import torch\ndef make(): return torch.nn.BatchNorm1d(WIDTH).to({DEVICE!r})\n%gpu --keep model = make()"
    notebook.run("%gpu width = 600", make.replace("WIDTH", "int(width)"), "%gpu width = 700")
    row = notebook.row("model")
    expect(row).to_contain_text(re.compile("1.2K parameters.*BatchNorm1d.*out of date"))
    row.click()
    expect(names(notebook)).to_have_text(["model", "parameters", "buffers", "width"])
    notebook.button("Refresh").click()
    expect(row.filter(has_text="1.4K parameters")).to_be_visible()
    expect(row).to_have_count(1)
    expect(notebook.panel.get_by_role("status")).to_contain_text("model: rebuilt")


def test_an_edit_is_marked_and_refresh_asks_before_it_discards_and_shows_its_work(notebook):
    notebook.run("def make(): return xp.ones(2)", "%gpu a = make()", "a += 1")
    notebook.run(f"def make():\n{textwrap.indent(WAIT_FOR_FILE, '    ')}\n    return xp.ones(5)")
    row = notebook.row("a")
    expect(row).to_contain_text("out of date")
    row.click()
    notebook.button("Refresh").click()
    expect(notebook.panel.locator(".gw-question:visible")).to_contain_text("discards the changes to a")
    assert notebook.run("print(a.tolist())") == "[2.0, 2.0]"
    notebook.button("Yes, refresh it").click()
    expect(notebook.panel.locator(".gw-status")).to_have_text("refreshing a")
    expect(row).to_contain_text("refreshing…")
    (notebook.server.directory / "go").touch()
    expect(row.filter(has_text="(5,)")).to_be_visible()
    expect(row).to_have_count(1)  # The old array has a row of its own until its memory is back.
    expect(notebook.panel.locator(".gw-status")).to_have_text("live")


def test_a_checkpoint_is_taken_listed_rolled_back_and_dropped(notebook):
    expect(notebook.button("Checkpoint")).to_have_count(0)
    notebook.run("%gpu --keep a = xp.arange(4.0)")
    notebook.button("Checkpoint").dblclick()
    items = notebook.panel.locator(".gw-checkpoints li")
    expect(items).to_have_text([re.compile(f"latesta32 B · {IN_MEMORY} · just now")])
    notebook.run("a += 1")
    notebook.button("Roll back").click()
    expect(notebook.panel.locator(".gw-question:visible")).to_contain_text("Roll a back to latest")
    notebook.button("Yes, roll back").click()
    expect(notebook.panel.get_by_role("status")).to_contain_text("Rolled a back")
    assert notebook.run("print(a.tolist())") == "[0.0, 1.0, 2.0, 3.0]"
    notebook.button("Drop").click()
    notebook.button("Yes, drop it").click()
    expect(items).to_have_count(0)


def test_a_run_shows_where_it_is_and_can_be_freed(notebook):
    cell = "%%gpu resume adding\nfor step in range(6):\n    tick(); a += 1\n    if step == 3: wait()"
    notebook.run("import cuts; cuts.plan(True, 5)", f"def wait():\n{textwrap.indent(WAIT_FOR_FILE, '    ')}")
    notebook.run("%gpu --keep a = xp.zeros(4)")
    notebook.start(cell)
    item = notebook.panel.locator(".gw-runs li")
    expect(item).to_have_text(re.compile(r"addingrunningsaved \d+ s ago at iteration 4 of line 2"))
    (notebook.server.directory / "go").touch()
    expect(item).to_have_text(re.compile("addingcut shortsaved just now at iteration 5 of line 2"))
    item.get_by_role("button", name="Free").click()
    notebook.button("Yes, free it").click()
    expect(item).to_have_count(0)
    assert notebook.run("print(a.tolist())") == "[0.0, 0.0, 0.0, 0.0]"


@in_both
def test_the_dock_stays_in_sight_covers_no_cell_and_closes(notebook):
    notebook.resize(1366, 768)
    notebook.show("%gpu panel --dock", "print('line\\n' * 80)", "%gpu a = xp.ones(3)")
    dock, cell = notebook.page.locator(".gw-dock"), notebook.page.locator(".jp-Cell").last
    expect(notebook.page.locator(".gw-panel:visible")).to_have_count(1)
    for size, edge in [((690, 768), "bottom"), ((1366, 768), "right")]:
        notebook.resize(*size)
        expect(dock).to_have_attribute("data-edge", edge)
        cell.scroll_into_view_if_needed()
        expect(cell.locator(".jp-InputArea")).to_be_in_viewport(ratio=0.95)
        expect(dock.locator(".gw-header")).to_be_in_viewport()
        editor, beside = cell.locator(".jp-InputArea").bounding_box(), dock.bounding_box()
        start, extent = ("x", "width") if edge == "right" else ("y", "height")
        assert editor[start] + editor[extent] <= beside[start]
        expect(dock.locator(".gw-figure", has_text="Workspace")).to_be_in_viewport()
        expect(dock.locator(".gw-row")).to_be_in_viewport()
    dock.get_by_role("button", name="Close the dock").click()
    expect(dock).to_have_count(0)
    notebook.button("Dock").click()
    expect(dock).to_have_count(1)
    notebook.show("%gpu panel")
    expect(dock).to_have_count(0)


def test_outside_a_jupyter_notebook_the_panel_stays_inline(notebook):
    notebook.page.evaluate("document.querySelector('.jp-NotebookPanel').classList.replace('jp-NotebookPanel', 'other')")
    try:
        notebook.show("%gpu a = xp.ones(3)\n%gpu panel --dock")
        expect(notebook.page.locator(".gw-row:visible")).to_have_count(2)
        expect(notebook.page.locator(".gw-dock")).to_have_count(0)
    finally:
        notebook.page.evaluate("document.querySelector('.other').classList.replace('other', 'jp-NotebookPanel')")


def test_the_timeline_points_at_the_cell_that_grew(notebook):
    notebook.run(f"%gpu small = xp.ones({4 * MiB}, 'u1')", f"%gpu leak = xp.ones({256 * MiB}, 'u1')", "del small")
    readout, chart = notebook.panel.locator(".gw-readout"), notebook.panel.locator(".gw-chart")
    expect(readout).to_contain_text(re.compile(r"Cell \[4\] grew most%gpu leak.*peak \d.*workspace \+256\.0 MiB"))
    chart.scroll_into_view_if_needed()
    label = chart.get_by_text("[3]").bounding_box()
    notebook.page.mouse.move(label["x"], label["y"] - 30)
    expect(readout).to_contain_text(re.compile(r"Cell \[3\].*workspace \+4\.0 MiB"))
    chart.press("End")
    expect(readout).to_contain_text(re.compile(r"Cell \[5\]del small.*workspace \u22124\.0 MiB"))
    notebook.run(f"outside = [xp.ones({80 * MiB}, 'u1')]")
    expect(chart).to_contain_text(re.compile(r"\+25\d\.\d MiB.*\+[78]\d\.\d MiB outside"))
    notebook.run(*["pass"] * 3, f"%gpu last = xp.ones({320 * MiB}, 'u1')")
    notebook.resize(430, 900)
    notebook.page.wait_for_function("""() => {
        const [label, cell] = ["text", "rect"].map((tag) => document.querySelector(`${tag}.gw-grew-most`));
        const [text, band] = [label, cell].map((part) => part.getBoundingClientRect());
        return band.right > 350 && label.textContent.endsWith("▲") && text.right > band.left && text.right < band.right;
    }""")


def test_themes_narrow_widths_and_markup_in_names(notebook):
    notebook.run(f"held = ws.declare({MARKUP!r}, lambda: xp.ones((9, 9))) # {MARKUP}")
    notebook.show(f"%gpu w = {{{MARKUP!r}: xp.ones(3), '$x$': xp.ones(3)}}", "%gpu ls")
    notebook.row("w").click()
    expect(notebook.panel.locator(".gw-details pre")).to_contain_text(MARKUP)
    expect(notebook.page.get_by_role("cell", name=MARKUP, exact=True)).to_be_visible()
    notebook.row(MARKUP).click()
    notebook.button("Keep").click()
    expect(notebook.panel.get_by_role("status")).to_contain_text(MARKUP)
    assert notebook.page.locator(".jp-OutputArea :is(img, mjx-container)").count() == 0
    assert notebook.page.evaluate("window.injected") is None

    for theme, paper, ink in [("Dark", "17, 17, 17", "255, 255, 255"), ("Light", "255, 255, 255", "0, 0, 0")]:
        notebook.set_theme(theme)
        expect(notebook.panel).to_have_css("background-color", f"rgb({paper})")
        expect(notebook.panel).to_have_css("color", f"rgb({ink})")

    notebook.button("Statistics").click()
    notebook.resize(400, 1400)
    expect(notebook.row("w")).to_have_css("height", "46px")
    expect(notebook.panel.locator("canvas")).to_be_visible()
    notebook.page.wait_for_function("""() => {
        const panel = document.querySelector(".gw-panel"), edge = Math.min(panel.getBoundingClientRect().right, 400);
        const parts = panel.querySelectorAll("button, input, canvas, svg, figure, .gw-figure, .gw-row, .gw-size");
        return [...parts].every((part) => part.getBoundingClientRect().right <= edge);
    }""")


def test_thousands_of_arrays_in_a_layout(notebook):
    count = repeats(1200, 10_000)
    notebook.run(f"held = [ws.declare(f'a{{i}}', lambda: xp.zeros(1)) for i in range({count})]")
    notebook.show("""
        import ipywidgets
        from gpuws._notebook.panel import panel
        ipywidgets.Tab([ipywidgets.HBox([ipywidgets.Label("beside"), panel()])])
    """)
    expect(notebook.page.locator(".widget-hbox .gw-panel")).to_contain_text(f"{count:,} declared")
    notebook.panel.get_by_role("treegrid").press("End")
    expect(notebook.row(f"a{count - 1}")).to_be_in_viewport()
    assert names(notebook).count() < 40
    notebook.button("Name").click()
    notebook.button("Name").click()
    notebook.panel.get_by_role("searchbox").fill("a11")
    expect(names(notebook).first).to_have_text("a11")
    assert notebook.panel.bounding_box()["width"] > 500


def test_exported_html_has_the_last_table(notebook, browser, lab):
    notebook.show("%gpu later = xp.ones(3);")
    notebook.command("docmanager:save")
    exported = lab.python("-m", "nbconvert", "--to=html", "--no-input", "--stdout", notebook.path)
    with browser.new_context(offline=True, java_script_enabled=False) as context:
        page = context.new_page()
        page.set_content(exported.stdout)
        expect(page.get_by_role("cell", name="later")).to_be_visible()


def test_the_modules_pass_their_lint_and_type_check():
    require([] if shutil.which("npm") and (ROOT / "node_modules/.bin/tsc").exists() else ["npm install"])
    finished = subprocess.run(["npm", "run", "check"], cwd=ROOT, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
