"""The style and file formats of every plot: sized for a paper's columns, and readable when printed in grey."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from ...errors import quietly

FORMATS = ("png", "pdf", "svg")
COLUMN_INCHES, PAGE_INCHES = 3.25, 6.875  # of CVPR's template
# Okabe and Ito's colours, which are safe for colour blindness. In grey, only markers and dashes tell lines apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
MARKERS = ("o", "s", "^", "D", "v", "P", "X", "<", ">", "p", "h")

_STYLE: dict[Any, Any] = {
    "font.size": 8,
    "legend.fontsize": 7,
    "legend.frameon": False,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "axes.titlesize": 8,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "grid.color": "0.9",
    "lines.linewidth": 1.1,
    "lines.markersize": 4,
    "text.parse_math": False,  # a user's name may hold dollar signs
    "text.usetex": False,
    "pdf.fonttype": 42,  # TrueType: publishers refuse Type 3 fonts
    "svg.hashsalt": "diffdet",  # so that the same plot gives the same file
}
_UNDATED: dict[str, dict[str, None]] = {"png": {}, "pdf": {"CreationDate": None}, "svg": {"Date": None}}


@contextmanager
def styled_figure(width: float = COLUMN_INCHES, height: float = 2.5) -> Iterator[Figure]:
    """Yield a figure of this size in inches. Draw on it inside the block, where the style holds."""
    with matplotlib.rc_context(_STYLE):
        yield Figure((width, height), layout="constrained")


def fix_layout(figure: Figure) -> None:
    """Lay a finished figure out now and for good, so that its positions are known and each file need not do it."""
    with quietly():
        figure.draw_without_rendering()
    figure.set_layout_engine("none")


def save(figure: Figure, kind: str = "png", dpi: int = 300) -> bytes:
    """Return the figure as a file in one of `FORMATS`."""
    file = io.BytesIO()
    with matplotlib.rc_context(_STYLE), quietly():  # it warns of each letter that its font lacks
        figure.savefig(file, format=kind, dpi=dpi, metadata=_UNDATED[kind])
    return file.getvalue()
