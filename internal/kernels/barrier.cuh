// Barriers between the ranks' kernels, by flags in device memory. barrier.go has the layout and the protocol.
#pragma once
#include "formats.cuh"

constexpr unsigned most_blocks = 32, entries_offset = 128, digest_bits = 16, warp_size = 32, whole_warp = 0xffffffff;

// An alarm may lie in host memory, which is slow to read.
constexpr unsigned looks_per_alarm = 128;

template <typename T>
__device__ volatile T &shared_word(Word address) {
    return at<volatile T>(address);
}

__device__ inline void store_release(Word address, Word value) {
#if __CUDA_ARCH__ >= 900
    asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
#else
    __threadfence_system();
    shared_word<Word>(address) = value;
#endif
}

// Reports false if the alarm was raised first.
template <typename Done>
__device__ bool spin_until(Word alarm, Done done) {
#pragma unroll 1
    for (unsigned looks = 1; !done(); looks++)
        if (looks % looks_per_alarm == 0 && shared_word<unsigned>(alarm)) return false;
    return true;
}

// Waits for a flag that is wanted, and acquires what was written before it. It returns 0 if the alarm was raised first.
template <typename Wanted>
__device__ Word await_flag(Word address, Word alarm, Wanted wanted) {
    Word flag;
    bool seen = spin_until(alarm, [&] {
#if __CUDA_ARCH__ >= 900
        asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(flag) : "l"(address) : "memory");
#else
        if (wanted(flag = shared_word<Word>(address))) __threadfence_system();
#endif
        return wanted(flag);
    });
    return seen ? flag : 0;
}

#define BARRIER_PARAMS Word area, Word area_stride, Word rank, Word alarm, Word report, Word digest, Word fatal
#define BARRIER {area, area_stride, alarm, report, unsigned(ranks), unsigned(rank), unsigned(digest), fatal != 0}

// One block's part in the two barriers of a kernel. Its first warp does the work, and all its threads call each method.
// With no area there are none.
struct Barrier {
    Word area, stride, alarm, report;
    unsigned ranks, rank, digest;
    bool fatal;
    Word epoch;

    // Waits until every rank's kernel has begun, and so until its stream's earlier work is visible. The end of that work
    // was a release at system scope, so the flag needs no other. It reports false if the block must do nothing.
    __device__ bool enter() {
        if (!area) return true;
        bool passed = true;
        if (threadIdx.x < warp_size) {
            epoch = take_ticket() / most_blocks + 1;
            Word row = entries_offset + epoch % 2 * ranks * sizeof(Word), flag = epoch << digest_bits | digest;
            if (blockIdx.x == 0) for_peers([&](unsigned peer) { shared_word<Word>(cell(peer, row, rank)) = flag; });
            for_peers([&](unsigned peer) {
                Word seen = await_flag(cell(rank, row, peer), alarm, [&](Word seen) { return seen >> digest_bits == epoch; });
                if (seen != flag) passed = false;
                if (seen != flag && seen) report_mismatch();
            });
        }
        return agree(passed);
    }

    // Says that this block has finished with the peers' memory. A __syncthreads must come just before it. If the block
    // only read that memory, the values must have been used by then.
    __device__ void arrive(bool wrote) const {
        if (!area || threadIdx.x >= warp_size) return;
        for_peers([&](unsigned peer) {
            if (wrote) store_release(cell(peer, exit_row(), rank), epoch);
            else shared_word<Word>(cell(peer, exit_row(), rank)) = epoch;
        });
    }

    // Holds the first warp until the same block of every rank has arrived.
    __device__ void leave() const {
        if (!area || threadIdx.x >= warp_size) return;
        for_peers([&](unsigned peer) {
            if (!await_flag(cell(rank, exit_row(), peer), alarm, [&](Word seen) { return seen == epoch; }) && fatal) __trap();
        });
    }

  private:
    __device__ Word cell(unsigned owner, Word row, unsigned writer) const { return area + owner * stride + row + writer * sizeof(Word); }

    __device__ Word exit_row() const { return entries_offset + (2 + blockIdx.x) * ranks * sizeof(Word); }

    template <typename Visit>
    __device__ void for_peers(Visit visit) const {
#pragma unroll 1
        for (unsigned peer = threadIdx.x; peer < ranks; peer += warp_size)
            if (peer != rank) visit(peer);
    }

    // A kernel's blocks take most_blocks tickets between them, in any order.
    __device__ Word take_ticket() const {
        Word ticket = 0;
        if (threadIdx.x == 0) ticket = atomicAdd(&at<Word>(area + rank * stride), blockIdx.x ? 1 : most_blocks + 1 - gridDim.x);
        return __shfl_sync(whole_warp, ticket, 0);
    }

    // With nobody to tell, going on would pass for success.
    __device__ void report_mismatch() const {
        if (!report) return void(spin_until(alarm, [] { return false; }));
        shared_word<unsigned>(report) = 1;
        __threadfence_system();
    }

    __device__ bool agree(bool passed) const {
        if (!passed && fatal) __trap();
        return __syncthreads_and(passed);
    }
};

extern "C" __global__ void barrier(Word ranks, BARRIER_PARAMS) { Barrier(BARRIER).enter(); }
