"""What a device may lack, graph captures, and the memory that frameworks hold for themselves."""

import queue
import shutil
import subprocess
import sys
import threading
import tomllib

import pytest
from harness import BACKEND, PRELUDE, ROOT, MiB, eventually, lacking, require

import gpuws
from gpuws._memory import capabilities, captures, extras
from gpuws._memory.bus import Waiter

gpu = pytest.mark.gpu
SCALE = "%%gpu kernel\n__global__ void scale(float* a, float by) { a[threadIdx.x] *= by; }"
# A pluggable allocator for PyTorch. It needs no CUDA headers.
ALLOCATOR = r"""
#include <dlfcn.h>
#include <stddef.h>
static void* driver(const char* name) { return dlsym(dlopen("libcuda.so.1", RTLD_NOW), name); }
void* take(size_t size, int device, void* stream) {
    void* address = 0;
    if (size) ((int (*)(void**, size_t))driver("cuMemAlloc_v2"))(&address, size);
    return address;
}
void give(void* address, size_t size, int device, void* stream) {
    if (address) ((int (*)(void*))driver("cuMemFree_v2"))(address);
}
"""
IS_FOR_RDMA = """
from cuda.bindings import driver as cu
def is_for_rdma(array):
    status, flag = cu.cuPointerGetAttribute(
        cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE, array.data.ptr)
    assert not int(status), status
    return bool(flag)
"""


def findings(k):
    return dict(line.split(None, 1) for line in k.run("%gpu doctor").splitlines())


def test_a_question_is_asked_once_unless_it_raises_or_is_switched_off(monkeypatch):
    answers = [gpuws.OutOfMemory("The card is full."), "it is old"]

    def ask():
        if isinstance(answer := answers.pop(0), Exception):
            raise answer
        return answer

    monkeypatch.setenv("GPUWS_WITHOUT", "rdma, host_access")
    device = capabilities.Capabilities({"host_blocks": ask, "rdma": ask}, capabilities.switched_off())
    assert device.why_not("rdma") == "GPUWS_WITHOUT switches rdma off"
    assert device.describe("host_blocks") == "unknown. The card is full."
    assert device.describe("host_blocks").startswith("no, as it is old. Nothing can be parked")
    assert not device.has("host_blocks")
    monkeypatch.setenv("GPUWS_WITHOUT", "rmda")
    with pytest.raises(gpuws.Error, match="Did you mean rdma"):
        capabilities.switched_off()


def test_the_manual_lists_every_capability():
    manual = (ROOT / "docs/drivers.md").read_text()
    assert [name for name in capabilities.WITHOUT if f"| `{name}` |" not in manual] == []


def test_one_wait_serves_all_earlier_fences_and_no_later_one():
    begun, outcomes = queue.SimpleQueue(), queue.SimpleQueue()
    waiter = Waiter(lambda: begun.put(threading.get_ident()) or outcomes.get())
    first = waiter.fence()
    threads = {begun.get(timeout=20)}
    later = [waiter.fence() for _ in range(100)]
    for outcome in (True, False):
        outcomes.put(outcome)
        threads.add(begun.get(timeout=20))
        assert first.passed() and not any(fence.passed() for fence in later)
    outcomes.put(True)
    eventually(lambda: all(fence.passed() for fence in later))
    assert len(threads) == 1 and begun.empty()


def test_a_capture_counts_until_it_ends_fails_or_is_abandoned():
    class Recorder:
        def begin(self, mode=0):
            return 1 / (1 - mode)

        def end(self):
            raise RuntimeError("spoiled")

    watch, recorder = captures.Captures(), Recorder()
    watch.follow(Recorder, "begin", "end")
    with pytest.raises(ZeroDivisionError):
        recorder.begin(mode=1)
    assert not watch.under_way
    assert recorder.begin() == 1 and watch.under_way
    with pytest.raises(RuntimeError):
        recorder.end()
    assert not watch.under_way
    recorder.begin()
    del recorder
    assert not watch.under_way


def test_the_libraries_capture_methods_can_be_followed(framework_kernel):
    require("cupy")
    require("torch")
    framework_kernel.run("import cupy, torch; from gpuws._memory import captures")
    framework_kernel.run("captures.of_process().follow_libraries()")
    methods = "(cupy.cuda.Stream.begin_capture, cupy.cuda.ExternalStream.end_capture, torch.cuda.CUDAGraph.capture_end)"
    assert framework_kernel.value(f"[m.__code__.co_name for m in {methods}]") == ["noted_begin", *["noted_end"] * 2]


@pytest.mark.parametrize(
    ("driver", "card", "extra"), [(13, 90, "cuda13"), (13, 70, "cuda12"), (12, 90, "cuda12"), (14, None, "cuda13")]
)
def test_the_extra_suits_the_driver_and_the_oldest_card(driver, card, extra):
    assert extras.cuda_extra(driver, card) == extra
    assert extra in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]


def test_without_nvrtc_or_pytorch_the_error_gives_the_command_for_this_python(lab):
    k = lab.kernel(load=False, GPUWS_BACKEND="host")
    k.run("import sys; sys.modules['cuda.bindings'] = sys.modules['torch'] = None", "%load_ext gpuws")
    assert f'{sys.executable} -m pip install -e "{ROOT}[' in k.refusal(SCALE)
    k.run("import numpy; numpy.save('a.npy', [1])")
    assert f"{sys.executable} -m pip install torch" in k.refusal("%gpu load --torch a a.npy")


def test_the_doctor_says_that_cupys_limit_does_not_cap_declarations(sh):
    try:
        assert "GPUWS_CAPACITY caps them" in sh.run("os.environ['CUPY_GPU_MEMORY_LIMIT'] = '99%'", "%gpu doctor")
    finally:
        sh.run("del os.environ['CUPY_GPU_MEMORY_LIMIT']")


def test_complex_numbers_and_tensor_cores_compile_with_either_nvrtc(xp):
    require("cupy")
    from cells import kernels

    found = kernels(
        "#include <mma.h>\n#include <cupy/complex.cuh>\n__global__ void turn(complex<float>* z) { *z *= 2; }"
    )
    with pytest.raises(gpuws.Error, match=r"`complex<float>\* z` has dtype float32, not complex64"):
        found.turn(xp.ones(2, "f4"), size=1)


@gpu
def test_what_the_doctor_finds_is_so(k):
    rows = findings(k)
    assert rows["architecture"].startswith("sm_") and rows["host_blocks"] == rows["host_access"] == "yes"
    k.run(IS_FOR_RDMA, "%gpu a = xp.full(4 << 20, 5, 'u1')")
    assert k.value("is_for_rdma(a)") == (rows["rdma"] == "yes")


@gpu
def test_the_processor_can_read_a_parked_array_also_after_a_restart(lab):
    k = lab.kernel()
    read = "__import__('ctypes').string_at(row('a').address + (4 << 20) - 1, 1)"
    k.run("%gpu --keep a = xp.full(4 << 20, 5, 'u1')", "%gpu park a")
    assert k.value(read) == b"\5"
    k.run("%gpu unpark a", "a += 1", "%gpu park a")
    assert k.value(read) == b"\6"
    k.restart(crash=True)
    k.run(PRELUDE, "ws.auto_park = False; b = ws['a']")
    assert k.value(f"(row('a').parked, {read})") == (True, b"\6")


@gpu
@pytest.mark.parametrize("without", ["host_blocks,host_access,rdma,peer_access", "own_memory"])
def test_without_parking_the_rest_works(lab, without):
    k, first = lab.kernel(GPUWS_WITHOUT=without), without.split(",")[0]
    k.run("%gpu --keep a = xp.full(4 << 20, 5, 'u1')", IS_FOR_RDMA)
    assert f"Nothing can be parked, as GPUWS_WITHOUT switches {first} off" in k.refusal("%gpu park a")
    rows = findings(k)
    assert rows[first].startswith("no, as GPUWS_WITHOUT") and rows["parking"].startswith("off, as")
    assert k.value("is_for_rdma(a)") == (rows["rdma"] == "yes")
    k.run("ws.capacity = '6MiB'")
    assert "Nothing more was parked: GPUWS_WITHOUT" in k.refusal("%gpu b = xp.zeros(4 << 20, 'u1')")
    assert "host RAM, which this device cannot use" in k.refusal("%gpu checkpoint")
    k.run("ws.capacity = None", "%gpu checkpoint", "a += 1", "%gpu rollback")
    assert k.value("(int(a[-1]), row('a').location)") == (5, "device")


@gpu
@pytest.mark.occupies_card
def test_without_context_events_one_sleeping_thread_guards_every_drop(lab):
    k = lab.kernel(GPUWS_WITHOUT="context_events")
    k.run("import psutil, threading; from latch import Latch; Latch().open()")
    k.run("arrays = [ws.declare(f'a{n}', lambda: xp.zeros(2 << 20, 'u1')) for n in range(20)]")
    k.run("latch = Latch(arrays[0])")
    try:
        k.run("while arrays: arrays.pop()", "(waiter,) = [t for t in threading.enumerate() if 'fence' in t.name]")
        assert k.value("(latch.holding, ws.snapshot().pending_bytes)") == (True, 40 * MiB)
        # A spinning thread is always runnable.
        eventually(lambda: k.value("psutil.Process(waiter.native_id).status()") == "sleeping", 5)
    finally:
        k.run("latch.open()")
    assert k.value("settled().device_bytes") == 0


@gpu
def test_dropping_a_shown_array_does_not_spoil_a_capture(k):
    k.run("%gpu a = xp.zeros(4 << 20, 'u1')\n%gpu c = xp.zeros(9)", "c += 1", "a")
    k.run(
        """
        with xp.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture(xp.cuda.runtime.streamCaptureModeGlobal)
            c += 1
            del a
            internals.await_housekeeping()
            graph = stream.end_capture()
            graph.launch()
            stream.synchronize()
        """
    )
    assert k.value("(float(c[0]), [a.name for a in settled().arrays])") == (2, ["c"])


@gpu
def test_tensors_are_arguments_in_a_capture_and_on_the_per_thread_stream(framework_kernel):
    require("torch")
    k = framework_kernel
    k.run("import torch; t = torch.ones(4, device='cuda')", "%gpu a = xp.ones(4, 'f4')", SCALE)
    k.run(
        """
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            scale(t, 2, grid=1, block=4)
            scale(a, 3, grid=1, block=4)
        graph.replay(); graph.replay(); torch.cuda.synchronize()
        del graph
        """
    )
    assert k.value("(t.tolist(), a.tolist())") == ([4] * 4, [9] * 4)
    k.run("with xp.cuda.Stream.ptds:\n    t += 1\n    scale(t, 2, grid=1, block=4).wait()")
    assert k.value("t.tolist()") == [10] * 4


@gpu
def test_pytorch_with_a_pluggable_allocator(lab, tmp_path):
    require("torch")
    if not shutil.which("gcc"):
        lacking("gcc")
    build = ["gcc", "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / "allocator.so", "-ldl"]
    subprocess.run(build, input=ALLOCATOR, text=True, check=True)
    k = lab.kernel()
    k.run("%gpu a = xp.ones(4 << 20, 'u1')", "import torch; from torch.cuda import memory")
    k.run("memory.change_current_allocator(memory.CUDAPluggableAllocator('./allocator.so', 'take', 'give'))")
    k.run("t = torch.ones(1 << 20, device='cuda'); model = torch.nn.Linear(999, 999).cuda()")
    k.run("%gpu doubled = t * 2", "%gpu keep model", "%gpu trim")
    why = k.run("%gpu why")
    assert "t (PyTorch tensor)" in why and "PyTorch's cache: unavailable" in why
    k.run("ws.capacity = ws.snapshot().device_bytes")
    assert "parked" in k.run("%gpu b = xp.ones(4 << 20, 'u1')")


@gpu
@pytest.mark.occupies_card
def test_fft_plans_and_jaxs_pool_are_named_with_their_remedies(lab):
    require("jax")
    k = lab.kernel(XLA_PYTHON_CLIENT_PREALLOCATE="true", XLA_PYTHON_CLIENT_MEM_FRACTION="0.01")
    k.run("xp.fft.fft(xp.ones(1_000_003, 'c16'));")  # A prime length needs a large work area.
    k.attempt("import jax; j = jax.device_put(np.ones(4, 'f4')).block_until_ready()")
    plans, preallocation = k.value("ws.snapshot().devices[0].notes")
    assert "FFT plans" in plans and "%gpu trim" in plans and "XLA_PYTHON_CLIENT_PREALLOCATE=false" in preallocation
    assert plans in k.run("%gpu why") and preallocation in k.refusal("%gpu huge = xp.empty(1 << 39, 'u1')")
    assert "FFT plans" not in k.run("%gpu trim", "%gpu why")


@gpu
@pytest.mark.occupies_card
def test_a_block_waits_for_a_peers_work_and_copies_need_no_peer_access(lab):
    k = lab.kernel()
    if k.value("len(internals.backend().cards) < 2 or not xp.cuda.runtime.deviceCanAccessPeer(1, 0)"):
        pytest.skip("needs two cards with peer access")
    k.run("from latch import Latch", "%gpu a = xp.zeros(4 << 20, 'u1')", "with xp.cuda.Device(1): latch = Latch(a)")
    try:
        k.run("del a")
        assert k.value("(latch.holding, row('a').location)") == (True, "pending")
    finally:
        k.run("latch.open()")
    k = lab.kernel(GPUWS_WITHOUT="peer_access")
    k.run("%gpu a = xp.arange(6)", "%gpu --device 1 b = a[::2]")
    assert k.value("(b.device.id, b.get().tolist())") == (1, [0, 2, 4])


@pytest.mark.parametrize("code", [226, 810, 911])
def test_errors_that_end_the_context_advise_a_restart(code):
    require("cupy")
    from cuda.bindings import driver as cu

    from gpuws._memory.cuda_context import check

    if code not in set(map(int, cu.CUresult)):
        pytest.skip("these bindings do not know that error")
    with pytest.raises(gpuws.Error, match="Restart the kernel"):
        check((cu.CUresult(code),))


def test_jax_treats_a_workspace_array_as_the_manual_says(framework_kernel):
    require("jax")
    k = framework_kernel
    k.run("%gpu wide = xp.ones(4, 'f8')\n%gpu x = xp.ones(4, 'f4')")
    k.attempt("import jax; narrow, j = map(jax.dlpack.from_dlpack, (wide, x)); np.asarray(j), np.asarray(narrow);")
    assert k.value("(narrow.dtype.name, narrow.unsafe_buffer_pointer() == address(wide))") == ("float32", False)
    assert k.value("j.unsafe_buffer_pointer() == address(x)")
    k.run("x += 1")
    # Without a GPU, JAX's host value is the array itself.
    assert k.value("float(np.asarray(j)[0])") == (1 if BACKEND == "cuda" else 2)
