"""gpumem.torch with PyTorch for the CPU: the real build and install, over stand-ins for what that PyTorch lacks.

Each test that uses the allocator forks first. That works because neither the install nor this process loads libgpumem.
"""

import ctypes
import dataclasses
import multiprocessing
import os
import re
import subprocess
import threading
from pathlib import Path

import pytest
from rig import eventually

if "GPUMEM_TEST_TORCH_STANDIN" not in os.environ:
    pytest.skip("TestTorchAllocatorOnTheStandIn runs these", allow_module_level=True)

import gpumem
import gpumem.torch
import torch
from gpumem import _library, _pools, _torch_allocator, _torch_build

if torch.version.cuda:
    pytest.skip("the stand-ins would clash with this PyTorch's CUDA", allow_module_level=True)

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

MIB = 1 << 20
STANDIN = Path(__file__).with_name("torch_standin")
STRICT = ["c++", "-Wall", "-Wextra", "-Werror"]


@dataclasses.dataclass
class Rig:
    target: _torch_build.Target
    cases: ctypes.CDLL
    compiles: int  # that three processes made between them


def in_child(function):
    def checked():
        function()
        violations = ctypes.create_string_buffer(512)
        ctypes.CDLL("libcuda.so.1").standin_take_violations(violations, ctypes.c_size_t(len(violations)))
        assert not violations.value

    child = multiprocessing.get_context("fork").Process(target=checked)
    child.start()
    child.join(30)
    child.kill()
    assert child.exitcode == 0


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o700)
    return str(path)


def build(target):
    with _torch_build.built(target) as file:
        return file


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    folder, real = tmp_path_factory.mktemp("torch"), Path(torch.__file__).parent
    target = _torch_build.Target(folder, torch.__version__, "13.0", torch.compiled_with_cxx11_abi())
    (folder / "include").symlink_to(dataclasses.replace(target, folder=real).headers())
    (libraries := folder / "lib").mkdir()
    (libraries / "libc10.so").symlink_to(real / "lib/libc10.so")
    with pytest.MonkeyPatch.context() as patch:
        if prefix := os.environ.get("GPUMEM_TEST_CUDA_HOME"):
            patch.setenv("CUDA_HOME", prefix)
        try:
            compiler = [*STRICT, *_torch_build.cuda_flags(target), *target.flags(), "-O0", "-fvisibility=default"]
        except gpumem.Error as lack:
            (pytest.fail if os.environ.get("GPUMEM_REQUIRE_PYTHON") else pytest.skip)(str(lack))

        def compile_standin(source, name, *flags):
            command = [
                *compiler,
                "-shared",
                STANDIN / source,
                "-o",
                libraries / name,
                f"-L{libraries}",
                "-lc10",
                *flags,
            ]
            subprocess.run(command, check=True)

        compile_standin("runtime.cpp", "libtorch_cuda.so", "-Wl,-soname,libtorch_cuda.so")
        (libraries / "libc10_cuda.so").symlink_to("libtorch_cuda.so")
        ctypes.CDLL(str(libraries / "libtorch_cuda.so"))
        patch.setenv("GPUMEM_CACHE", str(folder / "cache"))
        patch.setenv("CXX", script(folder / "counting", f'echo >>{folder}/compiles; exec {" ".join(STRICT)} "$@"'))
        patch.setattr(_torch_allocator, "_target", lambda: target)
        ranks = [multiprocessing.get_context("fork").Process(target=build, args=(target,)) for _ in range(3)]
        for rank in ranks:
            rank.start()
        compile_standin("cases.cpp", "cases.so", "-ltorch_cuda")
        for rank in ranks:
            rank.join()
        assert [rank.exitcode for rank in ranks] == [0, 0, 0]
        yield Rig(target, ctypes.CDLL(str(libraries / "cases.so")), (folder / "compiles").read_text().count("\n"))


def test_a_pytorch_without_cuda():
    with pytest.raises(gpumem.Error, match="built without CUDA; install a CUDA build"):
        gpumem.torch.install()
    with pytest.raises(gpumem.Error, match=r"call gpumem\.torch\.install first"):
        gpumem.torch.Pool("early")


@pytest.mark.parametrize("version", ["2.9.1+cu128", "2.10.0", "2.12.1", "2.14.0a0+git1234", "3.0.0"])
def test_an_untested_pytorch(version, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch, "__version__", version)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    too_late = pytest.raises(gpumem.Error, match="before anything uses CUDA")
    with pytest.warns(UserWarning, match=f"untested with PyTorch {re.escape(version)}"), too_late:
        gpumem.torch.install()


@pytest.mark.parametrize("name", re.findall(r"^CASE\((\w+)\)", (STANDIN / "cases.cpp").read_text(), re.MULTILINE))
def test_interface(rig, name, capfd):
    in_child(lambda: (gpumem.torch.install("256MiB"), getattr(rig.cases, "case_" + name)()))
    assert not capfd.readouterr().err


def test_private_streams(rig):
    in_child(lambda: (gpumem.torch.install("256MiB", share_streams=False), rig.cases.unseen_stream()))


def test_the_stream_sanitizer_hears_of_blocks(rig):
    def check():
        from torch.cuda import _gpu_trace

        gpumem.torch.install()
        allocated, freed = [], []
        torch._C._activate_gpu_trace()
        _gpu_trace.register_callback_for_memory_allocation(allocated.append)
        _gpu_trace.register_callback_for_memory_deallocation(freed.append)
        rig.cases.allocate_and_free(MIB)
        rig.cases.allocate_and_free(0)
        assert len(allocated) == 1 and freed == allocated

    in_child(check)


def test_installing_twice_and_setting_a_limit_afterwards(rig):
    def check():
        for limit in ("64MiB", 64 * MIB, None):
            gpumem.torch.install(limit)
        for settings in ({"limit": "1GiB"}, {"share_streams": False}):
            with pytest.raises(gpumem.Error, match="installed already"):
                gpumem.torch.install(**settings)
        with pytest.raises(gpumem.Error, match=r"64\.0 MiB"):  # as load or CuPy would, before PyTorch has used the GPU
            _library.call("alloc", _pools.Pool("other", device=0)._handle, 100 * MIB, 0, None, ctypes.c_void_p())
        _pools.set_limit("128MiB", 0)
        assert rig.cases.allocate(100 * MIB)

    in_child(check)


def test_named_pools(rig):
    def check():
        gpumem.torch.install()
        outer, inner = gpumem.torch.Pool("outer", device=0), gpumem.torch.Pool("inner", "8MiB", torch.device("cuda:0"))
        with outer:
            rig.cases.allocate(MIB)
            with inner:
                rig.cases.allocate(2 * MIB)
                other = threading.Thread(target=rig.cases.allocate, args=(4 * MIB,))
                other.start()
                other.join()
            rig.cases.allocate(8 * MIB)
        rig.cases.allocate(16 * MIB)
        assert (outer.stats().in_use, inner.stats().in_use, inner.stats().limit) == (9 * MIB, 2 * MIB, 8 * MIB)
        with pytest.raises(gpumem.Error, match="has not entered"):
            outer.__exit__()
        with pytest.raises(ValueError, match="give a GPU"):
            gpumem.torch.Pool("cpu", device="cpu")
        (closed := gpumem.torch.Pool("closed", device="cuda:0")).close()
        with pytest.raises(ValueError, match="is closed"), closed:
            pass

    in_child(check)


def test_shared_state_stays_out_of_a_named_pool(rig):
    def check():
        gpumem.torch.install()
        with gpumem.torch.Pool("model", device=0) as pool:
            rig.cases.run_a_model()
        assert (pool.stats().in_use, pool.stats().graphs) == (32 * MIB, 3 * MIB)
        pool.sleep()
        assert pool.stats().reserved == 0

    in_child(check)


def test_turns(rig):
    socket = os.environ["GPUMEM_TEST_BUDGET"]

    def check():
        gpumem.torch.install(budget=socket, name="worker", turn_size="64MiB")
        gpumem.torch.install()
        with pytest.raises(gpumem.Error, match="installed already"):
            gpumem.torch.install(budget=socket, name="another")
        address = ctypes.c_void_p()
        with gpumem.torch.turn(device=0):
            with gpumem.torch.Pool("model", device=0) as pool:
                rig.cases.run_a_model()
            _library.call("alloc", pool._handle, MIB, 0, None, address)
            ctypes.memset(address, 1, MIB)  # The CPU can touch the stand-in's memory.
            pool.set_unchanged()
        for _ in range(2):
            eventually(lambda: pool.stats().asleep)
            with gpumem.torch.turn(device=0), gpumem.torch.turn(device=0):
                assert ctypes.string_at(address, MIB) == b"\1" * MIB and pool.stats().unchanged
                ctypes.memset(address, 2, MIB)  # This breaks the promise, and so shows that no copy is made.
        with gpumem.torch.turn(device=0):
            with pytest.raises(gpumem.OutOfMemoryError, match='"worker" holds'):
                _library.call("alloc", pool._handle, 127 * MIB, 0, None, address)
            (hold := Path(socket + ".hold")).touch()
        eventually(lambda: pool.stats().asleep)
        with pytest.raises(TimeoutError, match="has not begun"), gpumem.torch.turn(0.02, device=0):
            pass
        hold.unlink()
        with pytest.raises(KeyError), gpumem.torch.turn(device=0):
            raise KeyError
        eventually(lambda: pool.stats().asleep)

    in_child(check)


def test_bad_budgets(rig, tmp_path):
    for settings in ({"budget": ""}, {"guarantee": "1GiB"}, {"name": "a"}, {"budget": "s", "turn_size": -1}):
        with pytest.raises(ValueError, match=r"budget|turn_size"):
            gpumem.torch.install(**settings)
    with pytest.raises(TypeError, match="give a size as limit"):
        gpumem.torch.install(budget=1 << 30)

    def check(budget, words):
        gpumem.torch.install(budget=budget)
        with pytest.raises(gpumem.Error, match=words), gpumem.torch.turn(device=0):
            pass

    in_child(lambda: check(None, "turns are for a shared budget"))
    in_child(lambda: check(tmp_path / "nobody", "nothing is listening"))


def test_one_process_compiles_and_the_cache_needs_no_compiler(rig, monkeypatch):
    assert rig.compiles == 1
    monkeypatch.setenv("CXX", "/no/compiler")
    assert build(rig.target).exists()
    with pytest.raises(gpumem.Error, match=r"\$CXX names '/no/compiler'"):
        build(dataclasses.replace(rig.target, version="another"))


def test_no_compiler(rig, monkeypatch, tmp_path):
    monkeypatch.setenv("GPUMEM_CACHE", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX")
    with pytest.raises(gpumem.Error, match=r"install g\+\+"):
        gpumem.torch.install()


def test_a_failed_compile_leaves_nothing_to_load(rig, monkeypatch, tmp_path):
    monkeypatch.setenv("GPUMEM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv(
        "CXX", script(tmp_path / "broken", 'for last; do :; done; echo half >"$last"; echo oops >&2; false')
    )
    with pytest.raises(gpumem.Error, match=r"(?s)does not compile against PyTorch.*oops"):
        gpumem.torch.install()
    assert [file.suffix for file in (tmp_path / "cache").iterdir()] == [".lock"]


def test_a_damaged_cache(rig, monkeypatch, tmp_path):
    damaged = tmp_path / build(rig.target).name
    damaged.write_text("not a library")
    monkeypatch.setenv("GPUMEM_CACHE", str(tmp_path))
    with pytest.raises(gpumem.Error, match=f"delete {re.escape(str(damaged))}"):
        gpumem.torch.install()


def test_a_cache_that_cannot_be_written(rig, monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", script(tmp_path / "copying", f'for last; do :; done; cp {build(rig.target)} "$last"'))
    monkeypatch.setenv("GPUMEM_CACHE", "/dev/null/cache")
    with pytest.warns(UserWarning, match="compiles at every start"), _torch_build.built(rig.target) as file:
        assert file.exists()
    assert not file.parent.exists()


def test_a_missing_library(rig, monkeypatch):
    monkeypatch.setenv("GPUMEM_LIBRARY", "/no/libgpumem.so")
    with pytest.raises(gpumem.Error, match="is not a file"):
        gpumem.torch.install()


def test_cuda_headers_come_as_a_whole_set(rig, tmp_path):
    def headers(folder, version, *names):
        for name in ("cuda.h", "cuda_runtime.h", "cuda_runtime_api.h", *names):
            (tmp_path / folder / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / folder / name).write_text(f"#define CUDA_VERSION {version}\n")
        return [f"-isystem{tmp_path / folder}"]

    target, crt = dataclasses.replace(rig.target, folder=tmp_path / "torch", cuda="99.0"), "crt/host_config.h"
    headers("nvidia/cu99/include", 99000)
    triton = headers("triton/backends/nvidia/include", 99010, crt, "crt/host_defines.h")
    assert _torch_build.cuda_flags(target) == triton
    wheel = headers("nvidia/cu99/include", 99000, crt, "crt/host_defines.h")
    assert _torch_build.cuda_flags(target) == wheel
