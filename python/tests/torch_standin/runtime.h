#pragma once

#include <c10/cuda/CUDACachingAllocator.h>

void *driver_function(const char *name, int version);

template <typename... Arguments> cudaError_t driver(const char *name, int version, Arguments... arguments) {
    return reinterpret_cast<cudaError_t (*)(Arguments...)>(driver_function(name, version))(arguments...);
}

namespace at::cuda {

// Each of these allocates from within this library, and leaves the block in kept.
void getCurrentCUDABlasHandle();
void resize(size_t size);
extern c10::DataPtr kept;

// Like that of PyTorch 2.10, it does not end the routing of a capture that fails.
struct CUDAGraph {
    void capture_begin(c10::MempoolId_t pool, cudaStreamCaptureMode mode);
    void capture_end();

    c10::DataPtr seed;
    c10::MempoolId_t pool;
    cudaStream_t stream;
    void *executable;
};

} // namespace at::cuda
