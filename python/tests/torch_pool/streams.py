"""A block is not reused while a stalled stream has yet to read it."""

import ctypes

import torch
from kit import MIB, block, expect_same, on_new_thread, scenario

SIZE = 64 * MIB
STALL = 2_000_000_000  # cycles, so about a second


def read_late(source, copy, stream):
    """Returns an event that follows the read."""
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(STALL)
        copy.copy_(source[: len(copy)])
        return stream.record_event()


def start():
    """Returns a place for the late read. Loading a kernel may wait for the device, so each runs once now."""
    torch.cuda._sleep(1)
    return block(4096).fill_(0)


def overwrite_on_a_third_stream():
    def overwrite():
        with torch.cuda.stream(torch.cuda.Stream()):
            return block(SIZE).fill_(2)

    return on_new_thread(overwrite)


def check_late_read(copy):
    torch.cuda.synchronize()
    expect_same(copy, torch.ones(len(copy), dtype=torch.uint8))


@scenario()
def record_stream():
    copy, side = start(), torch.cuda.Stream()
    source = block(SIZE).fill_(1)
    address, read = source.data_ptr(), read_late(source, copy, side)
    source.record_stream(side)
    del source
    assert not read.query(), "the stall was too short to show anything"
    assert block(SIZE).fill_(2).data_ptr() != address or read.query()
    check_late_read(copy)


def free_first_and_wait_later(second):
    """As FSDP does, with no record_stream. The limit leaves the third stream no other memory, so it has to wait."""
    copy, first = start(), torch.cuda.Stream()
    with torch.cuda.stream(second):
        block(1)
    with torch.cuda.stream(first):
        source = block(SIZE).fill_(1)
        read = read_late(source, copy, second)
        del source
        assert not read.query(), "the stall was too short to show anything"
        overwrite_on_a_third_stream()
        first.wait_event(read)
    check_late_read(copy)


@scenario(limit="100MiB")
def second_stream_without_record_stream():
    free_first_and_wait_later(torch.cuda.Stream())


@scenario(limit="100MiB")
def external_second_stream():
    torch.cuda.synchronize()  # which makes the context current
    driver, handle, non_blocking = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), 1
    assert driver.cuStreamCreate(ctypes.byref(handle), non_blocking) == 0
    free_first_and_wait_later(torch.cuda.ExternalStream(handle.value))
    assert driver.cuStreamDestroy_v2(handle) == 0
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 0


@scenario(limit="100MiB", share_streams=False)
def unseen_second_stream_with_no_sharing():
    """The second stream allocates and frees nothing, so only PyTorch's own rule covers it."""
    copy, source = start(), block(SIZE).fill_(1)
    read = read_late(source, copy, torch.cuda.Stream())
    del source
    assert not read.query(), "the stall was too short to show anything"
    overwrite_on_a_third_stream()
    check_late_read(copy)


@scenario()
def streams_share_finished_memory():
    for _ in range(8):
        overwrite_on_a_third_stream()
        torch.cuda.synchronize()
    assert torch.cuda.max_memory_reserved() <= 3 * SIZE
