-- Choosing the jobs that start.

-- An exchange's claims so far.
CREATE TYPE treadle.haul AS (
    holder text,
    token text,
    now bigint,
    jobs integer,
    batches json[],  -- each has a list for every field of a claim but the token, with NULL for large arguments
    effort integer  -- what is left of its bound on parking, unparking and the weight of its reply
);

-- The rules of each task in a queue that has any, or NULL if none has.
CREATE FUNCTION treadle.rules_of(queue text, tasks text[]) RETURNS jsonb LANGUAGE plpgsql AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM treadle.records WHERE scope = 'limits') THEN
        RETURN NULL;
    END IF;
    RETURN (
        SELECT jsonb_object_agg(task, rules) FROM (SELECT DISTINCT unnest(tasks) AS task) AS wanted, LATERAL (
            SELECT jsonb_agg(rule ORDER BY rule -> 'keyed', name DESC, n) AS rules
            FROM treadle.records, jsonb_array_elements(value::jsonb) WITH ORDINALITY AS each (rule, n)
            WHERE scope = 'limits' AND name = ANY (ARRAY['task:' || task, 'queue:' || queue])
        ) AS found
        WHERE rules IS NOT NULL
    );
END $$;

-- The effort of sending a job's large arguments. A reply that took too long would be asked for again for ever.
CREATE FUNCTION treadle.weight(job_id text) RETURNS integer LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT octet_length(args) / 32768 FROM treadle.payloads WHERE id = job_id);
END $$;

-- Starts locked jobs. `taken` has their permits, by id.
CREATE FUNCTION treadle.start_jobs(haul treadle.haul, chosen tid[], taken jsonb)
RETURNS treadle.haul LANGUAGE plpgsql AS $$
DECLARE
    batch json;
BEGIN
    WITH started AS (
        INSERT INTO treadle.running (seq, lane, version, claimed_version, attempt, state, holder, token, started_at,
            enqueued_at, run_at, marked_at, keep_completed, keep_cancelled, keep_failed, priority, watched, id, queue,
            task, request, dedupe_frees, keys, lines, spec, args, errors, result, dedupe, permits)
        SELECT seq, lane, version + 1, version + 1, attempt + 1, 'running', haul.holder, haul.token, haul.now,
            enqueued_at, run_at, marked_at, keep_completed, keep_cancelled, keep_failed, priority, watched, id, queue,
            task, request, dedupe_frees, keys, lines, spec, args, errors, result,
            CASE WHEN dedupe_frees = 'started' THEN NULL ELSE dedupe END,
            CASE WHEN taken ? id THEN treadle.texts(taken -> id) END
        FROM treadle.live WHERE ctid = ANY (chosen)
        RETURNING priority, seq, id, task, queue, args, spec, attempt, errors, enqueued_at, run_at
    ), counted AS (
        INSERT INTO treadle.moves
        SELECT haul.now, count(*), queue, task, 'ready', 'running',
            sum(greatest(haul.now - greatest(enqueued_at, run_at), 0))
        FROM started GROUP BY queue, task
    )
    SELECT json_build_array(array_agg(id), array_agg(task), array_agg(queue), array_agg(args),
        array_agg(spec), array_agg(attempt), array_agg(errors), array_agg(enqueued_at), array_agg(run_at))
    INTO batch FROM (SELECT * FROM started ORDER BY priority, seq) AS ordered;
    DELETE FROM treadle.live WHERE ctid = ANY (chosen);
    haul.jobs := haul.jobs + cardinality(chosen);
    haul.batches := haul.batches || batch;
    RETURN haul;
END $$;

-- Claims up to `wanted` jobs of the tasks from one queue, whatever is in the way.
CREATE FUNCTION treadle.seek(haul treadle.haul, in_queue text, tasks jsonb, wanted integer)
RETURNS treadle.haul LANGUAGE plpgsql AS $$
DECLARE
    goal integer := haul.jobs + wanted;
    rules jsonb;
    limited boolean := false;  -- it has met a rule, and holds the gate lock
    after bigint[] := '{-2147483648, 0}';
    size integer := least(wanted, 1000);
    next record;
    chosen tid[];
    plain boolean;
    gated boolean;
    weight bigint;
    job record;
    verdict record;
    taken jsonb;
BEGIN
    WHILE haul.jobs < goal AND haul.effort > 0 LOOP
        next := treadle.next_jobs(in_queue, tasks, after, size);
        EXIT WHEN next.seen IS NULL;
        rules := treadle.rules_of(in_queue, next.tasks);
        IF rules IS NOT NULL AND NOT limited THEN
            PERFORM treadle.lock_gates();
            limited := true;
            CONTINUE;  -- to read again, or jobs could park after a new rule had woken the gate
        END IF;
        after := next.last;
        -- A row that has changed since it was seen has another ctid, and is left out. Locking can follow a row to its
        -- new ctid without testing that again, so the test is repeated outside, where OFFSET keeps it.
        SELECT array_agg(ctid), bool_and(dedupe IS NULL AND coalesce(expires_at > haul.now, true)),
            bool_or(lines IS NOT NULL OR scouting IS NOT NULL),
            coalesce(sum(treadle.weight(id)) FILTER (WHERE large), 0)
        INTO chosen, plain, gated, weight
        FROM (
            SELECT ctid, id, args IS NULL AS large, dedupe, expires_at, lines, scouting FROM treadle.live
            WHERE ctid = ANY (next.seen) OFFSET 0 FOR UPDATE SKIP LOCKED
        ) AS locked
        WHERE ctid = ANY (next.seen);

        IF plain AND NOT gated AND rules IS NULL AND cardinality(chosen) <= goal - haul.jobs
            AND weight <= haul.effort
        THEN
            haul.effort := haul.effort - weight;
            haul := treadle.start_jobs(haul, chosen, NULL);
            EXIT WHEN cardinality(next.seen) < size;
            size := least(goal - haul.jobs, 1000);
            CONTINUE;
        END IF;
        CONTINUE WHEN chosen IS NULL;

        IF gated THEN
            PERFORM treadle.lock_gates();
        END IF;
        size := least(size * 2, 200);  -- jobs may be parking, so read further ahead
        next.seen := chosen;
        chosen := '{}';
        taken := '{}';
        FOR job IN SELECT ctid, live AS whole, id, task, ARRAY[priority, seq] AS place FROM treadle.live
            WHERE ctid = ANY (next.seen) ORDER BY priority, seq
        LOOP
            verdict := treadle.start_or_park(job.whole, rules -> job.task, haul.now);
            haul.effort := haul.effort - verdict.scouts - (verdict.shut IS NOT NULL)::integer;
            IF verdict.shut IS NULL THEN
                chosen := chosen || job.ctid;
                IF weight > 0 THEN
                    haul.effort := haul.effort - coalesce(treadle.weight(job.id), 0);
                END IF;
            END IF;
            IF verdict.taken IS NOT NULL THEN
                taken := taken || jsonb_build_object(job.id, verdict.taken);
            END IF;
            IF verdict.scouts > 0 THEN  -- it may come before the rest of these
                after := least(job.place, ARRAY[verdict.first_scout[1], verdict.first_scout[2] - 1]);
                size := 1;
                EXIT;
            END IF;
            EXIT WHEN haul.jobs + cardinality(chosen) = goal OR (weight > 0 AND haul.effort <= 0);
        END LOOP;
        IF cardinality(chosen) > 0 THEN
            haul := treadle.start_jobs(haul, chosen, taken);
        END IF;
        IF rules IS NULL THEN  -- other workers are not waiting for the gate lock, so hide no spare jobs from them
            size := least(size, goal - haul.jobs);
        END IF;
    END LOOP;
    RETURN haul;
END $$;

-- As `seek`, which it leaves out in the usual case: the front of the queue is wanted, plain and not locked.
CREATE FUNCTION treadle.take(haul treadle.haul, in_queue text, tasks jsonb, wanted integer)
RETURNS treadle.haul LANGUAGE plpgsql AS $$
DECLARE
    front tid[] := ARRAY(
        SELECT place FROM (
            SELECT CASE WHEN tasks ? task AND args IS NOT NULL AND num_nonnulls(dedupe, expires_at, lines, scouting) = 0
                THEN ctid END AS place
            FROM treadle.live WHERE queue = in_queue AND state = 'ready' AND parked_on IS NULL
            ORDER BY priority, seq LIMIT greatest(wanted, 0)
        ) AS next
        WHERE NOT EXISTS (SELECT FROM treadle.records WHERE scope = 'limits') ORDER BY place NULLS FIRST
    );
BEGIN
    IF front[1] IS NOT NULL THEN
        IF front = ARRAY(SELECT ctid FROM treadle.live WHERE ctid = ANY (front) FOR UPDATE SKIP LOCKED) THEN
            RETURN treadle.start_jobs(haul, front, NULL);
        END IF;
    END IF;
    RETURN treadle.seek(haul, in_queue, tasks, wanted);
END $$;

-- Shares a demand, [{task: null, ...}, queues or null, limit, turn], among its queues.
CREATE FUNCTION treadle.meet(haul treadle.haul, demand jsonb) RETURNS treadle.haul LANGUAGE plpgsql AS $$
DECLARE
    goal integer := haul.jobs + (demand ->> 2)::integer;
    wanted_tasks jsonb := demand -> 0;
    wanted_queues jsonb := nullif(demand -> 1, 'null');
    queues text[];
    certain boolean;  -- that each of them has work for the demand
    wet text[];
    total integer;
    first integer;
    share integer;
    extra integer;
    wanted integer;
    had integer;
BEGIN
    SELECT array_agg(queue ORDER BY queue), bool_and(wanted_tasks ? task) INTO queues, certain FROM treadle.busy_queues
    WHERE coalesce(wanted_queues ? queue, true)
        AND (SELECT name FROM treadle.records WHERE scope = 'paused' AND name = queue) IS NULL;
    IF cardinality(queues) = 1 THEN
        RETURN treadle.take(haul, queues[1], wanted_tasks, (demand ->> 2)::integer);
    END IF;
    IF cardinality(queues) > 1 AND NOT certain THEN  -- a queue with no work must not count in the turns
        queues := ARRAY(SELECT DISTINCT queue FROM treadle.wanted_lanes(queues, wanted_tasks) ORDER BY 1);
    END IF;
    IF coalesce(cardinality(queues), 0) = 0 THEN
        RETURN haul;
    END IF;
    total := cardinality(queues);
    first := ((demand ->> 3)::bigint % total + total) % total;
    queues := queues[first + 1:] || queues[:first];
    WHILE total > 0 AND haul.jobs < goal AND haul.effort > 0 LOOP
        share := (goal - haul.jobs) / total;
        extra := (goal - haul.jobs) % total;
        wet := queues;
        FOR n IN 1 .. total LOOP
            wanted := share + (n <= extra)::integer;
            EXIT WHEN wanted = 0;
            had := haul.jobs;
            haul := treadle.take(haul, queues[n], wanted_tasks, wanted);
            IF haul.jobs < had + wanted THEN
                wet[n] := NULL;
            END IF;
        END LOOP;
        queues := array_remove(wet[extra + 1:] || wet[:extra], NULL);
        total := cardinality(queues);
    END LOOP;
    RETURN haul;
END $$;
