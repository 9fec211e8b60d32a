"""Times transfers in a process of its own, and prints JSON: transfer_rates.py all|two|sizes SIZE ..."""

import contextlib
import json
import os
import statistics
import sys

if sys.argv[1] == "two":
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])

import numpy as np
import psutil
from IPython import InteractiveShell
from timing import seconds

import gpuws
from gpuws._data import safetensors_file
from gpuws._memory.backend import layout_of

xp = gpuws.xp
ON_GPU = xp is not np
PATTERN = np.random.default_rng(0).integers(0, 255, (16 << 20) + 1, "u1")
CHUNK = 256 << 20


def data(nbytes):
    array = np.empty(nbytes, "u1")
    for start in range(0, nbytes, PATTERN.size):
        array[start : start + PATTERN.size] = PATTERN[: nbytes - start]
    return array


def upload(array):
    return xp.asarray(array) if ON_GPU else array.copy()


def download(array, out=None):
    return array.get(out=out) if ON_GPU else np.positive(array, out=out)


def typical(action, nbytes):
    """After one run to warm up, the median of as many as fit in about half a second."""
    first = seconds(action)
    return seconds(action, max(min(int(0.5 / first), 300 if nbytes < 8 << 20 else 7), 1))


def side_by_side(ours, theirs, nbytes):
    if nbytes > 32 << 20:
        return typical(ours, nbytes), typical(theirs, nbytes)
    repeats = 20 if nbytes < 8 << 20 else 3
    turns = [(seconds(ours, repeats), seconds(theirs, repeats)) for _ in range(11)]
    return tuple(map(statistics.median, zip(*turns, strict=True)))


def basics(source):
    there, nbytes = gpuws.to_device(source), source.nbytes
    np.save("a.npy", source)
    assert np.array_equal(gpuws.to_host(gpuws.load("a.npy")[::4099]), source[::4099])
    return {
        "upload": side_by_side(lambda: gpuws.to_device(source), lambda: upload(source), nbytes),
        "download": side_by_side(lambda: gpuws.to_host(there), lambda: download(there), nbytes),
        "npy": side_by_side(lambda: gpuws.load("a.npy"), lambda: xp.load("a.npy"), nbytes),
    }


def if_it_runs(action, nbytes):
    with contextlib.suppress(Exception):
        return typical(action, nbytes)
    return None


def torch():
    import torch

    return torch


def with_kvikio(nbytes):
    import kvikio

    with kvikio.CuFile("a.npy") as file:
        file.pread(xp.empty(nbytes, "u1"), file_offset=128).get()


def with_fastsafetensors():
    from fastsafetensors import SafeTensorsFileLoader

    with contextlib.closing(SafeTensorsFileLoader(None, "cuda:0", nogds=True)) as loader:
        loader.add_filenames({0: ["a.safetensors"]})
        with contextlib.closing(loader.copy_files_to_device()) as buffers:
            return [buffers.get_tensor(key).shape for key in loader.get_keys()]


def checkpoints(source):
    from safetensors.torch import load_file

    for name, count in (("one tensor", 1), ("300 tensors", 300)):
        parts = {f"w{number}": part for number, part in enumerate(np.array_split(source, count))}
        with open("a.safetensors", "wb") as file:  # Not gpuws.save, which would wait for the disk.
            file.write(safetensors_file.header_for({key: layout_of(part) for key, part in parts.items()})[0])
            file.write(source.data)
        yield (
            name,
            {
                "gpuws": typical(lambda: gpuws.load("a.safetensors"), source.nbytes),
                "`load_file`": typical(lambda: load_file("a.safetensors", "cuda" if ON_GPU else "cpu"), source.nbytes),
                "fastsafetensors": if_it_runs(with_fastsafetensors, source.nbytes),
            },
        )
        os.unlink("a.safetensors")


def headlines(source, basic):
    nbytes, there, out = source.nbytes, gpuws.to_device(source), source.copy()
    shell = InteractiveShell.instance()
    shell.extension_manager.load_extension("gpuws")

    def declared():
        shell.run_line_magic("gpu", "load x a.npy;")

    def plain_loop(source=source, out=out):
        for start in range(0, nbytes, CHUNK):
            out[start : start + CHUNK] = download(upload(source[start : start + CHUNK]) + 1)

    def peers(kind, stock, **others):
        return {"gpuws": basic[kind][0], stock: basic[kind][1]} | {n: if_it_runs(f, nbytes) for n, f in others.items()}

    found = {
        "upload": peers("upload", "`cupy.asarray`", PyTorch=lambda: torch().from_numpy(source).cuda()),
        "download": peers("download", "`.get()`", PyTorch=lambda: torch().from_dlpack(there).cpu()),
        "npy": peers("npy", "`cupy.load`", kvikio=lambda: with_kvikio(nbytes)),
        "npy declared": {
            "gpuws": seconds(declared, 3, lambda: shell.run_line_magic("gpu", "free --all")),
            "`cupy.load`": basic["npy"][1],
        },
        "download out": {
            "gpuws": typical(lambda: gpuws.to_host(there, out=out), nbytes),
            "`.get(out=)`": typical(lambda: download(there, out), nbytes),
        },
        "map_chunks": {
            "gpuws": typical(lambda: gpuws.map_chunks(lambda x: x + 1, source, out=out), nbytes),
            "a plain loop": seconds(plain_loop),
        },
    }
    locked = gpuws.pinned(nbytes, "u1")
    found["limit up"] = typical(lambda: there.set(locked) if ON_GPU else np.copyto(there, locked), nbytes)
    found["limit down"] = typical(lambda: download(there, locked), nbytes)
    found["map_chunks pinned"] = {
        "gpuws": typical(lambda: gpuws.map_chunks(lambda x: x + 1, locked, out=locked), nbytes),
        "a plain loop": seconds(lambda: plain_loop(locked, locked)),
    }
    return found | dict(checkpoints(source))


def extra_memory(nbytes):
    """Pinned staging never shrinks by itself, so what is left afterwards is the most that there was."""
    source = data(nbytes)
    gpuws.to_host(gpuws.to_device(source[:9]))
    before = psutil.Process().memory_info().rss
    gpuws.to_host(gpuws.to_device(source), out=source)
    return psutil.Process().memory_info().rss - before


def main(mode, *sizes):
    found = {"sizes": {"upload": {}, "download": {}, "npy": {}}}
    if mode == "all":
        found["extra memory"] = extra_memory(int(sizes[0]))
    for nbytes in map(int, sizes):
        source = data(nbytes)
        basic = basics(source)
        for kind, pair in basic.items():
            found["sizes"][kind][nbytes] = pair
        if mode == "all" and nbytes == int(sizes[0]):
            found |= headlines(source, basic)
        os.unlink("a.npy")
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
