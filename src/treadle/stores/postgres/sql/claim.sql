-- Claiming: choosing the ready jobs that start, and moving them from `live` to `running`.
--
-- `entry_exchange` calls `fill_request` for each claim request. Read from the bottom of this file up:
--
--   fill_request       shares the request's limit among the queues that have work
--   claim_from_queue   takes the front of one queue, if no job there needs a decision
--   claim_slow         otherwise reads the queue in order, and starts or parks each job (see passes.sql, gates.sql)
--   claim_ahead        does for a request that is `ahead` what those two do for any other
--   start_jobs         moves the chosen rows, and adds them to the reply
--
-- A queue's jobs start in order of (priority, rank, seq), and a "place" is those three as an array. Rows are passed by
-- ctid, their physical address, which needs no index and cannot change while the row is locked. Locks are taken with
-- SKIP LOCKED, so workers pass over each other's jobs and do not wait for them.
--
-- ../migrations/ says what each column holds.

-- What one exchange has claimed so far. Each function here takes it, and returns it with more jobs.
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

-- Returns the rules that a claim applies for a LIMITS record. A damaged record gives one, whose gate never opens. This
-- repeats stores/limit_records.py.
CREATE FUNCTION treadle.checked_rules(record_name text, value text) RETURNS jsonb LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    size CONSTANT text := '^[1-9][0-9]*$';
    rules jsonb;
    rule jsonb;
    is_sound boolean := true;
BEGIN
    BEGIN
        rules := value::jsonb;
        FOR n IN 0 .. jsonb_array_length(rules) - 1 LOOP
            rule := rules -> n;
            is_sound := is_sound AND jsonb_typeof(rule -> 'name') = 'string' AND rule ->> 'name' <> ''
                AND jsonb_typeof(rule -> 'keyed') = 'boolean'
                AND jsonb_typeof(rule -> 'per') = 'array' AND NOT rule @? 'strict $.per[*] ? (@.type() != "string")'
                AND (rule -> 'max')::text ~ size AND (rule -> 'max')::bigint < 1e18
                AND (rule -> 'period' = 'null' OR (rule -> 'period')::text ~ size AND (rule -> 'period')::bigint < 1e18)
                AND (rule -> 'burst' = 'null' OR (rule -> 'burst')::text ~ size AND (rule -> 'burst')::bigint < 1e18)
                AND coalesce(rule -> 'kind', '"fair"') IN ('"ordered"', '"fair"')
                AND NOT (rule ? 'cost' AND rule -> 'period' = 'null');
        END LOOP;
    EXCEPTION WHEN data_exception OR statement_too_complex THEN
        is_sound := false;
    END;
    IF is_sound THEN
        RETURN rules;
    END IF;
    RETURN jsonb_build_array(
        jsonb_build_object('name', '${DAMAGED_PREFIX}' || record_name, 'keyed', false, 'per', '[]'::jsonb, 'max', 0)
    );
END $$;

-- Returns {task: [LimitRule, ...]} for those of the tasks that a limit governs in this queue, or NULL if none does.
-- Rules with no key come first, as `start_or_park` requires.
CREATE FUNCTION treadle.rules_of(queue text, tasks text[]) RETURNS jsonb LANGUAGE plpgsql AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM treadle.records WHERE scope = '${LIMITS}') THEN
        RETURN NULL;
    END IF;
    RETURN (
        SELECT jsonb_object_agg(task, rules) FROM (SELECT DISTINCT unnest(tasks) AS task) AS wanted, LATERAL (
            SELECT jsonb_agg(rule ORDER BY rule -> 'keyed', name DESC, n) AS rules
            FROM treadle.records,
                jsonb_array_elements(treadle.checked_rules(name, value)) WITH ORDINALITY AS each (rule, n)
            WHERE scope = '${LIMITS}' AND name = ANY (ARRAY['task:' || task, 'queue:' || queue])
        ) AS found
        WHERE rules IS NOT NULL
    );
END $$;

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

-- Claims up to `wanted` jobs of the tasks from one queue. At a job that is unfit to wait it spends the work budget,
-- which ends the request in the other queues too.
CREATE FUNCTION treadle.claim_ahead(
    claimed treadle.claim_result, in_queue text, tasks jsonb, unfit_tasks jsonb, wanted integer)
RETURNS treadle.claim_result LANGUAGE plpgsql AS $$
DECLARE
    goal integer := claimed.jobs + wanted;
    after float8[] := treadle.queue_start(in_queue);
    candidates record;
    rules jsonb;
    chosen tid[];
    job record;
BEGIN
    WHILE claimed.jobs < goal AND claimed.work_budget > 0 LOOP
        candidates := treadle.next_jobs(in_queue, tasks, after, least(goal - claimed.jobs, 1000));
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

-- Claims up to `wanted` jobs of the tasks from one queue, passing over or parking those that cannot start.
--
-- Each round reads a window of candidates, and locks their gates and then their rows. If none needs a decision, the
-- window starts as one set. Otherwise `pass_together` or `park_together` takes as many as it can, and `start_or_park`
-- decides on the rest in order. The loop ends when it has enough jobs, the queue has no more, or the work budget is
-- spent. `front` is a place before every job, and past the dead entries of those that have gone.
CREATE FUNCTION treadle.claim_slow(
    claimed treadle.claim_result, in_queue text, tasks jsonb, wanted integer, front float8[], holds_rules boolean
) RETURNS treadle.claim_result LANGUAGE plpgsql AS $$
DECLARE
    goal integer := claimed.jobs + wanted;
    rules jsonb;
    ruled_tasks text[] := '{}';  -- those whose rules were read while they were held
    stopped text[];  -- those of them that have a busy gate with no key
    after float8[] := front;  -- the place after which to read
    window_after float8[];
    is_last boolean;  -- the window reached the end of the queue
    size integer := least(wanted, 1000);  -- of the next window
    passed integer := 0;  -- jobs whose gates were busy
    parked integer := 0;
    parked_together integer;
    candidates record;
    reached record;
    chosen tid[];
    none_expired boolean;
    has_ordered boolean;  -- some job of the window has an ordered gate
    has_woken boolean;  -- some job of the window was woken from a gate, or leads a line
    cost bigint;
    address tid;
    job record;
    verdict record;
    permits_taken jsonb;
    first_woken float8[];  -- the earliest place that has gained a job since the window was read
    decided integer;  -- jobs of the window, and those that they woke
    refusals integer := 0;  -- by gates that stop a whole lane
BEGIN
    WHILE claimed.jobs < goal AND claimed.work_budget > 0 LOOP
        candidates := treadle.next_jobs(in_queue, tasks, after, size + 2 * passed);
        EXIT WHEN candidates.seen IS NULL;
        IF holds_rules AND treadle.has_one_snapshot() THEN
            RAISE invalid_transaction_state USING
                MESSAGE = format('Task %L has a limit, so its jobs can be claimed only under READ COMMITTED.',
                    candidates.tasks[1]),
                HINT = 'Start the transaction with BEGIN ISOLATION LEVEL READ COMMITTED.';
        END IF;
        IF NOT candidates.tasks <@ ruled_tasks THEN
            rules := treadle.rules_of(in_queue, candidates.tasks);
            IF holds_rules THEN
                ruled_tasks := candidates.tasks;
                stopped := treadle.lock_unkeyed_gates(rules);
                tasks := tasks - stopped;
                CONTINUE WHEN stopped <> '{}';
            ELSIF rules IS NOT NULL THEN
                PERFORM treadle.hold_rules();
                holds_rules := true;
                CONTINUE;  -- read the rules again, or a job could park under one that was just replaced
            END IF;
        END IF;
        is_last := cardinality(candidates.seen) < size AND NOT holds_rules;
        window_after := after;
        after := candidates.last;
        IF holds_rules THEN
            reached := treadle.lock_gates_of_jobs(candidates.seen, size);
            IF reached.jobs IS NULL AND claimed.jobs = 0 AND cardinality(candidates.seen) < size + 2 * passed THEN
                -- Every job that is left has a busy gate, so a wait costs nothing.
                IF treadle.wait_for_gate((
                    SELECT treadle.gates_of(keys, ordered_gates, woken_from) FROM treadle.live
                    WHERE ctid = candidates.seen[1]
                )) THEN
                    after := front;
                    CONTINUE;
                END IF;
            END IF;
            candidates.seen := reached.jobs;
            after := coalesce(reached.last, after);
            passed := passed + reached.passed;
            claimed.work_budget := claimed.work_budget - reached.passed;
            CONTINUE WHEN candidates.seen IS NULL;
            IF claimed.follows_clock THEN  -- starts that were dated before a wait would leave a rate's window early
                claimed.now := treadle.clock();
            END IF;
        END IF;
        -- Lock the candidates. A row that has changed since it was read has another ctid, and must be left out. FOR
        -- UPDATE can follow a row to its new ctid, so the outer query tests the ctid again. OFFSET 0 keeps the
        -- planner from merging the two tests.
        SELECT array_agg(ctid), bool_and(coalesce(expires_at > claimed.now, true)),
            bool_or(ordered_gates IS NOT NULL), bool_or(woken_from IS NOT NULL),
            coalesce(sum(treadle.args_cost(id)) FILTER (WHERE large), 0)
        INTO chosen, none_expired, has_ordered, has_woken, cost
        FROM (
            SELECT ctid, id, args IS NULL AS large, expires_at, ordered_gates, woken_from FROM treadle.live
            WHERE ctid = ANY (candidates.seen) OFFSET 0 FOR UPDATE SKIP LOCKED
        ) AS locked
        WHERE ctid = ANY (candidates.seen);
        IF cardinality(chosen) IS DISTINCT FROM cardinality(candidates.seen) THEN
            PERFORM treadle.pass_locked_leader(woken_from, claimed.now) FROM treadle.live
            WHERE ctid = ANY (candidates.seen) AND (ctid = ANY (chosen)) IS NOT TRUE AND woken_from IS NOT NULL;
            -- A job that has gone since it was read may have woken others.
            IF holds_rules AND cardinality(candidates.seen)
                > (SELECT count(*) FROM treadle.live WHERE ctid = ANY (candidates.seen))
            THEN
                after := window_after;
                CONTINUE;
            END IF;
            candidates.seen := ARRAY(SELECT each FROM unnest(candidates.seen) AS each WHERE each = ANY (chosen));
        END IF;

        -- No job needs a decision: start the whole window.
        IF none_expired AND NOT (has_ordered OR has_woken) AND rules IS NULL
            AND cardinality(chosen) <= goal - claimed.jobs AND cost <= claimed.work_budget
        THEN
            claimed.work_budget := claimed.work_budget - cost;
            claimed := treadle.start_jobs(claimed, in_queue, chosen, NULL);
            EXIT WHEN is_last;
            size := least(goal - claimed.jobs, 1000);
            CONTINUE;
        END IF;
        CONTINUE WHEN chosen IS NULL;
        IF (has_ordered OR has_woken) AND NOT holds_rules THEN
            PERFORM treadle.hold_rules();
            holds_rules := true;
            after := window_after;
            CONTINUE;
        END IF;

        -- Decide on the first jobs as one set, and then on each of the others in order.
        size := 200;
        chosen := '{}';
        permits_taken := '{}';
        first_woken := NULL;
        decided := 0;
        IF cardinality(candidates.seen) > 1 AND goal - claimed.jobs > 1 AND cost = 0 AND none_expired THEN
            verdict := treadle.pass_together(
                candidates.seen[:goal - claimed.jobs], rules, has_ordered, has_woken, claimed.now);
            chosen := verdict.chosen;
            permits_taken := coalesce(verdict.permits_taken, '{}');
            first_woken := verdict.first_woken;
            decided := cardinality(chosen) + verdict.woken;
            claimed.work_budget := claimed.work_budget - verdict.woken;
            candidates.seen := candidates.seen[cardinality(chosen) + 1:];
        END IF;
        IF parked > refusals AND cardinality(candidates.seen) > 4 AND chosen = '{}' AND none_expired THEN
            parked_together := treadle.park_together(candidates.seen, rules, claimed.now);
            parked := parked + parked_together;
            decided := parked_together;
            claimed.work_budget := claimed.work_budget - parked_together;
            candidates.seen := candidates.seen[parked_together + 1:];
        END IF;
        FOREACH address IN ARRAY candidates.seen LOOP
            EXIT WHEN claimed.jobs + cardinality(chosen) = goal;
            SELECT live AS whole, id, task, ARRAY[priority, rank, seq] AS place INTO job FROM treadle.live
            WHERE ctid = address;
            IF job.place > first_woken THEN
                size := least(decided, 200);
                EXIT;
            END IF;
            CONTINUE WHEN NOT tasks ? job.task;
            verdict := treadle.start_or_park(job.whole, rules -> job.task, claimed.now);
            claimed.work_budget := claimed.work_budget - verdict.woken - (verdict.shut_gate IS NOT NULL)::integer;
            IF verdict.shut_gate IS NOT NULL THEN
                parked := parked + 1;
            ELSE
                chosen := chosen || address;
                IF cost > 0 THEN
                    claimed.work_budget := claimed.work_budget - coalesce(treadle.args_cost(job.id), 0);
                END IF;
            END IF;
            IF verdict.permits_taken IS NOT NULL THEN
                permits_taken := permits_taken || jsonb_build_object(job.id, verdict.permits_taken::text);
            END IF;
            first_woken := least(first_woken, verdict.first_woken);
            decided := decided + 1 + verdict.woken;
            -- A few jobs cost less to park now than to come back for.
            refusals := refusals + verdict.stops_lane::integer;
            IF verdict.stops_lane AND refusals > 20 AND claimed.may_pass_over THEN
                tasks := tasks - job.task;
                claimed.passed_over := true;
            END IF;
            EXIT WHEN cost > 0 AND claimed.work_budget <= 0;
        END LOOP;
        IF first_woken IS NOT NULL THEN  -- read again from just before that place
            after := least(after, ARRAY[first_woken[1], first_woken[2], first_woken[3] - 1]);
        END IF;
        IF cardinality(chosen) > 0 THEN
            claimed := treadle.start_jobs(claimed, in_queue, chosen, permits_taken);
        END IF;
        -- Other workers miss any spare jobs that this one locks, so it reads further ahead only while jobs are parking.
        size := least(size, goal - claimed.jobs + parked);
    END LOOP;
    RETURN claimed;
END $$;

-- Claims up to `wanted` jobs of the tasks from one queue. The fast path takes the front of the queue as it is. That
-- needs every job there to be of a wanted task, unlocked and unexpired, with small arguments, and under no limit or
-- gate. Any other case goes to `claim_slow`.
CREATE FUNCTION treadle.claim_from_queue(claimed treadle.claim_result, in_queue text, tasks jsonb, wanted integer)
RETURNS treadle.claim_result LANGUAGE plpgsql AS $$
DECLARE
    start float8[];
    front tid[];  -- in order of address, as a scan by ctid returns them
    before_front float8[];
    is_plain boolean;
    is_limited boolean;
BEGIN
    IF claimed.raises_floors THEN
        PERFORM treadle.raise_floor(in_queue, claimed.now);
    END IF;
    start := treadle.queue_start(in_queue);
    SELECT addresses, place, all_can_start, limit_names IS NOT NULL AND EXISTS (
        SELECT FROM treadle.records
        WHERE scope = '${LIMITS}' AND name = ANY (limit_names || ('queue:' || in_queue)) OFFSET 0
    ) INTO front, before_front, is_plain, is_limited
    FROM (
        SELECT array_agg(ctid ORDER BY ctid) AS addresses, bool_and(is_wanted AND can_start) AS all_can_start,
            array_agg('task:' || task) FILTER (WHERE is_wanted) AS limit_names,
            ARRAY[min(priority), min(rank), min(seq) - 1] AS place
        FROM (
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
    SELECT array_agg(queue ORDER BY queue COLLATE "C") FILTER (
            WHERE (SELECT name FROM treadle.records WHERE scope = '${PAUSED}' AND name = queue) IS NULL),
        count(*), bool_and(has_work)
    INTO queues, total, all_have_work FROM (
        SELECT * FROM treadle.busy_queues(wanted_queues, wanted_tasks, '', NULL) WHERE claimed.floored = '{}'
        UNION ALL
        SELECT * FROM treadle.busy_queues_by_floors(wanted_queues, wanted_tasks, claimed.floored)
        WHERE claimed.floored <> '{}'
    ) AS busy;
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
