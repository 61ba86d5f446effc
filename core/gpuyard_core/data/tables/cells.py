"""What one cell of a table means."""

import json
import math
import re
from decimal import Decimal
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import pyarrow as pa

Mark = Literal[".", ","]

_MISSING_WORDS = frozenset(
    {"", "na", "n/a", "n.a.", "n.a", "nan", "-nan", "null", "(null)", "none", "nil", "missing", "<na>", "\\n"}
    | {"#n/a", "#na", "#nv", "?", ".", "-", "--", "---", "\N{EN DASH}", "\N{EM DASH}"}
)
# The usual ways to write those, for a reader that compares cells as they are.
NULLS = sorted({case for word in _MISSING_WORDS for case in (word, word.upper(), word.title())} | {"NaN"})
BOOLEANS = {case: float(word == "true") for word in ("true", "false") for case in (word, word.upper(), word.title())}
_SPACES = " '\N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}"
# The minus sign, the en dash, and the full-width forms of East Asian keyboards.
_TO_ASCII = {0x2212: "-", 0x2013: "-", **{0xFEE0 + code: chr(code) for code in range(0x21, 0x7F)}}
# With three decimals, the point may part thousands.
_PLAIN_DECIMALS = re.compile(r"-?[0-9]{1,20}\.([0-9]{1,2}|[0-9]{4,30})")
_PLAIN = re.compile(r"[+-]?[0-9]+")
_CURRENCY = re.compile(r"\s*(?:(?:US|R)?[$€£¥₹]|USD|EUR|GBP|CHF)\s*")
_INFINITY = re.compile(r"[+-]?(inf|infinity|∞)")


def _pattern(mark: str, other: str) -> re.Pattern[str]:
    # Thousands come in threes, or in twos before the last three as in India.
    grouped = rf"[1-9][0-9]{{0,2}}(?:[{other}{_SPACES}][0-9]{{3}})+|[1-9][0-9]?(?:,[0-9]{{2}})+,[0-9]{{3}}(?!,)"
    return re.compile(rf"([+-]?)(?=[{mark}]?[0-9])({grouped}|[0-9]*)(?:[{mark}]([0-9]*))?([eE][+-]?[0-9]+)?")


_POINT, _COMMA = _pattern(".", ","), _pattern(",", ".")


class Readings(NamedTuple):
    """A cell's value if the decimal mark is a point, and if it is a comma."""

    point: float | None
    comma: float | None

    def under(self, mark: Mark) -> float | None:
        return self.point if mark == "." else self.comma


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in _MISSING_WORDS


def is_number(cell: str) -> bool:
    return readings(cell) != (None, None)


def is_text(cell: str) -> bool:
    return not is_number(cell) and not is_missing(cell)


@lru_cache(maxsize=1 << 15)
def readings(cell: str) -> Readings:
    if _PLAIN.fullmatch(cell):
        return Readings(float(cell), float(cell))
    if _PLAIN_DECIMALS.fullmatch(cell):
        return Readings(float(cell), None)
    text = cell.strip().translate(_TO_ASCII)
    if len(text) > 400:
        return Readings(None, None)
    if _INFINITY.fullmatch(text.lower()):
        return Readings(math.inf, math.inf)
    # Spreadsheets mark a number as text with a leading apostrophe or as ="12".
    text, currencies = _CURRENCY.subn("", re.sub(r"^'|^=\"(.*)\"$", r"\1", text), count=1)
    # Accountants write 0 as $ -, and -12 as (12) or 12-.
    text = "0" if currencies and text == "-" else text
    text = re.sub(r"^\((.+)\)$|^(.+)-$", r"-\1\2", text)
    divisor = 100 if text.endswith("%") else 1
    text = text.removesuffix("%").rstrip()
    return Readings(_value(_POINT, text, divisor), _value(_COMMA, text, divisor))


def _value(pattern: re.Pattern[str], text: str, divisor: int) -> float | None:
    if not (found := pattern.fullmatch(text)):
        return None
    sign, whole, fraction, exponent = found.groups("")
    return float(f"{sign}{re.sub('[^0-9]', '', whole)}.{fraction}0{exponent}") / divisor


class NotANumberError(ValueError):
    pass


def to_number(cell: str, mark: Mark | None, usual_mark: Mark) -> float:
    """NaN for a missing cell. Raises ValueError with what is wrong. `mark` is None where no cell has shown it."""
    found = readings(cell)
    value = found.under(mark or usual_mark)
    if value is None and is_missing(cell):
        return math.nan
    if found == (None, None):
        raise NotANumberError("is not a number")
    if value is None:
        problem = f"is not a number with a decimal {'point' if (mark or usual_mark) == '.' else 'comma'}"
        raise ValueError(problem + (", as the others are" if mark else "; set decimal to point or comma"))
    if math.isinf(value):
        raise ValueError("is infinite")
    if not mark and None not in found and ("," if usual_mark == "." else ".") in cell:
        raise ValueError(f"could be {found.point:g} or {found.comma:g}; set decimal to point or comma")
    return value


def vector(cell: str) -> list[float] | None:
    """A list as JSON, Python, NumPy or PostgreSQL prints it."""
    text = cell.strip()
    if text[:1] + text[-1:] not in ("[]", "{}"):
        return None
    words = re.sub(r"np\.\w+\(|[,)]", " ", text[1:-1]).split()
    # NumPy prints a long array as its first and last three entries around an ellipsis.
    absent = ("null", "NULL", "None", "...") if len(words) == 7 else ("null", "NULL", "None")
    try:
        return [math.nan if word in absent else float(word) for word in words]
    except ValueError:
        return None


def as_cell(value: object) -> str:
    """A typed value as the text that reads back as it."""
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, list | dict | bool):
        return json.dumps(value, default=str, ensure_ascii=False)
    text = str(value)
    # 1.234 could be taken for a thousand and more, and 1.2340 cannot.
    return f"{text}0" if isinstance(value, float | Decimal) and re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", text) else text


def values_of(cells: Any) -> list[Any]:
    """Of an Arrow column. Python has no date past the year 9999, which databases use for "never"."""
    try:
        return list(cells.to_pylist())
    except (OverflowError, ValueError):
        return list(map(_value_or_words, cells))


def as_cells(cells: Any) -> list[str]:
    return list(map(as_cell, values_of(cells)))


def as_strings(cells: Any) -> Any:
    return cells if pa.types.is_string(cells.type) else pa.array(as_cells(cells), pa.string())


def is_string(arrow_type: Any) -> bool:
    return bool(pa.types.is_string(arrow_type) or pa.types.is_large_string(arrow_type))


def is_numeric(arrow_type: Any) -> bool:
    return bool(pa.types.is_integer(arrow_type) or pa.types.is_floating(arrow_type))


def _value_or_words(cell: Any) -> object:
    try:
        return cell.as_py()
    except (OverflowError, ValueError):
        return "a date past the calendar's range"
