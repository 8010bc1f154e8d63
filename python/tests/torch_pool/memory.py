"""Statistics, limits and running out."""

import torch
from gpumem._pools import set_limit
from kit import MIB, block, expect_same, raises, scenario


@scenario()
def statistics():
    assert torch.cuda.memory_allocated() == torch.cuda.memory_reserved() == 0
    small, large = block(1000), block(64 * MIB)
    assert small.data_ptr() % 512 == large.data_ptr() % 512 == 0 and block(0).data_ptr() == 0
    assert torch.cuda.memory_allocated() == torch.accelerator.memory_allocated() == 64 * MIB + 1024
    assert torch.cuda.memory_stats()["requested_bytes.all.current"] == 64 * MIB + 1000
    assert {segment["address"] for segment in torch.cuda.memory_snapshot()} == {small.data_ptr(), large.data_ptr()}
    assert "Allocated memory" in torch.cuda.memory_summary()

    del large
    assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (1024, 64 * MIB + 1024)
    assert torch.cuda.memory_reserved() > 64 * MIB
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < 64 * MIB < torch.cuda.max_memory_reserved()
    torch.cuda.reset_peak_memory_stats()
    assert (torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()) == (1024, torch.cuda.memory_reserved())
    stats = torch.cuda.memory_stats()
    assert (stats["allocation.all.allocated"], stats["allocation.all.freed"]) == (2, 1)
    torch.cuda.reset_accumulated_memory_stats()
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == 0
    del small
    torch.accelerator.empty_cache()
    assert torch.cuda.memory_reserved() == 0

    raw = torch.cuda.caching_allocator_alloc(4096)
    assert torch.cuda.memory_allocated() == 4096
    for wrong in (raw + 512, 0x1230):
        with raises(RuntimeError, "invalid device pointer"):
            torch.cuda.caching_allocator_delete(wrong)
    torch.cuda.caching_allocator_delete(raw)
    assert torch.cuda.memory_allocated() == 0


@scenario()
def profiler():
    block(1)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        block(3 * MIB)
    assert [event.device_memory_usage for event in profile.events()] == [3 * MIB, -3 * MIB]


@scenario(limit="256MiB")
def running_out():
    seen, kept = [], torch.arange(1000.0).cuda()
    torch._C._cuda_attach_out_of_memory_observer(lambda *facts: seen.append(facts))
    held = block(200 * MIB)
    with raises(torch.OutOfMemoryError, "CUDA out of memory.", "gpumem", "256.0 MiB"):
        block(100 * MIB)
    assert [facts[:3] for facts in seen] == [(0, 100 * MIB, 256 * MIB)]
    assert torch.cuda.memory_stats()["num_ooms"] == 1
    for absurd in (1 << 40, 1 << 62):
        with raises(torch.OutOfMemoryError, "CUDA out of memory."):
            block(absurd)
    del held
    block(250 * MIB).fill_(1)
    expect_same(kept, torch.arange(1000.0))


@scenario(limit="512MiB")
def fraction():
    def fits(size):
        torch.cuda.empty_cache()
        try:
            return block(size) is not None
        except torch.OutOfMemoryError:
            return False

    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(128 * MIB / total)
    assert torch.cuda.get_per_process_memory_fraction() == 128 * MIB / total
    assert fits(120 * MIB) and not fits(130 * MIB)
    for share in (0.5, 1.0):
        torch.cuda.set_per_process_memory_fraction(share)
        assert fits(500 * MIB) and not fits(520 * MIB)
    torch.cuda.set_per_process_memory_fraction(0.0)
    assert not fits(1)
    set_limit("64MiB", 0)
    torch.cuda.set_per_process_memory_fraction(0.5)
    assert fits(60 * MIB) and not fits(70 * MIB)


@scenario()
def refusals():
    tensor = block(1000)
    with raises(RuntimeError, "torch.multiprocessing", "tensor.cpu()"):
        torch.multiprocessing.reductions.reduce_tensor(tensor)
    with raises(RuntimeError, "GPUMEM_TRACE"):
        torch.cuda.memory._record_memory_history()
    torch.cuda.memory._record_memory_history(None)
    with raises(RuntimeError, "caching cannot be turned off"):
        torch.cuda.caching_allocator_enable(False)
    foreign = torch.cuda.memory.CUDAPluggableAllocator("libc.so.6", "malloc", "free")  # It is never called.
    with raises(RuntimeError, "allocator of its own"):
        torch.cuda.MemPool(foreign.allocator())
    assert block(1000).data_ptr() != tensor.data_ptr()


@scenario()
def copies_between_gpus():
    if torch.cuda.device_count() < 2:
        print("skipped: it needs two GPUs")
        return
    want = torch.arange(float(1 << 22)).view(2048, 2048)
    source, earlier = want.cuda(0), torch.empty(2048, 2048, device="cuda:1")
    assert torch.cuda.memory_allocated(1) == want.nbytes
    expect_same(earlier.copy_(source), want)
    expect_same(earlier.copy_(source.T), want.T)  # A kernel on one GPU writes to the other.
    expect_same(source.to("cuda:1", torch.float64).to("cuda:0", torch.float32), want)
    with raises(RuntimeError, "record_stream", "cuda:1"):
        source.record_stream(torch.cuda.Stream(1))
