-- CREDIT: why was order 1042 blocked?
--
-- What happens goes into registers, which keep every event.
CREATE REGISTER TABLE invoices (invoice_id BIGINT NOT NULL, customer VARCHAR NOT NULL, amount DECIMAL(12,2));
CREATE REGISTER TABLE payments (payment_id BIGINT NOT NULL, customer VARCHAR NOT NULL, amount DECIMAL(12,2));
CREATE REGISTER TABLE order_events (order_id BIGINT NOT NULL, customer VARCHAR, amount DECIMAL(12,2), status VARCHAR);

-- How things stand is derived from them, by key.
CREATE STATE TABLE balance PRIMARY KEY (customer)
WITH ('merge-engine' = 'aggregation', 'fields.owed.aggregate-function' = 'sum') AS
          SELECT customer, amount AS owed FROM invoices
UNION ALL SELECT customer, -amount        FROM payments;

CREATE STATE TABLE order_status PRIMARY KEY (order_id) WITH ('merge-engine' = 'partial-update') AS
SELECT * FROM order_events;

INSERT INTO invoices VALUES (1, 'acme', 7000.00), (2, 'acme', 5000.00), (3, 'birch', 800.00);

-- Morning. acme owes more than its limit of 10,000, so its new order is blocked.
INSERT INTO order_events VALUES (1042, 'acme', 2500.00, 'blocked');
CALL system.create_tag(name => 'that_morning');

-- Afternoon. Two payments arrive, and the second releases the order in the same commit.
INSERT INTO payments VALUES (1, 'acme', 6000.00);

BEGIN;
INSERT INTO payments VALUES (2, 'acme', 4000.00);
INSERT INTO order_events (order_id, status) VALUES (1042, 'released');
COMMIT;

-- Today there is no sign of a reason for the block.
SELECT order_id, status, customer, owed FROM order_status JOIN balance USING (customer);

-- The same question, with every table as it stood that morning.
AS OF VERSION 'that_morning'
SELECT order_id, status, customer, owed FROM order_status JOIN balance USING (customer);
