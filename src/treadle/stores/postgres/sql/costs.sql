-- Gates with costs, and the reservations that keep cheap jobs from starving a costly one. All but `cost_gates_of` need
-- the gates' locks.
--
-- A gate has a list of reservations. The first is in force, and the others wait their turn, one for each queue. Until
-- the job of the first has been looked at again, an earlier job of its queue may take its place. Every job tries its
-- gates in the same order, and keeps only reservations of earlier gates while it waits at one, so no two jobs wait for
-- each other.
--
-- A reservation has its job's "id" and "queue". The first has "until", and then "waits_at", which is the gate where the
-- job parked once its turn had come.

-- Returns the rule with the job's cost as "amount", which is null if the cost is missing or could never fit.
CREATE FUNCTION treadle.with_amount(keys jsonb, gate_name text, rule jsonb) RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
DECLARE
    digits text := (
        SELECT pair ->> 1 FROM jsonb_array_elements(keys) AS pair
        WHERE pair ->> 0 = '${COST_PREFIX}' || (rule ->> 'name') LIMIT 1
    );
    amount bigint := CASE WHEN digits ~ '^[0-9]{1,18}$' THEN digits::bigint END;
    most bigint := coalesce(rule ->> 'burst', treadle.effective_rule(gate_name, rule) ->> 'max');
BEGIN
    RETURN rule || jsonb_build_object('amount', CASE WHEN amount <= most THEN amount END);
END $$;

-- Returns the gates at which a job with these keys has a cost.
CREATE FUNCTION treadle.cost_gates_of(keys jsonb) RETURNS text[] LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT rule || coalesce(
            '#' || (SELECT key ->> 1 FROM jsonb_array_elements(keys) AS key WHERE key ->> 0 = rule LIMIT 1), '')
        FROM jsonb_array_elements(keys) AS pair, substr(pair ->> 0, length('${COST_PREFIX}') + 1) AS rule
        WHERE starts_with(pair ->> 0, '${COST_PREFIX}')
    );
END $$;

-- Writes a gate's reservations.
CREATE FUNCTION treadle.save_reservations(gate_name text, listed jsonb) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    found_at tid := treadle.gate_address(gate_name);
BEGIN
    UPDATE treadle.gates SET reservations = nullif(listed, '[]')
    WHERE ctid = found_at AND reservations IS DISTINCT FROM nullif(listed, '[]');
END $$;

-- Returns the reservations after the first, leaving out any of this job.
CREATE FUNCTION treadle.later_reservations(listed jsonb, job_id text) RETURNS jsonb LANGUAGE sql IMMUTABLE AS $$
    SELECT jsonb_path_query_array(listed, '$[1 to last] ? (@.id != $id)', jsonb_build_object('id', job_id))
$$;

-- Ends a gate's first reservation, and returns the rest.
CREATE FUNCTION treadle.end_reservation(gate_name text, listed jsonb, now bigint) RETURNS jsonb LANGUAGE plpgsql AS $$
BEGIN
    listed := listed - 0;
    IF listed <> '[]' THEN
        listed := jsonb_set(listed, '{0, until}', to_jsonb(now + ${RESERVATION_GRACE}));
    END IF;
    PERFORM treadle.save_reservations(gate_name, listed);
    IF (SELECT lane FROM treadle.live WHERE parked_on = gate_name ORDER BY lane DESC LIMIT 1) IS NOT NULL THEN
        PERFORM treadle.wake_at(gate_name, now), treadle.notify_workers();
    END IF;
    RETURN listed;
END $$;

-- Returns whether the job may take the place of this reservation.
CREATE FUNCTION treadle.may_replace(job treadle.live, other jsonb) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN NOT other ? 'waits_at' AND other ->> 'queue' = job.queue AND (
        SELECT state = 'ready' AND (priority, rank, seq) < (job.priority, job.rank, job.seq)
        FROM treadle.live WHERE id = other ->> 'id'
    ) IS NOT TRUE;
END $$;

-- Returns the reservations with the job waiting its turn, unless an earlier job of its queue does.
CREATE FUNCTION treadle.wait_for_turn(job treadle.live, listed jsonb) RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
DECLARE
    own jsonb := jsonb_build_object('id', job.id, 'queue', job.queue);
BEGIN
    FOR n IN 0 .. jsonb_array_length(listed) - 1 LOOP
        CONTINUE WHEN listed -> n ? 'waits_at' OR listed -> n ->> 'queue' <> job.queue;
        RETURN CASE WHEN n > 0 AND treadle.may_replace(job, listed -> n)
            THEN jsonb_set(listed, ARRAY[n::text], own) ELSE listed END;
    END LOOP;
    RETURN listed || own;
END $$;

-- Returns a reservation for a job that parks at a gate until `due`.
CREATE FUNCTION treadle.reservation(job treadle.live, waits_at text, due bigint) RETURNS jsonb LANGUAGE sql STABLE AS $$
    SELECT jsonb_build_object(
        'id', job.id, 'queue', job.queue, 'until', due + ${RESERVATION_GRACE}, 'waits_at', waits_at)
$$;

-- Returns when to look again at a gate that refuses the job, which then has a reservation or waits for one. Returns
-- NULL if the gate admits the job.
CREATE FUNCTION treadle.cost_refusal(job treadle.live, gate_name text, rule jsonb, now bigint)
RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    found_gate treadle.gates;
    listed jsonb;
    due bigint;
BEGIN
    found_gate := (SELECT stored FROM treadle.gate_row(gate_name));
    listed := coalesce(found_gate.reservations, '[]');
    WHILE listed -> 0 ->> 'id' <> job.id LOOP
        IF (listed -> 0 ->> 'until')::bigint <= now OR (
            SELECT state = 'ready' AND coalesce(parked_on, gate_name) IN (gate_name, listed -> 0 ->> 'waits_at')
            FROM treadle.live WHERE id = listed -> 0 ->> 'id'
        ) IS NOT TRUE THEN
            listed := treadle.end_reservation(gate_name, listed, now);
            CONTINUE;
        END IF;
        EXIT WHEN treadle.may_replace(job, listed -> 0);
        PERFORM treadle.save_reservations(gate_name, treadle.wait_for_turn(job, listed));
        RETURN (listed -> 0 ->> 'until')::bigint;
    END LOOP;
    due := treadle.fits_at(found_gate, treadle.effective_rule(gate_name, rule), (rule ->> 'amount')::bigint);
    IF due IS NULL OR due <= now THEN
        RETURN NULL;
    END IF;
    PERFORM treadle.save_reservations(gate_name,
        treadle.reservation(job, gate_name, due) || treadle.later_reservations(listed, job.id));
    RETURN due;
END $$;

-- Tries a job at its gates with costs, and returns the gate where it must park, or NULL if it starts. `names` and
-- `applied` are as in `start_or_park`, and `shut` is any other gate that has refused the job.
CREATE FUNCTION treadle.shut_cost_gate(job treadle.live, names text[], applied jsonb[], shut text, now bigint)
RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    gate_name text;
    rule jsonb;
    due bigint;
    passed text[] := '{}';
    listed jsonb;
    is_first boolean;
BEGIN
    FOR gate_name, rule IN
        SELECT each.* FROM unnest(names, applied) AS each (name, rule) WHERE each.rule ? 'cost' AND shut IS NULL
        ORDER BY each.rule -> 'keyed' DESC, each.name COLLATE "C"
    LOOP
        due := treadle.cost_refusal(job, gate_name, rule, now);
        IF due IS NOT NULL THEN
            shut := gate_name;
            PERFORM treadle.wake_at(gate_name, due);
            EXIT;
        END IF;
        passed := passed || gate_name;
    END LOOP;
    FOR gate_name, listed IN
        SELECT name, (stored).reservations FROM unnest(names) AS name, treadle.gate_row(name)
        WHERE (stored).reservations IS NOT NULL
    LOOP
        CONTINUE WHEN due IS NOT NULL AND gate_name = shut;
        is_first := listed -> 0 ->> 'id' = job.id;
        listed := (listed -> 0) || treadle.later_reservations(listed, job.id);
        IF due IS NOT NULL AND is_first AND gate_name = ANY (passed) THEN
            PERFORM treadle.save_reservations(gate_name, treadle.reservation(job, shut, due) || (listed - 0));
        ELSIF is_first OR shut IS NULL THEN
            PERFORM treadle.end_reservation(gate_name, listed, now);
        ELSE
            PERFORM treadle.save_reservations(gate_name, listed);
        END IF;
    END LOOP;
    RETURN shut;
END $$;

-- Wakes the job that has the gate reserved, which need not be the first of its lane.
CREATE FUNCTION treadle.wake_reserving_job(gate_name text, now bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    job_id text := (SELECT (stored).reservations -> 0 ->> 'id' FROM treadle.gate_row(gate_name));
BEGIN
    IF job_id IS NULL OR (SELECT parked_on FROM treadle.live WHERE id = job_id) IS DISTINCT FROM gate_name THEN
        RETURN;
    END IF;
    UPDATE treadle.live SET woken_from = woken_from || parked_on, parked_on = NULL
    WHERE id = (SELECT id FROM treadle.live WHERE id = job_id FOR UPDATE SKIP LOCKED) AND parked_on = gate_name;
    IF NOT FOUND THEN
        PERFORM treadle.wake_at(gate_name, treadle.after_lock_wait(now));
    END IF;
END $$;
