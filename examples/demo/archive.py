"""The demo's real work. Handlers are ordinary functions, so a plain loop can call them too."""

import re
import zlib
from dataclasses import dataclass
from pathlib import Path

CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class Summary:
    size: int
    packed_size: int
    packed_crc: int
    matches: int


def pack_and_search(path: Path, pattern: bytes) -> Summary:
    """Compress a file, and count the matches of `pattern` in it. Nothing is written."""
    compressor = zlib.compressobj()
    size = packed_size = packed_crc = matches = 0
    with path.open("rb") as file:
        while chunk := file.read(CHUNK_BYTES) + file.readline(CHUNK_BYTES):
            packed = compressor.compress(chunk)
            size += len(chunk)
            packed_size += len(packed)
            packed_crc = zlib.crc32(packed, packed_crc)
            matches += len(re.findall(pattern, chunk))
    tail = compressor.flush()
    return Summary(size, packed_size + len(tail), zlib.crc32(tail, packed_crc), matches)
