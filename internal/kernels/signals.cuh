// Signals whose counts advance on the device, so that a graph can replay them. Each kernel is one warp.
#pragma once
#include "barrier.cuh"

__device__ inline unsigned next_count(Word tally, unsigned base) {
    unsigned count = 0;
    if (threadIdx.x == 0) count = base + ++at<unsigned>(tally);
    return __shfl_sync(whole_warp, count, 0);
}

extern "C" __global__ void post_count(Word tally, Word base, Word first, Word pitch, Word words, Word skipped) {
    unsigned count = next_count(tally, base);
    __threadfence_system();
    for (unsigned i = threadIdx.x; i < words; i += warp_size)
        if (i != skipped) shared_word<unsigned>(first + i * pitch) = count;
}

extern "C" __global__ void await_count(Word tally, Word base, Word first, Word pitch, Word words, Word skipped, Word alarm) {
    unsigned count = next_count(tally, base);
    for (unsigned i = threadIdx.x; i < words; i += warp_size)
        if (i != skipped) spin_until(alarm, [=] { return int(shared_word<unsigned>(first + i * pitch) - count) >= 0; });
    __threadfence_system();
}

extern "C" __global__ void trap_if_set(Word word) {
    if (shared_word<unsigned>(word)) __trap();
}
