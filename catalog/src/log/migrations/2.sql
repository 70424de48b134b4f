-- The format that the stored queries and state are still in. The commit that brings them up to date clears it.
ALTER TABLE head ADD COLUMN upgrade_from BIGINT;

-- The CRC-32 of `arrow` and then `event_ids`. Rows of version 1 have none.
ALTER TABLE tail ADD COLUMN checksum BIGINT;

-- The inbox has more columns, and is derived again under another history.
DELETE FROM checkpoints WHERE history_id = -7;
