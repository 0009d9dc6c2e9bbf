-- Waking the jobs that are parked on gates. A function that does so needs the gate's lock (gate_locks.sql).
--
-- A job that meets a shut gate is parked: `parked_on` names the gate, which takes the job out of the indexes that
-- claims read. An opening gate does not unpark all its jobs, as most would only park again. It wakes the first job of
-- each lane, and notes itself in that job's `woken_from` column. When a woken job starts or parks elsewhere, and the
-- gate is still open, the next job of its lane is woken. So a lane that is paused or has no worker holds up only
-- itself.

-- Returns when to look again at a job that another transaction has locked.
CREATE FUNCTION treadle.after_lock_wait(now bigint) RETURNS bigint LANGUAGE sql IMMUTABLE AS $$
    SELECT now + 100000
$$;

-- Has the gate woken at `due`, unless it is to be woken earlier. A busy gate is woken as soon as it is free.
CREATE FUNCTION treadle.wake_at(gate_name text, due bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    found_at tid;
    planned bigint;
BEGIN
    IF treadle.lock_gates(ARRAY[gate_name], false) <> '{}' THEN
        INSERT INTO treadle.wakeups (gate) VALUES (gate_name);
        RETURN;
    END IF;
    SELECT address, (stored).opens_at INTO found_at, planned FROM treadle.gate_row(gate_name);
    IF planned <= due THEN
        RETURN;
    ELSIF planned IS NOT NULL THEN
        DELETE FROM treadle.openings WHERE at = planned AND gate = gate_name;
    ELSIF found_at IS NULL THEN
        found_at := treadle.gate_address(gate_name);
    END IF;
    UPDATE treadle.gates SET opens_at = due WHERE ctid = found_at;
    INSERT INTO treadle.openings VALUES (due, gate_name);
END $$;

-- Wakes the first of a lane's jobs that are parked on the gate, and returns its place, or NULL if there is none.
CREATE FUNCTION treadle.wake_next_in_lane(gate_name text, in_lane bigint, in_queue text, now bigint)
RETURNS float8[] LANGUAGE plpgsql AS $$
DECLARE
    start float8[] := treadle.gate_start(gate_name, in_lane, in_queue);
    first_parked tid := (treadle.lock_first_parked(gate_name, in_lane, start[1]::integer, start[3]::bigint, 1, now))[1];
    place float8[];
BEGIN
    IF first_parked IS NOT NULL THEN
        UPDATE treadle.live SET woken_from = woken_from || parked_on, parked_on = NULL WHERE ctid = first_parked
        RETURNING ARRAY[priority, rank, seq] INTO place;
    END IF;
    RETURN place;
END $$;

-- Wakes the first parked job of each lane at a locked gate. At an ordered gate, it unparks only the front job.
CREATE FUNCTION treadle.wake_gate(gate_name text, now bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    front text;
    next_lane bigint;
    next_queue text;
BEGIN
    IF treadle.is_line(gate_name) THEN
        PERFORM treadle.check_line(gate_name, now);
        RETURN;
    ELSIF starts_with(gate_name, '${STALE_RANKS_PREFIX}') THEN
        PERFORM treadle.clear_ranks(gate_name, now);
        RETURN;
    END IF;
    front := treadle.ordered_gate_front(gate_name);
    IF front IS NULL THEN
        PERFORM treadle.wake_reserving_job(gate_name, now);
        -- The probes go backwards, since the front of a lane has dead entries for the jobs that were woken.
        SELECT lane, queue INTO next_lane, next_queue FROM treadle.live
        WHERE parked_on = gate_name ORDER BY lane DESC LIMIT 1;
        WHILE next_lane IS NOT NULL LOOP
            PERFORM treadle.wake_next_in_lane(gate_name, next_lane, next_queue, now);
            SELECT lane, queue INTO next_lane, next_queue FROM treadle.live
            WHERE parked_on = gate_name AND lane < next_lane ORDER BY lane DESC LIMIT 1;
        END LOOP;
    ELSIF (SELECT parked_on FROM treadle.live WHERE id = front) = gate_name THEN
        UPDATE treadle.live SET parked_on = nullif(parked_on, gate_name)
        WHERE id = (SELECT id FROM treadle.live WHERE id = front FOR UPDATE SKIP LOCKED);
        IF NOT FOUND THEN
            PERFORM treadle.wake_at(gate_name, treadle.after_lock_wait(now));
        END IF;
    END IF;
END $$;

-- Locks the gates and wakes them, or leaves that for later where one is busy.
CREATE FUNCTION treadle.wake_gates(names text[], now bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    busy text[] := treadle.lock_gates(names, true);
BEGIN
    PERFORM treadle.wake_gate(gate, now) FROM unnest(names) AS gate WHERE gate <> ALL (busy);
    IF busy <> '{}' THEN
        INSERT INTO treadle.wakeups (gate) SELECT unnest(busy);
    END IF;
END $$;

-- The real gates that have parked jobs, found with one index probe for each gate.
CREATE VIEW treadle.gates_with_parked_jobs AS
WITH RECURSIVE parked (name) AS (
    (SELECT parked_on FROM treadle.live WHERE parked_on > '${AFTER_LINES}' ORDER BY parked_on LIMIT 1)
    UNION ALL
    SELECT (SELECT parked_on FROM treadle.live WHERE parked_on > name ORDER BY parked_on LIMIT 1)
    FROM parked WHERE name IS NOT NULL
)
SELECT name FROM parked WHERE name <> '${NEEDS_KEYS}';

-- Takes back the permits of completed jobs, and wakes their gates and the ordered gates that they have left. `returned`
-- has a gate for each permit. This locks the gates, and so spares an exchange the rows in `wakeups`.
CREATE FUNCTION treadle.release_gates(returned text[], left_gates text[], now bigint)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    busy text[] := treadle.lock_gates(returned || left_gates, true);
    fronts tid[];
    to_wake text[];
BEGIN
    IF busy <> '{}' AND treadle.wait_for_gate(busy) THEN
        busy := treadle.lock_gates(busy, true);
    END IF;
    IF busy <> '{}' THEN
        INSERT INTO treadle.wakeups (gate, permits)
        SELECT * FROM (SELECT unnest(returned) AS gate, 1 UNION ALL SELECT unnest(left_gates), 0) AS each
        WHERE gate = ANY (busy);
    END IF;
    IF left_gates IS NOT NULL THEN
        SELECT array_agg(front) FILTER (WHERE front IS NOT NULL), array_agg(name) FILTER (WHERE CASE WHEN front IS NULL
            THEN (SELECT lane FROM treadle.live WHERE parked_on = name ORDER BY lane DESC LIMIT 1) IS NOT NULL END)
        INTO fronts, to_wake
        FROM (
            SELECT name, (
                SELECT ctid FROM treadle.live
                WHERE id = (SELECT id FROM treadle.ordered_gate_jobs WHERE gate = name ORDER BY place LIMIT 1)
                    AND parked_on IS NOT DISTINCT FROM name  -- unlike =, this cannot make the planner use `live_parked`
                FOR UPDATE SKIP LOCKED
            ) AS front
            FROM unnest(left_gates) AS name WHERE name <> ALL (busy) OFFSET 0
        ) AS each;
        UPDATE treadle.live SET parked_on = NULL WHERE ctid = ANY (fronts);
    END IF;
    IF returned IS NOT NULL THEN
        WITH released AS (
            UPDATE treadle.gates SET held = held - permits
            FROM (
                SELECT gate COLLATE "C", count(*) AS permits FROM unnest(returned) AS gate
                WHERE gate <> ALL (busy) GROUP BY 1
            ) AS each, treadle.gate_row(gate)
            WHERE gates.ctid = address RETURNING name
        )
        SELECT to_wake || array_agg(name) INTO to_wake FROM released
        WHERE (SELECT lane FROM treadle.live WHERE parked_on = name ORDER BY lane DESC LIMIT 1) IS NOT NULL;
    END IF;
    IF to_wake IS NOT NULL THEN
        PERFORM treadle.wake_gate(gate, now) FROM unnest(to_wake) AS gate;
    END IF;
    IF to_wake IS NOT NULL OR fronts IS NOT NULL THEN
        PERFORM treadle.notify_workers();
    END IF;
END $$;

-- Takes back returned permits, and wakes the gates that may have opened, but for those that are busy. Returns true if
-- there is more to do at once.
CREATE FUNCTION treadle.open_gates(now bigint, may_wait boolean DEFAULT true) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    bound CONSTANT integer := 1000;
    wakeup_rows tid[];
    opening_rows tid[];
    names text[];  -- where '#' stands for a wakeup of every gate
    busy text[];
    gate_name text;
BEGIN
    SELECT array_agg(ctid) FILTER (WHERE NOT is_timed), array_agg(ctid) FILTER (WHERE is_timed),
        coalesce(array_agg(coalesce(gate, '#')), '{}')
    INTO wakeup_rows, opening_rows, names
    FROM (
        (SELECT ctid, gate, false AS is_timed FROM treadle.wakeups ORDER BY number LIMIT bound)
        UNION ALL (SELECT ctid, gate, true FROM treadle.openings WHERE at <= now ORDER BY at LIMIT bound)
    ) AS due;
    busy := treadle.lock_gates(names, may_wait);
    WITH asked AS (
        DELETE FROM treadle.wakeups WHERE ctid = ANY (wakeup_rows) AND coalesce(gate, '#') <> ALL (busy)
        RETURNING gate, permits, false AS is_timed
    ), timed AS (
        DELETE FROM treadle.openings WHERE ctid = ANY (opening_rows) AND gate <> ALL (busy) RETURNING gate, 0, true
    ), summed AS (
        SELECT gate, sum(permits) AS permits, bool_or(is_timed) AS is_timed
        FROM (TABLE asked UNION ALL TABLE timed) AS each GROUP BY gate
    ), updated AS (
        UPDATE treadle.gates SET held = held - permits, opens_at = CASE WHEN NOT is_timed THEN opens_at END
        FROM summed, treadle.gate_row(gate) WHERE gates.ctid = address AND (permits > 0 OR is_timed)
    )
    SELECT array_agg(gate) INTO names FROM summed;
    IF names IS NULL THEN
        RETURN false;
    END IF;
    FOREACH gate_name IN ARRAY names LOOP
        IF gate_name IS NULL THEN
            PERFORM treadle.wake_at(name, now) FROM treadle.gates_with_parked_jobs;
        ELSE
            PERFORM treadle.wake_gate(gate_name, now);
        END IF;
        IF right(gate_name, 1) = '#' THEN
            PERFORM treadle.wake_gates_of_rule(gate_name, now);
        END IF;
    END LOOP;
    RETURN (bound IN (cardinality(wakeup_rows), cardinality(opening_rows))) IS TRUE
        OR EXISTS (SELECT FROM treadle.openings WHERE at = now);
END $$;
