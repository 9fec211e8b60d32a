"""The kernel's half of the panel. These need no browser."""

import ipykernel
import pytest
from harness import BACKEND, PRELUDE, MiB, eventually, repeats
from panel_client import WIDGET_VIEW, PanelClient

MARKUP = "<img src=x onerror=alert(1)>"
WAIT_FOR_FILE = "print('waiting', flush=True)\nwhile not os.path.exists('go'): time.sleep(0.01)"
THREADS = "[t.name for t in __import__('threading').enumerate() if t.name == 'gpuws-panel']"
CLOSE_WIDGETS = "__import__('ipywidgets').Widget.close_all()"


@pytest.fixture
def panel(k):
    yield PanelClient(k).show()
    del k.client.get_iopub_msg
    k.run(CLOSE_WIDGETS)


def test_loading_imports_no_widget_library_and_starts_nothing(lab):
    k = lab.kernel(load=False)
    k.run("%load_ext gpuws", "import sys, gpuws, internals", "pass")
    assert k.value("[name for name in ('anywidget', 'ipywidgets', 'cupy') if name in sys.modules]") == []
    assert k.value("internals.has_started()") is False
    assert k.value(THREADS) == []


def test_a_row_says_why_it_is_out_of_date(k, panel):
    k.run(
        "def make(): return xp.asarray([1])",
        "%gpu a = make()",
        "%gpu b = a + 1",
        "%gpu c = b + 1",
        "def make(): return xp.asarray([2])",
        "%gpu a = make()",
    )
    reasons = [panel.rows[name].get("outOfDate") for name in "abc"]
    assert reasons == [None, "a was rebuilt", "declared from b, which is out of date"]
    k.run("%gpu refresh")
    assert not any(row.get("outOfDate") for row in panel.rows.values())


def test_rows_come_and_go(k, panel):
    assert panel.rows == {}
    k.run("%gpu --keep a = xp.zeros((3, 4), 'f4')")
    made = k.value("row('a').made_in")
    k.run("a.sum();")
    expected = {"shape": "(3, 4)", "dtype": "float32", "size": 48, "location": "device", "kept": True}
    assert panel.rows["a"].items() >= (expected | {"madeIn": made, "namedIn": made + 1}).items()
    assert "xp.zeros((3, 4), 'f4')" in panel.rows["a"]["declaration"]
    k.run("%gpu free a")
    assert panel.rows == {}


def test_dicts_held_arrays_and_ordinary_variables(k, panel):
    k.run("%gpu w = {'q': xp.ones(4), 'k': xp.ones(8)}", "%gpu big = xp.ones(1000)", "head = big[:1]; del big")
    k.run("plain = xp.ones(512)")
    rows = panel.rows
    assert rows.keys() == {"w", "w['q']", "w['k']", "big", "plain"}
    assert rows["w['k']"]["parent"] == rows["w"]["id"]
    assert (rows["big"]["dropped"], rows["big"]["holders"], rows["big"]["size"]) == (True, ["head"], 8000)
    assert rows["plain"]["family"] == ("CuPy array" if BACKEND == "cuda" else "NumPy array")
    assert panel.click("holders", "big")["holders"]["holders"] == [
        {"path": "head", "what": "a view", "release": "del head"}
    ]
    assert panel.click("holders", "plain")["holders"]["holders"][0]["release"] == "del plain"
    k.run("del w['q'], head, plain")
    assert panel.rows.keys() == {"w", "w['k']"}


def test_the_bar_adds_up_and_unknown_figures_are_not_zero(k, panel):
    k.run(f"%gpu a = xp.ones({8 * MiB}, 'u1')", f"%gpu b = xp.ones({4 * MiB}, 'u1')", "%gpu park b")
    k.run(f"c = xp.ones({2 * MiB}, 'u1')")
    summary = panel.items["summary"]
    (device,) = summary["devices"]
    assert (summary["backend"], summary["parked"]) == (BACKEND, 4 * MiB)
    assert device["parts"]["workspace"] == 8 * MiB
    assert device["parts"]["variable"] >= 2 * MiB
    assert sum(device["parts"].values()) == device["total"]
    assert BACKEND == "cuda" or device["utilisation"] is None


def test_each_button_does_its_work(k, panel):
    k.run(f"%gpu a = xp.ones({4 * MiB}, 'u1')")
    for action, kept, location in [
        ("keep", True, "device"),
        ("park", True, "parked"),
        ("unpark", True, "device"),
        ("unkeep", False, "device"),
    ]:
        assert "error" not in panel.click(action, "a")
        assert k.value("(row('a').kept, row('a').location)") == (kept, location)
        assert (panel.rows["a"].get("kept", False), panel.rows["a"]["location"]) == (kept, location)
    assert panel.click("free", "a")["text"] == "Freed a (4.0 MiB)."
    assert k.value("('a' in globals(), settled().device_bytes)") == (False, 0)
    assert panel.rows == {}


def test_trim_collects_a_cycle(k, panel):
    k.run(f"gc.disable(); cycle = [ws.declare('a', lambda: xp.ones({4 * MiB}, 'u1'))]; cycle.append(cycle)")
    k.value("(globals().pop('cycle'), None)[1]")
    answer = panel.click("trim")
    k.run("gc.enable()")
    assert answer["text"].startswith("Gave back")
    assert panel.rows == {}


def test_free_names_the_holder_that_is_left(k, panel):
    k.run("%gpu a = xp.ones(9)", "view = a[1:]")
    assert "view still holds it" in panel.click("free", "a")["text"]
    assert panel.rows["a"]["dropped"]


def test_only_free_destroys_an_array(k, panel):
    k.run("%gpu --keep a = xp.ones(9)", "del a")
    assert "Use Free" in panel.click("unkeep", "a")["error"]
    assert k.value("row('a').kept")


def test_restore_after_a_crash_overwrites_no_variable(lab):
    k = lab.kernel()
    k.run("%gpu a = xp.arange(5)")
    k.restart(crash=True)
    k.run(PRELUDE, "a = 'mine'")
    panel = PanelClient(k).show()
    assert (panel.rows["a"]["location"], panel.rows["a"]["rescued"]) == ("waiting", True)
    assert panel.click("statistics", "a")["statistics"]["maximum"] == "4"
    assert "in use" in panel.click("restore", "a")["error"]
    assert k.value("(a, row('a').location)") == ("mine", "waiting")
    k.run("del a")
    assert panel.click("restore", "a")["text"] == "Restored a, which may be half-written."
    assert k.value("a.tolist()") == [0, 1, 2, 3, 4]


def test_an_entry_that_a_crash_may_have_torn_is_marked_until_it_is_restored(lab):
    k = lab.kernel()
    k.run("%gpu --keep a = xp.arange(5)")
    k.finish(k.start(f"a[0] = 9\n{WAIT_FOR_FILE}"), until="waiting")
    k.restart(crash=True)
    panel = PanelClient(k).show(f"{PRELUDE}\n%gpu panel")
    assert panel.rows["a"]["torn"]
    assert "half-written" in panel.click("restore", "a")["text"] and "torn" not in panel.rows["a"]


@pytest.mark.parametrize("action", ["free", "keep", "park", "statistics"])
def test_a_click_never_reaches_a_later_array_of_that_name(k, panel, action):
    k.run("%gpu a = xp.ones(3)")
    shown = panel.rows["a"]["id"]
    k.run("old = a", "%gpu a = xp.zeros(4)")
    answer = panel.answer(panel.press(action, shown))
    assert answer["statistics"]["mean"] == "1" if action == "statistics" else "nothing was done" in answer["error"]
    assert k.value("(a.size, row('a').kept, row('a').location)") == (4, False, "device")


def test_errors_go_to_the_panel_and_bad_messages_nowhere(k, panel):
    k.run(f"%gpu a = xp.ones({8 * MiB}, 'u1')", "%gpu park a", "ws.capacity = '4MiB'")
    for junk in (None, [], {"type": "click"}, {"type": "click", "request": 1, "action": [], "row": None}):
        panel.send(junk)
    assert "No room for a" in panel.click("unpark", "a")["error"]
    assert "no action called" in panel.click("explode", "a")["error"]
    assert k.run("print('quiet')") == "quiet"


def test_it_updates_during_a_busy_cell(k, panel, tmp_path):
    request = k.start(f"%gpu a = xp.ones(3)\n{WAIT_FOR_FILE}")
    panel.wait(lambda: "a" in panel.rows and panel.cells[-1]["seconds"] is None)
    assert panel.items["status"]["busy"]
    (tmp_path / "go").touch()
    k.finish(request)
    assert not panel.items["status"]["busy"]
    k.run(CLOSE_WIDGETS)
    assert k.value("sys.getswitchinterval()") == 0.005


@pytest.mark.parametrize("route", ["shell", "subshell", "await"])
def test_a_click_during_a_cell_waits_for_its_end(k, panel, tmp_path, route):
    if route == "subshell" and ipykernel.version_info < (7,):
        pytest.skip("subshells came with ipykernel 7")
    subshell = panel.new_subshell() if route == "subshell" else None
    wait = WAIT_FOR_FILE.replace(
        "time.sleep", "await __import__('asyncio').sleep" if route == "await" else "time.sleep"
    )
    k.run("%gpu a = xp.ones(3)")
    request = k.start(f"{wait}\nsurvived = 'a' in ws")
    k.finish(request, until="waiting")
    click = panel.press("free", panel.rows["a"]["id"], subshell)
    panel.listen(0.5)
    assert click not in panel.answers
    (tmp_path / "go").touch()
    assert panel.answer(click)["text"].startswith("Freed a")
    assert k.value("(survived, 'a' in ws)") == (True, False)


def test_a_click_overtakes_the_cells_that_are_queued_and_is_done_once(k, panel, tmp_path):
    k.run("%gpu --keep a = xp.ones(3)")
    running, queued = k.start(WAIT_FOR_FILE), k.start("seen = len(ws.snapshot().checkpoints)")
    k.finish(running, until="waiting")
    panel.press("checkpoint")
    panel.listen(0.5)
    (tmp_path / "go").touch()
    k.finish(queued)
    assert k.value("(seen, len(ws.snapshot().checkpoints))") == (1, 1)


def test_a_rollback_goes_to_the_checkpoint_that_was_shown(k, panel):
    k.run("%gpu --keep a = xp.zeros(3)", "%gpu checkpoint")
    (shown,) = (key for key in panel.items if key.startswith("checkpoint:"))
    k.run("a += 1", "%gpu checkpoint", "a[0] = np.nan")
    assert "NaN" in panel.click("checkpoint")["error"] and "checkpoint latest~1" in k.run("%gpu why")
    assert panel.answer(panel.press("rollback", shown))["text"] == "Rolled a back to checkpoint latest~1."
    assert k.value("a.tolist()") == [0, 0, 0]
    k.run("%gpu checkpoint")
    assert shown not in panel.items and "nothing was done" in panel.answer(panel.press("rollback", shown))["error"]


@pytest.mark.parametrize("failure", ["None", "1 / 0"], ids=["lost", "raising"])
def test_it_is_right_after_a_cell_where_threads_cannot_send(k, panel, failure):
    k.run(f"""
        import comm, threading
        channel, tried = comm.get_comm_manager().comms[{panel.comm_id!r}], threading.Event()
        def send(*args, send=channel.send, **kwargs):
            if threading.current_thread() is threading.main_thread(): return send(*args, **kwargs)
            if 'row:' in str(kwargs): tried.set()
            return {failure}
        channel.send = send
    """)
    k.run("%gpu a = xp.ones(3)\nassert tried.wait(60)")
    assert list(panel.rows) == ["a"]
    assert k.run("tried.clear(); del a; assert tried.wait(60)") == ""
    assert panel.rows == {}


def test_the_timeline_shows_each_cells_change_and_peak(k, panel, tmp_path):
    k.run(f"%gpu a = xp.ones({8 * MiB}, 'u1')")
    request = k.start(f"%gpu b = xp.ones({64 * MiB}, 'u1')\n{WAIT_FOR_FILE}\ndel b")
    panel.wait(lambda: any(workspace == 72 * MiB for workspace, _ in panel.cells[-1]["samples"]))
    (tmp_path / "go").touch()
    k.finish(request)
    k.run(f"%%capture\nleak = [xp.ones({64 * MiB}, 'u1')]")
    grew, spiked, leaked = panel.cells[-3:]
    assert [cell["after"][0] - cell["before"][0] for cell in (grew, spiked, leaked)] == [8 * MiB, 0, 0]
    assert spiked["peak"] - sum(spiked["before"]) > 60 * MiB
    assert leaked["after"][1] - leaked["before"][1] == pytest.approx(64 * MiB, abs=4 * MiB)
    assert (grew["number"], leaked["caption"]) == (k.value("row('a').made_in"), "%%capture")


def test_the_timeline_is_bounded_and_begins_before_the_panel(lab):
    k = lab.kernel()
    k.run("%gpu a = xp.ones(3)")
    for _ in range(210):
        k.run("pass")
    k.run(f"%gpu b = xp.ones({8 * MiB}, 'u1')")
    panel = PanelClient(k).show()
    leak = panel.cells[-2]
    assert len(panel.cells) == 200
    assert (leak["after"][0] - leak["before"][0], leak["peak"]) == (8 * MiB, None)


def test_it_holds_no_array_alive(k, panel):
    k.run("%gpu a = xp.ones((9, 9))", "b = xp.ones(9)", "import weakref; refs = weakref.ref(a), weakref.ref(b)")
    for name in "ab":
        assert "error" not in panel.click("statistics", name) | panel.click("holders", name)
    k.run("gc.disable(); del a, b")
    try:
        eventually(lambda: k.value("[ref() is None for ref in refs]") == [True, True])
    finally:
        k.run("gc.enable()")


def test_thousands_of_arrays_travel_in_small_messages(k, panel):
    count = repeats(1500, 10_000)
    k.run(f"held = [ws.declare(f'a{{i}}', lambda: xp.zeros(1)) for i in range({count})]")
    assert len(panel.rows) == count
    panel.items.clear()
    panel.send({"type": "hello"})  # As after a page reload.
    panel.wait(lambda: len(panel.items) > count and len(panel.rows) == count)
    k.run("pass")
    assert max(panel.sizes) < 50_000
    panel.sizes.clear()
    k.run("del held[-1]")
    assert f"a{count - 1}" not in panel.rows
    assert sum(panel.sizes) < 50_000


def test_showing_it_again_adds_no_thread_or_comm(k, panel):
    comms = set(panel.open_comms)
    for _ in range(3):
        panel.show()
    assert (panel.open_comms, k.value(THREADS)) == (comms, ["gpuws-panel"])
    k.run(CLOSE_WIDGETS)
    assert (panel.open_comms, k.value(THREADS)) == (set(), [])
    panel.show("%gpu a = xp.ones(3)\n%gpu panel")
    assert list(panel.rows) == ["a"]


@pytest.mark.parametrize(
    "purge", ["", "for m in [m for m in sys.modules if m.startswith('gpuws')]: del sys.modules[m]"]
)
def test_a_reload_closes_it_and_keeps_the_history(lab, purge):
    k = lab.kernel()
    panel = PanelClient(k).show()
    k.run("%gpu a = xp.ones(3)", f"{purge}\nimport gpuws\n%reload_ext gpuws")
    assert (panel.open_comms, k.value(THREADS)) == (set(), [])
    panel.show()
    assert "%gpu a = xp.ones(3)" in [cell["caption"] for cell in panel.cells]
    assert panel.click("free", "a")["text"].startswith("Freed")
    k.run("%unload_ext gpuws")
    assert (panel.open_comms, k.value(THREADS)) == (set(), [])


def test_it_goes_into_a_layout(k):
    code = "import ipywidgets\nfrom gpuws._notebook.panel import panel\nbox = ipywidgets.HBox([panel()])"
    assert k.attempt(code).shown == []
    assert k.value("isinstance(box.children[0], ipywidgets.DOMWidget)")
    k.run(CLOSE_WIDGETS)


def test_exit_with_a_panel_open_is_clean(lab):
    k = lab.kernel()
    panel = PanelClient(k).show()
    k.run("%gpu a = xp.ones(3)")
    panel.click("statistics", "a")
    process, log = k.manager.provisioner.process, lab.directory / "kernel.log"
    before = log.read_text()
    k.start("exit()")
    assert process.wait(60) == 0
    assert log.read_text() == before


def test_the_static_table_follows_the_workspace_and_escapes_names(k, panel):
    k.run(f"held = ws.declare({MARKUP!r}, lambda: xp.ones(3))")
    widget, table = k.attempt("%gpu panel").shown
    assert WIDGET_VIEW in widget
    for bundle in (table, panel.table, *k.attempt("%gpu ls").shown):
        assert MARKUP in bundle["text/plain"]
        assert "&lt;img src=x" in bundle["text/html"] and "<img" not in bundle["text/html"]
    k.run("del held")
    assert "The workspace is empty" in panel.table["text/html"]


def test_a_terminal_gets_the_table(lab):
    code = "%load_ext gpuws\n%gpu weights = xp.ones(3);\n%gpu panel\nimport sys; print('anywidget' in sys.modules)"
    finished = lab.python("-m", "IPython", "--no-banner", "-c", code)
    assert finished.returncode == 0, finished
    assert "weights  (3,)" in finished.stdout and finished.stdout.strip().endswith("False")


@pytest.mark.gpu
def test_it_never_waits_for_a_running_kernel(k, panel):
    k.run(f"%gpu a = xp.ones({4 * MiB}, 'u1')", "%gpu b = xp.ones(3)", "import latch; work = latch.Latch()")
    try:
        assert "busy" in panel.click("statistics", "a")["error"]
        assert "error" not in panel.click("keep", "a") | panel.click("holders", "a") | panel.click("free", "b")
        assert panel.rows["b"]["location"] == "pending"
        assert k.value("work.holding")
        click = panel.press("park", panel.rows["a"]["id"])
    finally:
        k.run("work.open()")
    assert panel.answer(click)["text"] == "Parked a."


@pytest.mark.gpu
def test_it_works_after_a_fatal_error(lab):
    k = lab.kernel()
    panel = PanelClient(k).show()
    k.run("%gpu a = xp.ones(3)")
    k.attempt("import latch; latch.ruin_context()")
    assert k.run("time.sleep(0.3)") == ""
    assert panel.items["summary"]["fatalError"] and "a" in panel.rows
    assert "Restart the kernel" in panel.click("statistics", "a")["error"]


def test_an_edit_is_listed_as_out_of_date_until_it_is_undone(sh, tmp_path):
    (tmp_path / "sizes.py").write_text("def size(): return 2")
    sh.run("sys.path.insert(0, '.'); import importlib, sizes; del sys.path[0]", "def fill(): return 1")
    sh.run("def make(): return xp.full(2, fill())", "%gpu a = make()\n%gpu b = a + 1\n%gpu --once c = make()")
    sh.run("%gpu d = xp.ones(sizes.size())")
    stale = "{a.name: a.out_of_date for a in ws.snapshot().arrays if a.out_of_date}"
    sh.run("def fill():\n    return 1  # The same.")
    assert sh.value(stale) == {}
    assert "out of date: fill changed" in sh.run("def fill(): return 2", "%gpu ls")
    assert sh.value(stale) == {"a": "fill changed", "b": "declared from a, which is out of date"}
    sh.run("def fill(): return 1")
    assert sh.value(stale) == {}
    (tmp_path / "sizes.py").write_text("def size(): return 300")
    sh.run("sys.path.insert(0, '.'); importlib.reload(sizes); del sys.path[0]")
    assert list(sh.value(stale)) == ["d"]
    sh.run("del sys.modules['sizes']")
