// Builds with nvcc for the GPU, and with g++ for the host backend. VERSION tells the builds apart.
#include <cstdint>
#include <cstdio>
#include <cstdlib>

#ifdef __CUDACC__
__global__ void fill_kernel(float* a, int64_t n, float value) {
    for (int64_t i = threadIdx.x; i < n; i += blockDim.x) a[i] = value + VERSION;
}
static void launch_fill(float* a, int64_t n, float value) { fill_kernel<<<1, 256>>>(a, n, value); }
static void* allocate(size_t nbytes) { void* memory = nullptr; cudaMalloc(&memory, nbytes); return memory; }
static void give_back(void* memory) { cudaFree(memory); }
static float read_one(const float* a) { float x; cudaMemcpy(&x, a, sizeof x, cudaMemcpyDeviceToHost); return x; }
#else
static void launch_fill(float* a, int64_t n, float value) { for (int64_t i = 0; i < n; ++i) a[i] = value + VERSION; }
static void* allocate(size_t nbytes) { return malloc(nbytes); }
static void give_back(void* memory) { free(memory); }
static float read_one(const float* a) { return *a; }
#endif

struct DLTensor {
    void* data;
    int32_t device_type, device_id, ndim;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
};

static int64_t remembered;
static void* scratch;

static void note(const char* what) {
    FILE* file = fopen("events", "a");
    fprintf(file, "%s %d\n", what, VERSION);
    fclose(file);
}

extern "C" {
int version() { return VERSION; }
void fill(float* a, int64_t n, float value) { launch_fill(a, n, value); }
float element(const float* a, int64_t index) { return read_one(a + index); }
void remember(int64_t id) { remembered = id; }
int64_t recall() { return remembered; }

float* make(int64_t n) {
    if (!scratch) scratch = allocate(8 << 20);
    float* a = (float*)allocate(n * sizeof(float));
    launch_fill(a, n, 0);
    return a;
}
void destroy(float* a) { give_back(a); note("destroy"); }
void gpuws_cleanup() { give_back(scratch); note("cleanup"); }

float last(const DLTensor* t) {
    if (t->code != 2 || t->bits != 32 || t->lanes != 1) return -1;
    int64_t index = 0;
    for (int axis = 0; axis < t->ndim; ++axis) index += (t->shape[axis] - 1) * t->strides[axis];
    return read_one((const float*)((const char*)t->data + t->byte_offset) + index);
}
}
