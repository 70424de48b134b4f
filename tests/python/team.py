"""A small company, for the tests of rights."""

import pytest
from adbc_driver_manager import Error

from harness import Client, Server

HOLD = """CREATE PROPOSAL KIND hold (customer VARCHAR, amount INT)
          CARRY OUT (INSERT INTO holds SELECT payload.customer, payload.amount)"""


def refusal(db: Client, sql: str, parameters=None) -> str:
    with pytest.raises(Error) as refused:
        print(sql, db.rows(sql, parameters))
    return str(refused.value)


class Team:
    def __init__(self, server: Server):
        self.server, self.db, self.tokens = server, server.connect(), {}
        self.db.run(
            "CREATE TABLE sales (id INT, region VARCHAR, note VARCHAR, amount INT)",
            "CREATE STATE TABLE latest PRIMARY KEY (id) AS SELECT id, region, note, amount FROM sales",
            "CREATE TABLE holds (customer VARCHAR, amount INT)",
            "INSERT INTO sales VALUES (1, 'north', '11', 10), (2, 'south', 'zz-hidden', 20), (3, 'east', 'zz-far', 40)",
        )

    def add(self, who: str, *grants: str) -> Client:
        name = who.split()[1]
        self.tokens[name] = self.db.value(f"CREATE {who}")
        self.db.run(*(f"GRANT {grant} TO {name}" for grant in grants))
        return self.connect(name)

    def connect(self, name: str) -> Client:
        return self.server.connect(self.server.password(self.tokens[name]))

    def restart(self) -> None:
        self.server.kill()
        self.db = self.server.start().connect()


def propose(agent: Client, *reads: str, kind="hold", amount=1) -> int:
    for sql in reads:
        agent.rows(sql)
    ids = [row[0] for row in agent.rows("SELECT last_read_id()")] if len(reads) == 1 else None
    evidence = f", evidence => {ids}" if ids else "" if reads else ", evidence => []"
    payload = f'{{"customer": "acme", "amount": {amount}}}'
    return agent.value(f"CALL system.propose('{kind}', 'acme', payload => '{payload}'{evidence})")


def status_after(person: Client, call: str) -> str:
    return person.rows(f"CALL system.{call}")[0][1]
