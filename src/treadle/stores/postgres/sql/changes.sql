-- Applying a `Change`: patches to jobs, writes to records and new jobs, all or none.

-- Refuses a change whose job or record is no longer as the caller read it.
CREATE FUNCTION treadle.refuse_stale() RETURNS void LANGUAGE sql AS $$
    SELECT treadle.refuse('The change was made from an old read.', '["stale"]')
$$;

-- Sets fields of a locked job, and saves it.
CREATE FUNCTION treadle.patch_job(job treadle.live, fields jsonb, now bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    job.run_at := coalesce((fields ->> 'run_at')::bigint, job.run_at);
    job.attempt := coalesce((fields ->> 'attempt')::integer, job.attempt);
    job.has_followup := coalesce((fields ->> 'has_followup')::boolean, job.has_followup);
    job.spec := coalesce(fields ->> 'spec', job.spec);
    job.request := CASE WHEN fields ? 'request' THEN fields ->> 'request' ELSE job.request END;
    job.result := CASE WHEN fields ? 'result' THEN fields ->> 'result' ELSE job.result END;
    job.errors := CASE WHEN fields ? 'errors' THEN fields ->> 'errors' ELSE job.errors END;
    IF fields ? 'args' THEN
        job := treadle.with_args(job, fields ->> 'args');
    END IF;
    IF fields ? 'progress' THEN
        DELETE FROM treadle.progress WHERE seq = job.seq;
    END IF;
    IF fields ? 'holder' AND job.state = 'running' THEN
        job.holder := fields ->> 'holder';
    END IF;
    IF fields ? 'keep' THEN
        job.keep_completed := (fields -> 'keep' ->> 0)::bigint;
        job.keep_cancelled := (fields -> 'keep' ->> 1)::bigint;
        job.keep_failed := (fields -> 'keep' ->> 2)::bigint;
        job.prune_at := treadle.prune_time(job);
    END IF;
    IF job.dedupe = fields -> 'dedupe_key' ->> 0 THEN
        INSERT INTO treadle.dedupe_keys SELECT fields -> 'dedupe_key' ->> 1, id, until FROM treadle.dedupe_keys
        WHERE key = job.dedupe AND id = job.id ON CONFLICT DO NOTHING;
        IF FOUND THEN
            PERFORM treadle.drop_keys(ARRAY[job.dedupe], ARRAY[job.id]);
            job.dedupe := fields -> 'dedupe_key' ->> 1;
        END IF;
    END IF;
    IF fields ? 'keys' THEN
        job.keys := nullif(fields -> 'keys', '[]');
    END IF;
    IF fields ? 'keys' OR (job.parked_on = '${NEEDS_KEYS}' AND fields ?| '{queue, state}') THEN
        job := treadle.unpark(job);
    END IF;
    IF fields ? 'ordered_gates' THEN
        job := treadle.patch_ordered_gates(treadle.unpark(job), fields -> 'ordered_gates');
    END IF;
    IF fields ->> 'queue' <> job.queue THEN
        job := treadle.unpark(job);
        INSERT INTO treadle.moves
        VALUES (now, 1, job.queue, job.task, job.state, NULL), (now, 1, fields ->> 'queue', job.task, NULL, job.state);
        job.queue := fields ->> 'queue';
        job.lane := treadle.lane_of(job.queue, job.task);
    END IF;
    IF fields ->> 'state' <> job.state THEN
        IF job.state = 'running' THEN
            job.token := NULL;
        END IF;
        job := treadle.move_job(job, fields ->> 'state', now);
    END IF;
    IF fields ? 'needs_followup' THEN
        job.followup_since := CASE WHEN (fields -> 'needs_followup')::boolean
            THEN coalesce(job.followup_since, now) END;
    END IF;
    PERFORM treadle.save_job(job);
END $$;

-- Locks the jobs of {id: token}, each of which must be running under its token. It does not wait for a lock, since one
-- change may carry the steps of many jobs, and a user's open transaction must hold up only its own.
CREATE FUNCTION treadle.lock_held(held jsonb) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (
        SELECT FROM jsonb_each_text(held) AS wanted WHERE (
            SELECT token FROM treadle.running WHERE id = wanted.key AND state = 'running' FOR UPDATE SKIP LOCKED
        ) IS DISTINCT FROM wanted.value
    ) THEN
        PERFORM treadle.refuse_stale();
    END IF;
END $$;

-- Applies [[id, version, fields], ...] in order. Null fields delete the job, and empty ones only check its version.
CREATE FUNCTION treadle.patch_jobs(patches jsonb, now bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    patch jsonb;
    read_version bigint;
    fields jsonb;
    job treadle.live;
BEGIN
    IF jsonb_array_length(patches) > 1 THEN  -- lock in order of id, so that two changes cannot deadlock
        FOR patch IN SELECT each FROM jsonb_array_elements(patches) AS each ORDER BY (each ->> 0) COLLATE "C" LOOP
            job := treadle.lock_job(patch ->> 0);
        END LOOP;
    END IF;
    FOR n IN 0 .. jsonb_array_length(patches) - 1 LOOP
        patch := patches -> n;
        read_version := (patch ->> 1)::bigint;
        fields := patch -> 2;
        job := treadle.lock_job(patch ->> 0);
        IF job.version IS DISTINCT FROM read_version THEN
            PERFORM treadle.refuse_stale();
        ELSIF fields = 'null' THEN
            PERFORM treadle.delete_job(job, now);
        ELSIF fields <> '{}' THEN
            PERFORM treadle.patch_job(job, fields, now);
        END IF;
    END LOOP;
END $$;

-- Writes [[scope, name, value], ...], where a null value deletes. A fourth item is the value that the record must have
-- now.
CREATE FUNCTION treadle.put_records(puts jsonb, now bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    put_scope text;
    put_name text;
    new_value text;
    is_checked boolean;
    expected text;
    old text;
    limits_changed boolean := false;
    rules_changed boolean := false;  -- also by an override or a pause of all of a rule's gates
    paces text[] := '{}';  -- [scope, name] of each changed record that may set a bucket's pace
BEGIN
    FOR put_scope, put_name, new_value, is_checked, expected IN
        SELECT put ->> 0, put ->> 1, put ->> 2, jsonb_array_length(put) > 3, put ->> 3
        FROM jsonb_array_elements(puts) AS put ORDER BY 1, 2
    LOOP
        LOOP  -- an absent record is locked by inserting it
            SELECT value INTO old FROM treadle.records WHERE scope = put_scope AND name = put_name FOR UPDATE;
            EXIT WHEN FOUND;
            INSERT INTO treadle.records VALUES (put_scope, put_name, coalesce(new_value, '')) ON CONFLICT DO NOTHING;
            EXIT WHEN FOUND;
        END LOOP;
        IF is_checked AND expected IS DISTINCT FROM old THEN
            PERFORM treadle.refuse_stale();
        ELSIF new_value IS NULL THEN
            DELETE FROM treadle.records WHERE scope = put_scope AND name = put_name;
        ELSIF new_value <> old THEN
            UPDATE treadle.records SET value = new_value WHERE scope = put_scope AND name = put_name;
        END IF;
        IF put_scope = '${LIMITS}' THEN
            PERFORM treadle.note_fair_rule(put_name, old, new_value);
        END IF;
        limits_changed := limits_changed OR (put_scope = '${LIMITS}' AND new_value IS DISTINCT FROM old);
        CONTINUE WHEN new_value IS NOT DISTINCT FROM old;
        IF put_scope IN ('${OVERRIDES}', '${GATE_PAUSES}') THEN  -- the name is of a gate, or of a keyed rule
            INSERT INTO treadle.wakeups (gate) VALUES (put_name), (put_name || '#');
            rules_changed := rules_changed OR strpos(put_name, ':#') = 0;
        END IF;
        IF put_scope IN ('${LIMITS}', '${OVERRIDES}') THEN
            paces := paces || ARRAY[[put_scope, put_name]];
        END IF;
    END LOOP;
    -- Last, since gates' locks come after every record's. The wakeups would miss a job that an old rule is parking.
    IF limits_changed OR rules_changed THEN
        PERFORM treadle.lock_all_gates();
    END IF;
    FOR n IN 1 .. cardinality(paces) / 2 LOOP
        PERFORM treadle.retime_buckets(paces[n][1], paces[n][2], now);
    END LOOP;
    IF limits_changed THEN
        INSERT INTO treadle.wakeups (gate) VALUES (NULL);  -- any gate may have opened
    END IF;
END $$;

-- Applies {"job_groups", "held", "patches", "puts"}, the last three optional. Returns {"absorbed": what `add_jobs`
-- returns}, or {"refused": reason} with nothing written.
CREATE FUNCTION treadle.try_change(request jsonb, now bigint) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    reason text;
BEGIN
    IF request ? 'held' THEN
        PERFORM treadle.lock_held(request -> 'held');
    END IF;
    IF request ? 'patches' THEN
        PERFORM treadle.patch_jobs(request -> 'patches', now), treadle.notify_waiters('{}', request -> 'patches');
    END IF;
    IF request ? 'puts' THEN
        PERFORM treadle.put_records(request -> 'puts', now);
    END IF;
    RETURN json_build_object('absorbed', treadle.add_jobs(request -> 'job_groups', now));
EXCEPTION WHEN SQLSTATE 'TR001' THEN
    GET STACKED DIAGNOSTICS reason = PG_EXCEPTION_DETAIL;
    RETURN json_build_object('refused', reason::json);
END $$;

-- Runs `try_change` so that a resend is safe. Every copy of a request has the same id in "call", and they take turns.
-- With "receipt", the first reply is stored, and later copies get it.
CREATE FUNCTION treadle.entry_change(request jsonb, now bigint DEFAULT NULL) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    call_id text := request ->> 'call';
    answer json;
BEGIN
    PERFORM pg_advisory_xact_lock(treadle.lock_key('call:' || call_id));
    IF request ? 'receipt' THEN
        SELECT reply INTO answer FROM treadle.receipts WHERE id = call_id::uuid;
        IF FOUND THEN
            RETURN answer;
        END IF;
    END IF;
    now := coalesce(now, treadle.clock());
    answer := treadle.try_change(request, now);
    IF request ? 'receipt' THEN
        INSERT INTO treadle.receipts VALUES (call_id::uuid, now, answer);
    END IF;
    IF (request ? 'patches' OR (request ? 'puts' AND NOT request ? 'held')) AND answer -> 'refused' IS NULL THEN
        -- The next exchange would open the gates too, but until then a read would show jobs parked on an open gate.
        IF (SELECT number FROM treadle.wakeups ORDER BY number LIMIT 1) IS NOT NULL THEN
            PERFORM treadle.open_gates(now, false);
        END IF;
        PERFORM treadle.notify_workers();
    END IF;
    -- Fold in one call of 256, so that counting stays cheap while no worker sweeps. Also fold after each page of a bulk
    -- action, which leaves a move for each job: reading the next page would add them all up again.
    IF call_id LIKE '00%' OR jsonb_array_length(request -> 'patches') >= 50 THEN
        PERFORM treadle.fold_moves();
    END IF;
    RETURN answer;
END $$;

-- Stores jobs in a user's transaction. It takes and returns what `try_change` does.
CREATE FUNCTION treadle.entry_enqueue_in(request jsonb, now bigint DEFAULT NULL) RETURNS json LANGUAGE plpgsql AS $$
BEGIN
    RETURN treadle.try_change(request, coalesce(now, treadle.clock()));
END $$;

-- Applies a change in a user's transaction. It takes and returns what `try_change` does. Opening gates and folding
-- moves are left to other calls, and `notify_workers` is passed by, since each would keep a shared resource locked.
CREATE FUNCTION treadle.entry_change_in(request jsonb, now bigint DEFAULT NULL) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    answer json := treadle.try_change(request, coalesce(now, treadle.clock()));
BEGIN
    IF request ?| '{patches, puts}' AND answer -> 'refused' IS NULL THEN
        PERFORM pg_notify('treadle.wake', '');
    END IF;
    RETURN answer;
END $$;

-- Records one outcome in a user's transaction. Returns false, with nothing written, if it would be overruled.
CREATE FUNCTION treadle.entry_settle_in(request jsonb, now bigint DEFAULT NULL) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    job_id text := request ->> 0;
    claim_token text := request ->> 1;
BEGIN
    -- A job that this attempt has lost is not even locked: the transaction would hold up its new holder.
    IF NOT EXISTS (
        SELECT FROM treadle.running WHERE id = job_id AND token = claim_token AND running.request IS NULL
    ) THEN
        RETURN 'false';
    END IF;
    PERFORM treadle.notify_waiter(job_id);
    RETURN to_json(treadle.settle_job(request, false, coalesce(now, treadle.clock())) IS NULL);
END $$;
