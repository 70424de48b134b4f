"""Rows that several topics share."""

from datetime import UTC, date, datetime, time
from decimal import Decimal

import pyarrow as pa

# Every type that a register stores, each with an ordinary value and an awkward one.
TYPES = {
    "flag": (pa.bool_(), True, False),
    "small": (pa.int32(), 7, -(2**31)),
    "big": (pa.int64(), 2**53 + 1, -(2**63)),
    "single": (pa.float32(), 1.5, float("-inf")),
    "wide": (pa.float64(), 0.1, 1.7976931348623157e308),
    "cents": (pa.decimal128(9, 2), Decimal("12.34"), Decimal("-0.01")),
    "money": (pa.decimal128(18, 4), Decimal("1.0001"), Decimal("-99999999999999.9999")),
    "huge": (pa.decimal128(38, 10), Decimal("0.0000000001"), Decimal("-" + "9" * 28 + "." + "9" * 10)),
    "day": (pa.date32(), date(2026, 10, 21), date(1969, 12, 31)),
    "clock": (pa.time64("us"), time(9, 14, 0, 123456), time(0)),
    "wall": (pa.timestamp("us"), datetime(2026, 10, 21, 9, 14, 0, 123456), datetime(1600, 1, 1, 0, 0, 0, 1)),
    "instant": (
        pa.timestamp("us", "UTC"),
        datetime(2026, 10, 21, 7, 14, 0, 654321, UTC),
        datetime(9999, 12, 31, 23, 59, 59, 999999, UTC),
    ),
    "words": (pa.string(), "it's Zürich 東京 🙂?", ""),
    "raw": (pa.binary(), b"\x00\xff\x80", b""),
    "numbers": (pa.list_(pa.int64()), [1, None, 3], []),
    "pair": (pa.struct({"x": pa.int32(), "y": pa.string()}), {"x": 1, "y": "a"}, {"x": None, "y": None}),
    "labels": (pa.map_(pa.string(), pa.int64()), [("a", 1), ("b", None)], []),
    "lines": (
        pa.list_(pa.struct({"sku": pa.string(), "sizes": pa.list_(pa.int32())})),
        [{"sku": "bolt", "sizes": [4, 5]}, {"sku": "nut", "sizes": None}],
        [{"sku": None, "sizes": []}],
    ),
}


def every_type(count: int) -> pa.Table:
    """Numbered rows that take turns at the ordinary values, the awkward ones and NULL."""
    turns = pa.table({name: pa.array([*values, None], kind) for name, (kind, *values) in TYPES.items()})
    return turns.take([row % 3 for row in range(count)]).add_column(0, "id", pa.array(range(count)))


def with_clock_as_text(table: pa.Table) -> pa.Table:
    """As the open formats have it."""
    texts = pa.array([clock and clock.isoformat() for clock in table["clock"].to_pylist()], pa.string())
    return table.set_column(table.column_names.index("clock"), "clock", texts)
