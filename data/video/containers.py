"""Check whether a video file holds all the data that its container declares.

FFmpeg takes an early end for the real end, and skips what it cannot parse. Frame counts and durations do not reveal a
cut either: in healthy files that are trimmed, of variable rate or with longer sound, they differ from what is decoded.
Sizes in bytes are reliable. Each `_is_cut` function takes the open file and its size in bytes.
"""

import struct
from pathlib import Path
from typing import BinaryIO

_UNKNOWN_RIFF_SIZE = 0xFFFFFFFF
_SEGMENT, _CLUSTER = 0x18538067, 0x1F43B675
_EBML_LEAVES = {
    *(0x1A45DFA3, 0xEC, 0xBF),  # the header, padding and checksums
    *(0x114D9B74, 0x1549A966, 0x1654AE6B, 0x1C53BB6B, 0x1941A469, 0x1043A770, 0x1254C367),  # in a segment
    *(0xE7, 0x5854, 0xA7, 0xAB, 0xA3, 0xA0, 0xAF),  # in a cluster
}
_MP4_BOXES = (b"mdat", b"moof", b"moov")  # cameras append data of their own, which is not a box
_ASF_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_FLV_TAG_HEADER = 11
_TS_SYNC = 0x47
_MXF_FOOTER, _MXF_INDEX = (bytes.fromhex(f"060e2b34020501010d01020101{kind}") for kind in ("04", "11"))
_TAIL_BYTES = 1 << 20


def _mp4_is_cut(file: BinaryIO, size: int) -> bool:
    """Walk the top-level boxes. The file is cut if it ends inside a box of media or inside a fragment."""
    position = 0
    kinds: list[bytes] = []
    while position + 8 <= size:
        file.seek(position)
        length, kind, long_length = struct.unpack(">I4sQ", file.read(16).ljust(16, b"\xff"))
        length = long_length if length == 1 else length
        if length < 8:  # 0 means "up to the end", but zeros for its type too mean that data are missing
            return b"moof" in kinds and kind == bytes(4)
        position += length
        if position > size:
            return kind in _MP4_BOXES or kinds[-2:] == [b"moof", b"mdat"] or kinds[-1:] == [b"moof"]
        kinds.append(kind)
    # A fragment is a moof box and an mdat box.
    return kinds[-1:] == [b"moof"] or (kinds[-2:] == [b"moof", b"mdat"] and position < size)


def _avi_is_cut(file: BinaryIO, size: int) -> bool:
    """Walk the RIFF chunks. The file is cut if one is longer than what remains."""
    position = 0
    while position + 8 <= size:
        file.seek(position)
        kind, length = struct.unpack("<4sI", file.read(8))
        if kind != b"RIFF" or length == _UNKNOWN_RIFF_SIZE:
            return False
        if position + 8 + length > size:
            return True
        position += 8 + length + length % 2
    return False


def _read_ebml_number(file: BinaryIO) -> tuple[int, int]:
    """Return a variable-length number with its marker bit, and that bit alone. Leading zeros give its length."""
    first = file.read(1)
    length = 9 - first[0].bit_length() if first else 1
    content = first + file.read(length - 1)
    if len(content) < length:
        raise EOFError
    return int.from_bytes(content, "big"), 1 << 7 * length


def _matroska_is_cut(file: BinaryIO, size: int) -> bool:
    """Walk every block, because a live recorder leaves the sizes of the segment and its clusters unknown."""
    end = size
    try:
        while file.tell() < end:
            element, _ = _read_ebml_number(file)
            marked, marker = _read_ebml_number(file)
            length = marked - marker
            if element in (_SEGMENT, _CLUSTER) and length == marker - 1:
                continue
            if element not in (_SEGMENT, _CLUSTER, *_EBML_LEAVES) or not 0 <= length <= end - file.tell():
                return True
            if element == _SEGMENT:
                end = file.tell() + length
            elif element != _CLUSTER:
                file.seek(length, 1)
    except EOFError:
        return True
    return False


def _read_tail(file: BinaryIO, size: int) -> bytes:
    file.seek(max(0, size - _TAIL_BYTES))
    return file.read()


def _ogg_is_cut(file: BinaryIO, size: int) -> bool:
    """Check the last page, which must be marked as the end, and must hold the parts whose sizes it lists."""
    page = _read_tail(file, size).rpartition(b"OggS\0")[2]
    if len(page) < 22 or not page[0] & 4:
        return True
    parts = page[22 : 22 + page[21]]
    return len(page) < 22 + page[21] + sum(parts)


def _mxf_is_cut(file: BinaryIO, size: int) -> bool:
    """Check that the file ends with a footer or an index."""
    tail = _read_tail(file, size)
    return _MXF_FOOTER not in tail and _MXF_INDEX not in tail


def _asf_is_cut(file: BinaryIO, size: int) -> bool:
    """Compare the file's size with the one in its header."""
    _, properties_id, rest = file.read(1 << 16).partition(_ASF_FILE_PROPERTIES)
    if not properties_id or len(rest) < 68:
        return False
    stated, flags = struct.unpack_from("<24xQ32xI", rest)
    return not flags & 1 and stated > size  # a broadcast states no size


def _flv_is_cut(file: BinaryIO, size: int) -> bool:
    """Check the last tag, which states the size of its data and is followed by its whole size."""
    file.seek(max(0, size - 4))
    length = int.from_bytes(file.read(4), "big")
    file.seek(max(0, size - 4 - length))
    return int.from_bytes(file.read(4)[1:], "big") + _FLV_TAG_HEADER != length


def _transport_stream_is_cut(file: BinaryIO, size: int) -> bool:
    """Check that the file ends with a whole packet: 188 bytes, which 16 of error correction may follow."""
    file.seek(max(0, size - 204))
    tail = file.read().rjust(204, b"\0")
    return _TS_SYNC not in (tail[0], tail[16]) and any(tail)


_CHECKS = {
    "mov": _mp4_is_cut,
    "avi": _avi_is_cut,
    "matroska": _matroska_is_cut,
    "asf": _asf_is_cut,
    "flv": _flv_is_cut,
    "mpegts": _transport_stream_is_cut,
    "mxf": _mxf_is_cut,
    "ogg": _ogg_is_cut,
}


def is_incomplete(path: Path, demuxer: str) -> bool:
    """Return whether the file is cut short. `demuxer` is FFmpeg's name for its container."""
    check = _CHECKS.get(demuxer.split(",")[0])
    with path.open("rb") as file:
        return check is not None and check(file, path.stat().st_size)
