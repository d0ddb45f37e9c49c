"""A table of results that can be printed, or written as Markdown."""

import re
from collections.abc import Sequence
from dataclasses import dataclass


def escape_markdown(text: str) -> str:
    """Keep a user's text from becoming markup, a link or a new cell. Brackets alone, as in intervals, are harmless."""
    return re.sub(r"[\\`*_|<>&~$]|\](?=\()", r"\\\g<0>", " ".join(text.split()))


@dataclass(frozen=True)
class Table:
    title: str
    heading: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""

    def without_columns(self, *titles: str) -> "Table":
        kept = [index for index, title in enumerate(self.heading) if title not in titles]
        heading, *rows = ([row[index] for index in kept] for row in (self.heading, *self.rows))
        return Table(self.title, heading, rows, self.note)

    def lines(self) -> list[str]:
        """Return the table for a terminal, with its first column flush left and the others flush right."""
        rows = [self.heading, *self.rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [self.title]
        if self.rows:
            for first, *others in rows:
                cells = [cell.rjust(width) for cell, width in zip(others, widths[1:], strict=True)]
                lines.append("  ".join([first.ljust(widths[0]), *cells]).rstrip())
        if self.note:
            lines.append(self.note)
        return lines

    def markdown(self) -> str:
        heading, *rows = ([escape_markdown(cell) for cell in row] for row in (self.heading, *self.rows))
        grid = "\n".join(f"| {' | '.join(row)} |" for row in (heading, ["---"] * len(heading), *rows))
        blocks = [f"## {escape_markdown(self.title)}", grid if self.rows else "", escape_markdown(self.note)]
        return "\n\n".join(filter(None, blocks))
