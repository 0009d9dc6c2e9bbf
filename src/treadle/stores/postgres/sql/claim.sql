-- Claiming: choosing the ready jobs that start.
--
-- `entry_exchange` calls `fill_request` for each claim request. From there:
--
--   fill_request       shares the request's limit among the queues that have work
--   claim_from_queue   takes the front of one queue, if no job there needs a decision
--   claim_slow         otherwise reads the queue in order, and starts or parks each job (claim_slow.sql)
--   claim_ahead        does for a request that is `ahead` what those two do for any other
--   start_jobs         moves the chosen rows, and adds them to the reply (starting.sql)
--
-- A queue's jobs start in order of (priority, rank, seq), and a "place" is those three as an array. Rows are passed by
-- ctid, their physical address, which needs no index and cannot change while the row is locked. Locks are taken with
-- SKIP LOCKED, so workers pass over each other's jobs and do not wait for them.
--
-- ../migrations/ says what each column holds.

-- Claims up to `wanted` jobs of the tasks from one queue. At a job that is unfit to wait it spends the work budget,
-- which ends the request in the other queues too.
CREATE FUNCTION treadle.claim_ahead(
    claimed treadle.claim_result, in_queue text, tasks jsonb, unfit_tasks jsonb, wanted integer)
RETURNS treadle.claim_result LANGUAGE plpgsql AS $$
DECLARE
    goal integer := claimed.jobs + wanted;
    after float8[];
    candidates record;
    rules jsonb;
    chosen tid[];
    job record;
BEGIN
    WHILE claimed.jobs < goal AND claimed.work_budget > 0 LOOP
        candidates := treadle.next_jobs(
            in_queue, tasks, coalesce(after, treadle.queue_start(in_queue)), least(goal - claimed.jobs, 1000));
        EXIT WHEN candidates.seen IS NULL;
        after := candidates.last;
        rules := treadle.rules_of(in_queue, candidates.tasks);
        chosen := '{}';
        FOR job IN SELECT * FROM (  -- locked as in `claim_slow`
            SELECT ctid, id, priority, rank, seq, attempt, spec, args IS NULL AS large,
                num_nonnulls(expires_at, keys, ordered_gates, woken_from, rules -> task, unfit_tasks -> task) > 0
                    OR (dedupe IS NOT NULL AND dedupe_frees = 'started') AS is_constrained
            FROM treadle.live WHERE ctid = ANY (candidates.seen) OFFSET 0 FOR UPDATE SKIP LOCKED
        ) AS locked WHERE ctid = ANY (candidates.seen) ORDER BY priority, rank, seq
        LOOP
            IF job.is_constrained OR job.attempt + 1 >= coalesce(
                substring(treadle.spec_field(job.spec, 'attempts') FROM '^[0-9]+$'), '${DEFAULT_ATTEMPTS}')::numeric
            THEN
                claimed.work_budget := 0;
                EXIT;
            END IF;
            chosen := chosen || job.ctid;
            IF job.large THEN
                claimed.work_budget := claimed.work_budget - coalesce(treadle.args_cost(job.id), 0);
                EXIT WHEN claimed.work_budget <= 0;
            END IF;
        END LOOP;
        IF cardinality(chosen) > 0 THEN
            claimed := treadle.start_jobs(claimed, in_queue, chosen, NULL);
        END IF;
    END LOOP;
    RETURN claimed;
END $$;

-- Claims up to `wanted` jobs of the tasks from one queue. The fast path takes the front of the queue as it is. That
-- needs every job there to be of a wanted task, unlocked and unexpired, with small arguments, and under no limit or
-- gate. Any other case goes to `claim_slow`.
CREATE FUNCTION treadle.claim_from_queue(claimed treadle.claim_result, in_queue text, tasks jsonb, wanted integer)
RETURNS treadle.claim_result LANGUAGE plpgsql AS $$
DECLARE
    has_floor boolean := in_queue = ANY (claimed.floored);
    front tid[];  -- in order of address, as a scan by ctid returns them
    before_front float8[];
    is_plain boolean;
    is_limited boolean;
BEGIN
    IF claimed.raises_floors THEN
        PERFORM treadle.raise_floor(in_queue, claimed.now);
    END IF;
    SELECT addresses, place, all_can_start, limit_names IS NOT NULL AND EXISTS (
        SELECT FROM treadle.records
        WHERE scope = '${LIMITS}' AND name = ANY (limit_names || ('queue:' || in_queue)) OFFSET 0
    ) INTO front, before_front, is_plain, is_limited
    FROM (
        SELECT array_agg(ctid ORDER BY ctid) AS addresses, bool_and(is_wanted AND can_start) AS all_can_start,
            array_agg('task:' || task) FILTER (WHERE is_wanted) AS limit_names,
            ARRAY[min(priority), min(rank), min(seq) - 1] AS place
        FROM (
            SELECT CASE WHEN has_floor THEN treadle.queue_start(in_queue) ELSE '{-2147483648, 0, 0}' END OFFSET 0
        ) AS queue_front (start), LATERAL (
            SELECT ctid, task, priority, rank, seq, tasks ? task AS is_wanted,
                args IS NOT NULL AND ordered_gates IS NULL AND woken_from IS NULL
                    AND coalesce(expires_at > claimed.now, true) AS can_start
            FROM treadle.live WHERE queue = in_queue AND state = 'ready' AND parked_on IS NULL
                AND (priority, rank, seq) > (start[1]::integer, 0, start[3]::bigint) AND seq > start[3]::bigint
            ORDER BY priority, rank, seq LIMIT greatest(wanted, 0)
        ) AS next
    ) AS found;
    IF is_limited THEN  -- `claim_slow` would hold the rules too, but only after a first read that it must then repeat
        PERFORM treadle.hold_rules();
    ELSIF is_plain THEN
        IF front = ARRAY(SELECT ctid FROM treadle.live WHERE ctid = ANY (front) FOR UPDATE SKIP LOCKED) THEN
            RETURN treadle.start_jobs(claimed, in_queue, front, NULL);
        END IF;
    END IF;
    RETURN treadle.claim_slow(claimed, in_queue, tasks, wanted, before_front, is_limited);
END $$;

-- Claims jobs for one claim request, sharing its limit evenly among the queues that have work and are not paused. Each
-- round offers every queue an equal share. A queue that comes short drops out, and the next round shares out the rest.
CREATE FUNCTION treadle.fill_request(claimed treadle.claim_result, request jsonb)
RETURNS treadle.claim_result LANGUAGE plpgsql AS $$
DECLARE
    wanted_tasks jsonb := request -> 0;  -- {task: null, ...}
    wanted_queues text[];  -- NULL is all
    job_limit integer := (request ->> 2)::integer;
    turn bigint := (request ->> 3)::bigint;  -- chooses the queue that goes first
    unfit_tasks jsonb := request -> 4;  -- as `wanted_tasks`, or null if the request is not `ahead`
    is_ahead boolean := unfit_tasks <> 'null';
    goal integer := claimed.jobs + job_limit;
    queues text[];
    all_have_work boolean;  -- true if the job that was read of each queue is of a wanted task
    task_names text[];
    nonempty text[];  -- the queues that filled their share in this round
    total integer;
    first integer;
    share integer;
    extra integer;  -- the first so many queues get one job more, and go last in the next round
    wanted integer;
    jobs_before integer;
BEGIN
    IF request -> 1 <> 'null' THEN
        wanted_queues := ARRAY(SELECT jsonb_array_elements_text(request -> 1) COLLATE "C" ORDER BY 1);
    END IF;
    IF claimed.floored = '{}' THEN  -- one query for both cases would slow this one down
        SELECT array_agg(queue ORDER BY queue COLLATE "C") FILTER (
                WHERE (SELECT name FROM treadle.records WHERE scope = '${PAUSED}' AND name = queue) IS NULL),
            count(*), bool_and(has_work)
        INTO queues, total, all_have_work FROM treadle.busy_queues(wanted_queues, wanted_tasks, '', NULL);
    ELSE
        SELECT array_agg(queue ORDER BY queue COLLATE "C") FILTER (
                WHERE (SELECT name FROM treadle.records WHERE scope = '${PAUSED}' AND name = queue) IS NULL),
            count(*), bool_and(has_work)
        INTO queues, total, all_have_work
        FROM treadle.busy_queues_by_floors(wanted_queues, wanted_tasks, claimed.floored) AS busy (queue, has_work);
    END IF;
    IF NOT all_have_work THEN
        IF total > 1 THEN  -- a queue with no work must not count in the turns
            queues := ARRAY(
                SELECT queue FROM treadle.wanted_lanes(
                    CASE WHEN wanted_queues IS NOT NULL THEN coalesce(queues, '{}') END, wanted_tasks)
                GROUP BY queue
                HAVING (SELECT name FROM treadle.records WHERE scope = '${PAUSED}' AND name = queue) IS NULL
                ORDER BY queue
            );
        ELSE
            task_names := treadle.task_names(wanted_tasks);
            IF NOT EXISTS (SELECT FROM treadle.busy_lanes(task_names)) THEN
                RETURN claimed;
            END IF;
        END IF;
    END IF;
    IF cardinality(queues) = 1 AND NOT is_ahead THEN
        RETURN treadle.claim_from_queue(claimed, queues[1], wanted_tasks, job_limit);
    END IF;
    IF coalesce(cardinality(queues), 0) = 0 THEN
        RETURN claimed;
    END IF;
    total := cardinality(queues);
    first := (turn % total + total) % total;
    queues := queues[first + 1:] || queues[:first];
    WHILE total > 0 AND claimed.jobs < goal AND claimed.work_budget > 0 LOOP
        share := (goal - claimed.jobs) / total;
        extra := (goal - claimed.jobs) % total;
        nonempty := queues;
        FOR n IN 1 .. total LOOP
            wanted := share + (n <= extra)::integer;
            EXIT WHEN wanted = 0;
            jobs_before := claimed.jobs;
            IF is_ahead THEN
                claimed := treadle.claim_ahead(claimed, queues[n], wanted_tasks, unfit_tasks, wanted);
            ELSE
                claimed := treadle.claim_from_queue(claimed, queues[n], wanted_tasks, wanted);
            END IF;
            IF claimed.jobs < jobs_before + wanted THEN
                nonempty[n] := NULL;
            END IF;
        END LOOP;
        queues := array_remove(nonempty[extra + 1:] || nonempty[:extra], NULL);
        total := cardinality(queues);
    END LOOP;
    RETURN claimed;
END $$;
