"""An open model of the library's."""

import json
import os
import warnings
from collections.abc import Iterable
from ctypes import Array, c_size_t, string_at
from typing import NamedTuple

from . import _abi
from ._errors import NotFoundError
from ._library import c_text, call, sized


class Entry(NamedTuple):
    number: int
    name: str
    dtype: str
    shape: tuple[int, ...]
    size: int


class Model:
    """The headers of a safetensors file, an index or a folder. Use it in a with statement."""

    def __init__(self, path: str | os.PathLike[str], variant: str | None = None) -> None:
        self.path, self.handle = os.fsdecode(path), _abi.Handle()
        wanted = None if variant is None else c_text("the variant", variant)
        call("model_open", c_text("the path", path), wanted, self.handle)
        self._info = sized(_abi.ModelInfo)
        call("model_describe", self.handle, self._info)

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *exception: object) -> None:
        call("model_close", self.handle)

    def metadata(self) -> dict[str, str]:
        return dict(json.loads(self._info.metadata))

    def warn_of_notes(self) -> None:
        """Tell the caller's caller why the model may not be all that its path stands for."""
        if notes := self._info.notes:
            warnings.warn(f"gpumem: {self.path!r}: {notes.decode(errors='replace')}", stacklevel=3)

    def entries(self, names: Iterable[str] | None = None) -> list[Entry]:
        """The tensors with those names, or given None, all in order of name."""
        info, by_name = sized(_abi.TensorInfo), {}
        for number in range(self._info.tensors):
            call("model_tensor", self.handle, number, info)
            name = string_at(info.name, info.name_length).decode(errors="surrogateescape")
            by_name[name] = Entry(number, name, info.dtype.decode(), tuple(info.shape[: info.rank]), info.size)
        wanted = by_name if names is None else dict.fromkeys([names] if isinstance(names, str) else names)
        for name in wanted:
            if not isinstance(name, str):
                raise TypeError(f"a tensor's name is a str, not {name!r}")
            if name not in by_name:
                raise NotFoundError(f"{self.path!r} has no tensor named {name!r}")
        return [by_name[name] for name in wanted]


def numbers_of(entries: list[Entry]) -> Array[c_size_t]:
    return (c_size_t * len(entries))(*(entry.number for entry in entries))
