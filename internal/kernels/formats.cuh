// Element types. Where the GPU has an instruction for a conversion it gives the same bits as the software beside it.
#pragma once

typedef unsigned long long Word;

template <typename T>
__device__ T &at(Word address) {
    return *static_cast<T *>(__cvta_global_to_generic(address));
}

// A NaN comes out of each narrow with every bit set but the sign. A word of 32 bits holds per_word elements.
struct F32 {
    typedef float Bits;
    static constexpr unsigned per_word = 1;
    static __device__ float widen(Bits x) { return x; }
    static __device__ Bits narrow(float x) { return x != x ? __uint_as_float(0x7fffffff) : x; }
    static __device__ void widen_word(float *wide, unsigned word) { wide[0] = __uint_as_float(word); }
    static __device__ unsigned narrow_word(const float *wide) { return __float_as_uint(narrow(wide[0])); }
};

struct F16 {
    typedef unsigned short Bits;
    static constexpr unsigned per_word = 2;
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
    static __device__ void widen_word(float *wide, unsigned word) { wide[0] = widen(word), wide[1] = widen(word >> 16); }
    static __device__ unsigned narrow_word(const float *wide) {
#if __CUDA_ARCH__ >= 900
        unsigned word;
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(wide[1]), "f"(wide[0]));
        return word;
#else
        return unsigned(narrow(wide[1])) << 16 | narrow(wide[0]);
#endif
    }
};

struct BF16 {
    typedef unsigned short Bits;
    static constexpr unsigned per_word = 2;
    static __device__ float widen(Bits x) { return __uint_as_float(unsigned(x) << 16); }
    static __device__ Bits narrow(float x) {
        unsigned bits = __float_as_uint(x);
        return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    }
    static __device__ void widen_word(float *wide, unsigned word) {
        wide[0] = __uint_as_float(word << 16), wide[1] = __uint_as_float(word & 0xffff0000);
    }
    static __device__ unsigned narrow_word(const float *wide) {
#if __CUDA_ARCH__ >= 900
        unsigned word;
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(wide[1]), "f"(wide[0]));
        return word;
#else
        return unsigned(narrow(wide[1])) << 16 | narrow(wide[0]);
#endif
    }
};

// The elements of a vector of 16 bytes, as float32.
template <typename Format>
struct Lanes {
    static constexpr unsigned step = Format::per_word, count = 4 * step;
    float at[count];

    __device__ explicit Lanes(uint4 v) {
        Format::widen_word(at, v.x), Format::widen_word(at + step, v.y);
        Format::widen_word(at + 2 * step, v.z), Format::widen_word(at + 3 * step, v.w);
    }
    __device__ void add(uint4 v) {
        Lanes other(v);
#pragma unroll
        for (unsigned i = 0; i < count; i++) at[i] = __fadd_rn(at[i], other.at[i]);
    }
    __device__ uint4 narrow() const {
        return {Format::narrow_word(at), Format::narrow_word(at + step), Format::narrow_word(at + 2 * step),
                Format::narrow_word(at + 3 * step)};
    }
};

// Rounds to nearest even, and to 448 from above.
__device__ inline unsigned to_e4m3(float x) {
    if (x != x) return 0x7f;
    float size = fminf(fabsf(x), 448);
    unsigned bits = __float_as_uint(size);
    unsigned code = size < 0.015625f ? __float2uint_rn(size * 512) : ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3);
    return __float_as_uint(x) >> 24 & 0x80 | code;
}

__device__ inline unsigned to_two_e4m3(float low, float high) {
#if __CUDA_ARCH__ >= 900
    unsigned short pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
#else
    return to_e4m3(high) << 8 | to_e4m3(low);
#endif
}

// For a code with no sign. That of NaN reads as 480.
__device__ inline float from_e4m3(unsigned code) { return code < 8 ? code / 512.f : __uint_as_float(code + (120 << 3) << 20); }

// Rounds to nearest even, and to 6 from above. The type has no NaN, which gives 0.
__device__ inline unsigned to_e2m1(float x) {
    float size = fabsf(x);
    unsigned code = (size > .25f) + (size >= .75f) + (size > 1.25f) + (size >= 1.75f) + (size > 2.5f) + (size >= 3.5f) + (size > 5);
    return (x != x ? 0 : __float_as_uint(x) >> 28 & 8) | code;
}
