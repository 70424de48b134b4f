"""The pages that asofdb encodes itself must give other readers the values that went in."""

from decimal import Decimal
from random import Random

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from harness import Server
from readers import READERS, register_folder

# Two pages, and a third with one row.
ROWS = 2 * 16_384 + 1


def columns(random: Random) -> dict[str, pa.Array]:
    def spread(bits: int) -> list[int]:
        return [random.getrandbits(bits) - 2 ** (bits - 1) for _ in range(ROWS)]

    def among(count: int, value) -> list:
        """Repeats of every length, between scattered values."""
        values = []
        while len(values) < ROWS:
            values += [value(random.randrange(count))] * random.choice([1] * 60 + [7, 8, 15, 16, 17, 600])
        return values[:ROWS]

    made = {f"long_{bits}": pa.array(spread(bits), pa.int64()) for bits in (17, 31, 33, 55, 56, 63, 64)}
    made |= {f"int_{bits}": pa.array(spread(bits), pa.int32()) for bits in (20, 31, 32)}
    made |= {f"few_{count}": pa.array(among(count, lambda n: n - 5), pa.int32()) for count in (1, 2, 3, 256, 257, 3000)}
    made |= {f"text_{count}": pa.array(among(count, lambda n: "é" * (n % 20) + str(n))) for count in (1, 9, 5000)}
    made |= {
        f"decimal_{digits}": pa.array(
            [Decimal(number % 10**digits).scaleb(-1) for number in spread(64)], pa.decimal128(digits, 1)
        )
        for digits in (1, 2, 9, 10, 18)
    }
    # Text under 32 bytes is compared as numbers, in which a final NUL must count.
    made |= {
        f"short_{length}": pa.array(among(2 * length + 2, lambda n: "x\0"[n % 2] * (n // 2)))
        for length in (1, 16, 31, 32)
    }
    made |= {
        "words": pa.array([f"{number:x}"[: random.randrange(60)] for number in spread(250)]),
        "counted": pa.array(range(ROWS), pa.int64()),
        "far_apart": pa.array(among(3, lambda n: (-(2**63), 0, 2**63 - 1)[n]), pa.int64()),
        "day": pa.array(spread(17), pa.int32()).cast(pa.date32()),
        "moment": pa.array(spread(52), pa.timestamp("us", "UTC")),
    }
    # One page has no value at all.
    is_null = pa.array([16_384 <= row < 32_768 or random.random() < 0.2 for row in range(ROWS)])
    return made | {f"{name}_or_null": pc.if_else(is_null, None, values) for name, values in made.items()}


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    data, written = tmp_path_factory.mktemp("encodings") / "data", pa.table(columns(Random(0)))
    with Server(data) as server:
        db = server.start().connect()
        db.ingest("t", written.to_reader(max_chunksize=5000))
        db.run("CALL system.publish()")
        yield db, written, register_folder(data, "t")


@pytest.mark.parametrize("reader", ["server", *READERS])
def test_every_reader_gets_the_values(published, reader):
    db, written, _ = published
    [(location,)] = db.rows("SELECT location FROM system.tables WHERE table_name = 't'")
    found = (db.arrow("FROM t") if reader == "server" else READERS[reader](location)).sort_by("_seq")
    differing = [name for name in written.column_names if found[name].cast(written[name].type) != written[name]]
    assert differing == []


def test_the_bounds_are_exact_and_the_encodings_fit_the_values(published):
    _, written, folder = published
    [file] = folder.glob("data/*.parquet")
    group = pq.read_metadata(file).row_group(0)
    chunks = {chunk.path_in_schema: chunk for chunk in map(group.column, range(written.num_columns))}
    for name, chunk in chunks.items():
        assert chunk.statistics.null_count == written[name].null_count, name
        if not name.startswith("decimal"):
            assert {"min": chunk.statistics.min, "max": chunk.statistics.max} == pc.min_max(written[name]).as_py(), name
    assert all("DELTA_BINARY_PACKED" in chunks[name].encodings for name in ("counted", "int_32", "decimal_18_or_null"))
    assert all("RLE_DICTIONARY" in chunks[name].encodings for name in ("few_257", "far_apart", "text_5000_or_null"))
