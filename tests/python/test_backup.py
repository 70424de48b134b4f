"""asofdb backup, and data folders that open in another place."""

import re
import shutil
import socket
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from random import Random
from threading import Event
from typing import NamedTuple

import pyarrow as pa
import pytest

from harness import BINARY, DEADLINE_SECONDS, INLINE_BYTES_MAX, Client, Server, asofdb, environment, rows, wait_until
from readers import READERS, open_catalog, read_with_deltalake, read_with_pypaimon, register_folder
from traces import traces

NAME = "zz-quirina"
SET_UP = [
    "CREATE TABLE pay (id BIGINT NOT NULL, customer VARCHAR, amount INT) "
    "WITH ('event-id' = 'id', 'expose' = 'delta', 'freshness' = '1 day')",
    "CREATE STATE TABLE owed PRIMARY KEY (customer) WITH ('merge-engine' = 'aggregation', 'freshness' = '1 day', "
    "'fields.amount.aggregate-function' = 'sum') AS SELECT customer, amount FROM pay",
    f"INSERT INTO pay VALUES (1, '{NAME}', 10), (2, 'ben', 20)",
    "CALL system.create_tag('first')",
    "INSERT INTO pay VALUES (3, 'ben', 30)",
    "CALL system.publish()",
]


class Report(NamedTuple):
    # As COMMIT:HASH.
    head: str
    files: int
    fetched: int
    removed: int


@pytest.fixture
def db(server):
    db = server.connect()
    db.run(*SET_UP)
    return db


@pytest.fixture
def copy(tmp_path):
    return tmp_path / "copy"


def back_up(server: Server, folder: Path) -> Report:
    done = asofdb("backup", "--data", server.data, folder)
    counts = re.search(r"in (\d+) files?: fetched (\d+) .* removed (\d+)", done.stderr)
    return Report(done.stdout.strip(), *map(int, counts.groups()))


def refusal(server: Server, folder: Path, *flags: str) -> str:
    """Whatever the folder holds must stay as it is."""
    before = contents(folder)
    done = asofdb("backup", "--data", server.data, *flags, folder, status=1)
    assert contents(folder) == before
    return done.stderr


def contents(folder: Path) -> dict[Path, bytes]:
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != "lock"}


def check_sound(folder: Path, head: str) -> None:
    assert asofdb("verify", "--data", folder, "--expect", head).stdout.strip() == head


def wait_for_empty_spill(server: Server) -> None:
    wait_until(lambda: not list((server.data / "spill").glob("backup*")), "the server drops what it set aside")


@contextmanager
def restored(folder: Path, token: str) -> Iterator[Client]:
    with Server(folder) as server:
        # The variable only tells the harness. The catalog has the hash of the original's token.
        yield server.start(env={"ASOFDB_ADMIN_TOKEN": token}).connect()
        server.stop()


def answers(db: Client, point) -> dict[str, list[tuple]]:
    return {table: sorted(db.rows(f"SELECT * FROM {table} VERSION AS OF {point!r}")) for table in ("pay", "owed")}


def check_other_engines(folder: Path, latest: dict, first: dict) -> None:
    table, state = open_catalog(folder).load_table("public.pay"), folder / "warehouse/state/public.db/owed"
    assert str(folder) in table.location()
    for read in READERS.values():
        assert sorted(rows(read(table.metadata_location))) == latest["pay"]
    assert sorted(rows(table.scan().use_ref("first").to_arrow())) == first["pay"]
    assert sorted(rows(read_with_deltalake(register_folder(folder, "pay")))) == latest["pay"]
    assert sorted(rows(read_with_pypaimon(state))) == latest["owed"]
    assert sorted(rows(read_with_pypaimon(state, tag="first"))) == first["owed"]


def add_noise(db: Client, count: int) -> None:
    """So many files that no compression shrinks, each from a staged write."""
    for number in range(count):
        db.ingest(f"noise{number}", pa.table({"bytes": [Random(number).randbytes(4 * INLINE_BYTES_MAX)]}))


@contextmanager
def stalled_backup(server: Server, folder: Path) -> Iterator[tuple[subprocess.Popen, Event]]:
    """A run through a relay, which holds back all after the first megabyte until the event is set."""
    host, port = server.url.partition("://")[2].split(":")
    has_stalled, go_on = Event(), Event()

    def pass_on(source: socket.socket, sink: socket.socket, is_held: bool) -> None:
        count = 0
        with suppress(OSError):
            while piece := source.recv(1 << 16):
                sink.sendall(piece)
                count += len(piece)
                if is_held and count > 1 << 20:
                    has_stalled.set()
                    go_on.wait(DEADLINE_SECONDS)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    with socket.create_server(("127.0.0.1", 0)) as relay:
        relay.settimeout(DEADLINE_SECONDS)
        url = f"grpc://127.0.0.1:{relay.getsockname()[1]}"
        command = [BINARY, "backup", "--url", url, "--token", server.token, folder]
        with (
            subprocess.Popen(command, env=environment(None), stdout=subprocess.PIPE, text=True) as client,
            relay.accept()[0] as near,
            socket.create_connection((host, int(port))) as far,
            ThreadPoolExecutor() as pool,
        ):
            pool.submit(pass_on, near, far, False)
            pool.submit(pass_on, far, near, True)
            try:
                wait_until(lambda: has_stalled.is_set() or client.poll() is not None, "the backup is under way")
                assert client.poll() is None
                yield client, go_on
            finally:
                client.kill()
                go_on.set()


def test_one_taken_under_writes_and_upkeep_stands_in_for_the_original(data, copy, tmp_path):
    with Server(data) as server:
        db = server.start("serve", "--limit", "grace-period=1ms").connect()
        db.run(*SET_UP)
        agent = server.connect(server.bearer(db.value("CREATE AGENT clerk")))
        db.run("GRANT SELECT ON owed TO clerk")
        seen = agent.rows("SELECT * FROM owed ORDER BY customer")
        proposal = agent.value("CALL system.propose(kind => 'remind', subject => 'ben')")
        writer, keeper, is_over, rounds = server.connect(), server.connect(), Event(), []

        def write() -> None:
            number = 10
            while not is_over.wait(0.01):
                number += 1
                writer.run(f"INSERT INTO pay VALUES ({number}, 'c{number % 3}', 1)")

        def keep_up() -> None:
            while not is_over.is_set():
                keeper.run(*(f"CALL system.{work}" for work in ("compact()", "expire_snapshots(older_than => now())")))
                rounds.append(keeper.run("CALL system.publish()"))

        with ThreadPoolExecutor() as pool:
            tasks = [pool.submit(write), pool.submit(keep_up)]
            try:
                wait_until(lambda: rounds or tasks[1].done(), "upkeep has begun")
                for _ in range(2):
                    acknowledged, report = db.head(), back_up(server, copy)
                    commit = int(report.head.partition(":")[0])
                    assert commit >= acknowledged
                    check_sound(copy, report.head)
            finally:
                is_over.set()
            for task in tasks:
                task.result()
        expected = {point: answers(db, point) for point in ("first", commit - 1, commit)}
        evidence = db.rows(f"SELECT * FROM evidence({proposal})")
        wait_for_empty_spill(server)
    shutil.rmtree(data)

    assert not (copy / "admin.token").exists()
    assert traces(copy, server.token) == []
    elsewhere = copy.rename(tmp_path / "elsewhere")
    with restored(elsewhere, server.token) as db:
        assert db.head() == commit
        assert {point: answers(db, point) for point in expected} == expected
        assert db.rows(f"SELECT * FROM evidence({proposal})") == evidence
        assert db.rows(f"SELECT * FROM evidence_rows({proposal}, 1)") == seen
        db.run("INSERT INTO pay VALUES (2, 'ben', 20)")
        assert db.head() == commit, "it knows the event's id"
    check_other_engines(elsewhere, expected[commit], expected["first"])
    check_sound(elsewhere, report.head)


def test_files_that_upkeep_removes_meanwhile_still_arrive(data, copy):
    with Server(data) as server:
        db = server.start("serve", "--limit", "grace-period=1ms").connect()
        db.run(*SET_UP)
        add_noise(db, 6)
        before = {*data.glob("warehouse/staging/*"), *register_folder(data, "pay").glob("data/*")}

        def are_gone() -> bool:
            db.run("CALL system.compact()", "CALL system.expire_snapshots(older_than => now())")
            return not any(path.exists() for path in before)

        with stalled_backup(server, copy) as (client, go_on):
            db.run("DROP TABLE owed", "CALL system.delete_tag('first')", "CALL system.publish()")
            wait_until(are_gone, "the files of the backup's commit go")
            assert db.value("SELECT count(*) FROM system.queries WHERE kind = 'backup'") == 1
            go_on.set()
            head = client.communicate(timeout=DEADLINE_SECONDS)[0].strip()
            assert client.returncode == 0
        wait_for_empty_spill(server)
    check_sound(copy, head)


def test_a_second_run_fetches_only_what_is_new(server, db, copy):
    first = back_up(server, copy)
    assert first.fetched > 10
    assert back_up(server, copy).fetched <= 1
    db.run("INSERT INTO pay VALUES (4, 'cleo', 1)")
    third = back_up(server, copy)
    assert (third.files, third.fetched, third.removed) == (first.files, 1, 0), "only the catalog"
    assert {path.name for path in copy.iterdir()} == {"catalog.db", "lock", "warehouse"}
    check_sound(copy, third.head)


def test_a_new_database_is_backed_up_and_brought_up_to_date(server, copy):
    check_sound(copy, back_up(server, copy).head)
    server.connect().run(*SET_UP)
    check_sound(copy, back_up(server, copy).head)


def test_the_run_after_an_erasure_leaves_no_trace(server, db, copy):
    db.run(f"INSERT INTO pay VALUES (4, '{NAME}', 1)")
    back_up(server, copy)
    # This writes files that the server never had.
    with restored(copy, server.token):
        pass
    assert traces(copy, NAME)
    db.run(f"CALL system.erase('pay', 'customer = ''{NAME}''', 'asked')")
    report = back_up(server, copy)
    assert report.removed
    assert traces(copy, NAME) == []
    check_sound(copy, report.head)


def test_an_erasure_ends_a_running_backup(server, db, copy):
    add_noise(db, 6)
    with stalled_backup(server, copy) as (client, go_on):
        db.run(f"CALL system.erase('pay', 'customer = ''{NAME}''', 'asked')")
        assert not list((server.data / "spill").glob("backup*"))
        go_on.set()
        assert client.wait(DEADLINE_SECONDS) == 1
    assert "did not finish" in asofdb("sql", "--data", copy, "-c", "SELECT 1", status=1).stderr
    check_sound(copy, back_up(server, copy).head)


def test_damaged_and_missing_files_are_fetched_again(server, db, copy):
    report = back_up(server, copy)
    whole = contents(copy / "warehouse")
    damaged, missing = sorted(register_folder(copy, "pay").glob("data/*"))
    damaged.write_bytes(b"X" + damaged.read_bytes()[1:])
    missing.unlink()
    assert back_up(server, copy).fetched >= 2
    assert contents(copy / "warehouse") == whole
    check_sound(copy, report.head)


@pytest.mark.parametrize("pattern", ["registers/*/data/*", "registers/*/metadata/*.avro", "state/*/*/bucket-0/data-*"])
def test_what_the_server_has_lost_stays_in_the_backup(server, db, copy, pattern):
    report = back_up(server, copy)
    for path in (server.data / "warehouse").glob(pattern):
        path.unlink()
    # The run may fail or not. The only good copy must outlast it.
    command = [BINARY, "backup", "--data", server.data, copy]
    subprocess.run(command, env=environment(None), timeout=DEADLINE_SECONDS, check=False)
    check_sound(copy, report.head)


def test_a_file_that_is_damaged_on_the_server_is_named(server, db, copy):
    damaged = min(register_folder(server.data, "pay").glob("data/*"))
    damaged.write_bytes(b"X" + damaged.read_bytes()[1:])
    assert damaged.name in asofdb("backup", "--data", server.data, copy, status=1).stderr


def test_a_killed_run_leaves_the_earlier_backup_whole(server, db, copy):
    earlier = back_up(server, copy)
    db.run("CALL system.compact()")
    add_noise(db, 2)
    with stalled_backup(server, copy) as (client, _):
        client.kill()
    wait_for_empty_spill(server)
    check_sound(copy, earlier.head)
    later = back_up(server, copy)
    assert later.head != earlier.head
    check_sound(copy, later.head)


def test_only_an_admin_takes_one(server, db, copy):
    for kind in ("PERSON", "MODULE", "AGENT"):
        token = db.value(f"CREATE {kind} a_{kind}")
        db.run(f"GRANT SELECT ON SCHEMA public TO a_{kind}")
        assert "backup" in refusal(server, copy, "--token", token)
    assert "token" in refusal(server, copy, "--token", "no-such-token")


def test_a_folder_with_commits_of_its_own_is_refused(server, db, copy, tmp_path):
    other = tmp_path / "other"
    asofdb("sql", "--data", other, "-c", "CREATE SCHEMA mine")
    assert "another database" in refusal(server, other)

    back_up(server, copy)
    asofdb("sql", "--data", copy, "-c", "CREATE SCHEMA mine")
    assert "written to" in refusal(server, copy)
    # Now the server has a commit of that number too.
    db.run("CREATE SCHEMA mine")
    assert "written to" in refusal(server, copy)


@pytest.mark.parametrize("name", ["notes.txt", "warehouse/stock.csv", "incoming/invoice.csv"])
def test_a_folder_with_other_files_is_refused(server, copy, name):
    (copy / name).parent.mkdir(parents=True)
    (copy / name).write_text("mine")
    assert "other files" in refusal(server, copy)


def test_it_needs_a_server_and_a_folder_that_is_not_in_use(server, copy):
    assert "in use" in asofdb("backup", "--data", server.data, server.data, status=1).stderr
    server.stop()
    assert "No server runs" in refusal(server, copy)
    assert not copy.exists()


@pytest.mark.parametrize("end", [Server.stop, Server.kill], ids=["stopped", "killed"])
def test_a_moved_data_folder_is_mended_for_other_engines(server, db, tmp_path, end):
    db.run("INSERT INTO pay VALUES (4, 'cleo', 1)")
    head = db.head()
    latest, first = answers(db, head), answers(db, "first")
    end(server)
    moved = server.data.rename(tmp_path / "new place")
    with restored(moved, server.token) as db:
        assert db.head() == head
        location = db.about("pay", "location")
    check_other_engines(moved, latest, first)
    assert f"{server.data}/" not in Path(location.removeprefix("file://")).read_text()
    asofdb("verify", "--data", moved)
