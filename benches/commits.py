"""One-row durable commits that feed a state table: beside other engines, to a subscriber, and in an old database."""

import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, closing

import commit_peers
import keyed
import worker
from commit_peers import Commit
from keyed import Writer, check_state, keyed_server
from measure import short_medians
from report import Report, ms
from server import Server
from settings import Settings

COMMITS = 300
# pyiceberg slows with each snapshot, so more would take long and flatter us.
PYICEBERG_COMMITS = 50
AGE_COMMITS = 100_000
FILL_WRITERS = 8
SMALL_TAIL = 100
LARGE_TAIL = 10_000
DUCKLAKE_BOUND = 0.25
AGE_BOUND = 1.3
SUBSCRIBER_BOUND = 2.0
WORKLOAD = "A one-row durable commit that feeds a state table"


def beside(settings: Settings, peer: Callable[[int], AbstractContextManager[Commit]], count: int) -> list[float]:
    with keyed_server(settings.binary) as server, closing(Writer(server.client)) as writer, peer(count) as theirs:
        times = short_medians(count, writer.commit, theirs)
        check_state(server.client, count)
    return times


def with_peers(settings: Settings, report: Report) -> None:
    ours, theirs = beside(settings, commit_peers.ducklake, COMMITS)
    report.compare(WORKLOAD, "DuckLake", ours, theirs, DUCKLAKE_BOUND)
    if settings.has_extras:
        ours, theirs = beside(settings, commit_peers.pyiceberg, PYICEBERG_COMMITS)
        report.compare(WORKLOAD, f"pyiceberg's first {PYICEBERG_COMMITS} appends", ours, theirs)
        ours, theirs = beside(settings, commit_peers.sqlite, COMMITS)
        report.compare(WORKLOAD, "a bare SQLite commit, synced", ours, theirs)


def to_subscriber(settings: Settings, report: Report) -> None:
    """The peer is a server with no subscriber, so that slowing the commit cannot help the ratio."""
    with (
        keyed_server(settings.binary) as watched,
        keyed_server(settings.binary) as plain,
        closing(Writer(watched.client)) as writer,
        closing(Writer(plain.client)) as plain_writer,
        worker.started(watched, [{"kind": "subscribe"}]) as [subscriber],
    ):
        since_sent = []

        def since_acknowledged(value: int) -> float:
            taken = writer.commit(value)
            acknowledged = time.monotonic()
            found, seen = subscriber.receive()
            if found != value:
                raise RuntimeError(f"the subscriber saw {found}, and not {value}")
            since_sent.append(seen - acknowledged + taken)
            # The subscriber may have the row before the writer has its answer.
            return max(0.0, float(seen) - acknowledged)

        delay, commit = short_medians(COMMITS, since_acknowledged, plain_writer.commit)
    report.compare("From a commit's acknowledgement to a subscriber", "our own commit", delay, commit, SUBSCRIBER_BOUND)
    report.compare("From sending a commit to a subscriber", "our own commit", statistics.median(since_sent), commit)


def fill(server: Server, commits: int) -> None:
    first = server.client.number("SELECT count(*) FROM events")
    job = {"kind": "fill", "end": first + commits, "step": FILL_WRITERS}
    worker.results(server, [job | {"first": first + place} for place in range(FILL_WRITERS)])
    check_state(server.client, first + commits)


def restart(server: Server, tail: int) -> tuple[float, int]:
    """Returns the time from starting the process to a key read's answer, and the commits that were unpublished."""
    client = server.client
    client.publish()
    if tail > SMALL_TAIL:
        fill(server, tail - 1)
    first = client.number("SELECT count(*) FROM events")
    values = range(first, first + (1 if tail > SMALL_TAIL else tail))
    with closing(Writer(client)) as writer:
        for value in values:
            writer.commit(value)
    # Counted, since the server may have published some meanwhile.
    unpublished = client.number("SELECT max(last_commit - published_commit) FROM system.tables")
    server.kill()
    start = time.perf_counter()
    server.start()
    keyed.read(server.client, keyed.READ, (keyed.key_of(values[-1]),), values[-1])
    taken = time.perf_counter() - start
    check_state(server.client, values.stop)
    return taken, unpublished


def start_up(settings: Settings, report: Report, young: Server, old: Server, age: int) -> None:
    small = [(restart(young, SMALL_TAIL), restart(old, SMALL_TAIL)) for _ in range(settings.repeats)]
    large_tail = max(settings.shrunk(LARGE_TAIL), 2 * SMALL_TAIL)
    runs = [
        ("A young database", [first for first, _ in small]),
        (f"After {age:,} commits", [second for _, second in small]),
        ("The same, with a larger tail", [restart(old, large_tail) for _ in range(settings.long_repeats)]),
    ]
    report.table("Start-up after `kill -9`", "Unpublished commits", "Until the first answer, ms", "Ratio to the first")
    times = [statistics.median(taken for taken, _ in samples) for _, samples in runs]
    for (name, samples), taken in zip(runs, times, strict=True):
        tail = statistics.median_low(unpublished for _, unpublished in samples)
        report.row(name, f"{tail:,}", ms(taken), f"{taken / times[0]:.2f}")


def with_age(settings: Settings, report: Report) -> None:
    """The first commits are those of a second, new server, so that the two can take turns."""
    age = settings.shrunk(AGE_COMMITS)
    with keyed_server(settings.binary) as old:
        fill(old, age)
        with keyed_server(settings.binary) as young:
            with closing(Writer(old.client)) as late, closing(Writer(young.client)) as early:
                ours, theirs = short_medians(COMMITS, lambda number: late.commit(age + number), early.commit)
            check_state(old.client, age + COMMITS)
            check_state(young.client, COMMITS)
            report.compare(f"That commit after {age:,} others", f"our own first {COMMITS}", ours, theirs, AGE_BOUND)
            if settings.has_extras:
                start_up(settings, report, young, old, age)
