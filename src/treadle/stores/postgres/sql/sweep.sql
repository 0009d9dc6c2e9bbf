-- The sweep: pruning, and finding the jobs that need maintenance. It skips locked rows and never waits for one.

-- Deletes up to `bound` finished jobs whose retention has ended, and returns how many. It keeps those whose retention
-- ended after the oldest pending follow-up began, since that follow-up may read their results.
CREATE FUNCTION treadle.prune_jobs(now bigint, bound integer) RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    cutoff bigint;
    batch tid[];
    ids text[];
    seqs bigint[];
BEGIN
    IF NOT pg_try_advisory_xact_lock(treadle.lock_key('prune')) THEN
        RETURN 0;
    END IF;
    cutoff := least(now, (SELECT at FROM treadle.oldest_followup));
    batch := ARRAY(
        SELECT ctid FROM treadle.history WHERE followup_since IS NULL AND prune_at <= cutoff
        ORDER BY prune_at LIMIT bound FOR UPDATE SKIP LOCKED
    );
    WITH gone AS (
        DELETE FROM treadle.history WHERE ctid = ANY (batch) RETURNING id, seq, queue, task, state
    ), counted AS (
        INSERT INTO treadle.moves SELECT now, count(*), queue, task, state, NULL FROM gone GROUP BY queue, task, state
    )
    SELECT array_agg(id), array_agg(seq) INTO ids, seqs FROM gone;
    IF ids IS NOT NULL THEN
        PERFORM treadle.delete_job_data(ids, seqs);
    END IF;
    RETURN cardinality(batch);
END $$;

-- Returns whether a gate has no permits out, no starts that still count, and nothing planned.
CREATE FUNCTION treadle.is_idle(gate treadle.gates, now bigint) RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT gate.held = 0 AND gate.opens_at IS NULL AND gate.idle_at <= now
        AND coalesce((gate.reservations -> 0 ->> 'until')::bigint, 0) <= now
$$;

-- Deletes up to `bound` idle gates, and returns how many.
CREATE FUNCTION treadle.prune_gates(now bigint, bound integer) RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    idle text[];
    busy text[];
BEGIN
    IF (SELECT number FROM treadle.wakeups ORDER BY number LIMIT 1) IS NOT NULL THEN
        PERFORM treadle.open_gates(now, false);
    END IF;
    idle := ARRAY(
        SELECT name FROM treadle.gates WHERE idle_from <= now AND treadle.is_idle(gates, now)
        ORDER BY idle_from LIMIT bound
    );
    IF idle = '{}' THEN
        RETURN 0;
    END IF;
    busy := treadle.lock_gates(idle, false);
    WITH gone AS (
        DELETE FROM treadle.gates WHERE name = ANY (idle) AND name <> ALL (busy) AND treadle.is_idle(gates, now)
        RETURNING name
    )
    SELECT coalesce(array_agg(name), '{}') INTO idle FROM gone;
    DELETE FROM treadle.rate_starts WHERE gate = ANY (idle);
    RETURN cardinality(idle);
END $$;

-- Deletes the rows of those of these dedupe keys that no job holds any more.
CREATE FUNCTION treadle.prune_freed_keys(freed text[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    -- The rows are locked first, so that the second statement sees a job that has just taken one of the keys.
    freed := ARRAY(SELECT key FROM treadle.dedupe_keys WHERE key = ANY (freed) FOR UPDATE SKIP LOCKED);
    DELETE FROM treadle.dedupe_keys AS known WHERE key = ANY (freed)
        AND (SELECT dedupe FROM treadle.stored WHERE id = known.id LIMIT 1) IS DISTINCT FROM key;
END $$;

-- Deletes a batch of each kind of row that is no longer needed. Returns true if any kind stopped at its bound.
CREATE FUNCTION treadle.prune(now bigint) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    bound CONSTANT integer := 1000;
    resend_keep CONSTANT bigint := 300 * ${SECOND};  -- how late a copy of a call may arrive
    more boolean := treadle.prune_jobs(now, bound) = bound;
    batch tid[];
    freed text[];  -- the keys that `drop_key_later` noted
BEGIN
    batch := ARRAY(SELECT ctid FROM treadle.dedupe_keys WHERE until <= now LIMIT bound FOR UPDATE SKIP LOCKED);
    WITH gone AS (DELETE FROM treadle.dedupe_keys WHERE ctid = ANY (batch) RETURNING key, id)
    SELECT array_agg(id) INTO freed FROM gone WHERE starts_with(key, 'freed:');
    IF freed IS NOT NULL THEN
        PERFORM treadle.prune_freed_keys(freed);
    END IF;
    more := more OR cardinality(batch) = bound;

    batch := ARRAY(SELECT ctid FROM treadle.receipts WHERE at < now - resend_keep LIMIT bound FOR UPDATE SKIP LOCKED);
    DELETE FROM treadle.receipts WHERE ctid = ANY (batch);
    more := more OR cardinality(batch) = bound;

    IF pg_try_advisory_xact_lock(treadle.lock_key('fold')) THEN
        more := treadle.fold_moves() OR more;
        batch := ARRAY(SELECT ctid FROM treadle.metric_buckets
            WHERE second < (now - ${BUCKET_KEEP}) / ${SECOND} LIMIT bound);
        DELETE FROM treadle.metric_buckets WHERE ctid = ANY (batch);
        more := more OR cardinality(batch) = bound;
    END IF;

    more := treadle.prune_gates(now, bound) = bound OR more;
    more := treadle.prune_ranks(now, bound) = bound OR more;
    more := treadle.prune_floors(now, bound) = bound OR more;

    batch := ARRAY(
        SELECT ctid FROM treadle.lease_owners AS gone
        WHERE expires_at <= now - resend_keep
            AND (SELECT seq FROM treadle.running WHERE holder = gone.id LIMIT 1) IS NULL
        LIMIT bound FOR UPDATE SKIP LOCKED
    );
    DELETE FROM treadle.lease_owners WHERE ctid = ANY (batch);
    RETURN more OR cardinality(batch) = bound;
END $$;

-- Returns whether another transaction has locked one of these jobs, as `complete(tx=)` and `send(tx=)` do.
CREATE FUNCTION treadle.any_locked(ids text[]) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM (
            SELECT id FROM treadle.live WHERE id = ANY (ids) AND xmax <> '0'
            UNION ALL SELECT id FROM treadle.running WHERE id = ANY (ids) AND xmax <> '0'
            UNION ALL SELECT id FROM treadle.history WHERE id = ANY (ids) AND xmax <> '0' AND state <> 'completed'
            OFFSET 0
        ) AS touched WHERE NOT treadle.try_lock_job(id)
    );
END $$;

-- Returns the ids that follow a prefix in the names of a job's records.
CREATE FUNCTION treadle.linked_ids(job_id text, prefix text) RETURNS text[] LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(
        SELECT substr(name, length(prefix) + 1) FROM treadle.records
        WHERE scope = '${JOB_SCOPE_PREFIX}' || job_id AND starts_with(name, prefix)
    );
END $$;

-- Returns whether a job waits for one that another transaction has locked.
CREATE FUNCTION treadle.needs_locked_job(job_id text) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN treadle.any_locked(ARRAY(SELECT json_array_elements_text(needs) FROM treadle.payloads WHERE id = job_id)
        || treadle.linked_ids(job_id, '${NEED_PREFIX}'));
END $$;

-- Prunes, and lists the jobs that need maintenance. Returns [now, needs_followup, expired, lost, more]. It leaves out
-- locked jobs, their dependants and their finished dependencies, as the caller's patch would wait for them.
CREATE FUNCTION treadle.entry_sweep(request jsonb, now bigint DEFAULT NULL) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    most bigint := (request ->> 'limit')::bigint;
    recover boolean := (request -> 'recover')::boolean;
    more boolean := false;
    followups text[];
    expired text[];
    lost text[] := '{}';
BEGIN
    now := coalesce(now, treadle.clock());
    IF (request -> 'prune')::boolean THEN
        more := treadle.prune(now);
    END IF;
    followups := ARRAY(
        WITH unstarted AS MATERIALIZED (
            SELECT followup_since, seq, id FROM treadle.live WHERE followup_since IS NOT NULL
                AND (state <> 'waiting' OR NOT treadle.needs_locked_job(id))
            ORDER BY followup_since, seq LIMIT most FOR KEY SHARE SKIP LOCKED
        ), started AS MATERIALIZED (
            SELECT followup_since, seq, id FROM treadle.running WHERE followup_since IS NOT NULL
            ORDER BY followup_since, seq LIMIT most FOR KEY SHARE SKIP LOCKED
        ), finished AS MATERIALIZED (
            SELECT followup_since, seq, id FROM treadle.history WHERE followup_since IS NOT NULL
                AND (state = 'completed' OR NOT treadle.needs_locked_job(id))
                AND NOT treadle.any_locked(treadle.linked_ids(id, '${DEPENDANT_PREFIX}'))
            ORDER BY followup_since, seq LIMIT most FOR KEY SHARE SKIP LOCKED
        )
        SELECT id FROM (TABLE unstarted UNION ALL TABLE started UNION ALL TABLE finished) AS each
        ORDER BY followup_since, seq LIMIT most
    );
    expired := ARRAY(
        SELECT id FROM treadle.live WHERE expires_at <= now
        ORDER BY expires_at, seq LIMIT most FOR KEY SHARE SKIP LOCKED
    );
    IF recover THEN
        lost := ARRAY(
            SELECT id FROM treadle.running AS job
            WHERE holder IS NOT NULL
                AND coalesce((SELECT expires_at <= now FROM treadle.lease_owners WHERE id = job.holder), true)
            LIMIT most FOR KEY SHARE SKIP LOCKED
        );
    END IF;
    RETURN json_build_array(now, treadle.jobs_as_json(followups, false), treadle.jobs_as_json(expired, false),
        treadle.jobs_as_json(lost, false), more);
END $$;
