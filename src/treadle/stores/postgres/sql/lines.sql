-- Lines, which keep a held backlog out of the indexes that claims read from the moment that its jobs become ready.
--
-- A line is a gate that is always open. It has the ready jobs of one lane and priority that have the same keys, and
-- that every limit therefore holds alike. Its *leader* is unparked or parked at a real gate, and has the line in its
-- `woken_from`. Later jobs are parked on the line until the leader goes. Leaders that have the same fair key stand in a
-- second line, so that a claim meets one job for each fair key.
--
-- Every job in a line has an earlier leader, so a leader that goes looks only at the jobs after itself, and never at
-- the dead entries before. A spare leader is harmless, and a job with none would be stranded. A producer takes no lock,
-- so the leader that it saw may be gone when it commits. It therefore adds a row to `rechecks`, for an exchange to act
-- on under the line's lock.

-- Returns whether a gate is a line. The names of lines sort before those of real gates.
CREATE FUNCTION treadle.is_line(gate_name text) RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT starts_with(gate_name, '${LINE_PREFIX}')
$$;

-- Returns the name of the line for these keys.
CREATE FUNCTION treadle.line_name(lane bigint, priority integer, keys jsonb) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT '${LINE_PREFIX}'
        || left(encode(sha256(convert_to(lane::text || ' ' || priority::text || keys::text, 'UTF8')), 'base64'), 20)
$$;

-- Returns a job's line of keys, or NULL if it has no keys.
CREATE FUNCTION treadle.key_line(lane bigint, priority integer, keys jsonb) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT treadle.line_name(lane, priority,
        jsonb_path_query_array(keys, 'strict $[*] ? (!(@[0] starts with "${COST_PREFIX}"))'))
$$;

-- Returns a job's fair line, or NULL if it has no fair key. With no other key, this is also its line of keys.
CREATE FUNCTION treadle.fair_line(lane bigint, priority integer, keys jsonb) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT treadle.line_name(lane, priority,
        nullif(jsonb_path_query_array(keys, 'strict $[*] ? (@[0] starts with "Fair")'), '[]'))
$$;

-- Returns whether the line has a leader whose seq is between these two. With `unlocked`, it passes over leaders that
-- another transaction has locked, and locks the one that it finds, which a producer must not do.
CREATE FUNCTION treadle.is_led(line_name text, after_seq bigint, job_seq bigint, unlocked boolean)
RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    IF unlocked THEN
        PERFORM FROM treadle.leaders AS leader WHERE line = line_name AND seq > after_seq AND seq < job_seq
            AND (SELECT true FROM treadle.live WHERE id = leader.id FOR KEY SHARE SKIP LOCKED)
        ORDER BY seq DESC LIMIT 1;
    ELSE
        PERFORM FROM treadle.leaders WHERE line = line_name AND seq > after_seq AND seq < job_seq
        ORDER BY seq DESC LIMIT 1;
    END IF;
    RETURN FOUND;
END $$;

-- Returns the job parked on the line if an earlier job leads that, and otherwise as a leader of the line.
CREATE FUNCTION treadle.join_line(job treadle.live, line_name text, unlocked boolean)
RETURNS treadle.live LANGUAGE plpgsql AS $$
BEGIN
    IF treadle.is_led(line_name, 0, job.seq, unlocked) THEN
        INSERT INTO treadle.rechecks (gate, seq) VALUES (line_name, job.seq);
        job.parked_on := line_name;
        job.rank := 0;  -- a line is in order of seq
        IF line_name = ANY (job.woken_from) THEN
            DELETE FROM treadle.leaders WHERE line = line_name AND seq = job.seq;
            job.woken_from := nullif(array_remove(job.woken_from, line_name), '{}');
        END IF;
    ELSIF (line_name = ANY (job.woken_from)) IS NOT TRUE THEN
        INSERT INTO treadle.leaders VALUES (line_name, job.seq, job.id);
        job.woken_from := job.woken_from || line_name;
    END IF;
    RETURN job;
END $$;

-- Returns the job in its line of keys, and if it leads that, in its fair line too.
CREATE FUNCTION treadle.join_lines(job treadle.live, unlocked boolean) RETURNS treadle.live LANGUAGE plpgsql AS $$
DECLARE
    key_line text := treadle.key_line(job.lane, job.priority, job.keys);
    fair_line text := treadle.fair_line(job.lane, job.priority, job.keys);
BEGIN
    IF key_line IS DISTINCT FROM fair_line AND (key_line = ANY (job.woken_from)) IS NOT TRUE THEN
        job := treadle.join_line(job, key_line, unlocked);
    END IF;
    IF fair_line IS NOT NULL AND job.parked_on IS NULL THEN
        job := treadle.join_line(job, fair_line, unlocked);
    END IF;
    RETURN job;
END $$;

-- Returns the first of a job's ordered gates where another job is at the front, or NULL.
CREATE FUNCTION treadle.shut_ordered_gate(job_id text, ordered_gates jsonb) RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT entry ->> 0 FROM jsonb_array_elements(ordered_gates) AS entry
        WHERE treadle.ordered_gate_front(entry ->> 0) <> job_id LIMIT 1
    );
END $$;

-- Returns a job as it is to be stored. One that is ready, and has no place yet, gets one at an ordered gate or in its
-- lines.
CREATE FUNCTION treadle.line_up(job treadle.live) RETURNS treadle.live LANGUAGE plpgsql AS $$
BEGIN
    IF job.state <> 'ready' OR job.parked_on IS NOT NULL OR job.woken_from IS NOT NULL THEN
        RETURN job;
    END IF;
    IF job.ordered_gates IS NOT NULL THEN
        job.parked_on := treadle.shut_ordered_gate(job.id, job.ordered_gates);
    END IF;
    IF job.parked_on IS NOT NULL THEN
        INSERT INTO treadle.rechecks (gate) VALUES (job.parked_on);
    ELSIF job.keys IS NOT NULL THEN
        job := treadle.join_lines(job, false);
    END IF;
    RETURN job;
END $$;

-- Has the lines that a locked job leads woken, if they have a job that could lead in its place.
CREATE FUNCTION treadle.pass_locked_leader(woken_from text[], now bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM treadle.hold_rules();
    PERFORM treadle.wake_at(line, now) FROM unnest(woken_from) AS line, LATERAL (
        SELECT seq FROM treadle.live WHERE parked_on = line AND treadle.is_line(line)
        ORDER BY lane, priority, rank, seq LIMIT 1 FOR UPDATE SKIP LOCKED
    ) AS next
    WHERE NOT treadle.is_led(line, 0, next.seq, true);
END $$;

-- Locks the rows of `live` at these addresses, with no wait, and returns whether it has them all. FOR UPDATE can follow
-- a row to a new address, so the outer query tests that again.
CREATE FUNCTION treadle.lock_rows(addresses tid[]) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN cardinality(addresses) = (
        SELECT count(*) FROM (
            SELECT ctid FROM treadle.live WHERE ctid = ANY (addresses) OFFSET 0 FOR UPDATE SKIP LOCKED
        ) AS locked WHERE ctid = ANY (addresses)
    );
END $$;

-- Locks and returns up to `size` of a lane's jobs that are parked on the gate, in order, from after the place
-- (after_priority, 0, after_seq) and with a later seq. It passes over locked jobs, and sees that they hold up no line.
-- The gate is woken again shortly if nothing else would come back for them.
CREATE FUNCTION treadle.lock_first_parked(
    gate_name text, in_lane bigint, after_priority integer, after_seq bigint, size integer, now bigint
) RETURNS tid[] LANGUAGE plpgsql AS $$
DECLARE
    first tid[] := ARRAY(
        SELECT ctid FROM treadle.live WHERE parked_on = gate_name AND lane = in_lane
            AND (priority, rank, seq) > (after_priority, 0, after_seq) AND seq > after_seq
        ORDER BY priority, rank, seq LIMIT size
    );
    locked tid[];
    passed record;
BEGIN
    IF first = '{}' THEN
        RETURN first;
    ELSIF treadle.lock_rows(first) THEN
        RETURN first;
    END IF;
    locked := ARRAY(
        SELECT ctid FROM treadle.live WHERE parked_on = gate_name AND lane = in_lane
            AND (priority, rank, seq) > (after_priority, 0, after_seq) AND seq > after_seq
        ORDER BY priority, rank, seq LIMIT size FOR UPDATE SKIP LOCKED
    );
    FOR passed IN
        SELECT ctid, woken_from FROM treadle.live WHERE parked_on = gate_name AND lane = in_lane
            AND (priority, rank, seq) > (after_priority, 0, after_seq) AND seq > after_seq
        ORDER BY priority, rank, seq
    LOOP
        EXIT WHEN passed.ctid = locked[size];
        CONTINUE WHEN passed.woken_from IS NULL OR passed.ctid = ANY (locked);
        PERFORM treadle.pass_locked_leader(passed.woken_from, now);
    END LOOP;
    IF locked = '{}' OR treadle.is_line(gate_name) THEN
        PERFORM treadle.wake_at(gate_name, treadle.after_lock_wait(now));
    END IF;
    RETURN locked;
END $$;

-- Unparks up to `size` of a line's jobs that come after the seq `after_seq`, unless a later leader leads them. The last
-- of them becomes the leader, with the rank `key_rank`. Returns how many there were, and the place of the first.
CREATE FUNCTION treadle.wake_line(
    line_name text, in_lane bigint, of_priority integer, after_seq bigint, size integer, key_rank float8, now bigint,
    OUT woken integer, OUT first_woken float8[]
) LANGUAGE plpgsql AS $$
DECLARE
    first_seq bigint := (
        SELECT seq FROM treadle.live WHERE parked_on = line_name AND lane = in_lane
            AND (priority, rank, seq) > (of_priority, 0, after_seq)
        ORDER BY priority, rank, seq LIMIT 1
    );
    job treadle.live;
    batch tid[];
    fair_line text;
BEGIN
    woken := 0;
    IF first_seq IS NULL OR treadle.is_led(line_name, after_seq, first_seq, true) THEN
        RETURN;
    END IF;
    batch := treadle.lock_first_parked(line_name, in_lane, of_priority, first_seq - 1, size, now);
    SELECT * INTO job FROM treadle.live WHERE ctid = batch[1];
    IF NOT FOUND OR job.seq > first_seq AND treadle.is_led(line_name, first_seq, job.seq, true) THEN
        RETURN;
    END IF;
    woken := cardinality(batch);
    first_woken := ARRAY[job.priority, CASE WHEN woken = 1 THEN key_rank ELSE 0 END, job.seq];
    IF woken > 1 THEN
        UPDATE treadle.live SET parked_on = NULL WHERE ctid = ANY (batch[:woken - 1]);
        SELECT * INTO job FROM treadle.live WHERE ctid = batch[woken];
    END IF;
    INSERT INTO treadle.leaders VALUES (line_name, job.seq, job.id);
    job.parked_on := NULL;
    job.woken_from := job.woken_from || line_name;
    job.rank := key_rank;
    fair_line := treadle.fair_line(job.lane, job.priority, job.keys);
    IF fair_line <> line_name THEN
        job := treadle.join_line(job, fair_line, true);
    END IF;
    UPDATE treadle.live SET (parked_on, woken_from, rank) = (job.parked_on, job.woken_from, job.rank)
    WHERE ctid = batch[woken];
END $$;

-- Gives the first job of a locked line a leader, if it has none that can start.
CREATE FUNCTION treadle.check_line(line_name text, now bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    first record;
BEGIN
    SELECT lane, priority, seq INTO first FROM treadle.live WHERE parked_on = line_name
    ORDER BY lane, priority, rank, seq LIMIT 1;
    IF FOUND AND NOT treadle.is_led(line_name, 0, first.seq, true) THEN
        PERFORM treadle.wake_line(line_name, first.lane, first.priority, first.seq - 1, 1, 0, now);
    END IF;
END $$;

-- Returns the lines that a job goes on leading while it is parked under a keyed rule: those that the gate stops whole.
CREATE FUNCTION treadle.leads_kept(job treadle.live, rule jsonb, fair jsonb) RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    stopped text[] := ARRAY[treadle.key_line(job.lane, job.priority, job.keys)];
    line text;
    kept text[];
BEGIN
    IF rule -> 'per' = fair -> 'per' AND treadle.key_for(job.keys, rule) = treadle.key_for(job.keys, fair) THEN
        stopped := stopped || treadle.fair_line(job.lane, job.priority, job.keys);
    END IF;
    FOREACH line IN ARRAY job.woken_from LOOP
        IF line = ANY (stopped) THEN
            kept := kept || line;
        END IF;
    END LOOP;
    RETURN kept;
END $$;

-- Returns how many jobs of a line to wake together. Several cost less than one at a time, but those that a limit has no
-- room for must each be parked again, and under a fair rule each would need a new rank.
CREATE FUNCTION treadle.wake_size(rules jsonb) RETURNS integer LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    size bigint := 32;
BEGIN
    FOR n IN 0 .. coalesce(jsonb_array_length(rules), 0) - 1 LOOP
        size := least(size, CASE rules -> n ->> 'kind' WHEN 'fair' THEN 1 WHEN 'ordered' THEN NULL
            ELSE coalesce(rules -> n ->> 'burst', rules -> n ->> 'max')::bigint END);
    END LOOP;
    RETURN greatest(size, 1);
END $$;

-- Ends a job's lead of all its lines but `kept`, and wakes the jobs that are next. Returns what `wake_line` does.
CREATE FUNCTION treadle.pass_leads(
    job treadle.live, kept text[], size integer, now bigint, OUT woken integer, OUT first_woken float8[]
) LANGUAGE plpgsql AS $$
DECLARE
    line_name text;
    passed text[];
    next record;
BEGIN
    woken := 0;
    FOREACH line_name IN ARRAY job.woken_from LOOP
        IF treadle.is_line(line_name) AND (line_name = ANY (kept)) IS NOT TRUE THEN
            DELETE FROM treadle.leaders WHERE line = line_name AND seq = job.seq;
            passed := passed || line_name;
        END IF;
    END LOOP;
    FOREACH line_name IN ARRAY coalesce(passed, '{}') LOOP
        next := treadle.wake_line(line_name, job.lane, job.priority, job.seq, size, job.rank, now);
        woken := woken + next.woken;
        first_woken := least(first_woken, next.first_woken);
    END LOOP;
END $$;

-- A job's lead of a line, with what `wake_line` takes when it ends.
CREATE TYPE treadle.lead AS (
    turn integer,  -- of the job, as in a pass
    line text, lane bigint, priority integer, seq bigint, size integer, key_rank float8,
    behind tid[],  -- the jobs that are next in line, up to `size` of them
    first_seq bigint,  -- of those
    is_simple boolean  -- they have no other leader, and need join no fair line
);

-- Ends the leads and wakes the jobs that are next, as `pass_leads` does for one job. It wakes the simple lines as one
-- set, unless one of their jobs is locked, and leaves the rest to `wake_line`.
CREATE FUNCTION treadle.pass_all_leads(leads treadle.lead[], now bigint, OUT woken integer, OUT first_woken float8[])
LANGUAGE plpgsql AS $$
DECLARE
    lead treadle.lead;
    next record;
    batch tid[] := '{}';
    key_ranks float8[] := '{}';  -- by position in `batch`, and NULL for a job that does not become a leader
    others treadle.lead[] := '{}';
BEGIN
    DELETE FROM treadle.leaders WHERE ctid = ANY (ARRAY(
        SELECT (SELECT ctid FROM treadle.leaders WHERE line = ended.line AND seq = ended.seq)
        FROM unnest(leads) AS ended
    ));
    FOREACH lead IN ARRAY leads LOOP
        IF lead.is_simple THEN
            batch := batch || lead.behind;
            key_ranks[cardinality(batch)] := lead.key_rank;
            first_woken := least(first_woken, ARRAY[
                lead.priority, CASE WHEN cardinality(lead.behind) = 1 THEN lead.key_rank ELSE 0 END, lead.first_seq]);
        ELSIF lead.first_seq IS NOT NULL THEN
            others := array_append(others, lead);
        END IF;
    END LOOP;
    woken := cardinality(batch);
    IF woken > 0 AND NOT treadle.lock_rows(batch) THEN
        woken := 0;
        others := leads;
    ELSIF woken > 0 THEN
        WITH unparked AS (
            UPDATE treadle.live SET parked_on = NULL, rank = coalesce(key_ranks[n], 0),
                woken_from = CASE WHEN key_ranks[n] IS NULL THEN woken_from ELSE woken_from || parked_on END
            FROM unnest(batch) WITH ORDINALITY AS each (address, n) WHERE live.ctid = address
            RETURNING woken_from[cardinality(woken_from)] AS line, seq, id, key_ranks[n] IS NOT NULL AS is_leader
        )
        INSERT INTO treadle.leaders SELECT line, seq, id FROM unparked WHERE is_leader;
    END IF;
    FOREACH lead IN ARRAY others LOOP
        next := treadle.wake_line(lead.line, lead.lane, lead.priority, lead.seq, lead.size, lead.key_rank, now);
        woken := woken + next.woken;
        first_woken := least(first_woken, next.first_woken);
    END LOOP;
END $$;

-- Wakes a batch of the gates in `rechecks`, each once, but for those that are busy, and lines where the jobs still have
-- a leader. Returns true if there is more to do at once.
CREATE FUNCTION treadle.recheck_gates(now bigint) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    most_rows CONSTANT integer := 10000;
    most_gates CONSTANT integer := 1000;
    names text[];
    addresses tid[];
    busy text[];
    hit_bound boolean;
BEGIN
    WITH batch AS (
        SELECT gate, array_agg(ctid) AS at_gate, min(number) AS first
        FROM (SELECT ctid, * FROM treadle.rechecks ORDER BY number LIMIT most_rows) AS oldest
        GROUP BY gate ORDER BY first LIMIT most_gates
    )
    SELECT ARRAY(SELECT gate FROM batch), ARRAY(SELECT unnest(at_gate) FROM batch) INTO names, addresses;
    busy := treadle.lock_gates(names, true);
    hit_bound := cardinality(names) > cardinality(busy)
        AND (cardinality(names) = most_gates OR cardinality(addresses) = most_rows);
    WITH gone AS (
        DELETE FROM treadle.rechecks WHERE ctid = ANY (addresses) AND gate <> ALL (busy) RETURNING *
    )
    SELECT array_agg(gate ORDER BY first) INTO names
    FROM (SELECT gate, min(number) AS first, min(coalesce(seq, 0)) AS first_seq FROM gone GROUP BY gate) AS each
    WHERE (SELECT seq FROM treadle.leaders WHERE line = gate AND seq <= first_seq ORDER BY seq DESC LIMIT 1) IS NULL;
    PERFORM treadle.wake_gate(gate, now) FROM unnest(names) AS gate;
    RETURN hit_bound;
END $$;

-- Returns the real gate that holds the jobs that are parked on this one. For a line, that is where its first leader
-- waits, or NULL if the leader is not parked.
CREATE FUNCTION treadle.real_gate(gate_name text) RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    WHILE treadle.is_line(gate_name) LOOP
        gate_name := (SELECT parked_on FROM treadle.live
            WHERE id = (SELECT id FROM treadle.leaders WHERE line = gate_name ORDER BY seq LIMIT 1));
    END LOOP;
    RETURN gate_name;
END $$;

-- Returns how many jobs are parked on each gate whose name is in a range, or in line behind one that is. It reads the
-- rows of leaders only, and counts the other jobs in an index.
CREATE FUNCTION treadle.count_parked(first_name text, last_name text) RETURNS TABLE (gate text, jobs bigint)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    WITH RECURSIVE leading_jobs AS (
        SELECT parked_on AS at_gate, seq, woken_from FROM treadle.live
        WHERE parked_on BETWEEN first_name AND last_name AND woken_from IS NOT NULL
        UNION ALL
        SELECT leader.at_gate, behind.* FROM leading_jobs AS leader, unnest(leader.woken_from) AS led, LATERAL (
            SELECT seq, woken_from FROM treadle.live WHERE parked_on = led AND woken_from IS NOT NULL
                AND leader.seq = (SELECT seq FROM treadle.leaders WHERE line = led ORDER BY seq LIMIT 1)
            OFFSET 0
        ) AS behind
    )
    SELECT at_gate, sum(counted)::bigint FROM (
        SELECT parked_on AS at_gate, count(*) AS counted FROM treadle.live
        WHERE parked_on BETWEEN first_name AND last_name GROUP BY parked_on
        UNION ALL
        SELECT leader.at_gate, (SELECT count(*) FROM treadle.live WHERE parked_on = led)
        FROM leading_jobs AS leader, unnest(leader.woken_from) AS led
        WHERE leader.seq = (SELECT seq FROM treadle.leaders WHERE line = led ORDER BY seq LIMIT 1)
    ) AS counts WHERE at_gate NOT IN ('', '${NEEDS_KEYS}') GROUP BY at_gate;
END $$;
