"""Parts of an HTML page that needs no other file, script or host.

Each function returns `Html`. Every other value that is passed to one is escaped, so users' text stays text.
"""

import base64
from collections.abc import Iterable, Sequence
from html import escape

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c1f23; background: #fff; max-width: 72rem; margin: 2rem auto;
  padding: 0 1rem }
h2 { margin-top: 2.2rem } img { max-width: 100% } summary { cursor: pointer } .table { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; margin: .5rem 0; font-size: 13.5px }
th, td { padding: .2rem .5rem; border-bottom: 1px solid #dde1e6; text-align: right; white-space: nowrap }
th { white-space: normal; vertical-align: bottom } th:first-child, td:first-child { text-align: left }
.facts td { text-align: left; vertical-align: top } .facts td + td { white-space: normal; overflow-wrap: anywhere }
.answer { background: #eaf3fa; border-left: 4px solid #0072b2; padding: .7rem 1rem }
.warning { background: #fdf3e4; border-left: 4px solid #e69f00; padding: .7rem 1rem }
.grid { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(26rem, 100%), 1fr)); gap: 1rem }
.plots img { width: 100% } .plots figure { margin-bottom: 1.5rem }
figure { margin: 0 } figcaption { color: #555c64; font-size: 14px }
"""
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


class Html(str):
    """Markup that is safe to put into a page as it is."""


def _markup(content: object) -> str:
    return content if isinstance(content, Html) else escape(str(content))


def tag(name: str, *contents: object, css: str = "") -> Html:
    """Return an element. Its `css` class may be "answer" or "warning" for a box of text, or "grid" for figures."""
    attribute = f' class="{css}"' if css else ""
    return Html(f"<{name}{attribute}>{''.join(map(_markup, contents))}</{name}>")


def table(heading: Sequence[object], rows: Iterable[Sequence[object]], css: str = "") -> Html:
    lines = [tag("tr", *(tag("td", cell) for cell in row)) for row in rows]
    if heading:
        lines.insert(0, tag("tr", *(tag("th", cell) for cell in heading)))
    return tag("div", tag("table", *lines), css=f"table {css}".strip())


def facts(rows: Iterable[tuple[str, object]]) -> Html:
    """Return a table of titles and values, without the rows whose value is empty."""
    return table([], [row for row in rows if row[1]], css="facts")


def image(content: bytes, kind: str, description: str) -> Html:
    """Return an embedded picture. `kind` is "png", "jpeg" or "svg+xml"."""
    return Html(
        f'<img alt="{escape(description)}" src="data:image/{kind};base64,{base64.b64encode(content).decode()}">'
    )


def figure(content: bytes, kind: str, caption: str) -> Html:
    return tag("figure", image(content, kind, caption), tag("figcaption", caption))


def details(summary: object, content: Html, is_open: bool = False) -> Html:
    return Html(f"<details{' open' if is_open else ''}>{tag('summary', summary)}{content}</details>")


def page(title: str, parts: Iterable[object]) -> bytes:
    """Return the whole file, with `title` as its heading."""
    lines = [
        '<!doctype html>\n<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        tag("title", title),
        f"<style>{_STYLE}</style>",
        tag("h1", title),
        *map(_markup, parts),
        "</html>\n",
    ]
    return "\n".join(lines).encode(errors="replace")
