"""Trade tensors with the Go library in this folder. usage: trade.py LIBRARY"""

import ctypes
import sys
import threading
from ctypes import byref, c_bool, c_char_p, c_double, c_int64, c_void_p, py_object

import torch

CUDA = 2
# A capsule keeps the address of its name, so these must outlive it.
FRESH = {True: b"dltensor_versioned", False: b"dltensor"}
USED = {True: b"used_dltensor_versioned", False: b"used_dltensor"}

new_capsule = ctypes.PYFUNCTYPE(py_object, c_void_p, c_char_p, c_void_p)(("PyCapsule_New", ctypes.pythonapi))
open_capsule = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))
rename_capsule = ctypes.PYFUNCTYPE(ctypes.c_int, py_object, c_char_p)(("PyCapsule_SetName", ctypes.pythonapi))


class Go:
    def __init__(self, path: str) -> None:
        # CDLL lets go of the interpreter's lock during calls, and PyTorch's deleter needs that lock on any thread.
        self.library = ctypes.CDLL(path)
        kind, index, stream = c_int64(), c_int64(), c_int64()
        self.call("Open", byref(kind), byref(index), byref(stream))
        self.on_gpu = kind.value == CUDA
        self.device = f"cuda:{index.value}" if self.on_gpu else "cpu"
        self.stream = stream.value if self.on_gpu else None

    def call(self, name: str, *args: object) -> None:
        function = self.library[name]
        function.restype = c_void_p
        if error := function(*args):
            text = ctypes.string_at(error).decode()
            self.library.free(c_void_p(error))
            raise RuntimeError(text)

    def ramp(self, rows: int, columns: int, versioned: bool) -> torch.Tensor:
        stream = torch.cuda.current_stream().cuda_stream if self.on_gpu else 0
        managed = c_void_p()
        self.call("Ramp", c_int64(rows), c_int64(columns), c_int64(stream), c_bool(versioned), byref(managed))
        # The capsule has no destructor, because it is consumed on the spot.
        return torch.from_dlpack(new_capsule(managed, FRESH[versioned], None))

    def drain(self, tensor: torch.Tensor, versioned: bool) -> float:
        capsule = tensor.__dlpack__(stream=self.stream, max_version=(1, 0) if versioned else None)
        managed, total = open_capsule(capsule, FRESH[versioned]), c_double()
        rename_capsule(capsule, USED[versioned])  # Go calls the deleter, even if it refuses the tensor.
        self.call("Drain", c_void_p(managed), c_bool(versioned), byref(total))
        return total.value

    def in_use(self) -> int:
        size = c_int64()
        self.call("InUse", byref(size))
        return size.value


def trade(go: Go, versioned: bool) -> None:
    print("versioned" if versioned else "legacy")
    held = [go.ramp(2, 3, versioned)]
    print(f"  from Go on {held[0].device}: {held[0].tolist()}, which holds {go.in_use()} bytes")
    dropper = threading.Thread(target=held.clear)
    dropper.start()
    dropper.join()
    print(f"  dropped on another thread: Go holds {go.in_use()} bytes")

    ours = torch.arange(1.0, 9.0, device=go.device).reshape(4, 2)
    print(f"  to Go: two rows add up to {go.drain(ours[1:3], versioned)}, and leave {ours.flatten().tolist()}")
    try:
        go.drain(ours.T, versioned)
    except RuntimeError as error:
        print(f"  transposed: {str(error).partition(';')[0]}")


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    go = Go(sys.argv[1])
    if go.on_gpu:
        torch.cuda.set_device(go.device)
    trade(go, versioned=False)
    if go.on_gpu:
        torch.cuda.set_stream(torch.cuda.Stream())  # Any stream will do, as well as the default one.
    trade(go, versioned=True)
    go.call("Close")


if __name__ == "__main__":
    main()
