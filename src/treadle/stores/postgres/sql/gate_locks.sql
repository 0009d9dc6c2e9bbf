-- The locks of gates, which last until the transaction ends. Exchanges that use different gates do not wait for each
-- other.
--
-- A transaction needs a gate's lock to write the gate, to start a job through it, and to park or wake a job at it. A
-- gate with no key has a lock of its own. Keyed gates and lines share a fixed number, since the server has room for
-- only so many.
--
-- No wait here can be part of a deadlock. A transaction waits for a gate with no key only if that gate's name comes
-- after all such gates that it has, and for any other gate only if it has none at all. A gate that it may not wait for
-- is *busy*: a claim passes over that gate's jobs and comes back soon, and any other work is left in `wakeups`. Every
-- gate is busy for a transaction with one snapshot, which cannot see what the lock's last holder did.
--
-- Two settings of the transaction keep track:
--
--   treadle_gates.held   '' with no gate locked; else the last name of a locked gate with no key, or ' ' if none is
--   treadle_gates.busy   '' unless a gate was busy

-- Returns whether a gate shares its lock with others.
CREATE FUNCTION treadle.shares_lock(gate_name text) RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT strpos(gate_name, '#') > 0 OR starts_with(gate_name, '${LINE_PREFIX}')
$$;

-- Returns the number of the lock of a keyed gate or a line.
CREATE FUNCTION treadle.shared_lock_key(gate_name text) RETURNS bigint LANGUAGE sql IMMUTABLE AS $$
    SELECT treadle.lock_key('keyed gates') # (hashtext(gate_name) & 2047)
$$;

-- Keeps the rules as they are until the transaction ends. This comes before the lock of any gate.
CREATE FUNCTION treadle.hold_rules() RETURNS void LANGUAGE sql AS $$
    SELECT pg_advisory_xact_lock_shared(treadle.lock_key('gates'))
$$;

-- Locks every gate, by waiting out the transactions that hold the rules. The caller must not hold them itself.
CREATE FUNCTION treadle.lock_all_gates() RETURNS void LANGUAGE sql AS $$
    SELECT pg_advisory_xact_lock(treadle.lock_key('gates'))
$$;

-- Notes that the transaction has locked a keyed gate or a line.
CREATE FUNCTION treadle.note_shared_lock() RETURNS text LANGUAGE sql AS $$
    SELECT set_config('treadle_gates.held',
        greatest(current_setting('treadle_gates.held', true) COLLATE "C", ' '), true)
$$;

-- Notes that a gate was busy.
CREATE FUNCTION treadle.note_busy_gate() RETURNS text LANGUAGE sql AS $$
    SELECT set_config('treadle_gates.busy', 'yes', true)
$$;

-- Locks the gates, and returns those that are busy. With `may_wait`, it waits for gates with no key where it may.
CREATE FUNCTION treadle.lock_gates(names text[], may_wait boolean) RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    held text COLLATE "C" := coalesce(current_setting('treadle_gates.held', true), '');
    busy text[] := '{}';
    unkeyed text[];
    gate_name text;
    done text;  -- an assignment skips the executor, which PERFORM would start
BEGIN
    IF treadle.has_one_snapshot() THEN
        RETURN names;
    ELSIF may_wait THEN
        done := treadle.hold_rules();
    ELSIF NOT pg_try_advisory_xact_lock_shared(treadle.lock_key('gates')) THEN
        RETURN names;
    END IF;
    FOREACH gate_name IN ARRAY names LOOP
        CONTINUE WHEN treadle.shares_lock(gate_name) OR gate_name = ANY (unkeyed);
        unkeyed := unkeyed || gate_name;
    END LOOP;
    IF cardinality(unkeyed) > 1 THEN
        unkeyed := ARRAY(SELECT unnest(unkeyed) COLLATE "C" ORDER BY 1);
    END IF;
    FOREACH gate_name IN ARRAY coalesce(unkeyed, '{}') LOOP
        IF may_wait AND gate_name > held THEN
            done := pg_advisory_xact_lock(treadle.lock_key('gate:' || gate_name));
        ELSIF NOT pg_try_advisory_xact_lock(treadle.lock_key('gate:' || gate_name)) THEN
            busy := busy || gate_name;
            CONTINUE;
        END IF;
        held := greatest(held, gate_name, ' ');
    END LOOP;
    FOREACH gate_name IN ARRAY names LOOP
        IF gate_name = ANY (unkeyed) THEN
            CONTINUE;
        ELSIF NOT pg_try_advisory_xact_lock(treadle.shared_lock_key(gate_name)) THEN
            busy := busy || gate_name;
        ELSIF held = '' THEN
            held := ' ';
        END IF;
    END LOOP;
    done := set_config('treadle_gates.held', held, true);
    IF busy <> '{}' THEN
        done := treadle.note_busy_gate();
    END IF;
    RETURN busy;
END $$;

-- Returns the gates and lines that a job names itself. Those with no key come from its rules.
CREATE FUNCTION treadle.gates_of(keys jsonb, ordered_gates jsonb, woken_from text[])
RETURNS text[] LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    FOR n IN 0 .. coalesce(jsonb_array_length(keys), 0) - 1 LOOP
        CONTINUE WHEN starts_with(keys -> n ->> 0, '${COST_PREFIX}');
        woken_from := woken_from || ((keys -> n ->> 0) || '#' || (keys -> n ->> 1));
    END LOOP;
    FOR n IN 0 .. coalesce(jsonb_array_length(ordered_gates), 0) - 1 LOOP
        woken_from := woken_from || (ordered_gates -> n ->> 0);
    END LOOP;
    RETURN coalesce(woken_from, '{}');
END $$;

-- Locks the gates that a job names, with no wait, and returns whether it has them all. Most jobs name one keyed gate
-- and at most one line. The first case spares those two calls, and leaves most of the noting to the caller.
CREATE FUNCTION treadle.lock_gates_of(keys jsonb, ordered_gates jsonb, woken_from text[])
RETURNS boolean LANGUAGE sql AS $$
    SELECT CASE
        WHEN (ordered_gates IS NULL AND keys -> 1 IS NULL AND keys -> 0 ->> 0 ^@ '${COST_PREFIX}' IS FALSE
                OR keys IS NULL AND ordered_gates -> 1 IS NULL AND strpos(ordered_gates -> 0 ->> 0, '#') > 0)
            AND (woken_from IS NULL OR cardinality(woken_from) = 1 AND treadle.shares_lock(woken_from[1]))
        THEN CASE
            WHEN NOT pg_try_advisory_xact_lock(treadle.shared_lock_key(
                coalesce(ordered_gates -> 0 ->> 0, (keys -> 0 ->> 0) || '#' || (keys -> 0 ->> 1)))) THEN false
            WHEN woken_from IS NULL OR pg_try_advisory_xact_lock(treadle.shared_lock_key(woken_from[1])) THEN true
            ELSE treadle.note_shared_lock() IS NULL END
        WHEN num_nonnulls(keys, ordered_gates, woken_from) = 0 THEN true
        ELSE treadle.lock_gates(treadle.gates_of(keys, ordered_gates, woken_from), false) = '{}' END
$$;

-- Goes through the jobs in order until it has locked the gates of `wanted` of them. The caller must hold the rules.
--
--   jobs     those jobs, with any that have gone since they were read
--   passed   how many it passed over, as they have a busy gate
--   last     the place where it stopped, if that was before the end
CREATE FUNCTION treadle.lock_gates_of_jobs(
    addresses tid[], wanted integer, OUT jobs tid[], OUT passed integer, OUT last float8[]
) LANGUAGE plpgsql AS $$
DECLARE
    reached integer := cardinality(addresses);
    done text;
BEGIN
    jobs := nullif(ARRAY(
        SELECT address FROM (SELECT unnest(addresses) AS address) AS each WHERE (
            SELECT treadle.lock_gates_of(keys, ordered_gates, woken_from) FROM treadle.live WHERE ctid = address
        ) IS NOT FALSE LIMIT wanted
    ), '{}');
    IF jobs[wanted] <> addresses[reached] THEN
        reached := array_position(addresses, jobs[wanted]);
        last := (SELECT ARRAY[priority, rank, seq] FROM treadle.live WHERE ctid = jobs[wanted]);
    END IF;
    passed := reached - coalesce(cardinality(jobs), 0);
    IF jobs IS NOT NULL THEN
        done := treadle.note_shared_lock();
    END IF;
    IF passed > 0 THEN
        done := treadle.note_busy_gate();
    END IF;
END $$;

-- Locks the gates with no key, and the fair rules, in what `rules_of` returned. Returns the tasks that have a busy one.
CREATE FUNCTION treadle.lock_unkeyed_gates(rules jsonb) RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    names jsonb := jsonb_path_query_array(rules, '$.*[*] ? (@.keyed == false || @.kind == "fair").name');
    busy text[];
BEGIN
    IF names <> '[]' THEN
        busy := treadle.lock_gates(treadle.text_array(names), true);
    END IF;
    IF busy <> '{}' THEN
        RETURN ARRAY(SELECT key FROM jsonb_each(rules) WHERE jsonb_path_query_array(value, '$[*].name') ?| busy);
    END IF;
    RETURN '{}';
END $$;

-- Waits for the last of these gates, and returns true, if it is keyed or a line and the transaction has locked none.
CREATE FUNCTION treadle.wait_for_gate(names text[]) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    gate_name text := names[cardinality(names)];
BEGIN
    IF current_setting('treadle_gates.held', true) <> '' OR treadle.shares_lock(gate_name) IS NOT TRUE THEN
        RETURN false;
    END IF;
    PERFORM pg_advisory_xact_lock(treadle.shared_lock_key(gate_name)), treadle.note_shared_lock();
    RETURN true;
END $$;

-- Returns when to look again if a gate was busy, and otherwise NULL.
CREATE FUNCTION treadle.after_busy_gate(now bigint) RETURNS bigint LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN current_setting('treadle_gates.busy', true) <> '' THEN now + 2000 END
$$;
