// Sums and copies between the ranks' blocks. Those lie a stride apart that is a multiple of 16, and a kernel is given an
// address in rank 0's. A multicast mapping, if there is one, follows the last.
#pragma once
#include "barrier.cuh"

constexpr unsigned most_threads = 1024;

#if __CUDA_ARCH__ >= 900
template <typename Format>
__device__ uint4 switch_sum(Word address);

#define SWITCH_SUM(Format, type) \
    template <> \
    __device__ uint4 switch_sum<Format>(Word address) { \
        uint4 v; \
        asm volatile("multimem.ld_reduce.relaxed.sys.global.add" type " {%0, %1, %2, %3}, [%4];" \
                     : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(address) : "memory"); \
        return v; \
    }
SWITCH_SUM(F32, ".v4.f32")
SWITCH_SUM(F16, ".acc::f32.v4.f16x2")
SWITCH_SUM(BF16, ".acc::f32.v4.bf16x2")

__device__ inline void switch_store(Word address, uint4 v) {
    asm volatile("multimem.st.relaxed.sys.global.v4.f32 [%0], {%1, %2, %3, %4};"
                 ::"l"(address), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w) : "memory");
}

__device__ inline void switch_store(Word address, uint2 v) {
    asm volatile("multimem.st.relaxed.sys.global.v2.f32 [%0], {%1, %2};" ::"l"(address), "r"(v.x), "r"(v.y) : "memory");
}

__device__ inline void switch_store(Word address, unsigned v) {
    asm volatile("multimem.st.relaxed.sys.global.b32 [%0], %1;" ::"l"(address), "r"(v) : "memory");
}
#endif

struct Blocks {
    Word stride;
    unsigned ranks;
    bool by_switch;

    // The sum of a vector over the ranks, rounded once. Over the peers' addresses it adds in their order, and has up to
    // batch loads in flight, since each may cross a link.
    template <typename Format, unsigned batch = 4>
    __device__ uint4 sum(Word address) const {
#if __CUDA_ARCH__ >= 900
        if (by_switch) return switch_sum<Format>(address + ranks * stride);
#endif
        uint4 held[batch];
        load(held, address, ranks);
        Lanes<Format> sum(held[0]);
        add(sum, held, 1, ranks);
#pragma unroll 1
        for (unsigned rank = batch; rank < ranks; rank += batch) {
            load(held, address + rank * stride, ranks - rank);
            add(sum, held, 0, ranks - rank);
        }
        return sum.narrow();
    }

    template <typename T>
    __device__ void store_to_all(Word address, T value) const {
#if __CUDA_ARCH__ >= 900
        if (by_switch) return switch_store(address + ranks * stride, value);
#endif
#pragma unroll 1
        for (unsigned rank = 0; rank < ranks; rank++) at<T>(address + rank * stride) = value;
    }

    // Copies a T from root's block to the others, over the peers' addresses.
    template <typename T>
    __device__ void spread(Word address, unsigned root) const {
        T held = at<T>(address + root * stride);
#pragma unroll 1
        for (unsigned rank = 0; rank < ranks; rank++)
            if (rank != root) at<T>(address + rank * stride) = held;
    }

    // The multicast mapping is an alias of the blocks, and accesses through the two are ordered only by this.
    __device__ void fence_alias() const {
#if __CUDA_ARCH__ >= 900
        if (by_switch) asm volatile("fence.proxy.alias;" ::: "memory");
#endif
    }

    __device__ bool enter(Barrier &barrier) const {
        bool passed = barrier.enter();
        fence_alias();
        return passed;
    }

    // Ends a kernel that has written to the peers.
    __device__ void publish(const Barrier &barrier) const {
        if (!barrier.area) return;
        fence_alias();
        __syncthreads();
        barrier.arrive(true);
        barrier.leave();
    }

  private:
    template <unsigned batch>
    __device__ void load(uint4 (&held)[batch], Word address, unsigned count) const {
#pragma unroll
        for (unsigned i = 0; i < batch; i++)
            if (i == 0 || i < count) held[i] = at<uint4>(address + i * stride);
    }

    template <typename Format, unsigned batch>
    static __device__ void add(Lanes<Format> &sum, const uint4 (&held)[batch], unsigned first, unsigned count) {
#pragma unroll
        for (unsigned i = first; i < batch; i++) {
            if (i >= count) break;
            sum.add(held[i]);
        }
    }
};

#define RANGE_PARAMS Word start, Word size, Word stride, Word ranks, Word by_switch, BARRIER_PARAMS
#define BLOCKS {stride, unsigned(ranks), by_switch != 0}

// Calls vector with the address of each aligned 16 bytes of a range, and element with that of each unit at its ends.
// Those go over the peers' addresses, so no byte is written through both mappings.
template <unsigned unit, typename Vector, typename Element>
__device__ void cover(Word start, Word size, Vector vector, Element element) {
    Word thread = Word(blockIdx.x) * blockDim.x + threadIdx.x, end = start + size;
    Word body = min(end, (start + 15) & ~Word(15)), tail = max(body, end & ~Word(15));
#pragma unroll 1
    for (Word address = body + thread * 16; address < tail; address += Word(gridDim.x) * blockDim.x * 16) vector(address);
    if (start + thread * unit < body) element(start + thread * unit);
    if (tail + thread * unit < end) element(tail + thread * unit);
}

template <typename Format>
__device__ void sum_element(Blocks blocks, Word address) {
    typedef typename Format::Bits Bits;
    float sum = Format::widen(at<Bits>(address));
#pragma unroll 1
    for (unsigned rank = 1; rank < blocks.ranks; rank++) sum += Format::widen(at<Bits>(address + rank * blocks.stride));
#pragma unroll 1
    for (unsigned rank = 0; rank < blocks.ranks; rank++) at<Bits>(address + rank * blocks.stride) = Format::narrow(sum);
}

// The range is this rank's share, whose sum it stores in every block.
template <typename Format>
__device__ void sum_two_shot(Word start, Word size, Blocks blocks, Barrier barrier) {
    if (!blocks.enter(barrier)) return;
    cover<sizeof(typename Format::Bits)>(
        start, size, [=](Word address) { blocks.store_to_all(address, blocks.sum<Format>(address)); },
        [=](Word address) { sum_element<Format>(blocks, address); });
    blocks.publish(barrier);
}

// Every rank sums the whole range, a vector to each thread, and stores it only once the others have read its block.
template <typename Format>
__device__ void sum_one_shot(Word start, Word size, Blocks blocks, Barrier barrier) {
    __shared__ uint4 sums[most_threads]; // A value that is stored here has arrived.
    if (!blocks.enter(barrier)) return;
    Word offset = (Word(blockIdx.x) * blockDim.x + threadIdx.x) * 16;
    if (offset < size) sums[threadIdx.x] = blocks.sum<Format, 8>(start + offset);
    __syncthreads();
    barrier.arrive(false);
    barrier.leave();
    __syncthreads();
    blocks.fence_alias();
    if (offset < size) at<uint4>(start + offset + barrier.rank * blocks.stride) = sums[threadIdx.x];
}

#define SUMS(suffix, Format) \
    extern "C" __global__ void __launch_bounds__(most_threads) sum_two_shot_##suffix(RANGE_PARAMS) { \
        sum_two_shot<Format>(start, size, BLOCKS, BARRIER); \
    } \
    extern "C" __global__ void __launch_bounds__(most_threads) sum_one_shot_##suffix(RANGE_PARAMS) { \
        sum_one_shot<Format>(start, size, BLOCKS, BARRIER); \
    }
SUMS(f32, F32)
SUMS(f16, F16)
SUMS(bf16, BF16)

// Part p, the size bytes at start + p * size, goes from the block of rank first + p to the others.
extern "C" __global__ void __launch_bounds__(most_threads) spread(RANGE_PARAMS, Word first, Word parts) {
    Blocks blocks = BLOCKS;
    Barrier barrier = BARRIER;
    if (!blocks.enter(barrier)) return;
    for (unsigned part = 0; part < parts; part++) {
        unsigned root = first + part;
        auto vector = [=](Word address) {
            if (blocks.by_switch) blocks.store_to_all(address, at<uint4>(address + root * stride));
            else blocks.spread<uint4>(address, root);
        };
        cover<1>(start + part * size, size, vector, [=](Word address) { blocks.spread<char>(address, root); });
    }
    blocks.publish(barrier);
}
