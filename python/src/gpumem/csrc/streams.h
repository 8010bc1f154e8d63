// Tells the library about PyTorch's streams.
//
// PyTorch reuses a block only on its own stream, and some code relies on that: it uses a tensor on a second stream with no
// record_stream, frees it, and only later makes the first stream wait. So the streams that one thread has had current are linked,
// and what is freed on one serves others only when all have finished the work that they had by then.
#pragma once

#include <c10/cuda/CUDAStream.h>

#include "devices.h"

namespace gpumem_torch {

// An external stream has its handle as its id. PyTorch's own are never destroyed.
inline bool is_external(c10::cuda::CUDAStream stream) {
    return stream.id() != 0 && stream.id() == reinterpret_cast<c10::StreamId>(stream.stream());
}

inline void adopt_unless_external(const Device &device, c10::cuda::CUDAStream stream) {
    if (!is_external(stream)) check(lib.stream_adopt(device.handle, stream.stream(), immortal<Settings>().stream_flags));
}

class ThreadStreams {
  public:
    // The handle of the calling thread's current stream, of which the library has then heard.
    static cudaStream_t current(Device &device) {
        c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream(device.ordinal);
        if (C10_UNLIKELY(latest.device != &device || latest.id != stream.id())) change_to(device, stream);
        return latest.handle;
    }

    // The device that the calling thread used last, or else the process's first. It is null once the thread is ending, when
    // PyTorch may no longer know its current stream.
    static Device *likely_device() { return ending ? nullptr : latest.device ? latest.device : Device::first_open(); }

  private:
    struct Known {
        Device *device;
        c10::StreamId id;
        cudaStream_t handle;
    };

    // It is made after PyTorch's own record of the thread's streams, and so ends first.
    struct History : std::vector<Known> {
        ~History() { ending = true; }
    };

    C10_NOINLINE static void change_to(Device &device, c10::cuda::CUDAStream stream) {
        Known now{&device, stream.id(), stream.stream()};
        if (ending) {
            adopt_unless_external(device, stream);
        } else {
            static thread_local History history;
            auto same = [&](const Known &known) { return known.device == now.device && known.id == now.id; };
            if (std::none_of(history.begin(), history.end(), same)) {
                adopt_unless_external(device, stream);
                for (const Known &earlier : history)
                    if (earlier.device == &device) check(lib.stream_link(device.handle, earlier.handle, now.handle));
                history.push_back(now);
            }
        }
        latest = now;
    }

    static inline thread_local Known latest;
    static inline thread_local bool ending;
};

} // namespace gpumem_torch
