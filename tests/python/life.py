"""All that can happen to a register and to state, for each reader of the open formats to follow."""

from collections.abc import Callable, Iterator

from engines import published
from samples import TYPES, every_type

# Types that the files have in another form.
ODD = "1::DECIMAL(1,0) AS digit, [2]::DECIMAL(1,0)[] AS digits, [clock] AS clocks, '{\"a\": 1}'::JSON AS document"
STATE = (
    "CREATE OR REPLACE STATE TABLE latest PRIMARY KEY (id) WITH ('expose' = 'iceberg,delta') AS SELECT {} FROM events"
)
KEPT = ", ".join(["id", *TYPES, "digit", "digits", "clocks", "document"])


def append(db, first: int, count: int) -> int:
    """Its rows take turns at ordinary values, awkward ones and NULL, and differ from those that the keys had."""
    turn = db.head() % 3
    rows = f"FROM samples WHERE id - {turn} BETWEEN 0 AND {count - 1}"
    db.run(f"INSERT INTO events ({KEPT}) SELECT * REPLACE (id - {turn} + {first} AS id), {ODD} {rows}")
    return db.head()


def life(db, expose: str = "none", renames: bool = True, without: str | None = None) -> Iterator[tuple[str, list[str]]]:
    """Takes the register `events` and the state table `latest` through their steps.

    Once each is published, it gives its name and the tags so far. Without `renames`, no column is renamed or retyped.
    The column `without` has whole numbers, for a reader that fails on its own type.
    """
    tags = []

    def done(step: str, *statements: str, tag: str | None = None):
        db.run(*statements, *([f"CALL system.create_tag('{tag}')"] if tag else []), "CALL system.publish()")
        tags.extend([tag] if tag else [])
        return step, list(tags)

    samples = every_type(40)
    if without:
        samples = samples.set_column(samples.column_names.index(without), without, samples["id"])
    db.ingest("samples", samples)
    features = ", 'delta.features' = 'columnMapping'" if "delta" in expose else ""
    db.run(f"CREATE TABLE events WITH ('expose' = '{expose}'{features}) AS SELECT *, {ODD} FROM samples WHERE false")
    yield done("empty", STATE.format(KEPT))
    append(db, 0, 30)
    yield done("every type")
    retired = db.value("SELECT now()")
    mistake = append(db, 3, 2)
    yield done("updates", tag="first")
    for first in [4, 28, 10]:
        between = append(db, first, 3)
        db.run("CALL system.publish()")
    yield done("compaction", "CALL system.compact('events')")
    tags.append("between")
    append(db, 12, 2)
    db.run("CALL system.publish()", "CALL system.compact('events')")
    yield done("an earlier tag", f"CALL system.create_tag('between', {between})")
    yield done("revert", f"CALL system.revert({mistake}, 'a mistake')")
    changes = ["ADD note VARCHAR", "ADD extra INT", "ADD spare INT", "DROP spare"]
    db.run(
        *(f"ALTER TABLE events {change}" for change in changes),
        "INSERT INTO events (id, note, extra) VALUES (1, 'new', 7)",
    )
    changes = ["RENAME note TO remark", "ALTER extra TYPE VARCHAR USING 'no. ' || extra"] if renames else []
    columns = KEPT.replace("small", "small::BIGINT AS small") + ", extra"
    yield done(
        "new columns", *(f"ALTER TABLE events {change}" for change in changes), STATE.format(columns), tag="second"
    )
    append(db, 20, 2)
    yield done("erasure", "CALL system.erase('events', 'id IN (4, 21)', 'asked')")
    append(db, 5, 1)
    yield done("retention", f"CALL system.retire_history('events', '{retired.isoformat()}')")
    append(db, 6, 1)
    yield done("expiry", "CALL system.publish()", "CALL system.expire_snapshots(older_than => now())")


def in_order(rows: list[tuple]) -> list[tuple]:
    """By key, and then by a register's `_commit` and `_seq`."""
    return sorted(rows, key=lambda row: (row[0], str(row[-3:-1])))


def follow(
    db, read: Callable[[str, str | None], list[tuple]], tables: list[str], has_tags: bool = True, **options
) -> None:
    """After each step, `read(table, tag)` must give the server's rows. Tags are read after some steps."""
    for step, tags in life(db, **options):
        at_tags = tags if has_tags and step in ["an earlier tag", "new columns", "erasure", "expiry"] else []
        for table in tables:
            for tag in [None, *at_tags]:
                expected = published(db.rows(f"FROM {table}" + (f" VERSION AS OF '{tag}'" if tag else "")))
                assert in_order(read(table, tag)) == in_order(expected), (step, table, tag)
