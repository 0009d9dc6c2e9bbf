-- Format 2: lines and ranks. sql/lines.sql and sql/ranks.sql explain them.

-- A ready job's rank is at most that of its fair key, and is 0 in a queue with no fair rule.
ALTER TABLE treadle.live ADD rank float8 NOT NULL DEFAULT 0;
ALTER TABLE treadle.running ADD rank float8 NOT NULL DEFAULT 0;
ALTER TABLE treadle.history ADD rank float8 NOT NULL DEFAULT 0;

DROP INDEX treadle.live_queued, treadle.live_ready, treadle.live_listed, treadle.live_parked;
CREATE INDEX live_queued ON treadle.live (queue, priority, rank, seq)
    WHERE state = 'ready' AND parked_on IS NULL AND queue IS NOT NULL;
-- The task comes first, so that a claim finds its own lanes without reading those of other tasks.
CREATE INDEX live_ready ON treadle.live (task, lane, priority, rank, seq)
    WHERE state = 'ready' AND parked_on IS NULL AND task IS NOT NULL AND lane IS NOT NULL;
CREATE INDEX live_listed ON treadle.live (lane, state, seq)
    WHERE holder IS NULL AND (state <> 'ready' OR parked_on IS NOT NULL OR priority <> 0 OR rank <> 0);
CREATE INDEX live_parked ON treadle.live (parked_on, lane, priority, rank, seq) WHERE parked_on IS NOT NULL;
CREATE INDEX live_leading ON treadle.live (parked_on) WHERE parked_on IS NOT NULL AND woken_from IS NOT NULL;
CREATE INDEX live_ranked ON treadle.live (rank) WHERE rank > 0;

-- The jobs that have a line in their `woken_from`. Only a transaction that has the job locked writes its rows.
CREATE TABLE treadle.leaders (
    line text COLLATE "C",
    seq bigint,
    id text COLLATE "C" NOT NULL,
    PRIMARY KEY (line, seq)
);

-- Lines and ordered gates where a job was parked without the gate's lock. They are apart from `wakeups`, so that a
-- backlog of them delays no permit.
CREATE TABLE treadle.rechecks (
    number bigint PRIMARY KEY DEFAULT nextval('treadle.seq'),
    gate text COLLATE "C" NOT NULL,
    seq bigint  -- of the job that joined a line
);

-- The rank of each fair key by the name of its gate, and each fair rule's front by the name of the rule. Writing needs
-- the lock of that name.
CREATE TABLE treadle.ranks (
    name text COLLATE "C" PRIMARY KEY,
    rank float8 NOT NULL,
    forget_at bigint  -- NULL for a front
);
CREATE INDEX ranks_idle ON treadle.ranks (forget_at) WHERE forget_at IS NOT NULL;

DO $$
DECLARE
    churning text;
BEGIN
    FOREACH churning IN ARRAY '{leaders, rechecks, ranks}'::text[] LOOP
        EXECUTE format('ALTER TABLE treadle.%I SET (autovacuum_vacuum_scale_factor = 0,
            autovacuum_vacuum_threshold = 2000, autovacuum_vacuum_cost_delay = 0, vacuum_index_cleanup = on,
            vacuum_truncate = false)', churning);
    END LOOP;
END $$;
