"""Cancellation, progress and channels."""

import gc
import shutil
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import internals
import numpy as np
import pytest
from arrays import noise, same
from cells import DEADLINE, kernels
from harness import MiB, eventually, repeats, require

import gpuws

SOURCE = (
    DEADLINE
    + """
__global__ void spin(int* turns, gpuws::task task) {
    const auto end = deadline();
    while (!task.block_cancelled() && !__syncthreads_or(!before(end))) { task.progress(1, 4); ++*turns; }
}
__global__ void count_blocks(gpuws::task task, int total) {
    task.advance(total);
    for (const auto end = deadline(); !task.cancelled() && before(end) && total != gridDim.x;) {}
}
__global__ void deaf(long long ns) { const auto end = gpuws::detail::now() + ns; while (before(end)) {} }
__global__ void echo(gpuws::channel<long long> link, float patience) {
    long long message[8];
    while (link.receive(message, patience) && link.send(message, patience)) {}
}
__global__ void pour(gpuws::channel<long long> link) {
    const long long message[8] = {};
    for (const auto end = deadline(); before(end) && link.send(message, 20);)
        for (const auto next = gpuws::detail::now() + 500000; before(next);) {}
}
__global__ void add_one(gpuws::channel<unsigned char> link, unsigned char* buffer) {
    while (link.block_receive(buffer, 20)) {
        for (unsigned long long i = threadIdx.x; i < link.size(); i += blockDim.x) ++buffer[i];
        if (!link.block_send(buffer, 20)) return;
    }
}
"""
)
ONE = {"grid": 1, "block": 1}


def on_a_gpu(test):
    return pytest.mark.gpu(pytest.mark.occupies_card(test))


@pytest.fixture
def found(ws):
    require("cuda")
    yield kernels(SOURCE)
    internals.stop_kernels()


def test_a_channel_with_no_reader_has_back_pressure_and_time_outs(ws):
    for shape in ((), (3, 2), (MiB,)):
        with gpuws.channel(shape, "i4", depth=2) as link:
            link.send(np.ones(shape, "i4"))
            link.send(np.ones(shape))
            with pytest.raises(TimeoutError, match="2 messages unread"):
                link.send(np.ones(shape), timeout=0.01)
            with pytest.raises(TimeoutError, match="No message"):
                link.receive(0)
            threading.Timer(0.01, link.close).start()
            with pytest.raises(EOFError, match="closed"):
                link.receive(20)
        with pytest.raises(EOFError, match="closed"):
            link.send(np.ones(shape))


def test_a_time_out_holds_while_another_thread_waits(ws):
    with ThreadPoolExecutor() as pool, gpuws.channel(1) as link:
        patient = pool.submit(link.receive, 20)
        for _ in range(5):
            with pytest.raises(TimeoutError):
                link.receive(0.01)
        assert not patient.done()
    assert isinstance(patient.exception(), EOFError)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f: gpuws.channel(0), "at least one element"),
        (lambda f: gpuws.channel(1, "U3"), "cannot hold"),
        (lambda f: gpuws.channel(1, depth=0), "depth must be"),
        (lambda f: gpuws.channel(2).send([1]), r"shape \(1,\), and the channel carries \(2,\)"),
        (lambda f: gpuws.channel((), "u1").send(256), "do not fit uint8"),
        (lambda f: gpuws.channel((), "i4").send(1.5), "do not fit int32"),
        (lambda f: gpuws.channel((), "f2").send(1e9), "do not fit float16"),
        (lambda f: f.echo(gpuws.channel(8, "f4"), 1, **ONE), "link` has dtype float32, not int64"),
        (lambda f: f.echo(gpuws.xp.ones(8, "i8"), 1, **ONE), "link` is a ndarray. Give a gpuws.channel"),
        (lambda f: f.count_blocks(None, 1, **ONE), r"count_blocks\(int total\) takes 1 argument, not 2"),
    ],
)
def test_bad_input_is_refused(found, call, message):
    with pytest.raises(gpuws.Error, match=message):
        call(found)


@on_a_gpu
def test_progress_and_cancel(found, xp):
    turns = xp.zeros(1, "i4")
    launch = found.spin(turns, grid=50, block=64)
    eventually(lambda: launch.progress == 0.25)
    with pytest.raises(TimeoutError, match="spin is still running"):
        launch.wait(0.01)
    assert repr(launch) == "<Launch of spin: running, 25%>"
    with pytest.raises(gpuws.Error, match="No code can be loaded while spin runs"):
        kernels(f"{SOURCE}// edited")
    launch.cancel()
    launch.wait(5)
    assert (launch.done, launch.cancelled, launch.progress) == (True, True, 0.25) and turns[0] > 0
    launch = found.count_blocks(2, **ONE)
    eventually(lambda: launch.progress == 0.5)
    launch.cancel()
    launches = [found.count_blocks(30, grid=30, block=32) for _ in range(600)]
    launches[-1].wait(5)
    assert {(launch.progress, launch.cancelled) for launch in launches} == {(1, False)}


@on_a_gpu
def test_a_kernel_without_a_task_cannot_be_cancelled(found):
    launch = found.deaf(2e8, **ONE)
    with pytest.raises(gpuws.Error, match="gpuws::task"):
        launch.cancel()
    launch.wait(5)
    assert repr(launch) == "<Launch of deaf: done>"


@on_a_gpu
@pytest.mark.parametrize("waiting", ["launch.wait()", "a.get()"])
def test_the_stop_button_ends_a_cooperating_kernel_even_from_a_call_that_blocks(k, waiting):
    k.run(f"%%gpu kernel{SOURCE}", "%gpu a = xp.ones(9, 'i4')")
    k.run("launch = spin(a, grid=4, block=64)\nwhile not launch.progress: pass")
    request = k.start(
        f"import threading; threading.Timer(0.1, print, ['waiting'], {{'flush': True}}).start(); {waiting}"
    )
    k.finish(request, until="waiting")
    k.manager.interrupt_kernel()
    result = k.finish(request)
    assert result.error == "KeyboardInterrupt" and ("spin has stopped" in result.stdout) == ("wait" in waiting)
    assert k.value("(launch.wait(5), launch.cancelled, int(a[0]) > 1, a[1:].tolist())") == (None, True, True, [1] * 8)


@on_a_gpu
def test_an_interrupt_of_any_other_kernel_gives_the_prompt_back_and_frees_nothing_in_use(k):
    k.run(f"%%gpu kernel{SOURCE}", "%gpu a = xp.ones(4 << 20, 'u1')")
    request = k.start("launch = deaf(2.5e9, grid=1, block=1); del a; launch.wait()")
    k.finish(request, until="deaf: ")  # The progress bar.
    k.manager.interrupt_kernel()
    assert "the GPU is busy" in k.finish(request).stdout
    assert k.value("(launch.done, row('a').location)") == (False, "pending")
    k.run("launch.wait(20)")


@on_a_gpu
def test_many_messages_none_lost_torn_or_out_of_order(found):
    count, depth = repeats(40_000, 1_000_000), 256
    sent = np.arange(count)[:, None] * np.arange(1, 9)
    link, received = gpuws.channel(8, "i8", depth), np.empty_like(sent)
    launch = found.echo(link, 20, **ONE)
    for start in range(0, count, 400):  # More than `depth`, so both sides have to wait for room.
        for message in sent[start : start + 400]:
            link.send(message, 20)
        for row in range(start, start + 400):
            received[row] = link.receive(20)
    link.close()
    launch.wait(5)
    assert np.array_equal(received, sent) and not launch.cancelled


@on_a_gpu
@pytest.mark.parametrize("length", [1, 1001, 16 << 10, 3 * MiB + 4])
def test_messages_of_any_size_from_two_threads(found, xp, length):
    messages, link = noise((20, length)), gpuws.channel(length, "u1", depth=3)
    given = [xp.asarray(messages[0]), *messages[1:]]
    launch = found.add_one(link, xp.empty(length, "u1"), grid=1, block=256)
    sender = threading.Thread(target=lambda: [link.send(message, 20) for message in given])
    sender.start()
    received = np.array([link.receive(20) for _ in messages])
    sender.join()
    launch.cancel()
    assert same(received, messages + 1) and launch.done


@on_a_gpu
def test_a_kernels_own_time_out_and_its_end_are_noticed(found):
    link = gpuws.channel(8, "i8")
    for number in range(2):  # A second kernel goes on where the first one stopped.
        link.send([number] * 8)
        found.echo(link, 0.01, **ONE)
        assert link.receive(20).tolist() == [number] * 8
        with pytest.raises(EOFError, match="kernel has ended"):
            link.receive(20)
    launch = found.echo(link, 20, **ONE)
    with pytest.raises(gpuws.Error, match="in use by <Launch of echo: running>"):
        found.echo(link, 20, **ONE)
    alive = weakref.ref(link)
    del link
    assert alive() is not None
    launch.cancel()
    eventually(lambda: gc.collect() is None or alive() is None)


@on_a_gpu
def test_a_kernel_that_never_has_to_wait_is_cancelled_and_an_earlier_reader_notices(found):
    link = gpuws.channel(8, "i8", depth=1024)

    def read_to_the_end():
        while True:
            link.receive(20)

    with ThreadPoolExecutor() as pool:
        reader = pool.submit(read_to_the_end)
        launch = found.pour(link, **ONE)
        eventually(lambda: link._taken)
        launch.cancel()
        launch.wait(5)
    assert isinstance(reader.exception(), EOFError)


@on_a_gpu
def test_a_launch_is_done_while_a_later_one_runs(found, xp):
    turns = xp.zeros(1, "i4")
    earlier, later = found.deaf(0, **ONE), found.spin(turns, **ONE)
    earlier.wait(5)
    assert not later.done


@on_a_gpu
def test_the_workspace_works_beside_a_running_kernel(k):
    k.run(f"%%gpu kernel{SOURCE}", "link = gpuws.channel(8, 'i8'); launch = echo(link, 8, grid=1, block=1)")
    k.run("%gpu a = np.ones(9 << 20)", "b = gpuws.to_host(a); c = gpuws.pinned(9 << 20)", "del a, c", "%gpu ls")
    k.run("other = gpuws.channel(8, 'i8'); second = echo(other, 20, grid=1, block=1); other.send([2] * 8)")
    k.run("link.send([1] * 8)")
    assert k.value("(launch.done, int(link.receive(20)[0]), int(other.receive(20)[0]), int(b.min()))") == (
        False,
        1,
        2,
        1,
    )
    k.run("launch.cancel(); second.cancel()")


WAITING_AT_EXIT = f"""
import gpuws, numpy as np
from cells import kernels
found, link, large = kernels({SOURCE!r}), gpuws.channel(8, "i8"), gpuws.channel(99_999, "u1")
turns, buffer = gpuws.to_device(np.zeros(1, "i4")), gpuws.to_device(np.zeros(99_999, "u1"))
turns += 1  # At exit CuPy unloads this kernel, which waits for any other.
found.count_blocks(3, grid=3, block=32).wait(20)
launch = found.add_one(large, buffer, grid=1, block=64)
large.send(np.ones(99_999, "u1")); assert large.receive(20).min() == 2; large.close(); launch.wait(20)
launch = found.spin(turns, grid=2, block=32); launch.cancel(); launch.wait(20)
launch = found.echo(link, 20, grid=1, block=1)
link.send([3] * 8); print(link.receive(20)[0])
"""


@pytest.mark.gpu
def test_a_kernel_that_waits_on_a_channel_is_released_at_exit(lab):
    report = "import atexit; atexit.register(lambda: print(launch))\n"  # Registered first, so it runs last.
    assert lab.script(report + WAITING_AT_EXIT) == "3\n<Launch of echo: cancelled>"


@pytest.mark.gpu
def test_compute_sanitizer_finds_nothing(lab):
    sanitizer = shutil.which("compute-sanitizer") or pytest.skip("needs compute-sanitizer")
    # CuPy and gpuws both ask the driver things that it answers with an error code.
    command = [sanitizer, "--error-exitcode=9", "--report-api-errors=no", sys.executable, "-c", WAITING_AT_EXIT]
    finished = subprocess.run(command, env=lab.env, capture_output=True, text=True, timeout=120)
    if "Device not supported" in finished.stdout:
        pytest.skip("compute-sanitizer does not support this device or sandbox")
    assert finished.returncode == 0 and "3\n" in finished.stdout and "0 errors" in finished.stdout, finished


def test_the_header_compiles_for_every_architecture_family(found):
    from gpuws._native import compiler

    known = compiler.architectures()
    for architecture in (known[0], known[-1]):
        assert compiler.compile_cell(SOURCE, [f"-arch=sm_{architecture}"], None).warnings == ""
