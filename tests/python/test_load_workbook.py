"""Loading .xlsx workbooks, as openpyxl, XlsxWriter and pandas write them."""

import gzip
import io
import zipfile
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import pandas
import pytest
import xlsxwriter
from openpyxl.utils.datetime import CALENDAR_MAC_1904

from harness import asofdb
from loading import Loader, assert_says, save, workbook

NAME = {"name": "book.xlsx"}
SHEET = "xl/worksheets/sheet1.xml"


@pytest.fixture(scope="module")
def loader(tmp_path_factory):
    yield from Loader.start(tmp_path_factory.mktemp("workbook"))


def formatted(**formats):
    """Gives each named column a number format."""

    def change(sheet):
        for column, code in formats.items():
            for cell in sheet[column][1:]:
                cell.number_format = code

    return change


def repacked(book: bytes, change) -> bytes:
    with (
        zipfile.ZipFile(io.BytesIO(book)) as old,
        zipfile.ZipFile(sink := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, change(old.read(name)) if name == SHEET else old.read(name))
    return sink.getvalue()


@pytest.mark.parametrize("is_1904", [False, True])
def test_cells_keep_their_types(loader, is_1904):
    columns = {
        "Order ID": [1, -2],
        "price": [Decimal("10.5"), 3],
        "ratio": [1 / 3, 2],
        "paid": [True, False],
        "day": [date(2026, 3, 4), date(9999, 12, 31)],
        "seen": [datetime(2026, 10, 21, 9, 14, 59, 999000), datetime(1904, 1, 2)],
        "opens": [time(9, 30), time(0)],
        "zip": ["01234", "99999"],
        "code": ["12", "13"],
        "note": [" Zürich\n'=1 ", None],
    }

    def change(sheet):
        formatted(B='#,##0.00 "kr";[Red]-#,##0.00')(sheet)
        sheet.parent.epoch = CALENDAR_MAC_1904 if is_1904 else sheet.parent.epoch

    found = loader.table(workbook([list(columns), *zip(*columns.values(), strict=True)], change), **NAME)
    assert found.to_pydict() == {name.lower().replace(" ", "_"): values for name, values in columns.items()}
    kinds = "int64|decimal128(18, 2)|double|bool|date32[day]|timestamp[us]|time64[us]|string|string|string"
    assert "|".join(map(str, found.schema.types)) == kinds


def test_cells_go_into_the_types_of_a_register(loader):
    book = workbook([list("abcdefg"), [7, "1.234,50", 20261021, "21.10.2026", datetime(2026, 1, 1, 12), 0.1, "[1]"]])
    into = "a VARCHAR, b DECIMAL(8,2), c DATE, d DATE, e TIMESTAMPTZ, f REAL, g INT[]"
    [found] = loader.rows(book, "--time-zone", "Europe/Oslo", into=into, **NAME)
    day = date(2026, 10, 21)
    assert found == ("7", Decimal("1234.5"), day, day, datetime(2026, 1, 1, 11, tzinfo=UTC), pytest.approx(0.1), [1])


def test_zeros_that_a_format_shows_are_kept(loader):
    book = workbook(
        [["zip", "ssn", "mixed", "n"], [2134, 12345678, "007", "12"], [10001, 1, 8, 13]],
        formatted(A="00000", B=r"000\-00\-0000"),
    )
    assert loader.rows(book, **NAME) == [("02134", "012-34-5678", "007", 12), ("10001", "000-00-0001", "8", 13)]
    assert "may be a code" in loader.refused(workbook([["zip"], ["02134"]]), into="zip INT", **NAME)


def test_amounts_that_are_stored_as_text_are_numbers(loader):
    book = workbook([["code", "amount"], ["12", "1.234,50"], ["13", "7"]])
    assert loader.rows(book, **NAME) == [("12", Decimal("1234.5")), ("13", 7)]


def test_texts_that_would_be_one_number_stay_text(loader):
    assert loader.rows(workbook([["version"], ["1.10"], ["1.1"]]), **NAME) == [("1.10",), ("1.1",)]


def test_old_dates_and_durations(loader):
    book = workbook([["day", "took"], [59, timedelta(hours=36)], [61, timedelta(seconds=61.5)]], formatted(A="d/m/yy"))
    assert loader.rows(book, **NAME) == [(date(1900, 2, 28), "36:00:00"), (date(1900, 3, 1), "00:01:01.500")]


@pytest.mark.parametrize("number", [60, 0, -1, 3e6, 1e300])
def test_a_date_that_is_none_is_refused(loader, number):
    assert "cell A2 is formatted as a date" in loader.refused(
        workbook([["day"], [number]], formatted(A="d/m/yy")), **NAME
    )


def calculated(*cells) -> bytes:
    """Each row has a formula, with the value that a spreadsheet stored for it."""
    with xlsxwriter.Workbook(sink := io.BytesIO()) as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["id", "value"])
        for row, (formula, value) in enumerate(cells, 1):
            sheet.write_number(row, 0, row)
            sheet.write_formula(row, 1, formula, None, value)
    return sink.getvalue()


def test_formulas_give_their_stored_values(loader):
    book = calculated(("=0.1+0.2", 0.1 + 0.2), ("=NA()", "#N/A"), ("=SUM(A2:A3)", 3))
    assert loader.rows(book, **NAME) == [(1, Decimal("0.3")), (2, None), (3, 3)]
    assert loader.rows(book, into="id INT, value DOUBLE", **NAME)[0] == (1, 0.1 + 0.2)


def test_an_error_is_no_value_even_among_text(loader):
    book = calculated(('="a"', "a"), ('="b"', "b"), ("=1/0", "#DIV/0!"))
    assert_says(loader.refused(book, **NAME), "cell B4", "--null '#DIV/0!'")
    assert loader.rows(book, "--null", "#DIV/0!", **NAME) == [(1, "a"), (2, "b"), (3, None)]


@pytest.mark.parametrize("into", [None, "id VARCHAR, value BIGINT"])
@pytest.mark.parametrize(
    ("book", "cause"),
    [
        (workbook([["id", "value"], ["a", "=1+1"]]), "cell B2 has a formula that was never calculated"),
        (calculated(("=1", 1), ("=2", 2), ("=SUM(B$2:B3)", 3)), "cell B4 adds up its own column"),
        (calculated(("=1", 1), ("=SUBTOTAL(109,[value])", 1)), "cell B3 adds up its own column"),
        (workbook([["id", "value"], ["a", 1], [None, 2]], lambda own: own.merge_cells("A2:A3")), "cell A2 is merged"),
        (workbook([["id", "value"], *[["a", 1]] * 9, ["b", 2, None, "note"]]), "cell D11 has a value"),
        (workbook([]), "no sheet that shows has any values"),
        (workbook([["id"], ["a"]])[:-30], "damaged"),
        (repacked(workbook([["id"], ["a"]]), lambda xml: xml[: xml.index(b"</sheetData>")]), "damaged"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", "Save it as .xlsx"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_be_misread_is_refused(loader, into, book, cause):
    assert cause in loader.refused(book, into=into, **NAME)


def test_a_long_number_is_not_taken_for_exact(loader):
    book = workbook([["card"], [4.111111111111111e18]])
    assert "may have lost digits" in loader.refused(book, into="card BIGINT", **NAME)


@pytest.mark.parametrize("into", [None, "id INT, name VARCHAR"])
def test_a_title_and_empty_rows_and_columns_are_passed_over(loader, into):
    lines = [[], [None, "Customers"], [], [None, "ID", None, "Name"], [None, 1, None, "a"], [" "], [None, 2]]

    def change(sheet):
        sheet.merge_cells("B2:D3")
        sheet["XFD1048576"].number_format = "0.00"

    assert loader.rows(workbook(lines, change), into=into, **NAME) == [(1, "a"), (2, None)]


def test_flags_place_the_header(loader):
    book = workbook([[1, "a"], [2, "b"]])
    assert "--columns" in loader.refused(book, **NAME)
    assert loader.rows(book, "--columns", "id,name", "--skip", "1", **NAME) == [(2, "b")]


def test_the_index_of_pandas(loader):
    pandas.DataFrame({"name": ["a", "b"]}).to_excel(sink := io.BytesIO())
    assert loader.rows(sink.getvalue(), **NAME) == [(0, "a"), (1, "b")]
    assert loader.rows(gzip.compress(sink.getvalue()), into="name VARCHAR", name="no-extension") == [("a",), ("b",)]


def test_sheets(loader):
    def with_others(state):
        def change(sheet):
            sheet.parent.create_sheet("Empty", 0)
            other = sheet.parent.create_sheet("Q 2")
            other.sheet_state, other["A1"], other["A2"] = state, "id", 2

        return workbook([["id"], [1]], change)

    assert loader.rows(with_others("hidden"), **NAME) == [(1,)]
    book = with_others("visible")
    assert "several sheets with values: Sheet, 'Q 2'. Name one with --sheet" in loader.refused(book, **NAME)
    assert "no sheet Q3. It has Empty, Sheet, 'Q 2'" in loader.refused(book, "--sheet", "Q3", **NAME)
    table = loader.register()
    for sheet in "sheet", "Q 2":
        assert "only the sheet" in loader.run(table, book, "--sheet", sheet, **NAME).stderr
    assert "--again" in loader.run(table, with_others("hidden"), status=1, **NAME).stderr
    assert loader.read(table)["id"].to_pylist() == [1, 2]


def test_a_workbook_that_unpacks_to_too_much(loader):
    bomb = repacked(
        workbook([["id"], [1]]), lambda xml: xml.replace(b"<sheetData>", b"<sheetData>" + b" " * (80 << 20))
    )
    size = zipfile.ZipFile(io.BytesIO(bomb)).getinfo(SHEET).file_size
    for book in bomb, bomb.replace(size.to_bytes(4, "little"), (100).to_bytes(4, "little")):
        assert "it unpacks to more than 64 MiB" in loader.refused(book, **NAME)


def test_a_sparse_sheet_that_spans_too_much(loader):
    book = workbook([{"A": "id", "XFD": "far"}, *([n] for n in range(13_000))])
    assert "span more than 200000000 cells" in loader.refused(book, **NAME)


def test_a_size_that_is_misstated_loses_no_rows(loader):
    book = repacked(workbook([["id"], [1], [2]]), lambda xml: xml.replace(b'ref="A1:A3"', b'ref="A1"'))
    assert loader.rows(book, **NAME) == [(1,), (2,)]


class Pipe(io.BytesIO):
    """Makes a zip file put each checksum after its part."""

    def seek(self, *_):
        raise OSError


@pytest.mark.parametrize("sink", [io.BytesIO, Pipe])
def test_a_changed_letter_is_noticed(loader, sink):
    old = zipfile.ZipFile(io.BytesIO(calculated(("=1", 1))))
    with zipfile.ZipFile(sink := sink(), "w", zipfile.ZIP_DEFLATED, compresslevel=0) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    assert loader.table(sink.getvalue(), **NAME).to_pydict() == {"id": [1], "value": [1]}
    assert "checksum" in loader.refused(sink.getvalue().replace(b"<t>value<", b"<t>valve<"), **NAME)


def test_import_reads_them_too(data, tmp_path):
    book = save(tmp_path / "o.xlsx", workbook([["id", "at"], [2, datetime(2024, 1, 2)], [1, datetime(2024, 1, 1, 12)]]))
    asofdb("import", "--data", data, f"orders:at={book}")
    sql = "AS OF '2024-01-01 12:00' SELECT id FROM orders"
    assert asofdb("sql", "--data", data, "--format", "csv", "-c", sql).stdout == "id\n1\n"
