"""Prints Markdown tables, a row at a time as the figures arrive."""

COMPARISON = ("Workload", "Peer", "Ours, ms", "Theirs, ms", "Ratio", "Bound", "Holds")


def ms(seconds: float) -> str:
    return f"{seconds * 1e3:,.3f}" if seconds < 0.01 else f"{seconds * 1e3:,.1f}"


def verdict(figure: float, bound: float) -> str:
    return "yes" if figure <= bound else "NO"


class Report:
    def __init__(self) -> None:
        self.columns: tuple[str, ...] = ()
        self.bounded: list[tuple[str, ...]] = []

    def section(self, title: str) -> None:
        self.columns = ()
        print(f"\n## {title}", flush=True)

    def table(self, *columns: str, text_columns: int = 1) -> None:
        self.columns = columns
        print()
        self.row(*columns)
        print("|" + "---|" * text_columns + "--:|" * (len(columns) - text_columns))

    def row(self, *cells: str) -> None:
        print(f"| {' | '.join(cells)} |", flush=True)

    def compare(self, workload: str, peer: str, ours: float, theirs: float, bound: float | None = None) -> None:
        """Takes seconds. The bound is on our time divided by theirs."""
        if self.columns != COMPARISON:
            self.table(*COMPARISON, text_columns=2)
        ratio = ours / theirs
        judged = ("", "") if bound is None else (str(bound), verdict(ratio, bound))
        cells = (workload, peer, ms(ours), ms(theirs), f"{ratio:.2f}", *judged)
        self.row(*cells)
        if bound is not None:
            self.bounded.append(cells)

    def summary(self) -> None:
        if self.bounded:
            self.section("All bounded times")
            self.table(*COMPARISON, text_columns=2)
            for cells in self.bounded:
                self.row(*cells)
