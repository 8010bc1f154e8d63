// The sum over the ranks, a residual and RMSNorm in one kernel. norm.go describes the arguments. A block takes a token at
// a time, and each thread up to `depth` vectors of 8 elements. Every operation is rounded as the twin rounds it.
#pragma once
#include "blocks.cuh"

enum Output : unsigned { same_type, fp8, fp4 };

struct Norm {
    Word x, out, scales, residual, residual_out, weight, bias;
    Blocks inputs, outputs, scale_outputs;
    unsigned vectors, first, end; // in a token; the tokens
    float epsilon, multiplier;
    Output output;
};

__device__ inline float warp_sum(float x) {
#pragma unroll
    for (unsigned distance = warp_size / 2; distance; distance /= 2) x = __fadd_rn(x, __shfl_xor_sync(whole_warp, x, distance));
    return x;
}

// Successive calls take turns at the two halves of the shared memory, which spares a second __syncthreads.
__device__ inline float block_sum(float x, unsigned half) {
    __shared__ float of_warps[2][warp_size];
    unsigned lane = threadIdx.x % warp_size;
    x = warp_sum(x);
    if (lane == 0) of_warps[half][threadIdx.x / warp_size] = x;
    __syncthreads();
    return warp_sum(lane < blockDim.x / warp_size ? of_warps[half][lane] : 0);
}

__device__ inline unsigned four_e4m3(const float *y, float multiplier) {
    return to_two_e4m3(y[2] * multiplier, y[3] * multiplier) << 16 | to_two_e4m3(y[0] * multiplier, y[1] * multiplier);
}

// Two threads share a scale, and eight a word of four. Every lane of a warp calls it; one with no vector has zeros.
template <typename Format>
__device__ void store_fp4(const Norm &n, Word token, unsigned vector, uint4 rounded) {
    Lanes<Format> y(rounded);
    unsigned largest = 0; // as bits, among which a NaN is the greatest
#pragma unroll
    for (unsigned i = 0; i < 8; i++) largest = max(largest, __float_as_uint(y.at[i]) & 0x7fffffff);
    largest = max(largest, __shfl_xor_sync(whole_warp, largest, 1));
    unsigned scale = to_two_e4m3(__fmul_rn(n.multiplier, __fmul_rn(__uint_as_float(largest), 1 / 6.f)), 0);
    float multiplier = scale ? __fdiv_rn(n.multiplier, from_e4m3(scale)) : 0;
    unsigned values = 0, scales = scale << vector % 8 / 2 * 8;
#pragma unroll
    for (unsigned i = 0; i < 8; i++) values |= to_e2m1(y.at[i] * multiplier) << 4 * i;
    scales |= __shfl_xor_sync(whole_warp, scales, 2);
    scales |= __shfl_xor_sync(whole_warp, scales, 4);
    if (vector >= n.vectors) return;
    n.outputs.store_to_all(n.out + (token * n.vectors + vector) * 4, scale ? values : 0);
    Word tile = token / 128 * ((n.vectors + 7) / 8) + vector / 8;
    if (vector % 8 == 0) n.scale_outputs.store_to_all(n.scales + tile * 512 + token % 32 * 16 + token % 128 / 32 * 4, scales);
}

template <typename Format>
__device__ void scale_and_store(const Norm &n, Word token, unsigned vector, uint4 sum, uint4 weight, float inverse_rms) {
    bool inside = vector < n.vectors;
    Lanes<Format> y(sum), w(weight);
#pragma unroll
    for (unsigned i = 0; i < 8; i++) y.at[i] = __fmul_rn(__fmul_rn(y.at[i], inverse_rms), w.at[i]);
    if (n.bias && inside) y.add(at<uint4>(n.bias + vector * 16));
    Word index = token * n.vectors + vector;
    if (n.output == same_type) {
        if (inside) n.outputs.store_to_all(n.out + index * 16, y.narrow());
    } else if (n.output == fp8) {
        if (inside) n.outputs.store_to_all(n.out + index * 8, uint2{four_e4m3(y.at, n.multiplier), four_e4m3(y.at + 4, n.multiplier)});
    } else {
        store_fp4<Format>(n, token, vector, inside ? y.narrow() : uint4{});
    }
}

__device__ inline uint4 load_if(bool wanted, Word address) { return wanted ? at<uint4>(address) : uint4{}; }

template <typename Format, unsigned depth>
__device__ void sum_and_norm(const Norm &n, Barrier barrier) {
    constexpr unsigned batch = depth == 1 ? 4 : 2; // what the registers allow
    bool one_shot = n.outputs.ranks == 1, arrived = false;
    auto load_residual = [&](Word token, unsigned vector) {
        return load_if(n.residual && vector < n.vectors && token < n.end, n.residual + (token * n.vectors + vector) * 16);
    };
    // These are the rank's own, so they can come during the barrier. A deep thread has no registers to keep a weight in.
    uint4 first_weight = load_if(depth == 1 && threadIdx.x < n.vectors, n.weight + threadIdx.x * 16);
    uint4 first_residual = load_residual(n.first + blockIdx.x, threadIdx.x);
    if (!n.inputs.enter(barrier)) return;

#pragma unroll 1
    for (unsigned token = n.first + blockIdx.x, half = 0; token < n.end; token += gridDim.x, half ^= 1) {
        uint4 sums[depth];
        float squares = 0;
#pragma unroll
        for (unsigned i = 0; i < depth; i++) {
            unsigned vector = i * blockDim.x + threadIdx.x;
            sums[i] = i == 0 ? first_residual : load_residual(token, vector);
        }
#pragma unroll
        for (unsigned i = 0; i < depth; i++) {
            unsigned vector = i * blockDim.x + threadIdx.x;
            if (vector >= n.vectors) break;
            Word offset = (Word(token) * n.vectors + vector) * 16;
            uint4 sum = n.inputs.sum<Format, batch>(n.x + offset);
            if (n.residual) {
                Lanes<Format> total(sum);
                total.add(sums[i]);
                sum = total.narrow();
            }
            if (n.residual_out) at<uint4>(n.residual_out + offset) = sum;
            Lanes<Format> x(sums[i] = sum);
#pragma unroll
            for (unsigned j = 0; j < 8; j++) squares = __fadd_rn(squares, __fmul_rn(x.at[j], x.at[j]));
        }
        first_residual = load_residual(token + gridDim.x, threadIdx.x);
        float mean = __fdiv_rn(block_sum(squares, half), n.vectors * 8);
        if (one_shot && (arrived = token + gridDim.x >= n.end)) barrier.arrive(false);
        float inverse_rms = __frcp_rn(__fsqrt_rn(__fadd_rn(mean, n.epsilon)));
#pragma unroll
        for (unsigned i = 0; i < depth; i++) {
            unsigned vector = i * blockDim.x + threadIdx.x;
            if (vector - vector % warp_size >= n.vectors) break;
            uint4 weight = depth == 1 ? first_weight : load_if(vector < n.vectors, n.weight + vector * 16);
            scale_and_store<Format>(n, token, vector, sums[i], weight, inverse_rms);
        }
    }
    if (!one_shot) return n.outputs.publish(barrier);
    if (!arrived) barrier.arrive(false);
    barrier.leave();
}

#define NORM(name, Format, depth) \
    extern "C" __global__ void __launch_bounds__(most_threads) \
        name(RANGE_PARAMS, Word first, Word end, Word out, Word out_stride, Word scales, Word scales_stride, Word copies, Word residual, \
             Word residual_out, Word weight, Word bias, Word epsilon, Word multiplier, Word output, Word) { \
        bool out_by_switch = by_switch && copies > 1; \
        sum_and_norm<Format, depth>({start, out, scales, residual, residual_out, weight, bias, BLOCKS, \
                                     {out_stride, unsigned(copies), out_by_switch}, {scales_stride, unsigned(copies), out_by_switch}, \
                                     unsigned(size / 16), unsigned(first), unsigned(end), __uint_as_float(epsilon), \
                                     __uint_as_float(multiplier), Output(output)}, \
                                    BARRIER); \
    }
NORM(norm_f16, F16, 1)
NORM(norm_bf16, BF16, 1)
NORM(norm_deep_f16, F16, 4)
NORM(norm_deep_bf16, BF16, 4)
