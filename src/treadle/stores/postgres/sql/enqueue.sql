-- Storing new jobs. `add_jobs` is the general path, and `add_plain_job` the fast path for one plain job.
--
-- `add_jobs` takes a JSON list of groups. A group is a group of consecutive jobs that share a `JobTemplate`:
--
--   {"ids": [...], "args": [...], "task", "queue", "priority", "spec", "delay", "has_followup",
--    "keep": [completed, cancelled, failed]}
--
-- These are left out unless they are set: "custom_id" (true, for custom ids), "at", "expires", "max_size", "parent",
-- "keys", "ordered_gates", "needs", "dedupe": {"key", "frees", "replace", "max_wait"}.
--
-- A new job is absorbed, and not stored, if a stored job has its id or holds its dedupe key.

-- Returns the row that a group's jobs share: all of a new job but its id, seq and arguments.
CREATE FUNCTION treadle.job_from_template(job_group jsonb, now bigint) RETURNS treadle.live LANGUAGE plpgsql AS $$
DECLARE
    job treadle.live;
BEGIN
    job.task := job_group ->> 'task';
    job.queue := job_group ->> 'queue';
    job.lane := treadle.lane_of(job.queue, job.task);
    job.priority := (job_group ->> 'priority')::integer;
    job.spec := job_group ->> 'spec';
    job.has_followup := (job_group -> 'has_followup')::boolean;
    job.version := 1;
    job.attempt := 0;
    job.rank := 0;
    job.enqueued_at := now;
    job.run_at := coalesce((job_group ->> 'at')::bigint, now + (job_group ->> 'delay')::bigint);
    job.expires_at := job.run_at + (job_group ->> 'expires')::bigint;
    job.keep_completed := (job_group -> 'keep' ->> 0)::bigint;
    job.keep_cancelled := (job_group -> 'keep' ->> 1)::bigint;
    job.keep_failed := (job_group -> 'keep' ->> 2)::bigint;
    job.keys := job_group -> 'keys';
    job.ordered_gates := job_group -> 'ordered_gates';
    job.state := CASE WHEN job_group ? 'needs' THEN 'waiting' WHEN job.run_at <= now THEN 'ready' ELSE 'scheduled' END;
    IF job_group ? 'needs' THEN
        job.followup_since := now;
    END IF;
    IF job_group ? 'dedupe' THEN
        job.dedupe := job_group -> 'dedupe' ->> 'key';
        IF jsonb_typeof(job_group -> 'dedupe' -> 'frees') = 'string' THEN
            job.dedupe_frees := job_group -> 'dedupe' ->> 'frees';
        END IF;
    END IF;
    RETURN job;
END $$;

-- Locks the bounded queues, custom ids and dedupe keys of the groups, waiting for other producers that have them. The
-- order is fixed, so that two batches cannot deadlock. `DO UPDATE ... WHERE false` locks a row without writing it.
CREATE FUNCTION treadle.lock_contested(job_groups jsonb) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO treadle.bounded_queues
    SELECT DISTINCT job_group ->> 'queue' FROM jsonb_array_elements(job_groups) AS job_group
    WHERE job_group ? 'max_size' ORDER BY 1
    ON CONFLICT (queue) DO UPDATE SET queue = excluded.queue;
    INSERT INTO treadle.custom_ids
    SELECT DISTINCT jsonb_array_elements_text(job_group -> 'ids') FROM jsonb_array_elements(job_groups) AS job_group
    WHERE job_group ? 'custom_id' ORDER BY 1
    ON CONFLICT (id) DO UPDATE SET id = excluded.id WHERE false;
    INSERT INTO treadle.dedupe_keys
    SELECT DISTINCT job_group -> 'dedupe' ->> 'key' FROM jsonb_array_elements(job_groups) AS job_group
    WHERE job_group ? 'dedupe' ORDER BY 1
    ON CONFLICT (key) DO UPDATE SET id = NULL WHERE false;
END $$;

-- Reads a job that may absorb a new one. If that job could start, this locks it, so that it does not start before the
-- producer commits. A running job is not locked, since that would hold up its worker.
CREATE FUNCTION treadle.read_absorber(job_id text, now bigint) RETURNS treadle.live LANGUAGE plpgsql AS $$
DECLARE
    job treadle.live;
BEGIN
    SELECT * INTO job FROM treadle.stored WHERE id = job_id;
    IF job.state IN ('waiting', 'scheduled', 'ready', 'retrying') THEN
        -- Workers skip the job while it is locked. This move of no jobs notifies them at the commit.
        INSERT INTO treadle.moves VALUES (now, 0, job.queue, job.task, NULL, job.state);
        job := treadle.lock_job(job_id);
    END IF;
    RETURN job;
END $$;

-- Updates a job that has never started from the duplicate that it absorbs, as `Dedupe` in stores/types.py says.
CREATE FUNCTION treadle.merge_into(existing treadle.live, job treadle.live, dedupe jsonb, now bigint)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    is_extended boolean := existing.expires_at IS NOT NULL AND coalesce(job.expires_at > existing.expires_at, true);
    replaces boolean := (dedupe ->> 'replace')::boolean;
    due_state text;
BEGIN
    IF is_extended THEN
        existing.expires_at := job.expires_at;
        IF existing.parked_on = '' THEN  -- the clock has gone back since it was parked as expired
            existing := treadle.unpark(existing);
        END IF;
    END IF;
    IF existing.dedupe_frees IS NULL OR (NOT replaces AND job.run_at >= existing.run_at) THEN
        IF is_extended THEN
            PERFORM treadle.save_job(existing);
        END IF;
        RETURN;
    ELSIF replaces THEN
        job.run_at := least(job.run_at, existing.enqueued_at + (dedupe ->> 'max_wait')::bigint);
        existing := treadle.with_args(existing, job.args);
        IF job.ordered_gates IS DISTINCT FROM existing.ordered_gates THEN
            existing := treadle.unpark(existing);
            PERFORM treadle.leave_ordered_gates(existing.id, existing.ordered_gates, false);
            existing.ordered_gates := job.ordered_gates;
            PERFORM treadle.join_ordered_gates(existing);
        END IF;
    ELSE
        job.keys := existing.keys;
    END IF;
    IF job.keys IS DISTINCT FROM existing.keys THEN
        existing := treadle.unpark(existing);
    END IF;
    existing.run_at := job.run_at;
    existing.keys := job.keys;
    due_state := CASE WHEN job.run_at <= now THEN 'ready' ELSE 'scheduled' END;
    IF existing.state IN ('ready', 'scheduled') AND existing.state <> due_state THEN
        existing := treadle.move_job(existing, due_state, now);
    END IF;
    PERFORM treadle.save_job(existing);
END $$;

-- Has a stored job absorb the new one, by its id or its dedupe key. Returns the id of that job, or NULL for none.
CREATE FUNCTION treadle.absorb(job treadle.live, job_group jsonb, now bigint) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    other treadle.live := treadle.read_absorber(job.id, now);
    key_owner text;
BEGIN
    IF other.task <> job.task THEN
        PERFORM treadle.refuse(format('The id %L belongs to a job of task %L.', job.id, other.task),
            json_build_array('taken', job.id, other.task));
    END IF;
    IF other.id IS NOT NULL OR job.dedupe IS NULL THEN
        RETURN other.id;
    END IF;
    SELECT id INTO key_owner FROM treadle.dedupe_keys WHERE key = job.dedupe AND coalesce(until > now, true);
    IF key_owner IS NULL THEN
        RETURN NULL;
    END IF;
    other := treadle.read_absorber(key_owner, now);
    IF other.dedupe IS DISTINCT FROM job.dedupe OR (other.id = job_group ->> 'parent' AND other.state = 'running') THEN
        RETURN NULL;
    END IF;
    -- A job that is bound to end and free its key would take the new one with it.
    IF other.expires_at <= now OR other.request <> 'fail' OR (other.request = 'fail' AND other.dedupe_frees IS NOT NULL)
    THEN
        RETURN NULL;
    END IF;
    IF (job_group -> 'dedupe' ->> 'replace')::boolean AND job.lane <> other.lane
        AND job.ordered_gates IS DISTINCT FROM other.ordered_gates
    THEN
        RETURN NULL;
    END IF;
    IF other.started_at IS NULL THEN
        PERFORM treadle.merge_into(other, job, job_group -> 'dedupe', now);
    END IF;
    RETURN other.id;
END $$;

-- Stores a job's dependencies, and refuses one that does not exist. `aliases` is {id: the job that absorbed it}, for
-- the jobs earlier in the batch.
CREATE FUNCTION treadle.store_needs(job_id text, wanted jsonb, aliases jsonb) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    ids text[] := ARRAY(SELECT coalesce(aliases ->> need, need) FROM jsonb_array_elements_text(wanted) AS need);
    missing text;
BEGIN
    -- Hold off pruning: until the commit, a sweep cannot see that the new job needs these dependencies kept.
    PERFORM pg_advisory_xact_lock_shared(treadle.lock_key('prune'));
    SELECT need INTO missing FROM unnest(ids) AS need
    WHERE (SELECT seq FROM treadle.stored WHERE id = need LIMIT 1) IS NULL LIMIT 1;
    IF FOUND THEN
        PERFORM treadle.refuse(format('There is no job %L.', missing), json_build_array('missing', missing));
    END IF;
    INSERT INTO treadle.payloads (id, needs) VALUES (job_id, to_json(ids));
END $$;

-- Fails if a job that was just stored has the id of a running or finished one. The earlier check can miss such a job:
-- it may be newer than the snapshot, or have moved between tables since. The primary key of `live` does not cover those
-- tables, and two jobs with one id could never both finish.
CREATE FUNCTION treadle.check_unique(ids text[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF treadle.has_one_snapshot() THEN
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

-- Stores one job that was not absorbed, with its dependencies, dedupe key and ordered gates.
CREATE FUNCTION treadle.store_job(job treadle.live, job_group jsonb, aliases jsonb) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF job_group ? 'needs' THEN
        PERFORM treadle.store_needs(job.id, job_group -> 'needs', aliases);
    END IF;
    job := treadle.with_args(job, job.args);
    job.seq := nextval('treadle.seq');
    IF job.ordered_gates IS NOT NULL THEN
        PERFORM treadle.join_ordered_gates(job);
    END IF;
    job := treadle.line_up(job);
    INSERT INTO treadle.live SELECT job.*;
    IF job_group ? 'custom_id' THEN
        PERFORM treadle.check_unique(ARRAY[job.id]);
    END IF;
    IF job.dedupe IS NOT NULL THEN
        UPDATE treadle.dedupe_keys SET id = job.id,
            until = CASE WHEN job.dedupe_frees IS NULL
                THEN job.enqueued_at + (job_group -> 'dedupe' ->> 'frees')::bigint END
        WHERE key = job.dedupe;
    END IF;
END $$;

-- Stores a whole group in one statement. Returns false, with nothing written, if the group has a key that this function
-- is not known to handle, or if one of its ids is stored already.
CREATE FUNCTION treadle.store_set(job treadle.live, job_group jsonb) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    ids text[];
    all_args text[];
    lowest text;
    highest text;
    line text;
BEGIN
    IF job_group - '{${SET_INSERT_KEYS}}'::text[] <> '{}' THEN
        RETURN false;
    END IF;
    SELECT array_agg(id), min(id COLLATE "C"), max(id COLLATE "C"),
        ARRAY(SELECT jsonb_array_elements_text(job_group -> 'args'))
    INTO ids, lowest, highest, all_args FROM (SELECT jsonb_array_elements_text(job_group -> 'ids') AS id) AS each;
    -- Random ids start with the time, so one look usually shows that none is stored.
    IF job_group ? 'custom_id'
        OR (SELECT id FROM treadle.stored WHERE id BETWEEN lowest AND highest LIMIT 1) IS NOT NULL
    THEN
        IF EXISTS (SELECT FROM treadle.stored WHERE id = ANY (ids)) THEN
            RETURN false;
        END IF;
    END IF;
    IF job.keys IS NOT NULL AND job.state = 'ready' THEN  -- the first job joins its lines, and the rest stand behind it
        job.id := ids[1];
        job.seq := nextval('treadle.seq');
        job := treadle.join_lines(job, false);
        line := treadle.key_line(job.lane, job.priority, job.keys);
    END IF;
    INSERT INTO treadle.live (seq, parked_on, woken_from, id, args, lane, version, enqueued_at, run_at, expires_at,
        keep_completed, keep_cancelled, keep_failed, priority, attempt, has_followup, state, queue, task, keys, spec)
    SELECT CASE WHEN each.id = job.id THEN job.seq ELSE nextval('treadle.seq') END,
        CASE WHEN each.id = job.id THEN job.parked_on ELSE line END, CASE WHEN each.id = job.id THEN job.woken_from END,
        each.id, CASE WHEN NOT treadle.is_large(each.args) THEN each.args END, job.lane,
        job.version, job.enqueued_at, job.run_at, job.expires_at, job.keep_completed, job.keep_cancelled,
        job.keep_failed, job.priority, job.attempt, job.has_followup, job.state, job.queue, job.task, job.keys, job.spec
    FROM (SELECT unnest(ids) AS id, unnest(all_args) AS args) AS each;
    IF job_group ? 'custom_id' THEN
        PERFORM treadle.check_unique(ids);
    END IF;
    IF pg_column_size(all_args) > ${LARGE_ARGS_BYTES} THEN
        INSERT INTO treadle.payloads (id, args)
        SELECT * FROM (SELECT unnest(ids), unnest(all_args) AS args) AS each WHERE treadle.is_large(args);
    END IF;
    RETURN true;
END $$;

-- Counts new jobs, with one move for each lane and state.
CREATE FUNCTION treadle.count_new(added treadle.moves[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF cardinality(added) = 1 THEN
        INSERT INTO treadle.moves SELECT (added[1]).*;
    ELSIF cardinality(added) > 1 THEN
        INSERT INTO treadle.moves
        SELECT at, sum(jobs), queue, task, NULL, state FROM unnest(added) GROUP BY at, queue, task, state;
    END IF;
END $$;

-- Refuses the call if the jobs that it has counted take a queue past `max_size`.
CREATE FUNCTION treadle.check_room(in_queue text, max_size bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF max_size < (
        SELECT sum(jobs) FROM treadle.current_counts WHERE queue = in_queue AND NOT treadle.is_finished(state)
    ) THEN
        PERFORM treadle.refuse(format('Queue %L has no room: its max_size is %s unfinished jobs.', in_queue, max_size),
            json_build_array('full', in_queue, max_size));
    END IF;
END $$;

-- Stores the groups, none of which may have an id twice. Returns [[index, id], ...]: for each absorbed job, its index
-- in the batch from 0, and the job that absorbed it.
CREATE FUNCTION treadle.add_jobs(job_groups jsonb, now bigint) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    contested boolean := job_groups @? '$[*].custom_id' OR job_groups @? '$[*].dedupe' OR job_groups @? '$[*].max_size';
    has_needs boolean := job_groups @? '$[*].needs';
    job_group jsonb;
    job treadle.live;
    job_index integer := 0;
    added integer;
    uncounted treadle.moves[] := '{}';
    absorber text;
    absorbed json[] := '{}';
    aliases jsonb := '{}';
    unused_ids text[] := '{}';
    unused_keys text[] := '{}';
BEGIN
    IF contested THEN
        PERFORM treadle.lock_contested(job_groups);
    END IF;
    FOR n IN 0 .. jsonb_array_length(job_groups) - 1 LOOP
        job_group := job_groups -> n;
        job := treadle.job_from_template(job_group, now);
        added := jsonb_array_length(job_group -> 'ids');
        IF treadle.store_set(job, job_group) THEN
            job_index := job_index + added;
            IF aliases <> '{}' THEN
                aliases := aliases - treadle.text_array(job_group -> 'ids');
            END IF;
        ELSE
            FOR job.id, job.args IN
                SELECT jsonb_array_elements_text(job_group -> 'ids'), jsonb_array_elements_text(job_group -> 'args')
            LOOP
                absorber := treadle.absorb(job, job_group, now);
                IF absorber IS NULL THEN
                    aliases := aliases - job.id;
                    PERFORM treadle.store_job(job, job_group, aliases);
                ELSE
                    added := added - 1;
                    absorbed := absorbed || json_build_array(job_index, absorber);
                    IF absorber = job.id THEN
                        unused_keys := unused_keys || job.dedupe;
                    ELSE
                        unused_ids := unused_ids || job.id;
                        IF has_needs THEN
                            aliases := aliases || jsonb_build_object(job.id, absorber);
                        END IF;
                    END IF;
                END IF;
                job_index := job_index + 1;
            END LOOP;
        END IF;
        IF added > 0 THEN
            uncounted := uncounted || ROW(now, added, job.queue, job.task, NULL, job.state, 0)::treadle.moves;
            IF job_group ? 'max_size' THEN
                PERFORM treadle.count_new(uncounted);
                uncounted := '{}';
                PERFORM treadle.check_room(job.queue, (job_group ->> 'max_size')::bigint);
            END IF;
        END IF;
    END LOOP;
    PERFORM treadle.count_new(uncounted);
    -- Delete the rows that `lock_contested` made for jobs that were then absorbed.
    IF contested AND cardinality(absorbed) > 0 THEN
        DELETE FROM treadle.dedupe_keys WHERE key = ANY (unused_keys) AND id IS NULL;
        DELETE FROM treadle.custom_ids AS locked
        WHERE id = ANY (unused_ids) AND (SELECT seq FROM treadle.stored WHERE id = locked.id LIMIT 1) IS NULL;
    END IF;
    RETURN to_json(absorbed);
END $$;

-- Stores one plain job with small arguments and a random id, at a fraction of the cost of `entry_change`. Returns
-- false, with nothing written, if the id is stored already. In place of `write_refusal`, it also returns false if there
-- is any seal, or if the store's oldest release is not the one that the client expects.
CREATE FUNCTION treadle.add_plain_job(
    expected_oldest text, job_id text, args text, lane bigint, task text, queue text, priority integer, spec text,
    delay bigint, keep_completed bigint, keep_cancelled bigint, keep_failed bigint, now bigint
) RETURNS boolean LANGUAGE plpgsql
SET enable_seqscan = off SET plan_cache_mode = force_generic_plan SET lock_timeout = ${LOCK_TIMEOUT_MS} AS $$
DECLARE
    -- The write lock, and one with which a resend waits for the first copy. An assignment skips the executor.
    locked boolean := pg_advisory_xact_lock_shared(treadle.lock_key('write')) IS NOT NULL
        AND pg_advisory_xact_lock(treadle.lock_key('call:' || job_id)) IS NOT NULL;
    state text := CASE WHEN delay <= 0 THEN 'ready' ELSE 'scheduled' END;
BEGIN
    now := coalesce(now, treadle.clock());
    IF EXISTS (
        SELECT FROM treadle.stored WHERE id = job_id
        UNION ALL
        SELECT FROM treadle.meta WHERE treadle_format > 0 AND (seal IS NOT NULL OR oldest_release <> expected_oldest)
    ) THEN
        RETURN false;
    END IF;
    INSERT INTO treadle.live (seq, id, args, lane, version, enqueued_at, run_at, keep_completed, keep_cancelled,
        keep_failed, priority, attempt, has_followup, state, queue, task, spec)
    VALUES (nextval('treadle.seq'), job_id, args, lane, 1, now, now + delay, keep_completed, keep_cancelled,
        keep_failed, priority, 0, false, state, queue, task, spec);
    INSERT INTO treadle.moves VALUES (now, 1, queue, task, NULL, state);
    IF hashtext(job_id) & 1023 = 0 THEN  -- one call in 1024, so that counting stays cheap while no worker sweeps
        PERFORM treadle.entry_fold();
    END IF;
    RETURN true;
END $$;
