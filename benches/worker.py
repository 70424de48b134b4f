"""Clients in processes of their own, so that Python's lock is not the limit. They speak lines of JSON to the parent."""

import itertools
import json
import random
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import keyed
from server import Client, Server

Job = dict[str, Any]


class Worker:
    """The parent's end."""

    def __init__(self, process: subprocess.Popen[str]) -> None:
        assert process.stdin
        assert process.stdout
        self.input, self.output = process.stdin, process.stdout

    def send(self, message: object) -> None:
        print(json.dumps(message), file=self.input, flush=True)

    def receive(self) -> Any:
        if not (line := self.output.readline()):
            raise RuntimeError("a client failed")
        return json.loads(line)


@contextmanager
def started(server: Server, jobs: Sequence[Job]) -> Iterator[list[Worker]]:
    """The jobs begin together, once all have connected."""
    with ExitStack() as stack:
        workers = []
        for _ in jobs:
            process = subprocess.Popen(
                [sys.executable, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            workers.append(Worker(process))
            workers[-1].send([server.url, server.token])
        for worker in workers:
            worker.receive()
        for worker, job in zip(workers, jobs, strict=True):
            worker.send(job)
        yield workers


def results(server: Server, jobs: Sequence[Job]) -> list[Any]:
    with started(server, jobs) as workers:
        return [worker.receive() for worker in workers]


def reply(message: object) -> None:
    print(json.dumps(message), flush=True)


def repeat(call: Callable[[], float], duration: float) -> None:
    start, times = time.monotonic(), []
    while time.monotonic() < start + duration:
        times.append(call())
    reply({"start": start, "end": time.monotonic(), "times": times})


def fill(client: Client, first: int, end: int, step: int) -> None:
    with closing(keyed.Writer(client)) as writer:
        for value in range(first, end, step):
            writer.commit(value)
    reply("done")


def commit(client: Client, first: int, step: int, duration: float) -> None:
    values = itertools.count(first, step)
    with closing(keyed.Writer(client)) as writer:
        repeat(lambda: writer.commit(next(values)), duration)


def read(client: Client, state: list[tuple[int, int]], seed: int, duration: float) -> None:
    chance = random.Random(seed)

    def read_one() -> float:
        key, value = chance.choice(state)
        return keyed.read(client, keyed.READ, (key,), value)

    repeat(read_one, duration)


def subscribe(client: Client) -> None:
    """Replies with each new value and when it came, by the clock that all processes share."""
    with client.connection.cursor() as cursor:
        cursor.execute("SUBSCRIBE SELECT v FROM changes('latest', 0) WHERE _kind IN ('+I', '+U')")
        for batch in cursor.fetch_record_batch():
            seen = time.monotonic()
            for value in batch[0].to_pylist():
                reply([value, seen])


def main() -> None:
    kinds: dict[str, Callable[..., None]] = {"fill": fill, "commit": commit, "read": read, "subscribe": subscribe}
    client = Client(*json.loads(input()))
    with closing(client.connection):
        # The first statement loads much of the driver and of pyarrow.
        keyed.read(client, "SELECT CAST(? AS BIGINT)", (1,), 1)
        reply("ready")
        job = json.loads(input())
        kinds[job.pop("kind")](client, **job)


if __name__ == "__main__":
    main()
