"""What the command line chose."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Settings:
    binary: Path
    scale: float
    repeats: int
    has_extras: bool

    @property
    def long_repeats(self) -> int:
        """For work that takes many seconds each time."""
        return min(self.repeats, 3)

    def scaled(self, count: int) -> int:
        return max(1, round(count * self.scale))

    def shrunk(self, count: int) -> int:
        """For sizes that follow a small scale, and not a large one."""
        return min(count, self.scaled(count))
