-- The entry points that write nothing. STABLE gives each call one snapshot. stores/protocol.py has their contracts.

-- Returns a list of the fields of `StoredJob` for each of the jobs that exists, in the order of `ids`.
CREATE FUNCTION treadle.jobs_as_json(ids text[], with_payloads boolean) RETURNS json LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT coalesce(json_agg(json_build_array(id, seq, version, task, queue, state, priority, spec, attempt, errors,
            (SELECT value FROM treadle.progress WHERE seq = job.seq AND claimed_version = job.claimed_version),
            enqueued_at, run_at, started_at, finished_at, expires_at, holder, token, request, has_followup,
            followup_since IS NOT NULL,
            nullif(CASE WHEN treadle.is_line(parked_on) THEN treadle.real_gate(parked_on) ELSE parked_on END, ''),
            keys, ordered_gates,
            CASE WHEN with_payloads THEN coalesce(args, treadle.large_args(id)) ELSE '' END,
            CASE WHEN with_payloads THEN result END,
            CASE WHEN with_payloads THEN (SELECT needs FROM treadle.payloads WHERE id = job.id) END
        )), '[]')
        FROM unnest(ids) AS wanted, LATERAL (SELECT * FROM treadle.stored WHERE id = wanted LIMIT 1) AS job
    );
END $$;

-- Returns the server's time.
CREATE FUNCTION treadle.entry_now(request jsonb, now bigint DEFAULT NULL) RETURNS json LANGUAGE sql AS $$
    SELECT to_json(treadle.clock())
$$;

-- Returns the jobs that have the given ids.
CREATE FUNCTION treadle.entry_get(request jsonb, now bigint DEFAULT NULL) RETURNS json LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN treadle.jobs_as_json(treadle.text_array(request -> 'ids'), (request -> 'payloads')::boolean);
END $$;

-- Returns the arguments of each job in a list of ids, a row each, with NULL for a job that is gone. They come as plain
-- text, since escaping large arguments into JSON would take longer than the rest of a claim.
CREATE FUNCTION treadle.entry_args(request jsonb, now bigint DEFAULT NULL)
RETURNS SETOF text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY SELECT coalesce(
        (SELECT args FROM treadle.payloads WHERE id = wanted),
        (SELECT args FROM treadle.stored WHERE id = wanted LIMIT 1)
    ) FROM jsonb_array_elements_text(request) AS wanted;
END $$;

-- Returns a page of the matching jobs, newest first. The counts say which (lane, state) pairs have jobs, and the page
-- is merged from the newest of each, so no index on seq alone is needed.
CREATE FUNCTION treadle.entry_page(request jsonb, now bigint DEFAULT NULL) RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    of_task text := request ->> 'task';
    of_queue text := request ->> 'queue';
    states jsonb := nullif(request -> 'states', 'null');
    below bigint := coalesce((request ->> 'before')::bigint, 9223372036854775807);
    size bigint := (request ->> 'limit')::bigint;
    with_payloads boolean := (request -> 'payloads')::boolean;
    ids text[];
BEGIN
    ids := ARRAY(
        SELECT id FROM (
            SELECT job.* FROM (
                SELECT treadle.lane_of(queue, task) AS lane, task, state FROM treadle.current_counts
                WHERE task = coalesce(of_task, task) AND queue = coalesce(of_queue, queue)
                    AND state <> 'running' AND coalesce(states ? state, true)
                GROUP BY queue, task, state HAVING sum(jobs) > 0 OFFSET 0
            ) AS part, LATERAL (
                (SELECT seq, id FROM treadle.history WHERE lane = part.lane AND state = part.state AND seq < below
                ORDER BY seq DESC LIMIT size)
                UNION ALL
                (SELECT seq, id FROM treadle.live WHERE lane = part.lane AND state = part.state AND seq < below
                    AND holder IS NULL AND (state <> 'ready' OR parked_on IS NOT NULL OR priority <> 0 OR rank <> 0)
                ORDER BY seq DESC LIMIT size)
                UNION ALL
                (SELECT seq, id FROM treadle.live WHERE part.state = 'ready' AND lane = part.lane AND seq < below
                    AND task = part.task AND state = 'ready' AND parked_on IS NULL AND priority = 0 AND rank = 0
                ORDER BY seq DESC LIMIT size)
            ) AS job
            UNION ALL
            SELECT seq, id FROM treadle.running WHERE holder IS NOT NULL AND coalesce(states ? 'running', true)
                AND task = coalesce(of_task, task) AND queue = coalesce(of_queue, queue) AND seq < below
        ) AS found
        ORDER BY seq DESC LIMIT size
    );
    IF with_payloads THEN  -- cut the page short, to bound the size of the reply
        ids := ARRAY(
            SELECT id FROM (
                SELECT id, n, sum(bytes) OVER (ORDER BY n) - bytes AS earlier
                FROM unnest(ids) WITH ORDINALITY AS wanted (id, n), LATERAL (
                    SELECT coalesce(octet_length(result), 0) + coalesce(octet_length(args),
                        (SELECT octet_length(args) FROM treadle.payloads WHERE id = wanted.id)) AS bytes
                    FROM treadle.stored WHERE id = wanted.id LIMIT 1
                ) AS job
            ) AS sized
            WHERE earlier < ${MAX_WRITE_CHARS} ORDER BY n
        );
    END IF;
    RETURN treadle.jobs_as_json(ids, with_payloads);
END $$;

-- Returns the value of the record at each [scope, name].
CREATE FUNCTION treadle.entry_lookup(request jsonb, now bigint DEFAULT NULL) RETURNS json LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN to_json(ARRAY(
        SELECT (SELECT value FROM treadle.records WHERE scope = wanted ->> 0 AND name = wanted ->> 1)
        FROM jsonb_array_elements(request) AS wanted
    ));
END $$;

-- Returns a page of a scope's records, as {name: value}. Names with the prefix sort first among those from the prefix
-- on, so the filter can follow the limit.
CREATE FUNCTION treadle.entry_records(request jsonb, now bigint DEFAULT NULL) RETURNS json LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT coalesce(json_object_agg(name, value), '{}') FROM (
            SELECT name, value FROM treadle.records
            WHERE scope = request ->> 'scope' AND name >= request ->> 'prefix' AND name > request ->> 'after'
            ORDER BY name LIMIT (request ->> 'limit')::bigint
        ) AS found
        WHERE starts_with(name, request ->> 'prefix')
    );
END $$;

-- Takes {"scopes", "prefix"}, and returns those of the scopes that have a record whose name starts with the prefix.
CREATE FUNCTION treadle.entry_scopes_with(request jsonb, now bigint DEFAULT NULL) RETURNS json LANGUAGE plpgsql STABLE
AS $$
DECLARE
    prefix text := request ->> 'prefix';
BEGIN
    RETURN (
        SELECT coalesce(json_agg(wanted), '[]') FROM jsonb_array_elements_text(request -> 'scopes') AS wanted
        WHERE starts_with(
            (SELECT name FROM treadle.records WHERE scope = wanted AND name >= prefix ORDER BY name LIMIT 1), prefix)
    );
END $$;

-- Returns since when the longest-waiting of a lane's first ready jobs has been due.
CREATE FUNCTION treadle.ready_since(in_queue text, of_task text) RETURNS bigint LANGUAGE plpgsql STABLE AS $$
DECLARE
    in_lane bigint := treadle.lane_of(in_queue, of_task);
BEGIN
    RETURN (
        SELECT min(greatest(enqueued_at, run_at)) FROM (
            (SELECT seq, enqueued_at, run_at FROM treadle.live
            WHERE task = of_task AND lane = in_lane AND state = 'ready' AND parked_on IS NULL
                AND priority = 0 AND rank = 0
            ORDER BY seq LIMIT ${READY_SAMPLE})
            UNION ALL
            (SELECT seq, enqueued_at, run_at FROM treadle.live
            WHERE lane = in_lane AND state = 'ready' AND holder IS NULL
                AND (parked_on IS NOT NULL OR priority <> 0 OR rank <> 0)
            ORDER BY seq LIMIT ${READY_SAMPLE})
            ORDER BY seq LIMIT ${READY_SAMPLE}
        ) AS first
    );
END $$;

-- Returns [now, lanes, metric buckets, needs_followup, whether many moves are not yet folded]. A lane is [queue, task,
-- sums, ready_since], a bucket is [queue, start, sums], and sums are {state: [jobs, entered, elapsed]}.
CREATE FUNCTION treadle.entry_stats(request jsonb, now bigint DEFAULT NULL) RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    span bigint := (request ->> 'span')::bigint;
    step bigint := greatest((request ->> 'step')::bigint / ${SECOND}, 1);
    since bigint;
BEGIN
    now := coalesce(now, treadle.clock());
    since := (now - span) / ${SECOND};
    RETURN json_build_array(now, ARRAY(
        SELECT json_build_array(queue, task, json_object_agg(state, sums),
            CASE WHEN bool_or(has_ready) THEN treadle.ready_since(queue, task) END)
        FROM (
            SELECT queue, task, state, ARRAY[sum(jobs), sum(entered), sum(elapsed)] AS sums,
                state = 'ready' AND sum(jobs) > 0 AS has_ready
            FROM treadle.current_counts GROUP BY queue, task, state
        ) AS by_state
        GROUP BY queue, task ORDER BY queue, task
    ), ARRAY(
        SELECT json_build_array(queue, began, json_object_agg(state, sums))
        FROM (
            SELECT queue, second / step * step * ${SECOND} AS began, state, ARRAY[0, sum(entered), sum(elapsed)] AS sums
            FROM (
                SELECT * FROM treadle.metric_buckets
                UNION ALL
                SELECT at / ${SECOND}, queue, state, entered, elapsed FROM treadle.unfolded
                WHERE entered > 0 AND treadle.has_totals(state)
            ) AS each
            WHERE span > 0 AND second > since GROUP BY 1, 2, 3
        ) AS by_state
        GROUP BY began, queue ORDER BY began, queue
    ), (SELECT at FROM treadle.oldest_followup) IS NOT NULL, EXISTS (SELECT FROM treadle.moves OFFSET 5000));
END $$;

-- Returns the fields of `WorkerRecord` for each worker whose lease has not run out.
CREATE FUNCTION treadle.entry_workers(request jsonb, now bigint DEFAULT NULL) RETURNS json LANGUAGE plpgsql STABLE AS $$
BEGIN
    now := coalesce(now, treadle.clock());
    RETURN to_json(ARRAY(
        SELECT json_build_array(id, about, (SELECT count(*) FROM treadle.running WHERE holder = worker.id), seen_at)
        FROM treadle.lease_owners AS worker WHERE about IS NOT NULL AND expires_at > now ORDER BY id
    ));
END $$;

-- Returns the fields of `Gate` for the named gates, or for those that have most jobs parked.
CREATE FUNCTION treadle.entry_gates(request jsonb, now bigint DEFAULT NULL) RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    most bigint := (request ->> 'limit')::bigint;
    names text[];
    counts bigint[];
BEGIN
    IF request -> 'names' = 'null' THEN
        SELECT array_agg(gate), array_agg(jobs) INTO names, counts FROM (
            SELECT * FROM treadle.count_parked(
                '${AFTER_LINES}', (SELECT max(parked_on) FROM treadle.live WHERE parked_on IS NOT NULL))
            ORDER BY jobs DESC, gate COLLATE "C" LIMIT most
        ) AS fullest;
    ELSE
        names := treadle.text_array(request -> 'names');
        counts := ARRAY(
            SELECT coalesce((SELECT jobs FROM treadle.count_parked(wanted, wanted)), 0) FROM unnest(names) AS wanted
        );
    END IF;
    RETURN to_json(ARRAY(
        SELECT json_build_array(wanted,
            coalesce((SELECT held FROM treadle.gates WHERE name = wanted), 0)
                - (SELECT coalesce(sum(permits), 0) FROM treadle.wakeups WHERE gate = wanted),
            parked, treadle.ordered_gate_front(wanted))
        FROM unnest(names, counts) AS found (wanted, parked)
    ));
END $$;

-- Returns {id: jobs in line behind it} for some of a lane's ready jobs.
CREATE FUNCTION treadle.entry_sample_ready(request jsonb, now bigint DEFAULT NULL)
RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    of_task text := request ->> 'task';
    in_lane bigint := treadle.lane_of(request ->> 'queue', of_task);
    size bigint := (request ->> 'limit')::bigint;
    in_line bigint := (request ->> 'in_line')::bigint;
BEGIN
    RETURN (
        SELECT coalesce(json_object_agg(id, CASE WHEN woken_from IS NULL THEN 0 ELSE (
            SELECT count(*) FROM (
                SELECT keys FROM treadle.live WHERE parked_on = treadle.key_line(in_lane, job.priority, job.keys)
                ORDER BY lane, priority, rank, seq LIMIT in_line / job.sampled
            ) AS behind WHERE behind.keys = job.keys
        ) END), '{}')
        FROM (
            SELECT *, count(*) OVER () AS sampled FROM (
                (SELECT id, priority, keys, woken_from FROM treadle.live
                WHERE task = of_task AND lane = in_lane AND state = 'ready' AND parked_on IS NULL
                ORDER BY priority, rank, seq LIMIT size)
                UNION ALL
                (SELECT id, priority, keys, woken_from FROM treadle.live
                WHERE lane = in_lane AND state = 'ready' AND holder IS NULL
                    AND (parked_on IS NOT NULL OR priority <> 0 OR rank <> 0)
                ORDER BY seq LIMIT least(size, ${READY_SAMPLE}))
            ) AS sample
        ) AS job
    );
END $$;

-- Returns the fields of `GateUse` for each [gate, time].
CREATE FUNCTION treadle.entry_gate_use(request jsonb, now bigint DEFAULT NULL)
RETURNS json LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN to_json(ARRAY(
        SELECT json_build_array(
            coalesce(held, 0) - (SELECT coalesce(sum(permits), 0) FROM treadle.wakeups WHERE gate = wanted ->> 0),
            (SELECT coalesce(sum(cost), 0) FROM treadle.rate_starts
            WHERE gate = wanted ->> 0 AND at > (wanted ->> 1)::bigint),
            coalesce(drawn, 0), coalesce(drawn_at, 0), coalesce(idle_at, 0), treadle.ordered_gate_front(wanted ->> 0))
        FROM jsonb_array_elements(request) WITH ORDINALITY AS asked (wanted, n)
        LEFT JOIN LATERAL (SELECT * FROM treadle.gates WHERE name = wanted ->> 0 LIMIT 1) AS stored ON true
        ORDER BY n
    ));
END $$;
