-- Counts, totals and pulses.

-- What the moves that are not yet folded add to each state.
CREATE VIEW treadle.unfolded AS
SELECT at, queue, task, side.*
FROM treadle.moves, LATERAL (VALUES
    (was, -jobs, 0, 0), (moves.state, jobs, CASE WHEN was IS NULL THEN 0 ELSE jobs END, elapsed)
) AS side (state, jobs, entered, elapsed)
WHERE side.state IS NOT NULL;

CREATE VIEW treadle.tallies AS
SELECT * FROM treadle.counts UNION ALL SELECT queue, task, state, jobs, entered, elapsed FROM treadle.unfolded;

CREATE FUNCTION treadle.has_totals(state text) RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT state IN ('running', 'completed', 'failed')
$$;

-- True if it stopped at its bound. Never call it in a user's transaction, which would keep the counts locked.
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
    ), sides AS (
        SELECT at, queue, task, was AS state, -jobs AS jobs, 0 AS entered, 0 AS elapsed FROM gone WHERE was IS NOT NULL
        UNION ALL
        SELECT at, queue, task, state, jobs, CASE WHEN was IS NULL THEN 0 ELSE jobs END, elapsed FROM gone
        WHERE state IS NOT NULL
    ), pulsed AS (
        INSERT INTO treadle.pulses AS pulse
        SELECT at / 1000000, queue, state, sum(entered), sum(elapsed) FROM sides
        WHERE entered > 0 AND treadle.has_totals(state) GROUP BY 1, 2, 3
        ON CONFLICT (second, queue, state) DO UPDATE
        SET entered = pulse.entered + excluded.entered, elapsed = pulse.elapsed + excluded.elapsed
    )
    INSERT INTO treadle.counts AS so_far
    SELECT queue, task, state, sum(jobs), sum(entered), sum(elapsed) FROM sides GROUP BY 1, 2, 3
    ON CONFLICT (queue, task, state) DO UPDATE SET jobs = so_far.jobs + excluded.jobs,
        entered = so_far.entered + excluded.entered, elapsed = so_far.elapsed + excluded.elapsed;
    RETURN cardinality(batch) = bound;
END $$;

-- For a caller whose own plans are not pinned.
CREATE FUNCTION treadle.call_fold() RETURNS boolean LANGUAGE sql AS $$
    SELECT treadle.fold_moves()
$$;
