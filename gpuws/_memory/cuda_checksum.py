"""A position-sensitive checksum on the device: of one array, or of hundreds of buffers in one launch.

Checksums are stored with the keeper, so the function must stay the same from release to release.
"""

import functools
import threading
from collections.abc import Sequence

import cupy
import numpy as np
import xxhash

from .._units import MiB
from .backend import Array, piece_indices
from .scans import FloatFormat, Scan, Scanned

_THREADS = 256
_BLOCKS_PER_MULTIPROCESSOR = 8
_SCAN_THREADS = 512
_SCAN_PIECE_BYTES = MiB  # One block of threads takes so much at a time.

# Each 8-byte word is keyed by its position and scrambled one-to-one; the results are summed, so
# the order in which threads finish does not matter and a change to a single word always shows.
_SCRAMBLE = r"""
typedef unsigned long long u64;

__device__ __forceinline__ u64 scramble(u64 word, u64 position) {
    word ^= (position + 1) * 0x9E3779B97F4A7C15ull;
    word = (word ^ (word >> 32)) * 0xD6E8FEB86659FD93ull;
    word = (word ^ (word >> 32)) * 0xD6E8FEB86659FD93ull;
    return word ^ (word >> 32);
}
"""
_CHECKSUM = r"""
extern "C" __global__ void gpuws_checksum(u64 address, u64 nbytes, u64* total) {
    const u64 first = blockIdx.x * (u64)blockDim.x + threadIdx.x;
    const u64 stride = gridDim.x * (u64)blockDim.x;
    u64 words = nbytes / 8, sum = 0;
    if (address % 16 == 0) {
        const ulonglong2* pairs = (const ulonglong2*)address;
        words -= words % 2;
        #pragma unroll 4
        for (u64 i = first; i < words / 2; i += stride) {
            const ulonglong2 pair = pairs[i];
            sum += scramble(pair.x, 2 * i) + scramble(pair.y, 2 * i + 1);
        }
    } else {
        // Each aligned word that is read holds at least one byte of the array.
        const u64* aligned = (const u64*)(address - address % 8);
        const unsigned shift = 8 * (address % 8);
        #pragma unroll 4
        for (u64 i = first; i < words; i += stride)
            sum += scramble(shift ? aligned[i] >> shift | aligned[i + 1] << (64 - shift) : aligned[i], i);
    }
    const u64 tail = words + first;
    if (8 * tail < nbytes) {
        u64 word = 0;
        for (u64 k = 0; k < 8 && 8 * tail + k < nbytes; ++k)
            word |= (u64)((const unsigned char*)address)[8 * tail + k] << (8 * k);
        sum += scramble(word, tail);
    }
    for (int lanes = 16; lanes; lanes /= 2) sum += __shfl_down_sync(0xFFFFFFFFu, sum, lanes);
    if (threadIdx.x % 32 == 0 && sum) atomicAdd(total, sum);
}
"""
_SCAN = r"""
struct Piece { u64 source, nbytes, signs, to_infinite, to_nan, first_word, result; };

// All the numbers in a word are tested at once. Without their signs, adding `to_infinite` carries into the sign bit
// of each that is not finite, and adding `to_nan` into that of each NaN.
struct Findings {
    u64 sum, infinite, nan;
    __device__ __forceinline__ void add(u64 word, u64 position, const Piece& piece) {
        sum += scramble(word, piece.first_word + position);
        infinite |= (word & ~piece.signs) + piece.to_infinite;
        nan |= (word & ~piece.signs) + piece.to_nan;
    }
};

extern "C" __global__ void __launch_bounds__(512) gpuws_scan(const Piece* pieces, u64 count, u64* results) {
    for (u64 number = blockIdx.x; number < count; number += gridDim.x) {
        const Piece piece = pieces[number];
        const ulonglong2* source = (const ulonglong2*)piece.source;
        const unsigned pairs = piece.source % 16 ? 0 : piece.nbytes / 16;
        Findings found = {0, 0, 0};
        for (unsigned first = threadIdx.x; first < pairs; first += 4 * blockDim.x) {
            ulonglong2 loaded[4];  // Four loads are in flight at once.
            #pragma unroll
            for (unsigned k = 0; k < 4; ++k)
                if (first + k * blockDim.x < pairs) loaded[k] = source[first + k * blockDim.x];
            #pragma unroll
            for (unsigned k = 0; k < 4; ++k) {
                const unsigned i = first + k * blockDim.x;
                if (i >= pairs) break;
                found.add(loaded[k].x, 2 * i, piece);
                found.add(loaded[k].y, 2 * i + 1, piece);
            }
        }
        for (unsigned i = 2 * pairs + threadIdx.x; 8 * i < piece.nbytes; i += blockDim.x) {
            u64 word = 0;
            for (unsigned k = 0; k < 8 && 8 * i + k < piece.nbytes; ++k) {
                const unsigned char byte = ((const unsigned char*)piece.source)[8 * i + k];
                word |= (u64)byte << (8 * k);
            }
            found.add(word, i, piece);
        }
        u64* result = results + 2 * piece.result;
        const unsigned worst = found.nan & piece.signs ? 2 : found.infinite & piece.signs ? 1 : 0;
        const u64 of_warp = __any_sync(0xFFFFFFFFu, worst == 2) ? 2 : __any_sync(0xFFFFFFFFu, worst) ? 1 : 0;
        for (int lanes = 16; lanes; lanes /= 2) found.sum += __shfl_down_sync(0xFFFFFFFFu, found.sum, lanes);
        if (threadIdx.x % 32 == 0 && found.sum) atomicAdd(result, found.sum);
        if (threadIdx.x % 32 == 0 && of_warp) atomicMax(result + 1, of_warp);
    }
}
"""


@functools.cache
def _masks(format: FloatFormat | None) -> tuple[int, int, int]:
    """A piece's `signs`, `to_infinite` and `to_nan`."""
    if format is None:
        return 0, 0, 0
    ones, sign = (2**64 - 1) // (256**format.itemsize - 1), 256**format.itemsize // 2
    return ones * sign, ones * (sign - format.infinity), ones * (sign - format.infinity - 1)


def _pieces(scans: Sequence[Scan]) -> Array:
    """A row for each `Piece`."""
    rows = [(s.address, s.nbytes, *_masks(s.format), 0, number) for number, s in enumerate(scans)]
    counts = np.array([-(-scan.nbytes // _SCAN_PIECE_BYTES) for scan in scans], np.int64)
    pieces = np.repeat(np.array(rows, np.uint64).reshape(-1, 7), counts, axis=0)
    places = np.arange(len(pieces)) - np.repeat(np.cumsum(counts) - counts, counts)
    starts = (places * _SCAN_PIECE_BYTES).astype(np.uint64)
    pieces[:, 0] += starts
    pieces[:, 1] = np.minimum(pieces[:, 1] - starts, np.uint64(_SCAN_PIECE_BYTES))
    pieces[:, 5] = starts // np.uint64(8)
    return pieces


class Checksummer:
    """Made and used with its device current."""

    def __init__(self) -> None:
        self._kernel = cupy.RawKernel(_SCRAMBLE + _CHECKSUM, "gpuws_checksum")
        self._scan_kernel = cupy.RawKernel(_SCRAMBLE + _SCAN, "gpuws_scan")
        self._most_blocks = cupy.cuda.Device().attributes["MultiProcessorCount"] * _BLOCKS_PER_MULTIPROCESSOR
        # The result word is allocated outside CuPy's pool, where it would keep a whole cached chunk from being freed.
        self._total = cupy.ndarray((), np.uint64, cupy.cuda.MemoryPointer(cupy.cuda.Memory(8), 0))
        self._lock = threading.Lock()
        # The kernels are loaded now, since a first launch would wait for any running kernel.
        self._scan_kernel((1,), (_SCAN_THREADS,), (np.uint64(0),) * 3)
        self._of_bytes(0, 0)

    def __call__(self, array: Array) -> int:
        if array.flags.c_contiguous or array.flags.f_contiguous:
            return self._of_bytes(array.data.ptr, array.nbytes)
        digest = xxhash.xxh3_64()
        for index in piece_indices(array.shape, array.nbytes):
            piece = cupy.ascontiguousarray(array[index])
            digest.update(self._of_bytes(piece.data.ptr, piece.nbytes).to_bytes(8, "little"))
        return digest.intdigest()

    def _of_bytes(self, address: int, nbytes: int) -> int:
        blocks = min(nbytes // (64 * _THREADS) + 1, self._most_blocks)
        with self._lock:
            self._total.data.memset_async(0, 8)
            self._kernel((blocks,), (_THREADS,), (np.uint64(address), np.uint64(nbytes), self._total))
            return int(self._total.get())

    def scan(self, scans: Sequence[Scan]) -> list[Scanned]:
        """It runs on the current stream, and is waited for."""
        pieces, results = cupy.asarray(_pieces(scans)), cupy.zeros((len(scans), 2), np.uint64)
        if len(pieces):
            self._scan_kernel((len(pieces),), (_SCAN_THREADS,), (pieces, np.uint64(len(pieces)), results))
        return list(map(Scanned._make, results.get().tolist()))
