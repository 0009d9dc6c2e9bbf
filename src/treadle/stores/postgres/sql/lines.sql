-- Lines, which keep a held backlog out of the indexes that claims read from the moment that its jobs become ready.
--
-- A line is a gate that is always open. It has the ready jobs of one lane and priority that have the same keys, and
-- that every limit therefore holds alike. Its *leader* is unparked or parked at a real gate, and has the line in its
-- `woken_from`. Later jobs are parked on the line until the leader goes. Leaders that have the same fair key stand in a
-- second line, so that a claim meets one job for each fair key.
--
-- A spare leader is harmless, and a line with none would strand its jobs. A producer takes no lock, so the leader that
-- it saw may be gone when it commits. It therefore adds a row to `rechecks`, for an exchange to act on.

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

-- Returns whether the line has a leader that is earlier than the job with this seq. With `unlocked`, it passes over
-- leaders that another transaction has locked, and locks the one that it finds, which a producer must not do.
CREATE FUNCTION treadle.is_led(line_name text, job_seq bigint, unlocked boolean) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    IF unlocked THEN
        PERFORM FROM treadle.leaders AS leader WHERE line = line_name AND seq < job_seq
            AND (SELECT true FROM treadle.live WHERE id = leader.id FOR KEY SHARE SKIP LOCKED)
        ORDER BY seq DESC LIMIT 1;
    ELSE
        PERFORM FROM treadle.leaders WHERE line = line_name AND seq < job_seq ORDER BY seq DESC LIMIT 1;
    END IF;
    RETURN FOUND;
END $$;

-- Returns the job parked on the line if an earlier job leads that, and otherwise as a leader of the line.
CREATE FUNCTION treadle.join_line(job treadle.live, line_name text, unlocked boolean)
RETURNS treadle.live LANGUAGE plpgsql AS $$
BEGIN
    IF treadle.is_led(line_name, job.seq, unlocked) THEN
        INSERT INTO treadle.rechecks (gate) VALUES (line_name);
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
    PERFORM treadle.lock_gates();
    PERFORM treadle.wake_at(line, now) FROM unnest(woken_from) AS line, LATERAL (
        SELECT seq FROM treadle.live WHERE parked_on = line AND treadle.is_line(line)
        ORDER BY lane, priority, rank, seq LIMIT 1 FOR UPDATE SKIP LOCKED
    ) AS next
    WHERE NOT treadle.is_led(line, next.seq, true);
END $$;

-- Locks and returns up to `size` of a lane's jobs that are parked on the gate, in order. It passes over locked jobs,
-- and sees that they hold up no line. If all are locked, the gate is woken again shortly.
CREATE FUNCTION treadle.lock_first_parked(gate_name text, in_lane bigint, size integer, now bigint)
RETURNS tid[] LANGUAGE plpgsql AS $$
DECLARE
    first tid;
    locked tid[];
    passed record;
BEGIN
    SELECT ctid, ARRAY(
        SELECT ctid FROM treadle.live WHERE parked_on = gate_name AND lane = in_lane
            AND (priority, rank, seq) >= (front.priority, front.rank, front.seq)  -- past the dead entries
        ORDER BY priority, rank, seq LIMIT size FOR UPDATE SKIP LOCKED
    ) INTO first, locked
    FROM treadle.live AS front
    WHERE parked_on = gate_name AND lane = in_lane ORDER BY priority, rank, seq LIMIT 1;
    IF first IS DISTINCT FROM locked[1] THEN
        FOR passed IN
            SELECT ctid, woken_from FROM treadle.live WHERE parked_on = gate_name AND lane = in_lane
            ORDER BY priority, rank, seq
        LOOP
            EXIT WHEN passed.ctid = locked[1];
            CONTINUE WHEN passed.woken_from IS NULL;
            PERFORM treadle.pass_locked_leader(passed.woken_from, now);
        END LOOP;
        IF locked[1] IS NULL THEN
            PERFORM treadle.wake_at(gate_name, treadle.after_lock_wait(now));
        END IF;
    END IF;
    RETURN locked;
END $$;

-- Unparks up to `size` jobs of a line, unless they have a leader. The last of them becomes the leader, with the rank
-- `key_rank`. Returns how many there were, and the place of the first.
CREATE FUNCTION treadle.wake_line(
    line_name text, size integer, key_rank float8, now bigint, OUT woken integer, OUT first_woken float8[]
) LANGUAGE plpgsql AS $$
DECLARE
    job treadle.live;
    batch tid[];
    fair_line text;
BEGIN
    woken := 0;
    SELECT * INTO job FROM treadle.live WHERE parked_on = line_name ORDER BY lane, priority, rank, seq LIMIT 1;
    IF NOT FOUND OR treadle.is_led(line_name, job.seq, true) THEN
        RETURN;
    END IF;
    batch := treadle.lock_first_parked(line_name, job.lane, size, now);
    IF batch[1] IS NULL THEN
        RETURN;
    END IF;
    woken := cardinality(batch);
    first_woken := ARRAY[job.priority, CASE WHEN woken = 1 THEN key_rank ELSE 0 END, job.seq];
    IF woken > 1 THEN
        UPDATE treadle.live SET parked_on = NULL WHERE ctid = ANY (batch[:woken - 1]);
    END IF;
    SELECT * INTO job FROM treadle.live WHERE ctid = batch[woken];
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
        next := treadle.wake_line(line_name, size, job.rank, now);
        woken := woken + next.woken;
        first_woken := least(first_woken, next.first_woken);
        -- The snapshot of a user's transaction may be too old to show the jobs in line.
        IF current_setting('transaction_isolation') <> 'read committed' THEN
            INSERT INTO treadle.rechecks (gate) VALUES (line_name);
        END IF;
    END LOOP;
END $$;

-- A job's lead of a line, with the `size` and `key_rank` for `wake_line` when it ends.
CREATE TYPE treadle.lead AS (line text, seq bigint, size integer, key_rank float8);

-- Ends the leads and wakes the jobs that are next, as `pass_leads` does for one job. The transaction must be READ
-- COMMITTED. It wakes the lines as one set, and leaves to `wake_line` those that have another leader, or whose next job
-- is locked or must also join a fair line.
CREATE FUNCTION treadle.pass_all_leads(leads treadle.lead[], now bigint, OUT woken integer, OUT first_woken float8[])
LANGUAGE plpgsql AS $$
DECLARE
    batch record;
    next record;
    size integer;
    followers tid[] := '{}';
    new_leaders tid[] := '{}';
    key_ranks float8[] := '{}';
    others treadle.lead[] := '{}';
    other treadle.lead;
BEGIN
    DELETE FROM treadle.leaders WHERE ctid = ANY (ARRAY(
        SELECT ended.ctid FROM unnest(leads) AS lead,
            LATERAL (SELECT ctid FROM treadle.leaders WHERE line = lead.line AND seq = lead.seq LIMIT 1) AS ended
    ));
    FOR batch IN
        SELECT lead.*, first.ctid AS address, first.priority, first.seq AS first_seq, CASE
            WHEN (keys -> 1 IS NULL OR coalesce(treadle.fair_line(lane, priority, keys) = lead.line, true)) AND (
                SELECT seq FROM treadle.leaders WHERE line = lead.line AND seq < first.seq ORDER BY seq DESC LIMIT 1
            ) IS NULL
            THEN ARRAY(
                SELECT ctid FROM treadle.live WHERE parked_on = lead.line AND lane = first.lane
                    AND (priority, rank, seq) >= (first.priority, first.rank, first.seq)
                ORDER BY priority, rank, seq LIMIT lead.size FOR UPDATE SKIP LOCKED
            ) END AS locked
        FROM (
            SELECT DISTINCT ON (line COLLATE "C") * FROM unnest(leads) WHERE treadle.is_line(line)
            ORDER BY line COLLATE "C", seq DESC
        ) AS lead, LATERAL (
            SELECT ctid, lane, priority, rank, seq, keys FROM treadle.live WHERE parked_on = lead.line
            ORDER BY lane, priority, rank, seq LIMIT 1
        ) AS first
    LOOP
        IF batch.locked[1] IS DISTINCT FROM batch.address THEN
            others := array_append(others, ROW(batch.line, batch.seq, batch.size, batch.key_rank)::treadle.lead);
            CONTINUE;
        END IF;
        size := cardinality(batch.locked);
        followers := followers || batch.locked[:size - 1];
        new_leaders := array_append(new_leaders, batch.locked[size]);
        key_ranks := array_append(key_ranks, batch.key_rank);
        first_woken := least(first_woken,
            ARRAY[batch.priority, CASE WHEN size = 1 THEN batch.key_rank ELSE 0 END, batch.first_seq]);
    END LOOP;
    woken := cardinality(followers) + cardinality(new_leaders);
    IF followers <> '{}' THEN
        UPDATE treadle.live SET parked_on = NULL WHERE ctid = ANY (followers);
    END IF;
    IF new_leaders <> '{}' THEN
        WITH unparked AS (
            UPDATE treadle.live SET parked_on = NULL, woken_from = woken_from || parked_on,
                rank = key_ranks[array_position(new_leaders, ctid)]
            WHERE ctid = ANY (new_leaders) RETURNING woken_from[cardinality(woken_from)], seq, id
        )
        INSERT INTO treadle.leaders TABLE unparked;
    END IF;
    FOREACH other IN ARRAY others LOOP
        next := treadle.wake_line(other.line, other.size, other.key_rank, now);
        woken := woken + next.woken;
        first_woken := least(first_woken, next.first_woken);
    END LOOP;
END $$;

-- Wakes a batch of the gates in `rechecks`, each once. Returns true if there are more.
CREATE FUNCTION treadle.recheck_gates(now bigint) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    names text[];
BEGIN
    PERFORM treadle.lock_gates();
    WITH batch AS (
        SELECT gate, array_agg(ctid) AS addresses, min(number) AS first
        FROM (SELECT ctid, * FROM treadle.rechecks ORDER BY number LIMIT 10000) AS oldest
        GROUP BY gate ORDER BY first LIMIT 1000
    ), gone AS (
        DELETE FROM treadle.rechecks WHERE ctid = ANY (ARRAY(SELECT unnest(addresses) FROM batch))
    )
    SELECT array_agg(gate ORDER BY first) INTO names FROM batch;
    PERFORM treadle.wake_gate(gate, now) FROM unnest(names) AS gate;
    RETURN (SELECT number FROM treadle.rechecks ORDER BY number LIMIT 1) IS NOT NULL;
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
