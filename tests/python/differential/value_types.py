"""The types of generated expressions. They are finer than SQL's, to say where a value is safe to use."""

from enum import Enum
from typing import NamedTuple


class Type(Enum):
    # Small, so that arithmetic never overflows: an error would depend on the order of evaluation.
    INT = "INT"
    BIGINT = "BIGINT"
    # A BIGINT that may be at the end of its range.
    HUGE = "HUGE"
    DECIMAL = "DECIMAL"
    DOUBLE = "DOUBLE"
    REAL = "REAL"
    TEXT = "TEXT"
    BOOL = "BOOL"
    TIME = "TIME"
    # In years for which every database of zones has the same rules.
    DATE = "DATE"
    TIMESTAMP = "TIMESTAMP"
    TIMESTAMPTZ = "TIMESTAMPTZ"
    # From 1600 to 9999, so they never go forward, nor through a zone.
    FAR_DATE = "FAR_DATE"
    FAR_TIMESTAMP = "FAR_TIMESTAMP"
    # An interval whose fields are determined. After DISTINCT or min, '24 hours' may stand for '1 day'.
    SPAN = "SPAN"
    INTERVAL = "INTERVAL"
    # The rest are only shown, and never compared, sorted or grouped.
    QUOTIENT = "QUOTIENT"
    ROUNDED = "ROUNDED"
    ACCUMULATED = "ACCUMULATED"
    ACCUMULATED_REAL = "ACCUMULATED_REAL"
    SHOWN = "SHOWN"


class Tolerance(NamedTuple):
    relative: float
    absolute: float


TOLERANCES = {
    # We keep ten digits after the point, and PostgreSQL sixteen in all.
    Type.QUOTIENT: Tolerance(1e-15, 0.51e-10),
    # A DOUBLE's last digits, where PostgreSQL has numeric or another maths library.
    Type.ROUNDED: Tolerance(1e-14, 1e-15),
    # Floats that may be added up in any order.
    Type.ACCUMULATED: Tolerance(1e-9, 1e-9),
    Type.ACCUMULATED_REAL: Tolerance(1e-4, 1e-3),
}
ONLY_SHOWN = [*TOLERANCES, Type.SHOWN]

SQL_NAMES = {
    Type.INT: "INT",
    Type.BIGINT: "BIGINT",
    Type.HUGE: "BIGINT",
    Type.DECIMAL: "DECIMAL(8,2)",
    Type.DOUBLE: "DOUBLE PRECISION",
    Type.REAL: "REAL",
    Type.TEXT: "VARCHAR",
    Type.BOOL: "BOOLEAN",
    Type.TIME: "TIME",
    Type.DATE: "DATE",
    Type.TIMESTAMP: "TIMESTAMP",
    Type.TIMESTAMPTZ: "TIMESTAMPTZ",
    Type.FAR_DATE: "DATE",
    Type.FAR_TIMESTAMP: "TIMESTAMP",
    Type.INTERVAL: "INTERVAL",
}
# Those that a column of a subquery can have.
COLUMN_TYPES = list(SQL_NAMES)

NARROWER = {
    Type.BIGINT: [Type.INT],
    Type.HUGE: [Type.BIGINT, Type.INT],
    Type.FAR_DATE: [Type.DATE],
    Type.FAR_TIMESTAMP: [Type.TIMESTAMP],
    Type.INTERVAL: [Type.SPAN],
}


def fits(given, wanted) -> bool:
    return given == wanted or given in NARROWER.get(wanted, ())
