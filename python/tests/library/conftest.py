import ctypes
import os

import pytest


@pytest.fixture(autouse=True)
def obeys_the_stand_in():
    yield
    if library := os.environ.get("GPUMEM_TEST_STANDIN"):
        violations = ctypes.create_string_buffer(512)
        ctypes.CDLL(library).standin_take_violations(violations, ctypes.c_size_t(len(violations)))
        assert not violations.value
