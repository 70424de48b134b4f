"""Cuts and corrupts input at random: each attempt must commit once and whole, or not at all, and never panic or hang.

Some damage leaves a valid file, such as a changed digit, or a cut between two rows. Then another reader is the judge.
"""

import csv
import gzip
import io
import json
import os
import random
import subprocess
from contextlib import closing
from http.client import HTTPConnection

import fastavro
import pyarrow as pa
import pytest

from harness import BINARY, DEADLINE_SECONDS, environment, rows
from loading import Loader, avro, parquet, save

SEED = int(os.environ.get("ASOFDB_TEST_SEED", "1"))
SCALE = int(os.environ.get("ASOFDB_TEST_FUZZ", "1"))
COLUMNS = "id BIGINT, note VARCHAR, sizes BIGINT[]"
FIELDS = {"id": "long", "note": ["null", "string"], "sizes": {"type": "array", "items": "long"}}
RECORDS = [{"id": n, "note": f'Zürich, "{n}"' if n % 5 else None, "sizes": [n * 1000] * (n % 3)} for n in range(60)]
WHOLE = [tuple(record.values()) for record in RECORDS]


def as_csv() -> bytes:
    csv.writer(text := io.StringIO()).writerows([FIELDS, *WHOLE])
    return text.getvalue().encode()


def read_csv(content: bytes) -> list[tuple]:
    records = filter(None, csv.reader(io.StringIO(content.decode(), newline="")))
    return [(int(a) if a else None, b or None, json.loads(c or "null")) for a, b, c in list(records)[1:]]


def by_name(records) -> list[tuple]:
    """Names match in any case."""
    return [tuple({key.lower(): own for key, own in record.items()}.get(name) for name in FIELDS) for record in records]


def read_avro(content: bytes) -> list[tuple]:
    return by_name(fastavro.reader(io.BytesIO(content)))


def read_json(content: bytes) -> list[tuple]:
    # DOS ends a file with Ctrl-Z, which stays when files are joined.
    return by_name(json.loads(line) for line in content.replace(b"\x1a", b"\n").split(b"\n") if line)


# With no judge, a checksum guards the file, so it must give all of its rows or none.
INPUTS = {
    "csv": (as_csv(), read_csv),
    "csv.gz": (gzip.compress(as_csv(), mtime=0), None),
    "jsonl": ("".join(json.dumps(record) + "\n" for record in RECORDS).encode(), read_json),
    "parquet": (parquet(pa.Table.from_pylist(RECORDS), row_group_size=20, write_page_checksum=True), None),
} | {
    f"{codec}.avro": (avro(FIELDS, RECORDS, codec=codec, sync_interval=300), read_avro)
    for codec in ["null", "deflate", "snappy", "zstandard"]
}


def damaged(content: bytes, chance: random.Random) -> bytes:
    at, length = chance.randrange(1, len(content)), chance.randint(1, 9)
    before = content[:at]
    return chance.choice(
        [
            before,
            before + bytes([content[at] ^ 1 << chance.randrange(8)]) + content[at + 1 :],
            before + chance.randbytes(length) + content[at + length :],
            before + content[at + length :],
            before + bytes(length) + content[at + length :],
            # As a length or a count, it is enormous.
            before + b"\xfe" + b"\xff" * (length - 1) + b"\x7f" + content[at + 1 :],
        ]
    )


@pytest.fixture(scope="module")
def loader(tmp_path_factory):
    yield from Loader.start(tmp_path_factory.mktemp("damage"))


def load(loader, table: str, kind: str, content: bytes) -> bool:
    file = save(loader.server.data.with_name(f"damaged.{kind}"), content)
    command = [BINARY, "load", "--data", loader.server.data, table, file]
    done = subprocess.run(command, env=environment(None), capture_output=True, timeout=DEADLINE_SECONDS)
    assert done.returncode in (0, 1), done.stderr
    assert b"panicked" not in done.stderr
    assert done.returncode == 0 or file.name.encode() in done.stderr
    return done.returncode == 0


def post(loader, table: str, kind: str, content: bytes) -> bool:
    media = "application/avro" if kind.endswith("avro") else "application/x-ndjson"
    headers = {"Authorization": f"Bearer {loader.server.token}", "Content-Type": media}
    with closing(HTTPConnection(loader.server.http.partition("://")[2], timeout=DEADLINE_SECONDS)) as connection:
        connection.request("POST", f"/v1/events/{table}", content, headers)
        reply = connection.getresponse()
        answer = json.load(reply)
    assert reply.status == 200 or (400 <= reply.status < 500 and answer["error"]), answer
    return reply.status == 200


@pytest.mark.parametrize(
    ("send", "kind", "attempts"),
    [(load, kind, 25 * SCALE) for kind in INPUTS]
    + [(post, kind, 150 * SCALE) for kind in INPUTS if kind.endswith(("avro", "jsonl"))],
)
def test_damaged_input_is_refused_whole(loader, send, kind, attempts):
    (whole, judge), table, chance = INPUTS[kind], loader.register(COLUMNS), random.Random(f"{SEED} {kind}")
    assert send(loader, table, kind, whole)
    assert rows(loader.read(table)) == WHOLE
    head, refusals = loader.db.head(), 0
    for attempt in range(attempts):
        content = damaged(whole, chance)
        print(f"Attempt {attempt} with seed {SEED}")
        if not send(loader, table, kind, content):
            refusals += 1
            continue
        found = loader.db.rows(f"SELECT id, note, sizes FROM {table} WHERE _commit > {head} ORDER BY _commit, _seq")
        assert found == (judge(content) if judge else WHOLE)
        # A file with no rows may be a commit too.
        head = head + 1 if found else loader.db.head()
    assert loader.db.head() == head
    assert refusals > attempts / 2
