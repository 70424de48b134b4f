"""What a run found, as text."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from differential.compare import Fault
from differential.data import Dataset
from differential.engines import Answer, Refusal
from differential.run import Plan, Results, words
from differential.trial import QUERIES_PER_DATASET, Outcome

ROWS_SHOWN = 6
MESSAGES_SHOWN = 40
TOTALS = ["queries", "compared", "with rows", "refused by PostgreSQL", "of which we answered"]


def totals(results: Results) -> str:
    faults = Counter(failure.fault for failure in results.failures)
    counts = ", ".join(f"{name} {results.totals[name]}" for name in TOTALS)
    kinds = ", ".join(f"{fault.value} {faults[fault]}" for fault in Fault if faults[fault])
    return f"{counts}; failures {len(results.failures)}" + (f" ({kinds})" if kinds else "")


def report(results: Results, plan: Plan, folder: Path) -> str:
    """Also writes a file for each failure that it shows."""
    lines = [*shrunk_failures(results, plan, folder), *messages(results), "", f"Seed {plan.seed}: {totals(results)}"]
    return "\n".join(lines)


def shrunk_failures(results: Results, plan: Plan, folder: Path) -> Iterator[str]:
    alike = defaultdict(list)
    for number, outcome in sorted(results.shrunk.items(), key=lambda item: len(item[1].sql)):
        alike[outcome.symptom(), words(outcome.sql)].append(number)
    gravest_first = [*Fault, None]
    for number, *others in sorted(alike.values(), key=lambda some: gravest_first.index(results.shrunk[some[0]].fault)):
        outcome = results.shrunk[number]
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{plan.seed}-{number}.sql").write_text(reproduction(plan.seed, number, outcome), encoding="utf-8")
        title = outcome.fault.value if outcome.fault else "did not fail again"
        also = f" (also {', '.join(map(str, others))})" if others else ""
        yield f"#{number} {title}, {outcome.way.value}, {outcome.query.zone}{also}"
        yield from (f"  {line}" for line in [outcome.sql, *both_answers(outcome)])
    if alike:
        yield f"\nTo reproduce one: {folder}/{plan.seed}-NUMBER.sql, or --seed {plan.seed} --only NUMBER"


def messages(results: Results) -> Iterator[str]:
    numbers = defaultdict(list)
    for failure in results.failures:
        numbers[f"{failure.fault.value}: {failure.gist}".removesuffix(": ")].append(failure.number)
    if numbers:
        yield "\nFailures, with the first few numbers:"
    for message, some in sorted(numbers.items(), key=lambda item: -len(item[1]))[:MESSAGES_SHOWN]:
        yield f"{len(some):7} {message}  #{' '.join(map(str, some[:3]))}"
    if len(numbers) > MESSAGES_SHOWN:
        yield f"        and {len(numbers) - MESSAGES_SHOWN} more messages"
    if results.postgres_refusals:
        yield "\nPostgreSQL's commonest refusals:"
    yield from (f"{count:7} {message}" for message, count in results.postgres_refusals.most_common(5))


def both_answers(outcome: Outcome) -> list[str]:
    """Long answers are cut to where they differ."""
    answers = {"postgres": outcome.expected, "asofdb  ": outcome.actual}
    if not all(isinstance(answer, Answer) for answer in answers.values()):
        return [f"{name} {shown(answer)}" for name, answer in answers.items()]
    theirs, ours = outcome.expected.rows, outcome.actual.rows
    if max(len(theirs), len(ours)) <= ROWS_SHOWN or outcome.fault is None:
        note, parts = "", [theirs, ours]
    elif outcome.fault is Fault.MISORDERED:
        start = next(place for place, row in enumerate(theirs) if row != ours[place])
        note, parts = f"from row {start + 1}: ", [theirs[start:], ours[start:]]
    else:
        note = "only here: "
        parts = [list((Counter(a) - Counter(b)).elements()) for a, b in [(theirs, ours), (ours, theirs)]]
    return [
        f"{name} {len(answer.rows)} rows: {note}{shown_rows(rows)}"
        for (name, answer), rows in zip(answers.items(), parts, strict=True)
    ]


def shown(answer: Answer | Refusal) -> str:
    if isinstance(answer, Refusal):
        return f"error: {' '.join(answer.message.split())[:240]}"
    return f"{len(answer.rows)} rows: {shown_rows(answer.rows[:3])}"


def shown_rows(rows: list[tuple]) -> str:
    return " ".join(map(shown_value, rows[:ROWS_SHOWN])) + " …" * (len(rows) > ROWS_SHOWN)


def shown_value(value) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(shown_value, value))})"
    return "NULL" if value is None else repr(value) if isinstance(value, str) else str(value)


def reproduction(seed: int, number: int, outcome: Outcome) -> str:
    """Statements for a new database, with PostgreSQL's in comments."""
    dataset = Dataset(seed, number // QUERIES_PER_DATASET)
    zone = f"SET TIME ZONE '{outcome.query.zone}'"
    ours = [f"{sql};" for sql in [*dataset.our_statements(), zone, outcome.sql]]
    theirs = [f"{sql};" for sql in [*dataset.postgres_statements(), zone, outcome.postgres_sql]]
    notes = "\n".join([*both_answers(outcome), "", "For PostgreSQL:", *theirs])
    return "\n".join([*ours, *(f"-- {line}" for line in notes.split("\n")), ""])
