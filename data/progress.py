"""Progress bars with a rate."""

import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from tqdm import tqdm

_LOG_SECONDS = 30
_LAYOUT = "{l_bar}{bar}| {n:.0f}/{total_fmt} [{elapsed}<{remaining}, {rate_fmt}]"


def progress(items: Iterable[Any] | None, title: str, total: int | None, unit: str = "image") -> tqdm:
    """A live bar on a terminal. In a log file, an update every half minute, and nothing for a short job."""
    pace = {} if sys.stderr.isatty() else {"delay": _LOG_SECONDS, "mininterval": _LOG_SECONDS, "maxinterval": 1e9}
    return tqdm(items, title, total, leave=False, unit=unit, bar_format=_LAYOUT if total else None, **pace)


def progress_hidden() -> AbstractContextManager[object]:
    """Clears the bars on a terminal while something else is printed."""
    return tqdm.external_write_mode() if sys.stderr.isatty() else nullcontext()
