-- Gates: the state of concurrency limits, rates and ordered gates, and whether one lets a job through. A function that
-- writes a gate needs its lock (gate_locks.sql).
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
