"""The package's exceptions."""


class Error(Exception):
    """The owner or the driver refused something."""


class NotFoundError(Error, LookupError):
    """A name is not published."""


class PeerGoneError(Error, ConnectionError):
    """The owner has died, or a connection or channel has ended."""


def printable(text: object) -> str:
    """Escape what another process wrote, so that it cannot steer a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))
