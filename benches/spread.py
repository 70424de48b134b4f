"""TPC-H on a server with two workers, beside one with none. They share the cores, so this shows the overhead."""

import re
import secrets
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import tpch
import tpch_data
from report import Report
from server import clean_environment, running_server, temporary_folder
from settings import Settings
from tpch_peers import Engine


@contextmanager
def running_worker(binary: Path, *flags: str) -> Iterator[str]:
    """Gives its URL."""
    with temporary_folder() as folder, (folder / "log").open("w") as log:
        command = [str(binary), "worker", "--listen", "127.0.0.1:0", "--scratch", str(folder / "scratch"), *flags]
        with subprocess.Popen(command, env=clean_environment() | {"ASOFDB_LOG": "info"}, stderr=log) as process:
            try:
                while not (found := re.search(r"working on (\S+)\n", (folder / "log").read_text())):
                    if process.poll() is not None:
                        raise RuntimeError("the worker did not start")
                    time.sleep(0.01)
                yield found[1]
            finally:
                process.kill()


def run(settings: Settings, report: Report) -> None:
    sources, queries = tpch_data.generated(settings.scale), tpch_data.queries(settings.scale)
    with ExitStack() as stack:
        shared = ["--warehouse", str(stack.enter_context(temporary_folder())), "--worker-secret", secrets.token_hex()]
        urls = [stack.enter_context(running_worker(settings.binary, *shared)) for _ in range(2)]
        spread = stack.enter_context(running_server(settings.binary, *shared, "--workers", ",".join(urls))).client
        alone = stack.enter_context(running_server(settings.binary)).client
        for client in (spread, alone):
            tpch.load(client, sources)
        for query in queries:
            query.check("asofdb with workers", spread.query(query.sql), alone.query(query.sql))
        staged = sum("[Stage 1]" in str(spread.query(f"EXPLAIN {query.sql}").to_pylist()) for query in queries)
        engines: dict[str, Engine] = {"Two workers": spread.query, "None": alone.query}
        ours, theirs = tpch.time_queries(settings, report, queries, engines)
    workload = f"TPC-H SF{settings.scale:g} with two workers, {staged} of {len(queries)} queries spread"
    report.compare(workload, "our own, with none", ours, theirs)
