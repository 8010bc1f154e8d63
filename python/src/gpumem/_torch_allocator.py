"""Makes gpumem PyTorch's CUDA allocator."""

import ctypes
import os
import re
import sys
import threading
import warnings
from pathlib import Path
from typing import NamedTuple

import torch

from . import _library, _pools
from ._errors import Error
from ._limits import limit_of, size_of
from ._torch_build import Target, built

_TESTED = ("2.11", "2.13")  # as docs/hardware.md records

_FUNCTIONS = {
    "install": (ctypes.c_char_p, ctypes.c_size_t, ctypes.c_bool, *[ctypes.c_char_p] * 2, *[ctypes.c_size_t] * 2),
    "check_installed": (),
    "check_shared_state": (),
    "open": (ctypes.c_int,),
    "use_pool": (ctypes.c_int, ctypes.c_uint64),
}


class Allocator:
    """The functions of csrc/install.cpp."""

    def __init__(self, file: Path) -> None:
        try:
            self._compiled = ctypes.CDLL(str(file))
        except OSError as cause:
            raise Error(
                f"cannot load the compiled allocator: {cause}; delete {file} to have it compiled again, "
                "with $CXX naming a compiler that is no newer than this Python's C++ library"
            ) from None
        for name, parameters in _FUNCTIONS.items():
            function = getattr(self._compiled, "gpumem_torch_" + name)
            function.argtypes, function.restype = parameters, ctypes.c_char_p

    def call(self, name: str, *arguments: object) -> None:
        if failure := getattr(self._compiled, "gpumem_torch_" + name)(*arguments):
            raise Error(failure.decode(errors="replace"))


class _Membership(NamedTuple):
    """A part in a shared budget, or none if the socket is empty."""

    socket: bytes = b""
    name: bytes = b""
    guarantee: int = 0
    turn_size: int = 0


_installing = threading.Lock()
_installed: Allocator | None = None
_settings = (0, True)
_membership = _Membership()


def installed() -> Allocator:
    if _installed is None:
        raise Error("PyTorch is not using gpumem; call gpumem.torch.install first, before anything uses CUDA")
    _installed.call("check_installed")
    return _installed


def has_budget() -> bool:
    return bool(_membership.socket)


def install(
    limit: int | str | None = None,
    *,
    share_streams: bool = True,
    budget: str | os.PathLike[str] | None = None,
    name: str | None = None,
    guarantee: int | str = 0,
    turn_size: int | str = 0,
) -> None:
    """Make PyTorch take its GPU memory from gpumem. Call it before anything uses CUDA; it does not start CUDA itself.

    limit, such as "60GiB", is for each GPU, and covers CuPy and load too. None leaves a limit that is set alone.

    Memory that is freed on one stream serves others once its work has finished. With share_streams=False it serves
    them only after a wait for the whole device, which is PyTorch's own rule.

    budget is the socket of a server that keeps one budget for several processes. This one joins as it first uses the
    GPU, under name. It always holds the bytes of guarantee, and each turn waits until it holds those of turn_size.

    The first call for a build of PyTorch compiles a little C++, and keeps it in $GPUMEM_CACHE or ~/.cache/gpumem.
    """
    global _installed, _settings, _membership
    settings = (limit_of(limit), bool(share_streams))
    membership = _membership_of(budget, name, guarantee, turn_size)
    with _installing:
        if _installed:
            return _check_repeat(*settings, membership)
        target = _target()
        if torch.cuda.is_initialized():
            raise Error("PyTorch has started CUDA already; call gpumem.torch.install before anything uses CUDA")
        library = _library.path()
        if not library.is_file():
            raise Error(f"$GPUMEM_LIBRARY names {str(library)!r}, which is not a file; name libgpumem.so, or unset it")
        with built(target) as file:
            allocator = Allocator(file)
        allocator.call("install", bytes(library), *settings, *membership)
        _installed, _settings, _membership = allocator, settings, membership
        _pools.on_open.append(_apply_limit)


def _membership_of(
    budget: str | os.PathLike[str] | None, name: str | None, guarantee: int | str, turn_size: int | str
) -> _Membership:
    sizes = size_of("the guarantee", guarantee), size_of("the turn_size", turn_size)
    if budget is None:
        if name is not None or any(sizes):
            raise ValueError("name, guarantee and turn_size are for a shared budget; give its socket as budget")
        return _Membership()
    if not isinstance(budget, str | os.PathLike):
        raise TypeError(f"the budget is {budget!r}; give the path of a server's socket, or give a size as limit")
    if not os.fspath(budget):
        raise ValueError("the budget is an empty path; give that of a server's socket, or None")
    script = Path(sys.argv[0]).name if sys.argv and sys.argv[0] != "-c" else ""
    return _Membership(
        _library.c_text("the budget", Path(budget).absolute()), _library.c_text("the name", name or script), *sizes
    )


def _apply_limit(device: _pools.Device) -> None:
    """CuPy or load may be first to use a GPU, and a later set_limit must have the last word."""
    if _installed and device.ordinal >= 0:
        _installed.call("open", device.ordinal)


def _check_repeat(limit: int, share_streams: bool, membership: _Membership) -> None:
    installed()
    if membership not in (_Membership(), _membership):
        raise Error("gpumem.torch is installed already, with no budget or with other settings for it")
    if limit not in (0, _settings[0]) or share_streams != _settings[1]:
        raise Error(
            f"gpumem.torch is installed already, with limit={_settings[0] or None} and share_streams={_settings[1]}; "
            "change a limit with gpumem.set_limit"
        )


def _target() -> Target:
    version = str(torch.__version__)
    if not torch.version.cuda:
        raise Error(
            f"PyTorch {version} was built without CUDA; install a CUDA build, or leave out gpumem.torch.install"
        )
    if ".".join(re.findall(r"\d+", version)[:2]) not in _TESTED:
        advice = f"gpumem.torch is untested with PyTorch {version}; if it fails, use {' or '.join(_TESTED)}"
        warnings.warn(advice, stacklevel=3)
    build = f"{version} ({torch.version.git_version})"
    return Target(Path(torch.__file__).parent, build, torch.version.cuda, torch.compiled_with_cxx11_abi())
