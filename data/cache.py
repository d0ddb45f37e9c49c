"""Files in the user's cache, which save work and can always be made again."""

from collections.abc import Callable
from contextlib import suppress

from ..errors import DiffdetError
from .files import user_cache, write_bytes


def read_cached(name: str) -> bytes | None:
    with suppress(OSError):
        return (user_cache() / name).read_bytes()
    return None


def write_cached(name: str, content: bytes) -> None:
    """A system without a writable cache only does the work again next time."""
    with suppress(OSError, DiffdetError):
        write_bytes(user_cache() / name, content)


def cached(name: str, make: Callable[[], bytes]) -> bytes:
    """What `make` returns, from the cache if it is there. `name` must change whenever the content would."""
    content = read_cached(name)
    if content is None:
        content = make()
        write_cached(name, content)
    return content
