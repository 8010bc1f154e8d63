"""Holds _abi.py to gpumem.h, by having the C compiler check what it claims."""

import ctypes
import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest
from gpumem import _abi

HEADER = Path(_abi.__file__).with_name("csrc") / "gpumem.h"
SCALARS = {
    ctypes.c_char_p: "const char *",
    ctypes.c_float: "float",
    ctypes.c_int32: "int32_t",
    ctypes.c_int64: "int64_t",
    ctypes.c_uint32: "uint32_t",
    ctypes.c_uint64: "uint64_t",  # and so size_t
}


def struct_name(struct):
    return "gpumem" + re.sub("[A-Z]", lambda capital: "_" + capital[0].lower(), struct.__name__)


def has_type(expression, ctype):
    """A C condition. A c_void_p stands for any pointer, and ctypes has no const."""
    if ctype is ctypes.c_void_p:
        return f"__builtin_classify_type({expression}) == __builtin_classify_type((void *)0)"
    if issubclass(ctype, ctypes._Pointer):
        return has_type(f"*({expression})", ctype._type_)
    if issubclass(ctype, ctypes.Array):
        return f"sizeof({expression}) == {ctypes.sizeof(ctype)}"
    return f"__builtin_types_compatible_p(__typeof__({expression}), {SCALARS.get(ctype) or struct_name(ctype)})"


def claims(header):
    """Yield C declarations, and the conditions that _abi.py needs."""
    for name, value in vars(_abi).items():
        if name.isupper() and isinstance(value, int):
            macro = "GPUMEM_ABI_" + name if name in ("MAJOR", "MINOR") else "GPUMEM_" + name
            yield "", f"{macro} {'>=' if name == 'MINOR' else '=='} {value}"
        elif isinstance(value, type) and ctypes.Structure in value.__bases__:
            struct = struct_name(value)
            yield "", f"sizeof({struct}) == {ctypes.sizeof(value)}"
            for field, ctype in value._fields_:
                yield "", f"offsetof({struct}, {field}) == {getattr(value, field).offset}"
                yield "", has_type(f"(({struct} *)0)->{field}", ctype)
    for name, ctypes_of in _abi.FUNCTIONS.items():
        declared = re.search(rf"^gpumem_status gpumem_{name}\((.*?)\);", header, re.M | re.S)
        parameters = declared[1].split(",") if declared else []
        yield "", f"{len(parameters)} == {len(ctypes_of)} /* parameters of {name} */"
        for number, (parameter, ctype) in enumerate(zip(parameters, ctypes_of, strict=False)):
            variable = f"{name}_{number}"
            yield f"extern {re.sub(r'[a-z_]+$', variable, parameter)};", has_type(variable, ctype)


def complaints(header):
    checks = [f'{before} _Static_assert({condition}, "{condition}");' for before, condition in claims(header)]
    command = [*shlex.split(os.environ.get("CC") or "cc"), "-fsyntax-only", "-xc", "-"]
    done = subprocess.run(command, input="\n".join([header, *checks]), capture_output=True, text=True)
    return done.stderr if done.returncode else ""


def test_agrees_with_the_header():
    assert complaints(HEADER.read_text()) == ""


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("GPUMEM_BUSY 6", "GPUMEM_BUSY 16", "GPUMEM_BUSY == 6"),
        ("GPUMEM_ABI_MAJOR 1", "GPUMEM_ABI_MAJOR 2", "GPUMEM_ABI_MAJOR == 1"),
        ("in_use, graphs,", "graphs, in_use,", "offsetof(gpumem_pool_stats, graphs)"),
        ("int32_t unchanged;", "int32_t unchanged; size_t more;", "sizeof(gpumem_pool_stats)"),
        ("int32_t ordinal;", "uint32_t ordinal;", "->ordinal"),
        ("gpumem_pool_wake(gpumem_pool pool", "gpumem_pool_wake(gpumem_pool pool, int how", "parameters of pool_wake"),
        ("gpumem_pool pool, size_t keep", "gpumem_pool pool, uint32_t keep", "pool_trim_1"),
        ("gpumem_model_info *info", "gpumem_tensor_info *info", "model_describe_1"),
    ],
)
def test_a_planted_difference_is_found(old, new, complaint):
    assert complaint in complaints(HEADER.read_text().replace(old, new))
