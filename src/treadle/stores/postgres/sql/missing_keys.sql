-- Giving jobs the limit keys that they lack, for callers with no Python. This repeats limits/missing_keys.py.

-- Computes the keys of a batch of a task's jobs that are parked for want of one, and returns whether there were any. It
-- leaves to a Python worker a job whose arguments are no object that jsonb can hold.
CREATE FUNCTION treadle.add_missing_keys(of_task text) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    manifest jsonb := treadle.manifest_of(of_task);
    parked record;
    job treadle.live;
    arguments jsonb;
    missing jsonb;
BEGIN
    FOR parked IN
        SELECT live AS job, given
        FROM treadle.live, treadle.jsonb_or_string(coalesce(args, treadle.large_args(id))) AS given
        WHERE parked_on = '${NEEDS_KEYS}' AND task = of_task AND jsonb_typeof(given) = 'object'
        ORDER BY lane, priority, rank, seq LIMIT 1000 FOR UPDATE OF live SKIP LOCKED
    LOOP
        job := parked.job;
        arguments := treadle.with_defaults(manifest, parked.given);
        SELECT jsonb_agg(DISTINCT jsonb_build_array(rule -> 'name',
            coalesce(treadle.gate_key(manifest, arguments, rule -> 'per'), '${EXEMPT}')))
        INTO missing FROM jsonb_array_elements(treadle.rules_of(job.queue, ARRAY[of_task]) -> of_task) AS rule
        WHERE (rule -> 'keyed')::boolean
            AND NOT EXISTS (SELECT FROM jsonb_array_elements(job.keys) AS pair WHERE pair -> 0 = rule -> 'name');
        PERFORM treadle.patch_job(job, jsonb_build_object(
            'keys', coalesce(job.keys, '[]') || coalesce(missing, '[]'),
            'needs_followup', job.has_followup  -- a job with dependants may have been flagged for them too
        ), treadle.clock());
    END LOOP;
    RETURN FOUND;
END $$;
