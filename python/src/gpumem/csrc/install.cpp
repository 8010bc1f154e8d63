// What gpumem.torch calls through ctypes. Each function returns null, or the text of its failure.
#include "allocator.h"

using namespace gpumem_torch;

#define EXPORT extern "C" __attribute__((visibility("default"))) const char *

template <typename Body> static const char *failure_of(Body body) {
    static thread_local std::string text;
    try {
        body();
        return nullptr;
    } catch (const c10::Error &error) {
        text = error.what_without_backtrace();
    } catch (const std::exception &error) {
        text = error.what();
    }
    return text.c_str();
}

// It calls neither CUDA nor libgpumem.
EXPORT gpumem_torch_install(const char *library, size_t limit, bool share_streams, const char *budget, const char *member,
                            size_t guarantee, size_t turn_size) {
    return failure_of([&] {
        caching::CUDAAllocator *present = caching::get();
        TORCH_CHECK(!present || !present->initialized(), "PyTorch has started to use its \"", present->name(), "\" allocator; call "
                    "gpumem.torch.install before anything uses CUDA, and install no other allocator");
        immortal<Settings>() = {library, limit, share_streams ? 0 : GPUMEM_STREAM_PRIVATE, budget, member, guarantee, turn_size};
        caching::allocator = &immortal<Allocator>();
        // torch.accelerator looks here instead, and PyTorch's own way of changing the allocator leaves it out.
        c10::SetAllocator(c10::kCUDA, &immortal<Allocator>(), UINT8_MAX);
    });
}

EXPORT gpumem_torch_check_installed() {
    return failure_of([] {
        TORCH_CHECK(caching::get() == &immortal<Allocator>(), "the \"", caching::get()->name(), "\" allocator has replaced gpumem; "
                    "a process can have only one");
    });
}

EXPORT gpumem_torch_open(int ordinal) {
    return failure_of([&] { Device::open(std::min<int>(ordinal, max_gpus)); });
}

EXPORT gpumem_torch_check_shared_state() {
    return failure_of([] {
        TORCH_CHECK(immortal<SharedState>().is_recognisable(), "with this PyTorch, gpumem cannot keep cuBLAS's workspaces and the "
                    "graphs' random state out of named pools; do not run one model while the pool of another sleeps");
    });
}

// Makes the calling thread allocate from a pool on an open device, or from its default pool given 0.
EXPORT gpumem_torch_use_pool(int ordinal, gpumem_pool pool) {
    return failure_of([&] {
        named_pools[Device::open(ordinal).ordinal] = pool;
        immortal<GraphPools>().end_stale_routes();
    });
}
