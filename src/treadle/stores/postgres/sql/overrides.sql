-- What is set at run time for a gate, which is its max and its pause, and what a changed limit does to buckets.

-- Returns the positive integer in a record, or NULL if there is none.
CREATE FUNCTION treadle.record_number(in_scope text, record_name text) RETURNS bigint LANGUAGE plpgsql STABLE AS $$
DECLARE
    digits text := (SELECT value FROM treadle.records WHERE scope = in_scope AND name = record_name);
BEGIN
    RETURN CASE WHEN digits ~ '^[1-9][0-9]{0,17}$' THEN digits::bigint END;
END $$;

-- Returns the gate's effective max, which under a fair rule is its key's weight.
CREATE FUNCTION treadle.max_of(gate_name text, rule jsonb) RETURNS bigint LANGUAGE sql STABLE AS $$
    SELECT coalesce(treadle.record_number('${OVERRIDES}', gate_name),
        treadle.record_number('${OVERRIDES}', rule ->> 'name'), (rule ->> 'max')::bigint)
$$;

-- Returns when the gate's pause ends, which may be past, or 0 if it has none.
CREATE FUNCTION treadle.paused_until(gate_name text, rule jsonb) RETURNS bigint LANGUAGE sql STABLE AS $$
    SELECT greatest(treadle.record_number('${GATE_PAUSES}', gate_name),
        treadle.record_number('${GATE_PAUSES}', rule ->> 'name'), 0)
$$;

-- Returns the rule with the gate's effective "max", and its "paused_until". It costs one probe if nothing is set.
CREATE FUNCTION treadle.effective_rule(gate_name text, rule jsonb) RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM treadle.records WHERE scope IN ('${OVERRIDES}', '${GATE_PAUSES}')) THEN
        RETURN rule;
    END IF;
    RETURN rule || jsonb_build_object(
        'max', treadle.max_of(gate_name, rule), 'paused_until', treadle.paused_until(gate_name, rule));
END $$;

-- Has the buckets that a written record governs refill at their effective pace from now on. A bucket's `idle_at` tells
-- its old pace.
CREATE FUNCTION treadle.retime_buckets(in_scope text, record_name text, now bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    rule jsonb;
    governed text;  -- a gate, or a keyed rule for all its gates
    bucket treadle.gates;
    effective jsonb;
BEGIN
    FOR rule, governed IN
        SELECT each, CASE in_scope WHEN '${LIMITS}' THEN each ->> 'name' ELSE record_name END
        FROM treadle.records, jsonb_array_elements(treadle.checked_rules(name, value)) AS each
        WHERE scope = '${LIMITS}' AND each ->> 'period' IS NOT NULL AND each ->> 'burst' IS NOT NULL
            AND CASE in_scope WHEN '${LIMITS}' THEN name = record_name
                ELSE starts_with(record_name || '#', (each ->> 'name') || '#') END
    LOOP
        PERFORM treadle.lock_all_gates();
        FOR bucket IN
            SELECT * FROM treadle.gates WHERE name >= governed AND name < governed || '$'  -- which comes after '#'
                AND (name = governed OR name >= governed || '#') AND drawn > 0 AND idle_at > now
        LOOP
            effective := treadle.effective_rule(bucket.name, rule);
            CONTINUE WHEN bucket.idle_at = treadle.refilled_at(bucket, 0, effective);
            IF now > bucket.drawn_at THEN
                bucket.drawn := bucket.drawn * ((bucket.idle_at - now)::float8 / (bucket.idle_at - bucket.drawn_at));
                bucket.drawn_at := now;
            END IF;
            UPDATE treadle.gates
            SET (drawn, drawn_at, idle_at) = (bucket.drawn, bucket.drawn_at, treadle.refilled_at(bucket, 0, effective))
            WHERE name = bucket.name;
        END LOOP;
    END LOOP;
END $$;

-- Has every gate of a keyed rule woken, if it has parked jobs. `prefix` is the rule's name and '#'.
CREATE FUNCTION treadle.wake_gates_of_rule(prefix text, now bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    gate_name text := prefix;
BEGIN
    LOOP
        SELECT parked_on INTO gate_name FROM treadle.live WHERE parked_on > gate_name ORDER BY parked_on LIMIT 1;
        EXIT WHEN starts_with(gate_name, prefix) IS NOT TRUE;
        PERFORM treadle.wake_at(gate_name, now);
    END LOOP;
END $$;
