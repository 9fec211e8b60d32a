"""gpuws.load and gpuws.save, held to NumPy and safetensors."""

import io
import json
import os
import random
import zipfile

import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy
from arrays import DTYPES, always_ring_above, native, noise, random_array, same
from harness import MiB, require
from numpy.lib import format as npy_format

import gpuws

NUMPY_DTYPES = [dtype for dtype in DTYPES if dtype is not ml_dtypes.bfloat16]
TENSOR_DTYPES = [dtype for dtype in DTYPES if dtype != "c16"]
NAMES = ["a", "layer.0/weight", "with space", "ünï", "<b>", "x.npy"]

pytestmark = pytest.mark.usefixtures("ws")


def random_dict(chance, dtypes):
    return {name: random_array(chance, dtypes) for name in chance.sample(NAMES, chance.randrange(1, len(NAMES)))}


def same_dicts(found, expected):
    return sorted(found) == sorted(expected) and all(same(found[name], expected[name]) for name in expected)


def read_with_safetensors(path):
    with safetensors.safe_open(path, "np") as file:
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


@pytest.fixture(params=[MiB, 16], ids=["direct", "ring"])
def chance(request, monkeypatch):
    always_ring_above(monkeypatch, request.param)
    return random.Random(request.param)


def test_npy_of_every_version_order_and_shape(chance, xp, tmp_path):
    path = tmp_path / "a.npy"
    for _ in range(200):
        source = random_array(chance, NUMPY_DTYPES)
        with open(path, "wb") as file:
            npy_format.write_array(file, source, version=chance.choice([(1, 0), (2, 0), (3, 0)]))
        loaded = gpuws.load(path)
        assert type(loaded) is xp.ndarray and loaded.dtype.isnative and same(loaded, source)
        assert loaded.flags.f_contiguous == np.load(path).flags.f_contiguous or not loaded.size
        gpuws.save(path, chance.choice([loaded, source]))
        assert same(np.load(path), source)


def test_npz_stored_and_compressed(chance, tmp_path):
    path = tmp_path / "a.npz"
    for _ in range(60):
        arrays = random_dict(chance, NUMPY_DTYPES)
        chance.choice([np.savez, np.savez_compressed])(path, **arrays)
        loaded, key = gpuws.load(path), chance.choice(list(arrays))
        assert list(loaded) == list(arrays) and same_dicts(loaded, arrays) and same(gpuws.load(path, key), arrays[key])
        gpuws.save(path, loaded, compress=chance.random() < 0.5)
        with np.load(path) as saved:
            assert same_dicts(saved, arrays)


def test_safetensors(chance, tmp_path):
    path = tmp_path / "a.safetensors"
    for _ in range(60):
        arrays = {name: native(array).copy() for name, array in random_dict(chance, TENSOR_DTYPES).items()}
        safetensors.numpy.save_file(arrays, path, metadata=chance.choice([None, {"made": "here"}]))
        key = chance.choice(list(arrays))
        assert same_dicts(gpuws.load(path), arrays) and same(gpuws.load(path, key), arrays[key])
        arrays = random_dict(chance, TENSOR_DTYPES)
        gpuws.save(path, gpuws.to_device(arrays))
        assert same_dicts(read_with_safetensors(path), arrays) and list(gpuws.load(path)) == list(arrays)


@pytest.mark.parametrize("name", ["a.npy", "stored.npz", "compressed.npz", "a.safetensors"])
def test_files_of_many_pieces(tmp_path, name):
    path, source = tmp_path / name, noise((1001, 9001), ">f4").T
    gpuws.save(path, gpuws.to_device(source), compress=name.startswith("compressed"))
    loaded = gpuws.load(path)
    assert same(loaded if name == "a.npy" else loaded[path.stem], source)


def test_large_big_endian_files(tmp_path):
    source = noise(MiB + 1, ">c8")
    np.save(tmp_path / "a.npy", source)
    np.savez(tmp_path / "a.npz", source)
    assert same(gpuws.load(tmp_path / "a.npy"), source) and same(gpuws.load(tmp_path / "a.npz", "arr_0"), source)


def test_a_bfloat16_checkpoint_from_pytorch_and_back(tmp_path):
    require("torch")
    import safetensors.torch
    import torch

    bits = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16)
    safetensors.torch.save_file({"w": bits.view(torch.bfloat16)}, tmp_path / "a.safetensors")
    loaded = gpuws.load(tmp_path / "a.safetensors")["w"]
    assert loaded.dtype == ml_dtypes.bfloat16 and same(loaded.view("i2"), bits.numpy())
    if not isinstance(loaded, np.ndarray):
        assert torch.from_dlpack(loaded).dtype == torch.bfloat16
    gpuws.save(tmp_path / "b.safetensors", loaded)
    back = safetensors.torch.load_file(tmp_path / "b.safetensors")["b"]
    assert back.dtype == torch.bfloat16 and torch.equal(back.view(torch.int16), bits)


def test_a_sharded_checkpoint_by_its_index_or_its_directory(tmp_path):
    arrays = {f"layer{n}": noise((n, 9), "f4", n) for n in range(6)}
    weight_map = {name: f"part{n % 3}.safetensors" for n, name in enumerate(arrays)}
    for shard in set(weight_map.values()):
        safetensors.numpy.save_file({n: a for n, a in arrays.items() if weight_map[n] == shard}, tmp_path / shard)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"metadata": {}, "weight_map": weight_map}, indent=2), encoding="utf-8-sig")
    assert same_dicts(gpuws.load(index), arrays) and same_dicts(gpuws.load(tmp_path), arrays)
    (tmp_path / "part1.safetensors").unlink()
    assert same(gpuws.load(index, "layer3"), arrays["layer3"])
    with pytest.raises(FileNotFoundError, match="part1"):
        gpuws.load(index)


def test_saving_shards_replaces_only_its_own(tmp_path):
    index, arrays = tmp_path / "model.safetensors.index.json", {f"w{n}": noise(1000, seed=n) for n in range(5)}
    (tmp_path / "theirs.safetensors").write_text("kept")
    index.write_text(json.dumps({"weight_map": {"w": "theirs.safetensors"}}))
    for shard_size, count in ((1000, 5), ("2KB", 3)):
        gpuws.save(index, arrays, shard_size=shard_size)
        weight_map = json.loads(index.read_text())["weight_map"]
        assert same_dicts({n: read_with_safetensors(tmp_path / shard)[n] for n, shard in weight_map.items()}, arrays)
        assert len(os.listdir(tmp_path)) == count + 2 and same_dicts(gpuws.load(index), arrays)


def test_saving_shards_spares_those_of_a_linked_or_copied_index(tmp_path):
    (tmp_path / "run").mkdir()
    first, best, link = (tmp_path / f"{name}.safetensors.index.json" for name in ("run/model", "run/best", "latest"))
    gpuws.save(first, {"w": [1]})
    best.write_bytes(first.read_bytes())
    link.symlink_to(first)
    gpuws.save(first, {"w": [2]})
    gpuws.save(link, {"w": [3]})
    assert [gpuws.load(index, "w").item() for index in (best, first, link)] == [1, 2, 3]


def test_odd_names_and_keys(tmp_path):
    gpuws.save(tmp_path / "実験\u3000結果.npz", {np.str_("a"): [1], np.int64(2): [2]})
    assert list(gpuws.load(tmp_path / "実験\u3000結果.npz")) == ["a", "2"]


def test_many_compressed_members_load_side_by_side(tmp_path, monkeypatch):
    always_ring_above(monkeypatch, 1)
    arrays = {f"a{n}": noise(32 << 10, seed=n) >> 4 for n in range(400)}
    np.savez_compressed(tmp_path / "a.npz", **arrays)
    assert all(same_dicts(gpuws.load(tmp_path / "a.npz"), arrays) for _ in range(5))


def test_the_format_is_told_by_content(tmp_path):
    source = noise(9, "f4")
    for suffix in (".npy", ".npz", ".safetensors"):
        gpuws.save(tmp_path / f"a{suffix}", source)
        loaded = gpuws.load((tmp_path / f"a{suffix}").replace(tmp_path / "data.csv"))
        assert same(loaded if suffix == ".npy" else loaded["a"], source)


def test_files_as_other_programs_write_them(tmp_path, recwarn):
    header = b"{'descr': '<i2', 'fortran_order': False, 'shape': (2L,), }\n"
    (tmp_path / "old").write_bytes(b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little") + header + b"\1\0\2\0more")
    assert gpuws.load(tmp_path / "old").tolist() == [1, 2] and not recwarn
    member = io.BytesIO()
    np.save(member, np.arange(3))
    with zipfile.ZipFile(tmp_path / "finder.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.mkdir("data")
        archive.writestr("data/a.npy", member.getvalue())
        archive.writestr("__MACOSX/data/._a.npy", b"\0\5\26\7")
    assert {name: a.tolist() for name, a in gpuws.load(tmp_path / "finder.zip").items()} == {"data/a": [0, 1, 2]}
    np.savez(tmp_path / "empty.npz")
    assert gpuws.load(tmp_path / "empty.npz") == {}


def test_saving_keeps_the_files_mode_and_links(tmp_path):
    real, link = tmp_path / "real.npy", tmp_path / "link.npy"
    real.touch(0o600)
    link.symlink_to(real)
    gpuws.save(link, [1, 2])
    assert link.is_symlink() and real.stat().st_mode & 0o777 == 0o600 and np.load(real).tolist() == [1, 2]
