"""DLPack capsules, with no callback into Python.

A consumer may call a deleter on any thread, without the interpreter's lock, while an exception is propagating, or
after the interpreter has gone. A ctypes callback loses the exception or crashes in the last two cases. So the deleter
is the C library's time(), which takes one pointer, overwrites the word there and touches nothing else, and sweep()
looks for structs whose first word has changed. Capsules have no destructor either: we keep each one until it has been
consumed or ours is the only reference left.
"""

import ctypes
import os
import struct
import sys
import threading
from ctypes import c_int, c_void_p, py_object
from typing import NamedTuple

from . import _libc

READ_ONLY, IS_COPY = 1, 2
MAX_RANK = 8

_VERSION = (1, 3)
_TENSOR = "PiiiBBHPPQ"  # data, device, ndim, dtype, shape, strides, byte_offset
_VERSIONED = struct.Struct("IIPPQ" + _TENSOR)  # version, manager_ctx, deleter and flags come first
_LEGACY = struct.Struct(_TENSOR + "PP")  # manager_ctx and deleter come last
_SHAPE_OFFSET = _VERSIONED.size
_SLOT_SIZE = _SHAPE_OFFSET + 2 * MAX_RANK * 8
_SLOTS_PER_BLOCK = 256

_DELETER = ctypes.cast(_libc.libc.time, c_void_p).value
# A capsule keeps the address of its name, so the names are never freed. Nor are the structs.
_VERSIONED_NAME, _LEGACY_NAME = _libc.libc.strdup(b"dltensor_versioned"), _libc.libc.strdup(b"dltensor")

_new_capsule = ctypes.PYFUNCTYPE(py_object, c_void_p, c_void_p, c_void_p)(("PyCapsule_New", ctypes.pythonapi))
_has_name = ctypes.PYFUNCTYPE(c_int, py_object, c_void_p)(("PyCapsule_IsValid", ctypes.pythonapi))


class Description(NamedTuple):
    address: int
    device: tuple[int, int]
    code: int
    bits: int
    shape: tuple[int, ...]
    flags: int


class _Export:
    __slots__ = ("capsule", "keep", "name")

    def __init__(self, capsule: object, name: int, keep: object) -> None:
        self.capsule, self.name, self.keep = capsule, name, keep

    def references(self) -> int:
        return sys.getrefcount(self.capsule)


_UNSHARED = _Export(object(), 0, None).references()  # what that count includes depends on the Python version


class _Block:
    """Slots for structs, and the first word that each had when it was handed out."""

    def __init__(self) -> None:
        size = _SLOT_SIZE * _SLOTS_PER_BLOCK
        self.address = _libc.map_private(size)
        self.memory = memoryview((ctypes.c_ubyte * size).from_address(self.address)).cast("B")
        self.first_words = self.memory.cast("Q")[:: _SLOT_SIZE // 8]
        self.expected = [0] * _SLOTS_PER_BLOCK
        self.exports: dict[int, _Export] = {}

    def write(self, slot: int, what: Description, versioned: bool) -> int:
        offset, rank = slot * _SLOT_SIZE, len(what.shape)
        strides = [1] * rank
        for i in range(rank - 1, 0, -1):
            strides[i - 1] = strides[i] * what.shape[i]
        struct.pack_into(f"{2 * rank}q", self.memory, offset + _SHAPE_OFFSET, *what.shape, *strides)
        shape = self.address + offset + _SHAPE_OFFSET
        tensor = (what.address, *what.device, rank, what.code, what.bits, 1, shape, shape + 8 * rank, 0)
        if versioned:
            _VERSIONED.pack_into(self.memory, offset, *_VERSION, 0, _DELETER, what.flags, *tensor)
        else:
            _LEGACY.pack_into(self.memory, offset, *tensor, 0, _DELETER)
        self.expected[slot] = self.first_words[slot]
        return self.address + offset

    def deleted(self) -> list[int]:
        if not self.exports or (words := self.first_words.tolist()) == self.expected:
            return []
        expected, self.expected = self.expected, words
        return [slot for slot in self.exports if words[slot] != expected[slot]]


class _Registry:
    def __init__(self) -> None:
        self._blocks: list[_Block] = []
        self._idle: list[tuple[_Block, int]] = []
        self._unconsumed: list[tuple[_Block, int]] = []
        self.live = 0
        self._make_lock()
        os.register_at_fork(after_in_child=self._make_lock)

    def _make_lock(self) -> None:
        self._lock = threading.Lock()

    def capsule(self, what: Description, versioned: bool, keep: object) -> object:
        """Make a capsule. keep stays alive until a sweep finds that the consumer has finished."""
        name = _VERSIONED_NAME if versioned else _LEGACY_NAME
        with self._lock:
            if not self._idle:
                self._blocks.append(_Block())
                self._idle = [(self._blocks[-1], slot) for slot in range(_SLOTS_PER_BLOCK)]
            block, slot = self._idle.pop()
            capsule: object = _new_capsule(block.write(slot, what, versioned), name, None)
            block.exports[slot] = _Export(capsule, name, keep)
            self._unconsumed.append((block, slot))
            self.live += 1
        return capsule

    def sweep(self) -> bool:
        """End the exports that have been deleted or abandoned, and report whether there were any."""
        with self._lock:
            ended = {(block, slot) for block in self._blocks for slot in block.deleted()}
            unconsumed, self._unconsumed = self._unconsumed, []
            for block, slot in set(unconsumed) - ended:
                export = block.exports[slot]
                # In this order: only a capsule that nobody else holds is sure to keep the name that we then see.
                abandoned = export.references() == _UNSHARED
                if not _has_name(export.capsule, export.name):
                    export.capsule = None
                elif abandoned:
                    ended.add((block, slot))
                else:
                    self._unconsumed.append((block, slot))
            for block, slot in ended:
                del block.exports[slot]
            self._idle.extend(ended)
            self.live -= len(ended)
        return bool(ended)


registry = _Registry()
