"""The files in tests/slt by PostgreSQL's protocol. Each query must give what it gives over Flight SQL."""

import datetime as dt
import json
import math
import re
import uuid
from collections.abc import Iterator
from decimal import Decimal

import psycopg
import pyarrow as pa
import pytest
from psycopg.types.json import set_json_loads
from psycopg.types.string import TextLoader

from harness import ROOT, Server
from postgres_client import connect

FILES = sorted(path.stem for path in (ROOT / "tests/slt").glob("*.slt"))
# These tell of the moment, or differ by design.
NOT_COMPARED = re.compile(
    r"now\(\)|current_date|current_time|random\(|uuid\(|EXPLAIN|system\.queries|information_schema\.columns",
    re.IGNORECASE,
)
# PostgreSQL's protocol takes these, and Flight SQL refuses them.
ONLY_HERE = re.compile(
    r"No transaction is open|BEGIN has no COMMIT|[Aa] script (must end|can only|gives no)|as a script can"
    r"|one statement at a time|statement is empty|is not a statement|would lose the token"
)


def records(name: str) -> Iterator[tuple[str, str]]:
    """Each record's first line, and its SQL."""
    for block in (ROOT / f"tests/slt/{name}.slt").read_text().split("\n\n"):
        lines = [line for line in block.split("\n----")[0].strip().splitlines() if not line.startswith(("#", "skipif"))]
        if lines and lines[0].startswith(("statement", "query")):
            yield lines[0], "\n".join(lines[1:])


def plain(own, kind: pa.DataType, is_in_json: bool = False):
    """A value of either client, in one form."""
    if own is None:
        return None
    if pa.types.is_map(kind):
        pairs = own.items() if isinstance(own, dict) else own
        return {str(key): plain(item, kind.item_type, True) for key, item in pairs}
    if pa.types.is_struct(kind):
        return {field.name: plain(own[field.name], field.type, True) for field in kind}
    if pa.types.is_nested(kind):
        return [plain(item, kind.value_type, is_in_json or pa.types.is_nested(kind.value_type)) for item in own]
    if isinstance(own, pa.MonthDayNano):
        return dt.timedelta(
            days=int(own.months / 12) * 5 + own.months * 30 + own.days, microseconds=own.nanoseconds // 1000
        )
    if pa.types.is_floating(kind):
        return "NaN" if math.isnan(float(own)) else pa.scalar(float(own), kind).as_py()
    if pa.types.is_decimal(kind):
        return Decimal(own)
    if isinstance(own, str) and is_in_json and not pa.types.is_string(kind):
        own = (
            bytes.fromhex(own[2:]) if pa.types.is_binary(kind) else type(pa.scalar(0, kind).as_py()).fromisoformat(own)
        )
    if isinstance(own, dt.datetime) and own.tzinfo:
        return own.astimezone(dt.UTC).isoformat()
    if isinstance(own, dt.datetime):
        return own.isoformat()
    return str(own) if isinstance(own, uuid.UUID) else own


def answer(pg: psycopg.Connection, sql: str, kinds: list[pa.DataType]) -> list:
    cursor = pg.execute(sql)
    each = [zip(row, kinds, cursor.description, strict=True) for row in cursor.fetchall()]
    read = lambda own, kind, column: (  # noqa: E731
        json.loads(own, parse_float=Decimal) if own and column.type_code == 3802 and pa.types.is_nested(kind) else own
    )
    return [[plain(read(own, kind, column), kind) for own, kind, column in row] for row in each]


def connections(server: Server):
    pg = connect(server, prepare_threshold=None)
    set_json_loads(bytes.decode, pg)
    pg.adapters.register_loader("uuid", TextLoader)
    return pg, server.connect()


@pytest.mark.parametrize("name", FILES)
def test_the_file_gives_the_same(server, name):
    (pg, db), differences = connections(server), []
    for head, sql in records(name):
        if sql == "RESTART":
            server.kill()
            pg, db = connections(server.start())
            continue
        at = "SELECT arrow_cast(committed_at, 'Utf8') FROM system.commits WHERE commit = "
        sql = re.sub(r"@time\((\d+)\)", lambda found: server.connect().value(at + found[1]), sql)  # noqa: B023
        refusal = re.match(r"\w+ error(?: \w+:| NotFound$)? ?(.*)", head)
        if refusal and ONLY_HERE.search(refusal[1]):
            continue
        try:
            if (
                refusal
                or NOT_COMPARED.search(sql)
                or not re.match(r"(?i)\s*(SELECT|WITH|FROM|AS OF|VALUES|SHOW|DESC|\()", sql)
            ):
                pg.execute(sql)
                differences += [(sql, "was not refused")] * bool(refusal)
                db.run(*[sql] * bool(re.match(r"(?i)(RE)?SET ", sql)))
                continue
            table = db.arrow(sql)
            ours = answer(pg, sql, table.schema.types)
            theirs = [[plain(own[row].as_py(), own.type) for own in table.columns] for row in range(len(table))]
            if sorted(ours, key=str) != sorted(theirs, key=str):
                differences.append((sql, ours, theirs))
        except (psycopg.DataError, OverflowError, ValueError) as error:
            # Python has no years beyond 1 to 9999.
            is_pythons = not getattr(error, "sqlstate", None) and re.search(
                "year|range|too (large|small)|BC", str(error)
            )
            if not is_pythons and not (refusal and re.search(refusal[1], str(error))):
                differences.append((sql, error))
        except psycopg.Error as error:
            if not (refusal and re.search(refusal[1], str(error))):
                differences.append((sql, error))
    assert not differences, "\n".join(map(str, differences))
