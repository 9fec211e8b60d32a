"""Reattaching, and what the keeper costs."""

import time

import psutil
import pynvml
from common import LARGE, ON_GPU, gpuws_kernel, measure, ms, size, stock_kernel
from harness import PRELUDE, card

LARGE_LINE = f"--keep large = xp.ones({LARGE}, 'u1')"


def run(lab):
    k = gpuws_kernel(lab)
    yield from added_to_a_declaration(k, gpuws_kernel(lab, GPUWS_LINGER=0))
    k.run(f"%gpu {LARGE_LINE}", "for i in range(1000): gpu(f'--keep a{i} = xp.ones(256)')")
    yield from footprint(psutil.Process(lab.keeper()))
    k.restart()
    k.run(PRELUDE, "from timing import *", "%gpu warm = np.array([1])")
    large = measure(k, f"magic_seconds({LARGE_LINE!r})")
    small = measure(k, "magic_seconds('restore')")
    assert k.value("(int(large[-1]), float(a999[-1]))") == (1, 1)
    stock = stock_kernel(lab)
    stock.run(
        f"np.save('large.npy', np.ones({LARGE}, 'u1')); np.save('small.npy', np.ones(256)); xp.load('small.npy');"
    )
    peer = measure(stock, "seconds(lambda: xp.load('large.npy'))")
    what = f"Reattach {size(LARGE)} by its declaration"
    yield what, ms(large), f"{ms(peer)} (`load`, page cache)", "10 ms", large <= 0.01 if ON_GPU else None
    peer = measure(stock, "seconds(lambda: [xp.load('small.npy') for _ in range(1000)])")
    yield "Restore 1,000 small arrays", ms(small), f"{ms(peer)} (`load`)", "100 ms", small <= 0.1


def added_to_a_declaration(with_keeper, without):
    for nbytes in (1 << 10, LARGE // 8 if ON_GPU else 4 << 20):
        timing = f"magic_seconds(\"x = xp.ones({nbytes}, 'u1')\", 31, lambda: gpu('free x'))"
        for k in (with_keeper, without):
            k.run("%gpu x = np.array([0])")
        mine, bare = measure(with_keeper, timing), measure(without, timing)
        what = f"Keeper's share of a declaration, {'1 KiB' if nbytes == 1 << 10 else size(nbytes)}"
        yield what, f"{ms(mine - bare)} of {ms(mine)}", f"{ms(bare)} with no keeper", "2 ms", mine - bare <= 2e-3
    without.stop()


def footprint(keeper):
    resident = keeper.memory_info().rss
    yield "Keeper's RAM, holding 1,000 arrays", size(resident), "", "25 MiB", resident < 25 << 20
    before = keeper.cpu_times(), keeper.num_ctx_switches()
    time.sleep(2)
    seconds = sum(keeper.cpu_times()[:2]) - sum(before[0][:2])
    wakeups = sum(keeper.num_ctx_switches()) - sum(before[1])
    yield "Keeper's CPU over 2 s of idling", f"{seconds:g} s, {wakeups} wake-ups", "", "none", seconds == 0
    if ON_GPU:
        listed = keeper.pid in [process.pid for process in pynvml.nvmlDeviceGetComputeRunningProcesses(card())]
        loaded = any("libcuda" in mapping.path for mapping in keeper.memory_maps())
        found = "has a context" if listed or loaded else "none: no context, libcuda not loaded"
        yield "Keeper's own GPU memory", found, "", "none", not (listed or loaded)
