-- Format 2: most starts and ends change no indexed column of a gate. Such an update adds no index entry, and each entry
-- that an old snapshot keeps costs every later update a page.

ALTER TABLE treadle.gates SET (fillfactor = 70);
ALTER TABLE treadle.ranks SET (fillfactor = 70);
-- A backward scan would read the versions in a merged entry from the oldest.
ALTER INDEX treadle.gates_pkey SET (deduplicate_items = off);
ALTER INDEX treadle.ranks_pkey SET (deduplicate_items = off);
-- Of a window: the number up to which its rows in `rate_starts` are deleted, so that no scan reads those again.
ALTER TABLE treadle.gates ADD forgotten bigint NOT NULL DEFAULT 0;
DROP INDEX treadle.gates_idle, treadle.gates_opening;
-- `idle_at`, rounded down to 10 s.
ALTER TABLE treadle.gates ADD idle_from bigint GENERATED ALWAYS AS (idle_at / 10000000 * 10000000) STORED;
CREATE INDEX gates_idle ON treadle.gates (idle_from);

-- A row for each gate that has an `opens_at`, in place of an index on that column. Writing needs the gate's lock.
CREATE TABLE treadle.openings (at bigint, gate text COLLATE "C", PRIMARY KEY (at, gate)) WITH (
    autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000, autovacuum_vacuum_cost_delay = 0,
    vacuum_index_cleanup = on, vacuum_truncate = false
);
INSERT INTO treadle.openings SELECT opens_at, name FROM treadle.gates WHERE opens_at IS NOT NULL;
