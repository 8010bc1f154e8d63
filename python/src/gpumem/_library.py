"""Finds libgpumem, and calls it."""

import ctypes
import operator
import os
import threading
from pathlib import Path
from typing import TypeVar

from . import _abi
from ._errors import BusyError, Error, GroupFailedError, OutOfMemoryError

_ERRORS: dict[int, type[Exception]] = {
    _abi.OUT_OF_MEMORY: OutOfMemoryError,
    _abi.INVALID: ValueError,
    _abi.BUSY: BusyError,
    _abi.NOT_FOUND: FileNotFoundError,
    _abi.GROUP_FAILED: GroupFailedError,
}

_loading = threading.Lock()
_loaded: ctypes.CDLL | None = None

Sized = TypeVar("Sized", bound=ctypes.Structure)


def path() -> Path:
    """The file that $GPUMEM_LIBRARY names, or else the package's own."""
    if named := os.environ.get("GPUMEM_LIBRARY"):
        return Path(named).absolute()
    own = Path(__file__).with_name("libgpumem.so")
    if not own.exists():
        raise Error(
            "this installation of gpumem has no libgpumem.so, which all but attach needs; install the wheel for your "
            "platform, install from source where Go and a C compiler exist, or name the library in $GPUMEM_LIBRARY"
        )
    return own


def library() -> ctypes.CDLL:
    """Load the library once: a process can hold only one Go runtime."""
    global _loaded
    if _loaded is None:
        with _loading:
            _loaded = _loaded or _load(path())
    return _loaded


def _load(file: Path) -> ctypes.CDLL:
    try:
        loaded = ctypes.CDLL(str(file))
        major, minor = divmod(loaded.gpumem_abi_version(), 1000)
    except (OSError, AttributeError) as cause:
        raise Error(f"cannot load {str(file)!r} as libgpumem: {cause}") from None
    if major != _abi.MAJOR or minor < _abi.MINOR:
        raise Error(
            f"{str(file)!r} has version {major}.{minor} of the ABI, and this package needs {_abi.MAJOR}.{_abi.MINOR}"
        )
    loaded.gpumem_last_error.restype = ctypes.c_char_p
    for name, parameters in _abi.FUNCTIONS.items():
        getattr(loaded, "gpumem_" + name).argtypes = parameters
    return loaded


def call(name: str, *arguments: object) -> None:
    """Call a function of _abi.FUNCTIONS, and raise its failure."""
    loaded = library()
    if status := getattr(loaded, "gpumem_" + name)(*arguments):
        text = loaded.gpumem_last_error().decode(errors="replace")
        if status == _abi.UNAVAILABLE and "forked" in text:
            text += '. Give a DataLoader multiprocessing_context="spawn", or have its workers load with safetensors'
        raise _ERRORS.get(status, Error)(text)


def sized(struct: type[Sized]) -> Sized:
    """A struct of zeros that knows its size."""
    return struct(struct_size=ctypes.sizeof(struct))


def c_number(what: str, number: int, bits: int = 63) -> int:
    """A whole number that is not negative. ctypes would cut off the bits that do not fit, without a word."""
    if isinstance(number, bool) or not hasattr(number, "__index__"):
        raise TypeError(f"{what} is {number!r}; give a whole number")
    if not 0 <= operator.index(number) < 1 << bits:
        raise ValueError(f"{what} is {number}; it must be at least 0 and under 2**{bits}")
    return operator.index(number)


def c_text(what: str, text: str | os.PathLike[str]) -> bytes:
    encoded = os.fsencode(text)
    if b"\0" in encoded:
        raise ValueError(f"{what} {text!r} holds a NUL")
    return encoded
