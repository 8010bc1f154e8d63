// The GPUs by PyTorch's ordinals, each with its default pool and its limit.
#pragma once

#include <c10/core/Device.h>
#include <c10/cuda/CUDAMacros.h>

#include <algorithm>
#include <vector>

#include "library.h"

namespace gpumem_torch {

using Ordinal = c10::DeviceIndex;
constexpr Ordinal max_gpus = C10_COMPILE_TIME_MAX_GPUS;

// They are set once, by the install.
struct Settings {
    std::string library;
    size_t limit = 0; // 0 leaves a device's own alone
    uint32_t stream_flags = 0;
    std::string budget, member; // the socket, or "" for none, and the name there
    size_t guarantee = 0, turn_size = 0;
};

class Device {
  public:
    // Opening a GPU makes a CUDA context on it.
    static Device &open(Ordinal ordinal) {
        Device *device = if_open(ordinal);
        return device ? *device : open_first(ordinal);
    }

    static Device *if_open(Ordinal ordinal) {
        TORCH_CHECK(ordinal >= 0 && ordinal < max_gpus, "gpumem: ", int(ordinal), " is not the number of a GPU");
        return opened[ordinal].load(std::memory_order_acquire);
    }

    static std::vector<Device *> all_open() {
        std::vector<Device *> devices;
        for (auto &slot : opened)
            if (Device *device = slot) devices.push_back(device);
        return devices;
    }

    // Null until one is open.
    static Device *first_open() { return first; }

    c10::Device as_torch() const { return {c10::kCUDA, ordinal}; }

    gpumem_device_info describe() const {
        auto info = sized<gpumem_device_info>();
        check(lib.device_describe(handle, &info));
        return info;
    }

    gpumem_device_stats stats() const {
        auto stats = sized<gpumem_device_stats>();
        check(lib.device_get_stats(handle, &stats));
        return stats;
    }

    // The live blocks of one graph pool or, given 0, of the whole device.
    std::vector<gpumem_block> blocks(gpumem_graph_pool graph_pool) const {
        std::vector<gpumem_block> blocks;
        size_t count = 64;
        do {
            blocks.resize(count + count / 8, sized<gpumem_block>());
            check(lib.list_blocks(handle, graph_pool, blocks.data(), blocks.size(), &count));
        } while (count > blocks.size());
        blocks.resize(count);
        return blocks;
    }

    double fraction() const { return fraction_; }

    // The limit becomes the lesser of this share of the GPU and the one that was set in any other way.
    void set_fraction(double fraction) {
        std::lock_guard lock(limiting_);
        if (size_t now = stats().limit; now != applied_limit_) other_limit_ = now;
        size_t share = fraction < 1 ? std::max<size_t>(fraction * memory, 1) : 0;
        applied_limit_ = share && other_limit_ ? std::min(share, other_limit_) : std::max(share, other_limit_);
        check(lib.device_set_limit(handle, applied_limit_));
        fraction_ = fraction;
    }

    const Ordinal ordinal;
    gpumem_device handle = 0;
    gpumem_pool default_pool = 0;
    size_t memory = 0;

  private:
    explicit Device(Ordinal of) : ordinal(of) {
        const Settings &settings = immortal<Settings>();
        check(lib.device_open(("cuda:" + std::to_string(ordinal)).c_str(), &handle));
        memory = describe().memory;
        if (settings.limit) check(lib.device_set_limit(handle, settings.limit));
        check(lib.stream_adopt(handle, nullptr, settings.stream_flags));
        if (!settings.budget.empty()) join_budget(settings);
        auto config = sized<gpumem_pool_config>();
        config.name = "torch";
        check(lib.pool_create(handle, &config, &default_pool));
    }

    void join_budget(const Settings &settings) {
        auto config = sized<gpumem_member_config>();
        config.name = settings.member.c_str(), config.guarantee = settings.guarantee, config.turn_size = settings.turn_size;
        check(lib.device_join_budget(handle, settings.budget.c_str(), &config));
    }

    C10_NOINLINE static Device &open_first(Ordinal ordinal) {
        std::lock_guard lock(opening);
        if (!first) load_library(immortal<Settings>().library);
        if (!opened[ordinal]) opened[ordinal] = new Device(ordinal);
        if (!first) first = opened[ordinal].load();
        return *opened[ordinal];
    }

    static inline std::mutex opening;
    static inline std::atomic<Device *> opened[max_gpus], first;

    std::mutex limiting_;
    std::atomic<double> fraction_ = 1;
    size_t applied_limit_ = 0, other_limit_ = 0;
};

} // namespace gpumem_torch
