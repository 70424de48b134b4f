"""Makes materialized views of random queries, and compares each with its query at every commit of random changes.

`python -m differential.drift FIRST_SEED COUNT` makes longer runs.
"""

import re
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from random import Random

from differential.compare import INTERNAL, gist, same_rows
from differential.data import COLUMNS, ROW_COUNTS, UNPUBLISHED, Dataset, insert, our_tables
from differential.engines import Answer, Asofdb, Refusal
from differential.queries import Query, generate
from differential.value_types import TOLERANCES

VIEWS = 40
COMMITS = 12
# What a view is known not to take.
REFUSED = re.compile("a recursive query|cannot be stored")


def changes(seed: int) -> Iterator[str]:
    """One commit each. Registers grow. State tables have rows added, updated, deleted, and at times all deleted."""
    dataset = Dataset(seed, 0)
    random, choices = dataset.random, [dataset.choices(column) for column in COLUMNS[1:]]
    counts, state = Counter(), {name: {} for name in ROW_COUNTS}

    def new_row(id):
        return (str(id), *map(random.choice, choices))

    for _ in range(COMMITS):
        writes = []
        for name in random.sample(["a", "b", "c", "few"], random.choice([1, 2, 4])):
            size, rows = ROW_COUNTS[name].stop, state[name]
            added = range(counts[name], min(size, counts[name] + random.choice([0, 1, size // 3])))
            counts[name] += len(added)
            events = []
            for id in random.choices(range(1, size), k=random.choice([1, 2, size])):
                kept = random.choice([0, 0.5, 0.9]) if id in rows else 0
                pairs = zip(rows.get(id, new_row(id)), new_row(id), strict=True)
                rows[id] = tuple(old if random.random() < kept else new for old, new in pairs)
                events.append((*rows[id], "'+U'"))
            for id in random.sample(list(rows), round(len(rows) * random.choice([0, 0, 0.2, 0.2, 0.4, 1]))):
                events.append((*rows.pop(id), "'-D'"))
            writes += insert(name, [new_row(id + 1) for id in added]) + insert(f"{name}_events", events)
        yield "; ".join(["BEGIN", *writes, "COMMIT"])


def text(query: Query) -> str:
    return query.tree.sql(lambda table: table.name + "_state" * table.is_state)


def difference(query: Query, expected: Answer | Refusal, actual: Answer | Refusal) -> str | None:
    if isinstance(actual, Refusal):
        is_due = isinstance(expected, Refusal) and not INTERNAL.search(actual.message)
        return None if is_due else actual.message
    if isinstance(expected, Refusal):
        return f"it has rows, but its query fails: {expected.message}" if query.is_strict else None
    tolerances = [TOLERANCES.get(query.types.get(name)) for name in expected.names]
    if expected.names == actual.names and same_rows(expected.rows, actual.rows, tolerances):
        return None
    lacking, extra = Counter(expected.rows) - Counter(actual.rows), Counter(actual.rows) - Counter(expected.rows)
    return f"it lacks {list(lacking.elements())[:3]}, and has {list(extra.elements())[:3]}"


def drift(seed: int, folder: Path) -> tuple[list[str], Counter]:
    """Gives the faults, and counts of what was compared. Odd seeds run with shrunken limits."""
    random, faults, totals, views = Random(f"drift {seed}"), [], Counter(), {}
    # Half of the views see every change come. The others reach back over some.
    due = {number: random.choice([0, random.randrange(COMMITS + 1)]) for number in range(VIEWS)}
    env = {"ASOFDB_TEST_SHRINK_LIMITS": "1"} if seed % 2 else {}
    with closing(Asofdb(folder / f"data-{seed}", our_tables(), env)) as db:

        def run(sql: str) -> Answer:
            answer = db.ask(sql, "UTC")
            assert isinstance(answer, Answer), f"seed {seed}: {sql}: {answer}"
            return answer

        def create(number: int) -> None:
            query = generate(seed, number)
            answer = db.ask(f"CREATE MATERIALIZED VIEW v{number} WITH ({UNPUBLISHED}) AS {text(query)}", query.zone)
            if isinstance(answer, Answer):
                views[number] = query
            elif REFUSED.search(answer.message):
                totals[gist(answer.message)] += 1
            elif why := difference(query, db.ask(text(query), query.zone), answer):
                faults.append(f"seed {seed}, view {number}: {why}\n  {text(query)}")

        commits = [run("SELECT current_commit()").rows[0][0]]
        for step, change in enumerate([*changes(seed), None]):
            for number in [number for number in due if due[number] == step]:
                create(number)
            if change:
                run(change)
                commits.append(run("SELECT current_commit()").rows[0][0])
            for number in random.sample(list(views), len(views) // 2):
                db.ask(f"SELECT count(*) FROM v{number}", "UTC")
            if random.random() < 0.15:
                db.ask("CALL system.publish()", "UTC")
            if random.random() < 0.2:
                db.close()
                db.start()

        [(head,)] = run("SELECT current_commit()").rows
        for number, query in views.items():
            totals["views"] += 1
            # A view of no table does not reach back.
            for commit in commits if query.tree.tables() else [head]:
                expected = db.ask(f"AS OF VERSION {commit} {text(query)}", query.zone)
                actual = db.ask(f"AS OF VERSION {commit} SELECT * FROM v{number}", query.zone)
                totals["compared"] += 1
                totals["failing"] += isinstance(actual, Refusal)
                totals["with rows"] += isinstance(actual, Answer) and bool(actual.rows)
                if why := difference(query, expected, actual):
                    faults.append(f"seed {seed}, view {number} at {commit} in {query.zone}: {why}\n  {text(query)}")
                    break
    return faults, totals


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    everything, has_failed = Counter(), False
    for seed in range(first, first + count):
        with tempfile.TemporaryDirectory(prefix="asofdb-drift-") as folder:
            faults, totals = drift(seed, Path(folder))
        print(*faults, sep="\n", end="\n" * bool(faults), flush=True)
        everything, has_failed = everything + totals, has_failed or bool(faults)
    print(dict(everything))
    sys.exit(has_failed)
