"""A load and a save lose nothing without saying so, and leave other files as they should be."""

import json
import os
import struct
import zipfile

import numpy as np
import pytest
import safetensors
import safetensors.numpy
from harness import MiB, require

import gpuws
from gpuws._data import shards

pytestmark = pytest.mark.usefixtures("ws")

ARRAYS = {"a": np.arange(3), "b": np.ones(2, "f4")}
METADATA = {"format": "np", "licence": "MIT"}
KILLED_SAVE = """
import os, gpuws
from gpuws._data import saving, shards
setattr({}, lambda *given: os.kill(os.getpid(), 9))
gpuws.save("disk/m.safetensors.index.json", dict.fromkeys("abc", [{}]), shard_size=1)
"""


def metadata_of(path):
    with safetensors.safe_open(path, "np") as file:
        return file.metadata()


@pytest.fixture
def described(tmp_path):
    safetensors.numpy.save_file(ARRAYS, tmp_path / "m.safetensors", METADATA)
    return tmp_path / "m.safetensors"


def test_metadata_follows_what_was_loaded(described, tmp_path, caplog):
    loaded = gpuws.load(described)
    safetensors.numpy.save_file(ARRAYS, described, {"another": "model"})
    other = gpuws.load(described)
    loaded["a"] = loaded["a"] + 1
    gpuws.save(tmp_path / "edited.safetensors", loaded)
    gpuws.save(described, {name: array * 2 for name, array in other.items()})
    assert metadata_of(tmp_path / "edited.safetensors") == METADATA and metadata_of(described)["another"] == "model"
    assert not caplog.text
    gpuws.save(described, {"unrelated": [1]})
    assert "without the old file's a, b and the metadata (another) of the old file" in caplog.text
    assert metadata_of(described) == {"format": "pt"}


@pytest.mark.parametrize("flag", ["", "--torch"])
def test_a_declared_file_keeps_its_metadata_or_names_it(sh, described, tmp_path, flag):
    if flag:
        require("torch")
    sh.run(f"%gpu load {flag} w m.safetensors", "w['a'] += 1")
    assert "without" not in sh.run("%gpu save w one.safetensors") + sh.run("gpuws.save('two.safetensors', w)")
    assert metadata_of(tmp_path / "one.safetensors") == metadata_of(tmp_path / "two.safetensors") == METADATA
    assert sorted(gpuws.load(tmp_path / "one.safetensors")) == ["a", "b"]
    said = sh.run("%gpu save w w.npz;")
    assert "w.npz was saved without the metadata (" in said and "licence" in said


def test_what_no_save_can_keep_is_said(sh, described, tmp_path):
    assert "without the old file's b." in sh.run("%gpu load a m.safetensors --key a", "%gpu save a m.safetensors")
    with open(tmp_path / "two.npy", "wb") as file:
        np.save(file, [1]), np.save(file, [2])
    assert "without the 136 bytes after the first array." in sh.run("%gpu load x two.npy", "%gpu save x two.npy")
    assert "keys as text, so 1, 2 will load as str" in sh.run("d = {1: [1], 2: [2], 'a': [3]}", "%gpu save d d.npz")


def test_an_archive_keeps_its_comment_and_keys_that_look_like_clutter(tmp_path):
    arrays = {"__MACOSX/._a": [1], "__MACOSX/b": [2], ".DS_Store": [3], "c/": [4]}
    gpuws.save(tmp_path / "a.npz", arrays)
    with zipfile.ZipFile(tmp_path / "a.npz", "a") as archive:
        archive.comment = b"run 7"
    gpuws.save(tmp_path / "b.npz", gpuws.load(tmp_path / "a.npz"))
    assert {name: array.tolist() for name, array in gpuws.load(tmp_path / "b.npz").items()} == arrays
    with zipfile.ZipFile(tmp_path / "b.npz") as archive:
        assert archive.comment == b"run 7"


@pytest.mark.parametrize("name", ["m.safetensors.index.fp16.json", "m.safetensors.fp16.index.json"])
def test_a_variants_index_is_found_and_keeps_its_fields(tmp_path, name, caplog):
    for key, array in ARRAYS.items():
        safetensors.numpy.save_file({key: array}, tmp_path / f"m-{key}.safetensors", METADATA | {"part": key})
    fields = {"metadata": {"total_size": 32, "step": 7}, "by": "me"}
    (tmp_path / name).write_text(json.dumps(fields | {"weight_map": {key: f"m-{key}.safetensors" for key in ARRAYS}}))
    gpuws.save(tmp_path / name, gpuws.load(tmp_path))
    index = json.loads((tmp_path / name).read_text())
    assert metadata_of(tmp_path / index.pop("weight_map")["a"])["licence"] == "MIT" and index == fields
    assert "without each shard's own 'part'." in caplog.text


def test_a_suffix_in_capitals_is_found(described, tmp_path):
    described.rename(tmp_path / "M.SAFETENSORS")
    assert sorted(gpuws.load(tmp_path)) == ["a", "b"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"metadata": {"total_si', "the index is not JSON.*damaged"),
        ("a,b\n1,2\n", "the index is not JSON"),
        ('{"metadata": {}}', "weight_map is missing"),
        ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_damaged_index_is_called_that(tmp_path, text, cause):
    (tmp_path / "m.safetensors.index.json").write_text(text)
    with pytest.raises(gpuws.Error, match=cause):
        gpuws.load(tmp_path)


def test_saving_into_a_cache_leaves_the_shared_blob_alone(described, tmp_path):
    for folder in ("blobs", "snapshots/main"):
        (tmp_path / folder).mkdir(parents=True)
    blob, link = described.rename(tmp_path / "blobs" / ("ab" * 32)), tmp_path / "snapshots/main/model.safetensors"
    link.symlink_to(f"../../blobs/{blob.name}")
    before = blob.read_bytes()
    gpuws.save(link, gpuws.load(link) | {"a": [9]})
    assert blob.read_bytes() == before and gpuws.load(link, "a").tolist() == [9] and metadata_of(link) == METADATA


def test_the_shards_of_killed_saves_go_and_those_of_a_live_one_stay(lab, tmp_path):
    disk, index = tmp_path / "disk", tmp_path / "disk/m.safetensors.index.json"
    disk.mkdir()
    gpuws.save(index, {"a": [0]})
    # Before the index is written, and between its replacement and the removal of the old shards.
    for number, (place, found) in enumerate([("shards, 'remove'", 1), ("saving.Saver, '_index'", 1)], 1):
        assert lab.python("-c", KILLED_SAVE.format(place, number), GPUWS_BACKEND="host").returncode == -9
        assert gpuws.load(index, "a").tolist() == [found]
    live = disk / "other-00001-of-00001-0123abcd.safetensors"
    with shards.journal(str(disk), "0123abcd", [live.name]):
        live.touch()
        gpuws.save(index, {"a": [3], "b": [3], "c": [3]})
    assert set(os.listdir(disk)) == {index.name, live.name, *shards.named_by(index)}


def tensor_file(header):
    return struct.pack("<Q", len(header)) + header


def zip_claiming(count):
    record = struct.pack("<4sQ2H2L4Q", b"PK\6\6", 44, 45, 45, 0, 0, count, count, 0, 4)
    return b"PK\3\4" + record + struct.pack("<4sLQL", b"PK\6\7", 0, 4, 1) + b"PK\5\6" + bytes(18)


@pytest.mark.parametrize(
    "make",
    [
        lambda: tensor_file(b"{" + b'"w":{"dtype":"U8","shape":[0],"data_offsets":[0,0]},' * 300_000 + b"}"),
        lambda: tensor_file(b'{"a":[' + b"[]," * 3_000_000 + b"[]]}"),
        lambda: b'{"weight_map":{' + b'"w":"shard",' * 300_000 + b"}}",
        lambda: zip_claiming(1_000_000),
    ],
    ids=["members", "lists", "index", "zip"],
)
def test_a_huge_header_is_refused_before_it_is_parsed(tmp_path, monkeypatch, make):
    (tmp_path / "huge").write_bytes(make())
    with monkeypatch.context() as patches, pytest.raises(gpuws.Error, match=r"(more than|over) [\d,]+ (parts|members)"):
        patches.setattr(json, "loads", lambda text: pytest.fail("it was parsed"))
        gpuws.load(tmp_path / "huge")


def test_long_metadata_does_not_count_as_many_parts(tmp_path):
    safetensors.numpy.save_file(ARRAYS, tmp_path / "m", {"tags": '["\\",' * (3 * MiB // 2)})
    assert sorted(gpuws.load(tmp_path / "m")) == ["a", "b"]


def test_tensors_keep_their_names_and_shapes(sh, tmp_path):
    require("torch")
    arrays = {"layer.0.it's": np.ones((2, 3), "f4"), "n" * 200: np.array(2), "empty": np.ones((0, 3), "f2")}
    safetensors.numpy.save_file(arrays, tmp_path / "m.safetensors")
    sh.run(
        "%gpu load --torch w m.safetensors",
        "w['view'] = w[\"layer.0.it's\"].T[1:]",
        "import torch; w['narrow'] = w['view'].to(torch.float8_e5m2)",
        "%gpu save w out.safetensors",
    )
    saved = gpuws.load(tmp_path / "out.safetensors", framework="torch")
    narrow = saved.pop("narrow")
    assert str(narrow.dtype) == "torch.float8_e5m2" and narrow.float().tolist() == [[1, 1], [1, 1]]
    assert {name: array.shape for name, array in saved.items()} == {n: a.shape for n, a in arrays.items()} | {
        "view": (2, 2)
    }


def test_a_declaration_that_saves_does_not_depend_on_the_file_that_it_replaces(sh):
    cell = "%%gpu build x\nx = xp.ones(3)\ngpuws.save('out.npz', x)"
    assert sh.run("np.savez('out.npz', out=[1])", cell, cell).endswith("reused")
