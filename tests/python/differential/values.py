"""The values of rows and of literals. They are few, so that they often meet."""

from random import Random

from differential.value_types import SQL_NAMES, Type

ZONES = [
    *["UTC", "Europe/Oslo", "America/New_York"] * 2,
    "Asia/Kolkata",
    # Its clocks change by half an hour.
    "Australia/Lord_Howe",
    # Its clocks change at midnight.
    "America/Santiago",
]


def split(text: str) -> list[str]:
    return [word.strip() for line in text.strip().splitlines() for word in line.split(";")]


# The first of each is the plainest.
VALUES = {
    Type.INT: split("1; 0; 2; 3; 1; 2; 3; 4; 5; -1; -3; 7; 10"),
    Type.BIGINT: split("1; 0; 2; 3; 4; -2; 7; 100; 3000000000; -5000000000"),
    Type.HUGE: split("""
        1; 2; -1; 2147483647; 2147483648; -2147483648; 9007199254740993; 9007199254740992
        9223372036854775807; -9223372036854775807"""),
    Type.DECIMAL: split("1.5; 0.00; 1.00; 1.0; 2.00; 2.50; -2.5; 0.05; 0.10; -0.5; 3.05; 19.99; 1234.56"),
    Type.DOUBLE: split("1; 0; -0.0; 2; 1.5; 2.5; -2.5; 0.1; 0.05; -0.001; 3; 1000.25; NaN; NaN; Infinity; -Infinity"),
    Type.REAL: split("1; 0; -0.0; 2; 1.5; -2.5; 0.1; 0.05; 3.05; 100.25; NaN; Infinity; -Infinity"),
    Type.TEXT: [
        *["a", "", "a", "b", "A", "ab", "abc", "Ab c", " a ", "a%", "a_c", "%", "a.c", r"a\b", "a,b,c", "it's"],
        *["12", "-3", "é", "Éa", "日本", "a😀", "a\nb", "longer than twelve bytes", "longer than twelve"],
    ],
    Type.BOOL: ["true", "false"],
    Type.TIME: split("12:00:00; 00:00:00; 02:30:00; 10:15:30; 23:30:00; 23:59:59.999999; 10:15:30.5"),
    Type.DATE: split("""
        2024-01-01; 2024-01-31; 2024-02-29; 2024-03-10; 2024-03-30; 2024-03-31; 2024-09-08; 2024-10-27
        2024-12-30; 2023-01-01; 2023-02-28; 2021-01-03; 2025-06-15"""),
    Type.TIMESTAMP: split("""
        2024-01-01 00:00:00; 2024-01-31 10:15:30; 2024-02-29 23:59:59.999999; 2024-03-10 02:30:00
        2024-03-30 02:30:00; 2024-03-31 00:00:00; 2024-03-31 02:30:00; 2024-10-27 02:30:00; 2024-11-03 01:30:00
        2024-09-08 00:00:00; 2024-10-06 02:15:00; 2023-12-31 23:30:00; 2025-06-15 12:00:00.25"""),
    Type.TIMESTAMPTZ: split("""
        2024-01-01 00:00:00+00:00; 2023-12-31 23:30:00+00:00; 2024-02-29 18:45:10.5+00:00; 2024-03-09 07:30:00+00:00
        2024-03-10 07:00:00+00:00; 2024-03-30 01:30:00+00:00; 2024-03-31 00:59:59+00:00; 2024-03-31 03:00:00+02:00
        2024-10-27 00:30:00+00:00; 2024-10-27 01:30:00+00:00; 2024-11-03 01:30:00-04:00; 2024-11-03 01:30:00-05:00
        2024-04-06 14:45:00+00:00; 2024-09-08 12:00:00+00:00; 2025-06-15 12:00:00+05:30"""),
    Type.FAR_DATE: split("2024-01-01; 9999-12-31; 9999-12-31; 1600-02-29; 1600-01-01; 1969-12-31; 2300-07-04"),
    Type.FAR_TIMESTAMP: split("""
        2024-01-01 00:00:00; 9999-12-31 00:00:00; 9999-12-31 23:59:59.999999; 1600-02-29 12:30:00
        1969-12-31 23:59:59.5; 1900-01-01 00:00:00; 2300-07-04 06:00:00"""),
    Type.SPAN: split("""
        1 day; 24 hours; 0 seconds; 1 hour; 90 minutes; 48 hours; 2 days; 30 days; 1 month; 1 year; 1 week; 360 days
        -1 day; -1 month; -90 minutes; 1 month 1 day; 1 day -1 hour; 1.5 seconds; 1.5 days
        1 year 2 months; 02:30:00"""),
}
VALUES[Type.INTERVAL] = VALUES[Type.SPAN]

# What the templates of `forms` put for $NAME. Each is SQL.
WORDS = {
    "COMPARED": split("=; =; <>; <; <=; >; >="),
    "NOT": ["", "NOT"],
    "DISTINCT": ["", "", "", "DISTINCT "],
    "DIRECTION": ["", "", "DESC", "DESC", "NULLS FIRST", "DESC NULLS LAST", "ASC NULLS LAST", "DESC NULLS FIRST"],
    "TRUTH": split("TRUE; FALSE; UNKNOWN"),
    "COUNT": split("0; 1; 1; 2; 3; 5"),
    "POSITIVE": split("1; 2; 3; 4"),
    "SIGNED": split("0; 1; 2; 3; -1; -2"),
    "DIVISOR": split("2; 3; -2; 7"),
    "FACTOR": split("0.5; 1.5; 2.0; 0.25; -1.1"),
    "FRACTION": split("0; 0.25; 0.5; 0.75; 1"),
    "SIDE": split("BOTH; LEADING; TRAILING"),
    "PIECE": split("'a'; 'b'; ''; ','; ' '; 'ab'; 'é'; '%'"),
    "LIKE": split("LIKE; LIKE; ILIKE"),
    "PATTERN": split(r"""
        'a%'; '%a%'; '%c'; '_'; '__'; 'a_c'; 'a\_c'; '%\%'; '%'; ''; 'A%'; 'a'; 'é%'; '%\\%'; 'a.c'; 'a_b'; '%%'
        'longer%s'; '_%_'"""),
    "SIMILAR": split("'a%'; '(a|b)%'; '[0-9]+'; 'a_c'; 'a.c'; 'ab?c?'; '%(b|c)'; 'a|b'; '_{2}'; '[^a]*'; ''"),
    "MATCHES": split("~; ~*; !~; !~*"),
    "REGEX": split(r"'a'; '^a'; 'c$'; '^a.*c$'; '[0-9]+'; '^(a|b)$'; '(a)(.)'; '^$'; '\s'; '^.$'; 'É'; '^ab$'; 'a.b'"),
    "REPLACEMENT": split(r"'x'; ''; '<\&>'; '$1'"),
    "FLAGS": split("'g'; 'i'; 'gi'"),
    "NUMERAL": split("'12'; ' 7 '; '-3'; '+4'; '007'"),
    "DECIMAL_NUMERAL": split("'1.5'; ' 2.25 '; '-.5'; '1e2'; '1.005'; '3.'"),
    "FLOAT_NUMERAL": split("'1.5'; '1e-3'; 'nan'; 'inf'; '-Infinity'; ' 2 '"),
    "TRUTH_TEXT": split("'t'; 'false'; 'yes'; 'off'; '1'; ' TRUE '"),
    "DATE_TEXT": split("'2024-03-31'; '2024-01-01'; '2024-10-27'"),
    "MOMENT_TEXT": split("""
        '2024-03-31'; '2024-03-31 02:30:00'; '2024-10-27 02:30'; '2024-01-05 23:30:00-05'; '2024-11-03T01:30:00'
        '2024-06-01T00:30:00Z'; '2024-06-01 00:30:00.25+05:30'"""),
    "ZONE": [f"'{zone}'" for zone in dict.fromkeys(ZONES)],
    "DATE_FIELD": split("year; month; day; quarter; week; dow; isodow; doy; isoyear; decade; century"),
    "CLOCK_FIELD": split("hour; minute"),
    "SPAN_FIELD": split("year; month; day; hour; minute"),
    "UNIT": split("'year'; 'quarter'; 'month'; 'week'; 'day'; 'day'; 'hour'; 'minute'; 'second'"),
    "STRIDE": [f"INTERVAL '{span}'" for span in split("1 day; 15 minutes; 1 hour; 7 days; 36 hours")],
    "FORWARD": [f"INTERVAL '{span}'" for span in split("1 day; 1 month; 1 year; 90 minutes; 100 years")],
    "EPOCH": split("1700000000; 1711846800; 1729992600; 1704067200"),
    "DATE_FORMAT": split("""
        'YYYY-MM-DD'; 'YYYY-MM'; 'DD/MM/YY'; 'Mon YYYY'; 'FMMonth FMDD, YYYY'; 'Day'; 'Dy DD MON'; 'IYYY-IW'
        'YYYY"Q"Q'; 'DDD D ID'; 'YYYYMMDD'; 'Month'"""),
    "CLOCK_FORMAT": split("'HH24:MI:SS'; 'HH12:MI AM'; 'YYYY-MM-DD HH24:MI'; 'SS.MS'; 'SS.US'; 'HH:MI pm'"),
    "NUMBER_FORMAT": split("'9999.99'; 'FM9990.00'; '0000'; '9,999'"),
}


def quoted(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def literal(kind: Type, value: str | None) -> str:
    kind = Type.INTERVAL if kind is Type.SPAN else kind
    if value is None:
        return f"CAST(NULL AS {SQL_NAMES[kind]})"
    if kind in (Type.INT, Type.BIGINT, Type.HUGE, Type.DECIMAL, Type.BOOL):
        return value
    if kind in (Type.DOUBLE, Type.REAL):
        return f"CAST('{value}' AS {SQL_NAMES[kind]})"
    return quoted(value) if kind is Type.TEXT else f"{SQL_NAMES[kind]} '{value}'"


def random_literal(random: Random, kind: Type, null_share=0.05) -> str:
    return literal(kind, None if random.random() < null_share else random.choice(VALUES[kind]))
