"""Dumps: whole or not at all, readable by other programs, and never unpickled without trust."""

import copy
import hashlib
import json
import os
import random
import shutil
import signal
import stat

import internals
import numpy as np
import pytest
from frameworks import SETUP
from harness import BACKEND, PRELUDE, ROOT, eventually, repeats, require
from safetensors.numpy import load_file

import gpuws

MANIFEST = "gpuws-dump.json"
RECORDED = ROOT / "tests/samples/dump_v1"
BOX = "class Box:\n    def __init__(self, array): self.array, self.label = array, 'made'"
SMALL = "%gpu --keep x = xp.arange(70_000.0)\n%gpu --keep box = Box(xp.ones(1000))"
STATE = "sorted(ws), settled().device_bytes"


@pytest.fixture
def dumped(sh, tmp_path):
    """A dump of `x` and `box`, which are then freed."""
    sh.run(BOX, SMALL, "x += 1; box.label = 'changed'", "%gpu dump --to saved", "%gpu free --all")
    return tmp_path / "saved"


def file_of(folder, pattern):
    (path,) = folder.glob(pattern)
    return path


def reseal(folder, change):
    """Edit a manifest as someone without the key could."""
    stored = json.loads((folder / MANIFEST).read_text())
    change(stored["contents"])
    message = json.dumps(stored["contents"], sort_keys=True, separators=(",", ":")).encode()
    (folder / MANIFEST).write_text(json.dumps(stored | {"checksum": hashlib.sha256(message).hexdigest()}))


def test_training_goes_on_from_a_dump(sh, tmp_path):
    require("torch")
    declarations = (
        "%gpu --keep model = mlp()\n%gpu --keep opt = torch.optim.AdamW(model.parameters())\n%gpu other = mlp(3)"
    )
    sh.run(SETUP, declarations, "train(model, opt, 2); weight = model[0].weight.tolist()")
    assert sh.run("%gpu dump --to 'my run'").startswith("dumped model, opt, other")
    sh.run("expected = train(model, opt, 3)", "%gpu free --all")
    assert load_file(file_of(tmp_path / "my run", "model.*.safetensors"))["0.weight"].tolist() == sh.value("weight")
    assert "state[0].exp_avg" in load_file(file_of(tmp_path / "my run", "opt.*.safetensors"))
    assert sh.run("%gpu restore --from 'my run'").count("loaded from the dump") == 3
    assert [("reused" in line, "modified" in line) for line in sh.run(declarations).splitlines()] == [
        (True, True),
        (True, True),
        (True, False),
    ]
    assert sh.run("train(model, opt, 3) == expected") == "True"
    sh.run("same = model", "%gpu restore model --from 'my run'")  # By name it replaces work, and does so in place.
    assert sh.run("same is model and train(model, opt, 3) == expected") == "True"


ARRAYS = {
    "fortran": "np.asfortranarray(np.arange(6).reshape(2, 3))",
    "wide": "np.arange(3) * 1j",
    "empty": "np.zeros((0, 3), 'f2')",
    "scalar": "np.bool_(True)",
    "brain": "np.arange(5).astype('bfloat16')",
    "large": "np.arange(17_000_001, dtype='i4')",  # It goes past the page cache.
}


def test_every_kind_of_array_comes_back_as_it_was(sh, tmp_path):
    sh.run("import ml_dtypes", *(f"%gpu {name} = {made}" for name, made in ARRAYS.items()))
    sh.run("%gpu both = {1: xp.array([1]), '1': xp.array([2]), '__metadata__': xp.array([3])}; ")
    sh.run("odd = ws.declare('../a b', lambda: gpuws.xp.array([4]))")
    sh.run("ws.dump('saved')", "%gpu free --all", "del odd; back = ws.restore(source='saved')")
    for name, made in ARRAYS.items():
        assert sh.value(f"({name}.dtype, {name}.shape) == (({made}).dtype, ({made}).shape)")
        assert sh.value(f"gpuws.to_host({name}).tobytes() == ({made}).tobytes()")
        assert sh.run(f"%gpu {name} = {made}").endswith("reused")
    assert sh.value("{k: int(a[0]) for k, a in both.items()}") == {1: 1, "1": 2, "__metadata__": 3}
    assert sh.value("fortran.flags.f_contiguous, back['../a b'].tolist()") == (True, [4])
    assert load_file(file_of(tmp_path / "saved", "fortran.*"))["fortran.T"].T.tolist() == [[0, 1, 2], [3, 4, 5]]
    assert os.listdir(tmp_path) == ["saved"]


def test_without_names_nothing_that_holds_work_is_replaced(sh, dumped):
    sh.run(SMALL, "box.array += 5")
    said = sh.run("%gpu restore --from saved")
    assert "passed over box" in said and sh.value("float(x[0]), float(box.array[0])") == (1, 6)
    assert "kept and has been modified" in sh.refusal("%gpu x = xp.ones(1)")


def test_a_dump_replaces_an_older_one_and_no_other_file(sh, dumped):
    others = {"notes.txt": b"mine", "model.safetensors": b"mine too", "manifest.json": b"{}"}
    for name, contents in others.items():
        (dumped / name).write_bytes(contents)
    sh.run("%gpu y = xp.asarray([7])", "%gpu dump --to saved", "del y", "%gpu restore --from saved")
    assert sh.value("list(ws)") == ["y"] and len(os.listdir(dumped)) == len(others) + 2
    assert {name: (dumped / name).read_bytes() for name in others} == others


def test_the_key_and_the_dumps_are_private(dumped):
    key = os.path.join(os.environ["XDG_STATE_HOME"], "gpuws", "dump.key")
    assert {stat.S_IMODE(os.stat(path).st_mode) & 0o077 for path in (key, dumped, *dumped.iterdir())} == {0}


def test_a_new_folder_and_its_parents_are_private_under_any_umask(sh, tmp_path):
    sh.run("%gpu x = xp.ones(3)", "earlier = os.umask(0)", "%gpu dump --to dumps/new", "os.umask(earlier);")
    assert [stat.S_IMODE((tmp_path / name).stat().st_mode) for name in ("dumps", "dumps/new")] == [0o700, 0o700]


def test_names_that_differ_only_in_case_get_files_that_any_file_system_tells_apart(sh, tmp_path):
    sh.run("%gpu X = xp.ones(3)", "%gpu x = xp.zeros(3)", "%gpu dump --to saved", "%gpu free --all")
    assert len({path.name.lower() for path in (tmp_path / "saved").glob("*.safetensors")}) == 2
    sh.run("%gpu restore --from saved")
    assert sh.value("X.tolist(), x.tolist()") == ([1, 1, 1], [0, 0, 0])


def flip(path, position):
    contents = bytearray(path.read_bytes())
    contents[position] ^= 1
    path.write_bytes(contents)


DAMAGE = {
    "truncated data": ("x.*.safetensors", lambda path: os.truncate(path, 1000), "has 1,000 bytes"),
    "altered data": ("x.*.safetensors", lambda path: flip(path, 300_000), "has been altered"),
    "altered header": ("box.*.safetensors", lambda path: flip(path, 12), "header has been altered"),
    "missing data": ("box.*.safetensors", os.unlink, "is missing"),
    "altered skeleton": ("box.*.skeleton", lambda path: flip(path, -5), "has been altered"),
    "missing skeleton": ("box.*.skeleton", os.unlink, "is missing"),
    "truncated manifest": (MANIFEST, lambda path: os.truncate(path, 500), "cut short"),
    "huge manifest": (MANIFEST, lambda path: os.truncate(path, 1 << 30), "larger than 512"),
    "altered manifest": (
        MANIFEST,
        lambda p: p.write_text(p.read_text().replace("70_000", "7").replace("70000", "7")),
        "altered",
    ),
    "later version": (
        MANIFEST,
        lambda p: p.write_text(p.read_text().replace('"version": 1', '"version": 2', 1)),
        "Upgrade",
    ),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_file_is_named_and_nothing_is_restored(sh, dumped, kind):
    pattern, spoil, expected = DAMAGE[kind]
    spoil(path := file_of(dumped, pattern))
    for flags in ("", " --trust"):
        message = sh.refusal(f"%gpu restore --from saved{flags}")
        assert path.name in message and expected in message
        assert sh.value(STATE) == ([], 0)


def test_a_later_releases_dump_is_not_written_over(sh, dumped):
    DAMAGE["later version"][1](dumped / MANIFEST)
    before = sorted(os.listdir(dumped))
    sh.run("%gpu y = xp.asarray([1])")
    assert "choose another folder" in sh.refusal("%gpu dump --to saved") and sorted(os.listdir(dumped)) == before


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_a_manifest_cannot_point_outside_its_folder(sh, dumped, way):
    inside = file_of(dumped, "x.*.safetensors")
    outside = inside.rename(dumped.parent / inside.name)
    name = {"relative": f"../{inside.name}", "absolute": str(outside), "link": inside.name}[way]
    inside.symlink_to(outside)

    def point_outside(contents):
        contents["files"][name] = contents["files"][inside.name]
        for buffer in (buffer for buffer in contents["buffers"] if buffer["file"] == inside.name):
            buffer["file"] = name

    reseal(dumped, point_outside)
    assert "outside the dump" in sh.refusal("%gpu restore x --from saved --trust")


def test_nothing_of_a_strangers_is_unpickled_or_run_without_trust(sh, tmp_path):
    sh.run(
        "class Noisy:\n    def __init__(self): self.a = 1\n    def __setstate__(self, state): open('ran', 'w').close()"
    )
    sh.run("def make(): return xp.asarray([1])", "%gpu x = make()", "%gpu noisy = Noisy()")
    sh.run(f"own, os.environ['XDG_STATE_HOME'] = os.environ['XDG_STATE_HOME'], {str(tmp_path / 'stranger')!r}")
    sh.run("%gpu dump --to theirs", "%gpu free --all", "os.environ['XDG_STATE_HOME'] = own")
    (tmp_path / "ran").unlink()  # Declaring it has tried whether it can be loaded.
    assert "noisy in theirs is stored as a pickle" in sh.refusal("%gpu restore --from theirs")
    assert sh.value(STATE) == ([], 0) and not (tmp_path / "ran").exists()
    sh.run("%gpu restore x --from theirs", "def make(): open('ran', 'w').close()", "%gpu refresh")
    assert sh.value("x.tolist()") == [1] and not (tmp_path / "ran").exists()
    sh.run("%gpu restore noisy --from theirs --trust")
    assert (tmp_path / "ran").exists()


def test_a_skeleton_that_was_swapped_with_its_checksum_needs_trust(sh, dumped):
    path = file_of(dumped, "box.*.skeleton")
    path.write_bytes(skeleton := path.read_bytes().replace(b"changed", b"swapped"))
    reseal(dumped, lambda contents: contents["files"][path.name].update(sha256=hashlib.sha256(skeleton).hexdigest()))
    assert "not signed with your key" in sh.refusal("%gpu restore box --from saved")
    assert sh.run("%gpu restore box --from saved --trust", "box.label") == "'swapped'"


def places_in(value, path=()):
    yield path
    for key, item in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield from places_in(item, (*path, key))


JUNK = [
    None,
    True,
    -1,
    0,
    7,
    2**70,
    1.5,
    float("inf"),
    "",
    "0",
    "x" * 300,
    "../x",
    "object",
    [],
    [[]],
    [1, "a"],
    {},
    {"a": 1},
]


def test_a_malformed_manifest_is_refused_or_gives_entries_that_work(sh, dumped):
    original, chance, outcomes = (dumped / MANIFEST).read_text(), random.Random(0), set()
    places = list(places_in(json.loads(original)["contents"]))[1:]

    def mutate(contents):
        *way, last = chance.choice(places)
        for key in way:
            contents = contents[key]
        contents[last] = copy.deepcopy(chance.choice(JUNK))
        if chance.random() < 0.2:
            del contents[last]

    sh.run("def attempt():\n    back = ws.restore('x', source='saved'); ws.snapshot(); ws.dump('again'); ws.free('x')")
    for _ in range(repeats(60, 3000)):
        (dumped / MANIFEST).write_text(original)
        reseal(dumped, mutate)
        result = sh.attempt("attempt(); del x")
        assert result.error in (None, "Error", "UnknownName"), result.traceback
        assert "Please report" not in result.stdout and sh.value("list(ws)") == []
        outcomes.add(result.error)
    assert {None, "Error"} <= outcomes


def test_a_dump_of_version_1_still_opens(sh):
    sh.run(f"%gpu restore --from '{RECORDED}' --trust")
    assert sh.value("x.tolist(), {k: a.tolist() for k, a in d.items()}") == (
        [1, 2, 3],
        {"a": [[0, 2], [1, 3]], 7: [1j]},
    )
    assert sh.value("box.label, box.values.tolist() == list(range(200)), box.same is box.values") == (
        "pinned",
        True,
        True,
    )
    assert "reused (modified" in sh.run("%gpu --keep x = xp.arange(3)")
    sh.run("%gpu rollback --label before")
    assert sh.value("x.tolist()") == [0, 1, 2]


FULL_DISK = """
import gpuws, os, resource
ws = gpuws.workspace(); small = ws.declare("small", lambda: gpuws.xp.array([1]))
ws.dump("saved"); before = sorted(os.listdir("saved"))
large = ws.declare("large", lambda: gpuws.xp.ones({size}, "u1"))
resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, resource.RLIM_INFINITY))
try: ws.dump("saved")
except gpuws.Error as error: print(error)
resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
print(sorted(os.listdir("saved")) == before, list(ws.restore(source="saved")))
"""


@pytest.mark.parametrize("size", [4 << 20, 80 << 20])
def test_a_full_disk_leaves_the_older_dump_whole(lab, size):
    said = lab.script(FULL_DISK.format(size=size))
    assert "Make room, or choose another disk" in said and said.endswith("True ['small']")


def test_a_read_only_place_is_refused(sh):
    sh.run("%gpu x = xp.asarray([1])")
    assert "Check the folder and its permissions" in sh.refusal("%gpu dump --to /proc/saved")


def test_an_interrupted_dump_or_restore_leaves_nothing(k, tmp_path):
    k.run("%gpu small = xp.asarray([1])", "%gpu dump --to saved", "%gpu large = xp.ones(80 << 20, 'u1')")
    before = sorted(os.listdir(tmp_path / "saved"))
    k.run("internals.interrupt_next_piece()")
    assert k.attempt("%gpu dump --to saved").error == "KeyboardInterrupt"
    assert sorted(os.listdir(tmp_path / "saved")) == before
    k.run("%gpu dump --to saved", "%gpu free --all", "internals.interrupt_next_piece()")
    assert k.attempt("%gpu restore --from saved").error == "KeyboardInterrupt"
    eventually(lambda: k.value(STATE) == ([], 0))


def test_the_next_dump_removes_a_file_that_a_killed_one_had_not_yet_renamed(lab):
    dump = "import gpuws, os; ws = gpuws.workspace(); x = ws.declare('x', lambda: 1); {}; ws.dump('saved')"
    lab.python("-c", dump.format("os.replace = lambda *paths: os.kill(os.getpid(), 9)"))
    (left,) = os.listdir(lab.directory / "saved")
    lab.script(dump.format("pass"))
    assert left not in os.listdir(lab.directory / "saved")


CROSSING = """
%gpu --keep model = mlp()
%gpu --keep x = xp.arange(5000.0)
%gpu --keep y = x * 2
"""


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("backends", [("cuda", "host"), ("host", "cuda")], ids=" to ".join)
def test_a_dump_moves_between_backends(lab, backends):
    require("torch")
    setup = "import torch; mlp = lambda: torch.nn.Linear(16, 4).to('cpu' if gpuws.xp is np else 'cuda')"
    source, target = (lab.kernel(GPUWS_BACKEND=backend) for backend in backends)
    source.run(setup, CROSSING, "y += 1", "%gpu dump --to saved")
    target.run(setup, "%gpu restore --from saved")
    assert target.value("model.weight.tolist()") == source.value("model.weight.tolist()")
    assert target.value("type(y) is xp.ndarray, float(y[-1])") == (True, 9999)
    lines = target.run(CROSSING).splitlines()
    assert [("reused" in line, "modified" in line) for line in lines] == [(True, False), (True, False), (True, True)]


NIGHT = f"""{BOX}
%gpu --keep x = xp.arange(70_000.0)
%gpu --keep clean = xp.ones(3)
%gpu --keep box = Box(xp.ones(1000))
%gpu unkept = xp.asarray([1])
"""


def test_a_night_dump_leaves_a_tenth_of_the_disk_free(ws, tmp_path):

    size, _, free = shutil.disk_usage(tmp_path)
    with pytest.raises(gpuws.Error, match="of the disk must stay free"):
        internals.write_empty_dump(tmp_path / "saved", share_left_free=min(2 * free / size, 1))
    assert os.listdir(tmp_path / "saved") == []


def test_waiting_entries_are_dumped_from_a_terminal(lab):
    k = lab.kernel(GPUWS_WORKSPACE="job")
    k.run(NIGHT, "x += 1", "%gpu park x", "%gpu checkpoint")
    assert "use %gpu dump there" in lab.python("-m", "gpuws", "dump", "job", "--to", "saved").stderr
    assert "Did you mean job?" in lab.python("-m", "gpuws", "dump", "jb", "--to", "saved").stderr
    k.manager.signal_kernel(signal.SIGKILL)
    k.restart(crash=True)
    assert "checkpoint latest to saved" in lab.python("-m", "gpuws", "dump", "job", "--to", "saved").stdout
    np.testing.assert_array_equal(load_file(file_of(lab.directory / "saved", "x.*"))["x"], np.arange(70_000.0) + 1)
    assert k.run(PRELUDE, NIGHT).count("reattached") == 4
    assert json.loads((lab.directory / "saved" / MANIFEST).read_text())["contents"]["backend"] == BACKEND
