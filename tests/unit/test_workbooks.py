import datetime
import io

import openpyxl
import pytest

from gpuyard_core.errors import BadInputError

VALUES = [[1200.125 + 37 * i, 1.234 * (i % 7)] for i in range(30)]
VALUES = [[round(value, 6) for value in row] for row in VALUES]
HEADER, BODY = ["city", "income", "score"], [["Zürich", *row] for row in VALUES]
CLEAN = [HEADER, *BODY]


def workbook(rows, hidden=(), **others):
    book, file = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for title, cells in {**others, "data": rows}.items():
        page = book.create_sheet(title)
        page.sheet_state = "hidden" if title in hidden else "visible"
        for row in cells:
            page.append(row)
    book.active = len(others)
    book.save(file)
    return file.getvalue()


VARIANTS = {
    "clean": workbook(CLEAN),
    "no header": workbook(BODY),
    "title": workbook([["Survey of 2024"], [], *CLEAN]),
    "starts at C3": workbook([[], [], *([None, None, *row] for row in CLEAN)]),
    "units": workbook([HEADER, [None, "EUR", "points"], *BODY]),
    "blank rows": workbook([*CLEAN[:9], [], [" ", ""], *CLEAN[9:], [], [""]]),
    "totals and a footnote": workbook([*CLEAN, ["Total", *map(sum, zip(*VALUES, strict=True))], [], ["Source: us"]]),
    "totals never worked out": workbook([*CLEAN, ["Total", "=SUM(B2:B31)", "=SUM(C2:C31)"]]),
    "numbers as text": workbook([HEADER, *([city, f" {x:,}", str(y)] for city, x, y in BODY)]),
    "text with decimal commas": workbook([HEADER, *([c, *(str(v).replace(".", ",") for v in r)] for c, *r in BODY)]),
    "dates": workbook([["day", *HEADER], *([datetime.date(2024, 1, 2), *row] for row in BODY)]),
    "cover sheet": workbook(CLEAN, about=[["Survey"], ["Year", 2024]], empty=[]),
    "hidden sheet": workbook(CLEAN, hidden=["old"], old=CLEAN * 2),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_variant_gives_the_clean_workbooks_numbers(read, name):
    assert read(VARIANTS[name]).values.tolist() == VALUES


def test_notes_name_the_sheet_and_the_rows_left_out(read):
    assert read(VARIANTS["cover sheet"]).notes[0] == "Read the sheet 'data', and not about; `sheet` chooses another"
    assert read(VARIANTS["units"]).notes[1] == "Line 2 left out, as a row of units: 'EUR, points'"
    assert read(VARIANTS["blank rows"]).notes[1:] == ["Line 10 left out, as blank", "Line 11 left out, as blank"]


def test_sheet_is_chosen_by_name(read):
    assert read(workbook(CLEAN, small=CLEAN[:3]), sheet=" SMALL").values.tolist() == VALUES[:2]
    with pytest.raises(BadInputError, match="has no sheet 'dat'; did you mean"):
        read(VARIANTS["clean"], sheet="dat")


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ("12o0", "line 6, column 'income': '12o0' is not a number"),
        ("#DIV/0!", "line 6, column 'income': '#DIV/0!' is not a number"),
        (datetime.date(2024, 3, 1), "line 6, column 'income': '2024-03-01"),
        ("=C6*2", "cell B6: its formula has no value yet"),
    ],
)
def test_odd_cell_is_named(read, cell, cause):
    with pytest.raises(BadInputError, match=cause):
        read(workbook([*CLEAN[:5], ["Bern", cell, 1], *CLEAN[5:]]))


def test_workbook_that_is_cut_short_is_refused(read):
    with pytest.raises(BadInputError, match="is cut short or damaged"):
        read(VARIANTS["clean"][:-100])
