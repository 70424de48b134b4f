"""The programs that tests need and pip does not install: how to find each, how to fetch it, and what to tell the user.

    peers.py fetch [NAME...]   fetches those that are missing, where it can, unless ASOFDB_TEST_NO_FETCH is set
    peers.py report            says what is still missing. With CI=true, that is a failure

A test calls `need(NAME)`. A new peer is one more row of PEERS. The commands use only the standard library.
"""

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

POM = Path(__file__).resolve().with_name("pom.xml")
IS_CI = os.environ.get("CI") == "true"
IS_ROOT = os.geteuid() == 0
# PostgreSQL refuses to run as root, and no other user can reach into root's home.
CACHES = Path("/var/cache" if IS_ROOT else os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
FETCHED = Path(os.environ.get("ASOFDB_TEST_PEERS") or CACHES / "asofdb/peers").resolve()
# Sources are tested on these, and on the machine's own.
POSTGRES_VERSIONS = [*os.environ.get("ASOFDB_TEST_MORE_POSTGRES", "").split(), "18"]
ENGINE_PROFILES = {
    "spark": "Spark",
    "spark-iceberg": "Iceberg for Spark",
    "spark-iceberg-old": "An older Iceberg for Spark",
    "spark-delta": "Delta for Spark",
    "spark-hudi": "Hudi for Spark",
    "spark-paimon": "Paimon for Spark",
    "flink": "Flink",
    "flink-iceberg": "Iceberg for Flink",
    "flink-paimon": "Paimon for Flink",
    "paimon": "Paimon for Java",
    "paimon-hive": "Paimon for Hive",
    "trino": "Trino",
}


def run(*command) -> bool:
    print("==>", shlex.join(map(str, command)), file=sys.stderr)
    return subprocess.run(command, stdin=subprocess.DEVNULL, stdout=sys.stderr).returncode == 0


@cache
def apt_get() -> list[str] | None:
    """The command, with its lists brought up to date. None if there is none, or if it would ask for a password."""
    if not shutil.which("apt-get"):
        return None
    command = ["env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]
    if not IS_ROOT:
        command = ["sudo", "-n", *command]
        if not shutil.which("sudo") or subprocess.run([*command, "--version"], capture_output=True).returncode != 0:
            return None
    # One broken source fails this, and the others may still serve.
    run(*command, "update")
    return command


class Apt:
    def __init__(self, *packages: str):
        self.packages = packages

    def advice(self) -> str:
        return f"sudo apt-get install {' '.join(self.packages)}"

    def fetch(self) -> None:
        if command := apt_get():
            run(*command, "install", "--yes", "--no-install-recommends", *self.packages)


class Download:
    """A tool fills a folder of FETCHED. The folder counts only once the tool has succeeded."""

    def __init__(self, name: str, tool: str, arguments: Callable[[Path], list]):
        self.folder, self.tool, self.arguments = FETCHED / name, tool, arguments
        self.mark = self.folder / ".complete"

    def advice(self) -> str:
        if shutil.which(self.tool):
            return f"let tests/run fetch it with {self.tool}"
        return f"install {self.tool}, which tests/run fetches it with"

    def fetch(self) -> None:
        if shutil.which(self.tool):
            shutil.rmtree(self.folder, ignore_errors=True)
            if run(self.tool, *self.arguments(self.folder)) and self.folder.is_dir():
                self.mark.touch()


def conda(package: str, version: str) -> Download:
    channel = ["--override-channels", "--channel=conda-forge"]
    return Download(
        f"{package}-{version}",
        "micromamba",
        lambda folder: ["create", "--quiet", "--yes", "--prefix", folder, *channel, f"{package}={version}"],
    )


def maven(profile: str) -> Download:
    """The jars of one profile of pom.xml."""
    goal = "dependency:copy-dependencies"
    return Download(
        f"{profile}-{hashlib.sha256(POM.read_bytes()).hexdigest()[:8]}",
        "mvn",
        lambda folder: ["--batch-mode", "--quiet", "--file", POM, f"-P{profile}", goal, f"-DoutputDirectory={folder}"],
    )


def npm(package: str, version: str) -> Download:
    quietly = ["--silent", "--no-audit", "--no-fund", "--ignore-scripts"]
    return Download(
        f"npm-{package}-{version}",
        "npm",
        lambda folder: ["install", *quietly, "--prefix", folder, f"{package}@{version}"],
    )


# Given the folders that were fetched for a peer, it returns the peer's files. It returns none if any is missing.
Finder = Callable[[list[Path]], list[Path]]


def programs(*names: str, also: str | None = None) -> Finder:
    """Looks on the path, then in the folders that match `also`, the latest version first, then in those fetched."""

    def find(fetched: list[Path]) -> list[Path]:
        others = sorted(Path("/").glob(also), key=lambda path: (len(str(path)), path), reverse=True) if also else []
        folders = [*os.get_exec_path(), *others, *(folder / "bin" for folder in fetched)]
        found = [shutil.which(name, path=os.pathsep.join(map(str, folders))) for name in names]
        return [Path(path) for path in found] if all(found) else []

    return find


def jars(fetched: list[Path]) -> list[Path]:
    return sorted(jar for folder in fetched for jar in folder.glob("*.jar"))


def postgres(version: str) -> Finder:
    own = Path("/usr/lib/postgresql", version)
    return lambda fetched: [path for folder in [own, *fetched] for path in folder.glob("bin/initdb")][:1]


def java_25(fetched: list[Path]) -> list[Path]:
    homes = [*sorted(Path("/usr/lib/jvm").glob("*-25-*")), *(folder / "lib/jvm" for folder in fetched)]
    return next(([home / "bin/java", home / "bin/javac"] for home in homes if (home / "bin/javac").is_file()), [])


def node_modules(fetched: list[Path]) -> list[Path]:
    return [folder / "node_modules" for folder in fetched]


def psqlodbc(_: list[Path]) -> list[Path]:
    return sorted(Path("/usr/lib").glob("*/odbc/psqlodbcw.so"))[:1]


def python_with_venv(_: list[Path]) -> list[Path]:
    return [Path(sys.executable)] if sys.prefix != sys.base_prefix or find_spec("ensurepip") else []


class Peer(NamedTuple):
    title: str
    tests: str
    finder: Finder
    # In the order in which they are tried.
    sources: list[Apt | Download]
    # It may name the user's own copy.
    variable: str | None = None

    def find(self) -> list[Path]:
        if self.variable and (own := os.environ.get(self.variable)):
            return [Path(own)]
        return self.finder([each.folder for each in self.sources if isinstance(each, Download) and each.mark.exists()])

    def advice(self) -> str:
        ways = [source.advice() for source in self.sources]
        ways += [f"name it in {self.variable}"] if self.variable else []
        return f"{self.title}, for {self.tests}: {'; or '.join(ways)}"


PEERS = {
    "venv": Peer(
        "Python's venv", "the tests in Python", python_with_venv, [Apt(f"python3.{sys.version_info.minor}-venv")]
    ),
    "chromium": Peer(
        "Chromium and chromedriver",
        "the tests in a browser",
        programs("chromium", "chromedriver"),
        [Apt("chromium", "chromium-driver")],
    ),
    "postgresql": Peer(
        "PostgreSQL",
        "the comparison with it, and the tests on PostgreSQL and S3",
        programs("initdb", also="usr/lib/postgresql/*/bin"),
        [Apt("postgresql"), conda("postgresql", "18")],
    ),
    **{
        f"postgresql-{version}": Peer(
            f"PostgreSQL {version}",
            "the tests of sources and of clients",
            postgres(version),
            [conda("postgresql", version)],
        )
        for version in POSTGRES_VERSIONS
    },
    "seaweedfs": Peer("SeaweedFS", "the tests on PostgreSQL and S3", programs("weed"), [conda("seaweedfs", "4")]),
    "openssl": Peer("OpenSSL", "the test of a self-signed certificate", programs("openssl"), [Apt("openssl")]),
    "jdk": Peer("A JDK", "the tests in Java", programs("java", "javac"), [Apt("default-jdk-headless")]),
    "kafka": Peer("A Kafka broker", "the tests of sources", jars, [maven("kafka")]),
    "debezium": Peer("Debezium", "the tests of sources", jars, [maven("debezium")]),
    "flight-sql-jdbc": Peer(
        "The Flight SQL JDBC driver", "the JDBC tests", jars, [maven("flight-sql-jdbc")], "FLIGHT_SQL_JDBC_JAR"
    ),
    "pgjdbc": Peer("PostgreSQL's JDBC driver", "the tests of clients", jars, [maven("pgjdbc")]),
    "psqlodbc": Peer(
        "PostgreSQL's ODBC driver",
        "the tests of clients",
        psqlodbc,
        [Apt("odbc-postgresql", "unixodbc")],
        "PSQLODBC_DRIVER",
    ),
    "node": Peer("Node.js", "the tests of clients", programs("node"), [Apt("nodejs", "npm")]),
    "node-postgres": Peer("node-postgres", "the tests of clients", node_modules, [npm("pg", "8.23")]),
    **{
        profile: Peer(title, "the tests of other engines", jars, [maven(profile)])
        for profile, title in ENGINE_PROFILES.items()
    },
    "jdk-25": Peer("Java 25", "the tests with Trino", java_25, [conda("openjdk", "25")]),
    "azurite": Peer("Azurite", "the tests on Azure's storage", node_modules, [npm("azurite", "3.37")]),
    "oidc-provider": Peer("oidc-provider", "the tests of single sign-on", node_modules, [npm("oidc-provider", "9.16")]),
}


def skip(why: str) -> None:
    """Skips the running test. This file also runs where there is no pytest."""
    import pytest

    __tracebackhide__ = True
    pytest.skip(why)


def need(name: str) -> list[Path]:
    """A peer's programs, in the order of its row, or its jars. Without them, the running test goes no further."""
    __tracebackhide__ = True
    if not (found := PEERS[name].find()):
        skip(f"Missing: {PEERS[name].advice()}")
    return found


def fetch(names: list[str]) -> None:
    if os.environ.get("ASOFDB_TEST_NO_FETCH"):
        return
    for peer in (PEERS[name] for name in names or PEERS):
        for source in peer.sources:
            if not peer.find():
                source.fetch()


def report() -> int:
    missing = [peer for peer in PEERS.values() if not peer.find()]
    if missing:
        outcome = "CI needs these, and they are missing" if IS_CI else "Tests that need these are skipped"
        print(f"\n{outcome}. Install them, and run tests/run again:", file=sys.stderr)
        for peer in missing:
            print(f"  - {peer.advice()}", file=sys.stderr)
    return 1 if missing and IS_CI else 0


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["fetch", *names] if set(names) <= set(PEERS):
            fetch(names)
        case ["report"]:
            sys.exit(report())
        case _:
            sys.exit(f"{__doc__}\nThe names are {', '.join(PEERS)}.")
