"""Parsing XML label files. lxml decodes the encoding that a file declares, such as GB2312."""

from pathlib import Path
from typing import TypeAlias

from lxml import etree

from ...errors import DiffdetError, first_line
from ..files import read_bytes

Element: TypeAlias = etree._Element

_MAX_BYTES = 256 << 20


def _plain(name: str) -> str:
    return name.rpartition("}")[2].lower()


def root_tag(path: Path) -> str | None:
    """Of an XML file, without reading the rest of it."""
    if path.suffix.lower() != ".xml":
        return None
    with path.open("rb") as file:
        start = file.read(4096).lstrip()
    try:
        root = etree.fromstring(start, etree.XMLParser(recover=True, resolve_entities=False))
    except etree.XMLSyntaxError:
        return None
    return None if root is None else _plain(root.tag)


def read_xml(path: Path) -> Element:
    """The root, with every tag in lower case and without its namespace. No other file or address is read."""
    parser = etree.XMLParser(resolve_entities="internal", no_network=True, remove_comments=True, remove_pis=True)
    try:
        root = etree.fromstring(read_bytes(path, _MAX_BYTES).lstrip(), parser)
        for element in root.iter():
            element.tag = _plain(element.tag)
    except (etree.XMLSyntaxError, ValueError) as error:
        raise DiffdetError(f"{path} is not well-formed XML ({first_line(error)}); repair it") from None
    return root


def text(element: Element) -> str:
    return (element.text or "").strip()
