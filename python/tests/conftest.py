import ctypes
import os

import pytest
from rig import Owner


@pytest.fixture(scope="session")
def running_owner():
    if "GPUMEM_TEST_OWNER" not in os.environ:
        pytest.exit("these tests need a Go server; run `go test ./python`", returncode=2)
    owner = Owner()
    yield owner
    owner.kill()


@pytest.fixture
def owner(running_owner):
    yield running_owner.listen()
    running_owner("close")
    if library := os.environ.get("GPUMEM_TEST_STANDIN"):
        violations = ctypes.create_string_buffer(512)
        ctypes.CDLL(library).standin_take_violations(violations, ctypes.c_size_t(len(violations)))
        assert not violations.value


@pytest.fixture
def gpu_owner(owner):
    if not owner.on_gpu:
        pytest.skip("needs CUDA")
    return owner


@pytest.fixture
def host_owner(owner):
    if owner.on_gpu:
        pytest.skip("needs the host device")
    return owner


@pytest.fixture
def mortal_owner():
    owner = Owner().listen()
    yield owner
    if owner.process.returncode is None:
        owner.kill()
