"""The type of a column of text, as people and spreadsheets write values."""

import json
import re
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

_BLANK = r"(?i)^(|na|n/a|#n/a|nan|null|none|-|–|—)$"  # noqa: RUF001
_SPACES = "[ \u00a0\u202f\u2009'\u2019]"
_WHOLE = r"^[-+]?(0|[1-9]\d{0,17})$"
_LIKE_A_NUMBER = r"^[-+]?[\d.,]+$"
_LIST = r"^(\[([-+\d\s.,eE\[\]]|nan|inf|np\.\w+\(|\))*\])?$"
# From how Python and NumPy print numbers to how JSON writes them.
_TO_JSON = [
    (r"np\.\w+\(|\)", ""),
    (r"(?<=\d)\.(?!\d)", ".0"),
    (r"(?<=[\w\]])\s+(?=[-\w\[])", ","),
    ("nan", "NaN"),
    ("inf", "Infinity"),
]


def _number(decimal: str) -> str:
    """Leading zeros, and more digits than an integer holds, mark a code and not a number."""
    point, group = (r"\.", ",") if decimal == "." else (",", r"\.")
    whole = rf"(0|[1-9]\d{{0,17}}|[1-9]\d{{0,2}}({group}\d{{3}})+|[1-9]\d{{0,2}}(({_SPACES.replace(' ', '')})\d{{3}})+)"
    spaced = rf"[1-9]\d{{0,2}}( \d{{3}})+{point}\d+"  # without decimals, `1 234` may be two tokens
    return rf"(?i)^[-+]?(({whole}({point}\d*)?|{point}\d+|{spaced})(e[-+]?\d+)?|inf)$"


def _all_match(values: pa.Array, pattern: str) -> bool:
    # Most columns are told by their first values, which spares a pass over millions.
    return all(pc.all(pc.match_substring_regex(part, pattern), min_count=0).as_py() for part in (values[:100], values))


def _filled(values: pa.Array) -> pa.Array:
    values = pc.if_else(pc.match_substring_regex(values, _BLANK), None, values)
    return pc.replace_substring(values, "\u2212", "-")


def decimal_marks(values: pa.Array) -> set[str]:
    """The decimal marks with which every cell is a number."""
    if not any(_all_match(_filled(values[:100]), _number(mark)) for mark in ".,"):
        return set()
    filled = _filled(values)
    return {mark for mark in ".," if _all_match(filled, _number(mark))} if filled.null_count < len(filled) else set()


def first_with(values: pa.Array, marks: str) -> int:
    """The first cell with one of these marks, or -1."""
    return pc.index(pc.match_substring_regex(values, f"[{marks}]"), True).as_py()


def as_numbers(values: pa.Array, decimal: str) -> pa.Array:
    values = _filled(values)
    if not _all_match(values, _WHOLE):
        values = pc.replace_substring_regex(values, f"{_SPACES}|[{',' if decimal == '.' else '.'}]", "")
    if _all_match(values, _WHOLE):
        return pc.utf8_ltrim(values, "+").cast(pa.int64())
    return pc.replace_substring(values, ",", ".").cast(pa.float64())


def as_booleans(values: pa.Array) -> pa.Array | None:
    if not _all_match(values, r"(?i)^(true|false|)$") or _all_match(values, "^$"):
        return None
    return pc.if_else(pc.equal(values, ""), None, pc.equal(pc.utf8_lower(values), "true"))


def as_lists(values: pa.Array) -> list[Any] | None:
    """Cells such as `[1, 2, 3]` or `[1. 2. nan]`, which is how pandas saves lists and arrays."""
    if not _all_match(values, _LIST) or _all_match(values, "^$"):
        return None
    try:
        return [_as_list(cell) if cell else None for cell in values.to_pylist()]
    except (ValueError, RecursionError):
        return None


def _as_list(cell: str) -> Any:
    try:
        return json.loads(cell)
    except ValueError:
        for pattern, replacement in _TO_JSON:
            cell = re.sub(pattern, replacement, cell)
        return json.loads(cell)


def first_shortened(values: pa.Array) -> int:
    """In a column of printed arrays, the first like `[1 2 ... 9]`; else -1."""
    if not _all_match(values, _LIST):
        return -1
    return pc.index(pc.match_substring_regex(values, r"(?s)\d.*\.\.\."), True).as_py()


def mixes_marks(values: pa.Array) -> bool:
    """Of a column that is not numbers by either decimal mark."""
    return not _all_match(values, _BLANK) and _all_match(values, f"{_BLANK}|{_number('.')}|{_number(',')}")


def odd_one_out(values: pa.Array) -> int:
    """In a column of text that is nearly all numbers, the first cell that is not one; else -1."""
    if (pc.mean(pc.match_substring_regex(values[:1000], _LIKE_A_NUMBER)).as_py() or 0) < 0.75:
        return -1
    return pc.index(pc.match_substring_regex(_filled(values), _LIKE_A_NUMBER), False).as_py()
