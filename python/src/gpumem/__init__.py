"""GPU memory for PyTorch, CuPy and NumPy: pools under one limit, quick loading, and a Go process's tensors.

    gpumem.torch.install(limit="60GiB")  # or gpumem.cupy.install
    weights = {name: torch.from_dlpack(tensor) for name, tensor in gpumem.load("model.safetensors").items()}

attach uses the tensors that a Go process, the owner, publishes with package share or with "gpumem serve":

    with gpumem.attach("/run/model.sock") as shared:
        weights = {name: torch.from_dlpack(tensor) for name, tensor in shared.items()}

A Channel orders the writes that come after publishing:

    with shared.open_channel() as channel:  # the owner gets its end from Server.Accept
        channel.wait(stream)                # for the owner's Signal; the stream is None on the host device
        scores.copy_(model(batch))
        channel.signal(stream)              # lets the owner's Wait pass

Do not write to a tensor that is not writable. PyTorch and CuPy do not check, and the process then faults.
"""

from importlib import import_module as _import_module
from types import ModuleType as _Module

from ._attachment import Attachment, attach
from ._channel import Channel
from ._errors import BusyError, Error, GroupFailedError, NotFoundError, OutOfMemoryError, PeerGoneError
from ._load import Weights, load
from ._pools import serve_page, set_limit
from ._reaper import defer_releases
from ._tensor import Tensor

__all__ = [
    "Attachment",
    "BusyError",
    "Channel",
    "Error",
    "GroupFailedError",
    "NotFoundError",
    "OutOfMemoryError",
    "PeerGoneError",
    "Tensor",
    "Weights",
    "attach",
    "defer_releases",
    "load",
    "serve_page",
    "set_limit",
]

# Tracebacks and pickles then name the exceptions as users do, and not by a private module.
Error.__module__ = NotFoundError.__module__ = PeerGoneError.__module__ = __name__
BusyError.__module__ = GroupFailedError.__module__ = OutOfMemoryError.__module__ = __name__


def __getattr__(name: str) -> _Module:
    """Import an engine's module on first use, since that imports the engine."""
    if name in ("cupy", "torch"):
        return _import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
