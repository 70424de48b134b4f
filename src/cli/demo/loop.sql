-- acme goes over its limit again, its next order is blocked, and it pays.
INSERT INTO invoices VALUES (4, 'acme', 9500.00);
INSERT INTO order_events VALUES (1043, 'acme', 1800.00, 'blocked');
INSERT INTO payments VALUES (3, 'acme', 5000.00);

-- As credit_agent: it reads, and the server notes what it is sent.
SELECT * FROM blocked_orders WHERE customer = 'acme';

CALL system.propose(kind => 'release_order', subject => 'order 1043', payload => '{"order_id": 1043}', risk => 'low',
                    reason => 'With this order, acme would owe 8,300.00 of the 10,000.00 that it may.',
                    rule => 'owed + amount <= credit_limit', evidence => [last_read_id()]);

-- As controller: the approval would be refused if the kind's condition were no longer true.
SELECT proposal_id, proposer, subject, reason FROM system.inbox WHERE status = 'open';
CALL system.approve(proposal_id => 1, note => 'The payment is in the bank.');

-- As order_desk: this can succeed only once, and only after the approval.
BEGIN;
CALL system.carry_out(proposal_id => 1);
INSERT INTO order_events (order_id, status) VALUES (1043, 'released');
COMMIT;

-- As admin: time passes, and acme is far over its limit.
INSERT INTO invoices VALUES (5, 'acme', 20000.00);

-- As credit_agent: it proposes a hold, which the server checks against the kind.
CALL system.propose(kind => 'credit_hold', subject => 'acme', payload => '{"customer": "acme"}', evidence => []);

-- As controller: this approval writes the hold itself.
CALL system.approve(proposal_id => 2);

-- As admin: the log leads to that row.
SELECT * FROM carried_out_rows(2);

-- The auditor asks: who released order 1043, and what did the agent see?
SELECT proposer, decision, decided_by, note, carried_out_commit FROM system.decision_log WHERE subject = 'order 1043';
SELECT position, at_commit, row_count, reproduced, changed_since FROM evidence(1);
SELECT * FROM evidence_rows(1, 1);
