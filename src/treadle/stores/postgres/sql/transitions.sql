-- One job's change of state: `lock_job`, then `move_job` (`leave_state` and `enter_state`), then `save_job`.
--
-- A function here that returns a job has changed only that value, and the job's row waits for `save_job`.

-- Locks and returns a job, in whichever table it is. Returns a row of NULLs if there is no such job.
CREATE FUNCTION treadle.lock_job(job_id text) RETURNS treadle.live LANGUAGE plpgsql AS $$
DECLARE
    job treadle.live;
BEGIN
    LOOP  -- its row may be replaced while this waits for it
        SELECT * INTO job FROM treadle.live WHERE id = job_id FOR UPDATE;
        EXIT WHEN FOUND;
        SELECT * INTO job FROM treadle.running WHERE id = job_id FOR UPDATE;
        EXIT WHEN FOUND;
        SELECT * INTO job FROM treadle.history WHERE id = job_id FOR UPDATE;
        EXIT WHEN FOUND OR NOT EXISTS (SELECT FROM treadle.stored WHERE id = job_id);
    END LOOP;
    RETURN job;
END $$;

-- Locks a job if it is there. Returns false, and does not wait, if another transaction has it locked.
CREATE FUNCTION treadle.try_lock_job(job_id text) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN EXISTS (SELECT FROM treadle.running WHERE id = job_id FOR UPDATE SKIP LOCKED)
        OR EXISTS (SELECT FROM treadle.history WHERE id = job_id FOR UPDATE SKIP LOCKED)
        OR EXISTS (SELECT FROM treadle.live WHERE id = job_id FOR UPDATE SKIP LOCKED)
        OR NOT EXISTS (SELECT FROM treadle.stored WHERE id = job_id);
END $$;

-- Deletes a job's row, in whichever table it is.
CREATE FUNCTION treadle.drop_row(job_id text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM treadle.live WHERE id = job_id;
    IF NOT FOUND THEN
        DELETE FROM treadle.running WHERE id = job_id;
    END IF;
    IF NOT FOUND THEN
        DELETE FROM treadle.history WHERE id = job_id;
    END IF;
END $$;

-- Adds a job's row to the table for its state.
CREATE FUNCTION treadle.insert_row(job treadle.live) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF treadle.is_finished(job.state) THEN
        INSERT INTO treadle.history SELECT job.*;
    ELSIF job.state = 'running' THEN
        INSERT INTO treadle.running SELECT job.*;
    ELSE
        INSERT INTO treadle.live SELECT job.*;
        IF job.state = 'ready' THEN
            PERFORM treadle.lower_floor(job.queue, job.seq);
        END IF;
    END IF;
END $$;

-- Writes a locked job, with its next version.
CREATE FUNCTION treadle.save_job(job treadle.live) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    job.version := job.version + 1;
    IF job.state = 'ready' THEN
        job := treadle.line_up(job);
    END IF;
    PERFORM treadle.drop_row(job.id), treadle.insert_row(job);
END $$;

-- Returns the job with new arguments. Large ones are written to `payloads`.
CREATE FUNCTION treadle.with_args(job treadle.live, new_args text) RETURNS treadle.live LANGUAGE plpgsql AS $$
BEGIN
    IF treadle.is_large(new_args) THEN
        INSERT INTO treadle.payloads (id, args) VALUES (job.id, new_args)
        ON CONFLICT (id) DO UPDATE SET args = new_args;
        new_args := NULL;
    ELSIF job.args IS NULL THEN
        UPDATE treadle.payloads SET args = NULL WHERE id = job.id;
    END IF;
    job.args := new_args;
    RETURN job;
END $$;

-- Returns the job unparked. Any gate that woke it, or line that it leads, is told to wake another job.
CREATE FUNCTION treadle.unpark(job treadle.live) RETURNS treadle.live LANGUAGE plpgsql AS $$
BEGIN
    IF job.keys IS NOT NULL AND num_nonnulls(job.parked_on, job.woken_from) > 0 THEN  -- it may have gates reserved
        INSERT INTO treadle.wakeups (gate) SELECT unnest(names) FROM treadle.cost_gates_of(job.keys) AS names
        WHERE job.woken_from IS NOT NULL OR job.parked_on = ANY (names);
    END IF;
    IF job.woken_from IS NOT NULL THEN
        INSERT INTO treadle.wakeups (gate) SELECT unnest(job.woken_from);
        DELETE FROM treadle.leaders WHERE line = ANY (job.woken_from) AND seq = job.seq;
    END IF;
    job.rank := 0;
    job.parked_on := NULL;
    job.woken_from := NULL;
    RETURN job;
END $$;

-- Gives up what the job has by being in its state: its holder and permits, or its place at a gate.
CREATE FUNCTION treadle.leave_state(job treadle.live) RETURNS treadle.live LANGUAGE plpgsql AS $$
BEGIN
    IF job.permits IS NOT NULL THEN
        INSERT INTO treadle.wakeups (gate, permits) SELECT unnest(job.permits), 1;
    END IF;
    job.holder := NULL;
    job.permits := NULL;
    RETURN treadle.unpark(job);
END $$;

-- Deletes the row of each job's dedupe key, unless a producer has it locked. The row may safely stay, since what frees
-- the key is that the caller clears the job's `dedupe`.
CREATE FUNCTION treadle.drop_keys(keys text[], job_ids text[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM treadle.dedupe_keys WHERE ctid = ANY (ARRAY(
        SELECT held.ctid FROM (SELECT unnest(keys) AS key, unnest(job_ids) AS id) AS job, LATERAL (
            SELECT ctid FROM treadle.dedupe_keys WHERE key = job.key AND id = job.id FOR UPDATE SKIP LOCKED
        ) AS held
    ));
END $$;

-- Puts a job at the back of each of its ordered gates.
CREATE FUNCTION treadle.join_ordered_gates(job treadle.live) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    back bigint := nextval('treadle.seq');  -- the same at all its gates, or two jobs could each be ahead of the other
BEGIN
    INSERT INTO treadle.ordered_gate_jobs SELECT job.id, entry ->> 0, back
    FROM jsonb_array_elements(job.ordered_gates) AS entry
    ON CONFLICT DO NOTHING;
END $$;

-- Takes a finished job out of its ordered gates, and has them woken. A failed job leaves only those with skip_failed.
-- `gates` is [[gate, skip_failed], ...].
CREATE FUNCTION treadle.leave_ordered_gates(job_id text, gates jsonb, failed boolean)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    WITH gone AS (
        DELETE FROM treadle.ordered_gate_jobs AS entry WHERE id = job_id AND (NOT failed OR gate IN (
            SELECT each ->> 0 FROM jsonb_array_elements(gates) AS each WHERE (each -> 1)::boolean
        ))
        RETURNING gate
    )
    INSERT INTO treadle.wakeups (gate) SELECT gate FROM gone;
END $$;

-- Returns the job with these ordered gates, as `Fields.ordered_gates` describes. A job has one place in all that it
-- joins, so no two jobs wait for each other.
CREATE FUNCTION treadle.patch_ordered_gates(job treadle.live, gates jsonb)
RETURNS treadle.live LANGUAGE plpgsql AS $$
DECLARE
    wanted text[] := ARRAY(
        SELECT each ->> 0 FROM jsonb_array_elements(gates) AS each
        WHERE job.state NOT IN ('completed', 'cancelled') AND NOT (job.state = 'failed' AND (each -> 1)::boolean)
    );
    joined text[] := ARRAY(SELECT unnest(wanted) EXCEPT SELECT gate FROM treadle.ordered_gate_jobs WHERE id = job.id);
    own_place bigint := coalesce((SELECT max(place) FROM treadle.ordered_gate_jobs WHERE id = job.id), job.seq);
    gate_name text;
    front text;
    ahead bigint;
BEGIN
    -- Keep a started front ahead. One at place 0 is ahead of all but a running job already. A ready job whose place is
    -- not its seq may have started before it rejoined at the back, which does not count.
    FOREACH gate_name IN ARRAY joined LOOP
        front := treadle.ordered_gate_front(gate_name);
        IF EXISTS (
            SELECT FROM treadle.stored, treadle.ordered_gate_jobs AS entry
            WHERE stored.id = front AND entry.id = front AND gate = gate_name AND started_at IS NOT NULL
                AND place >= (job.state <> 'running')::integer AND (state <> 'ready' OR place = seq)
        ) THEN
            ahead := ${STARTED_PLACES} + nextval('treadle.seq');
            UPDATE treadle.ordered_gate_jobs SET place = ahead WHERE id = front;
        END IF;
    END LOOP;
    IF joined <> '{}' AND (job.state = 'running' OR own_place <= 0) THEN
        own_place := CASE job.state WHEN 'running' THEN ${STARTED_PLACES} + nextval('treadle.seq') ELSE job.seq END;
        joined := wanted;
    END IF;
    WITH gone AS (
        DELETE FROM treadle.ordered_gate_jobs WHERE id = job.id AND (gate <> ALL (wanted) OR gate = ANY (joined))
        RETURNING gate
    )
    INSERT INTO treadle.wakeups (gate) SELECT gate FROM gone;
    INSERT INTO treadle.ordered_gate_jobs SELECT job.id, unnest(joined), own_place ON CONFLICT DO NOTHING;
    job.ordered_gates := nullif(gates, '[]');
    RETURN job;
END $$;

-- Returns when a finished job's retention ends, or NULL for never.
CREATE FUNCTION treadle.kept_until(finished_at bigint, keep bigint) RETURNS bigint LANGUAGE sql IMMUTABLE AS $$
    SELECT finished_at + CASE WHEN keep < ${MIN_KEEP} THEN ${MIN_KEEP} ELSE keep END
$$;

-- Returns the later of `due` and the expiry of a job's dedupe key, or NULL if `due` is. A job is never pruned before
-- its key expires, so pruning need not look at keys.
CREATE FUNCTION treadle.after_key_expiry(due bigint, dedupe text, job_id text)
RETURNS bigint LANGUAGE plpgsql STABLE STRICT AS $$
BEGIN
    RETURN greatest(due, (SELECT until FROM treadle.dedupe_keys WHERE key = dedupe AND id = job_id));
END $$;

-- Returns when a finished job may be pruned.
CREATE FUNCTION treadle.prune_time(job treadle.live) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    due bigint := treadle.kept_until(job.finished_at, CASE job.state
        WHEN 'completed' THEN job.keep_completed WHEN 'cancelled' THEN job.keep_cancelled ELSE job.keep_failed END);
BEGIN
    RETURN coalesce(treadle.after_key_expiry(due, job.dedupe, job.id), due);
END $$;

-- Puts the job in a new state, counts the move, and applies the effects of finishing or of becoming unfinished.
CREATE FUNCTION treadle.enter_state(job treadle.live, new_state text, now bigint)
RETURNS treadle.live LANGUAGE plpgsql AS $$
DECLARE
    old_state text := job.state;
BEGIN
    job.state := new_state;
    INSERT INTO treadle.moves VALUES (now, 1, job.queue, job.task, old_state, new_state,
        CASE WHEN old_state = 'running' AND new_state = 'completed' THEN now - job.started_at ELSE 0 END);
    IF treadle.is_finished(new_state) THEN
        job.finished_at := now;
        job.expires_at := NULL;
        IF job.dedupe IS NOT NULL AND (new_state = 'cancelled' OR job.dedupe_frees IS NOT NULL) THEN
            PERFORM treadle.drop_keys(ARRAY[job.dedupe], ARRAY[job.id]);
            job.dedupe := NULL;
        END IF;
        IF job.ordered_gates IS NOT NULL THEN
            PERFORM treadle.leave_ordered_gates(job.id, job.ordered_gates, new_state = 'failed');
        END IF;
        IF job.has_followup THEN
            job.followup_since := coalesce(job.followup_since, now);
        END IF;
        job.prune_at := treadle.prune_time(job);
    ELSIF treadle.is_finished(old_state) THEN
        job.finished_at := NULL;
        job.prune_at := NULL;
        IF job.ordered_gates IS NOT NULL THEN
            PERFORM treadle.join_ordered_gates(job);
        END IF;
    END IF;
    RETURN job;
END $$;

-- Changes the state of a locked job, which the caller then saves.
CREATE FUNCTION treadle.move_job(job treadle.live, new_state text, now bigint) RETURNS treadle.live LANGUAGE sql AS $$
    SELECT treadle.enter_state(treadle.leave_state(job), new_state, now)
$$;

-- Deletes what belonged to jobs whose rows are gone.
CREATE FUNCTION treadle.delete_job_data(ids text[], seqs bigint[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM treadle.payloads WHERE id = ANY (ids);
    DELETE FROM treadle.progress WHERE seq = ANY (seqs);
    DELETE FROM treadle.records WHERE scope = ANY (ARRAY(SELECT '${JOB_SCOPE_PREFIX}' || unnest(ids)));
    DELETE FROM treadle.custom_ids
    WHERE id = ANY (ARRAY(SELECT id FROM treadle.custom_ids WHERE id = ANY (ids) FOR UPDATE SKIP LOCKED));
    WITH gone AS (DELETE FROM treadle.ordered_gate_jobs WHERE id = ANY (ids) RETURNING gate)
    INSERT INTO treadle.wakeups (gate) SELECT DISTINCT gate FROM gone;
END $$;

-- Deletes a locked job, and releases all that it holds.
CREATE FUNCTION treadle.delete_job(job treadle.live, now bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    job := treadle.leave_state(job);
    IF job.dedupe IS NOT NULL THEN
        PERFORM treadle.drop_keys(ARRAY[job.dedupe], ARRAY[job.id]);
    END IF;
    INSERT INTO treadle.moves VALUES (now, 1, job.queue, job.task, job.state, NULL);
    PERFORM treadle.drop_row(job.id);
    PERFORM treadle.delete_job_data(ARRAY[job.id], ARRAY[job.seq]);
END $$;
