"""CuPy's own arrays and kernels in the pool. These need a GPU."""

import gc

import cupy
import gpumem
import numpy as np
import pytest
from models import MIB, run, write_rows


@pytest.fixture(autouse=True)
def pool():
    gpumem.cupy.install()
    yield gpumem.cupy.pool()
    gc.collect()


def compute():
    x = cupy.arange(1 << 16, dtype="f4").reshape(256, 256) % 7
    return cupy.sort((x @ x).ravel()).get(), (x * 2).sum(axis=0).get()


def test_gives_the_results_of_cupys_own_pool(pool):
    ours = compute()
    assert (pool.stats().peak_reserved > 0, cupy.get_default_memory_pool().total_bytes()) == (True, 0)
    with cupy.cuda.using_allocator(cupy.cuda.MemoryPool().malloc):
        theirs = compute()
    assert all(map(np.array_equal, ours, theirs))


def test_a_graph_with_temporaries_replays_among_other_arrays_and_after_a_sleep(pool):
    with cupy.cuda.Stream() as stream:
        x = cupy.ones(MIB, "f4")
        (x + 1) * 2  # compiles the kernels
        stream.begin_capture()
        y = (x + 1) * 2
        graph = stream.end_capture()
        others = [cupy.full(MIB, 9, "f4") for _ in range(4)]
        pool.sleep()
        pool.wake()
        x.fill(3)
        graph.launch(stream)
        assert (y.get() == 8).all()
        assert all((other.get() == 9).all() for other in others)


def test_loaded_tensors(tmp_path):
    array = cupy.from_dlpack(gpumem.load(write_rows(tmp_path / "x.safetensors", 2, MIB))["2"])
    array += 1
    assert (array.get() == 3).all()


def test_installing_late_gets_a_warning():
    script = """
        import cupy, gpumem, warnings
        early = cupy.empty(1)
        gpumem.cupy.install()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            cupy.empty(1)
        print(*(warning.message for warning in caught))
    """
    assert "before the first array" in run(script)
