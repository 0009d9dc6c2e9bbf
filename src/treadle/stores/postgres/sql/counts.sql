-- Counts, totals and metric buckets. Each change of state appends to `moves`, and folding adds those rows up.

-- What the moves that are not yet folded add to each state.
CREATE VIEW treadle.unfolded AS
SELECT at, queue, task, side.*
FROM treadle.moves, LATERAL (VALUES
    (old_state, -jobs, 0, 0), (moves.state, jobs, CASE WHEN old_state IS NULL THEN 0 ELSE jobs END, elapsed)
) AS side (state, jobs, entered, elapsed)
WHERE side.state IS NOT NULL;

-- The rows to add up for the present counts: those folded so far, and the moves since.
CREATE VIEW treadle.current_counts AS
SELECT * FROM treadle.counts UNION ALL SELECT queue, task, state, jobs, entered, elapsed FROM treadle.unfolded;

-- Returns whether metric buckets count the jobs that enter this state.
CREATE FUNCTION treadle.has_totals(state text) RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT state IN ('running', 'completed', 'failed')
$$;

-- Adds a batch of `moves` to the counts and the metric buckets, and deletes it. Returns true if it stopped at its
-- bound. Never call it in a user's transaction, which would keep the counts locked.
CREATE FUNCTION treadle.fold_moves() RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    bound CONSTANT integer := 20000;
    batch tid[];
BEGIN
    IF NOT pg_try_advisory_xact_lock(treadle.lock_key('fold')) THEN
        RETURN false;
    END IF;
    batch := ARRAY(SELECT ctid FROM treadle.moves LIMIT bound);
    WITH gone AS (
        DELETE FROM treadle.moves WHERE ctid = ANY (batch) RETURNING *
    ), summed AS (
        SELECT at / ${SECOND} AS second, queue, task, old_state, state, sum(jobs) AS jobs, sum(elapsed) AS elapsed
        FROM gone GROUP BY 1, 2, 3, 4, 5
    ), sides AS (
        SELECT second, queue, task, old_state AS state, -jobs AS jobs, 0 AS entered, 0 AS elapsed FROM summed
        WHERE old_state IS NOT NULL
        UNION ALL
        SELECT second, queue, task, state, jobs, CASE WHEN old_state IS NULL THEN 0 ELSE jobs END, elapsed FROM summed
        WHERE state IS NOT NULL
    ), bucketed AS (
        INSERT INTO treadle.metric_buckets AS bucket
        SELECT second, queue, state, sum(entered), sum(elapsed) FROM sides
        WHERE entered > 0 AND treadle.has_totals(state) GROUP BY 1, 2, 3
        ON CONFLICT (second, queue, state) DO UPDATE
        SET entered = bucket.entered + excluded.entered, elapsed = bucket.elapsed + excluded.elapsed
    )
    INSERT INTO treadle.counts AS so_far
    SELECT queue, task, state, sum(jobs), sum(entered), sum(elapsed) FROM sides GROUP BY 1, 2, 3
    ON CONFLICT (queue, task, state) DO UPDATE SET jobs = so_far.jobs + excluded.jobs,
        entered = so_far.entered + excluded.entered, elapsed = so_far.elapsed + excluded.elapsed;
    RETURN cardinality(batch) = bound;
END $$;

-- `fold_moves` with pinned plans, which the name entry_* gives it, for `add_plain_job`.
CREATE FUNCTION treadle.entry_fold() RETURNS boolean LANGUAGE sql AS $$
    SELECT treadle.fold_moves()
$$;

-- `fold_moves` for a caller that only reads, and so may lack the right to write, or be on a standby.
CREATE FUNCTION treadle.entry_fold_for_reader(request jsonb, now bigint DEFAULT NULL) RETURNS json
LANGUAGE plpgsql AS $$
BEGIN
    RETURN to_json(treadle.fold_moves());
EXCEPTION WHEN insufficient_privilege OR read_only_sql_transaction THEN
    RETURN 'false';
END $$;
