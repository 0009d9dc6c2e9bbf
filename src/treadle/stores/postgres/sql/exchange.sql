-- A lease owner's two entry points: the exchange and the heartbeat.

-- Makes due scheduled and retrying jobs ready, as one set. Returns true if it stopped at its bound. Such jobs hold no
-- permits and are not parked, so they need no `leave_state`. A job with keys goes on its line, which is then woken.
CREATE FUNCTION treadle.promote_due(now bigint) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    bound CONSTANT integer := 2000;
    due tid[] := ARRAY(
        SELECT ctid FROM treadle.live WHERE state IN ('scheduled', 'retrying') AND run_at <= now
        ORDER BY run_at, seq LIMIT bound FOR UPDATE SKIP LOCKED
    );
    gates text[];
BEGIN
    INSERT INTO treadle.moves
    SELECT now, count(*), queue, task, state, 'ready' FROM treadle.live WHERE ctid = ANY (due)
    GROUP BY queue, task, state;
    PERFORM treadle.lower_floor(queue, min(seq)) FROM treadle.live WHERE ctid = ANY (due) GROUP BY queue;
    WITH promoted AS (
        UPDATE treadle.live SET state = 'ready', version = version + 1, parked_on = coalesce(
            CASE WHEN ordered_gates IS NOT NULL THEN treadle.shut_ordered_gate(id, ordered_gates) END,
            treadle.key_line(lane, priority, keys))
        WHERE ctid = ANY (due) RETURNING parked_on, seq
    )
    SELECT array_agg(parked_on ORDER BY first) INTO gates
    FROM (SELECT parked_on, min(seq) AS first FROM promoted WHERE parked_on IS NOT NULL GROUP BY parked_on) AS each;
    IF gates IS NOT NULL THEN
        PERFORM treadle.wake_gates(gates, now);
    END IF;
    RETURN cardinality(due) = bound;
END $$;

-- Returns the jobs that an earlier copy of this exchange claimed, and that still run under its token.
CREATE FUNCTION treadle.repeat_claims(claimed treadle.claim_result) RETURNS treadle.claim_result LANGUAGE plpgsql AS $$
DECLARE
    batch json;
    total integer;
BEGIN
    SELECT count(*), json_build_array(array_agg(id), array_agg(task), array_agg(queue), array_agg(args),
        array_agg(spec), array_agg(attempt), array_agg(errors), array_agg(enqueued_at), array_agg(run_at))
    INTO total, batch
    FROM (
        SELECT * FROM treadle.running WHERE holder = claimed.holder AND token = claimed.token
        ORDER BY priority, rank, seq
    ) AS held;
    IF total > 0 THEN
        claimed.jobs := total;
        claimed.batches := ARRAY[batch];
    END IF;
    RETURN claimed;
END $$;

-- Returns the next time that a job falls due or a gate opens, or NULL if there is none.
CREATE FUNCTION treadle.next_work_at(now bigint) RETURNS bigint LANGUAGE plpgsql AS $$
BEGIN
    RETURN least(
        (SELECT run_at FROM treadle.live WHERE state IN ('scheduled', 'retrying') AND run_at > now
        ORDER BY run_at LIMIT 1),
        -- A job that is still due was locked by another transaction, and to look again at once would spin.
        (SELECT treadle.after_lock_wait(now) FROM treadle.live
        WHERE state IN ('scheduled', 'retrying') AND run_at <= now LIMIT 1),
        (SELECT at FROM treadle.openings WHERE at >= now ORDER BY at LIMIT 1)
    );
END $$;

-- One row: since when the longest-waiting job has needed follow-up, or NULL if no job needs it.
CREATE VIEW treadle.oldest_followup AS
SELECT least(
    (SELECT followup_since FROM treadle.live WHERE followup_since IS NOT NULL ORDER BY followup_since LIMIT 1),
    (SELECT followup_since FROM treadle.running WHERE followup_since IS NOT NULL ORDER BY followup_since LIMIT 1),
    (SELECT followup_since FROM treadle.history WHERE followup_since IS NOT NULL ORDER BY followup_since LIMIT 1)
) AS at;

-- Settles outcomes, makes due jobs ready, opens gates, and then claims. `Store.exchange` is its contract.
--
--   owner                       [id, lease] of the lease owner
--   number                      of this exchange among the owner's
--   claim_requests              each as `fill_request` takes it
--   tokens, results, outcomes   as `settle` takes them
--   worker                      present if the owner has other work, which no lock or long reply may hold up
--   release, expected_oldest    the client's, as `write_refusal` and `add_plain_job` take them
--   declared                    present if the lease owner has it
--   resent                      present if an earlier copy of this exchange may still be on its way
--
-- The caller must have a share of the write lock. Returns [now, batches of claims, overruled, next_at, needs_followup].
-- A worker's batches are null if they are long, and `entry_claims` then reads them.
CREATE FUNCTION treadle.entry_exchange(request jsonb, now bigint DEFAULT NULL) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    holder_id text := request -> 'owner' ->> 0;
    lease bigint := (request -> 'owner' ->> 1)::bigint;
    -- Copies of an exchange take turns. Locking the holder's row would hold up its heartbeats.
    locked text := pg_advisory_xact_lock(treadle.lock_key('holder:' || holder_id));
    this_number bigint := (request ->> 'number')::bigint;
    claim_requests jsonb := request -> 'claim_requests';
    claimed treadle.claim_result;
    overruled jsonb;
    pending record;
    refusal text;
    work_budget CONSTANT integer := 1000;
    longest_claims CONSTANT integer := 262144;  -- bytes
    reply json;
    hit_bound boolean := false;
    wanted integer := 0;
    goal integer;
    unfinished jsonb := '[]';  -- what is left of the requests that passed over a lane
    next_at bigint;
BEGIN
    claimed := ROW(holder_id, holder_id || ':' || this_number, coalesce(now, treadle.clock()), now IS NULL,
        0, '{}'::json[], work_budget, true, false, '{}', this_number % ${FLOOR_EXCHANGES} = 0);
    now := claimed.now;
    claimed.floored := ARRAY(SELECT queue FROM treadle.floors ORDER BY queue);
    IF claimed.floored <> '{}' THEN
        PERFORM treadle.use_floors();
    END IF;
    overruled := treadle.settle(request -> 'tokens', request -> 'results', request -> 'outcomes',
        request ? 'worker', now);

    -- One query finds which of the rarer steps are needed. A backward probe finds a new row before the dead ones.
    SELECT known.number >= this_number AS repeated, known.ctid AS owner_address,
        (SELECT run_at FROM treadle.live WHERE state IN ('scheduled', 'retrying') ORDER BY run_at LIMIT 1) <= now
            AS due,
        (SELECT number FROM treadle.wakeups ORDER BY number DESC LIMIT 1) IS NOT NULL
            OR (SELECT at FROM treadle.openings ORDER BY at LIMIT 1) <= now
            AS gates_opened,
        (SELECT number FROM treadle.rechecks ORDER BY number DESC LIMIT 1) IS NOT NULL AS has_rechecks,
        (SELECT until FROM treadle.awaited ORDER BY until DESC LIMIT 1) AS awaited_until,
        (SELECT at FROM treadle.oldest_followup) IS NOT NULL AS needs_followup,
        request ? 'declared' AND NOT EXISTS (  -- without that record, claim nothing, as under a seal
            SELECT FROM treadle.records WHERE scope = '${DECLARED}' AND name = request ->> 'declared') AS undeclared,
        (SELECT seal IS NOT NULL FROM treadle.meta  -- NULL in the usual case
        WHERE treadle_format > 0 AND (seal IS NOT NULL OR oldest_release <> request ->> 'expected_oldest')) AS sealed
    INTO pending FROM (SELECT) AS one LEFT JOIN (  -- the newest version first, as in `gate_row`
        SELECT ctid, number FROM treadle.lease_owners WHERE id >= holder_id AND id <= holder_id ORDER BY id DESC LIMIT 1
    ) AS known ON true;
    IF pending.sealed IS NOT NULL THEN
        refusal := treadle.write_refusal((request ->> 'release')::integer[], false, true);
        IF refusal IS NOT NULL THEN  -- the error undoes the settling
            RAISE 'The job store takes no writes from this client.' USING ERRCODE = 'TR004', DETAIL = refusal;
        END IF;
    END IF;
    IF pending.awaited_until > treadle.clock() THEN
        PERFORM treadle.notify_waiters(request -> 'tokens', request -> 'outcomes');
    END IF;
    IF pending.due THEN
        hit_bound := treadle.promote_due(now);
    END IF;
    IF pending.has_rechecks THEN
        hit_bound := treadle.recheck_gates(now) OR hit_bound;
    END IF;
    IF pending.gates_opened THEN
        IF treadle.open_gates(now) THEN  -- changed limits take two rounds: to list the gates, and to wake them
            hit_bound := treadle.open_gates(now) OR hit_bound;
        END IF;
    END IF;

    IF claimed.raises_floors AND claimed.floored <> '{}' THEN  -- each in turn, since no claim reaches an empty queue
        PERFORM treadle.raise_floor(
            claimed.floored[(this_number / ${FLOOR_EXCHANGES}) % cardinality(claimed.floored) + 1], now);
    END IF;
    IF pending.repeated THEN
        claimed := treadle.repeat_claims(claimed);
    END IF;
    FOR n IN 0 .. jsonb_array_length(claim_requests) - 1 LOOP
        wanted := wanted + (claim_requests -> n ->> 2)::integer;  -- the request's limit
        IF pending.repeated IS NOT TRUE AND pending.sealed IS NOT TRUE AND NOT pending.undeclared THEN
            goal := claimed.jobs + (claim_requests -> n ->> 2)::integer;
            claimed.passed_over := false;
            claimed := treadle.fill_request(claimed, claim_requests -> n);
            IF claimed.passed_over AND claimed.jobs < goal THEN
                unfinished := unfinished
                    || jsonb_build_array(jsonb_set(claim_requests -> n, '{2}', to_jsonb(goal - claimed.jobs)));
            END IF;
        END IF;
    END LOOP;
    -- Every other lane has been served, so park those that were passed over: a few jobs, as a new job must wait for it.
    FOR n IN 0 .. jsonb_array_length(unfinished) - 1 LOOP
        claimed.may_pass_over := false;
        claimed.work_budget := least(claimed.work_budget, work_budget / 4);
        claimed := treadle.fill_request(claimed, unfinished -> n);
    END LOOP;
    IF claimed.work_budget < work_budget THEN  -- a job may have parked for want of a key
        pending.needs_followup := (SELECT at FROM treadle.oldest_followup) IS NOT NULL;
    END IF;
    IF claimed.jobs < wanted THEN
        next_at := CASE WHEN hit_bound OR claimed.work_budget <= 0 THEN claimed.now
            ELSE least(treadle.next_work_at(now), treadle.after_busy_gate(claimed.now)) END;
    END IF;
    now := claimed.now;

    -- Record the exchange's number, so that a copy of it claims nothing more. A claim also renews the lease.
    IF claimed.jobs > 0 THEN
        UPDATE treadle.lease_owners SET number = greatest(number, this_number), expires_at = now + lease
        WHERE ctid = pending.owner_address AND id IS NOT DISTINCT FROM holder_id;  -- = could choose the index
        IF NOT FOUND THEN  -- the owner is new, or a heartbeat has moved its row
            INSERT INTO treadle.lease_owners AS known VALUES (holder_id, this_number, now, now + lease)
            ON CONFLICT (id) DO UPDATE SET number = greatest(known.number, this_number), expires_at = now + lease;
        END IF;
    ELSIF request ? 'resent' THEN  -- the earlier copy must claim nothing, since nobody would read its reply
        INSERT INTO treadle.lease_owners AS known VALUES (holder_id, this_number, now, now)
        ON CONFLICT (id) DO UPDATE SET number = greatest(known.number, this_number);
    END IF;
    reply := json_build_array(now, claimed.batches, overruled, next_at, pending.needs_followup);
    -- The server commits only once it has sent the reply. Until then, heartbeats would wait for the lease owner's row.
    IF pg_column_size(reply) > longest_claims AND request ? 'worker' THEN
        reply := json_build_array(now, NULL, overruled, next_at, pending.needs_followup);
    END IF;
    RETURN reply;
END $$;

-- Takes [lease owner's id, token], and returns the batches of claims that still run under that token.
CREATE FUNCTION treadle.entry_claims(request jsonb, now bigint DEFAULT NULL) RETURNS json LANGUAGE plpgsql AS $$
BEGIN
    RETURN to_json((treadle.repeat_claims(
        ROW(request ->> 0, request ->> 1, now, false, 0, '{}'::json[], 0, false, false, '{}', false))).batches);
END $$;

-- Writes progress and renews a lease. Takes {"owner": [id, lease, about], "progress": [[id, token, progress], ...]}.
-- Returns [[id, token, stop request], ...] for the jobs that the lease owner holds.
CREATE FUNCTION treadle.entry_heartbeat(request jsonb, now bigint DEFAULT NULL) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    holder_id text := request -> 'owner' ->> 0;
    lease bigint := (request -> 'owner' ->> 1)::bigint;
    owner_about text := request -> 'owner' ->> 2;
    reports jsonb := request -> 'progress';
    job_id text;
    job_token text;
    job_progress text;
BEGIN
    FOR job_id, job_token, job_progress IN
        SELECT report ->> 0, report ->> 1, report ->> 2 FROM jsonb_array_elements(reports) AS report
    LOOP
        INSERT INTO treadle.progress AS known
        SELECT seq, claimed_version, job_progress FROM treadle.running
        WHERE id = job_id AND token = job_token
        UNION ALL
        SELECT seq, claimed_version, job_progress FROM treadle.history
        WHERE id = job_id AND token = job_token AND state = 'completed' AND claimed_version IS NOT NULL
        ON CONFLICT (seq) DO UPDATE SET claimed_version = excluded.claimed_version, value = excluded.value
        WHERE known.claimed_version <= excluded.claimed_version;
    END LOOP;
    now := coalesce(now, treadle.clock());
    INSERT INTO treadle.lease_owners
    VALUES (holder_id, 0, now, now + lease, owner_about)
    ON CONFLICT (id) DO UPDATE SET seen_at = now, expires_at = excluded.expires_at, about = excluded.about;
    RETURN (
        SELECT coalesce(json_agg(json_build_array(id, token, running.request)), '[]') FROM treadle.running
        WHERE holder = holder_id
    );
END $$;
