"""The rules of a capture. The graphs hold only gpumem's work, so the stand-in driver runs these too."""

import time
from concurrent.futures import ThreadPoolExecutor

import gpumem
import torch
from kit import raises, scenario
from tools import expect_all, replayer, total


def check_sum(group, x, call, factor=1):
    x.fill_(factor * (group.rank + 1))
    call()
    expect_all(group, x, factor * total(group))


def capture_sum(group, pool):
    """Returns the buffer that the graph acquired, summed and released, and its replay."""
    used = []

    def step():
        used.append(pool.acquire(100, torch.float32))
        pool.all_reduce(used[0])
        pool.release(used[0])

    replay = replayer(group, step)
    return used[0], replay


@scenario()
def each_graph_has_its_own_slots(group):
    pool = group.user_buffers(400, min_slots=2)
    warm = pool.acquire(100, torch.float32)
    check_sum(group, warm, lambda: pool.all_reduce(warm))
    pool.release(warm)
    graphs = [capture_sum(group, pool) for _ in range(2)]
    outside = pool.acquire(100, torch.float32)  # The pool has to grow for it.
    calls = [*graphs, (outside, lambda: pool.all_reduce(outside))]
    assert len({x.data_ptr() for x, _ in calls}) == 3
    for turn in range(9):
        check_sum(group, *calls[turn % 3], factor=turn + 1)


@scenario()
def graphs_can_share_slots(group):
    pool = group.user_buffers(400, min_slots=1, max_slots=1, share_between_graphs=True)
    graphs = [capture_sum(group, pool) for _ in range(3)]
    for turn in range(6):
        check_sum(group, *graphs[turn % 3], factor=turn + 1)


@scenario()
def a_buffer_outlasts_its_capture(group):
    pool, results = group.user_buffers(400, min_slots=1), []

    def step():
        results.append(pool.acquire(100, torch.float32))
        pool.all_reduce(results[0])

    replay = replayer(group, step)
    check_sum(group, results[0], replay)
    check_sum(group, results[0], lambda: pool.all_reduce(results[0]), factor=2)
    pool.release(results[0])
    grown = pool.acquire(100, torch.float32)
    assert grown.data_ptr() != results[0].data_ptr()
    check_sum(group, grown, replayer(group, lambda: pool.all_reduce(grown)))


@scenario()
def a_refusal_spares_the_capture(group):
    pool, memory = group.user_buffers(400, min_slots=1), group.multicast(400)
    x = pool.acquire(100, torch.float32)

    def step():
        with raises(gpumem.Error, "cannot grow"):
            pool.acquire(1, torch.float32)
        with raises(ValueError, "acquired before this capture"):
            pool.release(x)
        with raises(ValueError, "does not lie inside"):
            memory.all_reduce(x)
        for waits in (lambda: group.multicast(1), lambda: group.user_buffers(1), memory.close, group.close):
            with raises(gpumem.BusyError, "inside a graph capture"):
                waits()
        pool.all_reduce(x)

    check_sum(group, x, replayer(group, step))
    pool.release(x)


@scenario()
def a_close_ends_beside_a_later_capture(group):
    """Rank 0 begins its capture while another of its threads waits in close for the others."""
    closed, kept = group.multicast(400), group.multicast(400)
    x, y = closed.tensor(100, torch.float32), kept.tensor(100, torch.float32)
    check_sum(group, x, lambda: closed.all_reduce(x))
    x = None
    with ThreadPoolExecutor(1) as beside:
        time.sleep(2 if group.rank else 0)
        closing = beside.submit(closed.close)
        if group.rank:
            closing.result()
        time.sleep(1)
        replay = replayer(group, lambda: (closing.result(20), kept.all_reduce(y)))
    check_sum(group, y, replay)
