"""Device work that runs until the test lets it end, so that ordering tests need no sleeps."""

import cupy
import cupyx
import numpy as np

_SOURCE = r"""
__device__ unsigned long long now() {
    unsigned long long nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    return nanoseconds;
}
extern "C" __global__ void hold_then_fill(volatile int* flags, unsigned char* target, unsigned long long count) {
    const unsigned long long deadline = now() + 30000000000ull;
    flags[1] = 1;
    while (!flags[0] && now() < deadline) __nanosleep(1000);
    for (unsigned long long i = threadIdx.x; i < count; i += blockDim.x) target[i] = 7;
}
extern "C" __global__ void trap(unsigned long long delay) {
    for (const unsigned long long start = now(); now() < start + delay;) __nanosleep(1000);
    __trap();
}
"""
_MODULE = cupy.RawModule(code=_SOURCE)


class Latch:
    """Holds a non-blocking stream. Once opened, it writes 7 to the first MiB at most of `target`."""

    def __init__(self, target=None):
        self._flags = cupyx.zeros_pinned(2, np.int32)
        self.stream = cupy.cuda.Stream(non_blocking=True)
        address, count = (0, 0) if target is None else (target.data.ptr, min(target.nbytes, 1 << 20))
        arguments = (np.uint64(self._flags.ctypes.data), np.uint64(address), np.uint64(count))
        _MODULE.get_function("hold_then_fill")((1,), (256,), arguments, stream=self.stream)
        while not self._flags[1] and not self.stream.done:
            pass

    @property
    def holding(self):
        return not self.stream.done

    def open(self):
        self._flags[0] = 1
        self.stream.synchronize()


def ruin_context_in(seconds):
    _MODULE.get_function("trap")((1,), (1,), (np.uint64(seconds * 1e9),))


def ruin_context():
    ruin_context_in(0)
    cupy.cuda.runtime.deviceSynchronize()
