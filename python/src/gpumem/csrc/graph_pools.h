// PyTorch's private pools, which graphs and MemPools use, and the allocations that are being routed to them.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>

#include <cstring>
#include <functional>
#include <map>
#include <thread>

#include "streams.h"

namespace gpumem_torch {

using c10::MempoolId_t;

inline bool is_capturing(cudaStream_t stream) {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    if (cudaStreamIsCapturing(stream, &status) == cudaSuccess) return status != cudaStreamCaptureStatusNone;
    (void)cudaGetLastError();
    return true; // the safe guess
}

class GraphPools {
  public:
    using Filter = std::function<bool(cudaStream_t)>;

    struct Destination {
        gpumem_graph_pool graph_pool = 0; // or 0 for ordinary memory
        gpumem_pool named_pool = 0;       // that the routing began in, which serves the backward threads too
    };

    static Destination destination(const Device &device, cudaStream_t stream) {
        return C10_LIKELY(!routing.load(std::memory_order_acquire)) ? Destination{} : immortal<GraphPools>().ask_filters(device, stream);
    }

    void retain(Device &device, MempoolId_t id) {
        std::lock_guard lock(mutex_);
        find_or_create(device, id).references++;
    }

    // Destructors call it, so it reports nothing. Closing fails only in a forked child and during exit.
    void release(Device &device, MempoolId_t id) noexcept {
        std::lock_guard lock(mutex_);
        auto found = pools_.find({&device, id});
        if (found == pools_.end() || --found->second.references > 0) return;
        end_routes([&](const Route &route) { return route.graph_pool == found->second.handle; });
        lib.graph_pool_close(found->second.handle);
        pools_.erase(found);
    }

    // It takes a reference, which outlasts the end.
    void begin(Device &device, MempoolId_t id, Filter filter, gpumem_pool named_pool) {
        end_stale_routes();
        Route route{&device, 0, named_pool, std::move(filter), ThreadStreams::current(device), {}};
        if (is_of_graph(route.filter) && !is_external(c10::cuda::getCurrentCUDAStream(device.ordinal)))
            route.capturer = std::this_thread::get_id();
        std::lock_guard lock(mutex_);
        Pool &pool = find_or_create(device, id);
        TORCH_CHECK(!route_to(pool), "gpumem: already recording to the private pool (", id.first, ", ", id.second, ")");
        check(lib.graph_pool_begin(pool.handle));
        pool.references++;
        route.graph_pool = pool.handle;
        routes_.push_back(std::move(route));
        routing = true;
    }

    void end(Device &device, MempoolId_t id) {
        c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream(device.ordinal);
        {
            std::lock_guard lock(mutex_);
            auto found = pools_.find({&device, id});
            Route *route = found == pools_.end() ? nullptr : route_to(found->second);
            if (!route) return;
            // A conditional node ends its graph's routing and begins it again while the capture goes on. The route stays, with
            // no filter, to keep the library off the streams.
            route->filter = nullptr, route->origin = stream.stream();
            if (is_external(stream)) end_routes([&](const Route &other) { return &other == route; });
        }
        end_stale_routes();
    }

    // Ends the routes that have outlived their captures, and returns whether there were any. Older versions of PyTorch never end
    // that of a capture which has failed, and the library could then never wait for memory again.
    bool end_stale_routes() {
        if (!routing) return false;
        std::lock_guard lock(mutex_);
        return end_routes([](const Route &route) {
            return (!route.filter || route.capturer == std::this_thread::get_id()) && !is_capturing(route.origin);
        });
    }

    int references(Device &device, MempoolId_t id) {
        std::lock_guard lock(mutex_);
        return find(device, id).references;
    }

    gpumem_graph_pool handle(Device &device, MempoolId_t id) {
        std::lock_guard lock(mutex_);
        return find(device, id).handle;
    }

    std::map<gpumem_graph_pool, MempoolId_t> ids() {
        std::lock_guard lock(mutex_);
        std::map<gpumem_graph_pool, MempoolId_t> ids;
        for (const auto &[key, pool] : pools_) ids[pool.handle] = key.second;
        return ids;
    }

  private:
    struct Pool {
        gpumem_graph_pool handle = 0;
        int references = 0;
    };

    struct Route {
        Device *device;
        gpumem_graph_pool graph_pool;
        gpumem_pool named_pool;
        Filter filter;
        cudaStream_t origin;
        // Only this thread knows that a capture is not about to start. It is nobody for a MemPool, or if the origin may be destroyed.
        std::thread::id capturer;
    };

    // A MemPool's routing rightly lasts with no capture, and only the filter's type tells the two apart.
    static bool is_of_graph(const Filter &filter) { return std::strstr(filter.target_type().name(), "CUDAGraph"); }

    // The innermost routing wins.
    C10_NOINLINE Destination ask_filters(const Device &device, cudaStream_t stream) {
        std::lock_guard lock(mutex_);
        for (auto route = routes_.rbegin(); route != routes_.rend(); ++route)
            if (route->device == &device && route->filter && route->filter(stream)) return {route->graph_pool, route->named_pool};
        return {};
    }

    // The rest need the mutex.

    Pool &find(Device &device, MempoolId_t id) {
        auto found = pools_.find({&device, id});
        TORCH_CHECK(found != pools_.end(), "gpumem: ", device.as_torch(), " has no private pool (", id.first, ", ", id.second, ")");
        return found->second;
    }

    Pool &find_or_create(Device &device, MempoolId_t id) {
        if (!pools_.contains({&device, id})) {
            Pool pool;
            check(lib.graph_pool_create(device.handle, &pool.handle));
            pools_[{&device, id}] = pool;
        }
        return find(device, id);
    }

    Route *route_to(const Pool &pool) {
        auto found = std::ranges::find_if(routes_, [&](const Route &route) { return route.filter && route.graph_pool == pool.handle; });
        return found == routes_.end() ? nullptr : &*found;
    }

    template <typename Choice> bool end_routes(Choice chosen) {
        size_t ended = std::erase_if(routes_, [&](const Route &route) {
            if (!chosen(route)) return false;
            lib.graph_pool_end(route.graph_pool);
            return true;
        });
        routing = !routes_.empty();
        return ended > 0;
    }

    static inline std::atomic<bool> routing; // whether there are any routes

    std::mutex mutex_;
    std::map<std::pair<Device *, MempoolId_t>, Pool> pools_;
    std::vector<Route> routes_;
};

} // namespace gpumem_torch
