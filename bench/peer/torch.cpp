// PyTorch's caching allocator as a peer, with no Python or tensor around it. $PYTORCH_CUDA_ALLOC_CONF picks its mode.
#include <c10/cuda/CUDACachingAllocator.h>

#include "serve.h"

// libtorch_cuda normally sets this hook. It is exported, but no header declares it.
namespace c10::cuda::_internal {
void setHasPrimaryContext(bool (*)(DeviceIndex));
}

namespace caching = c10::cuda::CUDACachingAllocator;

struct Caching {
  c10::DeviceIndex device;

  void* alloc(size_t size, CUstream stream) { return caching::raw_alloc_with_stream(size, stream); }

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
    auto replay_caching = [device] {
      Caching allocator{static_cast<c10::DeviceIndex>(device)};
      return replay(allocator);
    };
    return Requests{{"replay", replay_caching}};
  });
}
