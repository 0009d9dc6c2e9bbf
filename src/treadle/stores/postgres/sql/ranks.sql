-- Ranks, by which the keys of a fair rule take turns. `LimitRule` in stores/types.py defines them.
--
-- A job's stored rank is only a lower bound of its key's, so an enqueue computes none and a start changes no other job.
-- A claim that meets a job whose rank is behind its key's corrects that, and reads on.

-- Returns a job's key for a rule, or NULL if it has none.
CREATE FUNCTION treadle.key_for(keys jsonb, rule jsonb) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN keys -> 0 ->> 0 = rule ->> 'name' THEN keys -> 0 ->> 1  -- which costs less than the path
        ELSE jsonb_path_query_first(keys, 'strict $[*] ? (@[0] == $name)[1]', rule) #>> '{}' END
$$;

-- Returns the fair rule in a list of rules, or NULL.
CREATE FUNCTION treadle.fair_rule(rules jsonb) RETURNS jsonb LANGUAGE sql IMMUTABLE AS $$
    SELECT jsonb_path_query_first(rules, '$[*] ? (@.kind == "fair")')
$$;

-- Returns a row of `ranks` and its address, as `gate_row` does for a gate.
CREATE FUNCTION treadle.rank_row(rank_name text) RETURNS TABLE (address tid, rank float8) LANGUAGE sql STABLE AS $$
    SELECT ctid, rank FROM treadle.ranks WHERE name >= rank_name AND name <= rank_name ORDER BY name DESC LIMIT 1
$$;

-- Returns the rank of a fair key's gate, or the front of a fair rule.
CREATE FUNCTION treadle.rank_of(rank_name text) RETURNS float8 LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce((SELECT rank FROM treadle.rank_row(rank_name)), 0);
END $$;

-- Writes the rank of a fair key's gate, or the front of a fair rule.
CREATE FUNCTION treadle.save_rank(rank_name text, new_rank float8, forgotten_at bigint)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE treadle.ranks SET rank = new_rank, forget_at = forgotten_at
    WHERE ctid = (SELECT address FROM treadle.rank_row(rank_name));
    IF NOT FOUND THEN
        INSERT INTO treadle.ranks VALUES (rank_name, new_rank, forgotten_at);
    END IF;
END $$;

-- Returns when to forget a rank that is written now. It is rounded up, so that most updates leave its index alone.
CREATE FUNCTION treadle.rank_forgotten_at(now bigint) RETURNS bigint LANGUAGE sql IMMUTABLE AS $$
    SELECT (now / (60 * ${SECOND}) + 1) * 60 * ${SECOND} + ${FAIR_MEMORY}
$$;

-- Records a start of the fair key that has this gate and rank, and returns its new rank.
CREATE FUNCTION treadle.take_turn(fair jsonb, gate_name text, key_rank float8, now bigint)
RETURNS float8 LANGUAGE plpgsql AS $$
DECLARE
    front float8 := treadle.rank_of(fair ->> 'name');
    weight float8 := treadle.effective_rule(gate_name, fair) ->> 'max';
BEGIN
    IF key_rank > front THEN
        front := key_rank;
        PERFORM treadle.save_rank(fair ->> 'name', front, NULL);
    END IF;
    key_rank := front + 1 / weight;
    PERFORM treadle.save_rank(gate_name, key_rank, treadle.rank_forgotten_at(now));
    RETURN key_rank;
END $$;

-- Gives a locked job its key's rank, or parks it behind an earlier job of that key. Each gate that woke the job wakes
-- another, which may now be ahead. Returns the earliest place from which the claim must read again.
CREATE FUNCTION treadle.correct_rank(job treadle.live, key_rank float8, now bigint)
RETURNS float8[] LANGUAGE plpgsql AS $$
DECLARE
    gate_name text;
    earliest float8[] := ARRAY[job.priority, key_rank, job.seq];
BEGIN
    FOREACH gate_name IN ARRAY coalesce(job.woken_from, '{}') LOOP
        CONTINUE WHEN treadle.is_line(gate_name);
        job.woken_from := nullif(array_remove(job.woken_from, gate_name), '{}');
        earliest := least(earliest, treadle.wake_next_in_lane(gate_name, job.lane, job.queue, now));
    END LOOP;
    job.rank := key_rank;
    job := treadle.join_lines(job, true);
    UPDATE treadle.live SET (parked_on, woken_from, rank) = (job.parked_on, job.woken_from, job.rank) WHERE id = job.id;
    RETURN earliest;
END $$;

-- Has the ranks of a queue's jobs cleared, if a change to its LIMITS record has removed or replaced its fair rule.
CREATE FUNCTION treadle.note_fair_rule(record_name text, old text, new text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    old_rule jsonb := treadle.fair_rule(treadle.jsonb_or_string(old));
BEGIN
    IF old_rule IS NOT NULL AND old_rule -> 'name' IS DISTINCT FROM
        treadle.fair_rule(treadle.jsonb_or_string(new)) -> 'name'
    THEN
        INSERT INTO treadle.wakeups (gate) VALUES ('${STALE_RANKS_PREFIX}' || record_name);
    END IF;
END $$;

-- Sets the ranks of a batch of a queue's jobs back to 0. `wakeup` is the name that `note_fair_rule` made, and is woken
-- again while there is more to do.
CREATE FUNCTION treadle.clear_ranks(wakeup text, now bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    bound CONSTANT integer := 5000;
    in_queue text := substr(wakeup, length('${STALE_RANKS_PREFIX}queue:') + 1);
    batch tid[] := ARRAY(
        SELECT ctid FROM treadle.live WHERE rank > 0 AND queue = in_queue
        LIMIT bound FOR UPDATE SKIP LOCKED
    );
BEGIN
    UPDATE treadle.live SET rank = 0 WHERE ctid = ANY (batch);
    PERFORM treadle.notify_workers();  -- whose claims pass over these jobs until the commit
    IF cardinality(batch) = bound THEN
        PERFORM treadle.wake_at(wakeup, now);
    ELSIF EXISTS (SELECT FROM treadle.live WHERE rank > 0 AND queue = in_queue) THEN
        PERFORM treadle.wake_at(wakeup, treadle.after_lock_wait(now));
    END IF;
END $$;

-- Deletes up to `bound` ranks of keys that have had no start for FAIR_MEMORY, and returns how many. Their jobs'
-- ranks go back to 0, to stay lower bounds.
CREATE FUNCTION treadle.prune_ranks(now bigint, bound integer) RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    names text[] := ARRAY(SELECT name FROM treadle.ranks WHERE forget_at <= now ORDER BY forget_at LIMIT bound);
    busy text[];
    idle jsonb;  -- {gate: rank}
    highest float8;
    total integer;
BEGIN
    IF names = '{}' THEN
        RETURN 0;
    END IF;
    busy := treadle.lock_gates(names, false);
    WITH gone AS (
        DELETE FROM treadle.ranks WHERE name = ANY (names) AND name <> ALL (busy) AND (forget_at <= now) IS TRUE
        RETURNING name, rank
    )
    SELECT jsonb_object_agg(name, rank), max(rank), count(*) INTO idle, highest, total FROM gone;
    IF total > 0 THEN
        UPDATE treadle.live SET rank = 0 WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM treadle.live WHERE rank > 0 AND rank <= highest AND EXISTS (
                SELECT FROM jsonb_array_elements(keys) AS pair WHERE idle ? ((pair ->> 0) || '#' || (pair ->> 1))
            ) FOR UPDATE SKIP LOCKED
        ));
    END IF;
    RETURN total;
END $$;
