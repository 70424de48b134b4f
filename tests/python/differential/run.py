"""Runs many queries, and then shrinks a choice of those that failed."""

import math
import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile, zip_longest
from multiprocessing import get_context
from typing import NamedTuple

from differential.compare import Fault, gist
from differential.data import Way
from differential.engines import Answer, scratch_database
from differential.queries import generate
from differential.shrink import shrink
from differential.trial import QUERIES_PER_DATASET, Outcome, Trial


class Plan(NamedTuple):
    seed: int
    numbers: range
    jobs: int = 1
    # No query starts after this time, though shrinking goes on.
    deadline: float = math.inf
    shrunk_max: int = 30
    # Which failures to shrink: a regular expression for the fault's name or the message.
    focus: str = ""
    # Which queries to run: a regular expression for their text.
    matching: str = ""
    ways: tuple[Way, ...] = tuple(Way)
    with_time_as_text: bool = False
    has_server: bool = True


class Failure(NamedTuple):
    number: int
    way: Way
    fault: Fault
    gist: str
    words: frozenset[str]


@dataclass
class Results:
    # Counts of queries, not of ways.
    totals: Counter = field(default_factory=Counter)
    postgres_refusals: Counter = field(default_factory=Counter)
    failures: list[Failure] = field(default_factory=list)
    shrunk: dict[int, Outcome] = field(default_factory=dict)


def words(sql: str) -> frozenset[str]:
    """The keywords, functions and operators of a query, which roughly say what it tests."""
    return frozenset(re.findall(r"\b[A-Z]{2,}\b|\w+(?=\()|[-+*/%^~|&]+", re.sub(r"'[^']*'", "", sql)))


def run(postgres_url: str, plan: Plan, on_progress: Callable[[Results], None] = lambda _: None) -> Results:
    results = Results()
    # The driver's threads do not survive a fork.
    with scratch_database(postgres_url) as database, ProcessPoolExecutor(plan.jobs, get_context("spawn")) as pool:
        for batch in pool.map(partial(run_batch, database, plan), by_dataset(plan.numbers)):
            results.totals += batch.totals
            results.postgres_refusals += batch.postgres_refusals
            results.failures += batch.failures
            on_progress(results)
        chosen = {failure.number: failure.way for failure in worth_shrinking(results.failures, plan)}
        batches = [{number: chosen[number] for number in numbers} for numbers in by_dataset(sorted(chosen))]
        for shrunk in pool.map(partial(shrink_batch, database, plan), batches):
            results.shrunk |= shrunk
    return results


def by_dataset(numbers) -> list[list[int]]:
    batches = defaultdict(list)
    for number in numbers:
        batches[number // QUERIES_PER_DATASET].append(number)
    return list(batches.values())


def run_batch(database: str, plan: Plan, numbers: list[int]) -> Results:
    results = Results()
    if time.time() > plan.deadline:
        return results
    with Trial(database, plan.seed, numbers[0] // QUERIES_PER_DATASET, plan.has_server) as trial:
        for number in takewhile(lambda _: time.time() < plan.deadline, numbers):
            query = generate(plan.seed, number, plan.with_time_as_text)
            if plan.matching and not re.search(plan.matching, query.tree.sql()):
                continue
            outcomes = [trial.run(query, way) for way in (plan.ways if query.tree.tables() else plan.ways[:1])]
            expected, actual = outcomes[0].expected, outcomes[0].actual
            results.totals["queries"] += 1
            if not isinstance(expected, Answer):
                results.totals["refused by PostgreSQL"] += 1
                results.totals["of which we answered"] += isinstance(actual, Answer)
                results.postgres_refusals[gist(expected.message)] += 1
            elif isinstance(actual, Answer):
                results.totals["compared"] += 1
                results.totals["with rows"] += bool(expected.rows)
            if failed := [outcome for outcome in outcomes if outcome.fault]:
                worst = min(failed, key=lambda outcome: list(Fault).index(outcome.fault))
                results.failures.append(Failure(number, worst.way, *worst.symptom(), words(worst.sql)))
    return results


def worth_shrinking(failures: list[Failure], plan: Plan) -> list[Failure]:
    """Wrong answers take turns with one refusal of each message. Those with new words come first."""
    wrong, refusals = [], defaultdict(list)
    for failure in sorted(failures, key=lambda failure: len(failure.words)):
        if re.search(plan.focus, f"{failure.fault.value}: {failure.gist}"):
            (refusals[failure.fault, failure.gist] if failure.gist else wrong).append(failure)
    novel, repeated, seen = [], [], set()
    for failure in wrong:
        features = failure.words | {failure.way, failure.fault}
        (repeated if features <= seen else novel).append(failure)
        seen |= features
    commonest = [group[0] for group in sorted(refusals.values(), key=len, reverse=True)]
    turns = [failure for pair in zip_longest(novel + repeated, commonest) for failure in pair if failure]
    return turns[: plan.shrunk_max]


def shrink_batch(database: str, plan: Plan, ways: dict[int, Way]) -> dict[int, Outcome]:
    with Trial(database, plan.seed, min(ways) // QUERIES_PER_DATASET, plan.has_server) as trial:
        again = {
            number: trial.run(generate(plan.seed, number, plan.with_time_as_text), way) for number, way in ways.items()
        }
        return {number: shrink(trial, outcome) if outcome.fault else outcome for number, outcome in again.items()}
