"""gpumem.h, for ctypes."""

from ctypes import (
    POINTER,
    Structure,
    c_char,
    c_char_p,
    c_float,
    c_int32,
    c_int64,
    c_size_t,
    c_uint32,
    c_uint64,
    c_void_p,
)
from typing import Any

MAJOR, MINOR = 1, 0

OUT_OF_MEMORY, INVALID, BUSY, NOT_FOUND, UNAVAILABLE, GROUP_FAILED = 2, 3, 6, 8, 10, 11
SLEEP_DISCARD, SLEEP_KEEP_COPY = 1, 2
KIND_GPU, KIND_HOST = 0, 1
DIRECT_IO_AUTO, DIRECT_IO_ON, DIRECT_IO_OFF = 0, 1, 2
STREAM_PRIVATE = 1
GROUP_NO_DEVICE_FAULT = 1
ALL_RANKS = -1

Handle = c_uint64


class DeviceInfo(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("name", c_char * 32),
        ("ordinal", c_int32),
        ("memory", c_size_t),
        ("available", c_size_t),
    )


class PoolConfig(Structure):
    _fields_ = (("struct_size", c_size_t), ("name", c_char_p), ("kind", c_int32), ("limit", c_size_t))


class PoolStats(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        *((name, c_size_t) for name in ("limit", "reserved", "peak_reserved")),
        *((name, c_size_t) for name in ("in_use", "graphs", "pending", "rounding", "idle")),
        ("failures", c_int64),
        ("asleep", c_int32),
        ("unchanged", c_int32),
    )


class ModelConfig(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        *((name, c_char_p) for name in ("variant", "token", "headers")),
        ("direct_io", c_int32),
        ("dtype", c_char_p),
    )


class ModelInfo(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("tensors", c_size_t),
        *((name, c_char_p) for name in ("metadata", "notes", "name", "reads")),
    )


class TensorInfo(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("name", c_void_p),
        ("name_length", c_size_t),
        ("dtype", c_char_p),
        ("ndim", c_size_t),
        ("shape", POINTER(c_int64)),
        ("size", c_size_t),
    )


class GroupConfig(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        *((name, c_uint32) for name in ("flags", "timeout_ms", "heartbeat_timeout_ms")),
        ("device", c_char_p),
    )


class GroupInfo(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        *((name, c_int32) for name in ("rank", "size", "local_rank")),
        ("device", Handle),
    )


class MulticastConfig(Structure):
    _fields_ = (("struct_size", c_size_t), ("size", c_size_t))


class MulticastInfo(Structure):
    _fields_ = (("struct_size", c_size_t), ("description", c_char * 512))


class UserbufConfig(Structure):
    _fields_ = tuple((name, c_size_t) for name in ("struct_size", "buffer_size", "min_slots", "max_slots"))


class Tensor(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("ptr", c_void_p),
        ("dtype", c_char_p),
        ("ndim", c_size_t),
        ("shape", c_int64 * 8),
    )


class Norm(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        *(
            (name, POINTER(Tensor))
            for name in ("x", "out", "weight", "bias", "residual", "residual_out", "block_scales")
        ),
        ("epsilon", c_float),
        ("scale", c_float),
    )


# The parameters of the functions that return a status, without their prefix.
FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "device_open": (c_char_p, POINTER(Handle)),
    "device_describe": (Handle, POINTER(DeviceInfo)),
    "device_set_limit": (Handle, c_size_t),
    "device_serve_page": (Handle, c_char_p, POINTER(c_char_p)),
    "pool_create": (Handle, POINTER(PoolConfig), POINTER(Handle)),
    "pool_close": (Handle,),
    "pool_set_limit": (Handle, c_size_t),
    "pool_trim": (Handle, c_size_t),
    "pool_sleep": (Handle, c_uint32),
    "pool_wake": (Handle,),
    "pool_set_unchanged": (Handle, c_int32),
    "turn_request": (Handle, Handle, POINTER(Handle)),
    "turn_wait": (Handle, c_uint32),
    "turn_end": (Handle,),
    "pool_get_stats": (Handle, POINTER(PoolStats)),
    "alloc": (Handle, c_size_t, c_size_t, c_void_p, POINTER(c_void_p)),
    "free": (c_void_p,),
    "stream_adopt": (Handle, c_void_p, c_uint32),
    "graph_pool_create": (Handle, POINTER(Handle)),
    "graph_pool_begin": (Handle,),
    "graph_pool_end": (Handle,),
    "graph_alloc": (Handle, Handle, c_size_t, c_size_t, c_void_p, POINTER(c_void_p)),
    "graph_pool_close": (Handle,),
    "model_open": (c_char_p, POINTER(ModelConfig), POINTER(Handle)),
    "model_close": (Handle,),
    "model_describe": (Handle, POINTER(ModelInfo)),
    "model_tensor": (Handle, c_size_t, POINTER(TensorInfo)),
    "model_cancel": (Handle,),
    "model_load": (Handle, Handle, POINTER(c_size_t), c_size_t, POINTER(c_void_p)),
    "model_load_into": (Handle, Handle, c_void_p, POINTER(c_size_t), c_size_t, POINTER(c_void_p)),
    "group_join": (POINTER(GroupConfig), POINTER(Handle)),
    "group_describe": (Handle, POINTER(GroupInfo)),
    "group_barrier": (Handle,),
    "group_check": (Handle,),
    "group_fail": (Handle, c_char_p),
    "group_close": (Handle,),
    "multicast_create": (Handle, POINTER(MulticastConfig), POINTER(Handle)),
    "multicast_address": (Handle, c_int32, c_size_t, c_size_t, POINTER(c_void_p)),
    "multicast_describe": (Handle, POINTER(MulticastInfo)),
    "multicast_close": (Handle,),
    "userbuf_create": (Handle, POINTER(UserbufConfig), POINTER(Handle)),
    "userbuf_acquire": (Handle, c_size_t, c_void_p, c_uint64, POINTER(c_void_p)),
    "userbuf_release": (Handle, c_void_p, c_void_p),
    "multicast_signal": (Handle, c_void_p, c_int32),
    "multicast_wait": (Handle, c_void_p, c_int32),
    "multicast_barrier": (Handle, c_void_p),
    "all_reduce": (Handle, c_void_p, POINTER(Tensor)),
    "broadcast": (Handle, c_void_p, POINTER(Tensor), c_int32),
    "all_gather": (Handle, c_void_p, POINTER(Tensor)),
    "all_reduce_norm": (Handle, c_void_p, POINTER(Norm)),
    "gather_residual": (Handle, c_void_p, POINTER(Tensor)),
    "block_scales_size": (c_size_t, c_size_t, POINTER(c_size_t)),
}
