"""An upgrade loses nothing: not the arrays that the first release left waiting, nor any part of its interface."""

import io
import json
import os
import re
import subprocess
import tarfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from harness import PRELUDE, ROOT, lacking

RELEASED = "b68c6e8"


class Stored(NamedTuple):
    """Something that the release stores. Add a row to `STORED`, and every test below covers it."""

    declaration: str  # Run by both versions. Unless it loads a file, it prints "evaluated" if it is evaluated.
    contents: str  # An expression, evaluated by both versions, that gives a literal.
    afterwards: str = "pass"  # Run by the release alone.
    status: str = "reattached"


INPUTS = """
import dataclasses
@dataclasses.dataclass
class Config: rows: int; scale: float
def loud(value): print("evaluated"); return value
def ramp(config): return xp.arange(config.rows) * config.scale * factor
def whole(a): return a.shape, a.dtype.name, a.flags.f_contiguous, hashlib.sha1(gpuws.to_host(a).tobytes()).hexdigest()
import glob, hashlib
rng = np.random.default_rng(0)
config, factor, n, options, base = Config(5, 0.5), 3, 7, {"pad": [1, 2], "mode": "edge"}, xp.arange(12.0)
"""
STORED = {
    "small": Stored("%gpu --keep small = loud([1, 2, 3])", "whole(small)"),
    "large": Stored("%gpu --keep large = loud(xp.arange(1 << 20, dtype='f4').reshape(1024, -1).T)", "whole(large)"),
    "empty": Stored("%gpu --keep empty = loud(xp.zeros((0, 3)))", "whole(empty)"),
    "weights": Stored(
        "%gpu --keep weights = loud({'w': xp.arange(1 << 19), 7: xp.ones(3, 'f2')})",
        "{key: whole(member) for key, member in weights.items()}",
    ),
    "trained": Stored(
        "%gpu --keep trained = loud(xp.zeros(4))",
        "whole(trained)",
        afterwards="trained += 5",
        status="reattached (modified; --fresh resets)",
    ),
    "parked": Stored("%gpu --keep parked = loud(xp.arange(1 << 19) * 2)", "whole(parked)", "%gpu park parked"),
    "by_values": Stored("%gpu --keep by_values = loud(xp.pad(xp.arange(n), options['pad']))", "whole(by_values)"),
    "by_container": Stored("%gpu --keep by_container = loud([len(str(options))])", "whole(by_container)"),
    "by_function": Stored("%gpu --keep by_function = loud(ramp(config))", "whole(by_function)"),
    "by_arrays": Stored("%gpu --keep by_arrays = loud(base[:3] * small + len(large))", "whole(by_arrays)"),
    "by_file": Stored("%gpu --keep by_file = loud(np.loadtxt('table.txt'))", "whole(by_file)"),
    "by_own_load": Stored("%gpu --keep by_own_load = loud(gpuws.load('scan.npy'))", "whole(by_own_load)"),
    "by_link": Stored("%gpu --keep by_link = loud(np.load('link.npy'))", "whole(by_link)"),
    "by_listing": Stored(
        "%gpu --keep by_listing = loud([np.load(p) for p in glob.glob('s*.npy')])", "whole(by_listing)"
    ),
    "by_draw": Stored(
        "%gpu --keep by_draw = loud(np.random.rand(3))",
        "whole(by_draw)",
        status="reattached (np.random.rand not checked)",
    ),
    "by_generator": Stored(
        "%gpu --keep by_generator = loud(rng.random(3))", "whole(by_generator)", status="reattached (rng not checked)"
    ),
    "by_native": Stored("%gpu --keep by_native = loud([callable(gpuws.resolve)])", "whole(by_native)"),
    "loaded": Stored("%gpu load --keep loaded scan.npy", "whole(loaded)"),
    "built": Stored("%%gpu build --keep built\nstep = base + n\nbuilt = loud(step * 2)", "whole(built)"),
    "by_key": Stored("by_key = ws.declare('by_key', lambda: loud([n]), (n, 'v1'), True)", "whole(by_key)", status=""),
}

# Run by each version. It prints, for every public name, the arguments that it takes.
INTERFACE = """
import dataclasses, inspect, json, gpuws, numpy as np, traitlets.config
ws, found = gpuws.workspace(), {}
def add(label, value):
    arguments = inspect.signature(value).parameters.values() if inspect.isroutine(value) else ()
    found[label] = [[argument.name, argument.kind.name, repr(argument.default)] for argument in arguments]
def add_members(label, value):
    inherited = dir(traitlets.config.Configurable) if value is ws else dir(object)
    for name in set(dir(value)) - set(inherited):
        if not name.startswith("_") or name in ("__getitem__", "__contains__", "__iter__", "__enter__", "__await__"):
            add(f"{label}.{name}", inspect.getattr_static(value, name, None))
for name in gpuws.__all__:
    add(name, getattr(gpuws, name))
a = ws.declare("a", lambda: [1]); ordinary = np.ones(1 << 20); state = ws.snapshot()
results = {
    "workspace": ws, "snapshot": state, "array": state.arrays[0], "device": state.devices[0],
    "part": state.devices[0].parts[0], "variable": state.variables[0], "why": ws.why("a"),
    "holder": ws.why("a").holders[0], "pin": gpuws.pin(ordinary), "handle": gpuws.handle(a),
    "transfer": gpuws.to_host_async(a), "channel": gpuws.channel(3),
}
for label, value in results.items():
    add_members(label, value)
print(json.dumps(found))
"""


def unpack_release(folder):
    archive = subprocess.run(["git", "archive", RELEASED, "gpuws", "nbextension"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        lacking(f"git history that has {RELEASED}, or a copy of that commit in GPUWS_RELEASED_DIR")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")


@pytest.fixture
def as_released(lab, made_once):
    """The environment that makes a kernel or a script import the release, and start the release's keeper."""
    given = os.environ.get("GPUWS_RELEASED_DIR")
    folder = Path(given).resolve() if given else made_once("released", unpack_release)
    return {"PYTHONPATH": f"{folder}{os.pathsep}{lab.env['PYTHONPATH']}"}


def is_released(kernel):
    return kernel.value("'gpuws._core' in sys.modules")


@pytest.fixture
def left_waiting(lab, as_released):
    """Has the release store everything in the workspace `w` and exit. Gives each name's contents."""
    np.savetxt(lab.directory / "table.txt", [[1, 2], [3, 4]])
    np.save(lab.directory / "scan.npy", np.arange(6, dtype="i2"))
    (lab.directory / "link.npy").symlink_to("scan.npy")
    old = lab.kernel(GPUWS_WORKSPACE="w", **as_released)
    assert is_released(old)
    old.run(INPUTS, *(stored.declaration for stored in STORED.values()))
    old.run(*(stored.afterwards for stored in STORED.values()))
    contents = {name: old.value(stored.contents) for name, stored in STORED.items()}
    old.stop(now=False)
    return contents


def assert_all_reattach(kernel, contents):
    kernel.run(INPUTS)
    printed = {name: kernel.run(stored.declaration) for name, stored in STORED.items()}
    assert {name: text.split("  ")[-1] for name, text in printed.items()} == {n: s.status for n, s in STORED.items()}
    assert "evaluated" not in "".join(printed.values())
    assert {name: kernel.value(stored.contents) for name, stored in STORED.items()} == contents


def test_what_the_release_stored_reattaches_whole_through_its_own_keeper(lab, left_waiting):
    keeper = lab.keeper()
    k = lab.kernel(GPUWS_WORKSPACE="w")
    assert not is_released(k) and k.value("(list(ws), row('parked').parked)") == (list(STORED), True)
    assert_all_reattach(k, left_waiting)
    k.restart(crash=True)  # The descriptions are now today's, and the keeper is still the release's.
    k.run(PRELUDE)
    assert_all_reattach(k, left_waiting)
    assert lab.keeper() == keeper


def test_inputs_that_changed_over_the_upgrade_are_noticed(lab, left_waiting):
    np.savetxt(lab.directory / "table.txt", [[1, 2], [3, 4], [5, 6]])
    k = lab.kernel(GPUWS_WORKSPACE="w")
    k.run(INPUTS, "%gpu restore small large", "n += 1; factor += 1; base[0] = 9; options['mode'] = 'wrap'")
    for name in ("by_values", "by_container", "by_function", "by_arrays", "by_file", "built"):
        assert "rebuilt" in k.run(STORED[name].declaration), name


def test_the_release_reattaches_a_plain_array_with_todays_records(lab, as_released):
    cells = ["def make(): return np.random.rand(2)", "%gpu --keep --watch scan.npy x = make() + np.load('scan.npy')"]
    np.save(lab.directory / "scan.npy", 1)
    k = lab.kernel(GPUWS_WORKSPACE="w")
    assert "out of date" in k.run(*cells, cells[0] + " + 1", cells[1])
    contents = k.value("x.tolist()")
    k.stop(now=False)
    assert lab.kernel(GPUWS_WORKSPACE="w", **as_released).value("ws['x'].tolist()") == contents


def test_the_release_cannot_overwrite_an_entry_in_a_format_that_it_does_not_know(lab, as_released):
    start = "import gpuws; ws = gpuws.workspace(); "
    lab.script(start + "ws.declare('anchor', lambda: [0], keep=True)", GPUWS_WORKSPACE="w", **as_released)
    too_large_for_format_1 = "{f'{n:01000}': [n] for n in range(1100)}"
    lab.script(start + f"ws.declare('x', lambda: {too_large_for_format_1}, keep=True)", GPUWS_WORKSPACE="w")
    old = lab.python("-c", start + "ws.declare('x', lambda: [5], keep=True)", GPUWS_WORKSPACE="w", **as_released)
    assert old.returncode == 0 and "Upgrade to reattach it" in old.stderr
    check = "print(ws['x'].tolist(), sum(int(member[0]) for member in ws['x_earlier'].values()))"
    assert lab.python("-c", start + check, GPUWS_WORKSPACE="w").stdout == f"[5] {sum(range(1100))}\n"


OBJECTS = """
import gpuws, numpy as np
ws, xp = gpuws.workspace(), gpuws.xp
class Net:
    def __init__(self): self.w, self.host, self.steps = xp.arange(1 << 19), np.ones(999), 0
def loud(value): print("evaluated"); return value
net = ws.declare("net", lambda: loud(Net()), keep=True)
user = ws.declare("user", lambda: loud({"of": [net], "note": "x" * (2 << 20)}), keep=True)
print(int(net.w[-1]), int(net.host.sum()), net.steps, user["of"][0] is net, len(user["note"]))
net.w += 1; net.steps += 1
"""


def test_objects_come_back_through_the_releases_keeper_and_its_client_leaves_them_whole(lab, as_released):
    start = "import gpuws; ws = gpuws.workspace(); "
    lab.script(start + "ws.declare('anchor', lambda: [0], keep=True)", GPUWS_WORKSPACE="w", **as_released)
    keeper = lab.keeper()
    assert lab.script(OBJECTS, GPUWS_WORKSPACE="w") == f"evaluated\nevaluated\n{(1 << 19) - 1} 999 0 True {2 << 20}"
    meddling = "ws.declare('net', lambda: [5], keep=True); ws.restore(); ws.free(*ws)"
    old = lab.python("-c", start + meddling, GPUWS_WORKSPACE="w", **as_released)
    assert old.returncode == 0 and old.stderr.count("Upgrade to reattach it") == 2, old.stderr
    assert lab.script(OBJECTS, GPUWS_WORKSPACE="w") == f"{1 << 19} 999 1 True {2 << 20}"
    assert lab.keeper() == keeper


def test_attaching_through_the_releases_keeper_says_what_to_do(lab, as_released):
    lab.script(
        "import gpuws; gpuws.workspace().declare('x', lambda: [1], keep=True)", GPUWS_WORKSPACE="w", **as_released
    )
    refused = lab.python("-c", "import gpuws; gpuws.attach('x', 'w')")
    assert "earlier gpuws, which cannot share memory. Nothing is lost" in refused.stderr


def test_every_public_name_and_argument_of_the_release_is_still_there(lab, as_released):
    # Both run on the host backend, where every one of these objects can be made. The interface is the same on CUDA.
    then = json.loads(lab.script(INTERFACE, GPUWS_BACKEND="host", **as_released))
    now = json.loads(lab.script(INTERFACE, GPUWS_BACKEND="host"))
    assert len(then) > 100 and then.keys() - now.keys() == set()
    for label, arguments in then.items():
        by_position = [argument for argument in arguments if "POSITIONAL" in argument[1]]
        added = [argument for argument in now[label] if argument not in arguments]
        assert now[label][: len(by_position)] == by_position, label
        assert all(argument in now[label] for argument in arguments), label
        assert all("VAR_" in kind or "_empty" not in default for _, kind, default in added), label


def test_every_magic_flag_and_command_of_the_release_is_still_in_the_help(lab, as_released):
    code = """
    import contextlib, gpuws.__main__, IPython
    shell = IPython.InteractiveShell.instance(); shell.extension_manager.load_extension("gpuws")
    shell.run_line_magic("gpu", "help")
    for command in ("ls", "free", "doctor"):
        with contextlib.suppress(SystemExit): gpuws.__main__.main([command, "--help"])
    """
    then, now = (set(re.findall(r"--\w+|%gpu \w+|gpuws \w+ \[", lab.script(code, **env))) for env in (as_released, {}))
    assert len(then) > 20 and then - now == set()
