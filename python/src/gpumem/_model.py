"""An open model of the library's."""

import json
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager
from ctypes import Array, c_size_t, string_at
from dataclasses import dataclass, fields
from typing import NamedTuple

from . import _abi
from ._background import abandonably, beside
from ._errors import NotFoundError
from ._library import c_text, call, sized

_DIRECT_IO = {None: _abi.DIRECT_IO_AUTO, True: _abi.DIRECT_IO_ON, False: _abi.DIRECT_IO_OFF}


class Entry(NamedTuple):
    number: int
    name: str
    dtype: str
    shape: tuple[int, ...]
    size: int


@dataclass(frozen=True)
class Read:
    """How a load read a file. The method is "buffered", "direct", "ranges" or "sequential"."""

    file: str
    method: str
    reason: str
    bytes: int


class Model:
    """The headers of a safetensors file, an index or a folder. Use it in a with statement."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        variant: str | None = None,
        *,
        token: str | None = None,
        headers: Mapping[str, str] | None = None,
        direct_io: bool | None = None,
        dtype: object = None,
    ) -> None:
        if direct_io not in (None, True, False):
            raise ValueError(f"direct_io is {direct_io!r}; it must be True, False or None")
        if not isinstance(headers, Mapping | None):
            raise TypeError(f"headers is a {type(headers).__name__}; give a dictionary of names and values")
        config = sized(_abi.ModelConfig)
        config.variant = None if variant is None else c_text("the variant", variant)
        config.token = None if token is None else _secret("the token", token)
        config.headers = b"\n".join(_header_line(name, value) for name, value in (headers or {}).items())
        config.direct_io = _DIRECT_IO[direct_io]
        config.dtype = None if dtype is None else c_text("the dtype", getattr(dtype, "__name__", str(dtype)))
        self.handle, location = _abi.Handle(), _secret("the path", path)
        abandonably(lambda: call("model_open", location, config, self.handle), self.__exit__)
        self._info = sized(_abi.ModelInfo)
        call("model_describe", self.handle, self._info)
        self.path = os.fsdecode(self._info.name)  # without the secrets of a URL

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *exception: object) -> None:
        call("model_close", self.handle)

    def loading(self, load: Callable[[], None]) -> AbstractContextManager[None]:
        """Run a load beside a "with" block, which waits for its end. Any exception, such as Ctrl-C's, cancels it."""

        def cancel(outcome: Future[None]) -> None:
            call("model_cancel", self.handle)
            outcome.exception()

        return beside(load, cancel)

    def metadata(self) -> dict[str, str]:
        return dict(json.loads(self._info.metadata))

    def reads(self) -> list[Read]:
        """How the last load read each file."""
        call("model_describe", self.handle, self._info)
        return [Read(*(read[field.name] for field in fields(Read))) for read in json.loads(self._info.reads)]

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
            by_name[name] = Entry(number, name, info.dtype.decode(), tuple(info.shape[: info.ndim]), info.size)
        wanted = by_name if names is None else dict.fromkeys([names] if isinstance(names, str) else names)
        for name in wanted:
            if not isinstance(name, str):
                raise TypeError(f"a tensor's name is a str, not {name!r}")
            if name not in by_name:
                raise NotFoundError(f"{self.path!r} has no tensor named {name!r}")
        return [by_name[name] for name in wanted]


def _secret(what: str, text: str | os.PathLike[str]) -> bytes:
    """Like c_text, but its error does not quote the text."""
    if not isinstance(text, str | bytes | os.PathLike):
        raise TypeError(f"{what} is a {type(text).__name__}; give a str")
    encoded = os.fsencode(text)
    if b"\0" in encoded:
        raise ValueError(f"{what} holds a NUL")
    return encoded


def _header_line(name: str, value: str) -> bytes:
    line = _secret("a header", name) + b": " + _secret("a header", value).strip()
    if b"\n" in line or b"\r" in line or ":" in name or name.lstrip().startswith("#"):
        raise ValueError("a header has a line break, or a name that HTTP forbids")
    return line


def numbers_of(entries: list[Entry]) -> Array[c_size_t]:
    return (c_size_t * len(entries))(*(entry.number for entry in entries))
