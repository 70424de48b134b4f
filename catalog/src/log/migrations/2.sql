-- The format that the stored queries and state are still in. The commit that brings them up to date clears it.
ALTER TABLE head ADD COLUMN upgrade_from BIGINT;

-- The CRC-32 of `arrow` and then `event_ids`. Rows of version 1 have none.
ALTER TABLE tail ADD COLUMN checksum BIGINT;

-- Set if the rows are those of a series of commits, which ends in `commit_id`. They then have the server's columns too.
ALTER TABLE tail ADD COLUMN first_commit BIGINT;

-- The inbox has more columns, and is derived again under another history.
DELETE FROM checkpoints WHERE history_id = -7;

-- In a backup and in what is restored from it, the last commit that it was taken with. Its sources begin paused.
ALTER TABLE head ADD COLUMN backed_up_at BIGINT NOT NULL DEFAULT 0;

-- How far each source has been followed, in its own terms.
CREATE TABLE source_progress (
  source TEXT PRIMARY KEY,
  place TEXT NOT NULL,
  checked BIGINT NOT NULL,
  current_at BIGINT NOT NULL
);

-- The tags of a Paimon table, so that a publication writes only those that change. Version 1 has them in the ledger.
CREATE TABLE paimon_tags (
  folder TEXT NOT NULL,
  name TEXT NOT NULL,
  tag TEXT NOT NULL,
  PRIMARY KEY (folder, name)
);
