// The few functions of libc10_cuda, the CUDA runtime and libtorch_cuda that the allocator knows of, over the stand-in driver.
// That is no GPU, and this is not PyTorch.
#include "runtime.h"

#include <dlfcn.h>

namespace caching = c10::cuda::CUDACachingAllocator;

void *driver_function(const char *name, int version) {
    static void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    void *function = dlsym(driver, name);
    if (function) return function;
    reinterpret_cast<int (*)(unsigned)>(dlsym(driver, "cuInit"))(0);
    reinterpret_cast<int (*)(const char *, void **, int, uint64_t, int *)>(dlsym(driver, "cuGetProcAddress_v2"))(name, &function, version, 1, nullptr);
    return function;
}

static thread_local int current_gpu;
static thread_local c10::StreamId current_streams[2];

cudaError_t cudaSetDevice(int gpu) {
    void *context;
    driver("cuDevicePrimaryCtxRetain", 7000, &context, current_gpu = gpu);
    return driver("cuCtxSetCurrent", 4000, context);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus *status) {
    return driver("cuStreamIsCapturing", 10000, stream, status);
}

cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaMemGetInfo(size_t *, size_t *) { return cudaErrorNotSupported; }
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *, const void *) { return cudaErrorNotSupported; }
cudaError_t cudaMemcpy(void *, const void *, size_t, cudaMemcpyKind) { return cudaErrorNotSupported; }
cudaError_t cudaMemcpyPeerAsync(void *, int, const void *, int, size_t, cudaStream_t) { return cudaErrorNotSupported; }

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, cudaMemcpyKind, cudaStream_t stream) {
    return driver("cuMemcpyAsync", 4000, to, from, size, stream);
}

namespace c10::cuda {

std::atomic<caching::CUDAAllocator *> caching::allocator;

void c10_cuda_check_implementation(int32_t error, const char *, const char *, uint32_t, bool) { TORCH_CHECK(!error, "CUDA error ", error); }

cudaError_t GetDevice(DeviceIndex *gpu) { return *gpu = current_gpu, cudaSuccess; }

// As in PyTorch, an external stream's id is its handle, and the ids of its own are odd.
cudaStream_t CUDAStream::stream() const { return reinterpret_cast<cudaStream_t>(id() & ~1); }

static CUDAStream with_id(StreamId id, DeviceIndex gpu) { return CUDAStream(Stream(Stream::UNSAFE, Device(kCUDA, gpu), id)); }

CUDAStream getStreamFromExternal(cudaStream_t handle, DeviceIndex gpu) { return with_id(reinterpret_cast<StreamId>(handle), gpu); }

CUDAStream getStreamFromPool(bool, DeviceIndex) {
    StreamId handle, non_blocking = 1;
    cudaSetDevice(current_gpu);
    driver("cuStreamCreateWithPriority", 5050, &handle, non_blocking, 0);
    return with_id(handle | 1, current_gpu);
}

CUDAStream getCurrentCUDAStream(DeviceIndex gpu) { return gpu < 0 ? getCurrentCUDAStream(current_gpu) : with_id(current_streams[gpu], gpu); }

void setCurrentCUDAStream(CUDAStream stream) { current_streams[stream.device_index()] = stream.id(); }

} // namespace c10::cuda

namespace at::cuda {

c10::DataPtr kept;

void getCurrentCUDABlasHandle() { kept = caching::get()->allocate(32 << 20); }

void resize(size_t size) { kept = caching::get()->allocate(size); }

void CUDAGraph::capture_begin(c10::MempoolId_t id, cudaStreamCaptureMode mode) {
    seed = caching::get()->allocate(sizeof(int64_t));
    pool = id, stream = c10::cuda::getCurrentCUDAStream().stream();
    caching::beginAllocateToPool(current_gpu, pool, [this](cudaStream_t other) {
        cudaStreamCaptureStatus status;
        return other == stream && !cudaStreamIsCapturing(other, &status) && status == cudaStreamCaptureStatusActive;
    });
    C10_CUDA_CHECK(driver("cuStreamBeginCapture", 10010, stream, mode));
}

void CUDAGraph::capture_end() {
    void *graph;
    C10_CUDA_CHECK(driver("cuStreamEndCapture", 10000, stream, &graph));
    caching::endAllocateToPool(current_gpu, pool);
    C10_CUDA_CHECK(driver("cuGraphInstantiateWithFlags", 11040, &executable, graph, 0ull));
}

} // namespace at::cuda
