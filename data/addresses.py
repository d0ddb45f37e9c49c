"""Check the addresses of network streams, and hide the passwords that they often hold."""

import re
from urllib.parse import urlsplit

from ..errors import DiffdetError

SCHEMES = ("rtsp", "http", "udp")
_SCHEME = r"[a-zA-Z][a-zA-Z0-9+]+://"
_PIPELINE_PASSWORD = re.compile(r"""\b([\w-]*(?:pw|pass)[\w-]*\s*=\s*)("[^"]*"|'[^']*'|\S+)""", re.IGNORECASE)


def is_address(name: str) -> bool:
    return re.match(_SCHEME, name) is not None


def _host_and_port(address: str) -> str | None:
    """Return "host:port", or None if that part cannot be told apart from a password."""
    try:
        parts = urlsplit(address)
        _ = parts.port  # raises unless it is a number
    except ValueError:
        return None
    if "@" in parts.path + parts.query + parts.fragment:
        return None
    return parts.netloc.rpartition("@")[2]


def public_name(address: str) -> str:
    """Return only the scheme, host and port, because cameras also take passwords in the path and in the query."""
    return f"{address.partition('://')[0].lower()}://{_host_and_port(address) or '...'}"


def without_passwords(text: str) -> str:
    """Hide the passwords in a text that may hold addresses, such as a GStreamer pipeline or a command line."""
    # A password may hold spaces, so an address reaches at least to the last @ before the next address.
    address = rf"{_SCHEME}(?:(?:(?!://).)*@)?\S*"
    return _PIPELINE_PASSWORD.sub(r"\1...", re.sub(address, lambda match: public_name(match[0]), text))


def checked_scheme(address: str) -> str:
    """Return an address's scheme in lower case. Refuse an unsupported scheme, or an address without a clear host."""
    scheme = address.partition("://")[0].lower()
    if scheme not in SCHEMES:
        raise DiffdetError(f"cannot open {public_name(address)}; a stream's address starts with rtsp, http or udp")
    if not _host_and_port(address):
        raise DiffdetError(
            f"cannot find the host and port in {public_name(address)}; "
            "in a password, write / ? # and @ as %2F %3F %23 and %40"
        )
    return scheme
