-- Recording how attempts ended.

-- Has the sweep delete the row of a dedupe key that a user's transaction frees. If that transaction deleted the row,
-- every producer of the key would wait for it. The note is an expired row, with the key as its `id`.
CREATE FUNCTION treadle.drop_key_later(job treadle.live, now bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO treadle.dedupe_keys (key, id, until) VALUES ('freed:' || gen_random_uuid(), job.dedupe, now);
END $$;

-- Records one outcome. If the job has a stop request, `obey` carries that out instead, and otherwise nothing is
-- written. Returns NULL if the outcome landed as written, or else [[id, token, the state that the job took under
-- this token or null]].
CREATE FUNCTION treadle.settle_job(outcome jsonb, obey boolean, now bigint) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    job_id text := outcome ->> 0;
    claim_token text := outcome ->> 1;
    new_state text := outcome ->> 2;
    new_result text := outcome ->> 3;
    new_errors text := outcome ->> 4;
    delay bigint := (outcome ->> 5)::bigint;
    refund boolean := (outcome ->> 6)::boolean;
    job treadle.live := treadle.lock_job(job_id);
BEGIN
    IF job.token IS DISTINCT FROM claim_token THEN
        RETURN jsonb_build_array(jsonb_build_array(job_id, claim_token, NULL));
    ELSIF job.state <> 'running' OR (job.request IS NOT NULL AND NOT obey) THEN
        RETURN jsonb_build_array(jsonb_build_array(job_id, claim_token, job.outcome));
    ELSIF job.request IS NOT NULL THEN
        job.outcome := CASE job.request WHEN 'fail' THEN 'failed' ELSE 'cancelled' END;
        job := treadle.move_job(job, job.outcome, now);
        IF job.request = 'remove' THEN
            job.followup_since := coalesce(job.followup_since, now);
        ELSE
            job.request := NULL;
        END IF;
        PERFORM treadle.save_job(job);
        RETURN jsonb_build_array(jsonb_build_array(job_id, claim_token, job.outcome));
    END IF;
    IF NOT obey AND job.dedupe IS NOT NULL AND job.dedupe_frees IS NOT NULL AND treadle.is_finished(new_state) THEN
        PERFORM treadle.drop_key_later(job, now);
        job.dedupe := NULL;
    END IF;
    job.outcome := new_state;
    job.result := new_result;
    job.errors := coalesce(new_errors, job.errors);
    job.attempt := job.attempt - coalesce(refund, false)::integer;
    job := treadle.move_job(job, job.outcome, now);
    IF job.state = 'waiting' THEN
        job.followup_since := coalesce(job.followup_since, now);
    ELSIF job.state IN ('retrying', 'scheduled') THEN
        job.run_at := now + delay;
    END IF;
    PERFORM treadle.save_job(job);
    RETURN NULL;
END $$;

-- Completes as one set the jobs that have no stop request, as `move_job` would, and returns the ids of the others.
-- `tokens` and `results` are objects by job id, since a join with lists would be quadratic in a plan made for an empty
-- table. A row whose xmax is set may be locked, so it is one of the others.
-- `returned` and `left_gates` are for `release_gates`.
CREATE FUNCTION treadle.complete_plain(
    tokens jsonb, results jsonb, now bigint, OUT others text[], OUT returned text[], OUT left_gates text[]
) LANGUAGE plpgsql AS $$
DECLARE
    ids text[] := ARRAY(SELECT jsonb_object_keys(tokens));
    done text[];
    has_ordered boolean;
    freed_keys text[];
    freed_by text[];
BEGIN
    WITH gone AS (
        DELETE FROM treadle.running
        WHERE id = ANY (ids) AND token = tokens ->> id AND xmax = '0' AND request IS NULL
        RETURNING seq, lane, version, enqueued_at, run_at, started_at, followup_since, claimed_version, keep_completed,
            keep_cancelled, keep_failed, priority, attempt, id, queue, task, token, keys, ordered_gates, spec, args,
            errors, permits, has_followup, dedupe, dedupe_frees
    ), kept AS (
        INSERT INTO treadle.history (seq, lane, version, enqueued_at, run_at, started_at, finished_at, prune_at,
            followup_since, claimed_version, keep_completed, keep_cancelled, keep_failed, priority, attempt,
            has_followup, id, state, queue, task, token, outcome, keys, ordered_gates, spec, args, errors, result,
            dedupe, dedupe_frees)
        SELECT seq, lane, version + 1, enqueued_at, run_at, started_at, now,
            CASE WHEN dedupe IS NULL OR dedupe_frees IS NOT NULL THEN treadle.kept_until(now, keep_completed)
                ELSE treadle.after_key_expiry(treadle.kept_until(now, keep_completed), dedupe, id) END,
            coalesce(followup_since, CASE WHEN has_followup THEN now END),
            claimed_version, keep_completed, keep_cancelled, keep_failed, priority, attempt, has_followup, id,
            'completed', queue, task, token, 'completed', keys, ordered_gates, spec, args, errors, results ->> id,
            CASE WHEN dedupe_frees IS NULL THEN dedupe END, dedupe_frees
        FROM gone
    ), counted AS (
        INSERT INTO treadle.moves
        SELECT now, count(*), queue, task, 'running', 'completed', sum(now - started_at) FROM gone GROUP BY queue, task
    )
    SELECT coalesce(array_agg(id), '{}'), bool_or(ordered_gates IS NOT NULL),
        CASE WHEN count(permits) > 0 THEN ARRAY(SELECT unnest(permits) FROM gone) END,
        array_agg(dedupe) FILTER (WHERE dedupe IS NOT NULL AND dedupe_frees IS NOT NULL),
        array_agg(id) FILTER (WHERE dedupe IS NOT NULL AND dedupe_frees IS NOT NULL)
    INTO done, has_ordered, returned, freed_keys, freed_by FROM gone;
    IF freed_keys IS NOT NULL THEN
        PERFORM treadle.drop_keys(freed_keys, freed_by);
    END IF;
    IF has_ordered THEN
        WITH gone AS (DELETE FROM treadle.ordered_gate_jobs WHERE id = ANY (done) RETURNING gate)
        SELECT array_agg(gate) INTO left_gates FROM gone;
    END IF;
    others := '{}';
    IF cardinality(done) < cardinality(ids) THEN
        others := ARRAY(SELECT unnest(ids) EXCEPT SELECT unnest(done) ORDER BY 1);
    END IF;
END $$;

-- Records an exchange's outcomes, and lists those that did not land, as `settle_job` does. Plain completions come as
-- `tokens` and `results`, and the rest as the list `others`. With `skip_locked`, the outcome of a job that another
-- transaction has locked is returned as "running", and otherwise this waits for the lock.
CREATE FUNCTION treadle.settle(tokens jsonb, results jsonb, others jsonb, skip_locked boolean, now bigint)
RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    overruled jsonb := '[]';
    job_id text;
    completed record;
BEGIN
    IF tokens <> '{}' THEN
        completed := treadle.complete_plain(tokens, results, now);
        FOREACH job_id IN ARRAY completed.others LOOP
            overruled := overruled || CASE WHEN skip_locked AND NOT treadle.try_lock_job(job_id)
                THEN jsonb_build_array(jsonb_build_array(job_id, tokens -> job_id, 'running'))
                ELSE coalesce(treadle.settle_job(
                    jsonb_build_array(job_id, tokens -> job_id, 'completed', results -> job_id), true, now), '[]') END;
        END LOOP;
    END IF;
    FOR n IN 0 .. jsonb_array_length(others) - 1 LOOP
        job_id := others -> n ->> 0;
        overruled := overruled || CASE WHEN skip_locked AND NOT treadle.try_lock_job(job_id)
            THEN jsonb_build_array(jsonb_build_array(job_id, others -> n -> 1, 'running'))
            ELSE coalesce(treadle.settle_job(others -> n, true, now), '[]') END;
    END LOOP;
    IF tokens <> '{}' THEN  -- last, since the locks of gates come after those of jobs
        IF completed.returned IS NOT NULL OR completed.left_gates IS NOT NULL THEN
            PERFORM treadle.release_gates(completed.returned, completed.left_gates, now);
        END IF;
    END IF;
    RETURN overruled;
END $$;
