"""The Go owner, and ways to look at its memory from here."""

import base64
import ctypes
import json
import os
import subprocess
import sys
import tempfile
import textwrap
import time

import numpy as np


class Owner:
    def __init__(self):
        self.folder = tempfile.TemporaryDirectory()
        self.path = os.path.join(self.folder.name, "s")
        command = [os.environ["GPUMEM_TEST_OWNER"], "--be-the-owner"]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def __call__(self, do, name="", data=b"", **arguments):
        command = {"do": do, "name": name, "data": base64.b64encode(bytes(data)).decode(), **arguments}
        print(json.dumps(command), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def listen(self):
        self.device = self("listen", self.path)
        self.on_gpu = self.device != "host"
        return self

    def publish(self, name, values, write=False):
        array = np.asarray(values)
        self("publish", name, array.tobytes(), dtype=array.dtype.name, shape=array.shape, write=write)

    def read(self, name, dtype):
        return np.frombuffer(base64.b64decode(self("read", name)), dtype).tolist()

    def reaches(self, **wanted):
        eventually(lambda: wanted.items() <= self("stats").items(), lambda: f"{self('stats')}, not {wanted}")

    def stays(self, **wanted):
        time.sleep(0.1)
        assert wanted.items() <= self("stats").items()

    def kill(self):
        self.process.kill()
        self.process.communicate()
        self.folder.cleanup()

    def run(self, script):
        """Run a client to its end, with the socket's path as `path`."""
        source = f"import gpumem\npath = {self.path!r}\n" + textwrap.dedent(script)
        return subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, timeout=30)


def eventually(done, describe=lambda: "timed out"):
    deadline = time.monotonic() + 10
    while not done():
        assert time.monotonic() < deadline, describe()
        time.sleep(0.002)


def values(tensor):
    return np.from_dlpack(tensor, device="cpu").tolist()


def api(name, result, *arguments):
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", DLTensor),
    )


class Legacy(ctypes.Structure):
    _fields_ = (("tensor", DLTensor), ("context", ctypes.c_void_p), ("deleter", ctypes.c_void_p))


def consume(tensor, versioned=True, **options):
    """Take a struct as a library written in C does."""
    capsule = tensor.__dlpack__(max_version=(1, 0) if versioned else None, **options)
    name, used = (b"dltensor_versioned", b"used_dltensor_versioned") if versioned else (b"dltensor", b"used_dltensor")
    address = api("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(capsule, name)
    api("PyCapsule_SetName", ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(capsule, used)
    return (Versioned if versioned else Legacy).from_address(address)


def delete(managed):
    """Call the deleter on a thread that Python does not know, and that cannot get the interpreter's lock."""
    libc, thread = ctypes.PyDLL(None), ctypes.c_ulong()
    assert libc.pthread_create(ctypes.byref(thread), None, ctypes.c_void_p(managed.deleter), ctypes.byref(managed)) == 0
    assert libc.pthread_join(thread, None) == 0


def driver(name, version, *arguments):
    """Call the CUDA driver, with ctypes values, and return its result."""
    function = ctypes.c_void_p()
    lookup = ctypes.CDLL("libcuda.so.1").cuGetProcAddress_v2
    assert lookup(name.encode(), ctypes.byref(function), version, ctypes.c_uint64(1), None) == 0
    return ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * len(arguments))(function.value)(*arguments)


class Stream:
    """A stream with no framework. The thread is left without a context, which the package must not need."""

    def __init__(self, device):
        self.context, handle = ctypes.c_void_p(), ctypes.c_void_p()
        assert driver("cuDevicePrimaryCtxRetain", 7000, ctypes.byref(self.context), int(device[5:])) == 0
        assert self.call("cuStreamCreateWithPriority", 5050, ctypes.byref(handle), 1, 0) == 0
        self.ptr = handle.value

    def call(self, *arguments):
        assert driver("cuCtxPushCurrent", 4000, self.context) == 0
        result = driver(*arguments)
        assert driver("cuCtxPopCurrent", 4000, ctypes.byref(ctypes.c_void_p())) == 0
        return result

    def idle(self):
        return self.call("cuStreamQuery", 2000, self.ptr) == 0
