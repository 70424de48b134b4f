"""Throughput and the slowest hundredth, with several clients at once."""

import statistics
from typing import Any

import worker
from keyed import check_state, keyed_server
from measure import p99
from report import Report, ms
from settings import Settings

CLIENTS = (1, 4, 16)
SECONDS = 5


def show(report: Report, name: str, results: list[Any]) -> int:
    """Returns the number of calls."""
    times = [taken for result in results for taken in result["times"]]
    elapsed = max(result["end"] for result in results) - min(result["start"] for result in results)
    rate = len(times) / elapsed
    report.row(name, str(len(results)), f"{rate:,.0f}", ms(statistics.median(times)), ms(p99(times)))
    return len(times)


def run(settings: Settings, report: Report) -> None:
    duration = settings.shrunk(SECONDS)
    report.table(f"For {duration} s, a process for each client", "Clients", "A second", "Median, ms", "p99, ms")
    for count in CLIENTS:
        with keyed_server(settings.binary) as server:
            jobs = [{"kind": "commit", "first": place, "step": count, "duration": duration} for place in range(count)]
            commits = show(report, "One-row commits", worker.results(server, jobs))
            state = list(check_state(server.client, commits).items())
            jobs = [{"kind": "read", "state": state, "seed": place, "duration": duration} for place in range(count)]
            show(report, "Key reads, each with a new cursor", worker.results(server, jobs))
