"""examples/agent.py and examples/order_desk.py work through a day, and asofdb replay tries agents on it."""

import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import pytest

from harness import DEADLINE_SECONDS, ROOT, Client, Server, asofdb, environment, wait_until
from test_examples import set_up_releasing

AGENT = [sys.executable, ROOT / "examples/agent.py"]
DESK = [sys.executable, ROOT / "examples/order_desk.py"]
# It would break any SQL that it was pasted into.
OHARA = "o'hara"
NO_CASES = {"agrees": 0, "repeats_rejection": 0, "new": 0, "missed": 0, "avoids_rejection": 0}


@contextmanager
def running(command: list, server: Server, token: str) -> Iterator[Callable[[str], str]]:
    """Gives a function that waits for the line with some beginning, and gives the rest of it."""
    log = server.data.with_name(f"{command[1].stem}.log")

    def said(start: str) -> str:
        def found() -> list[str]:
            assert process.poll() is None, log.read_text()
            whole_lines = log.read_text().split("\n")[:-1]
            return [line.removeprefix(start) for line in whole_lines if line.startswith(start)]

        wait_until(found, f"{log.stem} says {start}")
        [rest] = found()
        return rest

    with log.open("w") as output:
        env = environment({"ASOFDB_URL": server.url, "ASOFDB_TOKEN": token})
        process = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    try:
        yield said
    finally:
        process.kill()
        process.wait(DEADLINE_SECONDS)


class Day(NamedTuple):
    server: Server
    db: Client
    tokens: dict[str, str]
    # The commit of each payment.
    paid: dict[int, int]

    def replay(self, *command, status=0, **flags) -> subprocess.CompletedProcess[str]:
        flags = {"as": "credit_agent", "on": "payments", "from": "dawn", "to": "dusk"} | flags
        flags = {"url": self.server.url, "token": self.server.token} | flags
        return asofdb("replay", *(f"--{name}={value}" for name, value in flags.items()), "--", *command, status=status)


@pytest.fixture(scope="module")
def day(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("day") / "data") as server:
        tokens = set_up_releasing(server.start())
        db, controller = server.connect(), server.connect(server.bearer(tokens["controller"]))
        db.arrow("INSERT INTO limits_set VALUES (?, 1000.00), ('dale', 1000.00)", (OHARA,))
        db.arrow(
            "INSERT INTO invoices VALUES (4, 'acme', 9000), (5, 'birch', 1500), (6, ?, 1200), (7, 'dale', 1500)",
            (OHARA,),
        )
        db.arrow(
            """INSERT INTO order_events VALUES (1, 'acme', 2000, 'blocked'), (2, 'birch', 500, 'blocked'),
               (3, ?, 300, 'blocked'), (4, 'dale', 200, 'blocked'), (5, 'acme', NULL, 'blocked')""",
            (OHARA,),
        )
        db.run("CALL system.create_tag('dawn')")
        with (
            running(AGENT, server, tokens["credit_agent"]) as agent_said,
            running(DESK, server, tokens["order_desk"]) as desk_said,
        ):

            def pay(payment: int, customer: str, amount: int) -> str:
                db.arrow("INSERT INTO payments VALUES (?, ?, ?)", (payment, customer, amount))
                return agent_said(f"Payment {payment}: proposed ")

            def approve(proposal: int) -> str:
                controller.arrow("CALL system.approve(proposal_id => ?)", (proposal,))
                return desk_said(f"Proposal {proposal}: ")

            agent_said("Watching payments")
            # Each comment says how much of the limit would be left with the order.
            assert pay(10, "acme", 1000) == "nothing."  # -2,000
            assert pay(11, "acme", 4000) == "order 1."  # 2,000
            assert pay(12, "acme", 100) == "nothing."  # 2,100, but it is proposed already
            assert approve(1) == "released order 1."
            assert pay(13, "birch", 800) == "order 2."  # 0
            assert approve(2) == "released order 2."
            assert pay(14, OHARA, 600) == "order 3."  # 100
            controller.run("CALL system.reject(proposal_id => 3, note => 'The cheque may bounce.')")
            assert pay(15, OHARA, 600) == "order 3."  # 700
            assert approve(4) == "released order 3."
            assert pay(16, "dale", 600) == "nothing."  # -100
        db.run("CALL system.create_tag('dusk')")
        yield Day(server, db, tokens, dict(db.rows("SELECT payment_id, _commit FROM payments")))


def cases(report: dict) -> list[tuple]:
    return [(case["outcome"], case["subject"], case["commit"], case["proposal_id"]) for case in report["cases"]]


def test_the_day_is_in_the_decision_log(day):
    log = "SELECT subject, risk, decision, decided_by, carried_out_by FROM system.decision_log ORDER BY proposal_id"
    assert day.db.rows(log) == [
        ("order 1", "low", "approved", "controller", "order_desk"),
        ("order 2", "medium", "approved", "controller", "order_desk"),
        ("order 3", "low", "rejected", "controller", None),
        ("order 3", "low", "approved", "controller", "order_desk"),
    ]
    released = """SELECT order_id, proposal_id FROM order_events JOIN system.decision_log
                  ON _commit = carried_out_commit ORDER BY 1"""
    assert day.db.rows(released) == [(1, 1), (2, 2), (3, 4)]
    assert day.db.rows("SELECT payload, reason, rule FROM system.inbox WHERE proposal_id = 3") == [
        (
            '{"order_id": 3}',
            "With this order, o'hara would owe 900.00 of the 1,000.00 that it may.",
            "owed + amount <= credit_limit",
        )
    ]
    [(read_at, is_reproduced)] = day.db.rows("SELECT at_commit, reproduced FROM evidence(3)")
    assert is_reproduced
    # Receipts of its earlier reads may have been committed since the payment.
    assert (
        day.db.value(f"SELECT max(commit) FROM system.commits WHERE commit <= {read_at} AND kind <> 'read'")
        == day.paid[14]
    )
    assert day.db.rows("SELECT * FROM evidence_rows(3, 1)") == [(3, 300, 600, 1000)]


def test_the_same_agent_agrees_in_full_and_changes_nothing(day):
    inbox = "SELECT * FROM system.inbox ORDER BY proposal_id"
    before = day.db.rows(inbox)
    report = json.loads(day.replay(*AGENT, format="json").stdout)
    assert report["commits"] == 7
    assert report["summary"] == NO_CASES | {"agrees": 3, "repeats_rejection": 1}
    assert cases(report) == [
        ("agrees", "order 1", day.paid[11], 1),
        ("agrees", "order 2", day.paid[13], 2),
        ("repeats_rejection", "order 3", day.paid[14], 3),
        ("agrees", "order 3", day.paid[15], 4),
    ]
    assert [case["reason"] for case in report["cases"]] == [
        reason for (reason,) in day.db.rows("SELECT reason FROM system.inbox ORDER BY proposal_id")
    ]
    assert day.db.rows(inbox) == before


def test_a_stricter_rule_misses_an_approval_and_avoids_the_rejection(day):
    proposed = dict(day.db.rows("SELECT proposal_id, proposed_commit FROM system.inbox"))
    report = json.loads(day.replay(*AGENT, "--margin=500", format="json").stdout)
    assert report["summary"] == NO_CASES | {"agrees": 2, "missed": 1, "avoids_rejection": 1}
    assert cases(report) == [
        ("agrees", "order 1", day.paid[11], 1),
        ("missed", "order 2", proposed[2], 2),
        ("avoids_rejection", "order 3", proposed[3], 3),
        ("agrees", "order 3", day.paid[15], 4),
    ]


def test_a_looser_rule_makes_a_new_proposal_that_only_the_table_shows(day):
    *table, totals = day.replay(*AGENT, "--margin=-100", **{"from": day.paid[13]}).stdout.splitlines()
    assert [[cell.strip() for cell in line.split("|")[1:-1]] for line in table if line.startswith("|")] == [
        ["outcome", "kind", "subject", "commit", "proposal_id", "status"],
        ["repeats_rejection", "release_order", "order 3", str(day.paid[14]), "3", "rejected"],
        ["agrees", "release_order", "order 3", str(day.paid[15]), "4", "approved"],
        ["new", "release_order", "order 4", str(day.paid[16]), "NULL", "NULL"],
    ]
    assert totals == "3 commits: 1 agrees, 1 repeats_rejection, 1 new, 0 missed, 0 avoids_rejection"
    assert day.db.rows("SELECT * FROM system.inbox WHERE subject = 'order 4'") == []


def test_the_command_gets_each_commits_events(day):
    done = day.replay("cat", format="json", to=day.paid[11])
    events = [json.loads(line) for line in done.stderr.splitlines()]
    assert [(event["payment_id"], event["customer"], event["amount"], event["_commit"]) for event in events] == [
        (10, "acme", 1000, day.paid[10]),
        (11, "acme", 4000, day.paid[11]),
    ]
    assert json.loads(done.stdout)["summary"] == NO_CASES | {"missed": 1}


def test_a_failing_command_gives_no_report(day):
    done = day.replay("sh", "-c", "echo out of luck >&2; exit 3", status=1)
    assert done.stdout == ""
    assert "out of luck" in done.stderr
    assert f"At commit {day.paid[10]}: sh failed (exit status: 3), so there is no report." in done.stderr
    missing = day.server.data / "missing"
    assert f"Cannot run {missing}" in day.replay(missing, status=1).stderr


@pytest.mark.parametrize("who", ["controller", "credit_agent"])
def test_only_an_admin_replays(day, who):
    done = day.replay("echo", "it ran", token=day.tokens[who], status=1)
    assert "admin" in done.stderr
    assert "it ran" not in done.stderr


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"from": "noon"}, ["--from", "no tag", "noon"]),
        ({"to": 9999}, ["--to", "9999 is in the future", "can be read from"]),
        ({"from": "2001-01-01"}, ["--from", "before the first commit"]),
        ({"from": "dusk", "to": "dawn"}, ["--from", "which is after --to"]),
        ({"as": "controller"}, ["controller is a person", "only an agent"]),
        ({"as": "nobody"}, ["nobody"]),
        ({"on": "nothing"}, ["--on", "no table nothing"]),
        ({"on": "balance"}, ["--on takes a register"]),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, dict) else "",
)
def test_a_wrong_flag_is_explained(day, flags, words):
    done = day.replay("true", status=1, **flags)
    assert done.stdout == ""
    assert [word for word in words if word not in done.stderr] == [], done.stderr


def test_the_desk_catches_up_and_goes_on_after_refusals(server, db):
    tokens = set_up_releasing(server)
    agent, controller = (server.connect(server.bearer(tokens[name])) for name in ("credit_agent", "controller"))
    db.run("INSERT INTO order_events VALUES (1, 'acme', 100, 'blocked'), (2, 'birch', 100, 'blocked')")

    def approved(subject: str, order: int) -> int:
        propose = "CALL system.propose('release_order', ?, payload => ?, evidence => [])"
        proposal = agent.value(propose, (subject, f'{{"order_id": {order}}}'))
        controller.arrow("CALL system.approve(proposal_id => ?)", (proposal,))
        return proposal

    outdated = approved("order 1", 1)
    db.run("INSERT INTO invoices VALUES (4, 'acme', 50000)")
    with running(DESK, server, tokens["order_desk"]) as said:
        assert "the HOLDS WHILE of its kind is not true now" in said(f"Proposal {outdated}: not carried out. ")
        assert "does not name the order" in said(f"Proposal {approved('order 1', 2)}: not carried out. ")
        good = approved("order 2", 2)
        assert said(f"Proposal {good}: ") == "released order 2."
    assert db.rows("SELECT order_id, status FROM order_status WHERE order_id < 3 ORDER BY 1") == [
        (1, "blocked"),
        (2, "released"),
    ]
    assert db.rows("SELECT proposal_id FROM system.inbox WHERE carried_out_commit IS NOT NULL") == [(good,)]
