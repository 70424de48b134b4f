"""Times several ways to do the same work. They take turns, so that a change in the machine's speed falls on all."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

Answer = TypeVar("Answer")
# Long enough that work left over from one call delays the same side's next call, and not its peer's.
CALLS_A_TURN = 25


def timed(work: Callable[[], Answer]) -> tuple[float, Answer]:
    start = time.perf_counter()
    answer = work()
    return time.perf_counter() - start, answer


def seconds(work: Callable[[], object]) -> float:
    return timed(work)[0]


def medians(repeats: int, *works: Callable[[], object]) -> list[float]:
    rounds = [[seconds(work) for work in works] for _ in range(repeats)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def short_calls(count: int, *calls: Callable[[int], float]) -> list[list[float]]:
    """Each call takes its number and times itself, which leaves out making its input and checking its answer."""
    times: list[list[float]] = [[] for _ in calls]
    for first in range(0, count, CALLS_A_TURN):
        for call, taken in zip(calls, times, strict=True):
            taken.extend(map(call, range(first, min(first + CALLS_A_TURN, count))))
    return times


def short_medians(count: int, *calls: Callable[[int], float]) -> list[float]:
    return [statistics.median(times) for times in short_calls(count, *calls)]


def p99(times: Sequence[float]) -> float:
    return sorted(times)[math.ceil(len(times) * 0.99) - 1]
