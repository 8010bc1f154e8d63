// The kernels of peer.cu, through a multicast mapping that follows the last rank's block. The unaligned ends go over
// the peers' addresses, so no byte is written through both mappings. Accumulating in float32 came with PTX 8.2.
// nvcc: -arch=compute_90
// compiler: $NVCC_12_2
#include "blocks.cuh"

__device__ inline void store_to_all(Word at, uint4 v) {
    asm volatile("multimem.st.relaxed.sys.global.v4.f32 [%0], {%1, %2, %3, %4};"
                 :: "l"(at), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w) : "memory");
}

#define SUM(name, Format, type) \
    extern "C" __global__ void __launch_bounds__(threads) name(Word start, Word size, Word stride, Word ranks) { \
        auto vector = [=](Word at) { \
            uint4 v; \
            asm volatile("multimem.ld_reduce.relaxed.sys.global.add" type " {%0, %1, %2, %3}, [%4];" \
                         : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(at + ranks * stride) : "memory"); \
            store_to_all(at + ranks * stride, v); \
        }; \
        cover<sizeof(Format::Bits)>(start, size, vector, [=](Word at) { sum_at<Format, 1>(at, stride, ranks); }); \
    }
SUM(switch_sum_f32, F32, ".v4.f32")
SUM(switch_sum_f16, F16, ".acc::f32.v4.f16x2")
SUM(switch_sum_bf16, BF16, ".acc::f32.v4.bf16x2")

extern "C" __global__ void __launch_bounds__(threads) switch_spread(Word start, Word size, Word stride, Word ranks, Word first, Word parts) {
    for (unsigned part = 0; part < parts; part++) {
        unsigned root = first + part;
        auto vector = [=](Word at) { store_to_all(at + ranks * stride, *reinterpret_cast<const uint4 *>(at + root * stride)); };
        cover<1>(start + part * size, size, vector, [=](Word at) { spread_at<char>(at, stride, ranks, root); });
    }
}
