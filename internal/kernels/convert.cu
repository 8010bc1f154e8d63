// Converts elements that lie in pinned memory, at any alignment, and stores them with gaps. Reads over the link are fast only
// if they are wide and aligned, so a block first brings a tile of the source into shared memory in that way.
#include "formats.cuh"

// convert.go has the same numbers.
constexpr unsigned threads = 256, vector_size = sizeof(uint4), tile_size = threads * vector_size, most_gaps = 7;
enum Type : Word { float32, float16, bfloat16, unconverted };

struct Gap {
    Word every, skip;
};

__device__ unsigned width_of(Word type) { return type == unconverted ? 1 : type == float32 ? 4 : 2; }

__device__ unsigned convert_bits(unsigned bits, Word from, Word to) {
    if (from == unconverted) return bits;
    if (from == bfloat16 && to == float32) return bits << 16;  // which keeps a NaN's bits, as PyTorch does
    float x = from == float32 ? __uint_as_float(bits) : from == float16 ? F16::widen(bits) : BF16::widen(bits);
    return to == float32 ? __float_as_uint(F32::narrow(x)) : to == float16 ? F16::narrow(x) : BF16::narrow(x);
}

__device__ unsigned load_unaligned(const unsigned char *bytes, unsigned width) {
    unsigned bits = bytes[0];
    if (width > 1) bits |= unsigned(bytes[1]) << 8;
    if (width > 2) bits |= unsigned(bytes[2]) << 16 | unsigned(bytes[3]) << 24;
    return bits;
}

__device__ void store(Word address, unsigned bits, unsigned width) {
    if (width == 4) at<unsigned>(address) = bits;
    else if (width == 2) at<unsigned short>(address) = bits;
    else at<unsigned char>(address) = bits;
}

__device__ Word with_gaps(Word packed, const Gap (&gaps)[most_gaps]) {
    Word offset = packed;
#pragma unroll
    for (unsigned k = 0; k < most_gaps; k++) {
        if (!gaps[k].every) break;
        offset += packed / gaps[k].every * gaps[k].skip;
    }
    return offset;
}

// The size bytes at src are the tensor's elements from number first. Conversion in convert.go explains the rest.
extern "C" __global__ void __launch_bounds__(threads)
convert(Word dst, Word src, Word size, Word first, Word from, Word to, Word every0, Word skip0, Word every1, Word skip1,
        Word every2, Word skip2, Word every3, Word skip3, Word every4, Word skip4, Word every5, Word skip5, Word every6, Word skip6) {
    __shared__ uint4 tile[threads];
    const Gap gaps[most_gaps] = {{every0, skip0}, {every1, skip1}, {every2, skip2}, {every3, skip3},
                                 {every4, skip4}, {every5, skip5}, {every6, skip6}};
    const unsigned src_width = width_of(from), dst_width = width_of(to), shift = src_width / 2;  // 1 << shift == src_width
    const Word end = src + size;
    for (Word start = (src / tile_size + blockIdx.x) * tile_size; start < end; start += Word(gridDim.x) * tile_size) {
        // The source has the tile's bytes from low to high, and its whole vectors from loaded_low to loaded_high.
        Word low = max(start, src), high = min(start + tile_size, end);
        Word loaded_low = (low + vector_size - 1) / vector_size * vector_size, loaded_high = high / vector_size * vector_size;
        Word vector = start + threadIdx.x * vector_size;
        if (vector >= loaded_low && vector < loaded_high) tile[threadIdx.x] = at<const uint4>(vector);
        __syncthreads();
        // An element belongs to the tile that has its first byte. The few that were not loaded whole cross the link in bytes.
#pragma unroll 1
        for (Word n = ((low - src + src_width - 1) >> shift) + threadIdx.x; src + (n << shift) < high; n += threads) {
            Word element = src + (n << shift);
            unsigned bits = element >= loaded_low && element + src_width <= loaded_high
                                ? load_unaligned(reinterpret_cast<const unsigned char *>(tile) + (element - start), src_width)
                                : load_unaligned(&at<const unsigned char>(element), src_width);
            store(dst + with_gaps((first + n) * dst_width, gaps), convert_bits(bits, from, to), dst_width);
        }
        __syncthreads();
    }
}
