"""Puts the little of torch.cuda that the scenarios use over the stand-in driver, which is no GPU.

Tensors are PyTorch's CPU tensors on the stand-in's memory, so only gpumem's own work goes into a stream or a graph.
"""

import atexit
import contextlib
import ctypes
import os
import types
from ctypes import byref, c_void_p

import torch
from gpumem._torch_device import TorchDevice
from rig import Stream

_GLOBAL_MODE = 0
_stand_in = ctypes.CDLL(os.environ["GPUMEM_TEST_STANDIN"])
assert _stand_in.cuInit(0) == 0
_side = Stream("cuda:0")
_current = [0]


def _call(*arguments):
    if result := _side.call(*arguments):
        raise RuntimeError(f"{arguments[0]} gave {result}")


class CUDAGraph:
    def replay(self):
        _call("cuGraphLaunch", 10000, self.executable, _current[-1])


@contextlib.contextmanager
def graph(into):
    captured, into.executable = c_void_p(), c_void_p()
    torch.cuda.synchronize()
    _current.append(_side.ptr)
    _call("cuStreamBeginCapture", 10010, _side.ptr, _GLOBAL_MODE)
    try:
        yield
    finally:
        _call("cuStreamEndCapture", 10000, _current.pop(), byref(captured))
    _call("cuGraphInstantiateWithFlags", 11040, byref(into.executable), captured, 0)


def _open(self, opened, original=TorchDevice.__init__):
    original(self, opened)
    self.device = torch.device("cpu")


@atexit.register
def _report_violations():
    text = ctypes.create_string_buffer(512)
    _stand_in.standin_take_violations(text, ctypes.c_size_t(len(text)))
    if text.value:
        os.write(2, text.value)
        os._exit(1)


TorchDevice.__init__ = _open
torch.cuda.is_available, torch.cuda.set_device = lambda: True, lambda device: None
torch.cuda.current_stream = lambda device: types.SimpleNamespace(cuda_stream=_current[-1], stream_id=len(_current) - 1)
torch.cuda.synchronize = lambda: _call("cuCtxSynchronize", 2000)
torch.cuda.CUDAGraph, torch.cuda.graph = CUDAGraph, graph
