-- Giving jobs the limit keys that they lack, for callers with no Python. This repeats limits/missing_keys.py.

-- Computes the keys of a batch of a task's jobs that are parked for want of one, and returns whether there were any. It
-- fails a job whose cost could never fit, and leaves to a Python worker one whose arguments are no object that
-- jsonb can hold.
CREATE FUNCTION treadle.add_missing_keys(of_task text) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    manifest jsonb := treadle.manifest_of(of_task);
    parked record;
    job treadle.live;
    arguments jsonb;
    rules jsonb;
    fresh jsonb;
    keys jsonb;
    gates jsonb;
    why text;
BEGIN
    FOR parked IN
        SELECT live AS job, given
        FROM treadle.live, treadle.jsonb_or_string(coalesce(args, treadle.large_args(id))) AS given
        WHERE parked_on = '${NEEDS_KEYS}' AND task = of_task AND jsonb_typeof(given) = 'object'
        ORDER BY lane, priority, rank, seq LIMIT 1000 FOR UPDATE OF live SKIP LOCKED
    LOOP
        job := parked.job;
        arguments := treadle.with_meta(
            treadle.read_arguments(manifest, parked.given), treadle.jsonb_or_string(job.spec) -> 'meta');
        rules := treadle.rules_of(job.queue, ARRAY[of_task]) -> of_task;
        fresh := treadle.job_keys(manifest, arguments, rules);
        SELECT (fresh -> 'keys') || coalesce(jsonb_object_agg(pair ->> 0, pair -> 1), '{}') INTO keys
        FROM jsonb_array_elements(job.keys) AS pair
        WHERE NOT ((pair ->> 0) ^@ '${COST_PREFIX}' AND fresh -> 'keys' ? (pair ->> 0));
        SELECT jsonb_agg(jsonb_build_array(gate, skip_failed)) INTO gates
        FROM jsonb_each(fresh -> 'ordered_gates') AS each (gate, skip_failed)
        WHERE NOT EXISTS (  -- the job has a gate or a key of the same rule
            SELECT FROM jsonb_array_elements(coalesce(job.ordered_gates, '[]') || coalesce(job.keys, '[]')) AS pair
            WHERE split_part((pair ->> 0) || '#', ':#', 1) = split_part(gate || '#', ':#', 1));
        SELECT min(treadle.why_unfit(rule, arguments, coalesce(
            (SELECT value::bigint FROM treadle.records  -- a gate's own override goes before its rule's
            WHERE scope = '${OVERRIDES}' AND value ~ '^[1-9][0-9]{0,17}$'
                AND name IN (rule ->> 'name', (rule ->> 'name') || '#' || (keys ->> (rule ->> 'name')))
            ORDER BY name DESC LIMIT 1),
            (rule ->> 'max')::bigint)))
        INTO why FROM jsonb_array_elements(rules) AS rule WHERE treadle.has_cost(manifest, rule);
        PERFORM treadle.patch_job(job, jsonb_strip_nulls(jsonb_build_object(
            'keys', coalesce(treadle.as_pairs(keys), '[]'),
            'ordered_gates', coalesce(job.ordered_gates, '[]') || gates,
            'state', CASE WHEN why IS NOT NULL THEN 'failed' END,
            'errors', CASE WHEN why IS NOT NULL THEN
                treadle.with_error(job, '${COST_ERROR}', format('It can never start: %s.', why), treadle.clock()) END,
            'needs_followup', job.has_followup  -- a job with dependants may have been flagged for them too
        )), treadle.clock());
    END LOOP;
    RETURN FOUND;
END $$;
