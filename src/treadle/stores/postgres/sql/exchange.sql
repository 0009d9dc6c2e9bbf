-- A holder's two calls: the exchange and the heartbeat. A holder is [id, lease], and for a heartbeat also its about.

-- Makes due jobs ready as one set. They hold nothing, so there is nothing to release. True if it stopped at its bound.
CREATE FUNCTION treadle.promote(now bigint) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    bound CONSTANT integer := 2000;
    due tid[] := ARRAY(
        SELECT ctid FROM treadle.live WHERE state IN ('scheduled', 'retrying') AND run_at <= now
        ORDER BY run_at LIMIT bound FOR UPDATE SKIP LOCKED
    );
BEGIN
    INSERT INTO treadle.moves
    SELECT now, count(*), queue, task, state, 'ready' FROM treadle.live WHERE ctid = ANY (due)
    GROUP BY queue, task, state;
    UPDATE treadle.live SET state = 'ready', version = version + 1 WHERE ctid = ANY (due);
    RETURN cardinality(due) = bound;
END $$;

CREATE FUNCTION treadle.claimed_before(haul treadle.haul) RETURNS treadle.haul LANGUAGE plpgsql AS $$
DECLARE
    batch json;
    total integer;
BEGIN
    SELECT count(*), json_build_array(array_agg(id), array_agg(task), array_agg(queue), array_agg(args),
        array_agg(spec), array_agg(attempt), array_agg(errors), array_agg(enqueued_at), array_agg(run_at))
    INTO total, batch
    FROM (
        SELECT * FROM treadle.running WHERE holder = haul.holder AND token = haul.token ORDER BY priority, seq
    ) AS held;
    IF total > 0 THEN
        haul.jobs := total;
        haul.batches := ARRAY[batch];
    END IF;
    RETURN haul;
END $$;

CREATE FUNCTION treadle.next_time(now bigint) RETURNS bigint LANGUAGE plpgsql AS $$
BEGIN
    RETURN least(
        (SELECT run_at FROM treadle.live WHERE state IN ('scheduled', 'retrying') AND run_at > now
        ORDER BY run_at LIMIT 1),
        -- Any that is due was locked, and to look again at once would spin.
        (SELECT treadle.soon(now) FROM treadle.live WHERE state IN ('scheduled', 'retrying') AND run_at <= now LIMIT 1),
        (SELECT opens_at FROM treadle.gates WHERE opens_at IS NOT NULL ORDER BY opens_at LIMIT 1)
    );
END $$;

CREATE VIEW treadle.oldest_mark AS
SELECT least(
    (SELECT marked_at FROM treadle.live WHERE marked_at IS NOT NULL ORDER BY marked_at LIMIT 1),
    (SELECT marked_at FROM treadle.running WHERE marked_at IS NOT NULL ORDER BY marked_at LIMIT 1),
    (SELECT marked_at FROM treadle.history WHERE marked_at IS NOT NULL ORDER BY marked_at LIMIT 1)
) AS at;

-- Takes {"holder", "number", "demands"}, and "tokens", "results" and "outcomes" as `settle` does. With "resent", an
-- earlier copy may still be on its way. Returns [now, batches of claims, overruled, next_at, attention].
CREATE FUNCTION treadle.call_exchange(request jsonb, now bigint DEFAULT NULL) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    holder_id text := request -> 'holder' ->> 0;
    -- Copies of an exchange take turns. Locking the holder's row would hold up its heartbeats.
    turn text := pg_advisory_xact_lock(treadle.lock_key('holder:' || holder_id));
    this_number bigint := (request ->> 'number')::bigint;
    demands jsonb := request -> 'demands';
    haul treadle.haul;
    overruled jsonb;
    outlook record;
    stopped boolean := false;
    wanted integer := 0;
    next_at bigint;
BEGIN
    now := coalesce(now, treadle.clock());
    haul := ROW(holder_id, holder_id || ':' || this_number, now, 0, '{}'::json[], 1000);
    overruled := treadle.settle(request -> 'tokens', request -> 'results', request -> 'outcomes', now);

    SELECT (SELECT number >= this_number FROM treadle.holders WHERE id = holder_id) AS repeated,
        (SELECT run_at FROM treadle.live WHERE state IN ('scheduled', 'retrying') ORDER BY run_at LIMIT 1) <= now AS due,
        (SELECT number FROM treadle.wakeups ORDER BY number LIMIT 1) IS NOT NULL
            OR (SELECT opens_at FROM treadle.gates WHERE opens_at IS NOT NULL ORDER BY opens_at LIMIT 1) <= now
            AS opened,
        (SELECT at FROM treadle.oldest_mark) IS NOT NULL AS attention
    INTO outlook;
    IF outlook.due THEN
        stopped := treadle.promote(now);
    END IF;
    IF outlook.opened THEN
        IF treadle.open_gates(now) THEN  -- a new rule takes two rounds: one to find the gates, and one to wake them
            stopped := treadle.open_gates(now) OR stopped;
        END IF;
    END IF;

    IF outlook.repeated THEN
        haul := treadle.claimed_before(haul);
    END IF;
    FOR n IN 0 .. jsonb_array_length(demands) - 1 LOOP
        wanted := wanted + (demands -> n ->> 2)::integer;
        IF outlook.repeated IS NOT TRUE THEN
            haul := treadle.meet(haul, demands -> n);
        END IF;
    END LOOP;
    IF haul.jobs < wanted THEN
        next_at := CASE WHEN stopped OR haul.effort <= 0 THEN now ELSE treadle.next_time(now) END;
    END IF;

    IF haul.jobs > 0 THEN
        INSERT INTO treadle.holders AS known
        VALUES (holder_id, this_number, now, now + (request -> 'holder' ->> 1)::bigint)
        ON CONFLICT (id) DO UPDATE SET number = greatest(known.number, this_number), expires_at = excluded.expires_at;
    ELSIF request ? 'resent' THEN  -- nobody would hear of what the earlier copy claimed
        INSERT INTO treadle.holders AS known VALUES (holder_id, this_number, now, now)
        ON CONFLICT (id) DO UPDATE SET number = greatest(known.number, this_number);
    END IF;
    RETURN json_build_array(now, haul.batches, overruled, next_at, outlook.attention);
END $$;

-- Takes {"holder", "progress": [[id, token, progress], ...]}. Returns [[id, token, request], ...].
CREATE FUNCTION treadle.call_heartbeat(request jsonb, now bigint DEFAULT NULL) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    holder_id text := request -> 'holder' ->> 0;
    reports jsonb := request -> 'progress';
    report jsonb;
BEGIN
    FOR report IN SELECT jsonb_array_elements(reports) LOOP
        INSERT INTO treadle.progress AS known
        SELECT seq, claimed_version, report ->> 2 FROM treadle.running
        WHERE id = report ->> 0 AND token = report ->> 1
        ON CONFLICT (seq) DO UPDATE SET claimed_version = excluded.claimed_version, value = excluded.value
        WHERE known.claimed_version <= excluded.claimed_version;
    END LOOP;
    now := coalesce(now, treadle.clock());
    INSERT INTO treadle.holders
    VALUES (holder_id, 0, now, now + (request -> 'holder' ->> 1)::bigint, request -> 'holder' ->> 2)
    ON CONFLICT (id) DO UPDATE SET seen_at = now, expires_at = excluded.expires_at, about = excluded.about;
    RETURN (
        SELECT coalesce(json_agg(json_build_array(id, token, running.request)), '[]') FROM treadle.running
        WHERE holder = holder_id
    );
END $$;
