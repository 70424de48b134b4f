"""Small tables that grow in stages, and the statements that put them in each database."""

from collections.abc import Iterator
from enum import Enum
from random import Random
from typing import NamedTuple

from differential.tree import Table
from differential.value_types import SQL_NAMES, Type
from differential.values import VALUES, quoted, split


class Column(NamedTuple):
    name: str
    type: Type
    is_required: bool = False
    declared: str | None = None
    values: list[str] | None = None

    def definition(self) -> str:
        return f"{self.name} {self.declared or SQL_NAMES[self.type]}{' NOT NULL' * self.is_required}"


# Every table has them all, so that a column is easily taken for another.
COLUMNS = [
    Column("id", Type.INT, is_required=True),
    Column("k", Type.INT, is_required=True),
    Column("i", Type.INT),
    Column("j", Type.INT),
    Column("big", Type.BIGINT),
    Column("huge", Type.HUGE),
    Column("amt", Type.DECIMAL),
    Column("rate", Type.DECIMAL, declared="DECIMAL(20,4)", values=split("1; 0; 2.5; 0.0001; -0.125; 1.005; 0.1")),
    Column("f", Type.DOUBLE),
    Column("r", Type.REAL),
    Column("s", Type.TEXT),
    Column("code", Type.TEXT, is_required=True),
    Column("ok", Type.BOOL),
    Column("d", Type.DATE),
    Column("far_d", Type.FAR_DATE),
    Column("tm", Type.TIME),
    Column("ts", Type.TIMESTAMP),
    Column("far_ts", Type.FAR_TIMESTAMP),
    Column("tz", Type.TIMESTAMPTZ),
]
DEFINITIONS = ", ".join(column.definition() for column in COLUMNS)
ROW_COUNTS = {"a": range(5, 13), "b": range(3, 10), "c": range(12, 31), "few": range(1, 4), "empty": range(1)}
STAGES = (1, 2, 3)
UNPUBLISHED = "'freshness' = '1 day'"


class Way(Enum):
    REGISTERS = "registers"
    STATE = "state"
    MIXED = "mixed"


def stage_tag(stage: int) -> str:
    return f"stage{stage}"


def our_name(table: Table, way: Way, commits: dict[int, int]) -> str:
    if way is not Way.MIXED:
        return table.name + "_state" * (way is Way.STATE)
    name = table.name + "_state" * table.is_state
    if table.stage == STAGES[-1] and not table.by_tag:
        return name
    return f"{name} VERSION AS OF {quoted(stage_tag(table.stage)) if table.by_tag else commits[table.stage]}"


def postgres_name(table: Table, way: Way) -> str:
    if way is not Way.MIXED or table.stage == STAGES[-1]:
        return table.name
    return f"{table.name}{'_state' * table.is_state}_{table.stage}"


def insert(table: str, rows: list[tuple]) -> list[str]:
    values = ", ".join(f"({', '.join(row)})" for row in rows)
    return [f"INSERT INTO {table} VALUES {values}"] if rows else []


def our_tables() -> Iterator[str]:
    for name in ROW_COUNTS:
        yield f"CREATE TABLE {name} ({DEFINITIONS}) WITH ({UNPUBLISHED})"
        yield f"CREATE TABLE {name}_events ({DEFINITIONS}, _kind VARCHAR NOT NULL) WITH ({UNPUBLISHED})"
        yield (
            f"CREATE STATE TABLE {name}_state PRIMARY KEY (id) WITH ('rowkind.field' = '_kind', {UNPUBLISHED}) "
            f"AS SELECT * FROM {name}_events"
        )


class Dataset:
    """At the last stage, each state table has the same rows as its register. Before that it has others."""

    def __init__(self, seed: int, number: int):
        self.random = random = Random(f"data {seed} {number}")
        # The rows of each table at each stage. Each value is SQL that both databases can insert.
        self.stages: dict[Table, list[tuple]] = {}
        for name, counts in ROW_COUNTS.items():
            count = random.choice(counts)
            ids = list(range(1, count + 1))
            if random.random() < 0.5:
                random.shuffle(ids)
            choices = [self.choices(column) for column in COLUMNS[1:]]
            rows = [(str(id), *map(random.choice, choices)) for id in ids]
            drafts = [(str(id), *map(random.choice, choices)) for id in [*ids, count + 1]]
            ends = [*sorted(random.randint(count // 3, count) for _ in STAGES[1:]), count]
            for stage, end in zip(STAGES, ends, strict=True):
                state = rows[:end]
                if stage != STAGES[-1]:
                    state = [random.choice(pair) for pair in zip(state, drafts, strict=False)]
                    state += drafts[-1:] * random.randrange(2)
                self.stages[Table(name, False, stage, False)] = rows[:end]
                self.stages[Table(name, True, stage, False)] = state
        # Each is published up to a stage of its own, or never.
        self.last_published = {name: random.choice([0, *STAGES, STAGES[-1]]) for name in ROW_COUNTS}

    def choices(self, column: Column) -> list[str]:
        pool = column.values or VALUES[column.type]
        values = self.random.choices(pool, k=self.random.choice([3, 5, 8, 20]))
        null_share = 0 if column.is_required else self.random.choice([0, 0.15, 0.3, 0.3, 0.5, 1.5])
        return [*map(quoted, values), *["NULL"] * round(len(values) * null_share)]

    def rows(self, name: str, is_state: bool, stage: int) -> list[tuple]:
        return self.stages.get(Table(name, is_state, stage, False), [])

    def our_statements(self) -> Iterator[str]:
        yield from our_tables()
        for stage in STAGES:
            writes = [write for name in ROW_COUNTS for write in self.writes(name, stage)]
            yield "; ".join(["BEGIN", *writes, "COMMIT"])
            yield f"CALL system.create_tag('{stage_tag(stage)}')"
            for name, last in self.last_published.items():
                if stage <= last:
                    yield f"CALL system.publish('{name}')"
                    yield f"CALL system.publish('{name}_state')"

    def writes(self, name: str, stage: int) -> list[str]:
        added = self.rows(name, False, stage)[len(self.rows(name, False, stage - 1)) :]
        before, after = self.rows(name, True, stage - 1), self.rows(name, True, stage)
        kept_ids = {row[0] for row in after}
        events = [(*row, "'-D'") for row in before if row[0] not in kept_ids]
        events += [(*row, "'+U'") for row in after if row not in before]
        return insert(name, added) + insert(f"{name}_events", events)

    def postgres_statements(self, is_reversed=False) -> Iterator[str]:
        for name, rows in {postgres_name(table, Way.MIXED): rows for table, rows in self.stages.items()}.items():
            yield f"CREATE TEMPORARY TABLE {name} ({DEFINITIONS})"
            yield from insert(name, rows[::-1] if is_reversed else rows)
