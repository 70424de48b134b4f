-- RELEASING: an agent proposes, a person decides, and a module carries out. It follows credit.sql.
--
CREATE REGISTER TABLE limits_set (customer VARCHAR NOT NULL, credit_limit DECIMAL(12,2));
CREATE STATE TABLE credit_limits PRIMARY KEY (customer) AS SELECT * FROM limits_set;
INSERT INTO limits_set VALUES ('acme', 10000.00), ('birch', 2000.00);

-- One definition of "blocked order", for people and agents alike.
CREATE VIEW blocked_orders AS
SELECT order_id, customer, amount, owed, credit_limit
FROM order_status JOIN balance USING (customer) JOIN credit_limits USING (customer)
WHERE status = 'blocked';

BEGIN;
COMMENT ON VIEW blocked_orders IS 'Orders that are held because the customer owed more than its credit limit.';
COMMENT ON TABLE balance IS 'What each customer owes: invoices less payments.';
COMMENT ON COLUMN balance.owed IS 'In euros. It is negative when the customer has paid in advance.';
COMMIT;

-- What can be proposed, and for how long it stays right. A module carries this kind out.
CREATE PROPOSAL KIND release_order (order_id BIGINT NOT NULL)
  HOLDS WHILE (SELECT owed + amount <= credit_limit FROM blocked_orders WHERE order_id = payload.order_id)
  VALID FOR INTERVAL '3 days';

-- This kind needs no module: its approval writes the hold, and nothing else can.
CREATE REGISTER TABLE holds (customer VARCHAR NOT NULL);
CREATE PROPOSAL KIND credit_hold (customer VARCHAR NOT NULL)
  HOLDS WHILE (SELECT owed > credit_limit FROM balance JOIN credit_limits USING (customer) WHERE customer = payload.customer)
  CARRY OUT (INSERT INTO holds VALUES (payload.customer));

BEGIN;
ALTER TABLE holds SET ('requires-approval' = 'credit_hold');
COMMENT ON PROPOSAL KIND release_order IS 'Lets a blocked order go, once its customer has room for it.';
COMMENT ON PROPOSAL KIND credit_hold IS 'Stops all sales to a customer who owes more than its limit.';
COMMIT;

CREATE AGENT credit_agent;
CREATE PERSON controller;
CREATE MODULE order_desk;

BEGIN;
GRANT SELECT ON blocked_orders, payments TO credit_agent;
GRANT PROPOSE ON PROPOSAL 'release_order', 'credit_hold' TO credit_agent;
GRANT APPROVE ON PROPOSAL 'release_order', 'credit_hold' TO controller;
GRANT CARRY_OUT ON PROPOSAL 'release_order' TO order_desk;
GRANT INSERT ON order_events TO order_desk;
COMMIT;
