-- Taking one job through all of its gates, whose locks the caller has. passes.sql and parking.sql do so for sets.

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
