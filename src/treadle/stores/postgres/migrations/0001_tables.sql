-- Format 1: the tables. Times are microseconds since the epoch. A job's row moves from `live` to `running` to
-- `history`. Later migrations rename some of what is here.

-- One row, with the number of the stored format.
CREATE TABLE treadle.meta (treadle_format integer PRIMARY KEY);
INSERT INTO treadle.meta VALUES (1);

CREATE SEQUENCE treadle.seq;

-- Jobs that are yet to run. Its row type is also how functions pass a job of any of the three tables. The set-wise
-- paths name their columns, so a new column must be copied or ruled out in `store_set`, `add_plain_job`,
-- `claim_from_queue`, `claim_slow`, `start_jobs` and `complete_plain`.
CREATE TABLE treadle.live (
    seq bigint NOT NULL,
    lane bigint NOT NULL,  -- lane_of(queue, task)
    version bigint NOT NULL,
    enqueued_at bigint NOT NULL,
    run_at bigint NOT NULL,
    started_at bigint,
    finished_at bigint,
    expires_at bigint,
    prune_at bigint,
    marked_at bigint,  -- since when it has needed follow-up
    claimed_version bigint,  -- tells the progress of its latest attempt from that of an earlier one
    keep_completed bigint,
    keep_cancelled bigint,
    keep_failed bigint,
    priority integer NOT NULL,
    attempt integer NOT NULL,
    watched boolean NOT NULL,
    id text COLLATE "C" PRIMARY KEY,
    state text COLLATE "C" NOT NULL,
    queue text COLLATE "C" NOT NULL,
    task text COLLATE "C" NOT NULL,
    holder text COLLATE "C",
    token text COLLATE "C",
    outcome text COLLATE "C",  -- the state that it took under its token
    request text COLLATE "C",
    parked_on text COLLATE "C",  -- '' keeps an expired job from claims until the sweep finds it
    scouting text[] COLLATE "C",  -- the gates that woke it, where the rest of its lane is still parked (waking.sql)
    permits text[] COLLATE "C",
    dedupe text COLLATE "C",  -- its key, until it frees it
    dedupe_frees text COLLATE "C",  -- 'started' or 'finished', or NULL for a key that time frees
    keys jsonb,  -- [[rule, key], ...]
    lines jsonb,  -- [[gate, skip_failed], ...]
    spec text NOT NULL,
    args text,  -- NULL if they are in `payloads`
    errors text,
    result text
);
-- Claims read these two indexes, and a plain job is in no other but the primary key. IS NOT NULL is always true. It
-- lets only queries that test an index's first column use that index: a plan for an empty table would take either.
CREATE INDEX live_queued ON treadle.live (queue, priority, seq)
    WHERE state = 'ready' AND parked_on IS NULL AND queue IS NOT NULL;
CREATE INDEX live_ready ON treadle.live (lane, priority, seq)
    WHERE state = 'ready' AND parked_on IS NULL AND lane IS NOT NULL;
-- For listing the jobs that `live_ready` cannot give in order of seq. `holder` is always NULL in this table, and
-- reserves this index for the queries that test it.
CREATE INDEX live_listed ON treadle.live (lane, state, seq)
    WHERE holder IS NULL AND (state <> 'ready' OR parked_on IS NOT NULL OR priority <> 0);
CREATE INDEX live_parked ON treadle.live (parked_on, lane, priority, seq) WHERE parked_on IS NOT NULL;
CREATE INDEX live_due ON treadle.live (run_at) WHERE state IN ('scheduled', 'retrying');
CREATE INDEX live_expiring ON treadle.live (expires_at, seq) WHERE expires_at IS NOT NULL;
CREATE INDEX live_marked ON treadle.live (marked_at, seq) WHERE marked_at IS NOT NULL;

-- Running jobs. Moving a row here costs less than an update in `live`, with its large primary key and its many partial
-- indexes.
CREATE TABLE treadle.running (LIKE treadle.live, PRIMARY KEY (id));
CREATE INDEX running_held ON treadle.running (holder);
CREATE INDEX running_marked ON treadle.running (marked_at, seq) WHERE marked_at IS NOT NULL;

-- Finished jobs.
CREATE TABLE treadle.history (LIKE treadle.live, PRIMARY KEY (id));
CREATE INDEX history_listed ON treadle.history (lane, state, seq);
CREATE INDEX history_prunable ON treadle.history (prune_at) WHERE prune_at IS NOT NULL AND marked_at IS NULL;
CREATE INDEX history_marked ON treadle.history (marked_at, seq) WHERE marked_at IS NOT NULL;

-- Large arguments and lists of dependencies, kept apart so that moving a job does not copy them. They are not
-- compressed, which would take longer than writing them.
CREATE TABLE treadle.payloads (id text COLLATE "C" PRIMARY KEY, args text, needs json);
ALTER TABLE treadle.payloads ALTER args SET STORAGE EXTERNAL;
ALTER TABLE treadle.history ALTER result SET STORAGE EXTERNAL;

-- Lease owners. Leases and progress are off the job's row, which a user's transaction may have locked or read.
CREATE TABLE treadle.holders (
    id text COLLATE "C" PRIMARY KEY,
    number bigint NOT NULL,  -- an exchange up to this one claims nothing more
    seen_at bigint NOT NULL,
    expires_at bigint NOT NULL,
    about text
);
CREATE TABLE treadle.progress (seq bigint PRIMARY KEY, claimed_version bigint NOT NULL, value text NOT NULL);

-- The next three tables have rows that producers lock to take turns. Unlike advisory locks, a transaction can hold any
-- number of them, and one whose snapshot is too old to see another producer's job fails instead of storing a second.
CREATE TABLE treadle.bounded_queues (queue text COLLATE "C" PRIMARY KEY);
CREATE TABLE treadle.custom_ids (id text COLLATE "C" PRIMARY KEY);
-- Dedupe keys. The job `id` holds the key only while its own `dedupe` says so too.
CREATE TABLE treadle.keys (key text COLLATE "C" PRIMARY KEY, id text COLLATE "C", until bigint);
CREATE INDEX keys_spent ON treadle.keys (until) WHERE until IS NOT NULL;

-- The state of each limit. This table and `starts`, the recent starts of sliding windows, need the gate lock to write.
CREATE TABLE treadle.gates (
    name text COLLATE "C" PRIMARY KEY,
    held integer NOT NULL DEFAULT 0,  -- counting the permits that are on their way back in `wakeups`
    opens_at bigint,  -- when to wake its parked jobs
    idle_at bigint NOT NULL DEFAULT 0,  -- when its past starts stop mattering
    starts bigint NOT NULL DEFAULT 0,  -- of a window: how many there have been
    drawn float8 NOT NULL DEFAULT 0,  -- of a bucket: how many tokens it lacked at `drawn_at`
    drawn_at bigint NOT NULL DEFAULT 0
);
CREATE INDEX gates_opening ON treadle.gates (opens_at) WHERE opens_at IS NOT NULL;
CREATE INDEX gates_idle ON treadle.gates (idle_at) WHERE held = 0 AND opens_at IS NULL;
CREATE TABLE treadle.starts (gate text COLLATE "C", number bigint, at bigint NOT NULL, PRIMARY KEY (gate, number));

-- Gates that may have opened. Anyone adds a row with no lock, and an exchange acts on it under the gate lock.
CREATE TABLE treadle.wakeups (
    number bigint PRIMARY KEY DEFAULT nextval('treadle.seq'),
    gate text COLLATE "C",  -- NULL is every gate
    permits integer NOT NULL DEFAULT 0  -- given back
);

-- The jobs at each ordered gate. Starting sets a job's place to 0, so a job that joined earlier but committed later
-- cannot start beside it.
CREATE TABLE treadle.lines (id text COLLATE "C", gate text COLLATE "C", place bigint NOT NULL, PRIMARY KEY (id, gate));
CREATE INDEX lines_order ON treadle.lines (gate, place) WHERE place >= 0;

-- Small named values: declarations, limits, pauses, cursors and links between jobs.
CREATE TABLE treadle.records (
    scope text COLLATE "C",
    name text COLLATE "C",
    value text NOT NULL,
    PRIMARY KEY (scope, name)
);

-- The replies to recent calls that a resend could not work out again.
CREATE TABLE treadle.receipts (id uuid PRIMARY KEY, at bigint NOT NULL, reply json NOT NULL);
CREATE INDEX receipts_age ON treadle.receipts (at);

-- Changes of state, which writers only append, so they share no row. `fold_moves` adds them up into the next two
-- tables.
CREATE TABLE treadle.moves (
    at bigint NOT NULL,
    jobs bigint NOT NULL,
    queue text COLLATE "C" NOT NULL,
    task text COLLATE "C" NOT NULL,
    was text COLLATE "C",  -- NULL for jobs that came into the lane
    state text COLLATE "C",  -- NULL for jobs that left it
    elapsed numeric NOT NULL DEFAULT 0  -- their wait if they started, their run if they completed
);
ALTER TABLE treadle.moves REPLICA IDENTITY FULL;  -- or a publication of all tables would refuse its deletes

-- For each lane and state: the jobs in it, how many have ever entered it, and the sum of their `elapsed`.
CREATE TABLE treadle.counts (
    queue text COLLATE "C",
    task text COLLATE "C",
    state text COLLATE "C",
    jobs bigint NOT NULL,
    entered bigint NOT NULL,
    elapsed numeric NOT NULL,
    PRIMARY KEY (queue, task, state)
);
-- Metric buckets: the same sums for each second and queue.
CREATE TABLE treadle.pulses (
    second bigint,
    queue text COLLATE "C",
    state text COLLATE "C",
    entered bigint NOT NULL,
    elapsed numeric NOT NULL,
    PRIMARY KEY (second, queue, state)
);

-- These tables gain dead rows quickly whatever their size, so a fixed count of them triggers autovacuum. Truncating
-- locks a table, so vacuum does that only to `moves`, which is read whole.
DO $$
DECLARE
    churning text;
BEGIN
    FOREACH churning IN ARRAY
        '{live, running, moves, wakeups, gates, lines, keys, holders, progress, counts}'::text[]
    LOOP
        EXECUTE format('ALTER TABLE treadle.%I SET (autovacuum_vacuum_scale_factor = 0,
            autovacuum_vacuum_threshold = 2000, autovacuum_vacuum_cost_delay = 0, vacuum_index_cleanup = on,
            vacuum_truncate = %s)', churning, (churning = 'moves')::text);
    END LOOP;
END $$;
