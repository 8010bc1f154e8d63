"""Translates between PyTorch's streams and tensors on one device, and the library's."""

from ctypes import sizeof

import torch

from . import _abi
from ._cuda import gpu_at
from ._errors import BusyError, Error
from ._library import call
from ._pools import Device


class TorchDevice:
    def __init__(self, opened: Device) -> None:
        self._opened, self._adopted = opened, set[int]()
        if opened.ordinal < 0:
            self.device = torch.device("cpu")
            return
        if not torch.cuda.is_available():
            raise Error(f'PyTorch {torch.__version__} cannot use {opened.name}; install a CUDA build, or name "cpu"')
        self.device, self._gpu = torch.device("cuda", opened.ordinal), gpu_at(opened.ordinal)
        torch.cuda.set_device(self.device)  # torch.cuda.graph captures a stream of the current device

    def stream(self) -> int:
        """The handle of the current stream. It is 0 on the host device."""
        if self._opened.ordinal < 0:
            return 0
        stream = torch.cuda.current_stream(self._opened.ordinal)
        handle: int = stream.cuda_stream
        # PyTorch never destroys its own streams. An external one has its handle as its id.
        if handle not in self._adopted and stream.stream_id != handle:
            call("stream_adopt", self._opened.handle, handle, 0)
            self._adopted.add(handle)
        return handle

    def capture_on(self, stream: int) -> int | None:
        """The number of the capture that a stream is in, if any."""
        return self._gpu.capture_of(stream) if stream and self._gpu.is_capturing(stream) else None

    def refuse_capture(self, action: str) -> None:
        if self.capture_on(self.stream()) is not None:
            raise BusyError(f"cannot {action} inside a graph capture, which waiting for the device would break")

    def describe(self, name: str, tensor: torch.Tensor) -> _abi.Tensor:
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{name} is a {type(tensor).__name__}; give a torch.Tensor")
        if tensor.device != self.device:
            raise ValueError(f"{name} is on {tensor.device}, and this rank's device is {self.device}")
        if tensor.layout != torch.strided or tensor.is_nested or not tensor.is_contiguous():
            raise ValueError(f"{name} is not contiguous; collectives take dense tensors in row-major order")
        dtype, shape = str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape)
        if dtype == "float4_e2m1fn_x2":  # PyTorch's element is a pair, along the last dimension.
            dtype, shape = "float4_e2m1fn", (*shape[:-1], 2 * shape[-1]) if shape else (2,)
        described = _abi.Tensor(sizeof(_abi.Tensor), tensor.data_ptr(), dtype.encode(), len(shape))
        fitting = shape[: len(described.shape)]  # The library refuses a longer one by its ndim.
        described.shape[: len(fitting)] = fitting
        return described
