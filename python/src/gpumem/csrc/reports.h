// The library's counters and blocks, in the forms that PyTorch's statistics, snapshots, profiler and sanitizer take.
#pragma once

#include <c10/core/impl/GPUTrace.h>
#include <c10/cuda/CUDACachingAllocator.h>

#include "graph_pools.h"

namespace gpumem_torch {

// Types move between these two from one version to the next.
namespace caching {
using namespace c10::cuda::CUDACachingAllocator;
using namespace c10::CachingDeviceAllocator;
} // namespace caching

// There is no pool of small blocks here, so everything counts as large.
inline void fill(c10::CachingAllocator::StatArray &stats, const gpumem_counter &counter) {
    using c10::CachingAllocator::StatType;
    for (StatType type : {StatType::AGGREGATE, StatType::LARGE_POOL}) {
        auto &stat = stats[static_cast<size_t>(type)];
        stat.current = counter.current, stat.peak = counter.peak, stat.allocated = counter.added, stat.freed = counter.removed;
    }
}

inline caching::DeviceStats device_stats(const Device *device) {
    caching::DeviceStats stats;
    stats.max_split_size = -1;
    if (!device) return stats;
    gpumem_device_stats ours = device->stats();
    fill(stats.allocation, ours.blocks);
    fill(stats.active, ours.blocks);
    fill(stats.allocated_bytes, ours.allocated);
    fill(stats.active_bytes, ours.allocated);
    fill(stats.requested_bytes, ours.requested);
    fill(stats.reserved_bytes, ours.reserved);
    stats.num_ooms = ours.failures;
    stats.num_alloc_retries = ours.waits;
    return stats;
}

// The most that one more block of a pool could have.
inline size_t largest_request(const Device &device, gpumem_pool pool) {
    gpumem_device_stats all = device.stats();
    auto own = sized<gpumem_pool_stats>();
    check(lib.pool_get_stats(pool, &own));
    auto room = [](size_t limit, size_t taken) { return limit ? limit - std::min(limit, taken) : SIZE_MAX; };
    size_t reusable = std::min<size_t>(all.idle + all.pending, all.reserved.current);
    return std::min({device.describe().available + reusable, room(all.limit, all.reserved.current - reusable),
                     room(own.limit, own.reserved - own.idle - own.pending)});
}

// Each live block is a segment of its own, since idle memory belongs to no stream or address here.
inline caching::SnapshotInfo take_snapshot(MempoolId_t only) {
    caching::SnapshotInfo snapshot{};
    auto ids = immortal<GraphPools>().ids();
    for (const Device *device : Device::all_open()) {
        for (const gpumem_block &block : device->blocks(0)) {
            MempoolId_t id = ids[block.graph_pool];
            if (only != MempoolId_t{} && id != only) continue;
            auto &segment = snapshot.segments.emplace_back();
            segment.device = device->ordinal;
            segment.address = reinterpret_cast<size_t>(block.ptr);
            segment.total_size = segment.allocated_size = segment.active_size = block.size;
            segment.requested_size = block.requested;
            segment.stream = static_cast<cudaStream_t>(block.stream);
            segment.is_large = true;
            segment.owner_private_pool_id = id;
            auto &whole = segment.blocks.emplace_back();
            whole.size = block.size, whole.requested_size = block.requested;
            whole.allocated = whole.active = true;
        }
    }
    return snapshot;
}

// Call it while the block is live. The sign is +1 if it is new, and -1 if it is about to be freed.
C10_NOINLINE inline void report_to_profiler(void *ptr, int sign) {
    auto block = sized<gpumem_block>();
    if (lib.find_block(ptr, &block) != GPUMEM_OK) return;
    struct : cudaPointerAttributes {
        char room[128]; // The runtime may be newer than the headers.
    } where{};
    Device *device = Device::first_open();
    if (Device::all_open().size() > 1 && cudaPointerGetAttributes(&where, ptr) == cudaSuccess && where.device >= 0)
        device = Device::if_open(where.device);
    if (!device) return;
    gpumem_device_stats stats = device->stats();
    int64_t size = block.size;
    c10::reportMemoryUsageToProfiler(ptr, sign * size, stats.allocated.current - (sign < 0 ? size : 0), stats.reserved.current,
                                     device->as_torch());
}

// Without these reports, PyTorch's stream sanitizer takes the reuse of an address on another stream for a race.
C10_NOINLINE inline void report_to_sanitizer(void *ptr, int sign) {
    const c10::impl::PyInterpreter &python = *c10::impl::GPUTrace::get_trace();
    auto address = reinterpret_cast<uintptr_t>(ptr);
    sign > 0 ? python->trace_gpu_memory_allocation(c10::kCUDA, address) : python->trace_gpu_memory_deallocation(c10::kCUDA, address);
}

} // namespace gpumem_torch
