-- Dumping all that a store holds, and restoring it. `PortableStore` is the contract.

-- Returns the ids of the first `size` jobs whose seq is above `after` and at most `last`. As in `entry_page`, they are
-- merged from each lane and state.
CREATE FUNCTION treadle.ids_between(after bigint, last bigint, size bigint)
RETURNS text[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT id FROM (
            SELECT job.* FROM (
                SELECT treadle.lane_of(queue, task) AS lane, task, state FROM treadle.current_counts
                WHERE state <> 'running' GROUP BY queue, task, state HAVING sum(jobs) > 0 OFFSET 0
            ) AS part, LATERAL (
                (SELECT seq, id FROM treadle.history
                WHERE lane = part.lane AND state = part.state AND seq > after AND seq <= last ORDER BY seq LIMIT size)
                UNION ALL
                (SELECT seq, id FROM treadle.live
                WHERE lane = part.lane AND state = part.state AND seq > after AND seq <= last
                    AND holder IS NULL AND (state <> 'ready' OR parked_on IS NOT NULL OR priority <> 0 OR rank <> 0)
                ORDER BY seq LIMIT size)
                UNION ALL
                (SELECT seq, id FROM treadle.live
                WHERE part.state = 'ready' AND lane = part.lane AND seq > after AND seq <= last
                    AND task = part.task AND state = 'ready' AND parked_on IS NULL AND priority = 0 AND rank = 0
                ORDER BY seq LIMIT size)
            ) AS job
            UNION ALL
            SELECT seq, id FROM treadle.running WHERE holder IS NOT NULL AND seq > after AND seq <= last
        ) AS found
        ORDER BY seq LIMIT size
    );
END $$;

-- Returns [rows of `jobs_as_json`, the other fields of `WholeJob` for each].
CREATE FUNCTION treadle.entry_dump_jobs(request jsonb, now bigint DEFAULT NULL)
RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    after bigint := (request ->> 'after')::bigint;
    size bigint := (request ->> 'limit')::bigint;
    span numeric := greatest(size, 1);
    highest CONSTANT bigint := 9223372036854775807;
    ids text[];
BEGIN
    now := coalesce(now, treadle.clock());
    LOOP  -- widen the span only as needed, or each lane would give a whole page
        ids := treadle.ids_between(after, least(after + span, highest)::bigint, size);
        EXIT WHEN cardinality(ids) * 2 >= size OR after + span >= highest;
        span := span * 16;
    END LOOP;
    ids := ARRAY(  -- cut the page short, to bound the size of the reply
        SELECT id FROM (
            SELECT id, n, sum(bytes) OVER (ORDER BY n) - bytes AS earlier
            FROM unnest(ids) WITH ORDINALITY AS wanted (id, n), LATERAL (
                SELECT octet_length(spec) + coalesce(octet_length(errors), 0) + coalesce(octet_length(result), 0)
                    + coalesce(octet_length(args),
                        (SELECT octet_length(args) FROM treadle.payloads WHERE id = wanted.id))
                    + (SELECT coalesce(sum(octet_length(value)), 0) FROM treadle.records
                        WHERE scope = '${JOB_SCOPE_PREFIX}' || wanted.id) AS bytes
                FROM treadle.stored WHERE id = wanted.id LIMIT 1
            ) AS job
        ) AS sized
        WHERE earlier < ${MAX_WRITE_CHARS} ORDER BY n
    );
    RETURN json_build_array(treadle.jobs_as_json(ids, true), ARRAY(
        SELECT json_build_array(
            ARRAY[keep_completed, keep_cancelled, keep_failed],
            (SELECT json_build_array(key, coalesce(to_json(dedupe_frees), to_json(until))) FROM treadle.dedupe_keys
            WHERE key = job.dedupe AND id = job.id AND coalesce(until > now, true)),
            (SELECT json_object_agg(gate, place) FROM treadle.ordered_gate_jobs WHERE id = job.id),
            (SELECT json_object_agg(name, value) FROM treadle.records WHERE scope = '${JOB_SCOPE_PREFIX}' || job.id))
        FROM unnest(ids) AS wanted, LATERAL (SELECT * FROM treadle.stored WHERE id = wanted LIMIT 1) AS job
    ));
END $$;

-- Returns [[scope, name, value], ...]. It reads the scopes before and after those of jobs, and none of theirs.
CREATE FUNCTION treadle.entry_dump_records(request jsonb, now bigint DEFAULT NULL)
RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    after_scope text COLLATE "C" := coalesce(request -> 'after' ->> 0, '');
    after_name text COLLATE "C" := coalesce(request -> 'after' ->> 1, '');
    is_first boolean := request -> 'after' = 'null';
    size bigint := (request ->> 'limit')::bigint;
    beyond_jobs CONSTANT text COLLATE "C" := '${AFTER_JOB_SCOPES}';
BEGIN
    RETURN to_json(ARRAY(
        SELECT json_build_array(scope, name, value) FROM (
            SELECT *, sum(octet_length(value)) OVER (ORDER BY scope, name) - octet_length(value) AS earlier FROM (
                (SELECT * FROM treadle.records
                WHERE (scope, name) >= (after_scope, after_name) AND scope < '${JOB_SCOPE_PREFIX}'
                ORDER BY scope, name LIMIT size + 1)
                UNION ALL
                (SELECT * FROM treadle.records
                WHERE (scope, name) >= (greatest(after_scope, beyond_jobs),
                    CASE WHEN after_scope >= beyond_jobs THEN after_name ELSE '' END)
                ORDER BY scope, name LIMIT size + 1)
            ) AS found
            WHERE is_first OR (scope, name) <> (after_scope, after_name)
        ) AS sized
        WHERE earlier < ${MAX_WRITE_CHARS} ORDER BY scope, name LIMIT size
    ));
END $$;

-- Returns the fields of `RateState` for a page of gates.
CREATE FUNCTION treadle.entry_dump_rates(request jsonb, now bigint DEFAULT NULL)
RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    rate treadle.gates;
    times bigint[];
    costs bigint[];
    page json[] := '{}';
    total bigint := 0;
BEGIN
    now := coalesce(now, treadle.clock());
    FOR rate IN
        SELECT * FROM treadle.gates WHERE name > request ->> 'after' AND idle_at > now
        ORDER BY name LIMIT (request ->> 'limit')::bigint
    LOOP
        times := ARRAY(SELECT at FROM treadle.rate_starts WHERE gate = rate.name ORDER BY number);
        costs := ARRAY(SELECT cost FROM treadle.rate_starts WHERE gate = rate.name ORDER BY number);
        costs := CASE WHEN 1 = ALL (costs) THEN '{}' ELSE costs END;
        page := page || json_build_array(rate.name, times, rate.drawn, rate.drawn_at, rate.idle_at, costs);
        total := total + cardinality(times);
        EXIT WHEN total * 16 > ${MAX_WRITE_CHARS};  -- a time has 16 digits
    END LOOP;
    RETURN to_json(page);
END $$;

-- Stores a job as `_whole_job` in requests.py gives it, unless its id is stored. Returns whether it did.
CREATE FUNCTION treadle.restore_job(whole jsonb) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    job treadle.live := jsonb_populate_record(NULL::treadle.live, whole);
BEGIN
    IF EXISTS (SELECT FROM treadle.stored WHERE id = job.id) THEN
        RETURN false;
    END IF;
    job.lane := treadle.lane_of(job.queue, job.task);
    job.rank := 0;
    job.holder := CASE job.state WHEN 'running' THEN job.holder END;  -- or `live_listed` would leave the job out
    job.followup_since := CASE WHEN (whole -> 'needs_followup')::boolean THEN job.enqueued_at END;
    job.claimed_version := CASE WHEN job.started_at IS NOT NULL OR whole ? 'progress' THEN job.version END;
    job.outcome := CASE WHEN job.token IS NOT NULL AND job.state <> 'running' THEN job.state END;
    IF whole ? 'needs' THEN
        INSERT INTO treadle.payloads (id, needs) VALUES (job.id, (whole -> 'needs')::json);
    END IF;
    job := treadle.with_args(job, job.args);
    IF whole ? 'progress' THEN
        INSERT INTO treadle.progress VALUES (job.seq, job.claimed_version, whole ->> 'progress');
    END IF;
    IF job.dedupe IS NOT NULL THEN
        INSERT INTO treadle.dedupe_keys VALUES (job.dedupe, job.id, (whole ->> 'dedupe_until')::bigint)
        ON CONFLICT (key) DO UPDATE SET id = excluded.id, until = excluded.until;
    END IF;
    IF whole ? 'places' THEN
        INSERT INTO treadle.ordered_gate_jobs SELECT job.id, key, value::bigint FROM jsonb_each_text(whole -> 'places');
    END IF;
    IF whole ? 'records' THEN
        PERFORM treadle.put_records(whole -> 'records', treadle.clock());
    END IF;
    IF treadle.is_finished(job.state) THEN
        job.prune_at := treadle.prune_time(job);
    END IF;
    PERFORM treadle.insert_row(treadle.line_up(job));
    RETURN true;
END $$;

-- Stores and counts a list of whole jobs, and moves the sequence past their seqs and places.
CREATE FUNCTION treadle.restore_jobs(jobs jsonb, now bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    highest bigint := greatest(
        (SELECT max(seq::bigint) FROM jsonb_path_query(jobs, '$[*].seq') AS seq),
        (SELECT max(place::bigint) FROM jsonb_path_query(jobs, '$[*].places.*') AS place));
BEGIN
    IF highest >= (SELECT last_value FROM treadle.seq) THEN
        PERFORM setval('treadle.seq', highest);
    END IF;
    INSERT INTO treadle.moves
    SELECT now, count(*), whole ->> 'queue', whole ->> 'task', NULL, whole ->> 'state'
    FROM jsonb_array_elements(jobs) AS whole WHERE treadle.restore_job(whole) GROUP BY 3, 4, 6;
END $$;

-- Replaces what a gate remembers of its starts with a `RateState`.
CREATE FUNCTION treadle.restore_rate(rate jsonb) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM treadle.lock_all_gates();
    DELETE FROM treadle.rate_starts WHERE gate = rate ->> 'gate';
    INSERT INTO treadle.rate_starts
    SELECT rate ->> 'gate', sum(coalesce(cost::bigint, 1)) OVER (ORDER BY n), at::bigint, coalesce(cost::bigint, 1)
    FROM ROWS FROM (jsonb_array_elements_text(rate -> 'starts'), jsonb_array_elements_text(rate -> 'costs'))
        WITH ORDINALITY AS each (at, cost, n);
    INSERT INTO treadle.gates (name, starts, drawn, drawn_at, idle_at)
    VALUES (rate ->> 'gate', (SELECT coalesce(max(number), 0) FROM treadle.rate_starts WHERE gate = rate ->> 'gate'),
        (rate ->> 'drawn')::float8, (rate ->> 'drawn_at')::bigint, (rate ->> 'idle_at')::bigint)
    ON CONFLICT (name) DO UPDATE
    SET (starts, forgotten, drawn, drawn_at, idle_at)
        = (excluded.starts, 0, excluded.drawn, excluded.drawn_at, excluded.idle_at);
END $$;

-- Writes {"jobs", "records", "rates", "totals"}. The totals are rows of `counts`, without their `jobs`.
CREATE FUNCTION treadle.entry_restore(request jsonb, now bigint DEFAULT NULL) RETURNS json LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(treadle.lock_key('fold'));  -- which also makes a resend wait for the first copy
    PERFORM treadle.restore_jobs(request -> 'jobs', coalesce(now, treadle.clock()));
    PERFORM treadle.put_records(request -> 'records', coalesce(now, treadle.clock()));
    PERFORM treadle.restore_rate(rate) FROM jsonb_array_elements(request -> 'rates') AS rate;
    WHILE treadle.fold_moves() LOOP
    END LOOP;
    INSERT INTO treadle.counts AS so_far
    SELECT queue, task, state, 0, max(entered), max(elapsed)
    FROM jsonb_populate_recordset(NULL::treadle.counts, request -> 'totals') GROUP BY queue, task, state
    ON CONFLICT (queue, task, state) DO UPDATE
    SET entered = greatest(so_far.entered, excluded.entered), elapsed = greatest(so_far.elapsed, excluded.elapsed);
    RETURN 'null';
END $$;
