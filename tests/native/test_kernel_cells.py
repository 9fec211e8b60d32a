"""%%gpu kernel. Without a GPU a cell still compiles and its calls are checked, but nothing is launched."""

import contextlib
import ctypes
import threading

import ml_dtypes
import numpy as np
import pytest
from arrays import on_host
from cells import kernels
from harness import BACKEND, require

import gpuws

SCALE = """
__global__ void scale(float* a, float factor, int n) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) a[i] *= factor;
}
"""
OBSCURE = r"""
#include <cuda_fp16.h>
#include <cuda_bf16.h>
#include <stdint.h>
#include <stdio.h>
typedef float real;
using count = uint16_t;
#define KERNEL(name, T) __global__ void __launch_bounds__(64) name(const T* __restrict__ in, T* const out)
// __global__ void commented(int* a) {}
KERNEL(copy_one, double) { *out = *in; }
struct Pair { int whole; double part; };
enum Mode { slow, fast };
namespace deep { namespace er {
__global__ void numbers(double* /* , int decoy */ out, real r, count c, signed char s, long long w, bool b, Mode m,
                        __half h, __nv_bfloat16 g) {
    const double given[] = {r, (double)c, (double)s, (double)w, (double)b, (double)m,
                            __half2float(h), __bfloat162float(g)};
    for (int i = 0; i < 8; ++i) out[i] = given[i];
} } }
extern "C" __global__ void records(double* out, Pair p, float2 z, const float4* v, const void* any) {
    out[0] = p.whole; out[1] = p.part; out[2] = z.y; out[3] = v->w; out[4] = any != nullptr;
}
__device__ int helper(int x) { return x; }
"""
TEMPLATES = """
namespace math {
template <typename T, int Step = 1> __global__ void fill(T* a, T start) { a[threadIdx.x] = start + Step * threadIdx.x; }
}
template <int N> __global__ void constant(int* a) { *a = N; }
template __global__ void constant<1>(int*);
template __global__ void constant<2>(int*);
template <class T> __device__ T not_a_kernel(T x) { return x; }
__global__ void either(int* a) { *a = 1; }
__global__ void either(float* a) { *a = 2; }
"""


class Pair(ctypes.Structure):
    _fields_ = (("whole", ctypes.c_int), ("part", ctypes.c_double))


@pytest.fixture(autouse=True)
def nvrtc():
    require("cuda")


@contextlib.contextmanager
def launching():
    """On the host backend the first call must get as far as asking for a GPU, and the rest is left out."""
    with contextlib.nullcontext() if BACKEND == "cuda" else pytest.raises(gpuws.Error, match="launch needs a GPU"):
        yield


def test_a_cell_binds_its_kernels_and_does_not_compile_twice(sh):
    assert sh.run(f"%%gpu kernel{SCALE}// first") == "scale(float* a, float factor, int n)  compiled"
    assert sh.run(f"%%gpu kernel  # again{SCALE}// first").endswith("unchanged")
    assert sh.run(f"%%gpu kernel;{SCALE}") == "" and sh.run("scale") == "scale(float* a, float factor, int n)"
    sh.run("%gpu a = xp.ones(1000, 'f4')")
    if BACKEND == "cuda":
        assert sh.run("scale(a, 2, a.size, size=a.size);", "float(a.sum())") == "2000.0"
    else:
        assert "needs a GPU" in sh.attempt("scale(a, 2, a.size, size=a.size)").traceback


def test_a_compile_error_names_the_cells_line_and_leaves_the_last_good_kernel(sh):
    sh.run(f"%%gpu kernel{SCALE}", "good = scale")
    message = sh.refusal(f"%%gpu kernel{SCALE.replace('a[i] *= factor', 'a[i] *= fctor')}")
    assert 'line 4: error: identifier "fctor" is undefined' in message and "a[i] *= fctor" in message
    assert sh.value("scale is good")
    assert "line 2: warning" in sh.run("%%gpu kernel\n__global__ void idle() { int unused; }")


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("%%gpu kernel\n__device__ void f() {}", "no __global__ function"),
        (f"%%gpu kernel scale{SCALE}", "not a compiler option"),
        (f"%%gpu kernel --no-such-option{SCALE}", "no-such-option"),
        ('%%gpu kernel\n#include "nowhere.h"', "nowhere.h"),
        (f"%%gpu kernl{SCALE}", "Did you mean kernel"),
        ("%%gpu kernel\n__global__ void f(const gpuws::task& task) {}", "Take a gpuws::task by value"),
        ("%gpu kernel", "Write: %%gpu kernel"),
    ],
)
def test_a_bad_cell_is_refused(sh, cell, message):
    assert message in sh.refusal(cell)


def test_options_and_headers_and_an_edited_header_recompiles(sh, tmp_path):
    (tmp_path / "my headers").mkdir()
    (tmp_path / "my headers/outer.h").write_text('#include "inner.h"')
    cell = '%%gpu kernel -I $folder -D COUNT={kind} -O3 --use_fast_math -std=c++20\n#include "outer.h"\n'
    cell += "__global__ void f(real* a, COUNT n) {}"
    sh.run("folder, kind = 'my headers', 'unsigned int'")
    for real, status in (("float", "compiled"), ("float", "unchanged"), ("double", "compiled")):
        (tmp_path / "my headers/inner.h").write_text(f"#define real {real}")
        assert sh.run(cell) == f"f({real}* a, unsigned int n)  {status}"


def test_typedefs_macros_comments_and_qualifiers_do_not_confuse_it(xp):
    found = kernels(OBSCURE)
    assert list(vars(found)) == ["copy_one", "numbers", "records"]
    assert repr(found.copy_one) == "copy_one(const double* in, double* out)"
    out = xp.zeros(8)
    with launching():
        found.numbers(out, 2, 1e3, np.int64(-128), -(2**53), True, 1, 0.5, ml_dtypes.bfloat16(3), size=1)
        assert out.tolist() == [2, 1000, -128, -(2**53), 1, 1, 0.5, 3]
    with launching():
        found.records(out, Pair(3, 0.25), 1 + 7j, xp.arange(4, dtype="f4"), None, size=1)
        assert out.tolist()[:5] == [3, 0.25, 7, 3, 0]
    with launching():
        found.copy_one(xp.full(1, 9.0), out, size=1)
        assert out[0] == 9


@pytest.mark.slow
def test_cupys_complex_numbers_and_cub(xp):
    require("cupy")
    found = kernels("""
    #include <cupy/complex.cuh>
    #include <cub/block/block_reduce.cuh>
    __global__ void turn(complex<float>* z, complex<float> by) { *z *= by; }
    __global__ void total(int* a) {
        __shared__ cub::BlockReduce<int, 32>::TempStorage storage;
        const int sum = cub::BlockReduce<int, 32>(storage).Sum(a[threadIdx.x]);
        if (!threadIdx.x) *a = sum;
    }""")
    z, a = xp.ones(1, "c8"), xp.ones(32, "i4")
    with launching():
        found.turn(z, 2j, size=1)
        found.total(a, grid=1, block=32)
        assert z[0] == 2j and a[0] == 32


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f, m: f.scale(m[:, :3], 2, 9, size=9), r"`float\* a` is not C-contiguous"),
        (lambda f, m: f.scale(m.T, 2, 9, size=9), r"`float\* a` is not C-contiguous.*its \.T"),
        (lambda f, m: f.scale(m.astype("f8"), 2, 9, size=9), r"`float\* a` has dtype float64, not float32"),
        (lambda f, m: f.scale([1.0], 2, 9, size=9), r"`float\* a` is \[1.0\], not an array"),
        (lambda f, m: f.scale(m, 2, size=9), r"scale\(float\* a, float factor, int n\) takes 3 arguments, not 2"),
        (lambda f, m: f.scale(m, 1e39, 9, size=9), "`float factor` is too large"),
        (lambda f, m: f.scale(m, 10**400, 9, size=9), "`float factor` is too large"),
        (lambda f, m: f.scale(m, 1j, 9, size=9), "`float factor` is a complex"),
        (lambda f, m: f.scale(m, m, 9, size=9), "`float factor` is a ndarray"),
        (lambda f, m: f.scale(m, 2, 2**31, size=9), "`int n` is 2147483648, outside the range"),
        (lambda f, m: f.scale(m, 2, 1.5, size=9), "`int n` is 1.5, not a whole number"),
        (lambda f, m: f.scale(m, 2, float("nan"), size=9), "`int n` is nan"),
        (lambda f, m: f.scale(m, 2, "9", size=9), "`int n` is a str"),
        (lambda f, m: f.scale(m, 2, 9), "either size="),
        (lambda f, m: f.scale(m, 2, 9, size=9, grid=1), "either size="),
        (lambda f, m: f.scale(m, 2, 9, size=-1), "size= cannot be -1"),
        (lambda f, m: f.scale(m, 2, 9, size=9, block=0), "block= cannot be 0"),
        (lambda f, m: f.scale(m, 2, 9, grid=1, block=2048), "block=2048 is too large"),
        (lambda f, m: f.scale(m, 2, 9, size=2**50), "passes the limit"),
        (lambda f, m: f.scale[1, 32], "not a template"),
        (lambda f, m: f.records(None, (1, 2), 0j, None, None, size=1), "`Pair p` is a tuple. Give a ctypes"),
        (lambda f, m: f.records(None, Pair(), (1,), None, None, size=1), "`float2 z` has 4 bytes, not 8"),
        (lambda f, m: f.records(None, Pair(), 0j, m.ravel()[:5], None, size=1), r"`const float4\* v` has 20 bytes"),
        (lambda f, m: f.records(None, Pair(), 0j, m.ravel()[1:5], None, size=1), "multiple of 16 bytes"),
    ],
)
def test_a_bad_call_is_refused_by_parameter_name(xp, call, message):
    matrix = xp.ones((4, 4), "f4")
    with pytest.raises(gpuws.Error, match=message):
        call(kernels(OBSCURE + SCALE), matrix)
    assert on_host(matrix).min() == 1


def test_templates_and_overloads(xp):
    found, ints, floats = kernels(TEMPLATES), xp.zeros(3, "i4"), xp.zeros(3, "f4")
    assert sorted(vars(found)) == ["constant", "either", "fill"]
    assert repr(found.fill[np.int8, 5]) == "fill<signed char,5>(signed char* a, signed char start)"
    with launching():
        found.fill(floats, 0.5, grid=1, block=3)
        found.fill["int", 10](ints, 1, grid=1, block=3)
        assert (floats.tolist(), ints.tolist()) == ([0.5, 1.5, 2.5], [1, 11, 21])
    with launching():
        found.constant[7](ints, size=1)
        found.either(floats, size=1)
        assert (ints[0], floats[0]) == (7, 2)
    for call, message in (
        (lambda: found.constant(ints, size=1), r"fits constant<1>.* and constant<2>"),
        (lambda: found.either(xp.zeros(1), size=1), "(?s)fits no either.*not int32.*not float32"),
        (lambda: found.fill(None, 1, size=1), r"Write fill\[...\]"),
        (lambda: found.fill["flot"], r"math::fill<flot> does not compile"),
        (lambda: found.fill[1.5], "not a template argument"),
    ):
        with pytest.raises(gpuws.Error, match=message):
            call()


def test_a_broken_template_leaves_the_last_good_one(sh):
    cell = "%%gpu kernel\ntemplate <class T> __global__ void put(T* a) { *a = VALUE; }"
    sh.run(cell.replace("VALUE", "1"), "good = put; put['int']")
    assert "put<int> does not compile" in sh.refusal(cell.replace("VALUE", "a->b")) and sh.value("put is good")
    sh.run(cell.replace("VALUE", "2"))
    assert sh.value("put is not good")


def test_a_template_in_a_header_and_its_own_copy_of_a_variable(sh, tmp_path):
    (tmp_path / "use.cuh").write_text(
        "__device__ int gain; template <class T> __global__ void use(T* a) { *a = gain; }"
    )
    sh.run('%%gpu kernel\n#include "use.cuh"')
    assert "use<int> is compiled apart, so it has its own copy of gain" in sh.run("use['int'];")


def test_the_usual_standard_headers(xp):
    names = "cfloat climits cmath cstddef cstdint cstdio cuda.h cuda_runtime.h float.h limits math.h stddef.h stdint.h"
    includes = "".join(f"#include <{name}>\n" for name in names.split())
    found = kernels(f"""{includes}
    __global__ void constants(double* out, std::int64_t n, uint8_t two) {{
        out[0] = std::sqrt((float)n) + sqrtf(n) + sqrt((double)n) + max(1, two) + abs(-1); out[1] = M_PI;
        out[2] = -INFINITY; out[3] = FLT_MAX == std::numeric_limits<float>::max() && UINT32_MAX / 2 == INT_MAX;
    }}""")
    out = xp.zeros(4)
    with launching():
        found.constants(out, 9, 2, size=1)
        assert out.tolist() == [12, np.pi, -np.inf, 1]


def test_enums_and_arrays_of_records(xp):
    found = kernels("""
    enum class Kind : unsigned char { high = 200 };
    struct Body { float x, y; int id; };
    __global__ void mark(Body* bodies, Kind kind) { bodies->id = (int)kind; }""")
    bodies = xp.zeros(6, "i4")
    with launching():
        found.mark(bodies.view("u1"), 200, size=1)
        assert bodies[2] == 200
    with pytest.raises(gpuws.Error, match=r"`Body\* bodies` has dtype float64, not records of 12 bytes"):
        found.mark(bodies.view("f8"), 200, size=1)


def test_tensors_and_handles_are_accepted(xp):
    require("torch")
    import torch

    scale, array = kernels(SCALE).scale, xp.ones(9, "f4")
    with launching():
        scale(torch.from_dlpack(array), 2, 9, size=9)
        scale(gpuws.handle(array), 3, 9, size=9)
        assert array.tolist() == [6] * 9
    with pytest.raises(gpuws.Error, match=r"`float\* a` is not C-contiguous"):
        scale(torch.from_dlpack(array)[::2], 2, 5, size=5)


def test_what_c_prints_reaches_the_cell(k):
    cell = "from gpuws._native import output; import ctypes\nprint(1)\n"
    assert k.run(f"{cell}with output.from_c(): ctypes.CDLL(None).printf(b'2\\n')\nprint(3)") == "1\n2\n3"


@pytest.mark.gpu
def test_launch_shapes_shared_memory_streams_and_threads(xp):
    found = kernels(f"""{SCALE}
    __global__ void __launch_bounds__(128) shape(unsigned* out) {{
        const unsigned all[] = {{gridDim.x, gridDim.y, gridDim.z, blockDim.x, blockDim.y, blockDim.z}};
        for (int i = 0; i < 6; ++i) out[i] = all[i];
    }}
    __global__ void last_shared(int* out, int n) {{ extern __shared__ int s[]; s[n - 1] = 5; *out = s[n - 1]; }}""")
    out = xp.zeros(6, "u4")
    for options, expected in (
        ({"size": 0}, [0] * 6),
        ({"size": 129}, [2, 1, 1, 128, 1, 1]),
        ({"size": np.int64(129), "block": 32}, [5, 1, 1, 32, 1, 1]),
        ({"size": (33, 9)}, [2, 3, 1, 32, 4, 1]),
        ({"grid": (2, 3, 4), "block": (4, 3, 2)}, [2, 3, 4, 4, 3, 2]),
    ):
        found.shape(out, **options).wait()
        assert out.tolist() == expected
    found.last_shared(out.view("i4"), 16_000, grid=1, block=1, shared=64_000)
    assert out[0] == 5
    array, stream = xp.ones(9, "f4"), xp.cuda.Stream(non_blocking=True)
    assert array.sum() == 9
    found.scale(array, 2, 9, size=9, stream=stream).wait()
    thread = threading.Thread(target=lambda: found.scale(array, 3, 9, size=9).wait())
    thread.start()
    thread.join()
    with stream:
        stream.begin_capture()
        found.scale(array, 5, 9, size=9)
        found.scale(array, 1, 9, size=(9,))
        stream.end_capture().launch()
    stream.synchronize()
    assert array.tolist() == [30] * 9
    for options, message in (({"shared": 1 << 30}, "shared= must be"), ({"stream": 1.5}, "stream= must be")):
        with pytest.raises(gpuws.Error, match=message):
            found.scale(array, 2, 9, size=9, **options)
    with pytest.raises(gpuws.Error, match=r"`float\* a` is in host memory"):
        found.scale(np.ones(9, "f4"), 2, 9, size=9)


@pytest.mark.gpu
@pytest.mark.occupies_card
def test_device_printf_reaches_the_cell(k):
    slow = "const auto end = gpuws::detail::now() + ns; while (gpuws::detail::now() < end) {}"
    k.run(f'%%gpu kernel\n__global__ void hello(int n, long long ns) {{ {slow} printf("hello %d\\n", n); }}')
    assert k.run("print('a'); hello(1, 0, grid=1, block=1); print('b')") == "a\nhello 1\nb"
    assert k.run("hello(2, 3e8, grid=1, block=1).wait(); print('c')") == "hello 2\nc"
