// What a kernel needs to be cancelled, to report progress and to use channels. Every kernel cell includes it.
#pragma once

namespace gpuws {

constexpr float forever = -1;

namespace detail {

typedef unsigned long long word;

// A read of host memory takes microseconds, so a request to stop is looked for only this often.
constexpr word poll_nanoseconds = 2000000;

__device__ inline word now() {
    word nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    return nanoseconds;
}

__device__ inline word peek(const word* address) { return *(const volatile word*)address; }

__device__ inline void poke(word* address, word value) { *(volatile word*)address = value; }

// System scope, because the other side is the CPU or a copy engine.
__device__ inline word acquire(const word* address) {
    word value;
#if __CUDA_ARCH__ >= 700
    asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
#else
    value = peek(address);
    __threadfence_system();
#endif
    return value;
}

__device__ inline void release(word* address, word value) {
#if __CUDA_ARCH__ >= 700
    asm volatile("st.release.sys.u64 [%0], %1;" : : "l"(address), "l"(value) : "memory");
#else
    __threadfence_system();
    poke(address, value);
#endif
}

__device__ inline unsigned rank() { return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x; }

__device__ inline unsigned threads() { return blockDim.x * blockDim.y * blockDim.z; }

// Four loads are under way before the first store, so they share one trip over the bus.
template <class Unit>
__device__ inline void copy_as(void* to, const void* from, word nbytes, unsigned first, unsigned step) {
    const word count = nbytes / sizeof(Unit);
    for (word i = first; i < count; i += 4 * step) {
        Unit units[4];
#pragma unroll
        for (unsigned k = 0; k < 4; ++k)
            if (i + k * step < count) units[k] = ((const Unit*)from)[i + k * step];
#pragma unroll
        for (unsigned k = 0; k < 4; ++k)
            if (i + k * step < count) ((Unit*)to)[i + k * step] = units[k];
    }
}

__device__ inline void copy(void* to, const void* from, word nbytes, unsigned first, unsigned step) {
    const word bits = (word)to | (word)from | nbytes;
    asm volatile("" : : "l"(to), "l"(from) : "memory");  // The caller's bytes are read as another type.
    if (bits % 16 == 0) copy_as<uint4>(to, from, nbytes, first, step);
    else if (bits % 4 == 0) copy_as<unsigned>(to, from, nbytes, first, step);
    else copy_as<unsigned char>(to, from, nbytes, first, step);
    asm volatile("" : : "l"(to), "l"(from) : "memory");
}

}  // namespace detail

// Give a kernel a parameter of this type, and leave it out of the call.
class task {
    typedef detail::word word;
    enum { stop_asked, fraction_done };  // In host memory.
    enum { next_poll, parts_done };      // In device memory.

    word* gpuws_host;
    word* gpuws_device;

    __device__ void report(word done, word total) const {
        detail::poke(gpuws_host + fraction_done, __float_as_uint((float)done / (float)total));
    }

  public:
    // Threads learn of a cancellation at different moments. Before a barrier, use block_cancelled().
    __device__ bool cancelled() const {
        const word stopped = ~(word)0, due = detail::peek(gpuws_device + next_poll);
        if (due == stopped) return true;
        const word time = detail::now();
        if (time < due || atomicCAS(gpuws_device + next_poll, due, time + detail::poll_nanoseconds) != due) return false;
        if (!detail::peek(gpuws_host + stop_asked)) return false;
        atomicExch(gpuws_device + next_poll, stopped);
        return true;
    }

    // Every thread of the block must call it. It is a barrier, and all get the same answer.
    __device__ bool block_cancelled() const { return __syncthreads_or(detail::rank() == 0 && cancelled()); }

    // For threads that go through the same steps. Only the grid's first thread reports.
    __device__ void progress(word done, word total) const {
        if ((detail::rank() | blockIdx.x | blockIdx.y | blockIdx.z) == 0) report(done, total);
    }

    // For blocks that each do parts of the work. A block's first thread counts one more of `total`.
    __device__ void advance(word total) const {
        if (detail::rank() == 0) report(atomicAdd(gpuws_device + parts_done, 1) + 1, total);
    }
};

// The kernel's end of a gpuws.channel. In each direction, one thread or one block uses it at a time.
// A call gives false if time runs out, the channel is closed, or the launch is cancelled.
template <class T>
class channel {
    typedef detail::word word;
    // In host memory, a cache line apart. The host sets the top bit of its two counts to close the channel.
    enum { host_sent = 0, host_taken = 16, device_taken = 32, device_sent = 48 };
    // In device memory, to save trips over the bus.
    enum { taken, sent, seen_taken };

    T* gpuws_inbox;
    T* outbox;
    word* counts;
    word* cursors;
    word length, stride, depth;  // In elements, bytes and messages.
    const word* stop_asked;
    mutable word next_poll;

    __device__ bool is_cancelled(word time) const {
        if (time < next_poll) return false;
        if (detail::peek(stop_asked)) return true;
        next_poll = time + detail::poll_nanoseconds;
        return false;
    }

    __device__ void* slot(T* box, word number) const { return (char*)box + number % depth * stride; }

    // The count once it has reached `least`, which is positive; or 0.
    __device__ word await(int index, word least, float seconds) const {
        const word start = detail::now();
        for (word time = start; !is_cancelled(time); time = detail::now()) {
            const word seen = detail::acquire(counts + index), count = seen << 1 >> 1;
            if (count >= least) return count;
            if (seen != count || (seconds >= 0 && (float)(time - start) >= seconds * 1e9f)) break;
        }
        return 0;
    }

    __device__ bool await_room(word number, float seconds) const {
        if (number < detail::peek(cursors + seen_taken) + depth) return !is_cancelled(detail::now());
        const word count = await(host_taken, number + 1 - depth, seconds);
        if (count) detail::poke(cursors + seen_taken, count);
        return count;
    }

    __device__ void publish(int cursor, int index, word count) const {
        detail::release(counts + index, count);
        detail::poke(cursors + cursor, count);
    }

  public:
    // The number of elements in a message.
    __device__ word size() const { return length; }

    // Whether the host has closed the channel or cancelled the launch. Messages may still be waiting.
    __device__ bool closed() const { return detail::peek(counts + host_sent) >> 63 | detail::peek(stop_asked); }

    __device__ bool receive(T* message, float seconds = forever) const {
        const word number = detail::peek(cursors + taken);
        if (!await(host_sent, number + 1, seconds)) return false;
        detail::copy(message, slot(gpuws_inbox, number), length * sizeof(T), 0, 1);
        publish(taken, device_taken, number + 1);
        return true;
    }

    __device__ bool send(const T* message, float seconds = forever) const {
        const word number = detail::peek(cursors + sent);
        if (!await_room(number, seconds)) return false;
        detail::copy(slot(outbox, number), message, length * sizeof(T), 0, 1);
        publish(sent, device_sent, number + 1);
        return true;
    }

    // For long messages: every thread of the block makes the same call, and they share the copying.
    __device__ bool block_receive(T* message, float seconds = forever) const {
        const bool is_first = detail::rank() == 0;
        if (!__syncthreads_or(is_first && await(host_sent, detail::peek(cursors + taken) + 1, seconds))) return false;
        const word number = detail::peek(cursors + taken);
        detail::copy(message, slot(gpuws_inbox, number), length * sizeof(T), detail::rank(), detail::threads());
        __syncthreads();
        if (is_first) publish(taken, device_taken, number + 1);
        return true;
    }

    __device__ bool block_send(const T* message, float seconds = forever) const {
        const bool is_first = detail::rank() == 0;
        if (!__syncthreads_or(is_first && await_room(detail::peek(cursors + sent), seconds))) return false;
        const word number = detail::peek(cursors + sent);
        detail::copy(slot(outbox, number), message, length * sizeof(T), detail::rank(), detail::threads());
        __threadfence_system();
        __syncthreads();
        if (is_first) publish(sent, device_sent, number + 1);
        return true;
    }
};

}  // namespace gpuws
