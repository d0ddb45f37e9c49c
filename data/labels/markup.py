"""Parses XML label files. lxml decodes the encoding that a file declares, such as GB2312."""

from pathlib import Path
from typing import TypeAlias

from lxml import etree

from ...errors import DiffdetError, first_line
from ..files import read_bytes

Element: TypeAlias = etree._Element

_MAX_BYTES = 256 << 20


def _local_name(name: str) -> str:
    """Return a tag in lower case, without its namespace."""
    return name.rpartition("}")[2].lower()


def root_tag(path: Path) -> str | None:
    """Return the tag of an XML file's root element from the start of the file, or None if it is not XML."""
    if path.suffix.lower() != ".xml":
        return None
    with path.open("rb") as file:
        start = file.read(4096).lstrip()
    try:
        root = etree.fromstring(start, etree.XMLParser(recover=True, resolve_entities=False))
    except etree.XMLSyntaxError:
        return None
    return None if root is None else _local_name(root.tag)


def read_xml(path: Path) -> Element:
    """Return the root element, with every tag in lower case and without its namespace.

    Entities that refer to another file or to a URL are not resolved.
    """
    parser = etree.XMLParser(resolve_entities="internal", no_network=True, remove_comments=True, remove_pis=True)
    try:
        root = etree.fromstring(read_bytes(path, _MAX_BYTES).lstrip(), parser)
        for element in root.iter():
            element.tag = _local_name(element.tag)
    except (etree.XMLSyntaxError, ValueError) as error:
        raise DiffdetError(f"{path} is not well-formed XML ({first_line(error)}); correct it") from None
    return root


def text(element: Element) -> str:
    return (element.text or "").strip()
