// Calls the installed allocator as a CUDA build of PyTorch would. Each case has a process of its own.
#include <c10/util/ThreadLocalDebugInfo.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>
#include <thread>

#include "runtime.h"

namespace caching = c10::cuda::CUDACachingAllocator;
using at::cuda::CUDAGraph;
using c10::DataPtr;
using c10::cuda::CUDAStream;
using c10::cuda::getStreamFromPool;
using c10::cuda::setCurrentCUDAStream;

constexpr int64_t MiB = 1 << 20;

#define EXPECT(condition) expect(condition, #condition, __LINE__)
#define RAISES(Kind, call, words) EXPECT(raises<c10::Kind>([&] { call; }, words))
#define CASE(name) extern "C" void case_##name()

static void expect(bool passed, const char *what, int line) {
    if (passed) return;
    fprintf(stderr, "cases.cpp:%d: %s\n", line, what);
    _exit(1);
}

template <typename Kind, typename Call> static bool raises(Call call, const char *words) {
    try {
        call();
    } catch (const Kind &error) {
        if (strstr(error.what_without_backtrace(), words)) return true;
        fprintf(stderr, "%s\n", error.what_without_backtrace());
    }
    return false;
}

static DataPtr take(size_t size) { return c10::GetAllocator(c10::kCUDA)->allocate(size); }
static auto allocated() { return caching::getDeviceStats(0).allocated_bytes[0]; }
static auto reserved() { return caching::getDeviceStats(0).reserved_bytes[0]; }

static void fill(const DataPtr &block, uint8_t value) {
    EXPECT(!driver("cuMemsetD8Async", 3020, block.get(), value, size_t(256), c10::cuda::getCurrentCUDAStream().stream()));
}

// The stand-in's memory is the CPU's.
static uint8_t first_byte(const DataPtr &block) {
    EXPECT(!driver("cuCtxSynchronize", 2000));
    return *static_cast<uint8_t *>(block.get());
}

// The tests install with a limit of 256 MiB.

CASE(statistics) {
    EXPECT(caching::name() == "gpumem" && allocated().current == 0 && !take(0));
    DataPtr small = take(1000), large = take(64 * MiB);
    EXPECT(reinterpret_cast<uintptr_t>(large.get()) % 512 == 0 && large.device() == c10::Device("cuda:0"));
    EXPECT(allocated().current == 64 * MiB + 1024 && caching::snapshot().segments.size() == 2);
    size_t size = 0;
    EXPECT(caching::getBaseAllocation(static_cast<char *>(small.get()) + 999, &size) == small.get() && size == 1024);
    large.clear();
    caching::emptyCache();
    EXPECT(allocated().current == 1024 && allocated().peak == 64 * MiB + 1024 && allocated().freed == 64 * MiB);
    EXPECT(reserved().current < 64 * MiB && reserved().peak > 64 * MiB);
    caching::resetPeakStats(0);
    EXPECT(allocated().peak == 1024 && allocated().freed == 64 * MiB);
    caching::resetAccumulatedStats(0);
    EXPECT(allocated().freed == 0);
}

CASE(profiler) {
    struct Profiler : c10::MemoryReportingInfoBase {
        void reportMemoryUsage(void *, int64_t size, size_t total, size_t, c10::Device) override { seen.emplace_back(size, total); }
        bool memoryProfilingEnabled() const override { return true; }
        std::vector<std::pair<int64_t, size_t>> seen;
    };
    auto profiler = std::make_shared<Profiler>();
    c10::DebugInfoGuard on(c10::DebugInfoKind::PROFILER_STATE, profiler);
    take(MiB);
    EXPECT((profiler->seen == decltype(profiler->seen){{MiB, MiB}, {-MiB, 0}}));
}

CASE(limits) {
    std::vector<size_t> observed;
    caching::attachOutOfMemoryObserver([&](int64_t, size_t size, size_t limit, size_t) { observed = {size, limit}; });
    DataPtr held = take(200 * MiB);
    size_t largest = 0;
    caching::cacheInfo(0, &largest);
    EXPECT(largest == 56 * MiB && take(largest));
    RAISES(OutOfMemoryError, take(100 * MiB), "CUDA out of memory. gpumem: ");
    EXPECT((observed == std::vector<size_t>{100 * MiB, 256 * MiB}) && caching::getDeviceStats(0).num_ooms == 1);
    RAISES(OutOfMemoryError, take(SIZE_MAX), "CUDA out of memory");
    held.clear();
    caching::emptyCache();
    caching::setMemoryFraction(1.0 / 256, 0); // of 16 GiB
    RAISES(OutOfMemoryError, take(65 * MiB), "64.0 MiB");
    caching::setMemoryFraction(1, 0);
    EXPECT(bool(take(256 * MiB)));
    RAISES(OutOfMemoryError, take(257 * MiB), "256.0 MiB");
}

CASE(bad_input) {
    int other = 0;
    RAISES(Error, caching::raw_delete(&other), "invalid device pointer");
    void *raw = caching::raw_alloc(100);
    caching::raw_delete(raw);
    RAISES(Error, caching::raw_delete(raw), "invalid device pointer");
    caching::recordStream(DataPtr(&other, c10::Device("cuda:0")), getStreamFromPool());
    RAISES(Error, caching::raw_alloc_with_stream(100, reinterpret_cast<cudaStream_t>(0x1230)), "not a stream");
    RAISES(Error, caching::setMemoryFraction(2, 0), "not from 0 to 1");
    RAISES(Error, caching::setMemoryFraction(1, 5), "cuda:5");
    RAISES(Error, caching::getDeviceStats(-1), "not the number of a GPU");
    RAISES(Error, caching::getCheckpointState(0, {0, 9}), "no private pool");
    RAISES(Error, caching::setCheckpointPoolState(0, nullptr), "not one of its checkpoints");
    RAISES(Error, caching::shareIpcHandle(take(1).get()), "send tensor.cpu()");
    RAISES(Error, caching::allocateWithAddress(1, &other), "chosen address");
    RAISES(Error, caching::recordHistory(true, nullptr, 0, {}, false, {}), "GPUMEM_TRACE");
    RAISES(Error, caching::createOrIncrefPool(0, {0, 1}, {caching::get(), [](auto *) {}}), "allocator of its own");
    RAISES(Error, caching::attachAllocatorTraceTracker({}), "unset TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK");

    struct Warnings : c10::WarningHandler {
        void process(const c10::Warning &warning) override { seen.push_back(warning.msg()); }
        std::vector<std::string> seen;
    } warnings;
    c10::WarningUtils::WarningHandlerGuard listening(&warnings);
    caching::setUseOnOOM(0, {0, 1}, false);
    EXPECT(warnings.seen.empty());
    caching::setUseOnOOM(0, {0, 1}, true);
    EXPECT(warnings.seen.size() == 1 && strstr(warnings.seen[0].c_str(), "use_on_oom has no effect"));
    EXPECT(allocated().current == 0);
}

// A stalled stream has yet to read a block when that is freed. The limit then leaves another thread no other memory.
static void read_late(CUDAStream reader, void (*announce)(const DataPtr &, CUDAStream)) {
    CUDAStream owner = getStreamFromPool();
    setCurrentCUDAStream(owner);
    DataPtr gate = take(256), copy = take(256), source = take(200 * MiB);
    fill(gate, 0), fill(source, 1);
    EXPECT(!driver("cuStreamWaitValue32", 11070, reader.stream(), gate.get(), 1, 0));
    EXPECT(!caching::memcpyAsync(copy.get(), 0, source.get(), 0, 256, reader.stream(), false));
    announce(source, reader);
    setCurrentCUDAStream(owner);
    source.clear();
    std::thread other([] { setCurrentCUDAStream(getStreamFromPool()), fill(take(200 * MiB), 2); });
    usleep(300'000); // time for it to go wrong
    __atomic_store_n(static_cast<uint32_t *>(gate.get()), 1, __ATOMIC_SEQ_CST);
    other.join();
    EXPECT(first_byte(copy) == 1);
}

static void allocate_on(const DataPtr &, CUDAStream reader) { setCurrentCUDAStream(reader), take(1); }

CASE(recorded_stream) { read_late(getStreamFromPool(), caching::recordStream); }
CASE(linked_stream) { read_late(getStreamFromPool(), allocate_on); }
CASE(external_stream) { read_late(c10::cuda::getStreamFromExternal(getStreamFromPool().stream(), 0), allocate_on); }
extern "C" void unseen_stream() { read_late(getStreamFromPool(), [](const DataPtr &, CUDAStream) {}); }

CASE(streams_share_finished_memory) {
    for (int i = 0; i < 8; i++) std::thread([] { setCurrentCUDAStream(getStreamFromPool()), fill(take(32 * MiB), 1); }).join();
    EXPECT(reserved().peak <= 96 * MiB);
}

CASE(graphs) {
    setCurrentCUDAStream(getStreamFromPool());
    CUDAGraph first, second;
    c10::MempoolId_t pool{0, 1};
    first.capture_begin(pool, cudaStreamCaptureModeGlobal);
    DataPtr output = take(MiB);
    fill(output, 5);
    void *scratch = take(64 * MiB).get();
    std::thread([] { take(MiB); }).join();
    caching::emptyCache();
    first.capture_end();
    EXPECT(caching::checkPoolLiveAllocations(0, pool, {output.get()}) && !caching::checkPoolLiveAllocations(0, pool, {scratch}));
    EXPECT(take(64 * MiB).get() != scratch);
    auto checkpoint = caching::getCheckpointState(0, pool);

    second.capture_begin(pool, cudaStreamCaptureModeGlobal);
    DataPtr later = take(64 * MiB);
    second.capture_end();
    EXPECT(later.get() == scratch && caching::getPoolUseCount(0, pool) == 2 && caching::snapshot(pool).segments.size() == 2);

    void *address = output.get();
    output.clear();
    auto delta = caching::setCheckpointPoolState(0, checkpoint);
    EXPECT(delta.ptrs_freed == std::vector{later.release_context()} && delta.dataptrs_allocd.size() == 1);
    output = std::move(delta.dataptrs_allocd[0]);
    EXPECT(output.get() == address && output.get_deleter() == caching::get()->raw_deleter());
    EXPECT(!driver("cuGraphLaunch", 10000, first.executable, first.stream));

    caching::releasePool(0, pool), caching::releasePool(0, pool);
    caching::emptyCache();
    EXPECT(first_byte(output) == 5 && reserved().current < 16 * MiB);
}

CASE(failed_capture) {
    take(200 * MiB);
    setCurrentCUDAStream(getStreamFromPool());
    CUDAGraph graph;
    graph.capture_begin({1, 0}, cudaStreamCaptureModeGlobal);
    EXPECT(driver("cuCtxSynchronize", 2000) != cudaSuccess);
    RAISES(Error, graph.capture_end(), "CUDA error");
    caching::emptyCache();
    EXPECT(reserved().current < 16 * MiB);
}

CASE(routing_interrupted_in_a_capture) {
    setCurrentCUDAStream(getStreamFromPool());
    CUDAGraph graph;
    graph.capture_begin({1, 0}, cudaStreamCaptureModeGlobal);
    take(64 * MiB);
    caching::endAllocateToPool(0, graph.pool);
    caching::emptyCache(); // Waiting for the device would break the capture.
    caching::beginAllocateToPool(0, graph.pool, [](cudaStream_t) { return true; });
    graph.capture_end();
    caching::releasePool(0, graph.pool), caching::releasePool(0, graph.pool);
    caching::emptyCache();
    EXPECT(reserved().current < 16 * MiB);
}

CASE(mem_pool) {
    c10::MempoolId_t outer{0, 1}, inner{0, 2};
    auto always = [](cudaStream_t) { return true; };
    caching::createOrIncrefPool(0, outer);
    caching::beginAllocateToPool(0, outer, always);
    RAISES(Error, caching::beginAllocateToPool(0, outer, always), "already recording");
    caching::beginAllocateToPool(0, inner, always);
    DataPtr first = take(MiB);
    caching::endAllocateToPool(0, inner);
    caching::emptyCache(); // This routing has no capture, and yet is not stale.
    DataPtr second = take(MiB);
    EXPECT(caching::checkPoolLiveAllocations(0, inner, {first.get()}) && caching::checkPoolLiveAllocations(0, outer, {second.get()}));
    EXPECT(caching::getPoolUseCount(0, outer) == 2);
}

CASE(peers) {
    driver("standin_set", 0, "gpus", 2L);
    DataPtr earlier = take(MiB);
    cudaSetDevice(1);
    DataPtr copy = take(4 * MiB);
    EXPECT(copy.device().index() == 1 && caching::getDeviceStats(1).allocated_bytes[0].current == 4 * MiB);
    RAISES(Error, caching::recordStream(earlier, getStreamFromPool()), "a stream of cuda:1");
    caching::enablePeerAccess(1, 0);
    cudaSetDevice(0);
    DataPtr later = take(64 * MiB);
    for (char *address : {static_cast<char *>(earlier.get()), static_cast<char *>(later.get()) + 63 * MiB}) {
        uint64_t access = 0, read_and_write = 3;
        int second_gpu[] = {1, 1};
        EXPECT(!driver("cuMemGetAccess", 10020, &access, second_gpu, address) && access == read_and_write);
    }
}

CASE(fork_and_exit) {
    static DataPtr until_exit = take(MiB);
    std::thread([] {
        static thread_local DataPtr until_the_thread_ends;
        c10::cuda::getCurrentCUDAStream();
        until_the_thread_ends = take(MiB);
    }).join();
    EXPECT(allocated().current == MiB);
    CUDAStream unheard_of = getStreamFromPool();
    if (fork() == 0) {
        setCurrentCUDAStream(unheard_of);
        until_exit.clear();
        caching::emptyCache();
        RAISES(Error, take(1), "forked child");
        _exit(0);
    }
    int status;
    EXPECT(wait(&status) > 0 && status == 0);
    exit(0);
}

// For the cases in Python.

extern "C" bool allocate(unsigned size) { return caching::raw_alloc(size); }
extern "C" void allocate_and_free(unsigned size) { take(size); }

// It leaves a workspace, a graph's seed, a tensor of the workspace's size, and 3 MiB in the graph from another thread.
extern "C" void run_a_model() {
    at::cuda::getCurrentCUDABlasHandle();
    at::cuda::kept.release_context();
    at::cuda::resize(32 * MiB);
    setCurrentCUDAStream(getStreamFromPool());
    static CUDAGraph graph;
    graph.capture_begin({1, 0}, cudaStreamCaptureModeGlobal);
    std::thread([stream = c10::cuda::getCurrentCUDAStream()] { setCurrentCUDAStream(stream), allocate(3 * MiB); }).join();
    graph.capture_end();
}
