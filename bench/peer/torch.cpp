// PyTorch's caching allocator as a peer, with no Python or tensor around it. $PYTORCH_CUDA_ALLOC_CONF picks its mode.
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAFunctions.h>

#include "replay.h"
#include "turns.h"
#include "workers.h"

// libtorch_cuda normally sets this hook. It is exported, but no header declares it.
namespace c10::cuda::_internal {
void setHasPrimaryContext(bool (*)(DeviceIndex));
}

namespace caching = c10::cuda::CUDACachingAllocator;

struct Caching {
  // It synchronises a cached block's stream before unmapping the block, so the stream must still exist.
  static constexpr bool needs_old_streams = true;

  c10::DeviceIndex device;

  void enter_thread() { c10::cuda::set_device(device); }

  // 0 is no limit.
  void set_limit(size_t bytes) {
    size_t total;
    CU(cuDeviceTotalMem, &total, device);
    caching::setMemoryFraction(bytes == 0 || bytes > total ? 1.0 : static_cast<double>(bytes) / total, device);
  }

  void* alloc(size_t size, CUstream stream) {
    try {
      return caching::raw_alloc_with_stream(size, stream);
    } catch (const c10::OutOfMemoryError& error) {
      throw OutOfMemory(error.what_without_backtrace());
    }
  }

  void free(void* block, CUstream) { caching::raw_delete(block); }

  // The first entry is the sum of the small and the large pool.
  uint64_t peak_reserved() { return caching::getDeviceStats(device).reserved_bytes[0].peak; }

  void reset() {
    caching::emptyCache();
    caching::resetPeakStats(device);
  }
};

int main(int argc, char** argv) {
  return serve(argc, argv, [](CUdevice device) {
    c10::cuda::_internal::setHasPrimaryContext([](c10::DeviceIndex) { return true; });
    caching::init(device + 1);
    Caching allocator{static_cast<c10::DeviceIndex>(device)};
    return Requests{
        {"replay", [allocator] { return replay(allocator); }},
        {"turns", [allocator] { return turns(allocator); }},
        {"workers", [allocator] { return workers(allocator); }},
    };
  });
}
