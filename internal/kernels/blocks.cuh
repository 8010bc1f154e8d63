// What the collectives share. Every rank has a block, and the blocks lie a stride apart that is a multiple of 16.
// A kernel is given an address in rank 0's.
#pragma once

typedef unsigned long long Word;

// blocks.go has the same number.
constexpr unsigned threads = 256;

// A NaN comes out of each narrow with every bit set but the sign.
struct F32 {
    typedef float Bits;
    static __device__ float widen(Bits x) { return x; }
    static __device__ Bits narrow(float x) { return x != x ? __uint_as_float(0x7fffffff) : x; }
};

struct F16 {
    typedef unsigned short Bits;
    static __device__ float widen(Bits x) {
        float wide;
        asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x));
        return wide;
    }
    static __device__ Bits narrow(float x) {
        Bits bits;
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
        return x != x ? 0x7fff : bits;
    }
};

struct BF16 {
    typedef unsigned short Bits;
    static __device__ float widen(Bits x) { return __uint_as_float(unsigned(x) << 16); }
    static __device__ Bits narrow(float x) {
        unsigned bits = __float_as_uint(x);
        return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    }
};

template <typename T, unsigned count>
struct alignas(sizeof(T) * count) Pack {
    T at[count];
};

// Calls vector with the address of each aligned 16 bytes of a range, and element with that of each unit at its ends.
template <unsigned unit, typename Vector, typename Element>
__device__ void cover(Word start, Word size, Vector vector, Element element) {
    Word thread = Word(blockIdx.x) * threads + threadIdx.x, end = start + size;
    Word body = min(end, (start + 15) & ~Word(15)), tail = max(body, end & ~Word(15));
    for (Word at = body + thread * 16; at < tail; at += Word(gridDim.x) * threads * 16) vector(at);
    if (start + thread * unit < body) element(start + thread * unit);
    if (tail + thread * unit < end) element(tail + thread * unit);
}

// Replaces count elements in every block with their sum, in the order of the ranks.
template <typename Format, unsigned count>
__device__ void sum_at(Word at, Word stride, unsigned ranks) {
    typedef Pack<typename Format::Bits, count> Elements;
    Elements held = *reinterpret_cast<const Elements *>(at);
    float sum[count];
#pragma unroll
    for (unsigned i = 0; i < count; i++) sum[i] = Format::widen(held.at[i]);
#pragma unroll 2
    for (unsigned rank = 1; rank < ranks; rank++) {
        held = *reinterpret_cast<const Elements *>(at + rank * stride);
#pragma unroll
        for (unsigned i = 0; i < count; i++) sum[i] += Format::widen(held.at[i]);
    }
#pragma unroll
    for (unsigned i = 0; i < count; i++) held.at[i] = Format::narrow(sum[i]);
#pragma unroll 1
    for (unsigned rank = 0; rank < ranks; rank++) *reinterpret_cast<Elements *>(at + rank * stride) = held;
}

// Copies a T from root's block to the others.
template <typename T>
__device__ void spread_at(Word at, Word stride, unsigned ranks, unsigned root) {
    T held = *reinterpret_cast<const T *>(at + root * stride);
#pragma unroll 1
    for (unsigned rank = 0; rank < ranks; rank++)
        if (rank != root) *reinterpret_cast<T *>(at + rank * stride) = held;
}
