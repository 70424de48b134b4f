"""The jars of the peers that run in Java, which Maven fetches once."""

import hashlib
import shutil
import subprocess
import sys
from pathlib import Path

from cache import cached_folder

POM = Path(__file__).resolve().with_name("pom.xml")


def require_tools() -> None:
    if missing := [tool for tool in ("java", "javac", "mvn") if not shutil.which(tool)]:
        sys.exit(f"A peer needs {', '.join(missing)}. Install JDK 17 and Maven, or choose others with --only.")


def jars(profile: str) -> Path:
    def fetch(folder: Path) -> None:
        goal = [f"-P{profile}", "dependency:copy-dependencies", f"-DoutputDirectory={folder}"]
        subprocess.run(["mvn", "--batch-mode", "--quiet", "--file", str(POM), *goal], stdout=sys.stderr, check=True)

    return cached_folder(f"{profile}-{hashlib.sha256(POM.read_bytes()).hexdigest()[:8]}", fetch)


def version(profile: str, artifact: str) -> str:
    return next(jars(profile).glob(f"{artifact}-*.jar")).stem.removeprefix(f"{artifact}-")
