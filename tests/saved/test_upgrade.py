"""An upgrade loses nothing: not what an earlier release stored, nor any part of its interface."""

import json
import re
from typing import NamedTuple

import numpy as np
import pytest
from frameworks import SETUP
from harness import PRELUDE, require
from releases import FIRST, LAST


class Stored(NamedTuple):
    """Something that a release stores. Add a row to `STORED`, and every test below covers it."""

    declaration: str  # Run by both versions. Unless it loads a file, it prints "evaluated" if it is evaluated.
    contents: str  # An expression, evaluated by both versions, that gives a literal.
    afterwards: str = "pass"  # Run by the release alone.
    status: str = "reattached"


INPUTS = """
import dataclasses
@dataclasses.dataclass
class Config: rows: int; scale: float
def loud(value): print("evaluated"); return value
def ramp(config):
    "With a docstring."
    return xp.arange(config.rows) * config.scale * factor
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
        status="reattached (modified since it was declared)",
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
        status="reattached (keeps its earlier random numbers)",
    ),
    "by_generator": Stored("%gpu --keep by_generator = loud(rng.random(3))", "whole(by_generator)"),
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
a = ws.declare("a", lambda: np.ones(1)); ordinary = np.ones(1 << 20); state = ws.snapshot()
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


def leave_waiting(lab, environment):
    """Have a release store everything in the workspace `w` and exit. Gives each name's contents."""
    np.savetxt(lab.directory / "table.txt", [[1, 2], [3, 4]])
    np.save(lab.directory / "scan.npy", np.arange(6, dtype="i2"))
    (lab.directory / "link.npy").symlink_to("scan.npy")
    old = lab.kernel(GPUWS_WORKSPACE="w", **environment)
    assert old.value("gpuws.__file__").startswith(environment["PYTHONPATH"].partition(":")[0])
    old.run(INPUTS, *(stored.declaration for stored in STORED.values()))
    old.run(*(stored.afterwards for stored in STORED.values()))
    contents = contents_in(old)
    old.stop(now=False)
    return contents


def contents_in(kernel):
    return {name: kernel.value(stored.contents) for name, stored in STORED.items()}


def test_what_the_last_release_stored_reattaches_whole_through_its_own_keeper(lab, released):
    contents, keeper = leave_waiting(lab, released(LAST)), lab.keeper()
    k = lab.kernel(GPUWS_WORKSPACE="w")
    assert k.value("(list(ws), row('parked').parked)") == (list(STORED), True)
    for _ in range(2):  # The second time, the descriptions are today's, and the keeper is still the release's.
        k.run(PRELUDE, INPUTS)
        printed = {name: k.run(stored.declaration) for name, stored in STORED.items()}
        assert {n: text.split("  ")[-1] for n, text in printed.items()} == {n: s.status for n, s in STORED.items()}
        assert "evaluated" not in "".join(printed.values())
        assert contents_in(k) == contents  # The lists that it converted are still arrays.
        k.restart(crash=True)
    assert lab.keeper() == keeper
    assert "rebuilt" in k.run(PRELUDE, INPUTS, STORED["small"].declaration.replace("3]", "3, 4]"))
    assert k.value("small") == [1, 2, 3, 4]


def test_what_the_first_release_stored_opens_whole_and_its_work_reattaches(lab, released):
    contents, keeper = leave_waiting(lab, released(FIRST)), lab.keeper()
    k = lab.kernel(GPUWS_WORKSPACE="w")
    k.run(INPUTS, "%gpu restore")
    assert contents_in(k) == contents
    k.restart(crash=True)
    k.run(PRELUDE, INPUTS)
    assert "cannot be compared" in k.run(STORED["large"].declaration)
    assert "reattached (modified" in k.run(STORED["trained"].declaration)
    assert k.run(STORED["trained"].declaration).endswith("reused (modified since it was declared)")
    assert (k.value("whole(trained)"), lab.keeper()) == (contents["trained"], keeper)


@pytest.mark.parametrize("release", [FIRST, LAST])
def test_inputs_that_changed_over_the_upgrade_are_noticed(lab, released, release):
    leave_waiting(lab, released(release))
    np.savetxt(lab.directory / "table.txt", [[1, 2], [3, 4], [5, 6]])
    k = lab.kernel(GPUWS_WORKSPACE="w")
    k.run(INPUTS, "%gpu restore small large", "n += 1; factor += 1; base[0] = 9; options['mode'] = 'wrap'")
    for name in ("by_values", "by_container", "by_function", "by_arrays", "by_file", "built"):
        assert "rebuilt" in k.run(STORED[name].declaration), name


RUN = """
torch.manual_seed(0)
%gpu --keep model = mlp()
%gpu --keep opt = torch.optim.AdamW(model.parameters())
%gpu --keep schedule = torch.optim.lr_scheduler.StepLR(opt, 1, 0.5)
%gpu --keep --object history = {"losses": []}
%gpu --keep converted = torch.arange(3.0)
%gpu --keep frozen = mlp(3)
"""
STATE = "total(*model.parameters(), *moments(opt)), schedule.last_epoch, history, type(converted) is xp.ndarray"


@pytest.mark.slow
def test_the_last_releases_objects_checkpoints_and_dumps_open_whole(lab, released):
    require("torch")
    step = "history['losses'] += train(model, opt, 2, schedule)"
    old = lab.kernel(GPUWS_WORKSPACE="w", **released(LAST))
    old.run(SETUP, RUN, step, "xp.random.seed(1)", "%gpu checkpoint")
    first, drawn = old.value(STATE), old.value("xp.random.rand(2).tolist()")
    old.run(step, "%gpu dump --to saved")
    second = old.value(STATE)
    old.stop(now=False)
    k = lab.kernel(GPUWS_WORKSPACE="w")
    said = k.run(SETUP, RUN)
    assert (said.count("reattached"), said.count("modified"), k.value(STATE)) == (6, 4, second)
    k.run("%gpu rollback")
    assert (k.value(STATE), k.value("xp.random.rand(2).tolist()")) == (first, drawn)
    k.run(step)
    assert k.value(STATE) == second
    assert k.run("%gpu free --all", "%gpu restore --from saved", RUN).count("reused") == 6
    assert k.value(STATE) == second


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


def test_objects_come_back_through_the_first_releases_keeper(lab, released):
    start = "import gpuws; ws = gpuws.workspace(); "
    lab.script(start + "ws.declare('anchor', lambda: [0], keep=True)", GPUWS_WORKSPACE="w", **released(FIRST))
    keeper = lab.keeper()
    assert lab.script(OBJECTS, GPUWS_WORKSPACE="w") == f"evaluated\nevaluated\n{(1 << 19) - 1} 999 0 True {2 << 20}"
    assert lab.script(OBJECTS, GPUWS_WORKSPACE="w") == f"{1 << 19} 999 1 True {2 << 20}"
    assert lab.keeper() == keeper


def test_attaching_through_the_first_releases_keeper_says_what_to_do(lab, released):
    lab.script(
        "import gpuws; gpuws.workspace().declare('x', lambda: [1], keep=True)", GPUWS_WORKSPACE="w", **released(FIRST)
    )
    refused = lab.python("-c", "import gpuws; gpuws.attach('x', 'w')")
    assert "earlier gpuws, which cannot share memory. Nothing is lost" in refused.stderr


def test_every_public_name_and_argument_of_the_release_is_still_there(lab, released):
    # Both run on the host backend, where every one of these objects can be made. The interface is the same on CUDA.
    then = json.loads(lab.script(INTERFACE, GPUWS_BACKEND="host", **released(LAST)))
    now = json.loads(lab.script(INTERFACE, GPUWS_BACKEND="host"))
    del then["workspace.on_code_change"], then["holder.steps"]  # The changelog has one, and no manual had the other.
    assert len(then) > 100 and then.keys() <= now.keys()
    for label, arguments in then.items():
        by_position = [argument for argument in arguments if "POSITIONAL" in argument[1]]
        added = [argument for argument in now[label] if argument not in arguments]
        assert now[label][: len(by_position)] == by_position, label
        assert all(argument in now[label] for argument in arguments), label
        assert all("VAR_" in kind or "_empty" not in default for _, kind, default in added), label


def test_every_magic_flag_and_command_of_the_release_is_still_in_the_help(lab, released):
    code = """
    import contextlib, gpuws.__main__, IPython
    shell = IPython.InteractiveShell.instance(); shell.extension_manager.load_extension("gpuws")
    shell.run_line_magic("gpu", "help")
    for command in ("ls", "free", "doctor"):
        with contextlib.suppress(SystemExit): gpuws.__main__.main([command, "--help"])
    """
    then, now = (
        set(re.findall(r"--\w+|%gpu \w+|gpuws (?:ls|free|doctor)", lab.script(code, **env)))
        for env in (released(LAST), {})
    )
    assert len(then) > 20 and then - now <= {"%gpu x", "%gpu q"}  # Those are names in examples.
