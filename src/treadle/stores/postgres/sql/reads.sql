-- Calls that write nothing. STABLE gives each one snapshot.

-- The fields of `StoredJob` for each of the jobs that exists, in the order of `ids`.
CREATE FUNCTION treadle.show_jobs(ids text[], whole boolean) RETURNS json LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT coalesce(json_agg(json_build_array(id, seq, version, task, queue, state, priority, spec, attempt, errors,
            (SELECT value FROM treadle.progress WHERE seq = job.seq AND claimed_version = job.claimed_version),
            enqueued_at, run_at, started_at, finished_at, expires_at, holder, token, request, watched,
            marked_at IS NOT NULL, nullif(parked_on, ''), keys, lines,
            CASE WHEN whole THEN coalesce(args, treadle.large_args(id)) ELSE '' END,
            CASE WHEN whole THEN result END,
            CASE WHEN whole THEN (SELECT needs FROM treadle.payloads WHERE id = job.id) END
        )), '[]')
        FROM unnest(ids) AS wanted, LATERAL (SELECT * FROM treadle.stored WHERE id = wanted LIMIT 1) AS job
    );
END $$;

CREATE FUNCTION treadle.call_now(request jsonb, now bigint DEFAULT NULL) RETURNS json LANGUAGE sql AS $$
    SELECT to_json(treadle.clock())
$$;

CREATE FUNCTION treadle.call_get(request jsonb, now bigint DEFAULT NULL) RETURNS json LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN treadle.show_jobs(treadle.texts(request -> 'ids'), (request -> 'payloads')::boolean);
END $$;

-- A row for each id, with NULL if its job is gone. Writing large arguments into JSON would take longer than all else.
CREATE FUNCTION treadle.call_args(request jsonb, now bigint DEFAULT NULL)
RETURNS SETOF text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY SELECT coalesce(
        (SELECT args FROM treadle.payloads WHERE id = wanted),
        (SELECT args FROM treadle.stored WHERE id = wanted LIMIT 1)
    ) FROM jsonb_array_elements_text(request) AS wanted;
END $$;

CREATE FUNCTION treadle.call_page(request jsonb, now bigint DEFAULT NULL) RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    of_task text := request ->> 'task';
    of_queue text := request ->> 'queue';
    states jsonb := nullif(request -> 'states', 'null');
    below bigint := coalesce((request ->> 'before')::bigint, 9223372036854775807);
    size bigint := (request ->> 'limit')::bigint;
    whole boolean := (request -> 'payloads')::boolean;
    ids text[];
BEGIN
    ids := ARRAY(
        SELECT id FROM (
            SELECT job.* FROM (
                SELECT treadle.lane_of(queue, task) AS lane, state FROM treadle.tallies
                WHERE task = coalesce(of_task, task) AND queue = coalesce(of_queue, queue)
                    AND state <> 'running' AND coalesce(states ? state, true)
                GROUP BY queue, task, state HAVING sum(jobs) > 0 OFFSET 0
            ) AS part, LATERAL (
                (SELECT seq, id FROM treadle.history WHERE lane = part.lane AND state = part.state AND seq < below
                ORDER BY seq DESC LIMIT size)
                UNION ALL
                (SELECT seq, id FROM treadle.live WHERE lane = part.lane AND state = part.state AND seq < below
                    AND holder IS NULL AND (state <> 'ready' OR parked_on IS NOT NULL OR priority <> 0)
                ORDER BY seq DESC LIMIT size)
                UNION ALL
                (SELECT seq, id FROM treadle.live WHERE part.state = 'ready' AND lane = part.lane AND seq < below
                    AND state = 'ready' AND parked_on IS NULL AND priority = 0
                ORDER BY seq DESC LIMIT size)
            ) AS job
            UNION ALL
            SELECT seq, id FROM treadle.running WHERE holder IS NOT NULL AND coalesce(states ? 'running', true)
                AND task = coalesce(of_task, task) AND queue = coalesce(of_queue, queue) AND seq < below
        ) AS found
        ORDER BY seq DESC LIMIT size
    );
    IF whole THEN  -- it stops once it has 16 MB of payloads
        ids := ARRAY(
            SELECT id FROM (
                SELECT id, n, sum(bytes) OVER (ORDER BY n) - bytes AS earlier
                FROM unnest(ids) WITH ORDINALITY AS wanted (id, n), LATERAL (
                    SELECT coalesce(octet_length(result), 0) + coalesce(octet_length(args),
                        (SELECT octet_length(args) FROM treadle.payloads WHERE id = wanted.id)) AS bytes
                    FROM treadle.stored WHERE id = wanted.id LIMIT 1
                ) AS job
            ) AS sized
            WHERE earlier < 16 << 20 ORDER BY n
        );
    END IF;
    RETURN treadle.show_jobs(ids, whole);
END $$;

CREATE FUNCTION treadle.call_lookup(request jsonb, now bigint DEFAULT NULL) RETURNS json LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN to_json(ARRAY(
        SELECT (SELECT value FROM treadle.records WHERE scope = wanted ->> 0 AND name = wanted ->> 1)
        FROM jsonb_array_elements(request) AS wanted
    ));
END $$;

-- The names that have a prefix are the first of those from it on, so the filter can follow the limit.
CREATE FUNCTION treadle.call_records(request jsonb, now bigint DEFAULT NULL) RETURNS json LANGUAGE plpgsql STABLE AS $$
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

CREATE FUNCTION treadle.ready_since(in_lane bigint) RETURNS bigint LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT min(greatest(enqueued_at, run_at)) FROM (
            (SELECT seq, enqueued_at, run_at FROM treadle.live
            WHERE lane = in_lane AND state = 'ready' AND parked_on IS NULL AND priority = 0 ORDER BY seq LIMIT 100)
            UNION ALL
            (SELECT seq, enqueued_at, run_at FROM treadle.live
            WHERE lane = in_lane AND state = 'ready' AND holder IS NULL AND (parked_on IS NOT NULL OR priority <> 0)
            ORDER BY seq LIMIT 100)
            ORDER BY seq LIMIT 100
        ) AS first
    );
END $$;

-- Returns [now, lanes, pulses, attention]. Each lane and pulse has {state: [jobs, entered, elapsed]}.
CREATE FUNCTION treadle.call_stats(request jsonb, now bigint DEFAULT NULL) RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    span bigint := (request ->> 'span')::bigint;
    step bigint := greatest((request ->> 'step')::bigint / 1000000, 1);
    since bigint;
BEGIN
    now := coalesce(now, treadle.clock());
    since := (now - span) / 1000000;
    RETURN json_build_array(now, ARRAY(
        SELECT json_build_array(queue, task, json_object_agg(state, sums),
            CASE WHEN bool_or(has_ready) THEN treadle.ready_since(treadle.lane_of(queue, task)) END)
        FROM (
            SELECT queue, task, state, ARRAY[sum(jobs), sum(entered), sum(elapsed)] AS sums,
                state = 'ready' AND sum(jobs) > 0 AS has_ready
            FROM treadle.tallies GROUP BY queue, task, state
        ) AS by_state
        GROUP BY queue, task ORDER BY queue, task
    ), ARRAY(
        SELECT json_build_array(queue, began, json_object_agg(state, sums))
        FROM (
            SELECT queue, second / step * step * 1000000 AS began, state, ARRAY[0, sum(entered), sum(elapsed)] AS sums
            FROM (
                SELECT * FROM treadle.pulses
                UNION ALL
                SELECT at / 1000000, queue, state, entered, elapsed FROM treadle.unfolded
                WHERE entered > 0 AND treadle.has_totals(state)
            ) AS each
            WHERE span > 0 AND second > since GROUP BY 1, 2, 3
        ) AS by_state
        GROUP BY began, queue ORDER BY began, queue
    ), (SELECT at FROM treadle.oldest_mark) IS NOT NULL);
END $$;

CREATE FUNCTION treadle.call_workers(request jsonb, now bigint DEFAULT NULL) RETURNS json LANGUAGE plpgsql STABLE AS $$
BEGIN
    now := coalesce(now, treadle.clock());
    RETURN to_json(ARRAY(
        SELECT json_build_array(id, about, (SELECT count(*) FROM treadle.running WHERE holder = worker.id), seen_at)
        FROM treadle.holders AS worker WHERE about IS NOT NULL AND expires_at > now ORDER BY id
    ));
END $$;

CREATE FUNCTION treadle.call_gates(request jsonb, now bigint DEFAULT NULL) RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    most bigint := (request ->> 'limit')::bigint;
    names text[];
BEGIN
    IF request -> 'names' = 'null' THEN
        names := ARRAY(
            SELECT parked_on FROM treadle.live WHERE parked_on > ''
            GROUP BY parked_on ORDER BY count(*) DESC, parked_on LIMIT most
        );
    ELSE
        names := treadle.texts(request -> 'names');
    END IF;
    RETURN to_json(ARRAY(
        SELECT json_build_array(wanted,
            coalesce((SELECT held FROM treadle.gates WHERE name = wanted), 0)
                - (SELECT coalesce(sum(permits), 0) FROM treadle.wakeups WHERE gate = wanted),
            (SELECT count(*) FROM treadle.live WHERE parked_on = wanted AND wanted <> ''),
            treadle.line_front(wanted))
        FROM unnest(names) AS wanted
    ));
END $$;
