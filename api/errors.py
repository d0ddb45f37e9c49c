"""The one exception that diffdet raises for problems that its user can put right."""

import sys
from importlib.util import find_spec


class DiffdetError(Exception):
    """Bad input or an unsuitable machine. The message names the cause and the remedy."""


def first_line(error: BaseException) -> str:
    """A library's error, cut to what fits in a one-line message."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0]


def require(purpose: str, extra: str, *modules: str) -> None:
    """Refuse, naming the extra to install, unless the optional `modules` are present."""
    if missing := [name for name in modules if not installed(name)]:
        raise DiffdetError(f"{purpose} needs {', '.join(missing)}; in diffdet's folder, run: pip install '.[{extra}]'")


def installed(module: str) -> bool:
    """Whether a top-level module can be imported, without importing it."""
    return module in sys.modules or find_spec(module) is not None
