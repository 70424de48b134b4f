"""Checks that two engines gave the same answer."""

import math
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

Row = tuple[Any, ...]
# Engines keep different numbers of digits of an average or a quotient. The fewest is six after the point.
ABSOLUTE_TOLERANCE = 1e-6
RELATIVE_TOLERANCE = 1e-10


def rows_of(table: pa.Table) -> list[Row]:
    return list(zip(*(column.to_pylist() for column in table.columns), strict=True))


def is_same(ours: Any, theirs: Any) -> bool:
    """Exact, unless one side is a float."""
    if ours is not None and theirs is not None and (isinstance(ours, float) or isinstance(theirs, float)):
        return math.isclose(ours, theirs, rel_tol=RELATIVE_TOLERANCE, abs_tol=ABSOLUTE_TOLERANCE)
    return bool(ours == theirs)


def check_rows(what: str, found: Sequence[Row], expected: Sequence[Row]) -> None:
    if len(found) != len(expected):
        raise RuntimeError(f"the answers differ: {what} has {len(found)} rows, and not {len(expected)}")
    for row, wanted in zip(found, expected, strict=True):
        if row != wanted and not (len(row) == len(wanted) and all(map(is_same, row, wanted))):
            raise RuntimeError(f"the answers differ: {what} has {row}, and not {wanted}")


def in_order(table: pa.Table) -> pa.Table:
    return table.sort_by([(name, "ascending") for name in table.column_names])


def check(what: str, found: pa.Table, expected: pa.Table) -> None:
    """The rows may come in any order."""
    found, expected = in_order(found), in_order(expected)
    # Equal columns spare making Python values of millions of rows.
    if found.columns != expected.columns:
        check_rows(what, rows_of(found), rows_of(expected))


def check_ordered(what: str, found: pa.Table, expected: pa.Table, order: Sequence[str], limit: int | None) -> None:
    """Rows that tie may come in any order, and of those that tie at the limit, each engine may keep any."""
    keys = rows_of(expected.select(order))
    check_rows(what, rows_of(found.select(order)), keys)
    certain = keys.index(keys[-1]) if len(keys) == limit else len(keys)
    check_rows(what, sorted(rows_of(found)[:certain]), sorted(rows_of(expected)[:certain]))
