-- Format 2: floors, which sql/floors.sql explains. Both tables are empty unless an old snapshot slows claims down.

-- Writing needs the lock 'floors'.
CREATE TABLE treadle.floors (
    queue text COLLATE "C" PRIMARY KEY WITH (deduplicate_items = off),  -- as for `gates`
    seq bigint NOT NULL DEFAULT 0,
    notes_from bigint NOT NULL DEFAULT 0,  -- `seq` allows for the notes that have a lower number
    bound bigint NOT NULL DEFAULT 0,  -- a number from the sequence
    writers text[] NOT NULL,  -- the transactions that were writing once `bound` was drawn
    needed_at bigint NOT NULL  -- when the queue was last seen to need a floor
);

-- Jobs that became ready with an old seq. Anyone adds a row with no lock.
CREATE TABLE treadle.floor_notes (
    queue text COLLATE "C",
    seq bigint,
    number bigint DEFAULT nextval('treadle.seq'),
    PRIMARY KEY (queue, seq, number)
) WITH (
    autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000, autovacuum_vacuum_cost_delay = 0,
    vacuum_index_cleanup = on, vacuum_truncate = false
);

ALTER INDEX treadle.lease_owners_pkey SET (deduplicate_items = off);  -- as for `gates`
