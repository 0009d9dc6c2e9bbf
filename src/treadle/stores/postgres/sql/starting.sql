-- Starting the jobs that a claim has chosen: moving them from `live` to `running`, and adding them to the reply.

-- What one exchange has claimed so far. Each function that claims takes it, and returns it with more jobs.
CREATE TYPE treadle.claim_result AS (
    holder text,  -- the id of the lease owner
    token text,  -- the same for all the claims of this exchange
    now bigint,
    follows_clock boolean,  -- whether `now` may be read again, as the caller gave no time
    jobs integer,  -- how many are claimed
    -- One for each `start_jobs`: a list for each field of `Claim` but the token. Large args are NULL, and a value that
    -- all the jobs share may stand once.
    batches json[],
    work_budget integer,  -- bounds the exchange: parking or waking a job uses 1, and large arguments use `args_cost`
    may_pass_over boolean,  -- whether to leave unparked the rest of a lane that a gate with no key has stopped
    passed_over boolean,  -- whether a lane was left so
    floored text[],  -- the queues that have a floor (floors.sql), in order
    raises_floors boolean  -- whether this is one of the exchanges that do
);

-- Returns the work budget that a job's large arguments use. It bounds the size of a reply, since a reply that outlasts
-- the client's deadline would be asked for again for ever.
CREATE FUNCTION treadle.args_cost(job_id text) RETURNS integer LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT octet_length(args) / 32768 FROM treadle.payloads WHERE id = job_id);
END $$;

-- Moves the chosen jobs of one queue, which the caller has locked, to `running`. `permits_taken` is
-- {job id: '{gate, ...}'}.
CREATE FUNCTION treadle.start_jobs(claimed treadle.claim_result, in_queue text, chosen tid[], permits_taken jsonb)
RETURNS treadle.claim_result LANGUAGE plpgsql AS $$
DECLARE
    started record;
    tasks text[];
BEGIN
    INSERT INTO treadle.running (seq, lane, version, claimed_version, attempt, state, holder, token, started_at,
        enqueued_at, run_at, followup_since, keep_completed, keep_cancelled, keep_failed, priority, has_followup,
        id, queue, task, request, dedupe_frees, keys, ordered_gates, spec, args, errors, result, rank, dedupe, permits)
    SELECT seq, lane, version + 1,
        -- Progress is stored under claimed_version, so it outlasts a wait and no other end of an attempt.
        coalesce(CASE WHEN outcome IN ('scheduled', 'waiting') THEN claimed_version END, version + 1),
        attempt + 1, 'running', claimed.holder, claimed.token, claimed.now,
        enqueued_at, run_at, followup_since, keep_completed, keep_cancelled, keep_failed, priority, has_followup,
        id, queue, task, request, dedupe_frees, keys, ordered_gates, spec, args, errors, result, rank,
        CASE WHEN dedupe_frees = 'started' THEN NULL ELSE dedupe END,
        (permits_taken ->> id)::text[]
    FROM treadle.live WHERE ctid = ANY (chosen);
    SELECT array_agg(id) AS ids, array_agg(task) AS tasks, array_agg(args) AS args, array_agg(spec) AS specs,
        array_agg(attempt + 1) AS attempts, array_agg(errors) AS errors, array_agg(enqueued_at) AS enqueued_at,
        array_agg(run_at) AS run_at, bool_or(dedupe_frees = 'started') AS frees_keys,
        sum(greatest(claimed.now - greatest(enqueued_at, run_at), 0)) AS waited
    INTO started FROM (
        SELECT id, task, args, spec, attempt, errors, enqueued_at, run_at, dedupe_frees FROM treadle.live
        WHERE ctid = ANY (chosen) ORDER BY priority, rank, seq
    ) AS ordered;
    tasks := treadle.once_if_equal(started.tasks);
    IF cardinality(tasks) = 1 THEN
        INSERT INTO treadle.moves
        VALUES (claimed.now, cardinality(chosen), in_queue, tasks[1], 'ready', 'running', started.waited);
    ELSE
        INSERT INTO treadle.moves
        SELECT claimed.now, count(*), in_queue, task, 'ready', 'running',
            sum(greatest(claimed.now - greatest(enqueued_at, run_at), 0))
        FROM treadle.live WHERE ctid = ANY (chosen) GROUP BY task;
    END IF;
    IF started.frees_keys THEN
        PERFORM treadle.drop_keys(array_agg(dedupe), array_agg(id)) FROM treadle.live
        WHERE ctid = ANY (chosen) AND dedupe_frees = 'started' AND dedupe IS NOT NULL;
    END IF;
    DELETE FROM treadle.live WHERE ctid = ANY (chosen);
    claimed.jobs := claimed.jobs + cardinality(chosen);
    claimed.batches := claimed.batches || json_build_array(started.ids, tasks, ARRAY[in_queue], started.args,
        treadle.once_if_equal(started.specs), treadle.once_if_equal(started.attempts), started.errors,
        treadle.once_if_equal(started.enqueued_at), treadle.once_if_equal(started.run_at));
    RETURN claimed;
END $$;
