"""Loading, reloading and unloading, and the magics that only report."""

import pytest
from harness import BACKEND

HOOKS = """(lambda shell: (
    {event: len(callbacks) for event, callbacks in shell.events.callbacks.items()},
    sum(type(c).__name__ == "GPUWorkspace" for c in shell.configurables),
    len(shell.Completer.custom_matchers),
    len(shell.input_transformer_manager.line_transforms), __import__("atexit")._ncallbacks(),
))(get_ipython())"""
PURGE = "for name in [n for n in sys.modules if n.split('.')[0] == 'gpuws']: del sys.modules[name]\nimport gpuws"
RELOAD_ALL = "for name in [n for n in sys.modules if n.split('.')[0] == 'gpuws']: importlib.reload(sys.modules[name])"
MODULE = """
import gpuws
state = gpuws.workspace().declare("state", lambda: gpuws.xp.zeros(3))
def version(): return {0}
LAYOUT = "{0}"
"""


def test_loading_touches_neither_cuda_nor_cupy(lab):
    k = lab.kernel(load=False)
    assert k.run("%load_ext gpuws", "import gpuws, sys; gpuws.workspace();", "%gpu help").startswith("Declare")
    assert k.value("[m for m in sys.modules if m.startswith(('cupy', 'cuda.', 'torch'))]") == []
    assert k.value("'libcuda' in open('/proc/self/maps').read()") is False
    assert lab.keeper() is None
    worker = "import multiprocessing as mp\ndef work(): return float(gpuws.xp.ones(3).sum())\n"
    assert k.run(worker + "with mp.get_context('fork').Pool(1) as pool: print(pool.apply(work))") == "3.0"


def test_every_kind_of_reload_keeps_arrays_errors_and_one_set_of_hooks(lab):
    k = lab.kernel()
    k.run("import importlib; Error = gpuws.Error; ws.capacity = '1GiB'", "%gpu x = xp.zeros(3)", "x += 1")
    hooks, where = k.value(HOOKS), k.value("address(x)")
    for reload in (
        "%reload_ext gpuws",
        "importlib.reload(gpuws);",
        RELOAD_ALL,
        PURGE,
        f"{PURGE}\n%reload_ext gpuws",
        "gpuws.load_ipython_extension(get_ipython())",
    ):
        assert k.run(reload, "%gpu x = xp.zeros(3)").endswith("reused (modified since it was declared)"), reload
        assert k.value("(address(x), gpuws.workspace() is ws, gpuws.Error is Error)") == (where, True, True)
        assert (k.value(HOOKS), k.value("ws.capacity")) == (hooks, 1 << 30)
        k.run("%gpu y = xp.ones(9)", "y", "del y", "try:\n    %gpu free y\nexcept Error:\n    pass")
        assert k.value("[a.name for a in settled().arrays]") == ["x"]


def test_unloading_removes_magics_and_hooks_and_leaves_arrays(lab):
    k = lab.kernel(load=False)
    before = k.value(HOOKS)[:-1]
    k.run("%load_ext gpuws", "%gpu x = xp.arange(3)\n%gpu --keep y = xp.ones(2)", "del y", "%unload_ext gpuws")
    assert k.value(HOOKS)[:-1] == before
    assert "not found" in k.attempt("%gpu ls").stderr and "not found" in k.attempt("%%gpu build a\na = 1").stderr
    assert k.value("(x + 1).tolist()") == [1, 2, 3]
    assert k.run("%load_ext gpuws", "%gpu x = xp.arange(3)\n%gpu --keep y = xp.ones(2)").count("reused") == 2


def test_a_modules_array_survives_every_reload_of_the_module(lab, tmp_path):
    k = lab.kernel(PYTHONDONTWRITEBYTECODE=1)
    path = tmp_path / "simulation.py"
    path.write_text(MODULE.format(1))
    k.run("%load_ext autoreload\n%autoreload 2\nimport importlib, simulation", "simulation.state += 1")
    hooks, where = k.value(HOOKS), k.value("address(simulation.state)")
    reloads = ("pass", "importlib.reload(simulation);", "del sys.modules['simulation']\nimport simulation")
    for version, reload in enumerate(reloads, 2):
        path.write_text(MODULE.format(version * 10**version))
        k.run(f"os.utime('simulation.py', (time.time() + {version},) * 2)", reload)
        state = "(simulation.version(), address(simulation.state), simulation.state.tolist())"
        assert k.value(state) == (version * 10**version, where, [1, 1, 1])
    assert k.value(HOOKS) == hooks
    assert "already declared by the module simulation" in k.refusal("%gpu state = xp.asarray([1])")


def test_ls_gives_text_and_html_in_which_names_stay_text(sh):
    assert "The workspace is empty" in sh.run("%gpu")
    sh.run(
        "%gpu --keep x = xp.ones((2, 3), 'f4')",
        r"odd = ws.declare('<img src=x onerror=1>\x1b[2J', lambda: xp.asarray([1]))",
    )
    (bundle,) = sh.attempt("%gpu ls").shown
    location = "RAM" if BACKEND == "host" else "device"
    assert bundle["text/plain"].splitlines()[1].split() == ["x", "(2,", "3)", "float32", "24", "B", location, "kept"]
    assert f"{BACKEND} backend: 2 arrays, 2.0 MiB in use" in bundle["text/plain"]
    assert "\x1b" not in bundle["text/plain"]
    assert "<img" not in bundle["text/html"] and "&lt;img src=x" in bundle["text/html"]


def test_help_and_doctor(k):
    assert k.run("%gpu help") == k.run("%gpu --help") == k.run("%gpu -h")
    rows = dict(line.split(None, 1) for line in k.run("%gpu x = xp.asarray([1])", "%gpu doctor").splitlines())
    assert rows["backend"] == BACKEND and rows["blocks"] == "shareable" and "holding 1 entry" in rows["keeper"]


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("%gpu un", ["%gpu unkeep", "%gpu unpark"]),
        ("%gpu --k", ["%gpu --keep"]),
        (
            "%gpu --keep --",
            [f"%gpu --keep --{flag}" for flag in ("cluster", "device", "fresh", "object", "once", "watch")],
        ),
        ("%gpu free ", ["%gpu free --all", "%gpu free --checkpoint", "%gpu free alpha", "%gpu free beta"]),
        ("%gpu free beta al", ["%gpu free beta alpha"]),
        ("%gpu keep al", ["%gpu keep also", "%gpu keep alpha", "%gpu keep always"]),
        ("%%gpu b", ["%%gpu build"]),
        ("%gpu y = alpha.resha", ["%gpu y = alpha.reshape"]),
    ],
)
def test_tab_completion(sh, typed, expected):
    sh.run("%gpu alpha = xp.asarray([1])\n%gpu beta = xp.asarray([2])\nalso = xp.ones(2); always = 1")
    assert sh.complete(typed) == sorted(expected)


def test_loading_from_a_profile(lab, tmp_path):
    profile = tmp_path / "ipython/profile_default"
    profile.mkdir(parents=True)
    (profile / "ipython_config.py").write_text(
        "c.InteractiveShellApp.extensions = ['gpuws']; c.GPUWorkspace.linger = 7"
    )
    k = lab.kernel(load=False)
    k.run("%gpu x = xp.asarray([1])", "import gpuws, internals; ws = gpuws.workspace()")
    assert k.value("(ws.linger, ws.snapshot().arrays[0].made_in, internals.frontend_is_busy())") == (7, 1, False)
    assert k.run("import ipywidgets; isinstance(gpuws.panel(), ipywidgets.DOMWidget)") == "True"


def test_terminal_ipython(lab):
    cell = "%gpu x = xp.ones(3)\n%gpu x = xp.ones(3)\n%gpu panel\n%gpu doctor"
    finished = lab.python("-m", "IPython", "--ext", "gpuws", "-c", cell)
    assert (finished.returncode, finished.stderr) == (0, "")
    assert "reused" in finished.stdout and "1 array" in finished.stdout and "has no name" in finished.stdout
    assert lab.keeper() is None


def test_everything_but_the_keeper_and_parking_works_on_plain_allocations(lab):
    k = lab.kernel(GPUWS_SHAREABLE=0)
    k.run("%gpu --keep x = xp.ones(4 << 20, 'u1') + 1", "%gpu y = x[:9] * 2", "y", "del x, y")
    assert k.run("%gpu --keep x = xp.ones(4 << 20, 'u1') + 1").endswith("reused")
    assert k.value("(int(x[-1]), settled().device_bytes)") == (2, 4 << 20)
    assert "Only shareable memory can be parked" in k.refusal("%gpu park x")
    assert "Entries cannot survive a restart, be parked" in k.run("%gpu doctor")
    assert lab.keeper() is None
