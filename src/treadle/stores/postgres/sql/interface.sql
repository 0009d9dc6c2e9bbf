-- The public SQL interface, for programs with no Python. docs/sql.md describes it.

-- Converts microseconds since the epoch to a timestamp.
CREATE FUNCTION treadle.to_time(micros bigint) RETURNS timestamptz LANGUAGE sql STABLE AS $$
    SELECT 'epoch'::timestamptz + micros * interval '1 microsecond'
$$;

-- Parses stored JSON. Python's JSON can hold NaN and NUL, which jsonb cannot, so such a value is returned as one string
-- and breaks no query.
CREATE FUNCTION treadle.jsonb_or_string(value text) RETURNS jsonb LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN value::jsonb;
EXCEPTION WHEN data_exception THEN
    RETURN to_jsonb(value);
END $$;

-- Returns a field of a job's spec, as `jsonb_or_string` would. If jsonb refuses the spec for a character in its `meta`,
-- the escapes are disguised while the field is cut out. Python's specs have no DEL character of their own.
CREATE FUNCTION treadle.spec_value(spec text, name text) RETURNS jsonb LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    disguise CONSTANT text := '\/' || chr(127);
BEGIN
    RETURN spec::jsonb -> name;
EXCEPTION WHEN data_exception THEN
    BEGIN
        RETURN treadle.jsonb_or_string(replace((replace(spec, '\u', disguise)::json -> name)::text, disguise, '\u'));
    EXCEPTION WHEN data_exception THEN
        RETURN NULL;
    END;
END $$;

-- Returns a field of a job's spec, as text.
CREATE FUNCTION treadle.spec_field(spec text, name text) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT treadle.spec_value(spec, name) #>> '{}'
$$;

-- Public: every job, with its JSON parsed and its times as timestamps.
CREATE VIEW treadle.jobs AS
SELECT id, task, queue, state, priority, attempt,
    least(coalesce(substring(treadle.spec_field(spec, 'attempts') FROM '^[0-9]+$'), '${DEFAULT_ATTEMPTS}')::numeric,
        2147483647)::integer AS attempts,
    treadle.jsonb_or_string(coalesce(args, treadle.large_args(id))) AS args,
    CASE WHEN NOT starts_with(result, '${UNSTORED}') THEN treadle.jsonb_or_string(result) END AS result,
    treadle.jsonb_or_string(coalesce(errors, '[]')) AS errors,
    treadle.to_time(enqueued_at) AS enqueued_at,
    treadle.to_time(run_at) AS run_at,
    treadle.to_time(started_at) AS started_at,
    treadle.to_time(finished_at) AS finished_at,
    treadle.spec_field(spec, 'parent') AS parent,
    treadle.spec_field(spec, 'correlation_id') AS correlation_id,
    treadle.spec_field(spec, 'trace_id') AS trace_id,
    coalesce(treadle.spec_value(spec, 'meta'), '{}') AS meta
FROM treadle.stored;

-- Public: enqueues a job, and returns its id or that of the job that absorbed it.
CREATE FUNCTION treadle.enqueue(task text, args text DEFAULT '{}', options jsonb DEFAULT '{}')
RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    job_group jsonb;
    absorber text;
BEGIN
    PERFORM treadle.check_writable();
    job_group := treadle.job_group_of(treadle.stripped(task), args, options);
    absorber := treadle.add_jobs(jsonb_build_array(job_group), treadle.clock()) -> 0 ->> 1;
    RETURN coalesce(absorber, job_group -> 'ids' ->> 0);
END $$;

-- Public: `enqueue`, for arguments of type json.
CREATE FUNCTION treadle.enqueue(task text, args json, options jsonb DEFAULT '{}') RETURNS text LANGUAGE sql AS $$
    SELECT treadle.enqueue(task, args::text, options)
$$;

-- Public: `enqueue`, for arguments of type jsonb.
CREATE FUNCTION treadle.enqueue(task text, args jsonb, options jsonb DEFAULT '{}') RETURNS text LANGUAGE sql AS $$
    SELECT treadle.enqueue(task, args::text, options)
$$;

-- Returns a job's latest errors with one more, as `add_error` in jobs/outcomes.py does.
CREATE FUNCTION treadle.with_error(job treadle.live, type text, message text, now bigint)
RETURNS text LANGUAGE sql AS $$
    SELECT json_agg(error ORDER BY place)::text FROM (
        SELECT error, place FROM (
            SELECT * FROM json_array_elements(coalesce(job.errors, '[]')::json) WITH ORDINALITY
            UNION ALL
            SELECT json_build_object(
                'attempt', job.attempt, 'at', now, 'type', type,
                'message', left(message, ${LONGEST_ERROR_MESSAGE}), 'traceback', ''
            ), ${ERRORS_KEPT} + 1
        ) AS errors (error, place) ORDER BY place DESC LIMIT ${ERRORS_KEPT}
    ) AS latest
$$;

-- Retries or fails a running job, and returns whether that landed. With no `delay`, the job waits as its backoff says.
-- This repeats `Backoff.after` and the count of attempts in jobs/outcomes.py.
CREATE FUNCTION treadle.record_failure(job treadle.live, type text, message text, retry boolean, delay bigint)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    now bigint := treadle.clock();
    backoff jsonb := coalesce(treadle.spec_field(job.spec, 'backoff'), '${DEFAULT_BACKOFF}');
    growth text := backoff ->> 0;
    first_wait numeric := backoff ->> 1;
    cap numeric := backoff ->> 2;
    jitter numeric := backoff ->> 3;
    wait numeric := least(cap, first_wait * CASE growth
        WHEN 'exponential' THEN 2::numeric ^ least(job.attempt - 1, ${MAX_DOUBLINGS})
        WHEN 'linear' THEN job.attempt ELSE 1 END);
BEGIN
    delay := coalesce(delay, least(cap, wait * (1 + jitter * (2 * random()::numeric - 1))));
    retry := retry AND job.attempt < coalesce(treadle.spec_field(job.spec, 'attempts')::integer, ${DEFAULT_ATTEMPTS});
    PERFORM treadle.notify_waiter(job.id);
    RETURN treadle.settle_job(jsonb_build_array(job.id, job.token, CASE WHEN retry THEN 'retrying' ELSE 'failed' END,
        NULL, treadle.with_error(job, type, message, now), delay, false), true, now) IS NULL;
END $$;

-- Runs `record_failure`. A job whose spec or errors are corrupt fails for good, since an error here would stop every
-- claim of its task.
CREATE FUNCTION treadle.end_attempt(job treadle.live, type text, message text, retry boolean, delay bigint)
RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN treadle.record_failure(job, type, message, retry, delay);
EXCEPTION WHEN data_exception THEN
    job.spec := '{}';
    job.errors := NULL;
    RETURN treadle.record_failure(job, type, message, false, delay);
END $$;

-- Public: claims jobs of one task, under a new lease owner that nothing renews.
CREATE FUNCTION treadle.claim(task text, jobs integer DEFAULT 1, lease interval DEFAULT '60 seconds')
RETURNS TABLE (id text, token text, args jsonb, attempt integer) LANGUAGE plpgsql AS $$
#variable_conflict use_column
DECLARE
    holder_id text := '${FETCHER_PREFIX}' || gen_random_uuid();
    wanted text;
    lost treadle.live;
    reply json;
    replied_at bigint;
    next_at bigint;
    taken integer := 0;
    round integer := 0;
BEGIN
    PERFORM treadle.check_writable();
    wanted := treadle.manifest_of(treadle.stripped(claim.task)) ->> 'task';
    IF (jobs > 0 AND lease > '0' AND extract(epoch FROM lease) <= ${LONGEST_SECONDS}) IS NOT TRUE THEN
        PERFORM treadle.raise_invalid('A claim needs 1 job or more, and a lease of more than 0 and at most 100 years.');
    END IF;
    -- There may be no worker to recover what an earlier caller dropped.
    FOR lost IN
        SELECT job.* FROM treadle.running AS job
        WHERE job.holder > '${FETCHER_PREFIX}' AND job.holder < '${AFTER_FETCHERS}' AND job.task = wanted
            AND (SELECT expires_at FROM treadle.lease_owners WHERE id = job.holder) <= treadle.clock()
        LIMIT 1000 FOR UPDATE SKIP LOCKED
    LOOP
        PERFORM treadle.end_attempt(lost, '${WORKER_LOST}', 'Its worker stopped renewing its lease.', true, 0);
    END LOOP;
    LOOP
        round := round + 1;
        reply := treadle.entry_exchange(jsonb_build_object(
            'owner', jsonb_build_array(holder_id, (extract(epoch FROM lease) * 1e6)::bigint), 'number', round,
            'tokens', '{}'::jsonb, 'results', '{}'::jsonb, 'outcomes', '[]'::jsonb,
            'claim_requests', jsonb_build_array(
                jsonb_build_array(
                    jsonb_build_object(wanted, NULL), NULL, jobs - taken, (random() * 1e6)::integer, NULL))));
        SELECT count(*) INTO taken FROM treadle.running WHERE holder = holder_id;
        replied_at := reply ->> 0;
        next_at := reply ->> 3;
        -- Go round again only if the exchange stopped at its bound on work, or met jobs that lacked a key.
        EXIT WHEN taken = jobs OR round = 100;
        EXIT WHEN NOT treadle.add_missing_keys(wanted) AND (next_at <= replied_at) IS NOT TRUE;
    END LOOP;
    RETURN QUERY
    SELECT id::text COLLATE "default", token::text COLLATE "default",
        treadle.jsonb_or_string(coalesce(args, treadle.large_args(id))), attempt
    FROM treadle.running WHERE holder = holder_id ORDER BY priority, rank, seq;
END $$;

-- Public: completes a claimed job, and returns whether the attempt still held it.
CREATE FUNCTION treadle.complete(id text, token text, result jsonb DEFAULT NULL) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    result_text text := coalesce(result::text, 'null');
    manifest jsonb := treadle.record_at('${TASKS}',
        (SELECT task FROM treadle.running AS job WHERE job.id = complete.id));
BEGIN
    PERFORM treadle.check_writable();
    IF treadle.is_oversized(manifest, result_text) THEN
        PERFORM treadle.raise_invalid('The result of %s() takes more than max_payload, which is %s bytes.',
            manifest ->> 'task', manifest ->> 'max_payload');
    ELSIF result @? 'strict $.**{${MAX_DEPTH}} ? (@.type() == "array" || @.type() == "object")' THEN
        PERFORM treadle.raise_invalid('The result is nested more than ${MAX_DEPTH} levels deep.');
    END IF;
    PERFORM treadle.notify_waiter(id);
    RETURN token IS NOT NULL
        AND treadle.settle_job(jsonb_build_array(id, token, 'completed', result_text), true, treadle.clock()) IS NULL;
END $$;

-- Public: records a failed attempt, and returns whether the attempt still held the job.
CREATE FUNCTION treadle.fail(id text, token text, message text, retry boolean DEFAULT true)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    job treadle.live;
BEGIN
    PERFORM treadle.check_writable();
    job := treadle.lock_job(id);
    IF (job.token = token AND job.state = 'running') IS NOT TRUE THEN
        RETURN false;
    END IF;
    RETURN treadle.end_attempt(job, 'Error', coalesce(message, ''), coalesce(retry, true), NULL);
END $$;

-- Public: cancels a job, or asks a running one to stop. Returns whether it changed the job. This repeats `cancel` in
-- jobs/controls.py.
CREATE FUNCTION treadle.cancel(id text) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    job treadle.live;
BEGIN
    PERFORM treadle.check_writable();
    job := treadle.lock_job(id);
    IF job.id IS NULL OR job.state IN ('completed', 'cancelled') OR job.request IS NOT NULL THEN
        RETURN false;
    END IF;
    IF treadle.spec_field(job.spec, 'ended_by') IS NOT NULL THEN  -- no other job's retry may revive this one
        -- Of two equal keys the last counts. The spec stays text, since jsonb cannot hold every `meta`.
        job.spec := regexp_replace(job.spec, '\}\s*$', ',"ended_by":null}');
    END IF;
    -- A failure's follow-up, such as its `on_failure`, must come first. That follow-up then carries out the request.
    PERFORM treadle.patch_job(job, CASE
        WHEN job.state = 'running' OR (job.state = 'failed' AND job.followup_since IS NOT NULL)
        THEN '{"request": "cancel"}' ELSE '{"state": "cancelled"}' END::jsonb, treadle.clock());
    PERFORM treadle.notify_waiter(job.id);
    RETURN true;
END $$;

DO $$
DECLARE
    entry regprocedure;
BEGIN
    FOREACH entry IN ARRAY ARRAY[
        'treadle.enqueue(text, text, jsonb)', 'treadle.claim(text, integer, interval)',
        'treadle.complete(text, text, jsonb)', 'treadle.fail(text, text, text, boolean)', 'treadle.cancel(text)'
    ]::regprocedure[] LOOP
        PERFORM treadle.pin_plans(entry::oid);
    END LOOP;
END $$;
