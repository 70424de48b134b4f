"""An erasure does only the work that it must, and leaves what deriving everything again would."""

import random
import sqlite3
from contextlib import closing

import pytest

from traces import traces

# An epoch of state history is sealed at four versions for each key, and no fewer than 131,072.
KEYS = 34_000
FEEDS = {
    "last": "AS SELECT k, v, note FROM e",
    "total": "WITH ('merge-engine' = 'aggregation', 'fields.v.aggregate-function' = 'sum') AS SELECT k, v, note FROM e",
    "kinds": "WITH ('rowkind.field' = 'op') AS SELECT k, v, note, op FROM e",
    # A blanked event moves to another key.
    "moved": "AS SELECT k, v FROM e WHERE note IS NOT NULL UNION ALL SELECT -k, v FROM e WHERE note IS NULL",
}


def define(db, names: list[str], suffix: str = "") -> None:
    db.run(*[f"CREATE STATE TABLE {name}{suffix} PRIMARY KEY (k) {FEEDS[name]}" for name in names])


def check_against_new_tables(db, names: list[str]) -> None:
    commits = [commit for (commit,) in db.rows("SELECT commit FROM system.commits WHERE kind = 'insert'")]
    probes = f"SELECT unnest({commits}) AS at, value::INT AS k FROM range(-9, 9)"
    define(db, names, "_new")
    for name in names:
        questions = ["SELECT * FROM changes('{}') WHERE k < 9 ORDER BY _commit, k, _kind", "SELECT count(*) FROM {}"]
        questions += [f"SELECT count(*), sum(k * v) FROM {{}} VERSION AS OF {commit}" for commit in commits]
        questions += [f"SELECT * FROM ({probes}) p JOIN {{}} VERSION AS OF p.at USING (k) ORDER BY ALL"]
        for sql in questions:
            assert db.rows(sql.format(name)) == db.rows(sql.format(f"{name}_new")), (sql, name)


@pytest.mark.parametrize(("keys", "names"), [(9, list(FEEDS)), (KEYS, ["kinds"])])
def test_state_whose_keys_are_derived_again_alone_equals_state_that_is_new(server, db, data, keys, names):
    dice = random.Random(keys)
    db.run("CREATE TABLE e (k INT NOT NULL, v INT, note VARCHAR, op VARCHAR)")
    define(db, names)
    for day in range(9):
        few = [(dice.randrange(1, 5), dice.randrange(3), dice.choice(["+I", "+I", "-D"])) for _ in range(6)]
        listed = ", ".join(f"({k}, {v}, 'zz-of-{k}-{v}', '{op}')" for k, v, op in few)
        db.run(f"INSERT INTO e SELECT value, {day + 1}, 'many', '+I' FROM range(9, {keys}) UNION ALL VALUES {listed}")
        db.run(*["CALL system.compact()"] * (day % 4 == 3))
    db.run("INSERT INTO e VALUES (5, 1, 'zz-of-5', '+I')")
    assert db.value("SELECT v FROM kinds WHERE k = 5") == 1
    files = list(data.glob("warehouse/history/*-kinds-*"))
    db.run("CALL system.erase('e', 'k = 5', 'asked')")
    # A sealed epoch that never had the key stays as it is.
    assert any(path.exists() for path in files) == (keys == KEYS)
    db.run("CALL system.erase('e', 'k = 1', 'asked')", "CALL system.erase('e', 'k = 2 AND v = 1', 'asked')")
    db.run("CALL system.erase('e', 'k = 3', 'asked', columns => ['note'])", "INSERT INTO e VALUES (1, 7, 'new', '+I')")
    server.kill()
    db = server.start().connect()
    check_against_new_tables(db, names)
    db.run("CALL system.verify()")
    assert traces(data, "zz-of-5", "zz-of-1", "zz-of-2-1", "zz-of-3") == []


def test_the_catalog_keeps_no_salt_and_no_value_of_what_was_erased(pg, data):
    pg.execute("CREATE TABLE e (k INT, note VARCHAR) WITH ('freshness' = '1 day')")
    for k in range(600):
        pg.execute("INSERT INTO e VALUES (%s, %s)", (k, f"zz-{k % 3}-of-them" + "." * (k * k % 900)))
    for part in range(2):
        with closing(sqlite3.connect(f"file:{data}/catalog.db?mode=ro", uri=True)) as catalog:
            salts = dict(catalog.execute("SELECT commit_id, salt FROM digests WHERE replaced_in = 0"))
        commits = pg.execute(f"SELECT _commit FROM e WHERE mod(k, 3) = {part}").fetchall()
        pg.execute(f"CALL system.erase('e', 'mod(k, 3) = {part}', 'asked')")
        stored = b"".join(path.read_bytes() for path in data.glob("catalog.db*"))
        assert sum(salt in stored for salt in salts.values() if salt) == 400 - 200 * part
        assert [commit for (commit,) in commits if salts[commit] in stored] == []
        assert traces(data, f"zz-{part}-of-them") == []
