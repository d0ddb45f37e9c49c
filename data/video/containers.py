"""Whether a video file is as long as its container says.

FFmpeg takes an early end for the end. Counts of frames and durations cannot show it either: in healthy files that
are trimmed, of variable rate or with longer sound, they differ from what is decoded. Sizes in bytes do not.
"""

import struct
from pathlib import Path
from typing import BinaryIO

_UNKNOWN_RIFF_SIZE = 0xFFFFFFFF
_EBML_MASTERS = (0x18538067, 0x1F43B675)  # segment and cluster, whose size a live recorder leaves open
_EBML_SEGMENT = _EBML_MASTERS[0]
_MP4_BOXES = (b"mdat", b"moof", b"moov")  # cameras append data of their own, which is no box
_ASF_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_FLV_TAG_HEADER = 11
_TS_SYNC = 0x47


def _mp4(file: BinaryIO, size: int) -> bool:
    position, kinds = 0, []
    while position + 8 <= size:
        file.seek(position)
        length, kind, long_length = struct.unpack(">I4sQ", file.read(16).ljust(16, b"\xff"))
        length = long_length if length == 1 else length
        if length < 8:  # 0 means up to the end
            return False
        position += length
        if position > size:
            return kind in _MP4_BOXES
        kinds.append(kind)
    # A fragment is a moof box and an mdat box.
    return kinds[-1:] == [b"moof"] or (kinds[-2:] == [b"moof", b"mdat"] and position < size)


def _avi(file: BinaryIO, size: int) -> bool:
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


def _ebml_number(file: BinaryIO) -> tuple[int, int]:
    """The number with its marker bit, and that bit. Leading zeros give its length."""
    first = file.read(1)
    length = 9 - first[0].bit_length() if first else 1
    content = first + file.read(length - 1)
    if len(content) < length:
        raise EOFError
    return int.from_bytes(content, "big"), 1 << 7 * length


def _matroska(file: BinaryIO, size: int) -> bool:
    try:
        while file.tell() < size:
            element, _ = _ebml_number(file)
            marked, marker = _ebml_number(file)
            length = marked - marker
            if length == marker - 1 and element in _EBML_MASTERS:
                continue  # of unknown size, so its children are walked
            if length < 0:  # zeros, with which a recorder reserved space
                return False
            if file.tell() + length > size:
                return True
            if element == _EBML_SEGMENT:
                return False
            file.seek(length, 1)
    except EOFError:
        return True
    return False


def _asf(file: BinaryIO, size: int) -> bool:
    _, found, rest = file.read(1 << 16).partition(_ASF_FILE_PROPERTIES)
    if not found or len(rest) < 68:
        return False
    stated, flags = struct.unpack_from("<24xQ32xI", rest)
    return not flags & 1 and stated > size  # a broadcast states no size


def _flv(file: BinaryIO, size: int) -> bool:
    """Each tag states the size of its data, and is followed by its whole size."""
    file.seek(max(0, size - 4))
    length = int.from_bytes(file.read(4), "big")
    file.seek(max(0, size - 4 - length))
    return int.from_bytes(file.read(4)[1:], "big") + _FLV_TAG_HEADER != length


def _transport_stream(file: BinaryIO, size: int) -> bool:
    """It states no length, but ends with a whole packet: 188 bytes, which 16 of error correction may follow."""
    file.seek(max(0, size - 204))
    tail = file.read().rjust(204, b"\0")
    return _TS_SYNC not in (tail[0], tail[16]) and any(tail)


_CHECKS = {"mov": _mp4, "avi": _avi, "matroska": _matroska, "asf": _asf, "flv": _flv, "mpegts": _transport_stream}


def is_cut_short(path: Path, demuxer: str) -> bool:
    """`demuxer` is FFmpeg's name for the container."""
    check = _CHECKS.get(demuxer.split(",")[0])
    with path.open("rb") as file:
        return check is not None and check(file, path.stat().st_size)
