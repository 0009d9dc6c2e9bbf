-- One job's change of state: `lock_job`, `release` on the way out of a state, `admit` on the way in, `save_job`.

-- A row of NULLs if there is no such job.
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

CREATE FUNCTION treadle.save_job(job treadle.live) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    job.version := job.version + 1;
    PERFORM treadle.drop_row(job.id);
    IF treadle.is_finished(job.state) THEN
        INSERT INTO treadle.history SELECT job.*;
    ELSIF job.state = 'running' THEN
        INSERT INTO treadle.running SELECT job.*;
    ELSE
        INSERT INTO treadle.live SELECT job.*;
    END IF;
END $$;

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

CREATE FUNCTION treadle.unpark(job treadle.live) RETURNS treadle.live LANGUAGE plpgsql AS $$
BEGIN
    IF job.scouting IS NOT NULL THEN
        INSERT INTO treadle.wakeups (gate) SELECT unnest(job.scouting);
    END IF;
    job.parked_on := NULL;
    job.scouting := NULL;
    RETURN job;
END $$;

-- Gives up what the job has by being in its state: its holder and permits, or its place at a gate.
CREATE FUNCTION treadle.release(job treadle.live) RETURNS treadle.live LANGUAGE plpgsql AS $$
BEGIN
    IF job.permits IS NOT NULL THEN
        INSERT INTO treadle.wakeups (gate, permits) SELECT unnest(job.permits), 1;
    END IF;
    job.holder := NULL;
    job.permits := NULL;
    RETURN treadle.unpark(job);
END $$;

-- The caller clears the job's `dedupe`, which is what frees the key. So a row that a producer has locked can stay.
CREATE FUNCTION treadle.drop_key(job treadle.live) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM treadle.keys
    WHERE key = (SELECT key FROM treadle.keys WHERE key = job.dedupe AND id = job.id FOR UPDATE SKIP LOCKED);
END $$;

CREATE FUNCTION treadle.join_lines(job treadle.live) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    back bigint := nextval('treadle.seq');  -- one for all its lines, or two jobs could each be ahead of the other
BEGIN
    INSERT INTO treadle.lines SELECT job.id, line ->> 0, back FROM jsonb_array_elements(job.lines) AS line
    ON CONFLICT DO NOTHING;
END $$;

CREATE FUNCTION treadle.leave_lines(job_id text, lines jsonb, failed boolean) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    WITH gone AS (
        DELETE FROM treadle.lines AS line WHERE id = job_id AND (NOT failed OR gate IN (
            SELECT each ->> 0 FROM jsonb_array_elements(leave_lines.lines) AS each WHERE (each -> 1)::boolean
        ))
        RETURNING gate
    )
    INSERT INTO treadle.wakeups (gate) SELECT gate FROM gone;
END $$;

CREATE FUNCTION treadle.kept_until(finished_at bigint, keep bigint) RETURNS bigint LANGUAGE sql IMMUTABLE AS $$
    SELECT finished_at + CASE WHEN keep < 60000000 THEN 60000000 ELSE keep END
$$;

-- When a job may be pruned. That covers a key it holds, so pruning never has to pass it over.
CREATE FUNCTION treadle.prune_time(job treadle.live) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    due bigint := treadle.kept_until(job.finished_at, CASE job.state
        WHEN 'completed' THEN job.keep_completed WHEN 'cancelled' THEN job.keep_cancelled ELSE job.keep_failed END);
BEGIN
    IF due IS NULL OR job.dedupe IS NULL THEN
        RETURN due;
    END IF;
    RETURN greatest(due, (SELECT until FROM treadle.keys WHERE key = job.dedupe AND id = job.id));
END $$;

CREATE FUNCTION treadle.admit(job treadle.live, new_state text, now bigint) RETURNS treadle.live LANGUAGE plpgsql AS $$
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
            PERFORM treadle.drop_key(job);
            job.dedupe := NULL;
        END IF;
        IF job.lines IS NOT NULL THEN
            PERFORM treadle.leave_lines(job.id, job.lines, new_state = 'failed');
        END IF;
        IF job.watched THEN
            job.marked_at := coalesce(job.marked_at, now);
        END IF;
        job.prune_at := treadle.prune_time(job);
    ELSIF treadle.is_finished(old_state) THEN
        job.finished_at := NULL;
        job.prune_at := NULL;
        IF job.lines IS NOT NULL THEN
            PERFORM treadle.join_lines(job);
        END IF;
    END IF;
    RETURN job;
END $$;

-- Changes the state of a locked job, which the caller then saves.
CREATE FUNCTION treadle.move_job(job treadle.live, new_state text, now bigint) RETURNS treadle.live LANGUAGE sql AS $$
    SELECT treadle.admit(treadle.release(job), new_state, now)
$$;

-- Deletes what belonged to jobs whose rows are gone.
CREATE FUNCTION treadle.erase(ids text[], seqs bigint[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM treadle.payloads WHERE id = ANY (ids);
    DELETE FROM treadle.progress WHERE seq = ANY (seqs);
    DELETE FROM treadle.records WHERE scope = ANY (ARRAY(SELECT 'job:' || unnest(ids)));
    DELETE FROM treadle.custom_ids
    WHERE id = ANY (ARRAY(SELECT id FROM treadle.custom_ids WHERE id = ANY (ids) FOR UPDATE SKIP LOCKED));
    WITH gone AS (DELETE FROM treadle.lines WHERE id = ANY (ids) RETURNING gate)
    INSERT INTO treadle.wakeups (gate) SELECT DISTINCT gate FROM gone;
END $$;

CREATE FUNCTION treadle.delete_job(job treadle.live, now bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    job := treadle.release(job);
    IF job.dedupe IS NOT NULL THEN
        PERFORM treadle.drop_key(job);
    END IF;
    INSERT INTO treadle.moves VALUES (now, 1, job.queue, job.task, job.state, NULL);
    PERFORM treadle.drop_row(job.id);
    PERFORM treadle.erase(ARRAY[job.id], ARRAY[job.seq]);
END $$;
