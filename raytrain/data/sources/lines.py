"""The text of a manifest, whatever its encoding, and within limits."""

import gzip
import zlib
from collections.abc import Iterator

from raytrain.errors import InputError
from raytrain.files import Location
from raytrain.text import decode_text

MAX_LINE_BYTES = 64 << 20
MAX_FILE_BYTES = 8 << 30  # unzipped
BLOCK = 1 << 20
ROWS_PER_PART = 50_000


def read_text(path: str) -> str:
    location = Location.of(path)
    if not location.exists():
        raise InputError(f"'{location.name}' not found (looked in {location.parent})")
    raw, line_start = bytearray(), 0
    try:
        with location.open() as file:
            zipped = file.read(2) == b"\x1f\x8b"
            file.seek(0)
            stream = gzip.GzipFile(fileobj=file, mode="rb") if zipped else file
            while block := stream.read(BLOCK):
                if (last := max(block.rfind(b"\n"), block.rfind(b"\r"))) >= 0:
                    line_start = len(raw) + last
                raw += block
                if len(raw) - line_start > MAX_LINE_BYTES:
                    line = raw.count(b"\n") + 1
                    raise InputError(
                        f"{path} line {line}: a line may be {MAX_LINE_BYTES >> 20} MiB at most; "
                        "keep long sequences in files of their own, or in Parquet"
                    )
                if len(raw) > MAX_FILE_BYTES:
                    raise InputError(f"{path}: a manifest may be {MAX_FILE_BYTES >> 30} GiB at most; split it")
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is truncated or damaged: {error}") from None
    if raw.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{path} is a spreadsheet or a zip file, not text; save it as CSV")
    # Files that were joined have a byte order mark in the middle, and old Windows programs end with Ctrl-Z.
    return decode_text(raw, path).removeprefix("\ufeff").replace("\n\ufeff", "\n").rstrip("\x1a")


def lines_of(text: str) -> Iterator[str]:
    """Without their ends. Only `\\n` ends a line, and only a block of them is held at a time."""
    start = 0
    while start < len(text):
        stop = text.find("\n", start + BLOCK)
        stop = len(text) if stop < 0 else stop
        yield from text[start:stop].split("\n")
        start = stop + 1
