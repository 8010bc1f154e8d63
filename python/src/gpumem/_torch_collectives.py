"""What multicast memory and user buffers have in common."""

from ctypes import c_size_t, pointer
from numbers import Real

import torch

from . import _abi
from ._errors import BusyError
from ._handles import JointHandle
from ._library import c_number, call, sized
from ._torch_device import TorchDevice
from ._torch_views import Views

RANK_BITS = 31


class Collectives(JointHandle):
    """Memory that all the ranks reach. They make the same calls in the same order, on tensors at the same places.

    A call queues its work on PyTorch's current stream, or adds it to that stream's capture. On the host device it
    waits for the work. Autograd does not see it.
    """

    def __init__(self, noun: str, device: TorchDevice, group: int, handle: int) -> None:
        self._noun, self._device, self._group, self._handle = noun, device, group, handle
        self._views = Views(device.device)

    def __repr__(self) -> str:
        return f"<gpumem {self._noun} on {self._device.device}>"

    def _queue(self, name: str, *arguments: object) -> None:
        call(name, self._open(), self._device.stream(), *arguments)

    def describe(self) -> str:
        """One line on the path that the ranks chose, and why."""
        info = sized(_abi.MulticastInfo)
        call("multicast_describe", self._open(), info)
        return str(info.description.decode(errors="replace"))

    def all_reduce(self, x: torch.Tensor) -> None:
        """Replace x, of float32, float16 or bfloat16, with its sum over the ranks. Every rank gets the same bits."""
        self._queue("all_reduce", self._device.describe("x", x))

    def broadcast(self, x: torch.Tensor, root: int) -> None:
        """Copy root's x to every rank's."""
        self._queue("broadcast", self._device.describe("x", x), c_number("the root", root, RANK_BITS))

    def all_gather(self, x: torch.Tensor) -> None:
        """x is one equal part for each rank. Each has filled its own, and gets the others."""
        self._queue("all_gather", self._device.describe("x", x))

    def all_reduce_norm(
        self,
        out: torch.Tensor,
        x: torch.Tensor,
        weight: torch.Tensor,
        *,
        epsilon: float,
        bias: torch.Tensor | None = None,
        residual: torch.Tensor | None = None,
        residual_out: torch.Tensor | None = None,
        scale: float = 0.0,
        block_scales: torch.Tensor | None = None,
    ) -> None:
        """Sum x over the ranks, add the residual, and write the RMSNorm of that to out.

        x is [..., hidden], of float16 or bfloat16. out has that type, float8_e4m3fn or float4_e2m1fn_x2. The last two
        hold the result divided by scale, and float4 also needs block_scales of block_scales_size elements. x, out and
        block_scales lie in this memory, and the others anywhere on the device.

        The sum with the residual goes to residual_out, or else to residual. At any size it may be right only in this
        rank's own rows, which is all that the next such call of the same shape needs: see gather_residual.
        """
        norm = sized(_abi.Norm)
        optional = {"bias": bias, "residual": residual, "residual_out": residual_out, "block_scales": block_scales}
        given = {name: tensor for name, tensor in optional.items() if tensor is not None}
        for name, tensor in {"out": out, "x": x, "weight": weight, **given}.items():
            setattr(norm, name, pointer(self._device.describe(name, tensor)))
        norm.epsilon, norm.scale = _real("epsilon", epsilon), _real("scale", scale)
        self._queue("all_reduce_norm", norm)

    def gather_residual(self, residual: torch.Tensor) -> None:
        """Make every row of all_reduce_norm's residual right on every rank. For this it must lie in this memory."""
        self._queue("gather_residual", self._device.describe("residual", residual))

    def close(self) -> None:
        """Wait for every rank's device, and give the memory up. Replay no graph that uses it afterwards.

        It is collective, and raises BusyError while a tensor is on the memory. The end of the process closes it too.
        """
        if self._handle:
            self._check_unused()
            self._close_with("multicast_close")

    def _check_unused(self) -> None:
        self._device.refuse_capture(f"close {self!r}")
        if self._views.in_use():
            raise BusyError(f"cannot close {self!r} while a tensor is on it; delete its tensors and their views first")


def _real(what: str, number: object) -> float:
    # float() would take a tensor too, by a wait that breaks a capture.
    if not isinstance(number, Real):
        raise TypeError(f"{what} is a {type(number).__name__}; give a float")
    return float(number)


def block_scales_size(tokens: int, hidden: int) -> int:
    """The elements of all_reduce_norm's block_scales, for a float4 result of an x of [tokens, hidden]."""
    size = c_size_t()
    call("block_scales_size", c_number("tokens", tokens), c_number("hidden", hidden), size)
    return size.value
