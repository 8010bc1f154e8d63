"""Tensors on multicast memory and user buffers, and the plain collectives."""

import gpumem
import torch
from kit import raises, scenario
from tools import expect_all, replayer, total


@scenario()
def any_shape_type_and_offset(group):
    memory = group.multicast("4KiB")
    whole = memory.tensor(4096, torch.uint8)
    expect_all(group, whole, 0)
    whole.copy_(torch.arange(4096) % 251)
    for dtype in (torch.int8, torch.bfloat16, torch.float8_e4m3fn, torch.float4_e2m1fn_x2, torch.complex128):
        for shape, offset in (((), 7), ((3, 5), 1), ((1,) * 9 + (2,), 0), ((1,), 4096 // dtype.itemsize - 1)):
            x = memory.tensor(shape, dtype, offset)
            assert (x.shape, x.dtype, x.device, x.is_contiguous()) == (shape, dtype, group.device, True)
            assert torch.equal(x.view(-1).view(torch.uint8), whole[offset * dtype.itemsize :][: x.nbytes])
    assert memory.tensor((2, 0), torch.float32, 1024).shape == (2, 0)
    with torch.inference_mode():
        memory.tensor(1, torch.int32, rank=group.size - 1)
    assert not memory.tensor(1, torch.int32, rank=group.size - 1).is_inference()
    if "path switch" in memory.describe():
        assert memory.multicast_tensor(4, torch.float32, 2).data_ptr() % 16 == 8
    else:
        with raises(gpumem.Error, "no multicast address"):
            memory.multicast_tensor(4, torch.float32)


@scenario()
def peers_signals_and_barriers(group):
    memory = group.multicast(1024)
    after, before = (group.rank + 1) % group.size, (group.rank - 1) % group.size
    value, got = (torch.zeros(2, dtype=torch.int32, device=group.device) for _ in range(2))

    def step():
        memory.tensor(2, torch.int32, 3, rank=after).copy_(value)
        memory.signal(after)
        memory.wait(before)
        got.copy_(memory.tensor(2, torch.int32, 3))
        memory.barrier()

    replay = replayer(group, step)
    for turn, call in enumerate((replay, step, replay, replay)):
        value.fill_(10 * turn + group.rank + 1)
        call()
        expect_all(group, got, 10 * turn + before + 1)


@scenario()
def collectives(group):
    memory, pool = group.multicast("4MiB"), group.user_buffers("4MiB")
    for dtype, count in ((torch.float32, 1), (torch.float16, 1001), (torch.bfloat16, 300_000)):
        shape = (group.size, count)
        buffer = pool.acquire(shape, dtype)
        check_collectives(group, memory, memory.tensor(shape, dtype, 3))
        check_collectives(group, pool, buffer)
        pool.release(buffer)
    memory.all_reduce(memory.tensor(0, torch.float32))
    empty = pool.acquire((0, 8), torch.float16)
    pool.all_reduce(empty)
    pool.all_gather(empty)
    pool.all_reduce_norm(empty, empty, empty.new_ones(8), epsilon=1e-5)
    pool.release(empty)
    assert pool.describe().startswith("0 of")


def check_collectives(group, owner, x):
    base = torch.randint(8, x.shape).to(group.device, x.dtype)
    mine, summed, copied = (torch.empty_like(x) for _ in range(3))

    def step():
        owner.all_reduce(x.copy_(mine))
        summed.copy_(x)
        owner.broadcast(x.copy_(mine), group.size - 1)
        copied.copy_(x)
        owner.all_gather(x.copy_(mine))

    replay = replayer(group, step)
    for turn, call in enumerate((step, replay, replay, step, replay)):
        mine.copy_(base + (turn + group.rank + 1))
        call()
        expect_all(group, summed - base * group.size, turn * group.size + total(group))
        expect_all(group, copied - base, turn + group.size)
        for rank in range(group.size):
            expect_all(group, x[rank] - base[rank], turn + rank + 1)


@scenario()
def buffers_grow_and_are_reused(group):
    pool = group.user_buffers(1000, min_slots=1, max_slots=3)
    buffers = [pool.acquire((5, 50), torch.float32).fill_((group.rank + 1) * n) for n in range(3)]
    assert "3 of 3 slots in use" in pool.describe()
    with raises(gpumem.OutOfMemoryError, "3"):
        pool.acquire(1, torch.uint8)
    for n, buffer in enumerate(buffers):
        pool.all_reduce(buffer[1:])
        expect_all(group, buffer[1:], total(group) * n)
        expect_all(group, buffer[0], (group.rank + 1) * n)
    pool.release(buffers[1][2:].T)
    again = pool.acquire((), torch.int64)
    assert again.data_ptr() == buffers[1].data_ptr()
