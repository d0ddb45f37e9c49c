"""Progress bars with a rate."""

import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext

from tqdm import tqdm

_LOG_SECONDS = 30
_LAYOUT = "{l_bar}{bar}| {n:.0f}/{total_fmt} [{elapsed}<{remaining}, {rate_fmt}]"


def progress(items: Iterable[object] | None, title: str, total: int | None, unit: str = "image") -> tqdm:
    """Return a progress bar over `items`, or one to update by hand if they are None.

    In a log file the bar is updated only every half minute, so a short job prints nothing.
    """
    title = "".join(character if character.isprintable() else "?" for character in title)  # it may be a file's name
    intervals = {} if sys.stderr.isatty() else {"delay": _LOG_SECONDS, "mininterval": _LOG_SECONDS, "maxinterval": 1e9}
    return tqdm(items, title, total, leave=False, unit=unit, bar_format=_LAYOUT if total else None, **intervals)


def progress_hidden() -> AbstractContextManager[object]:
    """Return a context manager that clears the bars from a terminal while something else is printed."""
    return tqdm.external_write_mode() if sys.stderr.isatty() else nullcontext()
