// Collectives over the peers' addresses. None waits: the caller puts a barrier on each side.
#include "blocks.cuh"

template <typename Format>
__device__ void sum(Word start, Word size, Word stride, unsigned ranks) {
    constexpr unsigned unit = sizeof(typename Format::Bits);
    cover<unit>(start, size, [=](Word at) { sum_at<Format, 16 / unit>(at, stride, ranks); },
                [=](Word at) { sum_at<Format, 1>(at, stride, ranks); });
}

#define SUM(name, Format) \
    extern "C" __global__ void __launch_bounds__(threads) name(Word start, Word size, Word stride, Word ranks) { \
        sum<Format>(start, size, stride, ranks); \
    }
SUM(peer_sum_f32, F32)
SUM(peer_sum_f16, F16)
SUM(peer_sum_bf16, BF16)

// Part p, the size bytes at start + p * size, goes from the block of rank first + p to the others.
extern "C" __global__ void __launch_bounds__(threads) peer_spread(Word start, Word size, Word stride, Word ranks, Word first, Word parts) {
    for (unsigned part = 0; part < parts; part++) {
        unsigned root = first + part;
        cover<1>(start + part * size, size, [=](Word at) { spread_at<uint4>(at, stride, ranks, root); },
                 [=](Word at) { spread_at<char>(at, stride, ranks, root); });
    }
}
