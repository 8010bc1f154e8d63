// PyTorch's allocator interface. A method with no "override" is not in every version of it, or not with that signature.
#pragma once

#include "blocks.h"

namespace gpumem_torch {

class Allocator final : public caching::CUDAAllocator {
  public:
    std::string name() override { return "gpumem"; }
    void init(int) override { initialized_ = true; }
    bool initialized() override { return initialized_; }

    // Blocks

    c10::DataPtr allocate(size_t size) override {
        Device &device = current_device();
        return owner_of(allocate_block(device, size, ThreadStreams::current(device), __builtin_return_address(0)), device);
    }

    void *raw_alloc(size_t size) override {
        Device &device = current_device();
        return allocate_block(device, size, ThreadStreams::current(device), nullptr);
    }

    void *raw_alloc_with_stream(size_t size, cudaStream_t stream) override {
        Device &device = current_device();
        ThreadStreams::current(device); // so that it is adopted, if it is the current one
        return allocate_block(device, size, stream, nullptr);
    }

    // Python can pass any number here, so a bad one raises.
    void raw_delete(void *ptr) override {
        if (!ptr) return;
        TORCH_CHECK(Device::first_open(), "gpumem: invalid device pointer: ", ptr);
        auto block = sized<gpumem_block>();
        gpumem_status status = lib.find_block(ptr, &block);
        if (status == GPUMEM_UNAVAILABLE) return;
        TORCH_CHECK(status == GPUMEM_OK && block.ptr == ptr, "gpumem: invalid device pointer: ", ptr);
        free_block(ptr);
    }

    c10::DeleterFnPtr raw_deleter() const override { return &free_block; }

    void *getBaseAllocation(void *ptr, size_t *size) override {
        TORCH_CHECK(Device::first_open(), "gpumem: invalid device pointer: ", ptr);
        auto block = sized<gpumem_block>();
        check(lib.find_block(ptr, &block));
        if (size) *size = block.size;
        return block.ptr;
    }

    using CUDAAllocator::recordStream;
    void recordStream(const c10::DataPtr &ptr, c10::cuda::CUDAStream stream) override {
        if (!ptr.get() || ptr.get_deleter() != &free_block) return; // Memory from elsewhere is its owner's to keep.
        TORCH_CHECK(ptr.device() == stream.device(), "gpumem: record_stream cannot take a stream of ", stream.device(),
                    " for a tensor on ", ptr.device(), "; make a stream of the tensor's GPU wait for it, and record that one");
        adopt_unless_external(Device::open(stream.device_index()), stream);
        check(lib.record_stream(ptr.get(), stream.stream()));
    }

    // Limits and statistics. Reading or resetting them opens no GPU.

    void emptyCache(MempoolId_t of_ended_pool) override {
        immortal<GraphPools>().end_stale_routes();
        for (const Device *device : Device::all_open()) {
            gpumem_status status = lib.device_trim(device->handle);
            bool in_destructor = of_ended_pool != MempoolId_t{};
            if (status != GPUMEM_BUSY && status != GPUMEM_UNAVAILABLE && !in_destructor) check(status);
        }
    }

    double getMemoryFraction(Ordinal ordinal) override {
        const Device *device = Device::if_open(ordinal);
        return device ? device->fraction() : 1;
    }

    void setMemoryFraction(double fraction, Ordinal ordinal) override {
        TORCH_CHECK(fraction >= 0 && fraction <= 1, "gpumem: the fraction ", fraction, " is not from 0 to 1");
        Device::open(ordinal).set_fraction(fraction);
    }

    void cacheInfo(Ordinal ordinal, size_t *largest) override {
        const Device &device = Device::open(ordinal);
        *largest = largest_request(device, named_pools[ordinal] ? named_pools[ordinal] : device.default_pool);
    }

    caching::DeviceStats getDeviceStats(Ordinal ordinal) override { return device_stats(Device::if_open(ordinal)); }
    void resetAccumulatedStats(Ordinal ordinal) override { reset_stats(ordinal, GPUMEM_RESET_TOTALS); }
    void resetPeakStats(Ordinal ordinal) override { reset_stats(ordinal, GPUMEM_RESET_PEAKS); }
    caching::SnapshotInfo snapshot(MempoolId_t only) { return take_snapshot(only); }
    caching::SnapshotInfo snapshot(MempoolId_t only, bool) { return take_snapshot(only); }
    std::vector<caching::StreamSegmentSize> getExpandableSegmentSizes(Ordinal) override { return {}; }

    void attachOutOfMemoryObserver(caching::OutOfMemoryObserver observer) override { immortal<OutOfMemory>().attach(std::move(observer)); }

    // Only a setting of PyTorch's own allocator makes such rejections.
    void attachOomRejectionObserver(std::function<void(int64_t, size_t, size_t, size_t)>) {}

    // Graphs and MemPools

    void beginAllocateToPool(Ordinal ordinal, MempoolId_t id, GraphPools::Filter filter) override {
        Device &device = Device::open(ordinal);
        immortal<GraphPools>().begin(device, id, std::move(filter), named_pools[ordinal]);
    }

    void endAllocateToPool(Ordinal ordinal, MempoolId_t id) override { immortal<GraphPools>().end(Device::open(ordinal), id); }

    void releasePool(Ordinal ordinal, MempoolId_t id) override {
        if (Device *device = Device::if_open(ordinal)) immortal<GraphPools>().release(*device, id);
    }

    int getPoolUseCount(Ordinal ordinal, MempoolId_t id) override { return immortal<GraphPools>().references(Device::open(ordinal), id); }

    void createOrIncrefPool(Ordinal ordinal, MempoolId_t id, std::shared_ptr<CUDAAllocator> foreign) {
        createOrIncrefPool(ordinal, id, foreign.get());
    }

    void createOrIncrefPool(Ordinal ordinal, MempoolId_t id, CUDAAllocator *foreign) {
        TORCH_CHECK(!foreign, "gpumem: a MemPool cannot have an allocator of its own; use gpumem.torch.Pool for a limit or for sleep, "
                              "or leave out gpumem.torch.install in this process");
        immortal<GraphPools>().retain(Device::open(ordinal), id);
    }

    void setUseOnOOM(Ordinal ordinal, MempoolId_t id) { setUseOnOOM(ordinal, id, true); }

    void setUseOnOOM(Ordinal, MempoolId_t, bool wanted) {
        if (!wanted) return;
        TORCH_WARN_ONCE("gpumem: use_on_oom has no effect; delete a MemPool to let others have its memory");
    }

    void setNoSplit(Ordinal, MempoolId_t) {} // There are no segments to split.

    bool checkPoolLiveAllocations(Ordinal ordinal, MempoolId_t id, const std::unordered_set<void *> &expected) override {
        Device &device = Device::open(ordinal);
        auto live = device.blocks(immortal<GraphPools>().handle(device, id));
        return live.size() == expected.size() && std::ranges::all_of(live, [&](const auto &block) { return expected.contains(block.ptr); });
    }

    std::shared_ptr<caching::AllocatorState> getCheckpointState(Ordinal ordinal, MempoolId_t id) override {
        Device &device = Device::open(ordinal);
        auto checkpoint = std::make_shared<Checkpoint>();
        checkpoint->graph_pool = immortal<GraphPools>().handle(device, id);
        checkpoint->blocks = device.blocks(checkpoint->graph_pool);
        return checkpoint;
    }

    caching::CheckpointDelta setCheckpointPoolState(Ordinal ordinal, std::shared_ptr<caching::AllocatorState> state) override {
        auto checkpoint = std::dynamic_pointer_cast<Checkpoint>(state);
        TORCH_CHECK(checkpoint, "gpumem: that is not one of its checkpoints");
        const Device &device = Device::open(ordinal);
        caching::CheckpointDelta delta;
        for (const gpumem_block &block : device.blocks(checkpoint->graph_pool)) delta.ptrs_freed.push_back(block.ptr);
        check(lib.graph_pool_restore(checkpoint->graph_pool, checkpoint->blocks.data(), checkpoint->blocks.size()));
        for (const gpumem_block &block : checkpoint->blocks) delta.dataptrs_allocd.push_back(owner_of(block.ptr, device));
        return delta;
    }

    // Copies

    void copy_data(void *to, const void *from, size_t size) const override {
        C10_CUDA_CHECK(cudaMemcpy(to, from, size, cudaMemcpyDeviceToDevice));
    }

    // After this, PyTorch lets the user's kernels read and write the owner's tensors.
    void enablePeerAccess(Ordinal user, Ordinal owner) override {
        gpumem_device memory = Device::open(owner).handle, peer = Device::open(user).handle;
        check(lib.device_allow_peer(memory, peer));
    }

    // Without peer access, only cudaMemcpyPeerAsync carries mapped memory to another GPU.
    cudaError_t memcpyAsync(void *to, int to_gpu, const void *from, int from_gpu, size_t size, cudaStream_t stream, bool peers) override {
        if (peers || to_gpu == from_gpu) return cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream);
        return cudaMemcpyPeerAsync(to, to_gpu, from, from_gpu, size, stream);
    }

    // What cannot work

    caching::ShareableHandle shareIpcHandle(void *) override { refuse_ipc(); }
    std::shared_ptr<void> getIpcDevPtr(std::string) override { refuse_ipc(); }

    bool isHistoryEnabled() override { return false; }
    void recordHistory(bool on, caching::CreateContextFn, size_t, caching::RecordContext, bool) { refuse_history(on); }
    void recordHistory(bool on, caching::CreateContextFn, size_t, caching::RecordContext, bool, const std::vector<std::string> &) {
        refuse_history(on);
    }

    void attachAllocatorTraceTracker(caching::AllocatorTraceTracker) override {
        C10_THROW_ERROR(Error, "gpumem: it has no segments to report to a tracker, so NCCL cannot register them; unset "
                               "TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK, and register no MemPool");
    }

    c10::DataPtr allocateWithAddress(size_t, void *) {
        C10_THROW_ERROR(Error, "gpumem: a storage cannot be put at a chosen address; to give memory back and keep its addresses, "
                               "let a gpumem.torch.Pool sleep");
    }

    bool isEnabled() const override { return true; }
    void enable(bool on) override {
        TORCH_CHECK(on, "gpumem: its caching cannot be turned off; leave out gpumem.torch.install for such a run");
    }

  private:
    struct Checkpoint : caching::AllocatorState {
        gpumem_graph_pool graph_pool = 0;
        std::vector<gpumem_block> blocks;
    };

    static void reset_stats(Ordinal ordinal, uint32_t flags) {
        if (const Device *device = Device::if_open(ordinal)) check(lib.device_reset_stats(device->handle, flags));
    }

    [[noreturn]] static void refuse_ipc() {
        C10_THROW_ERROR(Error, "gpumem: CUDA tensors cannot pass between processes through torch.multiprocessing; send tensor.cpu(), "
                               "use torch.distributed, or share weights with \"gpumem serve\" and gpumem.attach");
    }

    static void refuse_history(bool on) {
        TORCH_CHECK(!on, "gpumem: it keeps no history for PyTorch's snapshots; set GPUMEM_TRACE=run.csv to record every "
                         "allocation, or watch gpumem.serve_page()");
    }

    std::atomic<bool> initialized_ = false;
};

} // namespace gpumem_torch
