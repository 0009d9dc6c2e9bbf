-- Gates: concurrency limits, rates and ordered gates, and waking the jobs that are parked on them. A function that
-- writes a gate needs its lock (gate_locks.sql).
--
-- A job that meets a shut gate is parked: `parked_on` names the gate, which takes the job out of the indexes that
-- claims read. An opening gate does not unpark all its jobs, as most would only park again. It wakes the first job of
-- each lane, and notes itself in that job's `woken_from` column. When a woken job starts or parks elsewhere, and the
-- gate is still open, the next job of its lane is woken. So a lane that is paused or has no worker holds up only
-- itself.
--
-- A rule is a `LimitRule` of stores/types.py. With no period it is a concurrency limit, with a period a sliding window,
-- and with a burst too a token bucket.

-- Returns a gate's row and its address, if it has one. Updates go by that address. The scan is backwards, which `=`
-- would not allow, so that it meets the newest version before those that an old snapshot keeps.
CREATE FUNCTION treadle.gate_row(gate_name text) RETURNS TABLE (address tid, stored treadle.gates)
LANGUAGE sql STABLE AS $$
    SELECT ctid, gates FROM treadle.gates WHERE name >= gate_name AND name <= gate_name ORDER BY name DESC LIMIT 1
$$;

-- Returns the counts in what `gate_row` returns, which costs less than the whole row.
CREATE FUNCTION treadle.gate_counts(gate_name text)
RETURNS TABLE (address tid, held integer, starts bigint, forgotten bigint, drawn float8, drawn_at bigint)
LANGUAGE sql STABLE AS $$
    SELECT ctid, held, starts, forgotten, drawn, drawn_at FROM treadle.gates
    WHERE name >= gate_name AND name <= gate_name ORDER BY name DESC LIMIT 1
$$;

-- Returns the address of a locked gate's row, which it adds if there is none.
CREATE FUNCTION treadle.gate_address(gate_name text) RETURNS tid LANGUAGE plpgsql AS $$
DECLARE
    found_at tid := (SELECT address FROM treadle.gate_row(gate_name));
BEGIN
    IF found_at IS NULL THEN
        INSERT INTO treadle.gates (name) VALUES (gate_name) RETURNING ctid INTO found_at;
    END IF;
    RETURN found_at;
END $$;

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

-- Returns how long a bucket takes to gain these tokens. The 0.001 keeps a rounding error from adding a microsecond.
CREATE FUNCTION treadle.refill_time(tokens float8, period bigint, most bigint)
RETURNS bigint LANGUAGE sql IMMUTABLE AS $$
    SELECT ceil(tokens * (period::float8 / most) - 0.001)::bigint
$$;

-- Returns when a token bucket will lack no more than `lacking` tokens.
CREATE FUNCTION treadle.refilled_at(bucket treadle.gates, lacking float8, rule jsonb)
RETURNS bigint LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN bucket.drawn <= lacking THEN 0 ELSE bucket.drawn_at
        + treadle.refill_time(bucket.drawn - lacking, (rule ->> 'period')::bigint, (rule ->> 'max')::bigint) END
$$;

-- Returns how many tokens a bucket lacks now, which is 0 if it has no row.
CREATE FUNCTION treadle.drawn_now(drawn float8, drawn_at bigint, period bigint, most bigint, now bigint)
RETURNS float8 LANGUAGE sql IMMUTABLE AS $$
    SELECT greatest(drawn - greatest(now - drawn_at, 0) / (period::float8 / most), 0)
$$;

-- Returns when the start with this number leaves a gate's window, or NULL if the gate does not remember it.
CREATE FUNCTION treadle.leaves_window_at(gate_name text, unit bigint, period bigint)
RETURNS bigint LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT CASE WHEN number - cost < unit THEN at + period END FROM treadle.rate_starts
        WHERE gate = gate_name AND number >= unit ORDER BY number LIMIT 1
    );
END $$;

-- Returns when a rate has room for a start of this cost. That may be past, or NULL if the gate remembers no start.
CREATE FUNCTION treadle.fits_at(rate treadle.gates, rule jsonb, amount bigint) RETURNS bigint LANGUAGE plpgsql AS $$
BEGIN
    IF rule ->> 'burst' IS NOT NULL THEN
        RETURN treadle.refilled_at(rate, (rule ->> 'burst')::float8 - amount, rule);
    END IF;
    RETURN treadle.leaves_window_at(
        rate.name, rate.starts - (rule ->> 'max')::bigint + amount, (rule ->> 'period')::bigint);
END $$;

-- Returns whether the rule refuses a start now. A gate that time will open is also woken then.
CREATE FUNCTION treadle.is_shut(gate_name text, rule jsonb, now bigint) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    found_gate treadle.gates;
    most bigint;
    due bigint;
BEGIN
    rule := treadle.effective_rule(gate_name, rule);
    most := (rule ->> 'max')::bigint;
    due := (rule ->> 'paused_until')::bigint;
    IF due > now THEN
        PERFORM treadle.wake_at(gate_name, due) WHERE due < ${UNTIL_RESUMED};
        RETURN true;
    ELSIF rule ?| '{kind, cost}' THEN  -- whether a cost fits depends on the job: see costs.sql
        RETURN false;
    END IF;
    found_gate := (SELECT stored FROM treadle.gate_row(gate_name));
    IF rule ->> 'period' IS NULL THEN
        RETURN coalesce(found_gate.held, 0) >= most;
    END IF;
    due := treadle.fits_at(found_gate, rule, 1);
    IF due IS NULL OR due <= now THEN
        RETURN false;
    END IF;
    IF coalesce(found_gate.opens_at > due, true) THEN
        PERFORM treadle.wake_at(gate_name, due);
    END IF;
    RETURN true;
END $$;

-- Records a start at an open gate: takes a permit, adds to the window, or draws tokens.
CREATE FUNCTION treadle.pass_gate(gate_name text, rule jsonb, now bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    passed treadle.gates;
    found_at tid;
    most bigint;
    period bigint := (rule ->> 'period')::bigint;
    amount bigint := coalesce((rule ->> 'amount')::bigint, 1);
BEGIN
    IF rule ? 'kind' OR amount = 0 THEN
        RETURN;
    ELSIF period IS NOT NULL THEN
        rule := treadle.effective_rule(gate_name, rule);
        most := (rule ->> 'max')::bigint;
    END IF;
    found_at := treadle.gate_address(gate_name);
    SELECT * INTO passed FROM treadle.gates WHERE ctid = found_at;
    IF period IS NULL THEN
        passed.held := passed.held + 1;
    ELSIF rule ->> 'burst' IS NULL THEN
        passed.starts := passed.starts + amount;
        passed.idle_at := greatest(passed.idle_at, now + period);
        INSERT INTO treadle.rate_starts VALUES (gate_name, passed.starts, now, amount);
        IF rule ? 'cost' THEN  -- its max may be far more than its starts in a period
            most := passed.starts + 1 - (
                SELECT number FROM treadle.rate_starts
                WHERE gate = gate_name AND number > passed.forgotten AND at > now - period
                ORDER BY number LIMIT 1
            );
        END IF;
        DELETE FROM treadle.rate_starts
        WHERE gate = gate_name AND number > passed.forgotten AND number <= passed.starts - most;
        passed.forgotten := greatest(passed.forgotten, passed.starts - most);
    ELSE
        passed.drawn := treadle.drawn_now(passed.drawn, passed.drawn_at, period, most, now) + amount;
        passed.drawn_at := greatest(now, passed.drawn_at);
        passed.idle_at := treadle.refilled_at(passed, 0, rule);
    END IF;
    UPDATE treadle.gates SET (held, starts, forgotten, idle_at, drawn, drawn_at)
        = (passed.held, passed.starts, passed.forgotten, passed.idle_at, passed.drawn, passed.drawn_at)
    WHERE ctid = found_at;
END $$;

-- Returns the id of the job at the front of an ordered gate, or NULL for an empty gate or one of another kind.
CREATE FUNCTION treadle.ordered_gate_front(gate_name text) RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT id FROM treadle.ordered_gate_jobs WHERE gate = gate_name ORDER BY place LIMIT 1);
END $$;

-- Returns the one of a job's ordered gates that belongs to the rule, or NULL if none does.
CREATE FUNCTION treadle.ordered_gate_for(gates jsonb, rule_name text) RETURNS text LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    FOR n IN 0 .. coalesce(jsonb_array_length(gates), 0) - 1 LOOP
        IF starts_with((gates -> n ->> 0) || '#', rule_name || '#') THEN
            RETURN gates -> n ->> 0;
        END IF;
    END LOOP;
    RETURN NULL;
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

-- Decides whether a locked, ready job can start. It takes all of the job's permits, or takes none and parks the job.
-- The caller does the starting. In `rules`, those with no key must come first.
--
--   shut_gate       the gate that the job is now parked on, or NULL if it can start; '' if it only got a new rank
--   stops_lane      whether that gate stops every job of the lane
--   permits_taken   the concurrency gates whose permits it must give back
--   woken           how many parked jobs were woken to follow it
--   first_woken     the earliest of their places
CREATE FUNCTION treadle.start_or_park(
    job treadle.live, rules jsonb, now bigint,
    OUT shut_gate text, OUT stops_lane boolean, OUT permits_taken text[], OUT woken integer, OUT first_woken float8[]
) LANGUAGE plpgsql AS $$
DECLARE
    names text[] := '{}';
    applied jsonb[] := '{}';  -- the rule of each gate in `names`
    rule jsonb;
    gate_name text;
    key text;
    lacks_key boolean := false;
    has_costs boolean := false;
    paused_order text;  -- an ordered gate of the job that a pause has shut
    place float8[];
    fair jsonb := treadle.fair_rule(rules);
    fair_gate text;
    key_rank float8 := 0;
    kept text[];  -- the lines that the job goes on leading
    next record;
BEGIN
    woken := 0;
    stops_lane := false;
    IF fair IS NOT NULL THEN
        fair_gate := fair ->> 'name' || '#' || treadle.key_for(job.keys, fair);
        key_rank := treadle.rank_of(fair_gate);
        IF job.rank < key_rank THEN
            shut_gate := '';
            first_woken := treadle.correct_rank(job, key_rank, now);
            RETURN;
        END IF;
    END IF;

    -- Name the job's gates. A keyed rule's gate is `name#key`, and `job.keys` is [[rule name, key], ...].
    FOR n IN 0 .. coalesce(jsonb_array_length(rules), 0) - 1 LOOP
        rule := rules -> n;
        gate_name := rule ->> 'name';
        IF rule ->> 'kind' = 'ordered' THEN
            gate_name := treadle.ordered_gate_for(job.ordered_gates, gate_name);
            IF gate_name IS NULL THEN
                lacks_key := lacks_key OR treadle.key_for(job.keys, rule) IS DISTINCT FROM '${EXEMPT}';
            ELSIF treadle.is_shut(gate_name, rule, now) THEN
                paused_order := gate_name;
            END IF;
            CONTINUE;
        END IF;
        IF (rule -> 'keyed')::boolean THEN
            key := (SELECT pair ->> 1 FROM jsonb_array_elements(job.keys) AS pair WHERE pair ->> 0 = gate_name LIMIT 1);
            lacks_key := lacks_key OR key IS NULL;
            gate_name := gate_name || '#' || nullif(key, '${EXEMPT}');
        END IF;
        IF gate_name IS NOT NULL AND gate_name <> ALL (names) THEN
            IF rule ? 'cost' THEN
                rule := treadle.with_amount(job.keys, gate_name, rule);
                lacks_key := lacks_key OR rule ->> 'amount' IS NULL;
                has_costs := true;
            END IF;
            names := names || gate_name;
            applied := array_append(applied, rule);
        END IF;
    END LOOP;

    -- Find the first gate that is shut. `job.ordered_gates` is [[ordered gate, skip_failed], ...].
    IF job.expires_at <= now THEN
        shut_gate := '';  -- a gate that never opens, where the job stays until the sweep finds it
    ELSIF lacks_key THEN
        shut_gate := '${NEEDS_KEYS}';  -- which never opens either: follow-up gives the job its keys
    ELSIF job.ordered_gates IS NOT NULL THEN
        shut_gate := coalesce(treadle.shut_ordered_gate(job.id, job.ordered_gates), paused_order);
    END IF;
    FOR n IN 1 .. cardinality(names) LOOP
        EXIT WHEN shut_gate IS NOT NULL;
        IF treadle.is_shut(names[n], applied[n], now) THEN
            shut_gate := names[n];
        END IF;
    END LOOP;
    IF has_costs THEN
        shut_gate := treadle.shut_cost_gate(job, names, applied, shut_gate, now);
    END IF;
    rule := applied[array_position(names, shut_gate)];
    IF rule IS NOT NULL AND rule ->> 'kind' IS DISTINCT FROM 'ordered' THEN
        -- A gate with no key stops the whole lane, so the job wakes no successor at the gates that woke it. If it did,
        -- a backlog would cross from one gate to the other each time that they opened in turn.
        stops_lane := NOT (rule -> 'keyed')::boolean;
        IF NOT stops_lane AND job.woken_from IS NOT NULL THEN
            kept := treadle.leads_kept(job, rule, fair);
        END IF;
    END IF;

    -- Park the job, or pass all of its gates.
    IF shut_gate = '${NEEDS_KEYS}' THEN
        UPDATE treadle.live SET parked_on = shut_gate, woken_from = NULL, version = version + 1,
            followup_since = coalesce(followup_since, now)
        WHERE id = job.id;
    ELSIF shut_gate IS NOT NULL THEN
        UPDATE treadle.live SET parked_on = shut_gate,
            woken_from = CASE WHEN stops_lane THEN nullif(array_remove(woken_from, shut_gate), '{}') ELSE kept END
        WHERE id = job.id;
    ELSE
        FOR n IN 1 .. cardinality(names) LOOP
            PERFORM treadle.pass_gate(names[n], applied[n], now);
            IF applied[n] ->> 'period' IS NULL AND NOT applied[n] ? 'kind' THEN
                permits_taken := permits_taken || names[n];
            END IF;
        END LOOP;
        IF fair_gate IS NOT NULL THEN
            key_rank := treadle.take_turn(fair, fair_gate, key_rank, now);
        END IF;
        IF job.ordered_gates IS NOT NULL THEN
            UPDATE treadle.ordered_gate_jobs AS entry SET place = 0 WHERE id = job.id AND entry.place > 0;
        END IF;
    END IF;

    -- In each line that the job leaves, and at each gate that woke it and is still open, wake the next job of its lane.
    IF job.woken_from IS NULL OR stops_lane THEN
        RETURN;
    END IF;
    IF job.woken_from IS DISTINCT FROM kept THEN
        job.rank := key_rank;
        next := treadle.pass_leads(job, kept, treadle.wake_size(rules), now);
        woken := next.woken;
        first_woken := next.first_woken;
    END IF;
    FOREACH gate_name IN ARRAY job.woken_from LOOP
        CONTINUE WHEN gate_name = shut_gate OR treadle.is_line(gate_name);
        rule := applied[array_position(names, gate_name)];
        CONTINUE WHEN rule IS NOT NULL AND treadle.is_shut(gate_name, rule, now);
        place := treadle.wake_next_in_lane(gate_name, job.lane, job.queue, now);
        CONTINUE WHEN place IS NULL;
        woken := woken + 1;
        first_woken := least(first_woken, place);
    END LOOP;
END $$;
