"""Files as people save them give the rows of a clean file, or a message that says what to settle."""

import codecs
import csv
import gzip
import io
import json
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pytest

from harness import rows
from loading import Loader, assert_says

COLUMNS = "order_id BIGINT, zip VARCHAR, customer VARCHAR, amount DECIMAL(12,2), due DATE, is_paid BOOLEAN"
NAMES = [column.split()[0] for column in COLUMNS.split(", ")]
ROWS = [
    (1, "01234", "Müller & Söhne", Decimal("1234567.89"), date(2026, 4, 3), True),
    (2, "99999", 'Café "Zoë"; 5 €, net', Decimal("-0.10"), date(2026, 10, 21), False),
    (3, "00007", "two\nlines", Decimal("1500.00"), date(2025, 12, 31), True),
    (4, None, None, None, None, None),
]
BOTH = pytest.mark.parametrize("into", [None, COLUMNS], ids=["new", "existing"])


@pytest.fixture(scope="module")
def loader(tmp_path_factory):
    yield from Loader.start(tmp_path_factory.mktemp("forms"))


def spelled(value, marks=("", "."), day="%Y-%m-%d"):
    if isinstance(value, Decimal):
        return f"{value:,}".translate({ord(","): marks[0], ord("."): marks[1]})
    return value.strftime(day) if isinstance(value, date) else value


def as_csv(delimiter=",", names=NAMES, end="\n", quoting=csv.QUOTE_MINIMAL, above=(), between=(), **spelling) -> str:
    writer = csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator=end, quoting=quoting)
    writer.writerows([*above, names])
    for row in ROWS:
        writer.writerows([[spelled(value, **spelling) for value in row], *between])
    return text.getvalue()


def as_json(names=NAMES, end="\n", escape=False, has_nulls=True, **spelling) -> str:
    def member(name, value):
        is_number = isinstance(value, Decimal) and "marks" not in spelling
        return f'"{name}":{value if is_number else json.dumps(spelled(value, **spelling), ensure_ascii=escape)}'

    pairs = [[pair for pair in zip(names, row, strict=True) if has_nulls or pair[1] is not None] for row in ROWS]
    return "".join("{" + ",".join(member(*pair) for pair in row) + "}" + end for row in pairs)


ENCODED = {
    "clean": str.encode,
    "utf-8-bom": lambda text: text.encode("utf-8-sig"),
    "utf-16le-bom": lambda text: codecs.BOM_UTF16_LE + text.encode("utf-16le"),
    "utf-16be-bom": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16be"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "gzip-in-parts": lambda text: gzip.compress(text[:50].encode()) + gzip.compress(text[50:].encode()),
    "no-last-newline": lambda text: text.rstrip("\n").encode(),
}
DAYS = ["%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%m/%d/%y", "%d-%m-%Y", "%Y/%m/%d", "%d-%b-%y", "%B %d, %Y", "%d %b %Y"]
SHARED_FORMS = {
    "crlf": {"end": "\r\n"},
    "upper-case": {"names": [name.upper() for name in NAMES]},
    "spaces-in-names": {"names": [name.replace("_", " ").title() for name in NAMES]},
    "spaces-around-names": {"names": [f" {name} " for name in NAMES]},
} | {day: {"day": day} for day in DAYS}
CSV_FORMS = {
    **{name: encode(as_csv()) for name, encode in ENCODED.items()},
    **{name: as_csv(**form) for name, form in SHARED_FORMS.items()},
    "semicolon": as_csv(";"),
    "tab": as_csv("\t"),
    "bar": as_csv("|"),
    "sep-line": "sep=;\r\n" + as_csv(";"),
    "all-quoted": as_csv(quoting=csv.QUOTE_ALL),
    "decimal-comma": as_csv(";", marks=("", ",")),
    "decimal-comma-quoted": as_csv(marks=("", ",")),
    "thousands-comma": as_csv(marks=(",", ".")),
    "thousands-point": as_csv(";", marks=(".", ",")),
    "thousands-space": as_csv(";", marks=("\N{NO-BREAK SPACE}", ",")),
    "thousands-apostrophe": as_csv(";", marks=("'", ".")),
    "title": "Open orders, October\n" + as_csv(),
    "title-with-a-quote": 'Orders of 5" bolts\nPrinted 21.10.2026\n\n' + as_csv(";"),
    "title-padded": as_csv(above=[["Open orders", *[""] * 5], ["Printed", "2026-10-21", *[""] * 4], [""] * 6]),
    "blank-lines": "\n" + as_csv(between=[[]]),
    "blank-rows": as_csv(";", between=[[""] * 6]),
    "empty-last-column": as_csv(end=",\n"),
    "german-excel": as_csv(";", end="\r\n", above=[["Aufträge"]], marks=(".", ","), day="%d.%m.%Y"),
    "excel-unicode-text": as_csv("\t", end="\r\n", marks=(",", "."), day="%m/%d/%Y").encode("utf-16"),
}
JSON_FORMS = {
    **{name: encode(as_json()) for name, encode in ENCODED.items()},
    **{name: as_json(**form) for name, form in SHARED_FORMS.items()},
    "blank-lines": "\n" + as_json(end="\n \n"),
    "escapes": as_json(escape=True),
    "absent-keys": as_json(has_nulls=False),
    "array": "[\n" + as_json(end=",\n").rstrip(",\n") + "\n]",
}


@BOTH
@pytest.mark.parametrize("form", CSV_FORMS)
def test_csv(loader, form, into):
    found = loader.table(CSV_FORMS[form], into=into)
    assert (found.column_names, rows(found)) == (NAMES, ROWS)


@BOTH
@pytest.mark.parametrize("form", JSON_FORMS)
def test_json_lines(loader, form, into):
    found = loader.table(JSON_FORMS[form], into=into, name="file.jsonl")
    assert (found.column_names, rows(found)) == (NAMES, ROWS)


@pytest.mark.parametrize("marks", [("", "."), ("", ","), (",", "."), (".", ",")], ids=str)
def test_json_strings_fill_a_column_of_numbers(loader, marks):
    assert loader.rows(as_json(marks=marks), into=COLUMNS, name="file.jsonl") == ROWS


def column(*values: str, delimiter=";") -> str:
    """A file whose second column, `v`, has these values."""
    return f"id{delimiter}v\n" + "".join(f"{number}{delimiter}{value}\n" for number, value in enumerate(values))


def values(loader, content, *flags, kind=None) -> list:
    return loader.table(content, *flags, into=kind and f"id INT, v {kind}")["v"].to_pylist()


@pytest.mark.parametrize("is_new", [True, False], ids=["new", "existing"])
@pytest.mark.parametrize(
    ("text", "kind", "flag", "readings"),
    [
        ("03/04/2026", "DATE", "--date-order", {"dmy": date(2026, 4, 3), "mdy": date(2026, 3, 4)}),
        ("03-04-05", "DATE", "--date-order", {"dmy": date(2005, 4, 3), "ymd": date(2003, 4, 5)}),
        ("1.234", "DECIMAL(9,3)", "--decimal", {"point": Decimal("1.234"), "comma": 1234}),
        ("1,234", "DECIMAL(9,3)", "--decimal", {"point": 1234, "comma": Decimal("1.234")}),
    ],
)
def test_an_ambiguous_value_names_the_flag_that_settles_it(loader, text, kind, flag, readings, is_new):
    kind = None if is_new else kind
    message = loader.refused(column("", text), into=kind and f"id INT, v {kind}")
    for part in "line 3", "column v", text, flag:
        assert part in message
    for choice, value in readings.items():
        assert values(loader, column(text), flag, choice, kind=kind) == [value]


def test_one_late_value_settles_its_column(loader):
    assert values(loader, column(*["03/04/2026"] * 9000, "04/13/2026"))[0] == date(2026, 3, 4)
    assert values(loader, column(*["1.234"] * 9000, "0,5"))[0] == 1234


def test_one_column_settles_another(loader):
    text = "qty;price;due;sent\n1.234;0,5;03/04/2026;21/10/2026\n"
    assert loader.rows(text) == [(1234, Decimal("0.5"), date(2026, 4, 3), date(2026, 10, 21))]


def test_between_commas_a_point_is_a_decimal_point(loader):
    assert values(loader, column("1.234", delimiter=",")) == [Decimal("1.234")]
    assert loader.rows('{"v": "1.234"}', into="v DECIMAL(9,3)") == [(Decimal("1.234"),)]
    assert "--decimal" in loader.refused(column('"1,234"', delimiter=","))


@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_list_does_not_make_thousands_of_another_column(loader, delimiter):
    text = f'kg{delimiter}lines\n1.250{delimiter}"1,2"\n'
    assert_says(loader.refused(text), "line 2", "column kg", "1.250", "--decimal point")
    assert loader.rows(text, "--decimal", "point") == [(Decimal("1.250"), "1,2")]
    assert loader.rows(text, "--decimal", "comma") == [(1250, Decimal("1.2"))]


def test_between_commas_no_other_column_makes_thousands_of_a_point(loader):
    assert_says(loader.refused('kg,price\n1.250,"0,5"\n'), "column kg", "--decimal")
    assert loader.rows('kg,lines\n1.250,"1,2"\n', into="kg DECIMAL(9,3), lines VARCHAR") == [(Decimal("1.25"), "1,2")]


@pytest.mark.parametrize(
    ("delimiter", "texts", "mark", "first"),
    [
        (",", ["101,102"], "point", 101102),
        (",", ["101,102", "101,102,103", "7"], "point", 101102),
        (",", ["1,2", "3,4"], "comma", Decimal("1.2")),
        (";", ["101 102"], "point", 101102),
        ("\t", ["192.168.100.200"], "comma", 192168100200),
    ],
    ids=str,
)
def test_a_number_that_may_be_a_list_is_refused(loader, delimiter, texts, mark, first):
    price = "2.5" if mark == "point" else "2"
    content = f"price{delimiter}v\n" + "".join(f'{price}{delimiter}"{text}"\n' for text in texts)
    assert_says(loader.refused(content), "line 2", "column v", texts[0], f"--decimal {mark}", "--text v")
    assert values(loader, content, "--text", "v") == texts
    assert values(loader, content, "--decimal", mark)[0] == first


def test_a_list_does_not_become_one_number_of_an_existing_column(loader):
    assert "101,102" in loader.refused('price,v\n2.5,"101,102"\n', into="price DOUBLE, v BIGINT")


def test_one_sure_number_shows_that_its_column_has_no_lists(loader):
    assert values(loader, 'price,v\n2.5,"101,102"\n3.5,"1,000"\n') == [101102, 1000]


@pytest.mark.parametrize("stray", ["#DIV/0!", "kg", "-", "<0.5", "12 kg", "1O.5", "2026-10-21"])
@pytest.mark.parametrize("place", [0, 2])
def test_stray_text_among_numbers_is_refused(loader, stray, place):
    texts, numbers = ["9.50", "10.25"], [Decimal("9.50"), Decimal("10.25")]
    texts.insert(place, stray)
    numbers.insert(place, None)
    assert_says(loader.refused(column(*texts)), f"line {place + 2}", "column v", stray, "--null", "--text v")
    assert values(loader, column(*texts), "--null", stray) == numbers
    assert values(loader, column(*texts), "--text", "V") == texts


@pytest.mark.parametrize(
    ("content", "stray"),
    [
        (column("9", "#DIV/0!", "#REF!", "#VALUE!"), "#DIV/0!"),
        (column("9", "missing", "missing", "missing"), "missing"),
        (column("2026-10-21", "0000-00-00", "2026-10-22"), "0000-00-00"),
        (column("2026-10-21", "46316", "2026-10-22"), "46316"),
        (column("9.50", "07.25", "10.25"), "--number v"),
        ('{"v": 9.5}\n\n{"v": "#DIV/0!"}\n', "#DIV/0!"),
        ('{"v": 9.5}\n\n{"v": "10.25"}\n', "--number v"),
    ],
    ids=range(7),
)
def test_other_strays_are_refused(loader, content, stray):
    assert_says(loader.refused(content), "line 3", "column v", stray, "--text v")


def test_a_stray_within_a_json_value_is_refused(loader):
    text = '{"v":{"kg":9.5}}\n{"v":{"kg":"#DIV/0!"}}\n'
    assert_says(loader.refused(text), "column v", "numbers and text", "--text v")
    assert values(loader, text, "--text", "v") == ['{"kg":9.5}', '{"kg":"#DIV/0!"}']


def test_an_exponent_among_fractions_is_no_code(loader):
    assert values(loader, column("0.5", "1e5")) == [Decimal("0.5"), 100_000]


def test_times_with_and_without_an_offset_are_instants(loader):
    found = values(loader, column("2026-10-21 09:14", "2026-10-21 07:14Z"), "--time-zone", "Europe/Oslo")
    assert found == [datetime(2026, 10, 21, 7, 14, tzinfo=UTC)] * 2


@pytest.mark.parametrize("flag", ["--text", "--number"])
def test_a_flag_must_name_a_column(loader, flag):
    assert_says(loader.run(loader.register(), column("1"), flag, "w", status=1).stderr, flag, "w", "id, v")


@pytest.mark.parametrize(("kind", "texts"), [("DATE", ["21/10/2026", "10/21/2026"]), ("DECIMAL(9,2)", ["1,5", "2.5"])])
def test_a_column_has_one_spelling(loader, kind, texts):
    assert "column v" in loader.refused(column(*texts), into=f"id INT, v {kind}")
    assert_says(loader.refused(column(*texts)), "column v", "--text v")
    assert values(loader, column(*texts), "--text", "v") == texts


@pytest.mark.parametrize(
    "texts",
    [
        ["007", "12"],
        ["+4712345678"],
        ["12E3", "15"],
        ["1.2.10"],
        ["10.100.200.250"],
        ["NA", "NO", "null"],
        ["$5", "€5"],
        ["9" * 39],
        [" padded ", "x"],
        ["536365", "536366", "536367", "C536379", "85123A", "POST"],
        ["S", "M", "L", "42"],
        ["red", "NaN", "NaN", "NaN"],
    ],
    ids=str,
)
def test_codes_stay_text(loader, texts):
    assert values(loader, column(*texts, delimiter=",")) == texts


def test_money_never_passes_through_a_float(loader):
    amounts = ["12345678901234567890.123456789", "0.100000000", "9007199254740993"]
    expected = [Decimal(amount) for amount in amounts]
    assert values(loader, column(*amounts)) == expected
    for kind in None, "DECIMAL(38,9)":
        assert values(loader, "".join(f'{{"v": {amount}}}\n' for amount in amounts), kind=kind) == expected


@pytest.mark.parametrize("amount", ["12345678901234567.89", "9007199254740993", "0.10"])
def test_an_exponent_does_not_cost_the_column_its_digits(loader, amount):
    expected = [Decimal(amount), Decimal("0.01")]
    assert values(loader, column(amount, "1e-2")) == expected
    assert values(loader, f'{{"v": {amount}}}\n{{"v": 1e-2}}\n') == expected


def test_numbers_beyond_any_decimal_are_floats(loader):
    assert values(loader, column("1.5e300", "2e-300", "0.25")) == [1.5e300, 2e-300, 0.25]


@pytest.mark.parametrize("into", [None, "id INT, v BIGINT"], ids=["new", "existing"])
def test_a_code_that_a_spreadsheet_shortened_is_refused(loader, into):
    message = loader.refused(column("4006381333931", "4.00638E+12"), into=into)
    for part in "line 3", "column v", "4.00638E+12":
        assert part in message


def test_amounts_as_accountants_write_them(loader):
    texts = ["$1,234.50", "(12.00)", "7.25-", "-$3", "\N{MINUS SIGN}4", "12,34,567.00", "N/A"]
    assert values(loader, column(*texts)) == [Decimal("1234.5"), -12, Decimal("-7.25"), -3, -4, 1234567, None]


def test_two_currencies_are_not_added_up(loader):
    assert "column v" in loader.refused(column("$5", "€5"), into="id INT, v DECIMAL(9,2)")


def test_a_spreadsheets_code_keeps_its_zeros(loader):
    assert values(loader, column('="007"', '="012"')) == ["007", "012"]


def test_a_formula_in_quotes_is_text(loader):
    assert values(loader, column('"=""012"""')) == ['="012"']


def test_times(loader):
    texts = ["2026-10-21 21:14", "2026-10-21T21:14:00", "21.10.2026 21:14", "Oct 21, 2026 9:14 PM"]
    assert values(loader, column(*texts)) == [datetime(2026, 10, 21, 21, 14)] * 4
    assert values(loader, column("10/21/2026 12:05:00 AM")) == [datetime(2026, 10, 21, 0, 5)]
    texts = ["2026-10-21T07:14:00Z", "2026-10-21 09:14+02:00", "2026-10-21 09:14:00+02", "2026-10-21 07:14:00 UTC"]
    instant = datetime(2026, 10, 21, 7, 14, tzinfo=UTC)
    assert values(loader, column(*texts, "Wed, 21 Oct 2026 03:14:00 -0400")) == [instant] * 5
    assert values(loader, column("2026-10-21 09:14"), "--time-zone", "Europe/Oslo", kind="TIMESTAMPTZ") == [instant]
    assert values(loader, column("20261021"), kind="DATE") == [date(2026, 10, 21)]


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("windows-1252", "Zürich"),
        ("windows-1250", "Łódź"),
        ("windows-1250", "Dvořák"),
        ("windows-1251", "Москва и Казань"),
        ("shift_jis", "東京都の倉庫"),
    ],
)
def test_another_character_set_is_named_and_not_guessed(loader, encoding, text):
    for content in column(text), f'\n{{"v": "{text}"}}':
        assert_says(loader.refused(content.encode(encoding)), "line 2", "not UTF-8", "--encoding windows-1252")
        assert values(loader, content.encode(encoding), "--encoding", encoding) == [text]


def test_utf_16_without_a_mark_is_named(loader):
    content = column("Oslo").encode("utf-16le")
    assert "--encoding utf-16le" in loader.refused(content)
    assert values(loader, content, "--encoding", "utf-16le") == ["Oslo"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_outranks_the_flag(loader, encoding):
    assert values(loader, column("Łódź").encode(encoding), "--encoding", "windows-1252") == ["Łódź"]


def test_a_late_accent_is_placed(loader):
    assert "line 9002" in loader.refused(column(*["plain text"] * 9000, "Zürich").encode("cp1252"))


def test_two_character_sets_in_one_file_are_refused(loader):
    assert "line 3" in loader.refused("id,v\n1,Zürich\n".encode() + "2,Zürich\n".encode("cp1252"))


def test_a_file_with_no_header_needs_its_columns(loader):
    assert "--columns" in loader.refused("1,a\n2,b\n")
    assert loader.table("1,a\n2,b\n", "--columns", "id,v").to_pydict() == {"id": [1, 2], "v": ["a", "b"]}


RAGGED = {
    "last": ("name,city\nAnn,Oslo\nBo,Rome\nCy,Paris, TX\n", "line 4"),
    "middle": ("name,city\nAnn,Oslo\nCy,Paris, TX\nDi,Austin, TX\n", "line 3"),
    "all": ("name,city\nCy,Paris, TX\nDi,Austin, TX\n", "line 2"),
    "twice-as-wide": ("name,city\nCy,Paris,TX,none\nDi,Austin,TX,1\nEd,Waco,TX,2\n", "line 2"),
    "one-of-many": ("name,city\n" + "Ann,Oslo\n" * 9 + "Cy,Paris, TX\n", "line 11"),
    "after-a-blank": ("name,city\nAnn,Oslo\n\nCy,Paris, TX\nDi,Austin, TX\n", "line 4"),
    "hidden-by-an-empty-field": ("name,city,note\nAnn,Oslo,x\nCy,Paris, TX,\n", "line 3"),
    "hidden-in-the-first-row": ("name,city,note\nCy,Paris, TX,\nAnn,Oslo,x\n", "line 2"),
    "under-an-empty-name": ("name,city,\nAnn,Oslo,\nCy,Paris, TX\n", "line 3"),
    "two-tables": ("name,city\nAnn,Oslo\n\nname,city,note,n\nBo,Rome,x,1\nCy,Bern,y,2\n", "line 4"),
}


@pytest.mark.parametrize("into", [None, "name VARCHAR, city VARCHAR, note VARCHAR, n INT"], ids=["new", "existing"])
@pytest.mark.parametrize("form", RAGGED)
def test_a_row_with_too_many_fields_is_never_taken_for_the_header(loader, form, into):
    content, line = RAGGED[form]
    assert_says(loader.refused(content, into=into), line, "--skip")


def test_a_title_that_may_be_a_header_is_not_dropped(loader):
    text = "name\nSmith, John\nLee, Al\n"
    assert_says(loader.refused(text), "line 2", "--skip 1", "--skip 0")
    assert loader.rows(text, "--skip", "0") == [("Smith, John",), ("Lee, Al",)]
    assert loader.rows(text, "--skip", "1") == [("Lee", "Al")]
    assert loader.rows("People\n\nname,city\nAnn,Oslo\n") == [("Ann", "Oslo")]


def test_rows_above_the_header_are_not_dropped(loader):
    assert "line 2" in loader.refused("1,a\nid,note\n2,b\n", into="id INT, note VARCHAR")


@pytest.mark.parametrize(
    ("text", "index"),
    [(",name,n\n0,Ann,5\n1,,\n", [0, 1]), ('"","name","n"\n"1","Ann",5\n"2",NA,NA\n', [1, 2])],
    ids=["pandas", "r"],
)
def test_the_default_csv_of_a_data_frame(loader, text, index):
    columns = {"name": ["Ann", None], "n": [5, None]}
    assert loader.table(text).to_pydict() == {"column_1": index, **columns}
    assert loader.table(text, into="column_1 INT, name VARCHAR, n INT")["column_1"].to_pylist() == index
    assert loader.table(text, into="name VARCHAR, n INT").to_pydict() == columns


def test_a_header_with_a_gap_is_not_taken_for_a_title(loader):
    text = ",name\nx,anna\ny,ben\n"
    assert loader.table(text).to_pydict() == {"column_1": ["x", "y"], "name": ["anna", "ben"]}
    assert_says(loader.refused(text, into="name VARCHAR"), "column 1", "no name", "--skip 1 --columns")
    assert loader.table("a,,,d\n1,,3,4\n").to_pydict() == {"a": [1], "column_3": [3], "d": [4]}


@pytest.mark.parametrize(
    "texts",
    [['"Heroes" by Bowie', "x"], ['"open', "x"], ['"Heroes"', '5" bolt'], ["x"] * 9000 + ['"a" b']],
    ids=["closed", "open", "beside-a-bare-quote", "late"],
)
@pytest.mark.parametrize("delimiter", "\t|")
def test_between_tabs_a_quote_may_be_text(loader, texts, delimiter):
    assert values(loader, column(*texts, delimiter=delimiter)) == texts


def test_between_tabs_a_name_may_begin_with_a_quote(loader):
    assert loader.table('"a"b\tv\n1\t"x"\n').to_pydict() == {'"a"b': [1], "v": ['"x"']}


def test_quotes_that_may_swallow_rows_are_settled_by_a_flag(loader):
    content = column('"open', "x", '12"', delimiter="\t")
    assert_says(loader.refused(content), "line 2", "--quoting none", "--quoting csv")
    assert values(loader, content, "--quoting", "none") == ['"open', "x", '12"']
    assert values(loader, content, "--quoting", "csv") == ["open\n1\tx\n2\t12"]


def test_a_cut_file_that_quotes_is_not_read_as_one_that_does_not(loader):
    assert "line 3 opens a quote" in loader.refused(column('"a ""b"""', '"cut', delimiter="\t"))


def test_one_column_is_not_split(loader):
    assert loader.rows("amount\n1,5\n22,75\n") == [(Decimal("1.5"),), (Decimal("22.75"),)]


def test_flags_settle_the_layout(loader):
    text = "a:b\nc:d\nid:v\n1:-\n2:7\n"
    assert loader.rows(text, "--delimiter", ":", "--skip", "2", "--null", "-") == [(1, None), (2, 7)]
    assert loader.rows("id\n1\n", "--file-format", "csv", name="misnamed.json") == [(1,)]


def test_what_was_unusual_is_said(loader):
    content = CSV_FORMS["german-excel"].encode("cp1252")
    said = loader.run(loader.register(), content, "--encoding", "windows-1252").stderr
    for part in "windows-1252", "';'", "line 2", "decimal commas":
        assert part in said
    assert loader.run(loader.register(), CSV_FORMS["clean"]).stderr == ""


def test_json_brings_nested_values_and_late_keys(loader):
    text = '{"id":1,"code":"12","lines":[{"sku":"a","qty":1}]}\n{"ID":2,"lines":[{"qty":2.5}],"late":true}\n'
    found = loader.table(text, name="no-extension")
    assert found.to_pydict() == {
        "id": [1, 2],
        "code": ["12", None],
        "lines": [[{"sku": "a", "qty": 1}], [{"sku": None, "qty": Decimal("2.5")}]],
        "late": [None, True],
    }
    assert found["id"].type == pa.int64()


def test_a_row_of_totals_is_refused(loader):
    assert "line 4 seems to be a row of totals" in loader.refused("id,v\n1,10\n2,20\nTotal,30\n")
