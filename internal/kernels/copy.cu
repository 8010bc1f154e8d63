// Many copies in one launch. Each warp makes one, so the caller cuts large copies into pieces.

typedef unsigned long long Word;

struct Range {
    Word dst, src, size;
};

// copy.go has the same numbers.
constexpr unsigned lanes = 32, warps = 8;

// Copies in units of T, to which dst and src are equally misaligned. The ends go byte by byte.
template <typename T>
__device__ void copy_as(char *dst, const char *src, unsigned size, unsigned lane) {
    constexpr unsigned unit = sizeof(T), depth = 4;
    unsigned head = min(size, (unit - unsigned(Word(dst) % unit)) % unit);
    unsigned count = (size - head) / unit, tail = head + count * unit;
    if (lane < head) dst[lane] = src[lane];
    if (tail + lane < size) dst[tail + lane] = src[tail + lane];

    T *to = reinterpret_cast<T *>(dst + head);
    const T *from = reinterpret_cast<const T *>(src + head);
    for (unsigned first = lane; first < count; first += depth * lanes) {
        // Several loads are in flight before the first store, since each may cross the link to the host.
        T held[depth] = {};
#pragma unroll
        for (unsigned i = 0; i < depth; i++)
            if (first + i * lanes < count) held[i] = from[first + i * lanes];
#pragma unroll
        for (unsigned i = 0; i < depth; i++)
            if (first + i * lanes < count) to[first + i * lanes] = held[i];
    }
}

extern "C" __global__ void __launch_bounds__(lanes * warps) copy_batch(const Word *table, Word count) {
    // The table is in host memory, so the block fetches its ranges in one read.
    constexpr unsigned words = sizeof(Range) / sizeof(Word);
    __shared__ Word fetched[warps * words];
    Word first = Word(blockIdx.x) * warps;
    if (threadIdx.x < warps * words && first * words + threadIdx.x < count * words)
        fetched[threadIdx.x] = table[first * words + threadIdx.x];
    __syncthreads();

    unsigned warp = threadIdx.x / lanes, lane = threadIdx.x % lanes;
    if (first + warp >= count) return;
    Range r = {fetched[warp * words], fetched[warp * words + 1], fetched[warp * words + 2]};
    char *dst = reinterpret_cast<char *>(r.dst);
    const char *src = reinterpret_cast<const char *>(r.src);
    Word skew = r.dst ^ r.src;
    if (skew % 16 == 0) copy_as<uint4>(dst, src, r.size, lane);
    else if (skew % 8 == 0) copy_as<Word>(dst, src, r.size, lane);
    else if (skew % 4 == 0) copy_as<unsigned>(dst, src, r.size, lane);
    else if (skew % 2 == 0) copy_as<unsigned short>(dst, src, r.size, lane);
    else copy_as<char>(dst, src, r.size, lane);
}
