"""Element types, by the names that the owner uses."""

from typing import NamedTuple


class DType(NamedTuple):
    code: int  # DLPack's
    bits: int
    typestr: str | None = None  # NumPy's


DTYPES = {
    "bool": DType(6, 8, "|b1"),
    **{f"int{bits}": DType(0, bits, f"<i{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": DType(1, bits, f"<u{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": DType(2, bits, f"<f{bits // 8}") for bits in (16, 32, 64)},
    "bfloat16": DType(4, 16),
    "complex64": DType(5, 64, "<c8"),
    "float8_e4m3fn": DType(10, 8),
    "float8_e4m3fnuz": DType(11, 8),
    "float8_e5m2": DType(12, 8),
    "float8_e5m2fnuz": DType(13, 8),
    "float8_e8m0fnu": DType(14, 8),
    "float6_e2m3fn": DType(15, 6),
    "float6_e3m2fn": DType(16, 6),
    "float4_e2m1fn": DType(17, 4),
    "int4": DType(0, 4),
}
