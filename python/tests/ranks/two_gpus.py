"""A rank that joins on "cuda" where the stand-in driver has two devices, and prints the one that it got."""

import ctypes
import os

from gpumem import _abi, _pools
from gpumem._library import call, sized

ctypes.CDLL(os.environ["GPUMEM_TEST_STANDIN"]).standin_set(b"gpus", ctypes.c_long(2))
config, info, group = sized(_abi.GroupConfig), sized(_abi.GroupInfo), _abi.Handle()
config.device = b"cuda"
call("group_join", config, group)
call("group_describe", group, info)
print(_pools.device_of(info.device).name)
