"""Several streams, on a GPU."""

import torch
from kit import scenario
from tools import expect_all, total


@scenario()
def a_buffer_follows_its_last_stream(group):
    pool, side = group.user_buffers(1024, min_slots=1), torch.cuda.Stream()
    for stream in (side, torch.cuda.ExternalStream(torch.cuda.Stream().cuda_stream)):
        with torch.cuda.stream(stream):
            first = pool.acquire(256, torch.float32)
            torch.cuda._sleep(50_000_000)
            pool.all_reduce(first.fill_(group.rank + 1))
            kept = first.clone()
            pool.release(first)
        second = pool.acquire(256, torch.float32).fill_(-1)
        assert second.data_ptr() == first.data_ptr()
        expect_all(group, kept, total(group))
        expect_all(group, second, -1)
        pool.release(second)
