"""The package's exceptions."""


class Error(Exception):
    """The owner, the library or the driver refused something."""


class NotFoundError(Error, LookupError):
    """A name is not published, or not in the model."""


class PeerGoneError(Error, ConnectionError):
    """The owner has died, or a connection or channel has ended."""


def printable(text: object) -> str:
    """Escape what another process wrote, so that it cannot steer a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


class OutOfMemoryError(Error, MemoryError):
    """A request did not fit. The pool goes on working."""


class BusyError(Error):
    """Something, such as a live tensor or a graph capture, is in the way for now."""


class GroupFailedError(Error):
    """A rank has died or given up, or the ranks made different calls. The job cannot go on."""
