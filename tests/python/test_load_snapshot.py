"""asofdb load --snapshot."""

import random
from decimal import Decimal

import pyarrow as pa
import pytest

from harness import Server, asofdb, rows
from loading import Loader, assert_says, save, start_ingest, workbook
from samples import every_type

MONDAY = "ID,Name,Credit\n1,Acme,10.50\n2,Birch,\n3,Cedar,30.00\n"
TUESDAY = "Name,ID,Credit\nDune,4,\nBirch,2,20.00\nAcme,1,10.5\n"
FIRST = ("--snapshot", "--key", "id")


@pytest.fixture(scope="module")
def loader(tmp_path_factory):
    yield from Loader.start(tmp_path_factory.mktemp("snapshot"))


@pytest.fixture
def table(loader):
    """It has Monday's dump."""
    loader.run(table := loader.register(), MONDAY, *FIRST)
    return table


def state(loader, table, point=""):
    return loader.db.rows(f"{point} SELECT * FROM {table} ORDER BY 1")


def refused(loader, table, content, *flags, **options) -> str:
    head, message = loader.db.head(), loader.run(table, content, *flags, status=1, **options).stderr
    assert loader.db.head() == head
    return message


def test_only_the_difference_is_recorded(loader, table):
    monday, before = state(loader, table), loader.db.head()
    assert monday == [(1, "Acme", Decimal("10.50")), (2, "Birch", None), (3, "Cedar", 30)]
    printed = loader.run(table, TUESDAY, *FIRST, name="tuesday.csv").stdout
    assert printed == f"Loaded 3 rows from 1 file into {table} as commit {before + 1}: 1 added, 1 changed, 1 removed.\n"
    assert loader.db.rows(f"SELECT files FROM system.commits WHERE commit > {before}") == [(["tuesday.csv"],)]
    assert state(loader, table) == [monday[0], (2, "Birch", 20), (4, "Dune", None)]
    events = rows(loader.read(f"public_events.{table}"))[3:]
    assert events == [(2, "Birch", 20, "update"), (3, None, None, "delete"), (4, "Dune", None, "insert")]
    # Going back is no repeat, and the table knows its key.
    loader.run(table, MONDAY, "--snapshot")
    assert state(loader, table) == monday == state(loader, table, f"AS OF VERSION {before}")
    assert [row[0] for row in state(loader, table, f"AS OF VERSION {before + 1}")] == [1, 2, 4]


def test_the_first_dump_can_be_read_at_the_commit_that_is_printed(loader):
    printed = loader.run(table := loader.register(), MONDAY, *FIRST).stdout
    commit = printed.partition("as commit ")[2].partition(":")[0]
    assert len(state(loader, table, f"AS OF VERSION {commit}")) == 3


def test_an_unchanged_dump_makes_no_commit(loader, table):
    head = loader.db.head()
    same = workbook([["id", "name", "credit"], [3, "Cedar", 30], [2, "Birch"], [1, "Acme", 10.5]])
    assert "nothing was committed" in loader.run(table, same, *FIRST, name="dump.xlsx").stdout
    assert "Would load 3 rows" in loader.run(table, TUESDAY, *FIRST, "--dry-run").stdout
    assert loader.db.head() == head


def test_every_type_compares_equal_to_itself(loader):
    dump = every_type(3).add_column(0, "key", [[1, 2, 3]]).append_column("nan", [[float("nan"), 0.0, None]])
    dump = dump.append_column("pairs", pa.array([[("a", 1)], [], None], pa.map_(pa.string(), pa.int64())))
    loader.run(table := loader.register(), dump, "--snapshot", "--key", "key")
    assert "nothing was committed" in loader.run(table, dump, "--snapshot").stdout
    assert "0 added, 0 changed, 1 removed" in loader.run(table, dump.slice(1), "--snapshot").stdout
    assert state(loader, table) == rows(dump.slice(1))


@pytest.mark.parametrize("is_new", [True, False])
@pytest.mark.parametrize(
    ("last", "cause"),
    [("1,Again,", "more than one row with the key '1'"), (",Nobody,", "line 5: column id cannot be NULL")],
)
def test_a_bad_key_leaves_nothing(loader, table, is_new, last, cause):
    assert cause in refused(loader, loader.register() if is_new else table, MONDAY + last, *FIRST)


@pytest.mark.parametrize(("content", "name"), [("id,name,credit\n", "a.csv"), ("[]", "a.json")])
def test_an_empty_dump_needs_a_flag(loader, table, content, name):
    assert "--allow-empty" in refused(loader, table, content, *FIRST, name=name)
    assert "3 removed" in loader.run(table, content, *FIRST, "--allow-empty", name=name).stdout
    assert state(loader, table) == []


def test_mistakes(loader, table):
    assert "Give --key" in refused(loader, loader.register(), MONDAY, "--snapshot")
    assert "--key names code" in refused(loader, loader.register(), MONDAY, "--snapshot", "--key", "code")
    assert "cannot be part of a key" in refused(loader, loader.register(), pa.table({"id": [1.5]}), *FIRST)
    assert "_op belongs to the server" in refused(loader, loader.register(), "id,_op\n1,a\n", *FIRST)
    assert "no schema nowhere" in refused(loader, "nowhere.t", MONDAY, *FIRST)
    assert f"The key of {table} is id" in refused(loader, table, MONDAY, "--snapshot", "--key", "name")
    assert "was not made by a snapshot" in refused(loader, loader.register("id INT"), MONDAY, *FIRST)
    assert "is a state table" in refused(loader, table, MONDAY)
    assert "--snapshot" in loader.run(table, MONDAY, "--key", "id", status=2).stderr
    loader.db.run(f"CREATE OR REPLACE STATE TABLE {table} PRIMARY KEY (id) AS SELECT id FROM public_events.{table}")
    assert "was not made by a snapshot" in refused(loader, table, MONDAY, *FIRST)


def test_a_column_that_goes_missing_is_not_emptied_unasked(loader, table):
    assert_says(refused(loader, table, "id,name\n1,Acme\n", *FIRST), "no column credit", "--skip-columns credit")
    loader.run(table, "id,name\n1,Acme\n", *FIRST, "--skip-columns", "credit")
    assert state(loader, table) == [(1, "Acme", None)]


def test_the_table_follows_its_register(loader, table):
    wider = "id,name,credit,city\n1,Acme,10.505,Oslo\n"
    assert "no column city" in refused(loader, table, wider, *FIRST)
    loader.db.run(f"ALTER TABLE public_events.{table} ADD COLUMN city VARCHAR")
    head = loader.db.head()
    loader.run(table, wider.replace("10.505", "10.5"), "--snapshot")
    assert (state(loader, table), loader.db.head()) == ([(1, "Acme", Decimal("10.5"), "Oslo")], head + 1)
    loader.db.run(f"DROP TABLE {table}", f"ALTER TABLE public_events.{table} DROP COLUMN credit")
    loader.run(table, "id,name,city\n2,Birch,Bergen\n", *FIRST)
    assert state(loader, table) == [(2, "Birch", "Bergen")]


def test_insert_on_the_register_is_enough(loader, table):
    token = loader.db.value("CREATE MODULE nightly")
    assert "no table" in refused(loader, table, TUESDAY, *FIRST, "--token", token).lower()
    loader.db.run(f"GRANT INSERT ON public_events.{table} TO nightly")
    assert "1 removed" in loader.run(table, TUESDAY, *FIRST, "--token", token).stdout
    loader.db.run(f"ALTER TABLE public_events.{table} RENAME COLUMN credit TO owed")
    assert "an admin must" in refused(loader, table, MONDAY.replace("Credit", "owed"), *FIRST, "--token", token)


def test_a_dump_that_another_overtakes_is_refused(loader, table):
    late = start_ingest(loader.server, table, pa.table({"id": [9]}), {"snapshot": {}}, running=1)
    loader.run(table, TUESDAY, *FIRST)
    with pytest.raises(pa.ArrowException, match="changed after commit"):
        late()
    assert [row[0] for row in state(loader, table)] == [1, 2, 4]


def test_random_dumps_beyond_the_buffers(data, tmp_path):
    chance, dumps = random.Random(1), {}
    with Server(data) as server:
        db = server.start(env={"ASOFDB_TEST_SHRINK_LIMITS": "1"}).connect()
        db.run("CREATE SCHEMA shop")
        for key in ("b,a", "a,b", "b,a", "a,b"):
            dump = [(n % 7, f"k{n // 7}", chance.choice([None, 1, 2])) for n in chance.sample(range(4000), 3000)]
            parts = [
                save(tmp_path / f"{n}.parquet", pa.table(list(zip(*dump[n::2], strict=True)), names=["a", "b", "v"]))
                for n in (0, 1)
            ]
            asofdb("load", "--data", data, "--snapshot", "--key", key, "shop.stock", *parts)
            dumps[db.head()] = sorted(dump)
        for commit, dump in dumps.items():
            assert sorted(db.rows(f"SELECT * FROM shop.stock VERSION AS OF {commit}")) == dump
        asofdb("verify", "--data", data)
