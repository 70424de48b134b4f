"""An agent that proposes to release a blocked order once its customer has paid enough.

Run credit.sql and releasing.sql, then start it with credit_agent's token:

    ASOFDB_URL=grpc://HOST:PORT ASOFDB_TOKEN=... python examples/agent.py

As an admin, see what a stricter rule would have done:

    asofdb replay --as credit_agent --on payments --from 0 --to COMMIT -- python examples/agent.py --margin 500
"""

import argparse
import json
import os
import sys
from collections.abc import Iterator
from typing import Any

from adbc_driver_flightsql import dbapi

BLOCKED = "SELECT order_id, amount, owed, credit_limit FROM blocked_orders WHERE customer = ? ORDER BY order_id"
PROPOSED = "SELECT subject FROM system.inbox WHERE kind = 'release_order' AND status IN ('open', 'approved')"
PROPOSE = """CALL system.propose(kind => 'release_order', subject => ?, payload => ?, reason => ?,
                                 rule => ?, risk => ?, evidence => [?])"""


def query(db: dbapi.Connection, sql: str, *parameters: object) -> Any:
    """Gives an Arrow table."""
    with db.cursor() as cursor:
        cursor.execute(sql, parameters or None)
        return cursor.fetch_arrow_table()


def payments(db: dbapi.Connection) -> Iterator[dict[str, Any]]:
    if "ASOFDB_COMMIT" in os.environ:
        # A replay hands over one commit's events, and shows the database as it was then.
        yield from map(json.loads, sys.stdin)
        return
    head = query(db, "SELECT current_commit()")[0][0].as_py()
    print(f"Watching payments after commit {head}.", flush=True)
    with db.cursor() as cursor:
        cursor.execute("SUBSCRIBE SELECT payment_id, customer FROM changes('payments', ?)", (head,))
        for batch in cursor.fetch_record_batch():
            yield from batch.to_pylist()


def review(db: dbapi.Connection, customer: str, margin: int) -> list[str]:
    """Gives the subjects that it proposed."""
    rule = f"owed + amount + {margin:d} <= credit_limit" if margin else "owed + amount <= credit_limit"
    waiting = query(db, PROPOSED)["subject"].to_pylist()
    blocked = query(db, BLOCKED, customer)
    # The server kept these rows as it sent them. Citing the read shows them to the person who decides.
    read_id = int(blocked.schema.metadata[b"read_id"])
    proposed = []
    for order in blocked.to_pylist():
        subject = f"order {order['order_id']}"
        if subject in waiting or None in order.values():
            continue
        total, limit = order["owed"] + order["amount"], order["credit_limit"]
        if total + margin <= limit:
            payload = json.dumps({"order_id": order["order_id"]})
            reason = f"With this order, {customer} would owe {total:,} of the {limit:,} that it may."
            risk = "low" if total * 10 <= limit * 9 else "medium"
            query(db, PROPOSE, subject, payload, reason, rule, risk, read_id)
            proposed.append(subject)
    return proposed


def main() -> None:
    parser = argparse.ArgumentParser(description="Proposes to release blocked orders as payments arrive.")
    parser.add_argument("--margin", type=int, default=0, help="whole euros of the credit limit that must stay unused")
    margin = parser.parse_args().margin
    login = {"adbc.flight.sql.authorization_header": f"Bearer {os.environ['ASOFDB_TOKEN']}"}
    with dbapi.connect(os.environ["ASOFDB_URL"], db_kwargs=login, autocommit=True) as db:
        for payment in payments(db):
            proposed = review(db, payment["customer"], margin)
            print(f"Payment {payment['payment_id']}: proposed {', '.join(proposed) or 'nothing'}.", flush=True)


if __name__ == "__main__":
    main()
