// Rows of many layers, chosen by index, in one launch of any number of blocks. Rows are cut into pieces, and each warp
// copies an equal share of those.

typedef unsigned long long Word;

// rows.go has the same numbers.
constexpr unsigned lanes = 32, warps = 8, piece_size = 4096;

// Each of dst, src and size is a multiple of sizeof(T).
template <typename T>
__device__ void copy_aligned(Word dst, Word src, unsigned size, unsigned lane) {
    constexpr unsigned depth = 4;
    T *to = reinterpret_cast<T *>(dst) + lane;
    const T *from = reinterpret_cast<const T *>(src) + lane;
    // All the loads of a turn come before its stores, so that they cross the link together.
#pragma unroll 1
    for (int left = int(size / sizeof(T)) - int(lane); left > 0; left -= int(depth * lanes)) {
        T loaded[depth] = {};
#pragma unroll
        for (unsigned k = 0; k < depth; k++)
            if (int(k * lanes) < left) loaded[k] = from[k * lanes];
#pragma unroll
        for (unsigned k = 0; k < depth; k++)
            if (int(k * lanes) < left) to[k * lanes] = loaded[k];
        to += depth * lanes, from += depth * lanes;
    }
}

__device__ void copy_piece(Word dst, Word src, unsigned size, unsigned lane) {
    Word edges = dst | src | size;
    if (edges % 16 == 0) copy_aligned<uint4>(dst, src, size, lane);
    else if (edges % 8 == 0) copy_aligned<Word>(dst, src, size, lane);
    else if (edges % 4 == 0) copy_aligned<unsigned>(dst, src, size, lane);
    else if (edges % 2 == 0) copy_aligned<unsigned short>(dst, src, size, lane);
    else copy_aligned<char>(dst, src, size, lane);
}

// The address of the nth row of all, counted layer by layer. RowSide in rows.go explains starts and indices.
__device__ Word row_at(Word starts, Word indices, Word n, Word count, Word size) {
    if (!indices) return starts + n * size;
    return reinterpret_cast<const Word *>(starts)[n / count] + reinterpret_cast<const Word *>(indices)[n % count] * size;
}

extern "C" __global__ void __launch_bounds__(lanes * warps)
copy_rows(Word dst_starts, Word dst_indices, Word src_starts, Word src_indices, Word layers, Word count, Word size) {
    constexpr unsigned all_lanes = ~0u;
    Word per_row = (size + piece_size - 1) / piece_size, pieces = layers * count * per_row;
    Word all_warps = Word(gridDim.x) * warps, share = (pieces + all_warps - 1) / all_warps;
    Word first = (Word(blockIdx.x) * warps + threadIdx.x / lanes) * share, end = min(first + share, pieces);
    unsigned lane = threadIdx.x % lanes;
    for (; first < end; first += lanes) {
        // The tables are in host memory, so the lanes look up a piece each at once, and then copy them in turn.
        unsigned found = unsigned(min(end - first, Word(lanes))), bytes = 0;
        Word dst = 0, src = 0;
        if (lane < found) {
            Word n = (first + lane) / per_row, offset = (first + lane) % per_row * piece_size;
            dst = row_at(dst_starts, dst_indices, n, count, size) + offset;
            src = row_at(src_starts, src_indices, n, count, size) + offset;
            bytes = unsigned(min(size - offset, Word(piece_size)));
        }
#pragma unroll 1
        for (unsigned k = 0; k < found; k++)
            copy_piece(__shfl_sync(all_lanes, dst, k), __shfl_sync(all_lanes, src, k), __shfl_sync(all_lanes, bytes, k), lane);
    }
}
