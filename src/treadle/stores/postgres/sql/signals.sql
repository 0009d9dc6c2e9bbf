-- The SQL interface's `send`. workflows/inbox.py describes the records, and this repeats its `delivery`.

-- Checks a signal's name or a send's id.
CREATE FUNCTION treadle.check_send_name(what text, name text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM treadle.setting_of('id', coalesce(to_jsonb(name), '""'));
EXCEPTION WHEN invalid_parameter_value THEN
    PERFORM treadle.raise_invalid(
        '%s must have 1 to ${LONGEST_NAME} characters, with no control character and no space at either end.', what);
END $$;

-- Public: gives a job a value for a `wait`, and returns whether the job took it. Only a worker can check its type.
CREATE FUNCTION treadle.send(job_id text, signal text, value jsonb, id text DEFAULT NULL)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    signal_name text := treadle.stripped(signal);
    value_text text := coalesce(value::text, 'null');
    job_scope text := '${JOB_SCOPE_PREFIX}' || job_id;
    job treadle.live;
    manifest jsonb;
    inbox text;
    counts jsonb;
    sent bigint;
    untaken integer;
    size bigint;
    puts jsonb;
    now bigint;
BEGIN
    PERFORM treadle.check_writable();
    PERFORM treadle.check_send_name('A signal''s name', signal_name);
    IF id IS NOT NULL THEN
        PERFORM treadle.check_send_name('The id', id);
    END IF;
    job := treadle.lock_job(job_id);
    manifest := treadle.record_at('${TASKS}', job.task);
    IF treadle.is_oversized(manifest, value_text) THEN
        PERFORM treadle.raise_invalid('The value of signal %s takes more than max_payload, which is %s bytes.',
            signal_name, manifest ->> 'max_payload');
    ELSIF value @? 'strict $.**{${MAX_DEPTH}} ? (@.type() == "array" || @.type() == "object")' THEN
        PERFORM treadle.raise_invalid('The value is nested more than ${MAX_DEPTH} levels deep.');
    END IF;
    IF job.id IS NULL OR job.state IN ('completed', 'cancelled') OR job.request IN ('cancel', 'remove')
        OR EXISTS (SELECT FROM treadle.records WHERE scope = job_scope AND name = 'sent:' || id) THEN
        RETURN false;
    END IF;
    inbox := 'inbox:' || coalesce(treadle.spec_field(job.spec, 'inbox'), '0');
    counts := coalesce(treadle.record_at(job_scope, inbox), '[0, 0, 0]');
    sent := counts ->> 0;
    untaken := counts ->> 1;
    size := (counts ->> 2)::bigint + octet_length(value_text);
    IF untaken >= ${INBOX_VALUES} OR size > ${INBOX_BYTES} THEN
        RAISE EXCEPTION USING ERRCODE = 'program_limit_exceeded', MESSAGE = format(
            'Job %s has no room for this value: it may hold ${INBOX_VALUES} values that no wait has taken, '
            'of ${INBOX_BYTES} bytes in all. Nothing was sent.', job_id);
    END IF;
    now := treadle.clock();
    puts := jsonb_build_array(
        jsonb_build_array(job_scope, inbox, jsonb_build_array(sent + 1, untaken + 1, size)::text),
        jsonb_build_array(job_scope,
            concat_ws(':', inbox, octet_length(signal_name), signal_name, lpad(sent::text, 16, '0')),
            now || ' ' || value_text));
    IF id IS NOT NULL THEN
        puts := puts || jsonb_build_array(jsonb_build_array(job_scope, 'sent:' || id, 'sent'));
    END IF;
    PERFORM treadle.patch_job(job, CASE  -- with no fields, it only raises the version
        WHEN job.state IN ('waiting', 'scheduled') AND treadle.spec_field(job.spec, 'wait_token') = job.token
            AND treadle.spec_field(job.spec, 'wait_signal') = signal_name
        THEN jsonb_build_object('state', 'ready', 'run_at', now) ELSE '{}' END, now);
    PERFORM treadle.put_records(puts, now);
    RETURN true;
END $$;

DO $$
BEGIN
    PERFORM treadle.pin_plans('treadle.send(text, text, jsonb, text)'::regprocedure::oid);
END $$;
