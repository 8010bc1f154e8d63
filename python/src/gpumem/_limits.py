"""Reads limits and sizes, in the forms that the gpumem command takes."""

import math
import operator
import re
from fractions import Fraction

from ._library import c_number

_SIZE = re.compile(r"([0-9]{1,30}(?:\.[0-9]{1,30})?|\.[0-9]{1,30})\s*(?:([kmgtpe])(ib?|b)?|b|bytes?)?")


def limit_of(limit: int | str | None) -> int:
    """The bytes of a limit such as 1 << 30 or "1GiB". None gives 0, which the library takes as no limit."""
    if limit is None:
        return 0
    if isinstance(limit, bool) or not (isinstance(limit, str) or hasattr(limit, "__index__")):
        raise TypeError(f'the limit is {limit!r}; give a whole number of bytes, or a text such as "8GiB"')
    size = _parse(limit) if isinstance(limit, str) else operator.index(limit)
    if not 0 < size < 1 << 63:
        raise ValueError(f"the limit is {limit!r}; it must be over 0 and under 8 EiB, or None for no limit")
    return size


def size_of(what: str, size: int | str) -> int:
    """The bytes of a size in either form of a limit."""
    return c_number(what, _parse(size) if isinstance(size, str) else size)


def _parse(text: str) -> int:
    match = _SIZE.fullmatch(text.strip().lower())
    if not match or ("." in match[1] and not match[2]):
        raise ValueError(f"{text!r} is not a size; write bytes, as in 1048576, or add a unit, as in 512MiB or 1.5GiB")
    number, prefix, suffix = match.groups()
    power = "kmgtpe".index(prefix) + 1 if prefix else 0
    return math.ceil(Fraction(number) * Fraction(1000 if suffix == "b" else 1024) ** power)
