"""How a text file is split into rows and cells."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass

from gpuyard_core.data.options import TableOptions
from gpuyard_core.data.tables.cells import Mark, is_number
from gpuyard_core.data.tables.header import Row, holds_numbers, number_columns, usual_width
from gpuyard_core.errors import BadInputError

# In order of preference: a rarer character is less likely to stand inside a cell.
_SEPARATORS = ("\t", ";", "|", ",", " ")
# No text holds this, so each line is one cell.
_NO_SEPARATOR = "\x1f"
_SAMPLE_LINES, _MOST_LINES = 60, 2000
csv.field_size_limit(1 << 24)


@dataclass(frozen=True)
class Dialect:
    file: str
    separator: str
    quote: str = '"'
    # Whether a quote inside a cell is written \", as by Spark and R's write.table.
    has_backslashes: bool = False

    @property
    def usual_mark(self) -> Mark:
        return "," if self.separator == ";" else "."

    @property
    def is_untidy(self) -> bool:
        return self.separator in (_NO_SEPARATOR, " ") or self.has_backslashes

    def tidy(self, text: str) -> str:
        """In whitespace-separated text, any run of spaces and tabs is one separator."""
        if self.has_backslashes:
            text = re.sub(r'\\([\\"])', lambda found: found[1].replace('"', '""'), text)
        if self.separator == _NO_SEPARATOR:
            # pandas writes a missing value so, where an empty line would be no row.
            return re.sub(r'(?m)^""$', "NA", text)
        return "\n".join(" ".join(line.split()) for line in text.split("\n")) if self.separator == " " else text

    def rows(self, text: str, first_line: int = 1, blank: bool = False) -> Iterator[Row]:
        """Each row with the line that it starts on. With `blank`, also those that are only separators."""
        lines = io.StringIO(self.tidy(text))
        reader = csv.reader(lines, delimiter=self.separator, quotechar=self.quote, skipinitialspace=True)
        line = first_line
        try:
            for cells in reader:
                if reader.line_num + first_line > line + 1:
                    self._check_quotes(cells, line)
                if any(map(str.strip, cells)) or (blank and len(cells) > 1):
                    yield Row(line, cells)
                line = first_line + reader.line_num
        except csv.Error as error:
            raise BadInputError(f"{self.file}, line {line}: a quote is never closed ({error})") from None

    def _check_quotes(self, cells: list[str], line: int) -> None:
        """Two stray quotes make one cell of all the rows between them."""
        for index, cell in enumerate(cells):
            first, line_break, _ = cell.partition("\n")
            # Prose has a space after its commas.
            rest = [] if f"{self.separator} " in first else first.split(self.separator)[1:]
            if line_break and len(rest) == len(cells) - index - 1 and 2 * sum(map(is_number, rest)) >= len(rest) > 0:
                raise BadInputError(
                    f"{self.file}, line {line}: a quote opens here and swallows the rows below; remove it"
                )


def find_dialect(file: str, text: str, options: TableOptions) -> Dialect:
    """The separator that puts the most lines in rows of one width, with numbers in them."""
    # Where quotes are doubled, a backslash and a quote are followed by another quote or by the cell's end.
    escapes = bool(re.search(r'\\"[^",;\t|\n]', text)) or ('\\""' in text and '""' not in text.replace('\\"', "x"))
    text = _first_rows(text)
    single_quoted = '"' not in text and re.search(r"(^|[,;\t|])'[^'\n]*'([,;\t|]|$)", text, re.MULTILINE)
    quote = "'" if single_quoted else '"'
    if options.separator:
        return Dialect(file, options.separator, quote, escapes)
    scored = [(_score(d, text), d) for s in _SEPARATORS if s in text and (d := Dialect(file, s, quote, escapes))]
    # Only where spaces part nothing but numbers, as in 1,5 2,5, do they beat a separator that parts every line evenly.
    if any(d.separator != " " and _parts_evenly(d, text) for _, d in scored):
        scored = [(score, d) for score, d in scored if d.separator != " " or score[2]]
    (has_numbers, *_), dialect = max(scored, key=lambda pair: pair[0], default=((False,), Dialect(file, ",")))
    one_column = Dialect(file, _NO_SEPARATOR, quote)
    rows = list(one_column.rows(text))
    if not has_numbers:
        # Words between spaces are a name, such as "ankle boot", and no table.
        if dialect.separator == " " and options.numbers_optional:
            return one_column
        return one_column if 2 * sum(is_number(row.cells[0]) for row in rows) >= len(rows) else dialect
    # Under a one-word header, 1,5 may be one number or two.
    body = [row.cells[0] for row in rows[1:]]
    headed = not rows[0].is_comment and not is_number(rows[0].cells[0]) and dialect.separator not in rows[0].cells[0]
    if dialect.separator == "," and headed and all(map(is_number, body)) and options.header is not False:
        if options.decimal == "auto":
            reason = f"{body[0]!r} could be one number or two; set decimal to comma, or header to false"
            raise BadInputError(f"{file}, line {rows[1].line}: {reason}")
        return one_column
    return dialect


def _first_rows(text: str) -> str:
    """The first lines, to the end of a quoted cell. Of many comments only the last is there, which may be a header."""
    lines, count, quotes = list[str](), 0, 0
    for line in io.StringIO(text):
        if not count and line.startswith("# ") and lines:
            lines[-1] = "\n"
        lines.append(line)
        quotes += line.count('"')
        count += bool(count or not line.startswith("# "))
        if count >= (_MOST_LINES if quotes % 2 else _SAMPLE_LINES):
            break
    return "".join(lines)


def _parts_evenly(dialect: Dialect, text: str) -> bool:
    widths = [len(row.cells) for row in dialect.rows(text) if not row.is_comment]
    return len(widths) > 1 and len(set(widths)) == 1 and widths[0] > 1


def _score(dialect: Dialect, text: str) -> tuple[bool, int, bool]:
    rows = list(dialect.rows(text))
    width = usual_width(rows) if rows else 0
    alike = sum(len(row.cells) == width for row in rows)
    with_numbers = sum(any(map(holds_numbers, row.cells)) for row in rows if len(row.cells) == width)
    numeric = number_columns(rows, width)
    lines = sum(1 + "".join(row.cells).count("\n") for row in rows if len(row.cells) == width)
    return width > 1 and bool(numeric) and 4 * with_numbers >= alike, lines * (width > 1), len(numeric) == width
