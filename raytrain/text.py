"""Text files in the encodings that editors and spreadsheets save."""

import codecs
import re

from raytrain.errors import InputError

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def decode_text(raw: bytes | bytearray, where: str) -> str:
    """Decode UTF-8, UTF-16, UTF-32 or Windows-1252, and end every line with `\\n`. `where` names the file in errors."""
    for encoding in _likely_encodings(raw):
        try:
            text = raw.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            if encoding == "cp1252":
                _refuse_other_encodings(raw, where)
            return text.replace("\r\n", "\n").replace("\r", "\n")
        if (
            text[: text.index("\0")].replace("\t", " ").replace("\r", "").replace("\n", "").isprintable()
            and text[0] != "\0"
        ):
            line = text.count("\n", 0, text.index("\0")) + 1
            raise InputError(
                f"{where} line {line}: holds a NUL character, so it is damaged or not a text file; remove it"
            )
    raise InputError(f"{where}: not a text file in UTF-8, UTF-16 or Windows-1252; save it as UTF-8")


def _refuse_other_encodings(raw: bytes | bytearray, where: str) -> None:
    """Nearly any bytes decode as Windows-1252, which would turn every letter beyond ASCII into nonsense."""
    text = raw.decode("utf-8", "replace")
    wrong = text.count("\ufffd")
    if len(text) - len(text.encode("ascii", "ignore")) > 2 * wrong:
        line = text.count("\n", 0, text.index("\ufffd")) + 1
        raise InputError(f"{where} line {line}: is cut short, or is not UTF-8 like the rest; save it all as UTF-8")
    # Western languages have accented letters here and there, and other scripts have nothing else.
    in_runs = sum(len(run) for run in re.findall(rb"[\xa1-\xff]{4,}", raw) if len(set(run)) > 2)
    if 2 * in_runs > len(raw) - len(raw.decode("ascii", "ignore")):
        raise InputError(f"{where}: seems to be in an encoding such as GBK or Windows-1251; save it as UTF-8")


def _likely_encodings(raw: bytes | bytearray) -> tuple[str, ...]:
    for mark, encoding in _MARKS:
        if raw.startswith(mark):
            return (encoding,)
    head = raw[:4096]
    if head.count(0) > len(head) // 4:
        return ("utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be",)
    return ("utf-8", "cp1252")
