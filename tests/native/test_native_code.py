"""Handles, adopted memory and libraries, with real compiled code."""

import ctypes
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import internals
import numpy as np
import pytest
from arrays import address, on_host
from harness import BACKEND, ROOT, MiB, eventually, lacking, memory_in_use, repeats, require

import gpuws
from gpuws._memory import system

COMPILERS = {"cuda": ["nvcc", "-arch=native", "-Xcompiler", "-fPIC"], "host": ["g++", "-x", "c++", "-fPIC"]}


def build(path, version):
    compiler = COMPILERS[BACKEND]
    if not shutil.which(compiler[0]):
        lacking(compiler[0])
    subprocess.check_call(
        [*compiler, "-shared", f"-DVERSION={version}", ROOT / "tests/samples/sample_library.cu", "-o", path]
    )
    return path


def build_all(directory, versions):
    with ThreadPoolExecutor(system.cores()) as pool:
        list(pool.map(lambda version: build(directory / f"{version}.so", version), versions))


@pytest.fixture(scope="session")
def builds(made_once):
    """Of versions 0 and 1, and for a full run many more."""
    versions = range(repeats(2, 17))
    directory = made_once("builds", lambda directory: build_all(directory, versions))
    return [directory / f"{version}.so" for version in versions]


@pytest.fixture
def lib(ws, builds, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copyfile(builds[0], "lib.so")
    library = gpuws.library("lib.so")
    library.make.restype, library.element.restype = ctypes.c_void_p, ctypes.c_float
    yield library
    internals.finish_idle_work()
    internals.forget_libraries()  # Or its clean-up would write wherever this process ends.


def events():
    internals.finish_idle_work()
    return Path("events").read_text().splitlines() if os.path.exists("events") else []


def loaded_builds():
    return len(
        {line.split(None, 5)[5] for line in Path("/proc/self/maps").read_text().splitlines() if os.getcwd() in line}
    )


def test_one_library_fills_an_array_and_another_reads_it_by_its_handle(lib, builds, xp):
    reader, array = ctypes.CDLL(builds[1]), xp.zeros((3, 4), "f4")
    reader.element.restype = reader.last.restype = ctypes.c_float
    lib.recall.restype = ctypes.c_int64
    lib.fill(array, array.size, np.float32(5))
    lib.remember(gpuws.handle(array).id)
    array[1, 3] = 8
    del array
    with gpuws.handle(lib.recall()) as handle:
        assert handle.address == address(gpuws.resolve(lib.recall()))
        for argtypes in (None, (ctypes.c_void_p, ctypes.c_int64), (ctypes.POINTER(ctypes.c_float), ctypes.c_int64)):
            reader.element.argtypes = argtypes
            assert reader.element(handle, ctypes.c_int64(11)) == 5
        assert reader.last(gpuws.handle(handle.array[::-1][:2].T).dltensor) == 8
        tensor = handle.dltensor.contents
        assert (tensor.device_type, tensor.shape[:2]) == (2 if BACKEND == "cuda" else 1, [3, 4])
    for use in (lambda: gpuws.resolve(lib.recall()), lambda: handle.address, lambda: lib.element(handle, 0)):
        with pytest.raises(gpuws.Error, match="closed"):
            use()


def test_an_id_that_is_made_up_or_another_processs_is_an_error(lab, xp):
    theirs = int(lab.script("import gpuws; print(gpuws.handle(gpuws.xp.ones(1)).id)"))
    with gpuws.handle(xp.ones(1)) as handle:
        assert gpuws.resolve(ctypes.c_uint64(handle.id)) is handle.array
        for made_up in (theirs, handle.id + 1, 0, "1", None, handle.id & 0x7FFFFFFF):
            with pytest.raises(gpuws.Error, match="not the id of an open handle"):
                gpuws.resolve(made_up)
    with pytest.raises(gpuws.Error, match="needs a dense array"):
        gpuws.handle([1])


def test_a_tensor_whose_memory_is_not_its_value_has_no_handle():
    require("torch")
    import torch

    with pytest.raises(gpuws.Error, match="lazily conjugated"):
        gpuws.handle(torch.ones(2, dtype=torch.cfloat).conj())


def test_a_handle_keeps_its_array_and_why_says_how_to_close_it(k):
    k.run("%gpu x = xp.ones(9)", "h = gpuws.handle(x); number = gpuws.handle(x).id; del x")
    by_id = f"gpuws.handle({k.value('number')})"
    holders = "[(h.path, h.what, h.release) for h in ws.why('x').holders]"
    assert k.value(holders) == [("h", "a handle", "h.close()")]
    k.run("h.close()")
    assert k.value(holders) == [(by_id, "a handle", f"{by_id}.close()")]
    k.run("%reload_ext gpuws", f"{by_id}.close()")
    assert k.value("settled().arrays") == ()


def test_adopted_memory_is_an_ordinary_array_freed_once_after_its_last_view(lib, ws, xp):
    array = gpuws.adopt(lib.make(12), (3, 4), "f4", free=lib.destroy)
    array += 2
    view = array[1:]
    assert type(array) is xp.ndarray and lib.element(view, 0) == 2
    del array
    assert events() == [] and ws.snapshot().adopted_bytes == 48 and on_host(view).sum() == 16
    assert [(v.family, v.shape) for v in ws.snapshot().variables] == [("adopted array", (3, 4))]
    del view
    assert events() == ["destroy 0"] and ws.snapshot().adopted_bytes == 0


def test_adopted_memory_is_listed_by_name_and_a_failing_free_is_reported(k, builds):
    k.run(f"import ctypes; lib = ctypes.CDLL({str(builds[0])!r}); lib.make.restype = ctypes.POINTER(ctypes.c_float)")
    k.run("a = gpuws.adopt(lib.make(1 << 20), 1 << 20, 'f4', free=lib.destroy)")
    assert "4.0 MiB  a (adopted array)" in k.run("%gpu why") and "4.0 MiB adopted" in k.run("%gpu ls")
    k.run("b = gpuws.adopt(lib.make(1), 1, 'f4', free=lambda address: 1 / 0)")
    assert "failed (ZeroDivisionError" in k.run("del a, b; internals.finish_idle_work();")
    assert k.value("open('events').read()") == "destroy 0\n"


def test_what_is_not_device_memory_of_that_size_is_refused(lib, ws):
    start, freed = lib.make(MiB), []
    declared = ws.declare("declared", lambda: np.array([1.0]))
    others = [np.ones(9).ctypes.data, gpuws.pinned(9).ctypes.data] if BACKEND == "cuda" else []
    for given, shape, message in (
        *((other, 1, "not the address of 4 B") for other in (0, -8, 1 << 70, 1 << 46, *others)),
        (start, 1 << 40, "not the address of 4.0 TiB"),
        (4096, 1, "restype"),
        (start + 1, 1, "not a multiple of 4"),
        (None, 1, "Did the allocation fail"),
        (address(declared), 1, "already belongs to an array"),
    ):
        with pytest.raises(gpuws.Error, match=message):
            gpuws.adopt(given, shape, "f4", free=freed.append)
    array = gpuws.adopt(start, MiB, "f4", free=lib.destroy)
    with pytest.raises(gpuws.Error, match="freed twice"):
        gpuws.adopt(start + 4, 1, "f4", free=freed.append)
    assert gpuws.adopt(start + 4, 1, "f4")[0] == array[1] and events() == freed == []


@pytest.mark.parametrize(
    "wrap", [lambda lib: lib.destroy, lambda lib: lambda p: lib.destroy(p)], ids=["direct", "lambda"]
)
def test_old_code_stays_until_its_memory_is_freed(lib, builds, wrap):
    old = gpuws.adopt(lib.make(9), 9, "f4", free=wrap(lib))
    shutil.copyfile(builds[1], "lib.so")  # In place, which would crash a process that had the file mapped.
    assert gpuws.library("lib.so") is lib and lib.version() == 1
    new = gpuws.adopt(lib.make(9), 9, "f4", free=wrap(lib))
    assert (old[0], new[0], events(), loaded_builds()) == (0, 1, [], 2)
    del old
    assert (events(), loaded_builds()) == (["destroy 0", "cleanup 0"], 1)
    assert sorted(os.listdir()) == ["events", "lib.so"]


def test_a_rebuild_has_its_own_statics_and_leaves_a_linked_librarys_clean_up_alone(lib, builds):
    source = """
    inline int& number() { static int value = NUMBER; return value; }
    extern "C" { int version(); int get() { return number() + version(); } }"""
    linked = ctypes.CDLL(builds[0])
    for number in (1, 2):
        command = ["g++", f"-DNUMBER={number}", "-shared", "-fPIC", "-o", "user.so", "-xc++", "-", "-xnone", builds[0]]
        subprocess.run(command, input=source, text=True, check=True)
        assert gpuws.library("user.so").get() == number + linked.version()
    assert events() == []


def test_a_named_clean_up_outlasts_a_second_call_of_library(lib, builds):
    assert gpuws.library("lib.so", cleanup="version") is gpuws.library("lib.so")
    shutil.copyfile(builds[1], "lib.so")
    assert lib.version() == 1 and events() == []


def test_a_broken_build_is_refused_and_the_next_good_one_loads(lib, builds):
    whole = builds[1].read_bytes()
    for data, message in (
        (whole[:5000], "incomplete"),
        (whole[:20], "incomplete"),
        (b"", "too short"),
        (None, "No such"),
    ):
        os.unlink("lib.so") if data is None else Path("lib.so").write_bytes(data)
        with pytest.raises(gpuws.Error, match=f"Cannot load .*lib.so: .*{message}"):
            lib.version()
    Path("lib.so").write_bytes(whole)
    assert lib.version() == 1 and events() == ["cleanup 0"]


def test_arguments_are_checked(lib, xp):
    array = xp.zeros((4, 4), "f4")
    with pytest.raises(gpuws.Error, match=r"fill, argument 3: .*np.float32"):
        lib.fill(array, 1, 2.0)
    lib.fill.argtypes = (ctypes.POINTER(ctypes.c_float), ctypes.c_int64, ctypes.c_float)
    for given, message in (
        ((array[:, :3], 1, 2.0), "argument 1: The array is not contiguous"),
        ((array.astype("f8"), 1, 2.0), "argument 1: an array of float64"),
        ((array, 1 << 63, 2.0), "argument 2: .* does not fit"),
        ((array, 1, "2"), "argument 3"),
        ((array,), "3 argtypes"),
    ):
        with pytest.raises(gpuws.Error, match=message):
            lib.fill(*given)
    lib.fill.errcheck = lambda result, function, given: given[0]
    assert lib.fill(array, 16, 2) is array and on_host(array).min() == 2
    assert not hasattr(lib, "nowhere")
    with pytest.raises(gpuws.Error, match="No such file"):
        gpuws.library("nowhere.so")


@pytest.mark.counts_memory
def test_many_rebuilds_leak_nothing(lib, builds):
    rounds, used = repeats(20, 100), []
    for number in range(1, rounds + 1):
        version = number % len(builds)
        shutil.copyfile(builds[version], "lib.so")
        array = gpuws.adopt(lib.make(2 * MiB), 2 * MiB, "f4", free=lib.destroy)
        assert lib.element(array, 2 * MiB - 1) == version
        eventually(lambda: events() and loaded_builds() == 1)
        used.append(memory_in_use())
    assert max(used[-10:]) - max(used[:10]) < 8 * MiB and len(events()) == 2 * rounds - 1


def test_a_librarys_path_means_what_it_does_to_the_system(lib, builds):
    Path("real/below").mkdir(parents=True)
    Path("link").symlink_to("real/below")
    shutil.copyfile(builds[1], "real/lib.so")
    assert gpuws.library("link/../lib.so") is gpuws.library("real/lib.so") is not lib
    assert gpuws.library("./real/../lib.so") is lib


def test_many_exits_with_live_arrays_libraries_and_copies_in_flight(lab, builds, tmp_path):
    script = f"""
    import ctypes, os, gpuws, numpy as np
    os.mkdir(str(os.getpid())); os.chdir(str(os.getpid()))
    lib = gpuws.library({str(builds[0])!r}); lib.make.restype = ctypes.c_void_p
    adopted = gpuws.adopt(lib.make(1 << 22), 1 << 22, "f4", free=lib.destroy)
    declared = gpuws.workspace().declare("declared", lambda: np.ones(1 << 22, "f4"))
    handle = gpuws.handle(declared); lib.remember(handle.id)
    copies = [gpuws.to_host_async(adopted), gpuws.to_host_async(declared, out=gpuws.pinned(1 << 22, "f4"))]
    copies += [gpuws.to_device_async(np.ones(1 << 22, "f4"), out=adopted) for _ in range(os.getpid() % 5)]
    lib.fill(declared, 1 << 22, np.float32(1))
    print(os.getpid())
    """
    with ThreadPoolExecutor(min(system.cores(), 5)) as pool:
        pids = list(pool.map(lambda _: lab.script(script), range(repeats(5, 50))))
    assert {(tmp_path / pid / "events").read_text() for pid in pids} == {"destroy 0\ncleanup 0\n"}


def test_a_restart_frees_and_cleans_up(lab, builds, tmp_path):
    k = lab.kernel()
    k.run(f"import ctypes; lib = gpuws.library({str(builds[0])!r}); lib.make.restype = ctypes.c_void_p")
    k.run("a = gpuws.adopt(lib.make(9), 9, 'f4', free=lib.destroy)")
    k.stop(now=False)
    assert (tmp_path / "events").read_text() == "destroy 0\ncleanup 0\n"


@pytest.mark.gpu
def test_nothing_is_freed_or_unloaded_while_work_is_queued(lib, builds, ws):
    from latch import Latch

    array = gpuws.adopt(lib.make(MiB), MiB, "f4", free=lib.destroy)
    latch = Latch(array)
    del array
    shutil.copyfile(builds[1], "lib.so")
    while_busy = lib.version(), ws.snapshot().adopted_bytes, os.path.exists("events"), latch.holding
    latch.open()
    assert while_busy == (1, 4 * MiB, False, True) and events() == ["destroy 0", "cleanup 0"]
