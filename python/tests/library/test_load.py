import contextlib
import gc
import hashlib
import os
import re
import sys
import threading
import time
import types
import urllib.request
import warnings

import gpumem
import numpy as np
import pytest
from gpumem import _abi, _library, _load, _pools
from models import BAD, CASES, DEVICE, EXPECTED, GOOD, MIB, run, write, write_rows
from rig import consume, delete, eventually, values

on_host = pytest.mark.skipif(DEVICE != "host", reason="needs the host device")
on_gpu = pytest.mark.skipif(DEVICE == "host", reason="needs CUDA")


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("rows") / "rows.safetensors", 4, 32 * MIB)


@pytest.fixture
def pools(monkeypatch):
    """The pools of the test's loads."""
    made, create = [], _load._LoadPool

    def record(*arguments):
        made.append(create(*arguments))
        return made[-1]

    monkeypatch.setattr(_load, "_LoadPool", record)
    yield made
    gc.collect()
    eventually(lambda: all(map(closed, made)))


def closed(pool):
    return pool._handle == 0


def resident():
    with open("/proc/self/statm") as status:
        return int(status.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.parametrize("case", GOOD)
def test_gives_each_tensors_bytes(case, pools):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        weights = gpumem.load(CASES / case)
    assert (list(weights), weights.device) == (sorted(EXPECTED[case]), DEVICE)
    for name, want in EXPECTED[case].items():
        tensor = weights[name]
        assert (tensor.name, list(tensor.shape), tensor.device, tensor.writable) == (name, want["shape"], DEVICE, True)
        assert hashlib.sha256(bytes(values(tensor.as_bytes()))).hexdigest() == want["sha256"]


def test_types_names_and_metadata(tmp_path):
    name = 'é"\n\0😀'
    tensors = {name: ("F32", [2, 1], np.float32([1.5, -2]).tobytes()), "other": ("BF16", [], b"12")}
    path = write(tmp_path / "ü\n.safetensors", tensors)
    weights = gpumem.load(str(path), "cpu" if DEVICE == "host" else int(DEVICE[5:]))
    assert (values(weights[name]), weights["other"].dtype, weights.metadata) == ([[1.5], [-2]], "bfloat16", {})
    assert consume(weights[name]).flags == 0
    assert list(gpumem.load(path, names=[name, "other", name])) == [name, "other"]
    assert (list(gpumem.load(path, names="other")), gpumem.load(path, names=[])) == (["other"], {})
    assert gpumem.load(CASES / "metadata.safetensors").metadata["format"] == "pt"
    assert gpumem.load(write(tmp_path / "none.safetensors", {})) == {}


def test_cuda_is_pytorchs_current_gpu(monkeypatch):
    cuda = types.SimpleNamespace(is_initialized=lambda: True, current_device=lambda: 99)
    monkeypatch.setitem(sys.modules, "torch", types.SimpleNamespace(cuda=cuda))
    with pytest.raises(gpumem.Error, match="open cuda:99"):
        gpumem.load(CASES / "sharded", "cuda")


def test_variants(tmp_path):
    write(tmp_path / "model.safetensors", {"x": ("U8", [1], b"\1")})
    write(tmp_path / "model.fp16.safetensors", {"x": ("U8", [1], b"\2")})
    assert [values(gpumem.load(tmp_path, variant=variant)["x"]) for variant in (None, "fp16")] == [[1], [2]]
    with pytest.raises((gpumem.Error, FileNotFoundError), match="bf16"):
        gpumem.load(tmp_path, variant="bf16")


def test_a_part_of_a_model_gets_a_warning():
    with pytest.warns(UserWarning, match="only part of a model") as caught:
        gpumem.load(CASES / "sharded/model-00001-of-00002.safetensors")
    assert caught[0].filename == __file__


@pytest.mark.parametrize("case", BAD)
def test_bad_files(case):
    with pytest.raises(gpumem.Error, match=re.escape(case)):
        gpumem.load(CASES / case)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"path": CASES / "absent"}, FileNotFoundError, "absent"),
        ({"path": "a\0b"}, ValueError, "holds a NUL"),
        ({"path": None}, TypeError, "NoneType"),
        ({"names": ["w", "v"]}, gpumem.NotFoundError, "no tensor named 'v'"),
        ({"names": [1]}, TypeError, "name is a str"),
        ({"device": "tpu"}, gpumem.Error, "tpu"),
        ({"device": 99}, gpumem.Error, "cuda:99"),
    ],
)
def test_bad_arguments(arguments, error, words):
    descriptors = len(os.listdir("/proc/self/fd"))
    with pytest.raises(error, match=words):
        gpumem.load(**{"path": CASES / "metadata.safetensors", **arguments})
    assert len(os.listdir("/proc/self/fd")) <= descriptors


def test_each_tensor_gives_its_memory_back(rows, pools):
    weights = gpumem.load(rows)
    managed, last = consume(weights["1"]), weights["4"]
    del weights
    eventually(lambda: pools[0].stats().in_use == 64 * MIB)
    delete(managed)
    eventually(lambda: pools[0].stats().in_use == 32 * MIB and pools[0].stats().reserved < 80 * MIB)
    assert set(np.from_dlpack(last, device="cpu")[::4096]) == {4}
    del last
    eventually(lambda: closed(pools[0]))


@on_host
def test_writes_stay_out_of_the_file_and_the_system_gets_the_memory(rows):
    arrays = [np.from_dlpack(tensor) for tensor in gpumem.load(rows).values()]
    arrays[0][:] = 9
    assert (arrays[0][-1], np.asarray(gpumem.load(rows, names="1")["1"])[-1]) == (9, 1)
    time.sleep(0.1)
    full = resident()
    del arrays
    eventually(lambda: resident() < full - 120 * MIB)


@contextlib.contextmanager
def announced_capture():
    graph_pool = _abi.Handle()
    _library.call("graph_pool_create", _pools.open_device().handle, graph_pool)
    _library.call("graph_pool_begin", graph_pool)
    try:
        yield
    finally:
        _library.call("graph_pool_end", graph_pool)
        _library.call("graph_pool_close", graph_pool)


@pytest.mark.parametrize("capture", [gpumem.defer_releases, announced_capture])
def test_memory_returns_only_after_a_capture(rows, pools, capture, caplog):
    weights = gpumem.load(rows)
    with capture():
        del weights
        time.sleep(0.3)
        assert pools[0].stats().reserved >= 128 * MIB
    eventually(lambda: closed(pools[0]))
    assert not caplog.records


def test_an_interrupted_load_keeps_nothing(rows, pools, monkeypatch):
    def interrupted(*arguments):
        _library.call(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(_load, "call", interrupted)
    with pytest.raises(KeyboardInterrupt) as caught:  # whose traceback lives on, as in a notebook
        gpumem.load(rows)
    eventually(lambda: closed(pools[0]))
    assert caught.traceback


@on_gpu
def test_the_limit(rows, pools):
    gpumem.set_limit("200MiB")
    try:
        managed = [consume(tensor) for tensor in gpumem.load(rows).values()]
        with pytest.raises(gpumem.OutOfMemoryError, match="200"):
            gpumem.load(rows)
        with gpumem.defer_releases():  # The next load must not depend on the reaper.
            while managed:
                delete(managed.pop())
            assert len(gpumem.load(rows)) == 4
    finally:
        gpumem.set_limit(None)


def test_threads(pools):
    results = []

    def work():
        results.extend(values(gpumem.load(CASES / "sharded")["norm"].as_bytes()) for _ in range(5))

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [hashlib.sha256(bytes(r)).hexdigest() for r in results] == [EXPECTED["sharded"]["norm"]["sha256"]] * 20


def test_the_page_shows_a_load(rows):
    weights = gpumem.load(rows)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(gpumem.serve_page(), timeout=20) as page:
        assert b"load rows.safetensors" in page.read()
    del weights


def test_a_forked_child_and_exit_are_harmless(rows):
    script = """
        import gpumem, numpy, os, sys, time
        weights = gpumem.load(sys.argv[1])
        kept, (released, release) = weights["2"].__dlpack__(), os.pipe()
        if os.fork() == 0:
            os.read(released, 1)
            assert weights.device != "host" or numpy.from_dlpack(weights["1"])[-1] == 1
            del weights, kept
            try:
                gpumem.load(sys.argv[1])
            except gpumem.Error as error:
                print("forked child" in str(error))
            sys.exit()
        del weights["1"]
        time.sleep(0.2)
        os.write(release, b"x")
        print(os.wait()[1], numpy.from_dlpack(weights["3"], device="cpu")[-1])
        weights["cycle"] = weights
    """
    assert run(script, rows) == "True\n0 3\n"


def test_only_loading_needs_the_library_and_nothing_needs_a_package():
    script = """
        import sys
        before = set(sys.modules)
        import gpumem
        print("libgpumem" in open("/proc/self/maps").read(), hasattr(gpumem, "jax"))
        try:
            print(len(gpumem.load(sys.argv[1])))
        except gpumem.Error as error:
            print(error)
        print({name.split(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
    """
    assert run(script, CASES / "sharded") == "False False\n3\n{'gpumem'}\n"
    assert "cannot load '/absent.so' as libgpumem" in run(script, CASES / "sharded", GPUMEM_LIBRARY="/absent.so")
    assert "has no libgpumem.so" in run(script, CASES / "sharded", GPUMEM_LIBRARY="")
