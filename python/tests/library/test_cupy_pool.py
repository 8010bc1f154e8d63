"""gpumem.cupy below the level of arrays. These run on CuPy with a GPU, and on mock/cupy.py with the stand-in driver."""

import gc
import pickle
import threading

import cupy
import gpumem
import numpy as np
import pytest
from models import MIB, run, write_rows

GLOBAL_MODE = 0


@pytest.fixture(autouse=True)
def pool():
    gpumem.cupy.install()
    gpumem.cupy.pool().trim()
    yield gpumem.cupy.pool()
    gpumem.set_limit(None)
    gc.collect()


def filled(value, size=MIB):
    memory = cupy.cuda.alloc(size)
    memory.memset_async(value, size)
    return memory


def contents(memory):
    array = np.empty(memory.mem.size, "u1")
    memory.copy_to_host(array.ctypes.data, array.size)
    return set(np.unique(array).tolist())


def overlap(a, b, size=MIB):
    return abs(a - b) < size


def test_blocks_are_the_pools(pool):
    blocks = [cupy.cuda.alloc(size) for size in (0, 1, 300, 513)]
    assert (pool.name, blocks[0].ptr, {block.ptr % 512 for block in blocks}) == ("cupy", 0, {0})
    assert pool.stats().in_use == 2048 and gpumem.cupy.pool(f"cuda:{cupy.cuda.runtime.getDevice()}") is pool
    blocks.append(blocks)
    del blocks
    gc.collect()
    assert pool.stats().in_use == 0


def test_running_out():
    gpumem.cupy.install(limit="64MiB")
    gpumem.cupy.install()  # which leaves the limit alone
    held = [cupy.cuda.alloc(40 * MIB)]
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError, match=r'"cupy".*64') as caught:
        cupy.cuda.alloc(40 * MIB)
    assert isinstance(caught.value, gpumem.OutOfMemoryError)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    with pytest.raises(ValueError, match="size"):
        cupy.cuda.alloc(1 << 64)
    held.append(held)  # Only the garbage collector frees it.
    del held
    assert cupy.cuda.alloc(40 * MIB).ptr


def test_shares_the_limit_with_load(tmp_path):
    gpumem.set_limit("64MiB")
    path = write_rows(tmp_path / "x.safetensors", 1, 40 * MIB)
    cupy.cuda.alloc(40 * MIB)
    weights = gpumem.load(path)
    with pytest.raises(gpumem.cupy.OutOfMemoryError):
        cupy.cuda.alloc(40 * MIB)
    del weights
    assert cupy.cuda.alloc(40 * MIB).ptr


def test_freed_memory_serves_only_its_stream():
    addresses = []
    for stream in [cupy.cuda.Stream(), cupy.cuda.Stream.null, cupy.cuda.Stream(non_blocking=True)] * 2:
        with stream:
            addresses.append(filled(1, 8 * MIB).ptr)
        stream.synchronize()
    assert addresses[:3] == addresses[3:]
    assert not any(overlap(addresses[i], addresses[i - 1], 8 * MIB) for i in range(3))


def test_streams_come_and_go_under_a_limit(pool):
    gpumem.set_limit("64MiB")
    kept = []
    for value in range(150):
        with cupy.cuda.Stream():
            kept.append(filled(value, 512))
            filled(255, 4 * MIB)
    pool.trim()
    assert [contents(memory) for memory in kept] == [{value} for value in range(150)]


def test_threads(pool):
    results = {}

    def work(value):
        with cupy.cuda.Stream(non_blocking=True) as stream:
            for _ in range(50):
                last = filled(value)
            stream.synchronize()
        results[value] = last

    threads = [threading.Thread(target=work, args=[value]) for value in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert {value: contents(memory) for value, memory in results.items()} == {value: {value} for value in range(4)}


def test_the_per_thread_stream_is_refused(monkeypatch):
    with cupy.cuda.Stream.ptds, pytest.raises(gpumem.Error, match="per-thread default stream"):
        cupy.cuda.alloc(1)
    monkeypatch.setenv("CUPY_CUDA_PER_THREAD_DEFAULT_STREAM", "1")
    with pytest.raises(gpumem.Error, match="per-thread default stream"):
        gpumem.cupy.install()


def copy_by_way_of_scratch(source):
    """Return the copy, and the address of the scratch memory, which has been freed."""
    scratch, result = cupy.cuda.alloc(MIB), cupy.cuda.alloc(MIB)
    scratch.copy_from_device_async(source, MIB)
    result.copy_from_device_async(scratch, MIB)
    return result, scratch.ptr


@pytest.mark.parametrize("mode", [None, GLOBAL_MODE])
@pytest.mark.parametrize("non_blocking", [False, True])
def test_a_graph_keeps_its_memory_while_it_lives(pool, non_blocking, mode):
    filled(3)  # leaves memory that was freed on the default stream
    with cupy.cuda.Stream(non_blocking=non_blocking) as stream:
        source, dropped = filled(7), filled(8)
        stream.begin_capture(mode)
        del dropped
        result, scratch = copy_by_way_of_scratch(source)
        with pytest.raises(gpumem.BusyError):
            pool.trim()
        graph = stream.end_capture()
        stream.begin_capture(mode)
        other_scratch = filled(9).ptr
        other = stream.end_capture()
        pool.trim()
        arrays = [filled(1) for _ in range(8)]
        graph.launch(stream)
        other.launch(stream)
        stream.synchronize()
    assert not any(overlap(scratch, address) for address in [other_scratch, *(array.ptr for array in arrays)])
    assert (contents(result), [contents(array) for array in arrays]) == ({7}, [{1}] * 8)
    del graph, other, arrays, source
    pool.trim()
    assert contents(result) == {7}
    del result
    pool.trim()
    assert pool.stats().reserved == 0


def test_a_fork_of_a_capture_and_the_end_of_another_graph(pool):
    stream, fork = cupy.cuda.Stream(), cupy.cuda.Stream()
    with stream:
        source = filled(7)
        stream.begin_capture()
        kept = filled(1), filled(2, 8 * MIB).ptr
        earlier = stream.end_capture()
        stream.begin_capture()
        del earlier
        fork.wait_event(stream.record())
        with fork:
            result, _ = copy_by_way_of_scratch(source)
        stream.wait_event(fork.record())
        del kept
        graph = stream.end_capture()
    graph.launch(stream)
    stream.synchronize()
    assert contents(result) == {7}
    del graph, result, source
    pool.trim()
    assert pool.stats().reserved == 0


def test_running_out_does_not_break_a_capture():
    gpumem.set_limit("64MiB")
    filled(1, 40 * MIB)
    with cupy.cuda.Stream() as stream:
        stream.begin_capture()
        with pytest.raises(gpumem.cupy.OutOfMemoryError):
            cupy.cuda.alloc(100 * MIB)
        result = filled(5)
        graph = stream.end_capture()
    graph.launch(stream)
    stream.synchronize()
    assert contents(result) == {5}


def test_a_failed_capture_leaves_the_pool_working(pool):
    with pytest.raises(RuntimeError, match="default"):
        cupy.cuda.Stream.null.begin_capture()
    stream, fork = cupy.cuda.Stream(), cupy.cuda.Stream()
    with stream:
        stream.begin_capture()
        fork.wait_event(stream.record())
        with fork:
            filled(1)
        with pytest.raises(RuntimeError):
            stream.end_capture()  # since the fork has not joined
    pool.trim()
    assert pool.stats().reserved == 0


def test_in_a_new_process():
    """The first allocation is in a capture, a limit waits for its GPU, and a fork and the exit find live blocks."""
    script = """
        import cupy, gpumem, os, sys
        gpumem.cupy.install(limit="64MiB")
        with cupy.cuda.Stream() as stream:
            stream.begin_capture()
            live = cupy.cuda.alloc(512)
            live.memset_async(1, 512)
            graph = stream.end_capture()
        inherited = cupy.cuda.alloc(512)
        if os.fork() == 0:
            del inherited
            os._exit(0)
        try:
            cupy.cuda.alloc(100 << 20)
        except MemoryError:
            print(os.wait()[1], "limited")
    """
    assert run(script) == "0 limited\n"


def test_another_librarys_capture_keeps_its_memory_for_good():
    script = """
        import cupy, gpumem
        gpumem.cupy.install()
        with cupy.cuda.Stream(non_blocking=True) as stream:
            cupy.cuda.runtime.streamBeginCapture(stream.ptr, 2)
            cupy.cuda.alloc(1 << 20).memset_async(1, 1 << 20)
            cupy.cuda.runtime.streamEndCapture(stream.ptr)
        gpumem.cupy.pool().trim()
        print(gpumem.cupy.pool().stats().reserved >= 1 << 20)
    """
    assert run(script) == "True\n"
