"""Whether two answers are the same."""

import math
import re
from collections import Counter, defaultdict
from decimal import Decimal
from enum import Enum

from differential.engines import Answer, Refusal
from differential.queries import Query
from differential.tree import sorted_columns
from differential.value_types import TOLERANCES, Tolerance

INTERNAL = re.compile(
    r"Internal error|bug in DataFusion|panicked|crashed"
    # Rust's debug text.
    r"|\b[A-Z]\w+ \{ \w+:|\b(Some|Column|Literal|Utf8|Utf8View|Int64|Float64|Decimal128|Timestamp|Interval)\("
)
# Classes of SQLSTATE: too many rows from a subquery, and a value that an operation cannot take.
ERRORS_OF_DATA = ("21", "22")


class Fault(Enum):
    WRONG = "wrong answer"
    MISORDERED = "wrong order"
    ANSWERED = "answered an error"
    INTERNAL = "internal error"
    REFUSED = "refused"
    # Of the generator: PostgreSQL's own answer depends on the order of its rows.
    UNDETERMINED = "undetermined"


def fault(query: Query, expected: Answer | Refusal, actual: Answer | Refusal) -> Fault | None:
    if isinstance(actual, Refusal):
        if INTERNAL.search(actual.message):
            return Fault.INTERNAL
        return Fault.REFUSED if isinstance(expected, Answer) else None
    if isinstance(expected, Refusal):
        return Fault.ANSWERED if query.is_strict and expected.code.startswith(ERRORS_OF_DATA) else None
    tolerances = [TOLERANCES.get(query.types.get(name)) for name in expected.names]
    if len(expected.names) != len(actual.names) or not same_rows(expected.rows, actual.rows, tolerances):
        return Fault.WRONG
    keys = [expected.names.index(name) for name in sorted_columns(query.tree) if name in expected.names]
    for theirs, ours in zip(expected.rows, actual.rows, strict=True):
        if any(theirs[key] != ours[key] for key in keys):
            return Fault.MISORDERED
    return None


def same_rows(expected: list[tuple], actual: list[tuple], tolerances: list[Tolerance | None]) -> bool:
    if Counter(expected) == Counter(actual):
        return True
    if len(expected) != len(actual) or not any(tolerances):
        return False

    def exact_part(row: tuple) -> tuple:
        return tuple(value for value, tolerance in zip(row, tolerances, strict=True) if not tolerance)

    unmatched = defaultdict(list)
    for row in actual:
        unmatched[exact_part(row)].append(row)
    for row in expected:
        candidates = unmatched[exact_part(row)]
        match = next((other for other in candidates if all(map(is_close, row, other, tolerances))), None)
        if match is None:
            return False
        candidates.remove(match)
    return True


def is_close(expected, actual, tolerance: Tolerance | None) -> bool:
    if tolerance and all(isinstance(value, int | Decimal) and math.isfinite(value) for value in (expected, actual)):
        return abs(expected - actual) <= tolerance.absolute + tolerance.relative * abs(float(expected))
    return expected == actual


def gist(message: str) -> str:
    """What messages about one cause have in common."""
    message = re.split(r"\n|\. ", message.strip())[0]
    message = re.sub(r"([Ff]unction) '(\w+)'", r"\1 \2", message)
    message = re.sub(r"(?<!\w)'[^']*'|\"[^\"]*\"|`[^`]*`|\b[a-z]\w*\.[a-z]\w*", "…", message)
    return re.sub(r"-?\b\d[\d.:-]*|\b[ctw]\d+\b", "…", re.split(r"(?<=\w)\(|[{\[]", message)[0])[:110]
