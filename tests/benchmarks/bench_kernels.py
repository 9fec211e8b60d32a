"""Checked launches, channels and cancellation, beside bare CuPy kernels."""

import statistics
import time

from cells import DEADLINE
from common import ON_GPU, gpuws_kernel, measure, ms

SCALE = """
extern "C" __global__ void scale(float* a, float factor, int n) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) a[i] *= factor;
}
"""
OTHERS = """
__global__ void echo(gpuws::channel<float> link) { float x[4]; while (link.receive(x, 20) && link.send(x, 20)) {} }
__global__ void spin(gpuws::task task) {
    for (const auto end = deadline(); !task.cancelled() && before(end);) task.progress(1, 2);
}

// Each thread moves one body under the pull of 1,024 fixed ones, and checks once in every time step.
template <bool Checks>
__global__ void orbit(float4* bodies, const float4* __restrict__ stars, int steps, gpuws::task task) {
    float4 p = bodies[blockIdx.x * blockDim.x + threadIdx.x];
    for (int step = 0; step < steps; ++step) {
        if (Checks) {
            if (task.cancelled()) break;
            task.progress(step, steps);
        }
        float ax = 0, ay = 0;
        for (int j = 0; j < 1024; ++j) {
            const float dx = stars[j].x - p.x, dy = stars[j].y - p.y, r = rsqrtf(dx * dx + dy * dy + 0.01f);
            ax += dx * r * r * r, ay += dy * r * r * r;
        }
        p.z += 1e-6f * ax, p.w += 1e-6f * ay, p.x += 1e-3f * p.z, p.y += 1e-3f * p.w;
    }
    bodies[blockIdx.x * blockDim.x + threadIdx.x] = p;
}
"""
LOOPS = f"""
import statistics
raw, a, factor, n = xp.RawKernel({SCALE!r}, "scale"), xp.ones(1024, "f4"), np.float32(1), np.int32(1024)
def checked():
    for _ in range(500): scale(a, 1.0, 1024, size=1024)
def bare():
    for _ in range(500): raw((4,), (256,), (a, factor, n))
def compare(ours, theirs, turns):
    ours(), theirs()
    return list(map(statistics.median, zip(*[(seconds(ours), seconds(theirs)) for _ in range(turns)])))
def round_trips(message, now=time.perf_counter):
    link, times = gpuws.channel(4, "f4"), []
    launch = echo(link, grid=1, block=1)
    for _ in range(20_000):
        start = now(); link.send(message, 20); link.receive(20); times.append(now() - start)
    launch.cancel()
    return statistics.median(times)
bodies, stars = xp.random.rand(1 << 20, 4, dtype="f4"), xp.random.rand(1024, 4, dtype="f4")
def orbits(checks): return lambda: orbit[checks](bodies, stars, 100, size=len(bodies))
"""


def run(lab):
    if not ON_GPU:
        return
    k = gpuws_kernel(lab)
    k.run(f"%%gpu kernel{SCALE}{DEADLINE}{OTHERS}", LOOPS)
    ours, bare = (taken / 500 * 1e6 for taken in measure(k, "compare(checked, bare, 60)"))
    yield (
        "Checked launch",
        f"{ours:.2f} us, {ours / bare:.2f}x",
        f"{bare:.2f} us (`RawKernel`)",
        "1.5x",
        ours <= 1.5 * bare,
    )
    trip = measure(k, "round_trips(np.ones(4, 'f4'))") * 1e6
    yield "Channel round trip, 16 bytes", f"{trip:.1f} us", "", "10 us", trip <= 10
    ours, bare = measure(k, "compare(orbits(True), orbits(False), 7)")
    figures = f"{ms(ours)}, {ours / bare - 1:+.1%}", f"{ms(bare)} without"
    yield "N-body kernel with cancel and progress checks", *figures, "+2%", ours < 1.02 * bare
    taken = statistics.median(stop_button(k) for _ in range(5))
    yield "From the stop button to the end of the cell", ms(taken), "", "100 ms", taken <= 0.1


def stop_button(k):
    request = k.start("launch = spin(size=1 << 16); print('started', flush=True); launch.wait()")
    k.finish(request, until="started")
    time.sleep(0.2)
    start = time.perf_counter()
    k.manager.interrupt_kernel()
    assert "spin has stopped" in k.finish(request).stdout
    return time.perf_counter() - start
