-- Storing new jobs. They come as a JSON list of runs, each of jobs that share a plan:
--
--   {"ids": [...], "args": [...], "task", "queue", "priority", "spec", "delay", "watched",
--    "keep": [completed, cancelled, failed]}
--
-- These are left out unless they are set: "custom" (true, for custom ids), "at", "expires", "max_size", "parent",
-- "keys", "lines", "needs", "dedupe": {"key", "frees", "replace", "max_wait"}.

-- All of a new job but its id, seq and arguments.
CREATE FUNCTION treadle.planned(run jsonb, now bigint) RETURNS treadle.live LANGUAGE plpgsql AS $$
DECLARE
    job treadle.live;
BEGIN
    job.task := run ->> 'task';
    job.queue := run ->> 'queue';
    job.lane := treadle.lane_of(job.queue, job.task);
    job.priority := (run ->> 'priority')::integer;
    job.spec := run ->> 'spec';
    job.watched := (run -> 'watched')::boolean;
    job.version := 1;
    job.attempt := 0;
    job.enqueued_at := now;
    job.run_at := coalesce((run ->> 'at')::bigint, now + (run ->> 'delay')::bigint);
    job.expires_at := job.run_at + (run ->> 'expires')::bigint;
    job.keep_completed := (run -> 'keep' ->> 0)::bigint;
    job.keep_cancelled := (run -> 'keep' ->> 1)::bigint;
    job.keep_failed := (run -> 'keep' ->> 2)::bigint;
    job.keys := run -> 'keys';
    job.lines := run -> 'lines';
    job.state := CASE WHEN run ? 'needs' THEN 'waiting' WHEN job.run_at <= now THEN 'ready' ELSE 'scheduled' END;
    IF run ? 'needs' THEN
        job.marked_at := now;
    END IF;
    IF run ? 'dedupe' THEN
        job.dedupe := run -> 'dedupe' ->> 'key';
        IF jsonb_typeof(run -> 'dedupe' -> 'frees') = 'string' THEN
            job.dedupe_frees := run -> 'dedupe' ->> 'frees';
        END IF;
    END IF;
    RETURN job;
END $$;

-- Waits for every rival, in one order so that two batches cannot deadlock. `WHERE false` locks and writes nothing.
CREATE FUNCTION treadle.take_turn(runs jsonb) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO treadle.bounded_queues
    SELECT DISTINCT run ->> 'queue' FROM jsonb_array_elements(runs) AS run WHERE run ? 'max_size' ORDER BY 1
    ON CONFLICT (queue) DO UPDATE SET queue = excluded.queue;
    INSERT INTO treadle.custom_ids
    SELECT DISTINCT jsonb_array_elements_text(run -> 'ids') FROM jsonb_array_elements(runs) AS run
    WHERE run ? 'custom' ORDER BY 1
    ON CONFLICT (id) DO UPDATE SET id = excluded.id WHERE false;
    INSERT INTO treadle.keys
    SELECT DISTINCT run -> 'dedupe' ->> 'key' FROM jsonb_array_elements(runs) AS run WHERE run ? 'dedupe' ORDER BY 1
    ON CONFLICT (key) DO UPDATE SET id = NULL WHERE false;
END $$;

-- Reads a job that may absorb a new one. If it could start, it is locked, so that it does not before the commit.
-- A running job is not, since that would hold up its worker.
CREATE FUNCTION treadle.hold_back(job_id text, now bigint) RETURNS treadle.live LANGUAGE plpgsql AS $$
DECLARE
    job treadle.live;
BEGIN
    SELECT * INTO job FROM treadle.stored WHERE id = job_id;
    IF job.state IN ('waiting', 'scheduled', 'ready', 'retrying') THEN
        -- A move of no jobs wakes the workers that passed it over.
        INSERT INTO treadle.moves VALUES (now, 0, job.queue, job.task, NULL, job.state);
        job := treadle.lock_job(job_id);
    END IF;
    RETURN job;
END $$;

CREATE FUNCTION treadle.merge_into(holder treadle.live, job treadle.live, dedupe jsonb, now bigint)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    due_state text;
BEGIN
    IF (dedupe ->> 'replace')::boolean THEN
        job.run_at := least(job.run_at, holder.enqueued_at + (dedupe ->> 'max_wait')::bigint);
        holder := treadle.with_args(holder, job.args);
    ELSIF job.run_at < holder.run_at THEN
        job.keys := holder.keys;
    ELSE
        RETURN;
    END IF;
    IF job.keys IS DISTINCT FROM holder.keys OR holder.parked_on = '' THEN
        holder := treadle.unpark(holder);
    END IF;
    holder.expires_at := holder.expires_at + (job.run_at - holder.run_at);
    holder.run_at := job.run_at;
    holder.keys := job.keys;
    due_state := CASE WHEN job.run_at <= now THEN 'ready' ELSE 'scheduled' END;
    IF holder.state IN ('ready', 'scheduled') AND holder.state <> due_state THEN
        holder := treadle.move_job(holder, due_state, now);
    END IF;
    PERFORM treadle.save_job(holder);
END $$;

-- The id of the job that absorbs the new one, by its id or its key, if any does.
CREATE FUNCTION treadle.absorb(job treadle.live, run jsonb, now bigint) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    other treadle.live := treadle.hold_back(job.id, now);
    holder_id text;
BEGIN
    IF other.task <> job.task THEN
        PERFORM treadle.refuse(format('The id %L belongs to a job of task %L.', job.id, other.task),
            json_build_array('taken', job.id, other.task));
    END IF;
    IF other.id IS NOT NULL OR job.dedupe IS NULL THEN
        RETURN other.id;
    END IF;
    SELECT id INTO holder_id FROM treadle.keys WHERE key = job.dedupe AND coalesce(until > now, true);
    IF holder_id IS NULL THEN
        RETURN NULL;
    END IF;
    other := treadle.hold_back(holder_id, now);
    IF other.dedupe IS DISTINCT FROM job.dedupe OR (other.id = run ->> 'parent' AND other.state = 'running') THEN
        RETURN NULL;
    END IF;
    IF other.dedupe_frees IS NOT NULL AND other.started_at IS NULL THEN
        PERFORM treadle.merge_into(other, job, run -> 'dedupe', now);
    END IF;
    RETURN other.id;
END $$;

-- `aliases` has, by id, the job that absorbed each one earlier in the batch.
CREATE FUNCTION treadle.store_needs(job_id text, wanted jsonb, aliases jsonb) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    ids text[] := ARRAY(SELECT coalesce(aliases ->> need, need) FROM jsonb_array_elements_text(wanted) AS need);
    missing text;
BEGIN
    -- Until the commit, the sweep cannot see the mark that tells it to keep these jobs.
    PERFORM pg_advisory_xact_lock_shared(treadle.lock_key('prune'));
    SELECT need INTO missing FROM unnest(ids) AS need
    WHERE (SELECT seq FROM treadle.stored WHERE id = need LIMIT 1) IS NULL LIMIT 1;
    IF FOUND THEN
        PERFORM treadle.refuse(format('There is no job %L.', missing), json_build_array('missing', missing));
    END IF;
    INSERT INTO treadle.payloads (id, needs) VALUES (job_id, to_json(ids));
END $$;

-- Fails if a job that was just stored has the id of one that started unseen: after a stricter transaction took its
-- snapshot, or since this call looked. The key of `live` cannot tell, and the two would jam each other's moves.
CREATE FUNCTION treadle.check_unique(ids text[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF current_setting('transaction_isolation') IN ('repeatable read', 'serializable') THEN
        -- A conflict with a row that the snapshot hides is a serialization failure.
        INSERT INTO treadle.running SELECT * FROM treadle.live WHERE id = ANY (ids) ON CONFLICT DO NOTHING;
        INSERT INTO treadle.history SELECT * FROM treadle.live WHERE id = ANY (ids) ON CONFLICT DO NOTHING;
        DELETE FROM treadle.running WHERE id = ANY (ids);
        DELETE FROM treadle.history WHERE id = ANY (ids);
    ELSIF EXISTS (SELECT FROM treadle.running WHERE id = ANY (ids))
        OR EXISTS (SELECT FROM treadle.history WHERE id = ANY (ids))
    THEN
        RAISE serialization_failure USING MESSAGE = 'Another transaction stored a job with the same id.';
    END IF;
END $$;

CREATE FUNCTION treadle.store_one(job treadle.live, run jsonb, aliases jsonb) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF run ? 'needs' THEN
        PERFORM treadle.store_needs(job.id, run -> 'needs', aliases);
    END IF;
    job := treadle.with_args(job, job.args);
    job.seq := nextval('treadle.seq');
    INSERT INTO treadle.live SELECT job.*;
    IF run ? 'custom' THEN
        PERFORM treadle.check_unique(ARRAY[job.id]);
    END IF;
    IF job.dedupe IS NOT NULL THEN
        UPDATE treadle.keys SET id = job.id,
            until = CASE WHEN job.dedupe_frees IS NULL THEN job.enqueued_at + (run -> 'dedupe' ->> 'frees')::bigint END
        WHERE key = job.dedupe;
    END IF;
    IF job.lines IS NOT NULL THEN
        PERFORM treadle.join_lines(job);
    END IF;
END $$;

-- Stores a run in one statement. False, with nothing written, if any of its jobs needs more than that.
CREATE FUNCTION treadle.store_set(job treadle.live, run jsonb) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    ids text[];
    texts text[];
    lowest text;
    highest text;
BEGIN
    IF run ?| '{dedupe, lines, needs}' THEN
        RETURN false;
    END IF;
    SELECT array_agg(id), min(id COLLATE "C"), max(id COLLATE "C"),
        ARRAY(SELECT jsonb_array_elements_text(run -> 'args'))
    INTO ids, lowest, highest, texts FROM (SELECT jsonb_array_elements_text(run -> 'ids') AS id) AS each;
    -- Random ids start with the time, so one look usually shows that none is stored.
    IF run ? 'custom' OR (SELECT id FROM treadle.stored WHERE id BETWEEN lowest AND highest LIMIT 1) IS NOT NULL THEN
        IF EXISTS (SELECT FROM treadle.stored WHERE id = ANY (ids)) THEN
            RETURN false;
        END IF;
    END IF;
    INSERT INTO treadle.live (seq, id, args, lane, version, enqueued_at, run_at, expires_at, keep_completed,
        keep_cancelled, keep_failed, priority, attempt, watched, state, queue, task, keys, spec)
    SELECT nextval('treadle.seq'), each.id, CASE WHEN NOT treadle.is_large(each.args) THEN each.args END, job.lane,
        job.version, job.enqueued_at, job.run_at, job.expires_at, job.keep_completed, job.keep_cancelled,
        job.keep_failed, job.priority, job.attempt, job.watched, job.state, job.queue, job.task, job.keys, job.spec
    FROM (SELECT unnest(ids) AS id, unnest(texts) AS args) AS each;
    IF run ? 'custom' THEN
        PERFORM treadle.check_unique(ids);
    END IF;
    IF pg_column_size(texts) > 1024 THEN
        INSERT INTO treadle.payloads (id, args)
        SELECT * FROM (SELECT unnest(ids), unnest(texts) AS args) AS each WHERE treadle.is_large(args);
    END IF;
    RETURN true;
END $$;

CREATE FUNCTION treadle.count_new(job treadle.live, added integer, max_size bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO treadle.moves VALUES (job.enqueued_at, added, job.queue, job.task, NULL, job.state);
    IF max_size IS NULL THEN
        RETURN;
    END IF;
    IF max_size < (
        SELECT sum(jobs) FROM treadle.tallies WHERE queue = job.queue AND NOT treadle.is_finished(state)
    ) THEN
        PERFORM treadle.refuse(format('Queue %L has no room: its max_size is %s unfinished jobs.', job.queue, max_size),
            json_build_array('full', job.queue, max_size));
    END IF;
END $$;

-- Returns [[position, id], ...]: each job that was absorbed, counted from 0, and the job that absorbed it.
-- No run has an id twice.
CREATE FUNCTION treadle.add_jobs(runs jsonb, now bigint) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    contested boolean := runs @? '$[*].custom' OR runs @? '$[*].dedupe' OR runs @? '$[*].max_size';
    has_needs boolean := runs @? '$[*].needs';
    run jsonb;
    job treadle.live;
    passed integer := 0;
    added integer;
    absorber text;
    absorbed json[] := '{}';
    aliases jsonb := '{}';
    unused_ids text[] := '{}';
    unused_keys text[] := '{}';
BEGIN
    IF contested THEN
        PERFORM treadle.take_turn(runs);
    END IF;
    FOR n IN 0 .. jsonb_array_length(runs) - 1 LOOP
        run := runs -> n;
        job := treadle.planned(run, now);
        added := jsonb_array_length(run -> 'ids');
        IF treadle.store_set(job, run) THEN
            passed := passed + added;
            IF aliases <> '{}' THEN
                aliases := aliases - treadle.texts(run -> 'ids');
            END IF;
        ELSE
            FOR job.id, job.args IN
                SELECT jsonb_array_elements_text(run -> 'ids'), jsonb_array_elements_text(run -> 'args')
            LOOP
                absorber := treadle.absorb(job, run, now);
                IF absorber IS NULL THEN
                    aliases := aliases - job.id;
                    PERFORM treadle.store_one(job, run, aliases);
                ELSE
                    added := added - 1;
                    absorbed := absorbed || json_build_array(passed, absorber);
                    IF absorber = job.id THEN
                        unused_keys := unused_keys || job.dedupe;
                    ELSE
                        unused_ids := unused_ids || job.id;
                        IF has_needs THEN
                            aliases := aliases || jsonb_build_object(job.id, absorber);
                        END IF;
                    END IF;
                END IF;
                passed := passed + 1;
            END LOOP;
        END IF;
        IF added > 0 THEN
            PERFORM treadle.count_new(job, added, (run ->> 'max_size')::bigint);
        END IF;
    END LOOP;
    IF contested AND cardinality(absorbed) > 0 THEN
        DELETE FROM treadle.keys WHERE key = ANY (unused_keys) AND id IS NULL;
        DELETE FROM treadle.custom_ids AS turn
        WHERE id = ANY (unused_ids) AND (SELECT seq FROM treadle.stored WHERE id = turn.id LIMIT 1) IS NULL;
    END IF;
    RETURN to_json(absorbed);
END $$;

-- Stores one small job that has a random id and uses no feature, at a fraction of the cost of `call_change`.
-- False, with nothing written, if the id is stored already.
CREATE FUNCTION treadle.add_plain(
    job_id text, args text, task text, queue text, priority integer, spec text, delay bigint,
    keep_completed bigint, keep_cancelled bigint, keep_failed bigint, now bigint
) RETURNS boolean LANGUAGE plpgsql
SET enable_seqscan = off SET plan_cache_mode = force_generic_plan SET lock_timeout = 2000 AS $$
DECLARE
    turn text := pg_advisory_xact_lock(treadle.lock_key('call:' || job_id));  -- copies take turns
    lane bigint := treadle.lane_of(queue, task);
    state text := CASE WHEN delay <= 0 THEN 'ready' ELSE 'scheduled' END;
BEGIN
    now := coalesce(now, treadle.clock());
    IF EXISTS (SELECT FROM treadle.stored WHERE id = job_id) THEN
        RETURN false;
    END IF;
    INSERT INTO treadle.live (seq, id, args, lane, version, enqueued_at, run_at, keep_completed, keep_cancelled,
        keep_failed, priority, attempt, watched, state, queue, task, spec)
    VALUES (nextval('treadle.seq'), job_id, args, lane, 1, now, now + delay, keep_completed, keep_cancelled,
        keep_failed, priority, 0, false, state, queue, task, spec);
    INSERT INTO treadle.moves VALUES (now, 1, queue, task, NULL, state);
    IF hashtext(job_id) & 1023 = 0 THEN  -- now and then, so that counting stays cheap while no worker sweeps
        PERFORM treadle.call_fold();
    END IF;
    RETURN true;
END $$;
