"""Files that must be refused: quickly, by name, and with nothing lost or leaked."""

import gzip
import io
import json
import os
import pickle
import random
import struct
import textwrap
import zipfile

import ml_dtypes
import numpy as np
import psutil
import pytest
import safetensors.numpy
from arrays import noise, same
from harness import MiB, repeats, require
from numpy.lib import format as npy_format

import gpuws
from gpuws._data import saving, stored

pytestmark = pytest.mark.usefixtures("ws")


class Bomb:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def written(write, *arguments, **options):
    buffer = io.BytesIO()
    write(buffer, *arguments, **options)
    return buffer.getvalue()


def npy_claiming(shape, descr="<f8"):
    return written(npy_format.write_array_header_1_0, {"descr": descr, "fortran_order": False, "shape": shape})


def zipped(members, compression=zipfile.ZIP_STORED, **changes):
    """`changes` falsify the last member's entry in the directory."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
        for field, value in changes.items():
            setattr(archive.filelist[-1], field, value)
    return buffer.getvalue()


def tensors(data=b"", **entries):
    fields = ("dtype", "shape", "data_offsets")
    header = json.dumps({name: dict(zip(fields, entry, strict=False)) for name, entry in entries.items()}).encode()
    return struct.pack("<Q", len(header)) + header + data


def flipped(data, position):
    return data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]


NPY = written(np.save, np.arange(100.0))
HUGE = npy_claiming((1 << 40,))
DEFLATED = zipfile.ZIP_DEFLATED
BAD_FILES = {
    "empty": (b"", "it is empty"),
    "cut in the magic": (NPY[:4], "ends within its header"),
    "cut in the header": (NPY[:40], "header cannot be read"),
    "cut in the data": (NPY[:-1], "claims 800 bytes, but only 799"),
    "huge": (HUGE, "claims 8,796,093,022,208 bytes"),
    "overflowing": (npy_claiming((0, 1 << 62, 1 << 62)), "shape claims more than"),
    "negative": (npy_claiming((-1, -1)) + bytes(8), "its shape is"),
    "long header": (b"\x93NUMPY\2\0\xff\xff\xff\xff", "limit is 10,000"),
    "version 9": (b"\x93NUMPY\x09\0" + NPY[8:], "version is"),
    "pickled npy": (written(np.save, np.array([Bomb()])), "dtype is object, so it holds a pickle"),
    "pickled member": (written(np.savez, ok=[1], meta=np.array([Bomb()])), "'meta' from .* holds a pickle"),
    "pickle": (pickle.dumps(Bomb()), "a pickle, which could run any code"),
    "text member": (written(np.savez, labels=["a"]), "'labels' from .* cannot hold its dtype, <U1.*--key"),
    "records": (written(np.save, np.zeros(2, "i4,f4")), "cannot hold its dtype"),
    "long double": (written(np.save, np.zeros(2, np.longdouble)), "cannot hold its dtype"),
    "cut npz": (written(np.savez, a=np.ones(99))[:-30], "archive cannot be read"),
    "huge member": (zipped({"a.npy": HUGE}), "'a' from .* claims 8,796,093,022,336"),
    "bomb": (zipped({"a.npy": HUGE}, DEFLATED, file_size=128 + (8 << 40)), "'a' from .* claims 8,796,093,022,336"),
    "short stream": (zipped({"a.npy": NPY[:-8]}, DEFLATED, file_size=len(NPY)), "'a' from .* ends before"),
    "overlapping members": (zipped({"a.npy": NPY, "b.npy": NPY}, header_offset=0), "'a' from .* overlaps"),
    "flipped bit": (flipped(zipped({"a.npy": written(np.save, np.ones(MiB))}), 5 * MiB), "'a' from .* checksum is"),
    "wrong deflated crc": (zipped({"a.npy": written(np.save, noise(MiB))}, DEFLATED, CRC=1), "'a' from .*CRC"),
    "bzip2": (zipped({"a.npy": NPY}, zipfile.ZIP_BZIP2), "Unpack the archive"),
    "other member": (zipped({"a.npy": NPY, "notes.txt": b"hello"}), "'notes.txt' from .* not an array"),
    "other zip": (zipped({"notes.txt": b"hello"}), "no .npy member"),
    "spreadsheet": (zipped({"xl/workbook.xml": b""}), "read_excel"),
    "cut tensors": (tensors(bytes(7), w=("U8", [8], [0, 8])), "'w' from .* claims 8 bytes, but only 7"),
    "overlap": (tensors(bytes(8), a=("U8", [6], [0, 6]), b=("U8", [4], [4, 8])), "'b' from .* overlaps 'a'"),
    "wrong shape": (tensors(bytes(8), w=("F32", [1 << 40], [0, 8])), "'w' from .* shape claims"),
    "no offsets": (tensors(w=("F32", [1])), "'w' from .* valid offsets"),
    "float8": (tensors(bytes(8), w=("F8_E4M3", [8], [0, 8])), "'w' from .* dtype, float8_e4m3fn. --torch"),
    "long tensor header": (struct.pack("<Q", 1 << 40) + b"{}", "limit is 100,000,000"),
    "deep header": (struct.pack("<Q", 100_005) + b'{"a":' + b"[" * 100_000, "not JSON"),
    "shard elsewhere": (b'{"weight_map": {"w": "../w.safetensors"}}', "'w' from .* not a file in the index's"),
    "index as shard": (b'{"weight_map": {"w": "bad.npy"}}', "not a safetensors file"),
    "hdf5": (b"\x89HDF\r\n\x1a\n" + bytes(99), "h5py.File"),
    "lfs": (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "error page": (b"<!DOCTYPE html><title>404</title>", "failed download"),
    "raw": (bytes(99), "np.fromfile"),
}


@pytest.mark.parametrize("kind", BAD_FILES)
def test_a_bad_file_is_refused_by_name(tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    data, cause = BAD_FILES[kind]
    (tmp_path / "bad.npy").write_bytes(data)
    with pytest.raises(gpuws.Error, match=f"(?s){cause}") as refusal:
        gpuws.load("bad.npy")
    assert "bad.npy" in str(refusal.value) and os.listdir() == ["bad.npy"]
    assert not [file for file in psutil.Process().open_files() if file.path.endswith("bad.npy")]


def test_bad_paths_and_keys(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    gpuws.save(tmp_path / "a.npz", {"weights": [1]})
    gpuws.save(tmp_path / "a.npy", [1])
    for arguments, cause in (
        (["nowhere.npy"], "no such file.*working directory"),
        ([tmp_path / "pipe"], "not a regular file"),
        ([tmp_path], "directory with no safetensors"),
        ([3], "must be text"),
        ([""], "not a path"),
        ([tmp_path / "a.npz", "wieghts"], "Did you mean weights"),
        ([tmp_path / "a.npz", 0], "key must be"),
        ([tmp_path / "a.npy", "a"], "has no key"),
    ):
        with pytest.raises(gpuws.Error, match=cause):
            gpuws.load(*arguments)


def test_one_good_member_loads_from_among_bad_ones(tmp_path):
    (tmp_path / "a").write_bytes(BAD_FILES["pickled member"][0])
    (tmp_path / "b").write_bytes(tensors(b"\1\2", w=("F8_E4M3", [1], [0, 1]), ok=("U8", [1], [1, 2])))
    assert gpuws.load(tmp_path / "a", "ok").tolist() == [1] and gpuws.load(tmp_path / "b", "ok").tolist() == [2]


def test_a_file_replaced_while_it_is_read_is_refused(tmp_path, monkeypatch):
    path, read = tmp_path / "a.npy", stored.StoredArray._read
    gpuws.save(path, [1])
    monkeypatch.setattr(stored.StoredArray, "_read", lambda *given: (gpuws.save(path, [2]), read(*given)))
    with pytest.raises(gpuws.Error, match="changed while it was being read"):
        gpuws.load(path)


@pytest.mark.parametrize(
    "data",
    [
        b"1,2.5\n3,4\n",
        "\ufeff1,2.5\r\n3,4\r\n".encode(),
        b"a,b\n1,2.5\n3,4",
        "a\tb\r\n1\t2.5\r\n3\t4\r\n".encode("utf-16"),
        "größe;b\n1;2.5\n3;4\n".encode("latin-1"),
        b"# by savetxt\n1.0e0 2.5\n3 4\n",
        b"a;b\n1;2,5\n3;4,0\n",
        b'name,a,b\n"x, y",1,2.5\nz,3,4\n',
        b"1,2.5,setosa\n3,4,virginica\n",
        b"name a b\nx 1 2.5\ny 3 4\n",
        gzip.compress(b"1,2.5\n3,4\n"),
        b"[[1, 2.5], [3, 4]]",
        gzip.compress(written(np.save, np.array([[1, 2.5], [3, 4]]))),
    ],
    ids=range(13),
)
def test_another_format_gets_the_declaration_that_loads_it(sh, tmp_path, data):
    path = "it's.csv" + ".gz" * data.startswith(b"\x1f\x8b")
    (tmp_path / path).write_bytes(data)
    line = sh.refusal(f'%gpu load table "{path}"').splitlines()[-1].strip()
    if "pandas" in line:
        require("pandas")
    sh.run("import gzip, json" + ", pandas" * ("pandas" in line), line)
    assert sh.value("xp.asarray(table).tolist()") == [[1, 2.5], [3, 4]]


def mutated(chance, data):
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 2, 5])):
        at = chance.randrange(len(data) + 1)
        patch = chance.choice([chance.randbytes(1), b"", b"9", b"0", b"-", b"\xff" * 4, b"[", b"true", b'"'])
        data[at : at + chance.choice([len(patch), len(patch), len(patch), 0, 1, len(data)])] = patch
    return bytes(data)


def read_npz(path):
    with np.load(path) as archive:
        return dict(archive)


ARRAYS = {"a": np.arange(6, dtype="i2").reshape(2, 3), "b": np.ones(2, "f4")}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("data", "library"),
    [
        (written(np.save, ARRAYS["a"]), np.load),
        (written(np.savez, **ARRAYS), read_npz),
        (written(np.savez_compressed, **ARRAYS), read_npz),
        (safetensors.numpy.save(ARRAYS), safetensors.numpy.load_file),
        (b'{"metadata": {}, "weight_map": {"a": "shard", "b": "shard"}}', lambda path: ARRAYS),
        (b"a;b\n1;2,5\n", None),
    ],
    ids=["npy", "npz", "compressed", "safetensors", "index", "text"],
)
def test_fuzzed_files_are_refused_or_read_as_the_library_reads_them(tmp_path, data, library):
    chance, path, refused = random.Random(0), tmp_path / "fuzzed", 0
    safetensors.numpy.save_file(ARRAYS, tmp_path / "shard")
    rounds = repeats(300, 3000)
    for _ in range(rounds):
        path.write_bytes(mutated(chance, data))
        try:
            ours = gpuws.load(path)
        except gpuws.Error:
            refused += 1
            continue
        theirs = library(path)
        assert all(same(ours[n], theirs[n]) for n in ours) if isinstance(ours, dict) else same(ours, theirs)
    assert refused > rounds / 3


@pytest.mark.parametrize(
    ("name", "value", "options", "cause"),
    [
        ("a.csv", [1], {}, "suffix names no format"),
        ("a.npy", {"w": [1]}, {}, "holds one array"),
        ("a.npy", ["text"], {}, "GPU cannot hold"),
        ("a.npy", [1], {"compress": True}, "only .npz"),
        ("a.npz", {"w": np.ones(1, ml_dtypes.bfloat16)}, {}, "w is bfloat16"),
        ("a.npz", {1: [1], "1": [2]}, {}, "distinct"),
        ("a.safetensors", {"w": [1j]}, {}, r"w \(complex128\)"),
        ("a.safetensors.index.json", [1], {"shard_size": "big"}, "shard_size"),
        ("a.npy", np.broadcast_to(1, 1 << 55), {}, "the disk has"),
    ],
)
def test_a_refused_save_leaves_the_old_file(tmp_path, name, value, options, cause):
    (tmp_path / name).write_text("old")
    with pytest.raises(gpuws.Error, match=cause):
        gpuws.save(tmp_path / name, value, **options)
    assert os.listdir(tmp_path) == [name] and (tmp_path / name).read_text() == "old"


def test_saving_where_no_file_can_be(tmp_path):
    (tmp_path / "directory.npy").mkdir()
    for path in (tmp_path / "nowhere/a.npy", tmp_path / "directory.npy"):
        with pytest.raises(gpuws.Error, match="Check its directory"):
            gpuws.save(path, [1])


def test_a_save_that_fails_for_want_of_descriptors_or_is_killed_leaves_the_old_files_alone(lab, tmp_path):
    (saving._unnamed_file(tmp_path) or pytest.skip("needs a file system with O_TMPFILE")).close()
    script = """
    import os, resource, gpuws
    from gpuws._data.saving import Saver
    os.mkdir("disk"); gpuws.save("disk/a.safetensors.index.json", [1]); print(*sorted(os.listdir("disk")), flush=True)
    limits, write = resource.getrlimit(resource.RLIMIT_NOFILE), Saver._write_data
    Saver._write_data = lambda *given: resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1])) or write(*given)
    try: gpuws.save("disk/a.safetensors.index.json", [2])
    except gpuws.Error: resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    Saver._write_data = lambda *given: os.kill(os.getpid(), 9)
    gpuws.save("disk/a.npy", [3])
    """
    finished = lab.python("-c", textwrap.dedent(script))
    assert finished.returncode == -9 and sorted(os.listdir(tmp_path / "disk")) == finished.stdout.split()
    assert gpuws.load(tmp_path / "disk", "a").tolist() == [1]


def test_a_directory_that_is_ambiguous_or_half_downloaded_is_refused(tmp_path):
    gpuws.save(tmp_path / "model.safetensors.index.json", {"a": [1], "b": [2]}, shard_size=1)
    gpuws.save(tmp_path / "model.safetensors", {"a": [3]})
    with pytest.raises(gpuws.Error, match="Give the path of one"):
        gpuws.load(tmp_path)
    for path in (*tmp_path.glob("model.safe*"), *tmp_path.glob("model-00002*")):
        path.unlink()
    with pytest.raises(gpuws.Error, match="shards, but no"):
        gpuws.load(tmp_path)


def test_a_disk_that_fills_up_leaves_the_old_file(lab, tmp_path):
    script = """
    import os, resource, gpuws, numpy as np
    os.mkdir("disk"); os.chdir("disk")
    paths = ["a.npy", "a.npz", "a.safetensors", "a.safetensors.index.json"]
    for path in paths: gpuws.save(path, [1])
    before = {name: open(name, "rb").read() for name in os.listdir()}
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, resource.RLIM_INFINITY))
    for path in paths:
        try: gpuws.save(path, np.ones(1 << 20) if path == "a.npy" else {"a": [1], "b": np.ones(1 << 20)}, shard_size=9)
        except gpuws.Error as error: print(path in str(error) and "Make room" in str(error))
    print(before == {name: open(name, "rb").read() for name in os.listdir()})
    """
    assert lab.script(script).split() == ["True"] * 5
