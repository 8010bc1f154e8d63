"""The names that a process has taken from an owner."""

import os
import threading
import weakref
from collections.abc import ItemsView, Iterable, Iterator, Mapping, ValuesView

from ._channel import Channel
from ._errors import Error
from ._memory import Session
from ._take import take
from ._tensor import Tensor
from ._waits import connect, wait_for_newer


def attach(
    socket_path: str | os.PathLike[str],
    names: Iterable[str] | None = None,
    *,
    model: str | None = None,
    wait: float = 0.0,
    timeout: float | None = 30.0,
) -> "Attachment":
    """Map the tensors that an owner publishes: all of them, or those named.

    model chooses among an owner's models. wait is the seconds that the owner may take to start. timeout is the seconds
    for which it may be silent after that, in this request and later ones. If nothing listens at socket_path, or the
    owner stays silent, the error is an OSError.
    """
    if timeout is not None and not timeout > 0:
        raise ValueError(f"timeout is {timeout!r}; give seconds above 0, or None for no limit")
    if isinstance(wait, bool) or not wait >= 0:
        raise ValueError(f"wait is {wait!r}; give seconds, or math.inf for no limit")
    if model is not None and not isinstance(model, str):
        raise TypeError(f"a model's name is a str, not {model!r}")
    attachment = Attachment(connect(os.fsdecode(socket_path), timeout, model, wait))
    attachment.take(names)
    return attachment


class Attachment(Mapping[str, Tensor]):
    """The tensors taken so far, by name. Get one from attach.

    Attributes:
        device: "host", or "cuda:N" as this process numbers the owner's GPU.
        metadata: The strings that the owner gives to every client, with the model's own.
        generation: That of the model which the tensors belong to, or 0 if they belong to none.
        config: The bytes of that generation's config.json, or None.
    """

    def __init__(self, session: Session) -> None:
        self._session: Session | None = session
        self._tensors: dict[str, Tensor] = {}
        self._updating = threading.Lock()
        self._channels: weakref.WeakSet[Channel] = weakref.WeakSet()
        self.device: str = session.device.name
        self.metadata: Mapping[str, str] = session.metadata
        self.generation: int = 0
        self.config: bytes | None = None

    def __getitem__(self, name: str) -> Tensor:
        try:
            return self._tensors[name]
        except KeyError:
            why = "the attachment is closed" if self._session is None else "take() adds what was published later"
            raise KeyError(f"{name!r} has not been taken: {why}") from None

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    # Mapping's own look each name up again, and so would mix generations beside another thread's take.
    def items(self) -> ItemsView[str, Tensor]:
        return self._tensors.items()

    def values(self) -> ValuesView[Tensor]:
        return self._tensors.values()

    def __repr__(self) -> str:
        return f"<gpumem.Attachment: {len(self)} tensors on {self.device}>"

    def published(self) -> list[str]:
        """Ask the owner which names it offers now."""
        names: list[str] = []
        self._open().connection.ask(
            {"op": "list"}, lambda frame, _: names.extend(entry.get("name", "") for entry in frame.get("tensors") or [])
        )
        return names

    def take(self, names: Iterable[str] | None = None) -> dict[str, Tensor]:
        """Add what the names stand for now, or everything that is published, and return those tensors.

        If a name is not published, nothing is taken and the error is NotFoundError. If the model has been replaced,
        the names of the old generation are forgotten, so that the attachment never holds a mix.
        """
        session = self._open()
        wanted = None if names is None else [names] if isinstance(names, str) else list(dict.fromkeys(names))
        for name in wanted or []:
            if not isinstance(name, str):
                raise TypeError(f"a tensor's name is a str, not {name!r}")
        if wanted == []:
            return {}
        tensors, description = take(session, wanted)
        with self._updating:
            if description.generation == self.generation:
                self._tensors.update(tensors)
            else:
                self._tensors = dict(tensors)
                self.generation, self.metadata, self.config = description
        return tensors

    def wait_for_newer(self, timeout: float | None = None) -> int:
        """Wait until the owner has a generation above this attachment's, and return it. take() then gets it.

        Other threads can use the attachment meanwhile. The error is TimeoutError after timeout seconds, NotFoundError
        if the model is withdrawn, and PeerGoneError if the owner ends.
        """
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"timeout is {timeout!r}; give seconds, or None for no limit")
        return wait_for_newer(self._open, self.generation, timeout)

    def release(self, name: str) -> None:
        """Forget a name. The owner gets the memory back once nothing here uses it."""
        del self._tensors[name]

    def open_channel(self, name: str = "") -> Channel:
        """Open a channel, on which to wait for the owner and signal it. The owner sees the name."""
        channel = Channel(self._open(), str(name))
        self._channels.add(channel)
        return channel

    def close(self) -> None:
        """Close the channels and release every name. Tensors that are still in use stay valid."""
        for channel in list(self._channels):
            channel.close()
        self._session, self._tensors = None, {}

    def __enter__(self) -> "Attachment":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open(self) -> Session:
        if self._session is None:
            raise Error("the attachment is closed; attach again")
        return self._session
