// Allocates and frees. The warm path takes no lock here.
#pragma once

#include "reports.h"
#include "shared_state.h"

namespace gpumem_torch {

constexpr size_t alignment = 512; // as PyTorch's own

// Of the innermost "with pool:" on each device, or 0.
inline thread_local gpumem_pool named_pools[max_gpus];

inline Device &current_device() {
    Ordinal ordinal = 0;
    C10_CUDA_CHECK(c10::cuda::GetDevice(&ordinal));
    Device &device = Device::open(ordinal);
    // cuBLAS and Triton expect the context to be current, as PyTorch's first cudaMalloc would have made it.
    static thread_local bool has_context;
    if (C10_UNLIKELY(!has_context)) {
        C10_CUDA_CHECK(cudaSetDevice(ordinal));
        has_context = true;
    }
    return device;
}

class OutOfMemory {
  public:
    void attach(caching::OutOfMemoryObserver observer) {
        std::lock_guard lock(mutex_);
        observers_.push_back(std::move(observer));
    }

    // Libraries that retry with a smaller batch look for the message's first words.
    [[noreturn]] void raise(const Device &device, size_t size, const std::string &explanation) {
        gpumem_device_stats stats = device.stats();
        c10::reportOutOfMemoryToProfiler(size, stats.allocated.current, stats.reserved.current, device.as_torch());
        std::unique_lock lock(mutex_);
        auto observers = observers_; // They may run Python, and allocate.
        lock.unlock();
        for (const auto &observe : observers)
            observe(device.ordinal, size, stats.limit ? stats.limit : device.memory, device.describe().available);
        C10_THROW_ERROR(OutOfMemoryError, "CUDA out of memory. " + explanation);
    }

  private:
    std::mutex mutex_;
    std::vector<caching::OutOfMemoryObserver> observers_;
};

inline gpumem_status try_to_allocate(Device &device, size_t size, cudaStream_t stream, void *caller, void **ptr) {
    auto [graph_pool, pool] = GraphPools::destination(device, stream);
    if (gpumem_pool own = named_pools[device.ordinal]) pool = own;
    if (!pool || immortal<SharedState>().is_being_allocated(size, stream, caller)) pool = device.default_pool;
    return graph_pool ? lib.graph_alloc(graph_pool, pool, size, alignment, stream, ptr) : lib.alloc(pool, size, alignment, stream, ptr);
}

C10_NOINLINE inline void *retry_or_raise(gpumem_status status, Device &device, size_t size, cudaStream_t stream, void *caller) {
    void *ptr = nullptr;
    std::string explanation = lib.last_error();
    if (status == GPUMEM_OUT_OF_MEMORY && immortal<GraphPools>().end_stale_routes()) {
        if (status = try_to_allocate(device, size, stream, caller, &ptr); status == GPUMEM_OK) return ptr;
        explanation = lib.last_error();
    }
    if (status == GPUMEM_OUT_OF_MEMORY || (status == GPUMEM_INVALID && size > device.memory))
        immortal<OutOfMemory>().raise(device, size, explanation);
    C10_THROW_ERROR(Error, explanation);
}

// caller is the address that the allocator returns to.
inline void *allocate_block(Device &device, size_t size, cudaStream_t stream, void *caller) {
    if (size == 0) return nullptr;
    void *ptr;
    if (gpumem_status status = try_to_allocate(device, size, stream, caller, &ptr); C10_UNLIKELY(status != GPUMEM_OK))
        ptr = retry_or_raise(status, device, size, stream, caller);
    if (C10_UNLIKELY(c10::memoryProfilingEnabled())) report_to_profiler(ptr, +1);
    if (C10_UNLIKELY(c10::impl::GPUTrace::get_trace())) report_to_sanitizer(ptr, +1);
    return ptr;
}

// It also runs in forked children and during exit, where whatever fails must not end the process.
inline void free_block(void *ptr) noexcept {
    if (!ptr) return;
    gpumem_device handle = 0;
    cudaStream_t current = nullptr;
    try {
        if (Device *device = ThreadStreams::likely_device()) {
            current = ThreadStreams::current(*device), handle = device->handle;
            if (C10_UNLIKELY(c10::memoryProfilingEnabled())) report_to_profiler(ptr, -1);
        }
        if (C10_UNLIKELY(c10::impl::GPUTrace::get_trace())) report_to_sanitizer(ptr, -1);
    } catch (...) {
    }
    lib.free_later(ptr, handle, current);
}

inline c10::DataPtr owner_of(void *ptr, const Device &device) { return {ptr, ptr, &free_block, device.as_torch()}; }

} // namespace gpumem_torch
