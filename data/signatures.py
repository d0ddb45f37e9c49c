"""Recognise formats that diffdet does not read as images, so that a valid file is not reported as damaged."""

import re
from pathlib import Path

VIDEO = "a video"
_HEADER_BYTES = 32
_SIGNATURES = {  # each pattern matches the start of a file, and the first match counts
    rb"%PDF-": "a PDF document",
    rb"GIF8[79]a": "a GIF image",
    rb"....ftypavi[fs]": "an AVIF image",
    rb"....ftyp(hei[cxms]|hev[cx]|mif1|msf1)": "a HEIC or HEIF image",
    rb"....ftypcrx ": "a camera's raw image",
    rb"\xff\x0a|\0\0\0\x0cJXL ": "a JPEG XL image",
    rb"\xff\x4f\xff\x51": "a bare JPEG 2000 codestream",
    rb"NITF|NSIF": "a NITF image",
    rb"8BPS": "a Photoshop document",
    rb"PK\x03\x04": "a ZIP archive",
    rb"....ftyp|RIFF....AVI |\x1a\x45\xdf\xa3|FLV\x01|\x30\x26\xb2\x75|\0\0\x01\xba|DHAV": VIDEO,
}


def recognise_format(path: Path) -> str | None:
    """Return what the file is, such as "a PDF document", or None if it starts with none of these signatures."""
    with path.open("rb") as file:
        header = file.read(_HEADER_BYTES)
    for pattern, description in _SIGNATURES.items():
        if re.match(pattern, header, re.DOTALL):
            return description
    return None
