"""The panel in a real Chromium, against real JupyterLab and Notebook."""

import contextlib
import os
import re
import shutil
import subprocess

import pytest
from harness import BACKEND, PRELUDE, ROOT, Lab, MiB, kill
from panel_browser import NotebookPage, Server, missing, open_browser

MARKUP = "<img src=x onerror=window.injected=1>"
WAIT_FOR_FILE = "while not os.path.exists('go'): time.sleep(0.01)\nos.remove('go')"
in_both = pytest.mark.parametrize("notebook", ["lab", "notebook"], indirect=True)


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


@pytest.fixture
def notebook(request, browser, server):
    """A notebook that shows the panel. Whatever a test does in it must be quiet, and stay on loopback."""
    with contextlib.closing(NotebookPage(browser, server, getattr(request, "param", "lab"))) as notebook:
        notebook.errors.clear()  # Jupyter's own, from starting up.
        notebook.run(PRELUDE, "%gpu panel")
        expect(notebook.panel.locator(".gw-status")).to_have_text("live")
        yield notebook
        assert notebook.errors == []
        assert [url for url in notebook.requests if not url.startswith((server.url, "blob:", "data:"))] == []


def names(notebook):
    return notebook.panel.locator(".gw-row .gw-name")


@in_both
def test_rows_come_and_go_and_buttons_work(notebook):
    panel = notebook.panel
    expect(panel.get_by_text("No arrays yet")).to_be_visible()
    expect(panel.locator(".gw-backend")).to_contain_text(f"{BACKEND} backend")
    expect(notebook.page.locator("[class^=gpuws-table]")).to_be_hidden()
    notebook.run(f"%gpu a = xp.arange({MiB}, dtype='f4').reshape(1024, -1)")
    row = notebook.row("a")
    expect(row).to_contain_text(re.compile(r"\(1024, 1024\)float324\.0 MiBdevice\[3\]\[3\]"))
    expect(panel.locator(".gw-figure", has_text="Workspace")).to_contain_text("4.0 MiB")
    row.click()
    expect(panel.locator(".gw-details")).to_contain_text(re.compile("xp.arange.*del a"))
    for label, shown in [("Keep", "kept"), ("Park", "parked"), ("Unpark", "device")]:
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


@in_both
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


@in_both
def test_reload_restart_and_restore(notebook):
    notebook.run("%gpu --keep a = xp.arange(4)")
    notebook.command("docmanager:save")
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
    notebook.run(PRELUDE, "%gpu panel")
    expect(notebook.page.locator(".gw-status")).to_have_text(["disconnected", "live"])
    expect(notebook.row("a")).to_contain_text("waiting")
    notebook.row("a").click()
    notebook.button("Restore").click()
    expect(notebook.row("a")).to_contain_text("device")
    assert notebook.run("print(a.tolist())") == "[0, 1, 2, 3]"


def test_it_catches_up_after_lost_messages(notebook):
    notebook.run("""
        from gpuws._notebook.panel import panel
        channel = panel().comm; channel.send = lambda *args, **kwargs: None
        %gpu unheard = xp.ones(3)
    """)
    expect(notebook.row("unheard")).to_have_count(0)
    notebook.run("del channel.send")
    expect(notebook.row("unheard")).to_be_visible()


@pytest.mark.parametrize("ending", ["crash", "shutdown"])
def test_it_notices_the_kernels_end(notebook, ending):
    if ending == "crash":
        kill(int(notebook.run("print(os.getpid())")))
    else:
        notebook.page.evaluate("async () => { await jupyterapp.shell.currentWidget.sessionContext.shutdown() }")
    expect(notebook.panel.locator(".gw-status")).to_have_text("disconnected", timeout=15_000)  # Before any ping.
    expect(notebook.panel).to_contain_text("Run %gpu panel again")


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

    def press(*keys):
        for key in keys:
            notebook.page.keyboard.press(key)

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


def test_themes_narrow_widths_and_markup_in_names(notebook):
    notebook.run(f"held = ws.declare({MARKUP!r}, lambda: xp.ones((9, 9))) # {MARKUP}")
    notebook.run(f"%gpu w = {{{MARKUP!r}: xp.ones(3), '$x$': xp.ones(3)}}", "%gpu ls")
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
    notebook.command("application:toggle-left-area")
    notebook.page.set_viewport_size({"width": 400, "height": 1400})
    expect(notebook.row("w")).to_have_css("height", "46px")
    expect(notebook.panel.locator("canvas")).to_be_visible()
    notebook.page.wait_for_function("""() => {
        const panel = document.querySelector(".gw-panel"), edge = Math.min(panel.getBoundingClientRect().right, 400);
        const parts = panel.querySelectorAll("button, input, canvas, svg, figure, .gw-figure, .gw-row, .gw-size");
        return [...parts].every((part) => part.getBoundingClientRect().right <= edge);
    }""")


def test_ten_thousand_arrays_in_a_layout(notebook):
    notebook.run("held = [ws.declare(f'a{i}', lambda: xp.zeros(1)) for i in range(10_000)]")
    notebook.run("""
        import ipywidgets
        from gpuws._notebook.panel import panel
        ipywidgets.Tab([ipywidgets.HBox([ipywidgets.Label("beside"), panel()])])
    """)
    expect(notebook.page.locator(".widget-hbox .gw-panel")).to_contain_text("10,000 declared")
    notebook.panel.get_by_role("treegrid").press("End")
    expect(notebook.row("a9999")).to_be_in_viewport()
    assert names(notebook).count() < 40
    assert notebook.panel.bounding_box()["width"] > 500


def test_exported_html_has_the_last_table(notebook, browser, lab):
    notebook.run("%gpu later = xp.ones(3);")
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
