"""The manual's Python examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            assert anchor in [h.lower().replace(" ", "-") for h in re.findall(r"^#+ (.*)", path.read_text(), re.M)]


@pytest.mark.parametrize(
    "code", [code for page in PAGES for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.S)], ids=len
)
def test_examples(code, capsys):
    exec(code, {})
    assert "ship" in capsys.readouterr().out
