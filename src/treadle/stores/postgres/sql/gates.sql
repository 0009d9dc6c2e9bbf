-- Gates: permits, rates and lines, and waking the jobs that are parked on them. All of it needs the gate lock.
--
-- Waking a gate does not free all of its jobs, as most would only park again. It sends the first of each lane back to
-- the ready index as a scout. When a scout moves on and the gate is not shut, the next of its lane follows. So a lane
-- that is paused or has no worker holds up only itself.

CREATE FUNCTION treadle.lock_gates() RETURNS void LANGUAGE sql AS $$
    SELECT pg_advisory_xact_lock(treadle.lock_key('gates'))
$$;

-- When to look again at a job that another transaction has locked.
CREATE FUNCTION treadle.soon(now bigint) RETURNS bigint LANGUAGE sql IMMUTABLE AS $$
    SELECT now + 100000
$$;

CREATE FUNCTION treadle.wake_at(gate_name text, due bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO treadle.gates AS gate (name, opens_at) VALUES (gate_name, due)
    ON CONFLICT (name) DO UPDATE SET opens_at = due WHERE coalesce(gate.opens_at > due, true);
END $$;

-- When the bucket lacks no more than so many tokens. A rounding error must not add a microsecond.
CREATE FUNCTION treadle.refilled_at(bucket treadle.gates, lacking float8, rule jsonb)
RETURNS bigint LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN bucket.drawn <= lacking THEN 0 ELSE bucket.drawn_at
        + ceil((bucket.drawn - lacking) * ((rule ->> 'period')::float8 / (rule ->> 'max')::float8) - 0.001)::bigint END
$$;

-- Whether the rule refuses a start now. A rate that does is noted to be woken when it opens.
CREATE FUNCTION treadle.is_shut(gate_name text, rule jsonb, now bigint) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    found_gate treadle.gates;
    most bigint := (rule ->> 'max')::bigint;
    due bigint;
BEGIN
    SELECT * INTO found_gate FROM treadle.gates WHERE name = gate_name;
    IF rule ->> 'period' IS NULL THEN
        RETURN coalesce(found_gate.held, 0) >= most;
    ELSIF rule ->> 'burst' IS NULL THEN
        SELECT at + (rule ->> 'period')::bigint INTO due FROM treadle.starts
        WHERE gate = gate_name AND number = found_gate.starts - most + 1;
    ELSE
        due := treadle.refilled_at(found_gate, (rule ->> 'burst')::float8 - 1, rule);
    END IF;
    IF due IS NULL OR due <= now THEN
        RETURN false;
    END IF;
    IF coalesce(found_gate.opens_at > due, true) THEN
        PERFORM treadle.wake_at(gate_name, due);
    END IF;
    RETURN true;
END $$;

CREATE FUNCTION treadle.pass_gate(gate_name text, rule jsonb, now bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    passed treadle.gates;
    most bigint := (rule ->> 'max')::bigint;
    period bigint := (rule ->> 'period')::bigint;
BEGIN
    SELECT * INTO passed FROM treadle.gates WHERE name = gate_name;
    IF NOT FOUND THEN
        INSERT INTO treadle.gates (name) VALUES (gate_name) RETURNING * INTO passed;
    END IF;
    IF period IS NULL THEN
        passed.held := passed.held + 1;
    ELSIF rule ->> 'burst' IS NULL THEN
        passed.starts := passed.starts + 1;
        passed.idle_at := greatest(passed.idle_at, now + period);
        INSERT INTO treadle.starts VALUES (gate_name, passed.starts, now);
        DELETE FROM treadle.starts WHERE gate = gate_name AND number <= passed.starts - most;
    ELSE
        passed.drawn := greatest(passed.drawn - greatest(now - passed.drawn_at, 0) / (period::float8 / most), 0) + 1;
        passed.drawn_at := greatest(now, passed.drawn_at);
        passed.idle_at := treadle.refilled_at(passed, 0, rule);
    END IF;
    UPDATE treadle.gates SET (held, starts, idle_at, drawn, drawn_at)
        = (passed.held, passed.starts, passed.idle_at, passed.drawn, passed.drawn_at)
    WHERE name = gate_name;
END $$;

CREATE FUNCTION treadle.line_front(gate_name text) RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT id FROM treadle.lines WHERE gate = gate_name AND place >= 0 ORDER BY place LIMIT 1);
END $$;

-- Unparks the first of the lane's jobs on the gate, and returns its place in the order of claims.
CREATE FUNCTION treadle.send_scout(gate_name text, in_lane bigint, now bigint) RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    scout tid;
    place bigint[];
BEGIN
    SELECT ctid, ARRAY[priority, seq] INTO scout, place FROM treadle.live
    WHERE parked_on = gate_name AND lane = in_lane ORDER BY priority, seq LIMIT 1 FOR UPDATE SKIP LOCKED;
    IF FOUND THEN
        UPDATE treadle.live SET scouting = scouting || parked_on, parked_on = NULL WHERE ctid = scout;
    ELSIF EXISTS (SELECT FROM treadle.live WHERE parked_on = gate_name AND lane = in_lane) THEN
        PERFORM treadle.wake_at(gate_name, treadle.soon(now));
    END IF;
    RETURN place;
END $$;

CREATE FUNCTION treadle.wake(gate_name text, now bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    front text := treadle.line_front(gate_name);
    next_lane bigint;
BEGIN
    IF front IS NULL THEN
        SELECT lane INTO next_lane FROM treadle.live WHERE parked_on = gate_name ORDER BY lane LIMIT 1;
        WHILE next_lane IS NOT NULL LOOP
            PERFORM treadle.send_scout(gate_name, next_lane, now);
            SELECT lane INTO next_lane FROM treadle.live
            WHERE parked_on = gate_name AND lane > next_lane ORDER BY lane LIMIT 1;
        END LOOP;
    ELSIF (SELECT parked_on FROM treadle.live WHERE id = front) = gate_name THEN
        UPDATE treadle.live SET parked_on = nullif(parked_on, gate_name)
        WHERE id = (SELECT id FROM treadle.live WHERE id = front FOR UPDATE SKIP LOCKED);
        IF NOT FOUND THEN
            PERFORM treadle.wake_at(gate_name, treadle.soon(now));
        END IF;
    END IF;
END $$;

CREATE VIEW treadle.crowded_gates AS
WITH RECURSIVE crowded (name) AS (
    (SELECT parked_on FROM treadle.live WHERE parked_on > '' ORDER BY parked_on LIMIT 1)
    UNION ALL
    SELECT (SELECT parked_on FROM treadle.live WHERE parked_on > name ORDER BY parked_on LIMIT 1)
    FROM crowded WHERE name IS NOT NULL
)
SELECT name FROM crowded WHERE name IS NOT NULL;

-- Takes back permits, and wakes the gates that may have opened. True if it stopped at its bound.
CREATE FUNCTION treadle.open_gates(now bigint) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    bound CONSTANT integer := 1000;
    numbers bigint[];
    opened text[];
    woken record;
BEGIN
    PERFORM treadle.lock_gates();
    numbers := ARRAY(SELECT number FROM treadle.wakeups ORDER BY number LIMIT bound);
    opened := ARRAY(SELECT name FROM treadle.gates WHERE opens_at <= now ORDER BY opens_at LIMIT bound);
    UPDATE treadle.gates SET opens_at = NULL WHERE name = ANY (opened);
    FOR woken IN
        WITH gone AS (DELETE FROM treadle.wakeups WHERE number = ANY (numbers) RETURNING gate, permits)
        SELECT gate, sum(permits) AS permits
        FROM (SELECT * FROM gone UNION ALL SELECT unnest(opened), 0) AS each GROUP BY gate
    LOOP
        IF woken.permits > 0 THEN
            UPDATE treadle.gates SET held = held - woken.permits WHERE name = woken.gate;
        END IF;
        IF woken.gate IS NULL THEN
            PERFORM treadle.wake_at(name, now) FROM treadle.crowded_gates;
        ELSE
            PERFORM treadle.wake(woken.gate, now);
        END IF;
    END LOOP;
    RETURN cardinality(numbers) = bound OR EXISTS (SELECT FROM treadle.gates WHERE opens_at <= now);
END $$;

-- Decides on a locked, ready job: it takes the job's permits, or parks it. `rules` has those of whole lanes first.
-- `scouts` is how many jobs it unparked, and `first_scout` the earliest of their places.
CREATE FUNCTION treadle.start_or_park(
    job treadle.live, rules jsonb, now bigint,
    OUT shut text, OUT taken text[], OUT scouts integer, OUT first_scout bigint[]
) LANGUAGE plpgsql AS $$
DECLARE
    names text[] := '{}';
    applied jsonb[] := '{}';
    rule jsonb;
    gate_name text;
    stays_scout boolean := false;
    place bigint[];
BEGIN
    scouts := 0;
    FOR n IN 0 .. coalesce(jsonb_array_length(rules), 0) - 1 LOOP
        rule := rules -> n;
        gate_name := rule ->> 'name';
        IF (rule -> 'keyed')::boolean THEN
            gate_name := gate_name || '#'
                || (SELECT pair ->> 1 FROM jsonb_array_elements(job.keys) AS pair WHERE pair ->> 0 = gate_name LIMIT 1);
        END IF;
        IF gate_name IS NOT NULL AND gate_name <> ALL (names) THEN
            names := names || gate_name;
            applied := array_append(applied, rule);
        END IF;
    END LOOP;

    IF job.expires_at <= now THEN
        shut := '';
    ELSIF job.lines IS NOT NULL THEN
        SELECT line ->> 0 INTO shut FROM jsonb_array_elements(job.lines) AS line
        WHERE treadle.line_front(line ->> 0) <> job.id LIMIT 1;
    END IF;
    FOR n IN 1 .. cardinality(names) LOOP
        EXIT WHEN shut IS NOT NULL;
        IF treadle.is_shut(names[n], applied[n], now) THEN
            shut := names[n];
            -- This gate stops the whole lane, so the job stays the scout of any other. Otherwise a backlog would
            -- cross from one gate to the other each time that they opened in turn.
            stays_scout := NOT (applied[n] -> 'keyed')::boolean;
        END IF;
    END LOOP;

    IF shut IS NOT NULL THEN
        UPDATE treadle.live SET parked_on = shut,
            scouting = CASE WHEN stays_scout THEN nullif(array_remove(scouting, shut), '{}') END
        WHERE id = job.id;
    ELSE
        FOR n IN 1 .. cardinality(names) LOOP
            PERFORM treadle.pass_gate(names[n], applied[n], now);
            IF applied[n] ->> 'period' IS NULL THEN
                taken := taken || names[n];
            END IF;
        END LOOP;
        IF job.lines IS NOT NULL THEN
            UPDATE treadle.lines AS line SET place = 0 WHERE id = job.id;
        END IF;
        IF job.dedupe IS NOT NULL AND job.dedupe_frees = 'started' THEN
            PERFORM treadle.drop_key(job);
        END IF;
    END IF;

    IF job.scouting IS NULL OR stays_scout THEN
        RETURN;
    END IF;
    FOREACH gate_name IN ARRAY job.scouting LOOP
        CONTINUE WHEN gate_name = shut;
        rule := applied[array_position(names, gate_name)];
        CONTINUE WHEN rule IS NOT NULL AND treadle.is_shut(gate_name, rule, now);
        place := treadle.send_scout(gate_name, job.lane, now);
        CONTINUE WHEN place IS NULL;
        scouts := scouts + 1;
        first_scout := least(first_scout, place);
    END LOOP;
END $$;
