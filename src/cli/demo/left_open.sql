-- One more proposal is left for you to decide. Its evidence changes after it is made.
INSERT INTO invoices VALUES (6, 'birch', 1500.00);
INSERT INTO order_events VALUES (1044, 'birch', 450.00, 'blocked');
INSERT INTO payments VALUES (4, 'birch', 1200.00);

-- Whoever made an agent's token cannot alone approve what it proposes. You will be admin, so another one makes it.
CREATE PERSON deputy;
GRANT ADMIN TO deputy;

-- As deputy:
ALTER AGENT credit_agent ROTATE TOKEN;

-- As credit_agent:
SELECT * FROM blocked_orders WHERE customer = 'birch';

CALL system.propose(kind => 'release_order', subject => 'order 1044', payload => '{"order_id": 1044}', risk => 'low',
                    reason => 'With this order, birch would owe 1,550.00 of the 2,000.00 that it may.',
                    rule => 'owed + amount <= credit_limit', evidence => [last_read_id()]);

-- As admin:
INSERT INTO invoices VALUES (7, 'birch', 240.00);
