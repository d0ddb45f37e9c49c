"""Files in the user's cache, which save work and can always be made again."""

from collections.abc import Callable
from contextlib import suppress

from ..errors import DiffdetError
from .files import user_cache, write_bytes


def read_cached(name: str) -> bytes | None:
    """Return a cached file's content, or None if it cannot be read."""
    with suppress(OSError):
        return (user_cache() / name).read_bytes()
    return None


def write_cached(name: str, content: bytes) -> None:
    """Store a file in the cache. Failure is ignored, as it only means that the work is done again next time."""
    with suppress(OSError, DiffdetError):
        write_bytes(user_cache() / name, content)


def cached(name: str, make: Callable[[], bytes]) -> bytes:
    """Return the cached content, or call `make` and cache its result. `name` must change whenever the content does."""
    content = read_cached(name)
    if content is None:
        content = make()
        write_cached(name, content)
    return content
