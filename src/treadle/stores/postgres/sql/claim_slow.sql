-- The general path of a claim, for jobs that need a decision. claim.sql says where it fits.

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
