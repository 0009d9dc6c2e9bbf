-- Format 2: most starts and ends change no indexed column of a gate. Such an update adds no index entry, and each entry
-- that an old snapshot keeps costs every later update a page.

ALTER TABLE treadle.gates SET (fillfactor = 70);
ALTER TABLE treadle.ranks SET (fillfactor = 70);
DROP INDEX treadle.gates_idle;
-- `idle_at`, rounded down to 10 s.
ALTER TABLE treadle.gates ADD idle_from bigint GENERATED ALWAYS AS (idle_at / 10000000 * 10000000) STORED;
CREATE INDEX gates_idle ON treadle.gates (idle_from) WHERE opens_at IS NULL;
