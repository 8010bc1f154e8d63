// The CUDA driver's own allocators as a peer.
#include "replay.h"
#include "turns.h"
#include "workers.h"

// StreamOrdered is cuMemAllocAsync at its best: the pool keeps its memory between passes.
class StreamOrdered {
 public:
  static constexpr bool needs_old_streams = false;

  explicit StreamOrdered(CUdevice device) {
    cuuint64_t keep = UINT64_MAX;
    CU(cuDeviceGetDefaultMemPool, &pool_, device);
    CU(cuMemPoolSetAttribute, pool_, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &keep);
  }

  void enter_thread() {}

  void set_limit(size_t bytes) {
    if (bytes != 0) throw std::runtime_error("the driver's default pool takes no limit");
  }

  void* alloc(size_t size, CUstream stream) {
    CUdeviceptr block;
    CU(cuMemAllocAsync, &block, size, stream);
    return reinterpret_cast<void*>(block);
  }

  void free(void* block, CUstream stream) { CU(cuMemFreeAsync, address(block), stream); }

  uint64_t peak_reserved() {
    cuuint64_t peak;
    CU(cuMemPoolGetAttribute, pool_, CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, &peak);
    return peak;
  }

  void reset() {
    cuuint64_t zero = 0;
    CU(cuMemPoolTrimTo, pool_, 0);
    CU(cuMemPoolSetAttribute, pool_, CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, &zero);
  }

 private:
  CUmemoryPool pool_;
};

Answer pin() {
  size_t passes = read_number(), size = read_number();
  Answer answer;
  for (size_t pass = 0; pass < passes; pass++) {
    void* block;
    answer.nanoseconds.push_back(nanoseconds([&] { CU(cuMemHostAlloc, &block, size, 0); }));
    CU(cuMemFreeHost, block);
  }
  return answer;
}

int main(int argc, char** argv) {
  return serve(argc, argv, [](CUdevice device) {
    return Requests{
        {"replay", [device] { return replay(StreamOrdered(device)); }},
        {"turns", [device] { return turns(StreamOrdered(device)); }},
        {"workers", [device] { return workers(StreamOrdered(device)); }},
        {"pin", pin},
    };
  });
}
