"""Columns of every type in the shapes that Parquet encodes differently, and random queries of one such column."""

from collections.abc import Callable
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from math import inf, nan
from random import Random
from typing import NamedTuple

import pyarrow as pa

EPOCH = datetime(1970, 1, 1)
ORDERS = ["NULLS FIRST", "NULLS LAST", "DESC NULLS FIRST", "DESC NULLS LAST"]
COMPARISONS = ["=", "<>", "<", "<=", ">", ">="]


class Kind(NamedTuple):
    sql: str
    arrow: pa.DataType
    # From a number between -5,000 and 5,000, mostly in the same order.
    value: Callable[[int], object]
    extremes: list

    def literal(self, value) -> str:
        text = value.decode() if isinstance(value, bytes) else f"{value:f}" if isinstance(value, Decimal) else value
        return f"CAST('{text}' AS {self.sql})"


def decimal(precision: int, scale: int) -> Kind:
    most = 10**precision - 1

    def scaled(digits: int) -> Decimal:
        return Decimal(f"{max(-most, min(most, digits))}e-{scale}")

    step, arrow = max(1, most // 5000), pa.decimal128(precision, scale)
    return Kind(f"DECIMAL({precision},{scale})", arrow, lambda n: scaled(n * step), [scaled(-most), scaled(most)])


def moment(n: int) -> datetime:
    return EPOCH + timedelta(hours=7 * n, microseconds=n)


MOMENTS = [datetime(1, 1, 2), datetime(9999, 12, 30, 23, 59, 59, 999999)]
SCALARS = {
    "small": Kind("INT", pa.int32(), lambda n: n, [-(2**31), 2**31 - 1]),
    "big": Kind("BIGINT", pa.int64(), lambda n: n * (2**40 + 1), [-(2**63), 2**63 - 1]),
    **{f"d{p}": decimal(p, s) for p, s in [(1, 0), (5, 2), (9, 9), (15, 2), (18, 4), (19, 0), (38, 10)]},
    "single": Kind("REAL", pa.float32(), lambda n: n / 4, [nan, -inf, inf]),
    "wide": Kind("DOUBLE", pa.float64(), lambda n: n / 10, [nan, -1.7976931348623157e308, 5e-324]),
    "born": Kind("DATE", pa.date32(), lambda n: date(1970, 1, 1) + timedelta(n), [date.min, date.max]),
    "clock": Kind("TIME", pa.time64("us"), lambda n: (EPOCH + timedelta(0, 43200 + 8 * n, n)).time(), [time.max]),
    "wall": Kind("TIMESTAMP", pa.timestamp("us"), moment, MOMENTS),
    "instant": Kind(
        "TIMESTAMPTZ",
        pa.timestamp("us", "UTC"),
        lambda n: moment(n).replace(tzinfo=UTC),
        [extreme.replace(tzinfo=UTC) for extreme in MOMENTS],
    ),
    "flag": Kind("BOOLEAN", pa.bool_(), lambda n: n > 0, [True, False]),
    "code": Kind("VARCHAR", pa.string(), lambda n: f"{n + 5000:05}" if n else "", ["", "twelve bytes", "🙂"]),
    # These differ only after the bytes that Parquet's bounds keep.
    "prose": Kind("VARCHAR", pa.string(), lambda n: f"{'é' * 33}{n + 5000:05}", ["", "\U0010ffff" * 20]),
    "raw": Kind("BYTEA", pa.binary(), lambda n: b"%05d" % (n + 5000), [b"", b"\x00", b"\xff" * 70]),
}
NESTED = {
    "numbers": Kind("", pa.list_(pa.int64()), lambda n: [n, None, 1][: n % 4], [[]]),
    "pair": Kind("", pa.struct({"x": pa.int32(), "y": pa.string()}), lambda n: {"x": n, "y": str(n)}, [{}]),
    "labels": Kind("", pa.map_(pa.string(), pa.int64()), lambda n: [("a", n), ("b", None)][: n % 3], [[]]),
}


class Shape(NamedTuple):
    rows: int
    least: int
    distinct: int
    is_sorted: bool = False
    null_share: float = 0
    extreme_share: float = 0


def typed_rows(random: Random, first_id: int, shape: Shape) -> pa.Table:
    columns = {"id": pa.array(range(first_id, first_id + shape.rows))}
    for name, kind in (SCALARS | NESTED).items():
        values = [kind.value(shape.least + n) for n in range(shape.distinct)]
        picks = [row * shape.distinct // shape.rows for row in range(shape.rows)]
        if not shape.is_sorted:
            random.shuffle(picks)
        for row in random.sample(range(shape.rows), int(shape.rows * shape.extreme_share)):
            picks[row] = shape.distinct + row % len(kind.extremes)
        for row in random.sample(range(shape.rows), int(shape.rows * shape.null_share)):
            picks[row] = None
        columns[name] = pa.array(values + kind.extremes, kind.arrow).take(pa.array(picks, pa.int32()))
    return pa.table(columns)


def condition(random: Random, name: str, shapes: list[Shape]) -> str:
    """Its constants lie at the bounds of some file, where pruning could be off by one."""
    kind = SCALARS[name]

    def constant() -> str:
        shape = random.choice(shapes)
        edge = shape.least + random.choice([-1, 0, 0, 1, shape.distinct // 2, shape.distinct - 1, shape.distinct])
        is_extreme = random.random() < 0.15 and name not in ("raw", "wall", "instant")
        return kind.literal(random.choice(kind.extremes) if is_extreme else kind.value(edge))

    negation = random.choice(["", "NOT "])
    return random.choice(
        [
            *[f"{name} {random.choice(COMPARISONS)} {constant()}"] * 4,
            f"{name} {negation}BETWEEN {constant()} AND {constant()}",
            f"{name} {negation}IN ({', '.join(constant() for _ in range(random.choice([2, 5, 25])))})",
            f"{name} IS {negation}NULL",
            f"({name} IS {negation}DISTINCT FROM {constant()})",
            f"({name} IS NULL OR {name} > {constant()})",
            f"coalesce({name}, {constant()}) <= {constant()}",
        ]
    )


def scan_queries(random: Random, name: str, shapes: list[Shape]) -> list[str]:
    def where(column=name) -> str:
        return condition(random, column, shapes)

    other, order, count = random.choice([*SCALARS]), random.choice(ORDERS), random.choice([1, 7, 300])
    shown, start = ", ".join(random.sample([*SCALARS, *NESTED], 3)), random.randrange(sum(s.rows for s in shapes))
    return [
        f"SELECT count(*), sum(id) FROM typed WHERE {where()}",
        f"SELECT count(*), count({name}), min({name}), max({name}) FROM typed"
        + random.choice(["", f" WHERE {where()} {random.choice(['AND', 'OR'])} {where(other)}"]),
        f"SELECT id, {shown} FROM typed WHERE {where()} AND id BETWEEN {start} AND {start + 400}",
        random.choice(
            [
                f"SELECT {name} FROM typed ORDER BY {name} {order} LIMIT {count}",
                f"SELECT id, {name} FROM typed WHERE {where(other)} ORDER BY {name} {order}, id LIMIT {count}",
                f"SELECT {name}, count(*) FROM typed GROUP BY {name} ORDER BY {name} {order} LIMIT {count}",
            ]
        ),
        f"SELECT count(*), sum(id) FROM typed WHERE {name} IN "
        f"(SELECT {name} FROM typed WHERE id BETWEEN {start} AND {start + random.choice([0, 5, 90])})",
    ]
