SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
CREATE SCHEMA sample_namespace;
CREATE TYPE sample_namespace.busy_lane AS (
	lane bigint,
	queue text COLLATE pg_catalog."C",
	task text COLLATE pg_catalog."C"
);
CREATE TYPE sample_namespace.claim_result AS (
	holder text,
	token text,
	now bigint,
	follows_clock boolean,
	jobs integer,
	batches json[],
	work_budget integer,
	may_pass_over boolean,
	passed_over boolean,
	floored text[],
	raises_floors boolean
);
CREATE TYPE sample_namespace.lead AS (
	turn integer,
	line text,
	lane bigint,
	priority integer,
	seq bigint,
	size integer,
	key_rank double precision,
	behind tid[],
	first_seq bigint,
	is_simple boolean
);
CREATE TYPE sample_namespace.pass AS (
	turn bigint,
	id text,
	gate text,
	kind text,
	most bigint,
	period bigint,
	number bigint,
	level double precision,
	rule_name text,
	address tid,
	next_turn bigint,
	forgotten bigint
);
CREATE TYPE sample_namespace.refusal AS (
	turn integer,
	gate text,
	gate_address tid,
	due bigint
);
CREATE TYPE sample_namespace.task_rule AS (
	task text COLLATE pg_catalog."C",
	name text,
	keyed boolean,
	kind text,
	most bigint,
	period bigint,
	burst bigint,
	rule jsonb
);
CREATE TABLE sample_namespace.live (
seq bigint NOT NULL,
lane bigint NOT NULL,
version bigint NOT NULL,
enqueued_at bigint NOT NULL,
run_at bigint NOT NULL,
started_at bigint,
finished_at bigint,
expires_at bigint,
prune_at bigint,
followup_since bigint,
claimed_version bigint,
keep_completed bigint,
keep_cancelled bigint,
keep_failed bigint,
priority integer NOT NULL,
attempt integer NOT NULL,
has_followup boolean NOT NULL,
id text NOT NULL COLLATE pg_catalog."C",
state text NOT NULL COLLATE pg_catalog."C",
queue text NOT NULL COLLATE pg_catalog."C",
task text NOT NULL COLLATE pg_catalog."C",
holder text COLLATE pg_catalog."C",
token text COLLATE pg_catalog."C",
outcome text COLLATE pg_catalog."C",
request text COLLATE pg_catalog."C",
parked_on text COLLATE pg_catalog."C",
woken_from text[] COLLATE pg_catalog."C",
permits text[] COLLATE pg_catalog."C",
dedupe text COLLATE pg_catalog."C",
dedupe_frees text COLLATE pg_catalog."C",
keys jsonb,
ordered_gates jsonb,
spec text NOT NULL,
args text,
errors text,
result text,
rank double precision DEFAULT 0 NOT NULL
)
WITH (autovacuum_vacuum_scale_factor='0', autovacuum_vacuum_threshold='2000', autovacuum_vacuum_cost_delay='0', vacuum_index_cleanup='on', vacuum_truncate='false');
CREATE FUNCTION sample_namespace.absorb(job sample_namespace.live, job_group jsonb, now bigint) RETURNS text
LANGUAGE plpgsql
AS $$
DECLARE
other "sample_namespace".live := "sample_namespace".read_absorber(job.id, now);
key_owner text;
BEGIN
IF other.task <> job.task THEN
PERFORM "sample_namespace".refuse(format('The id %L belongs to a job of task %L.', job.id, other.task),
json_build_array('taken', job.id, other.task));
END IF;
IF other.id IS NOT NULL OR job.dedupe IS NULL THEN
RETURN other.id;
END IF;
SELECT id INTO key_owner FROM "sample_namespace".dedupe_keys WHERE key = job.dedupe AND coalesce(until > now, true);
IF key_owner IS NULL THEN
RETURN NULL;
END IF;
other := "sample_namespace".read_absorber(key_owner, now);
IF other.dedupe IS DISTINCT FROM job.dedupe OR (other.id = job_group ->> 'parent' AND other.state = 'running') THEN
RETURN NULL;
END IF;
IF other.expires_at <= now OR other.request <> 'fail' OR (other.request = 'fail' AND other.dedupe_frees IS NOT NULL)
THEN
RETURN NULL;
END IF;
IF (job_group -> 'dedupe' ->> 'replace')::boolean AND job.lane <> other.lane
AND job.ordered_gates IS DISTINCT FROM other.ordered_gates
THEN
RETURN NULL;
END IF;
IF other.started_at IS NULL THEN
PERFORM "sample_namespace".merge_into(other, job, job_group -> 'dedupe', now);
END IF;
RETURN other.id;
END $$;
CREATE FUNCTION sample_namespace.add_jobs(job_groups jsonb, now bigint) RETURNS json
LANGUAGE plpgsql
AS $_$
DECLARE
contested boolean := job_groups @? '$[*].custom_id' OR job_groups @? '$[*].dedupe' OR job_groups @? '$[*].max_size';
has_needs boolean := job_groups @? '$[*].needs';
job_group jsonb;
job "sample_namespace".live;
job_index integer := 0;
added integer;
uncounted "sample_namespace".moves[] := '{}';
absorber text;
absorbed json[] := '{}';
aliases jsonb := '{}';
unused_ids text[] := '{}';
unused_keys text[] := '{}';
BEGIN
IF contested THEN
PERFORM "sample_namespace".lock_contested(job_groups);
END IF;
FOR n IN 0 .. jsonb_array_length(job_groups) - 1 LOOP
job_group := job_groups -> n;
job := "sample_namespace".job_from_template(job_group, now);
added := jsonb_array_length(job_group -> 'ids');
IF "sample_namespace".store_set(job, job_group) THEN
job_index := job_index + added;
IF aliases <> '{}' THEN
aliases := aliases - "sample_namespace".text_array(job_group -> 'ids');
END IF;
ELSE
FOR job.id, job.args IN
SELECT jsonb_array_elements_text(job_group -> 'ids'), jsonb_array_elements_text(job_group -> 'args')
LOOP
absorber := "sample_namespace".absorb(job, job_group, now);
IF absorber IS NULL THEN
aliases := aliases - job.id;
PERFORM "sample_namespace".store_job(job, job_group, aliases);
ELSE
added := added - 1;
absorbed := absorbed || json_build_array(job_index, absorber);
IF absorber = job.id THEN
unused_keys := unused_keys || job.dedupe;
ELSE
unused_ids := unused_ids || job.id;
IF has_needs THEN
aliases := aliases || jsonb_build_object(job.id, absorber);
END IF;
END IF;
END IF;
job_index := job_index + 1;
END LOOP;
END IF;
IF added > 0 THEN
uncounted := uncounted || ROW(now, added, job.queue, job.task, NULL, job.state, 0)::"sample_namespace".moves;
IF job_group ? 'max_size' THEN
PERFORM "sample_namespace".count_new(uncounted);
uncounted := '{}';
PERFORM "sample_namespace".check_room(job.queue, (job_group ->> 'max_size')::bigint);
END IF;
END IF;
END LOOP;
PERFORM "sample_namespace".count_new(uncounted);
IF contested AND cardinality(absorbed) > 0 THEN
DELETE FROM "sample_namespace".dedupe_keys WHERE key = ANY (unused_keys) AND id IS NULL;
DELETE FROM "sample_namespace".custom_ids AS locked
WHERE id = ANY (unused_ids) AND (SELECT seq FROM "sample_namespace".stored WHERE id = locked.id LIMIT 1) IS NULL;
END IF;
RETURN to_json(absorbed);
END $_$;
CREATE FUNCTION sample_namespace.add_missing_keys(of_task text) RETURNS boolean
LANGUAGE plpgsql
AS $_$
DECLARE
manifest jsonb := "sample_namespace".manifest_of(of_task);
parked record;
job "sample_namespace".live;
arguments jsonb;
rules jsonb;
fresh jsonb;
keys jsonb;
gates jsonb;
why text;
BEGIN
FOR parked IN
SELECT live AS job, given
FROM "sample_namespace".live, "sample_namespace".jsonb_or_string(coalesce(args, "sample_namespace".large_args(id))) AS given
WHERE parked_on = 'needs keys' AND task = of_task AND jsonb_typeof(given) = 'object'
ORDER BY lane, priority, rank, seq LIMIT 1000 FOR UPDATE OF live SKIP LOCKED
LOOP
job := parked.job;
arguments := "sample_namespace".with_meta(
"sample_namespace".read_arguments(manifest, parked.given), "sample_namespace".jsonb_or_string(job.spec) -> 'meta');
rules := "sample_namespace".rules_of(job.queue, ARRAY[of_task]) -> of_task;
fresh := "sample_namespace".job_keys(manifest, arguments, rules);
SELECT (fresh -> 'keys') || coalesce(jsonb_object_agg(pair ->> 0, pair -> 1), '{}') INTO keys
FROM jsonb_array_elements(job.keys) AS pair
WHERE NOT ((pair ->> 0) ^@ 'cost ' AND fresh -> 'keys' ? (pair ->> 0));
SELECT jsonb_agg(jsonb_build_array(gate, skip_failed)) INTO gates
FROM jsonb_each(fresh -> 'ordered_gates') AS each (gate, skip_failed)
WHERE NOT EXISTS (  -- the job has a gate or a key of the same rule
SELECT FROM jsonb_array_elements(coalesce(job.ordered_gates, '[]') || coalesce(job.keys, '[]')) AS pair
WHERE split_part((pair ->> 0) || '#', ':#', 1) = split_part(gate || '#', ':#', 1));
SELECT min("sample_namespace".why_unfit(rule, arguments, coalesce(
(SELECT value::bigint FROM "sample_namespace".records  -- a gate's own override goes before its rule's
WHERE scope = 'overrides' AND value ~ '^[1-9][0-9]{0,17}$'
AND name IN (rule ->> 'name', (rule ->> 'name') || '#' || (keys ->> (rule ->> 'name')))
ORDER BY name DESC LIMIT 1),
(rule ->> 'max')::bigint)))
INTO why FROM jsonb_array_elements(rules) AS rule WHERE "sample_namespace".has_cost(manifest, rule);
PERFORM "sample_namespace".patch_job(job, jsonb_strip_nulls(jsonb_build_object(
'keys', coalesce("sample_namespace".as_pairs(keys), '[]'),
'ordered_gates', coalesce(job.ordered_gates, '[]') || gates,
'state', CASE WHEN why IS NOT NULL THEN 'failed' END,
'errors', CASE WHEN why IS NOT NULL THEN
"sample_namespace".with_error(job, 'CostRefused', format('It can never start: %s.', why), "sample_namespace".clock()) END,
'needs_followup', job.has_followup  -- a job with dependants may have been flagged for them too
)), "sample_namespace".clock());
END LOOP;
RETURN FOUND;
END $_$;
CREATE FUNCTION sample_namespace.add_plain_job(expected_oldest text, job_id text, args text, lane bigint, task text, queue text, priority integer, spec text, delay bigint, keep_completed bigint, keep_cancelled bigint, keep_failed bigint, now bigint) RETURNS boolean
LANGUAGE plpgsql
SET enable_seqscan TO 'off'
SET plan_cache_mode TO 'force_generic_plan'
SET lock_timeout TO '2000'
AS $$
DECLARE
locked boolean := pg_advisory_xact_lock_shared("sample_namespace".lock_key('write')) IS NOT NULL
AND pg_advisory_xact_lock("sample_namespace".lock_key('call:' || job_id)) IS NOT NULL;
state text := CASE WHEN delay <= 0 THEN 'ready' ELSE 'scheduled' END;
BEGIN
now := coalesce(now, "sample_namespace".clock());
IF EXISTS (
SELECT FROM "sample_namespace".stored WHERE id = job_id
UNION ALL
SELECT FROM "sample_namespace".meta WHERE treadle_format > 0 AND (seal IS NOT NULL OR oldest_release <> expected_oldest)
) THEN
RETURN false;
END IF;
INSERT INTO "sample_namespace".live (seq, id, args, lane, version, enqueued_at, run_at, keep_completed, keep_cancelled,
keep_failed, priority, attempt, has_followup, state, queue, task, spec)
VALUES (nextval('"sample_namespace".seq'), job_id, args, lane, 1, now, now + delay, keep_completed, keep_cancelled,
keep_failed, priority, 0, false, state, queue, task, spec);
INSERT INTO "sample_namespace".moves VALUES (now, 1, queue, task, NULL, state);
IF hashtext(job_id) & 1023 = 0 THEN  -- one call in 1024, so that counting stays cheap while no worker sweeps
PERFORM "sample_namespace".entry_fold();
END IF;
RETURN true;
END $$;
CREATE FUNCTION sample_namespace.after_busy_gate(now bigint) RETURNS bigint
LANGUAGE sql STABLE
AS $$
SELECT CASE WHEN current_setting('treadle_gates.busy', true) <> '' THEN now + 2000 END
$$;
CREATE FUNCTION sample_namespace.after_key_expiry(due bigint, dedupe text, job_id text) RETURNS bigint
LANGUAGE plpgsql STABLE STRICT
AS $$
BEGIN
RETURN greatest(due, (SELECT until FROM "sample_namespace".dedupe_keys WHERE key = dedupe AND id = job_id));
END $$;
CREATE FUNCTION sample_namespace.after_lock_wait(now bigint) RETURNS bigint
LANGUAGE sql IMMUTABLE
AS $$
SELECT now + 100000
$$;
CREATE FUNCTION sample_namespace.any_locked(ids text[]) RETURNS boolean
LANGUAGE plpgsql
AS $$
BEGIN
RETURN EXISTS (
SELECT FROM (
SELECT id FROM "sample_namespace".live WHERE id = ANY (ids) AND xmax <> '0'
UNION ALL SELECT id FROM "sample_namespace".running WHERE id = ANY (ids) AND xmax <> '0'
UNION ALL SELECT id FROM "sample_namespace".history WHERE id = ANY (ids) AND xmax <> '0' AND state <> 'completed'
OFFSET 0
) AS touched WHERE NOT "sample_namespace".try_lock_job(id)
);
END $$;
CREATE FUNCTION sample_namespace.applies(manifest jsonb, per jsonb) RETURNS boolean
LANGUAGE sql IMMUTABLE
AS $$
SELECT manifest -> 'parameters' ?& ARRAY(
SELECT split_part(path, '.', 1) FROM jsonb_array_elements_text(per) AS path WHERE NOT path ^@ '@')
$$;
CREATE FUNCTION sample_namespace.args_cost(job_id text) RETURNS integer
LANGUAGE plpgsql STABLE
AS $$
BEGIN
RETURN (SELECT octet_length(args) / 32768 FROM "sample_namespace".payloads WHERE id = job_id);
END $$;
CREATE FUNCTION sample_namespace.as_pairs(object jsonb) RETURNS jsonb
LANGUAGE sql IMMUTABLE
AS $$
SELECT jsonb_agg(jsonb_build_array(name, value)) FROM jsonb_each(object) AS each (name, value)
$$;
CREATE FUNCTION sample_namespace.busy_lanes(names text[]) RETURNS SETOF sample_namespace.busy_lane
LANGUAGE sql STABLE
AS $$
WITH RECURSIVE busy AS (
(SELECT lane, queue, task FROM "sample_namespace".live
WHERE state = 'ready' AND parked_on IS NULL AND task <= names[cardinality(names)] AND lane IS NOT NULL
ORDER BY task DESC, lane DESC LIMIT 1)
UNION ALL
SELECT lower.* FROM busy, LATERAL (SELECT names[width_bucket(busy.task, names)] AS task) AS wanted, LATERAL (
SELECT lane, queue, task FROM "sample_namespace".live
WHERE state = 'ready' AND parked_on IS NULL AND task IS NOT NULL AND lane IS NOT NULL
AND (task, lane)
< (wanted.task, CASE WHEN busy.task = wanted.task THEN busy.lane ELSE 9223372036854775807 END)
ORDER BY task DESC, lane DESC LIMIT 1
) AS lower
)
SELECT * FROM busy WHERE task = names[width_bucket(task, names)]
$$;
CREATE FUNCTION sample_namespace.busy_queues(names text[], tasks jsonb, lowest text, beyond text) RETURNS TABLE(queue text, has_work boolean)
LANGUAGE sql STABLE
AS $$
WITH RECURSIVE busy AS (
(SELECT queue, tasks ? task AS has_work, true AS goes_on FROM "sample_namespace".live
WHERE state = 'ready' AND parked_on IS NULL AND queue >= lowest
AND queue < coalesce(beyond, repeat(E'\xf4\x8f\xbf\xbf', 200 + 1))  -- the last character
ORDER BY queue DESC LIMIT 1)
UNION ALL
SELECT lower.queue, lower.has_work, names IS NOT NULL OR (busy.has_work AND lower.has_work) FROM busy, LATERAL (
SELECT queue, tasks ? task AS has_work FROM "sample_namespace".live
WHERE state = 'ready' AND parked_on IS NULL AND queue >= lowest AND queue < busy.queue
AND queue <= CASE WHEN names IS NULL THEN busy.queue ELSE names[width_bucket(busy.queue, names)] END
ORDER BY queue DESC LIMIT 1
) AS lower
WHERE busy.goes_on
)
SELECT queue, has_work FROM busy WHERE names IS NULL OR queue = names[width_bucket(queue, names)]
$$;
CREATE FUNCTION sample_namespace.busy_queues_by_floors(names text[], tasks jsonb, floored text[]) RETURNS TABLE(busy_queue text, has_work boolean)
LANGUAGE plpgsql STABLE
AS $$
DECLARE
lowest text := '';
name text;
start float8[];
BEGIN
FOREACH name IN ARRAY floored LOOP
RETURN QUERY SELECT * FROM "sample_namespace".busy_queues(names, tasks, lowest, name);
lowest := name || E'\x01';  -- the very next text
CONTINUE WHEN name <> ALL (names);
start := "sample_namespace".queue_start(name);
RETURN QUERY SELECT name, tasks ? task FROM "sample_namespace".live
WHERE queue = name AND state = 'ready' AND parked_on IS NULL
AND (priority, rank, seq) > (start[1]::integer, 0, start[3]::bigint) AND seq > start[3]::bigint
ORDER BY priority, rank, seq LIMIT 1;
END LOOP;
RETURN QUERY SELECT * FROM "sample_namespace".busy_queues(names, tasks, lowest, NULL);
END $$;
CREATE FUNCTION sample_namespace.cancel(id text) RETURNS boolean
LANGUAGE plpgsql
SET enable_seqscan TO 'off'
SET enable_bitmapscan TO 'off'
SET enable_hashjoin TO 'off'
SET enable_mergejoin TO 'off'
SET jit TO 'off'
SET plan_cache_mode TO 'force_generic_plan'
AS $_$
DECLARE
job "sample_namespace".live;
BEGIN
PERFORM "sample_namespace".check_writable();
job := "sample_namespace".lock_job(id);
IF job.id IS NULL OR job.state IN ('completed', 'cancelled') OR job.request IS NOT NULL THEN
RETURN false;
END IF;
IF "sample_namespace".spec_field(job.spec, 'ended_by') IS NOT NULL THEN  -- no other job's retry may revive this one
job.spec := regexp_replace(job.spec, '\}\s*$', ',"ended_by":null}');
END IF;
PERFORM "sample_namespace".patch_job(job, CASE
WHEN job.state = 'running' OR (job.state = 'failed' AND job.followup_since IS NOT NULL)
THEN '{"request": "cancel"}' ELSE '{"state": "cancelled"}' END::jsonb, "sample_namespace".clock());
PERFORM "sample_namespace".notify_waiter(job.id);
RETURN true;
END $_$;
CREATE FUNCTION sample_namespace.canonical(value jsonb) RETURNS text
LANGUAGE plpgsql IMMUTABLE
AS $$
BEGIN
CASE jsonb_typeof(value)
WHEN 'object' THEN
RETURN '{' || (
SELECT coalesce(string_agg(to_json(name) || ':' || "sample_namespace".canonical(part), ','
ORDER BY name COLLATE "C"), '')
FROM jsonb_each(value) AS parts (name, part)) || '}';
WHEN 'array' THEN
RETURN '[' || (
SELECT coalesce(string_agg("sample_namespace".canonical(part), ',' ORDER BY place), '')
FROM jsonb_array_elements(value) WITH ORDINALITY AS parts (part, place)) || ']';
WHEN 'number' THEN
RETURN trim_scale(value::numeric);
ELSE
RETURN coalesce(value::text, 'null');
END CASE;
END $$;
CREATE FUNCTION sample_namespace.check_line(line_name text, now bigint) RETURNS void
LANGUAGE plpgsql
AS $$
DECLARE
first record;
BEGIN
SELECT lane, priority, seq INTO first FROM "sample_namespace".live WHERE parked_on = line_name
ORDER BY lane, priority, rank, seq LIMIT 1;
IF FOUND AND NOT "sample_namespace".is_led(line_name, 0, first.seq, true) THEN
PERFORM "sample_namespace".wake_line(line_name, first.lane, first.priority, first.seq - 1, 1, 0, now);
END IF;
END $$;
CREATE FUNCTION sample_namespace.check_room(in_queue text, max_size bigint) RETURNS void
LANGUAGE plpgsql
AS $$
BEGIN
IF max_size < (
SELECT sum(jobs) FROM "sample_namespace".current_counts WHERE queue = in_queue AND NOT "sample_namespace".is_finished(state)
) THEN
PERFORM "sample_namespace".refuse(format('Queue %L has no room: its max_size is %s unfinished jobs.', in_queue, max_size),
json_build_array('full', in_queue, max_size));
END IF;
END $$;
CREATE FUNCTION sample_namespace.check_send_name(what text, name text) RETURNS void
LANGUAGE plpgsql
AS $$
BEGIN
PERFORM "sample_namespace".setting_of('id', coalesce(to_jsonb(name), '""'));
EXCEPTION WHEN invalid_parameter_value THEN
PERFORM "sample_namespace".raise_invalid(
'%s must have 1 to 200 characters, with no control character and no space at either end.', what);
END $$;
CREATE FUNCTION sample_namespace.check_unique(ids text[]) RETURNS void
LANGUAGE plpgsql
AS $$
BEGIN
IF "sample_namespace".has_one_snapshot() THEN
INSERT INTO "sample_namespace".running SELECT * FROM "sample_namespace".live WHERE id = ANY (ids) ON CONFLICT DO NOTHING;
INSERT INTO "sample_namespace".history SELECT * FROM "sample_namespace".live WHERE id = ANY (ids) ON CONFLICT DO NOTHING;
DELETE FROM "sample_namespace".running WHERE id = ANY (ids);
DELETE FROM "sample_namespace".history WHERE id = ANY (ids);
ELSIF EXISTS (SELECT FROM "sample_namespace".running WHERE id = ANY (ids))
OR EXISTS (SELECT FROM "sample_namespace".history WHERE id = ANY (ids))
THEN
RAISE serialization_failure USING MESSAGE = 'Another transaction stored a job with the same id.';
END IF;
END $$;
CREATE FUNCTION sample_namespace.check_values(manifest jsonb, given jsonb, per jsonb) RETURNS void
LANGUAGE plpgsql
AS $$
DECLARE
path text;
steps text[];
value jsonb;
BEGIN
FOREACH path IN ARRAY "sample_namespace".text_array(per) LOOP
CONTINUE WHEN path ^@ '@';
steps := string_to_array(path, '.');
value := given -> steps[1];
IF value IS NULL AND (cardinality(steps) > 1 OR manifest -> 'factory_defaults' ? path) THEN
PERFORM "sample_namespace".raise_invalid('%s() has a key per %L, but %L was left out, and its default is not stored. '
'Pass a value there, or null.', manifest ->> 'task', path, steps[1]);
END IF;
FOR n IN 2 .. cardinality(steps) LOOP
EXIT WHEN value = 'null';
value := value -> steps[n];
IF value IS NULL THEN
PERFORM "sample_namespace".raise_invalid('%s() has a key per %L, but %L has no %L. Pass a value there, or null.',
manifest ->> 'task', path, array_to_string(steps[:n - 1], '.'), steps[n]);
END IF;
END LOOP;
END LOOP;
END $$;
CREATE FUNCTION sample_namespace.check_writable() RETURNS void
LANGUAGE plpgsql
AS $$
DECLARE
closed jsonb := "sample_namespace".write_refusal(NULL, true, true)::jsonb -> 'closed';
BEGIN
IF closed = 'null' THEN
RAISE serialization_failure USING
MESSAGE = 'The job store was sealed, unsealed or migrated after this transaction began.';
ELSIF closed IS NOT NULL THEN
RAISE object_not_in_prerequisite_state USING MESSAGE = format(
'The job store is sealed, and nothing was written: %s. `treadle unseal` opens it again.',
closed -> 'seal' ->> 1);
END IF;
END $$;
CREATE FUNCTION sample_namespace.checked_args(manifest jsonb, args text) RETURNS jsonb
LANGUAGE plpgsql
AS $_$
DECLARE
task text := manifest ->> 'task';
given jsonb;
name text;
BEGIN
IF "sample_namespace".is_oversized(manifest, args) THEN
PERFORM "sample_namespace".raise_invalid('The arguments of %s() take more than max_payload, which is %s bytes.',
task, manifest ->> 'max_payload');
END IF;
given := args;
IF jsonb_typeof(given) IS DISTINCT FROM 'object' THEN
PERFORM "sample_namespace".raise_invalid('The arguments of %s() must be a JSON object, by parameter name.', task);
ELSIF given @? 'strict $.**{101} ? (@.type() == "array" || @.type() == "object")' THEN
PERFORM "sample_namespace".raise_invalid('The arguments of %s() are nested more than 100 levels deep.', task);
END IF;
FOR name IN SELECT jsonb_object_keys(given - "sample_namespace".text_array(manifest -> 'parameters')) LOOP
PERFORM "sample_namespace".raise_invalid('%s() has no parameter %L. It takes %s.', task, name, manifest ->> 'parameters');
END LOOP;
FOREACH name IN ARRAY "sample_namespace".text_array(manifest -> 'required') LOOP
IF NOT given ? name THEN
PERFORM "sample_namespace".raise_invalid('%s() is missing %L.', task, name);
END IF;
END LOOP;
RETURN given;
END $_$;
CREATE FUNCTION sample_namespace.checked_rules(record_name text, value text) RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE
AS $_$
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
jsonb_build_object('name', 'damaged ' || record_name, 'keyed', false, 'per', '[]'::jsonb, 'max', 0)
);
END $_$;
CREATE FUNCTION sample_namespace.claim(task text, jobs integer DEFAULT 1, lease interval DEFAULT '00:01:00'::interval) RETURNS TABLE(id text, token text, args jsonb, attempt integer)
LANGUAGE plpgsql
SET enable_seqscan TO 'off'
SET enable_bitmapscan TO 'off'
SET enable_hashjoin TO 'off'
SET enable_mergejoin TO 'off'
SET jit TO 'off'
SET plan_cache_mode TO 'force_generic_plan'
AS $$
#variable_conflict use_column
DECLARE
holder_id text := 'fetch-' || gen_random_uuid();
wanted text;
lost "sample_namespace".live;
reply json;
replied_at bigint;
next_at bigint;
taken integer := 0;
round integer := 0;
BEGIN
PERFORM "sample_namespace".check_writable();
wanted := "sample_namespace".manifest_of("sample_namespace".stripped(claim.task)) ->> 'task';
IF (jobs > 0 AND lease > '0' AND extract(epoch FROM lease) <= 3162240000) IS NOT TRUE THEN
PERFORM "sample_namespace".raise_invalid('A claim needs 1 job or more, and a lease of more than 0 and at most 100 years.');
END IF;
FOR lost IN
SELECT job.* FROM "sample_namespace".running AS job
WHERE job.holder > 'fetch-' AND job.holder < 'fetch-~' AND job.task = wanted
AND (SELECT expires_at FROM "sample_namespace".lease_owners WHERE id = job.holder) <= "sample_namespace".clock()
LIMIT 1000 FOR UPDATE SKIP LOCKED
LOOP
PERFORM "sample_namespace".end_attempt(lost, 'WorkerLost', 'Its worker stopped renewing its lease.', true, 0);
END LOOP;
LOOP
round := round + 1;
reply := "sample_namespace".entry_exchange(jsonb_build_object(
'owner', jsonb_build_array(holder_id, (extract(epoch FROM lease) * 1e6)::bigint), 'number', round,
'tokens', '{}'::jsonb, 'results', '{}'::jsonb, 'outcomes', '[]'::jsonb,
'claim_requests', jsonb_build_array(
jsonb_build_array(
jsonb_build_object(wanted, NULL), NULL, jobs - taken, (random() * 1e6)::integer, NULL))));
SELECT count(*) INTO taken FROM "sample_namespace".running WHERE holder = holder_id;
replied_at := reply ->> 0;
next_at := reply ->> 3;
EXIT WHEN taken = jobs OR round = 100;
EXIT WHEN NOT "sample_namespace".add_missing_keys(wanted) AND (next_at <= replied_at) IS NOT TRUE;
END LOOP;
RETURN QUERY
SELECT id::text COLLATE "default", token::text COLLATE "default",
"sample_namespace".jsonb_or_string(coalesce(args, "sample_namespace".large_args(id))), attempt
FROM "sample_namespace".running WHERE holder = holder_id ORDER BY priority, rank, seq;
END $$;
CREATE FUNCTION sample_namespace.claim_ahead(claimed sample_namespace.claim_result, in_queue text, tasks jsonb, unfit_tasks jsonb, wanted integer) RETURNS sample_namespace.claim_result
LANGUAGE plpgsql
AS $_$
DECLARE
goal integer := claimed.jobs + wanted;
after float8[] := "sample_namespace".queue_start(in_queue);
candidates record;
rules jsonb;
chosen tid[];
job record;
BEGIN
WHILE claimed.jobs < goal AND claimed.work_budget > 0 LOOP
candidates := "sample_namespace".next_jobs(in_queue, tasks, after, least(goal - claimed.jobs, 1000));
EXIT WHEN candidates.seen IS NULL;
after := candidates.last;
rules := "sample_namespace".rules_of(in_queue, candidates.tasks);
chosen := '{}';
FOR job IN SELECT * FROM (  -- locked as in `claim_slow`
SELECT ctid, id, priority, rank, seq, attempt, spec, args IS NULL AS large,
num_nonnulls(expires_at, keys, ordered_gates, woken_from, rules -> task, unfit_tasks -> task) > 0
OR (dedupe IS NOT NULL AND dedupe_frees = 'started') AS is_constrained
FROM "sample_namespace".live WHERE ctid = ANY (candidates.seen) OFFSET 0 FOR UPDATE SKIP LOCKED
) AS locked WHERE ctid = ANY (candidates.seen) ORDER BY priority, rank, seq
LOOP
IF job.is_constrained OR job.attempt + 1 >= coalesce(
substring("sample_namespace".spec_field(job.spec, 'attempts') FROM '^[0-9]+$'), '10')::numeric
THEN
claimed.work_budget := 0;
EXIT;
END IF;
chosen := chosen || job.ctid;
IF job.large THEN
claimed.work_budget := claimed.work_budget - coalesce("sample_namespace".args_cost(job.id), 0);
EXIT WHEN claimed.work_budget <= 0;
END IF;
END LOOP;
IF cardinality(chosen) > 0 THEN
claimed := "sample_namespace".start_jobs(claimed, in_queue, chosen, NULL);
END IF;
END LOOP;
RETURN claimed;
END $_$;
CREATE FUNCTION sample_namespace.claim_from_queue(claimed sample_namespace.claim_result, in_queue text, tasks jsonb, wanted integer) RETURNS sample_namespace.claim_result
LANGUAGE plpgsql
AS $$
DECLARE
start float8[];
front tid[];  -- in order of address, as a scan by ctid returns them
before_front float8[];
is_plain boolean;
is_limited boolean;
BEGIN
IF claimed.raises_floors THEN
PERFORM "sample_namespace".raise_floor(in_queue, claimed.now);
END IF;
start := "sample_namespace".queue_start(in_queue);
SELECT addresses, place, all_can_start, limit_names IS NOT NULL AND EXISTS (
SELECT FROM "sample_namespace".records
WHERE scope = 'limits' AND name = ANY (limit_names || ('queue:' || in_queue)) OFFSET 0
) INTO front, before_front, is_plain, is_limited
FROM (
SELECT array_agg(ctid ORDER BY ctid) AS addresses, bool_and(is_wanted AND can_start) AS all_can_start,
array_agg('task:' || task) FILTER (WHERE is_wanted) AS limit_names,
ARRAY[min(priority), min(rank), min(seq) - 1] AS place
FROM (
SELECT ctid, task, priority, rank, seq, tasks ? task AS is_wanted,
args IS NOT NULL AND ordered_gates IS NULL AND woken_from IS NULL
AND coalesce(expires_at > claimed.now, true) AS can_start
FROM "sample_namespace".live WHERE queue = in_queue AND state = 'ready' AND parked_on IS NULL
AND (priority, rank, seq) > (start[1]::integer, 0, start[3]::bigint) AND seq > start[3]::bigint
ORDER BY priority, rank, seq LIMIT greatest(wanted, 0)
) AS next
) AS found;
IF is_limited THEN  -- `claim_slow` would hold the rules too, but only after a first read that it must then repeat
PERFORM "sample_namespace".hold_rules();
ELSIF is_plain THEN
IF front = ARRAY(SELECT ctid FROM "sample_namespace".live WHERE ctid = ANY (front) FOR UPDATE SKIP LOCKED) THEN
RETURN "sample_namespace".start_jobs(claimed, in_queue, front, NULL);
END IF;
END IF;
RETURN "sample_namespace".claim_slow(claimed, in_queue, tasks, wanted, before_front, is_limited);
END $$;
CREATE FUNCTION sample_namespace.claim_slow(claimed sample_namespace.claim_result, in_queue text, tasks jsonb, wanted integer, front double precision[], holds_rules boolean) RETURNS sample_namespace.claim_result
LANGUAGE plpgsql
AS $$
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
candidates := "sample_namespace".next_jobs(in_queue, tasks, after, size + 2 * passed);
EXIT WHEN candidates.seen IS NULL;
IF holds_rules AND "sample_namespace".has_one_snapshot() THEN
RAISE invalid_transaction_state USING
MESSAGE = format('Task %L has a limit, so its jobs can be claimed only under READ COMMITTED.',
candidates.tasks[1]),
HINT = 'Start the transaction with BEGIN ISOLATION LEVEL READ COMMITTED.';
END IF;
IF NOT candidates.tasks <@ ruled_tasks THEN
rules := "sample_namespace".rules_of(in_queue, candidates.tasks);
IF holds_rules THEN
ruled_tasks := candidates.tasks;
stopped := "sample_namespace".lock_unkeyed_gates(rules);
tasks := tasks - stopped;
CONTINUE WHEN stopped <> '{}';
ELSIF rules IS NOT NULL THEN
PERFORM "sample_namespace".hold_rules();
holds_rules := true;
CONTINUE;  -- read the rules again, or a job could park under one that was just replaced
END IF;
END IF;
is_last := cardinality(candidates.seen) < size AND NOT holds_rules;
window_after := after;
after := candidates.last;
IF holds_rules THEN
reached := "sample_namespace".lock_gates_of_jobs(candidates.seen, size);
IF reached.jobs IS NULL AND claimed.jobs = 0 AND cardinality(candidates.seen) < size + 2 * passed THEN
IF "sample_namespace".wait_for_gate((
SELECT "sample_namespace".gates_of(keys, ordered_gates, woken_from) FROM "sample_namespace".live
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
claimed.now := "sample_namespace".clock();
END IF;
END IF;
SELECT array_agg(ctid), bool_and(coalesce(expires_at > claimed.now, true)),
bool_or(ordered_gates IS NOT NULL), bool_or(woken_from IS NOT NULL),
coalesce(sum("sample_namespace".args_cost(id)) FILTER (WHERE large), 0)
INTO chosen, none_expired, has_ordered, has_woken, cost
FROM (
SELECT ctid, id, args IS NULL AS large, expires_at, ordered_gates, woken_from FROM "sample_namespace".live
WHERE ctid = ANY (candidates.seen) OFFSET 0 FOR UPDATE SKIP LOCKED
) AS locked
WHERE ctid = ANY (candidates.seen);
IF cardinality(chosen) IS DISTINCT FROM cardinality(candidates.seen) THEN
PERFORM "sample_namespace".pass_locked_leader(woken_from, claimed.now) FROM "sample_namespace".live
WHERE ctid = ANY (candidates.seen) AND (ctid = ANY (chosen)) IS NOT TRUE AND woken_from IS NOT NULL;
IF holds_rules AND cardinality(candidates.seen)
> (SELECT count(*) FROM "sample_namespace".live WHERE ctid = ANY (candidates.seen))
THEN
after := window_after;
CONTINUE;
END IF;
candidates.seen := ARRAY(SELECT each FROM unnest(candidates.seen) AS each WHERE each = ANY (chosen));
END IF;
IF none_expired AND NOT (has_ordered OR has_woken) AND rules IS NULL
AND cardinality(chosen) <= goal - claimed.jobs AND cost <= claimed.work_budget
THEN
claimed.work_budget := claimed.work_budget - cost;
claimed := "sample_namespace".start_jobs(claimed, in_queue, chosen, NULL);
EXIT WHEN is_last;
size := least(goal - claimed.jobs, 1000);
CONTINUE;
END IF;
CONTINUE WHEN chosen IS NULL;
IF (has_ordered OR has_woken) AND NOT holds_rules THEN
PERFORM "sample_namespace".hold_rules();
holds_rules := true;
after := window_after;
CONTINUE;
END IF;
size := 200;
chosen := '{}';
permits_taken := '{}';
first_woken := NULL;
decided := 0;
IF cardinality(candidates.seen) > 1 AND goal - claimed.jobs > 1 AND cost = 0 AND none_expired THEN
verdict := "sample_namespace".pass_together(
candidates.seen[:goal - claimed.jobs], rules, has_ordered, has_woken, claimed.now);
chosen := verdict.chosen;
permits_taken := coalesce(verdict.permits_taken, '{}');
first_woken := verdict.first_woken;
decided := cardinality(chosen) + verdict.woken;
claimed.work_budget := claimed.work_budget - verdict.woken;
candidates.seen := candidates.seen[cardinality(chosen) + 1:];
END IF;
IF parked > refusals AND cardinality(candidates.seen) > 4 AND chosen = '{}' AND none_expired THEN
parked_together := "sample_namespace".park_together(candidates.seen, rules, claimed.now);
parked := parked + parked_together;
decided := parked_together;
claimed.work_budget := claimed.work_budget - parked_together;
candidates.seen := candidates.seen[parked_together + 1:];
END IF;
FOREACH address IN ARRAY candidates.seen LOOP
EXIT WHEN claimed.jobs + cardinality(chosen) = goal;
SELECT live AS whole, id, task, ARRAY[priority, rank, seq] AS place INTO job FROM "sample_namespace".live
WHERE ctid = address;
IF job.place > first_woken THEN
size := least(decided, 200);
EXIT;
END IF;
CONTINUE WHEN NOT tasks ? job.task;
verdict := "sample_namespace".start_or_park(job.whole, rules -> job.task, claimed.now);
claimed.work_budget := claimed.work_budget - verdict.woken - (verdict.shut_gate IS NOT NULL)::integer;
IF verdict.shut_gate IS NOT NULL THEN
parked := parked + 1;
ELSE
chosen := chosen || address;
IF cost > 0 THEN
claimed.work_budget := claimed.work_budget - coalesce("sample_namespace".args_cost(job.id), 0);
END IF;
END IF;
IF verdict.permits_taken IS NOT NULL THEN
permits_taken := permits_taken || jsonb_build_object(job.id, verdict.permits_taken::text);
END IF;
first_woken := least(first_woken, verdict.first_woken);
decided := decided + 1 + verdict.woken;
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
claimed := "sample_namespace".start_jobs(claimed, in_queue, chosen, permits_taken);
END IF;
size := least(size, goal - claimed.jobs + parked);
END LOOP;
RETURN claimed;
END $$;
CREATE FUNCTION sample_namespace.clear_ranks(wakeup text, now bigint) RETURNS void
LANGUAGE plpgsql
AS $$
DECLARE
bound CONSTANT integer := 5000;
in_queue text := substr(wakeup, length(' stale ranks of queue:') + 1);
batch tid[] := ARRAY(
SELECT ctid FROM "sample_namespace".live WHERE rank > 0 AND queue = in_queue
LIMIT bound FOR UPDATE SKIP LOCKED
);
BEGIN
UPDATE "sample_namespace".live SET rank = 0 WHERE ctid = ANY (batch);
PERFORM "sample_namespace".notify_workers();  -- whose claims pass over these jobs until the commit
IF cardinality(batch) = bound THEN
PERFORM "sample_namespace".wake_at(wakeup, now);
ELSIF EXISTS (SELECT FROM "sample_namespace".live WHERE rank > 0 AND queue = in_queue) THEN
PERFORM "sample_namespace".wake_at(wakeup, "sample_namespace".after_lock_wait(now));
END IF;
END $$;
CREATE FUNCTION sample_namespace.clock() RETURNS bigint
LANGUAGE sql
AS $$
SELECT (date_part('epoch', clock_timestamp()) * 1000000)::bigint
$$;
CREATE FUNCTION sample_namespace.complete(id text, token text, result jsonb DEFAULT NULL::jsonb) RETURNS boolean
LANGUAGE plpgsql
SET enable_seqscan TO 'off'
SET enable_bitmapscan TO 'off'
SET enable_hashjoin TO 'off'
SET enable_mergejoin TO 'off'
SET jit TO 'off'
SET plan_cache_mode TO 'force_generic_plan'
AS $_$
DECLARE
result_text text := coalesce(result::text, 'null');
manifest jsonb := "sample_namespace".record_at('tasks',
(SELECT task FROM "sample_namespace".running AS job WHERE job.id = complete.id));
BEGIN
PERFORM "sample_namespace".check_writable();
IF "sample_namespace".is_oversized(manifest, result_text) THEN
PERFORM "sample_namespace".raise_invalid('The result of %s() takes more than max_payload, which is %s bytes.',
manifest ->> 'task', manifest ->> 'max_payload');
ELSIF result @? 'strict $.**{100} ? (@.type() == "array" || @.type() == "object")' THEN
PERFORM "sample_namespace".raise_invalid('The result is nested more than 100 levels deep.');
END IF;
PERFORM "sample_namespace".notify_waiter(id);
RETURN token IS NOT NULL
AND "sample_namespace".settle_job(jsonb_build_array(id, token, 'completed', result_text), true, "sample_namespace".clock()) IS NULL;
END $_$;
CREATE FUNCTION sample_namespace.complete_plain(tokens jsonb, results jsonb, now bigint, OUT others text[], OUT returned text[], OUT left_gates text[]) RETURNS record
LANGUAGE plpgsql
AS $$
DECLARE
ids text[] := ARRAY(SELECT jsonb_object_keys(tokens));
done text[];
has_ordered boolean;
freed_keys text[];
freed_by text[];
BEGIN
WITH gone AS (
DELETE FROM "sample_namespace".running
WHERE id = ANY (ids) AND token = tokens ->> id AND xmax = '0' AND request IS NULL
RETURNING seq, lane, version, enqueued_at, run_at, started_at, followup_since, claimed_version, keep_completed,
keep_cancelled, keep_failed, priority, attempt, id, queue, task, token, keys, ordered_gates, spec, args,
errors, permits, has_followup, dedupe, dedupe_frees
), kept AS (
INSERT INTO "sample_namespace".history (seq, lane, version, enqueued_at, run_at, started_at, finished_at, prune_at,
followup_since, claimed_version, keep_completed, keep_cancelled, keep_failed, priority, attempt,
has_followup, id, state, queue, task, token, outcome, keys, ordered_gates, spec, args, errors, result,
dedupe, dedupe_frees)
SELECT seq, lane, version + 1, enqueued_at, run_at, started_at, now,
CASE WHEN dedupe IS NULL OR dedupe_frees IS NOT NULL THEN "sample_namespace".kept_until(now, keep_completed)
ELSE "sample_namespace".after_key_expiry("sample_namespace".kept_until(now, keep_completed), dedupe, id) END,
coalesce(followup_since, CASE WHEN has_followup THEN now END),
claimed_version, keep_completed, keep_cancelled, keep_failed, priority, attempt, has_followup, id,
'completed', queue, task, token, 'completed', keys, ordered_gates, spec, args, errors, results ->> id,
CASE WHEN dedupe_frees IS NULL THEN dedupe END, dedupe_frees
FROM gone
), counted AS (
INSERT INTO "sample_namespace".moves
SELECT now, count(*), queue, task, 'running', 'completed', sum(now - started_at) FROM gone GROUP BY queue, task
)
SELECT coalesce(array_agg(id), '{}'), bool_or(ordered_gates IS NOT NULL),
CASE WHEN count(permits) > 0 THEN ARRAY(SELECT unnest(permits) FROM gone) END,
array_agg(dedupe) FILTER (WHERE dedupe IS NOT NULL AND dedupe_frees IS NOT NULL),
array_agg(id) FILTER (WHERE dedupe IS NOT NULL AND dedupe_frees IS NOT NULL)
INTO done, has_ordered, returned, freed_keys, freed_by FROM gone;
IF freed_keys IS NOT NULL THEN
PERFORM "sample_namespace".drop_keys(freed_keys, freed_by);
END IF;
IF has_ordered THEN
WITH gone AS (DELETE FROM "sample_namespace".ordered_gate_jobs WHERE id = ANY (done) RETURNING gate)
SELECT array_agg(gate) INTO left_gates FROM gone;
END IF;
others := '{}';
IF cardinality(done) < cardinality(ids) THEN
others := ARRAY(SELECT unnest(ids) EXCEPT SELECT unnest(done) ORDER BY 1);
END IF;
END $$;
CREATE FUNCTION sample_namespace.correct_rank(job sample_namespace.live, key_rank double precision, now bigint) RETURNS double precision[]
LANGUAGE plpgsql
AS $$
DECLARE
gate_name text;
earliest float8[] := ARRAY[job.priority, key_rank, job.seq];
BEGIN
FOREACH gate_name IN ARRAY coalesce(job.woken_from, '{}') LOOP
CONTINUE WHEN "sample_namespace".is_line(gate_name);
job.woken_from := nullif(array_remove(job.woken_from, gate_name), '{}');
earliest := least(earliest, "sample_namespace".wake_next_in_lane(gate_name, job.lane, job.queue, now));
END LOOP;
job.rank := key_rank;
job := "sample_namespace".join_lines(job, true);
UPDATE "sample_namespace".live SET (parked_on, woken_from, rank) = (job.parked_on, job.woken_from, job.rank) WHERE id = job.id;
RETURN earliest;
END $$;
CREATE FUNCTION sample_namespace.cost_gates_of(keys jsonb) RETURNS text[]
LANGUAGE plpgsql IMMUTABLE
AS $$
BEGIN
RETURN ARRAY(
SELECT rule || coalesce(
'#' || (SELECT key ->> 1 FROM jsonb_array_elements(keys) AS key WHERE key ->> 0 = rule LIMIT 1), '')
FROM jsonb_array_elements(keys) AS pair, substr(pair ->> 0, length('cost ') + 1) AS rule
WHERE starts_with(pair ->> 0, 'cost ')
);
END $$;
CREATE FUNCTION sample_namespace.cost_refusal(job sample_namespace.live, gate_name text, rule jsonb, now bigint) RETURNS bigint
LANGUAGE plpgsql
AS $$
DECLARE
found_gate "sample_namespace".gates;
listed jsonb;
due bigint;
BEGIN
found_gate := (SELECT stored FROM "sample_namespace".gate_row(gate_name));
listed := coalesce(found_gate.reservations, '[]');
WHILE listed -> 0 ->> 'id' <> job.id LOOP
IF (listed -> 0 ->> 'until')::bigint <= now OR (
SELECT state = 'ready' AND coalesce(parked_on, gate_name) IN (gate_name, listed -> 0 ->> 'waits_at')
FROM "sample_namespace".live WHERE id = listed -> 0 ->> 'id'
) IS NOT TRUE THEN
listed := "sample_namespace".end_reservation(gate_name, listed, now);
CONTINUE;
END IF;
EXIT WHEN "sample_namespace".may_replace(job, listed -> 0);
PERFORM "sample_namespace".save_reservations(gate_name, "sample_namespace".wait_for_turn(job, listed));
RETURN (listed -> 0 ->> 'until')::bigint;
END LOOP;
due := "sample_namespace".fits_at(found_gate, "sample_namespace".effective_rule(gate_name, rule), (rule ->> 'amount')::bigint);
IF due IS NULL OR due <= now THEN
RETURN NULL;
END IF;
PERFORM "sample_namespace".save_reservations(gate_name,
"sample_namespace".reservation(job, gate_name, due) || "sample_namespace".later_reservations(listed, job.id));
RETURN due;
END $$;
CREATE TABLE sample_namespace.moves (
at bigint NOT NULL,
jobs bigint NOT NULL,
queue text NOT NULL COLLATE pg_catalog."C",
task text NOT NULL COLLATE pg_catalog."C",
old_state text COLLATE pg_catalog."C",
state text COLLATE pg_catalog."C",
elapsed numeric DEFAULT 0 NOT NULL
)
WITH (autovacuum_vacuum_scale_factor='0', autovacuum_vacuum_threshold='2000', autovacuum_vacuum_cost_delay='0', vacuum_index_cleanup='on', vacuum_truncate='true');
ALTER TABLE ONLY sample_namespace.moves REPLICA IDENTITY FULL;
CREATE FUNCTION sample_namespace.count_new(added sample_namespace.moves[]) RETURNS void
LANGUAGE plpgsql
AS $$
BEGIN
IF cardinality(added) = 1 THEN
INSERT INTO "sample_namespace".moves SELECT (added[1]).*;
ELSIF cardinality(added) > 1 THEN
INSERT INTO "sample_namespace".moves
SELECT at, sum(jobs), queue, task, NULL, state FROM unnest(added) GROUP BY at, queue, task, state;
END IF;
END $$;
CREATE FUNCTION sample_namespace.count_parked(first_name text, last_name text) RETURNS TABLE(gate text, jobs bigint)
LANGUAGE plpgsql STABLE
AS $$
BEGIN
RETURN QUERY
WITH RECURSIVE leading_jobs AS (
SELECT parked_on AS at_gate, seq, woken_from FROM "sample_namespace".live
WHERE parked_on BETWEEN first_name AND last_name AND woken_from IS NOT NULL
UNION ALL
SELECT leader.at_gate, behind.* FROM leading_jobs AS leader, unnest(leader.woken_from) AS led, LATERAL (
SELECT seq, woken_from FROM "sample_namespace".live WHERE parked_on = led AND woken_from IS NOT NULL
AND leader.seq = (SELECT seq FROM "sample_namespace".leaders WHERE line = led ORDER BY seq LIMIT 1)
OFFSET 0
) AS behind
)
SELECT at_gate, sum(counted)::bigint FROM (
SELECT parked_on AS at_gate, count(*) AS counted FROM "sample_namespace".live
WHERE parked_on BETWEEN first_name AND last_name GROUP BY parked_on
UNION ALL
SELECT leader.at_gate, (SELECT count(*) FROM "sample_namespace".live WHERE parked_on = led)
FROM leading_jobs AS leader, unnest(leader.woken_from) AS led
WHERE leader.seq = (SELECT seq FROM "sample_namespace".leaders WHERE line = led ORDER BY seq LIMIT 1)
) AS counts WHERE at_gate NOT IN ('', 'needs keys') GROUP BY at_gate;
END $$;
CREATE FUNCTION sample_namespace.datetime_key(plain text) RETURNS text
LANGUAGE plpgsql STABLE
AS $_$
DECLARE
parts text[] := regexp_match(plain COLLATE "C", $pattern$^([0-9]{4})-([0-9]{2})-([0-9]{2})(?:[Tt _]([01][0-9]|2[0-3]):([0-5][0-9])(?::([0-5][0-9])(?:[.,]([0-9]+))?)?(?:([Zz]|([+-])([0-9]{2})(?::?([0-9]{2})(?::([0-9]{2}))?)?)(?:[\[][^\]]*[\]])?)?)?\Z$pattern$);
digits text := "sample_namespace".decimal_key(plain);
moment timestamp := 'epoch';
micros numeric;
BEGIN
IF parts IS NOT NULL THEN
moment := timestamp '0001-01-01' + make_interval(parts[1]::int - 1, parts[2]::int - 1, 0, parts[3]::int - 1);
IF parts[1] = '0000' OR to_char(moment, 'YYYYMMDD') <> concat(parts[1], parts[2], parts[3]) THEN
RETURN NULL;
END IF;
parts := array_replace(parts, NULL, '0');
micros := rpad(parts[7], 6, '0')::int + 1e6 * (parts[4]::int * 3600 + parts[5]::int * 60 + parts[6]::int
+ (parts[10]::int * 3600 + parts[11]::int * 60 + parts[12]::int)
* CASE parts[9] WHEN '-' THEN 1 ELSE -1 END);
ELSIF strpos(digits, 'E') = 0 THEN
micros := round(
digits::numeric * CASE WHEN abs(digits::numeric) > 20000000000 THEN 1e3 ELSE 1e6 END);
END IF;
IF micros IS NULL OR micros NOT BETWEEN -1e17 AND 1e18 THEN
RETURN NULL;
END IF;
moment := moment + make_interval(days => div(micros, 86400e6)::int)
+ mod(micros, 86400e6) * interval '1 microsecond';
RETURN CASE WHEN moment >= '0001-01-01' AND moment < '10000-01-01' THEN
replace(to_char(moment, 'YYYY-MM-DD"T"HH24:MI:SS.US'), '.000000', '')
|| CASE parts[8] WHEN '0' THEN '' ELSE 'Z' END
END;
END $_$;
CREATE FUNCTION sample_namespace.decimal_key(plain text) RETURNS text
LANGUAGE plpgsql IMMUTABLE
AS $_$
DECLARE
parts text[] := regexp_match(plain COLLATE "C", $pattern$^ *(?:[+]|(-))?([0-9]*)(?:[.]([0-9]*))?(?:[Ee]([+-]?[0-9]{1,9}))? *\Z$pattern$);
digits text := concat(parts[2], parts[3]);
exponent bigint := coalesce(parts[4]::bigint, 0) + length(parts[2]) - length(rtrim(digits, '0'));
number text := concat(parts[1], btrim(digits, '0'), 'E', exponent);
BEGIN
IF btrim(digits, '0') = '' THEN
RETURN CASE WHEN digits <> '' THEN '0' END;
ELSIF abs(exponent) > 100 THEN
RETURN number;
END IF;
RETURN number::numeric;
END $_$;
CREATE FUNCTION sample_namespace.delete_job(job sample_namespace.live, now bigint) RETURNS void
LANGUAGE plpgsql
AS $$
BEGIN
job := "sample_namespace".leave_state(job);
IF job.dedupe IS NOT NULL THEN
PERFORM "sample_namespace".drop_keys(ARRAY[job.dedupe], ARRAY[job.id]);
END IF;
INSERT INTO "sample_namespace".moves VALUES (now, 1, job.queue, job.task, job.state, NULL);
PERFORM "sample_namespace".drop_row(job.id);
PERFORM "sample_namespace".delete_job_data(ARRAY[job.id], ARRAY[job.seq]);
END $$;
CREATE FUNCTION sample_namespace.delete_job_data(ids text[], seqs bigint[]) RETURNS void
LANGUAGE plpgsql
AS $$
BEGIN
DELETE FROM "sample_namespace".payloads WHERE id = ANY (ids);
DELETE FROM "sample_namespace".progress WHERE seq = ANY (seqs);
DELETE FROM "sample_namespace".records WHERE scope = ANY (ARRAY(SELECT 'job:' || unnest(ids)));
DELETE FROM "sample_namespace".custom_ids
WHERE id = ANY (ARRAY(SELECT id FROM "sample_namespace".custom_ids WHERE id = ANY (ids) FOR UPDATE SKIP LOCKED));
WITH gone AS (DELETE FROM "sample_namespace".ordered_gate_jobs WHERE id = ANY (ids) RETURNING gate)
INSERT INTO "sample_namespace".wakeups (gate) SELECT DISTINCT gate FROM gone;
END $$;
CREATE FUNCTION sample_namespace.digest(plain text) RETURNS text
LANGUAGE sql IMMUTABLE
AS $$
SELECT left(encode(sha256(convert_to(plain, 'UTF8')), 'hex'), 32)
$$;
CREATE FUNCTION sample_namespace.drawn_now(drawn double precision, drawn_at bigint, period bigint, most bigint, now bigint) RETURNS double precision
LANGUAGE sql IMMUTABLE
AS $$
SELECT greatest(drawn - greatest(now - drawn_at, 0) / (period::float8 / most), 0)
$$;
CREATE FUNCTION sample_namespace.drop_key_later(job sample_namespace.live, now bigint) RETURNS void
LANGUAGE plpgsql
AS $$
BEGIN
INSERT INTO "sample_namespace".dedupe_keys (key, id, until) VALUES ('freed:' || gen_random_uuid(), job.dedupe, now);
END $$;
CREATE FUNCTION sample_namespace.drop_keys(keys text[], job_ids text[]) RETURNS void
LANGUAGE plpgsql
AS $$
BEGIN
DELETE FROM "sample_namespace".dedupe_keys WHERE ctid = ANY (ARRAY(
SELECT held.ctid FROM (SELECT unnest(keys) AS key, unnest(job_ids) AS id) AS job, LATERAL (
SELECT ctid FROM "sample_namespace".dedupe_keys WHERE key = job.key AND id = job.id FOR UPDATE SKIP LOCKED
) AS held
));
END $$;
CREATE FUNCTION sample_namespace.drop_row(job_id text) RETURNS void
LANGUAGE plpgsql
AS $$
BEGIN
DELETE FROM "sample_namespace".live WHERE id = job_id;
IF NOT FOUND THEN
DELETE FROM "sample_namespace".running WHERE id = job_id;
END IF;
IF NOT FOUND THEN
DELETE FROM "sample_namespace".history WHERE id = job_id;
END IF;
END $$;
CREATE FUNCTION sample_namespace.effective_rule(gate_name text, rule jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE
AS $$
BEGIN
IF NOT EXISTS (SELECT FROM "sample_namespace".records WHERE scope IN ('overrides', 'gate_pauses')) THEN
RETURN rule;
END IF;
RETURN rule || jsonb_build_object(
'max', "sample_namespace".max_of(gate_name, rule), 'paused_until', "sample_namespace".paused_until(gate_name, rule));
END $$;
CREATE FUNCTION sample_namespace.end_attempt(job sample_namespace.live, type text, message text, retry boolean, delay bigint) RETURNS boolean
LANGUAGE plpgsql
AS $$
BEGIN
RETURN "sample_namespace".record_failure(job, type, message, retry, delay);
EXCEPTION WHEN data_exception THEN
job.spec := '{}';
job.errors := NULL;
RETURN "sample_namespace".record_failure(job, type, message, false, delay);
END $$;
CREATE FUNCTION sample_namespace.end_reservation(gate_name text, listed jsonb, now bigint) RETURNS jsonb
LANGUAGE plpgsql
AS $$
BEGIN
listed := listed - 0;
IF listed <> '[]' THEN
listed := jsonb_set(listed, '{0, until}', to_jsonb(now + 5000000));
END IF;
PERFORM "sample_namespace".save_reservations(gate_name, listed);
IF (SELECT lane FROM "sample_namespace".live WHERE parked_on = gate_name ORDER BY lane DESC LIMIT 1) IS NOT NULL THEN
PERFORM "sample_namespace".wake_at(gate_name, now), "sample_namespace".notify_workers();
END IF;
RETURN listed;
END $$;
CREATE FUNCTION sample_namespace.enqueue(task text, args json, options jsonb DEFAULT '{}'::jsonb) RETURNS text
LANGUAGE sql
AS $$
SELECT "sample_namespace".enqueue(task, args::text, options)
$$;
CREATE FUNCTION sample_namespace.enqueue(task text, args jsonb, options jsonb DEFAULT '{}'::jsonb) RETURNS text
LANGUAGE sql
AS $$
SELECT "sample_namespace".enqueue(task, args::text, options)
$$;
CREATE FUNCTION sample_namespace.enqueue(task text, args text DEFAULT '{}'::text, options jsonb DEFAULT '{}'::jsonb) RETURNS text
LANGUAGE plpgsql
SET enable_seqscan TO 'off'
SET enable_bitmapscan TO 'off'
SET enable_hashjoin TO 'off'
SET enable_mergejoin TO 'off'
SET jit TO 'off'
SET plan_cache_mode TO 'force_generic_plan'
AS $$
DECLARE
job_group jsonb;
absorber text;
BEGIN
PERFORM "sample_namespace".check_writable();
job_group := "sample_namespace".job_group_of("sample_namespace".stripped(task), args, options);
absorber := "sample_namespace".add_jobs(jsonb_build_array(job_group), "sample_namespace".clock()) -> 0 ->> 1;
RETURN coalesce(absorber, job_group -> 'ids' ->> 0);
END $$;
CREATE FUNCTION sample_namespace.enter_state(job sample_namespace.live, new_state text, now bigint) RETURNS sample_namespace.live
LANGUAGE plpgsql
AS $$
DECLARE
old_state text := job.state;
BEGIN
job.state := new_state;
INSERT INTO "sample_namespace".moves VALUES (now, 1, job.queue, job.task, old_state, new_state,
CASE WHEN old_state = 'running' AND new_state = 'completed' THEN now - job.started_at ELSE 0 END);
IF "sample_namespace".is_finished(new_state) THEN
job.finished_at := now;
job.expires_at := NULL;
IF job.dedupe IS NOT NULL AND (new_state = 'cancelled' OR job.dedupe_frees IS NOT NULL) THEN
PERFORM "sample_namespace".drop_keys(ARRAY[job.dedupe], ARRAY[job.id]);
job.dedupe := NULL;
END IF;
IF job.ordered_gates IS NOT NULL THEN
PERFORM "sample_namespace".leave_ordered_gates(job.id, job.ordered_gates, new_state = 'failed');
END IF;
IF job.has_followup THEN
job.followup_since := coalesce(job.followup_since, now);
END IF;
job.prune_at := "sample_namespace".prune_time(job);
ELSIF "sample_namespace".is_finished(old_state) THEN
job.finished_at := NULL;
job.prune_at := NULL;
IF job.ordered_gates IS NOT NULL THEN
PERFORM "sample_namespace".join_ordered_gates(job);
END IF;
END IF;
RETURN job;
END $$;
CREATE FUNCTION sample_namespace.entry_args(request jsonb, now bigint DEFAULT NULL::bigint) RETURNS SETOF text
LANGUAGE plpgsql STABLE
SET enable_seqscan TO 'off'
SET enable_bitmapscan TO 'off'
SET enable_hashjoin TO 'off'
SET enable_mergejoin TO 'off'
SET jit TO 'off'
SET plan_cache_mode TO 'force_generic_plan'
SET lock_timeout TO '2000'
AS $$
BEGIN
RETURN QUERY SELECT coalesce(
(SELECT args FROM "sample_namespace".payloads WHERE id = wanted),
(SELECT args FROM "sample_namespace".stored WHERE id = wanted LIMIT 1)
) FROM jsonb_array_elements_text(request) AS wanted;
END $$;
CREATE FUNCTION sample_namespace.entry_change(request jsonb, now bigint DEFAULT NULL::bigint) RETURNS json
LANGUAGE plpgsql
SET enable_seqscan TO 'off'
SET enable_bitmapscan TO 'off'
SET enable_hashjoin TO 'off'
SET enable_mergejoin TO 'off'
SET jit TO 'off'
SET plan_cache_mode TO 'force_generic_plan'
SET lock_timeout TO '2000'
AS $$
DECLARE
call_id text := request ->> 'call';
answer json;
BEGIN
PERFORM pg_advisory_xact_lock("sample_namespace".lock_key('call:' || call_id));
IF request ? 'receipt' THEN
SELECT reply INTO answer FROM "sample_namespace".receipts WHERE id = call_id::uuid;
IF FOUND THEN
RETURN answer;
END IF;
END IF;
now := coalesce(now, "sample_namespace".clock());
answer := "sample_namespace".try_change(request, now);
IF request ? 'receipt' THEN
INSERT INTO "sample_namespace".receipts VALUES (call_id::uuid, now, answer);
END IF;
IF (request ? 'patches' OR (request ? 'puts' AND NOT request ? 'held')) AND answer -> 'refused' IS NULL THEN
IF (SELECT number FROM "sample_namespace".wakeups ORDER BY number LIMIT 1) IS NOT NULL THEN
PERFORM "sample_namespace".open_gates(now, false);
END IF;
PERFORM "sample_namespace".notify_workers();
END IF;
IF call_id LIKE '00%' OR jsonb_array_length(request -> 'patches') >= 50 THEN
PERFORM "sample_namespace".fold_moves();
END IF;
RETURN answer;
END $$;
CREATE FUNCTION sample_namespace.entry_change_in(request jsonb, now bigint DEFAULT NULL::bigint) RETURNS json
LANGUAGE plpgsql
SET enable_seqscan TO 'off'
SET enable_bitmapscan TO 'off'
SET enable_hashjoin TO 'off'
SET enable_mergejoin TO 'off'
SET jit TO 'off'
SET plan_cache_mode TO 'force_generic_plan'
AS $$
DECLARE
answer json := "sample_namespace".try_change(request, coalesce(now, "sample_namespace".clock()));
BEGIN
IF request ?| '{patches, puts}' AND answer -> 'refused' IS NULL THEN
PERFORM pg_notify('"sample_namespace".wake', '');
END IF;
RETURN answer;
END $$;
CREATE FUNCTION sample_namespace.entry_claims(request jsonb, now bigint DEFAULT NULL::bigint) RETURNS json
LANGUAGE plpgsql
SET enable_seqscan TO 'off'
SET enable_bitmapscan TO 'off'
SET enable_hashjoin TO 'off'
SET enable_mergejoin TO 'off'
SET jit TO 'off'
SET plan_cache_mode TO 'force_generic_plan'
SET lock_timeout TO '2000'
AS $$
BEGIN
RETURN to_json(("sample_namespace".repeat_claims(
ROW(request ->> 0, request ->> 1, now, false, 0, '{}'::json[], 0, false, false, '{}', false))).batches);
END $$;
CREATE FUNCTION sample_namespace.entry_dump_jobs(request jsonb, now bigint DEFAULT NULL::bigint) RETURNS json
LANGUAGE plpgsql STABLE
SET enable_seqscan TO 'off'
SET enable_bitmapscan TO 'off'
SET enable_hashjoin TO 'off'
SET enable_mergejoin TO 'off'
SET jit TO 'off'
SET plan_cache_mode TO 'force_generic_plan'
SET lock_timeout TO '2000'
AS $$
DECLARE
after bigint := (request ->> 'after')::bigint;
size bigint := (request ->> 'limit')::bigint;
span numeric := greatest(size, 1);
highest CONSTANT bigint := 9223372036854775807;
ids text[];
BEGIN
now := coalesce(now, "sample_namespace".clock());
LOOP  -- widen the span only as needed, or each lane would give a whole page
ids := "sample_namespace".ids_between(after, least(after + span, highest)::bigint, size);
EXIT WHEN cardinality(ids) * 2 >= size OR after + span >= highest;
span := span * 16;
END LOOP;
ids := ARRAY(  -- cut the page short, to bound the size of the reply
SELECT id FROM (
SELECT id, n, sum(bytes) OVER (ORDER BY n) - bytes AS earlier
FROM unnest(ids) WITH ORDINALITY AS wanted (id, n), LATERAL (
SELECT octet_length(spec) + coalesce(octet_length(errors), 0) + coalesce(octet_length(result), 0)
+ coalesce(octet_length(args),
(SELECT octet_length(args) FROM "sample_namespace".payloads WHERE id = wanted.id))
+ (SELECT coalesce(sum(octet_length(value)), 0) FROM "sample_namespace".records
WHERE scope = 'job:' || wanted.id) AS bytes
FROM "sample_namespace".stored WHERE id = wanted.id LIMIT 1
) AS job
) AS sized
WHERE earlier < 16777216 ORDER BY n
);
RETURN json_build_array("sample_namespace".jobs_as_json(ids, true), ARRAY(
SELECT json_build_array(
ARRAY[keep_completed, keep_cancelled, keep_failed],
(SELECT json_build_array(key, coalesce(to_json(dedupe_frees), to_json(until))) FROM "sample_namespace".dedupe_keys
WHERE key = job.dedupe AND id = job.id AND coalesce(until > now, true)),
(SELECT json_object_agg(gate, place) FROM "sample_namespace".ordered_gate_jobs WHERE id = job.id),
(SELECT json_object_agg(name, value) FROM "sample_namespace".records WHERE scope = 'job:' || job.id))
FROM unnest(ids) AS wanted, LATERAL (SELECT * FROM "sample_namespace".stored WHERE id = wanted LIMIT 1) AS job
));
END $$;
CREATE FUNCTION sample_namespace.entry_dump_rates(request jsonb, now bigint DEFAULT NULL::bigint) RETURNS json
LANGUAGE plpgsql STABLE
SET enable_seqscan TO 'off'
SET enable_bitmapscan TO 'off'
SET enable_hashjoin TO 'off'
SET enable_mergejoin TO 'off'
SET jit TO 'off'
SET plan_cache_mode TO 'force_generic_plan'
SET lock_timeout TO '2000'
AS $$
DECLARE
rate "sample_namespace".gates;
times bigint[];
costs bigint[];
page json[] := '{}';
total bigint := 0;
BEGIN
now := coalesce(now, "sample_namespace".clock());
FOR rate IN
SELECT * FROM "sample_namespace".gates WHERE name > request ->> 'after' AND idle_at > now
ORDER BY name LIMIT (request ->> 'limit')::bigint
LOOP
times := ARRAY(SELECT at FROM "sample_namespace".rate_starts WHERE gate = rate.name ORDER BY number);
costs := ARRAY(SELECT cost FROM "sample_namespace".rate_starts WHERE gate = rate.name ORDER BY number);
costs := CASE WHEN 1 = ALL (costs) THEN '{}' ELSE costs END;
page := page || json_build_array(rate.name, times, rate.drawn, rate.drawn_at, rate.idle_at, costs);
total := total + cardinality(times);
EXIT WHEN total * 16 > 16777216;  -- a time has 16 digits
END LOOP;
RETURN to_json(page);
END $$;
CREATE FUNCTION sample_namespace.entry_dump_records(request jsonb, now bigint DEFAULT NULL::bigint) RETURNS json
LANGUAGE plpgsql STABLE
SET enable_seqscan TO 'off'
SET enable_bitmapscan TO 'off'
SET enable_hashjoin TO 'off'
SET enable_mergejoin TO 'off'
SET jit TO 'off'
SET plan_cache_mode TO 'force_generic_plan'
SET lock_timeout TO '2000'
AS $$
DECLARE
after_scope text COLLATE "C" := coalesce(request -> 'after' ->> 0, '');
after_name text COLLATE "C" := coalesce(request -> 'after' ->> 1, '');
is_first boolean := request -> 'after' = 'null';
size bigint := (request ->> 'limit')::bigint;
beyond_jobs CONSTANT text COLLATE "C" := 'job;';
BEGIN
RETURN to_json(ARRAY(
SELECT json_build_array(scope, name, value) FROM (
SELECT *, sum(octet_length(value)) OVER (ORDER BY scope, name) - octet_length(value) AS earlier FROM (
(SELECT * FROM "sample_namespace".records
WHERE (scope, name) >= (after_scope, after_name) AND scope < 'job:'
ORDER BY scope, name LIMIT size + 1)
UNION ALL
(SELECT * FROM "sample_namespace".records
WHERE (scope, name) >= (greatest(after_scope, beyond_jobs),
CASE WHEN after_scope >= beyond_jobs THEN after_name ELSE '' END)
ORDER BY scope, name LIMIT size + 1)
) AS found
WHERE is_first OR (scope, name) <> (after_scope, after_name)
) AS sized
WHERE earlier < 16777216 ORDER BY scope, name LIMIT size
));
END $$;
CREATE FUNCTION sample_namespace.entry_enqueue_in(request jsonb, now bigint DEFAULT NULL::bigint) RETURNS json
LANGUAGE plpgsql
SET enable_seqscan TO 'off'
SET enable_bitmapscan TO 'off'
SET enable_hashjoin TO 'off'
SET enable_mergejoin TO 'off'
SET jit TO 'off'
SET plan_cache_mode TO 'force_generic_plan'
AS $$
BEGIN
RETURN "sample_namespace".try_change(request, coalesce(now, "sample_namespace".clock()));
END $$;
CREATE FUNCTION sample_namespace.entry_exchange(request jsonb, now bigint DEFAULT NULL::bigint) RETURNS json
LANGUAGE plpgsql
SET enable_seqscan TO 'off'
SET enable_bitmapscan TO 'off'
SET enable_hashjoin TO 'off'
SET enable_mergejoin TO 'off'
SET jit TO 'off'
SET plan_cache_mode TO 'force_generic_plan'
SET lock_timeout TO '2000'
AS $$
DECLARE
holder_id text := request -> 'owner' ->> 0;
lease bigint := (request -> 'owner' ->> 1)::bigint;
locked text := pg_advisory_xact_lock("sample_namespace".lock_key('holder:' || holder_id));
this_number bigint := (request ->> 'number')::bigint;
claim_requests jsonb := request -> 'claim_requests';
claimed "sample_namespace".claim_result;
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
claimed := ROW(holder_id, holder_id || ':' || this_number, coalesce(now, "sample_namespace".clock()), now IS NULL,
0, '{}'::json[], work_budget, true, false, "sample_namespace".use_floors(), this_number % 31 = 0);
now := claimed.now;
overruled := "sample_namespace".settle(request -> 'tokens', request -> 'results', request -> 'outcomes',
request ? 'worker', now);
SELECT known.number >= this_number AS repeated, known.ctid AS owner_address,
(SELECT run_at FROM "sample_namespace".live WHERE state IN ('scheduled', 'retrying') ORDER BY run_at LIMIT 1) <= now
AS due,
(SELECT number FROM "sample_namespace".wakeups ORDER BY number DESC LIMIT 1) IS NOT NULL
OR (SELECT at FROM "sample_namespace".openings ORDER BY at LIMIT 1) <= now
AS gates_opened,
(SELECT number FROM "sample_namespace".rechecks ORDER BY number DESC LIMIT 1) IS NOT NULL AS has_rechecks,
(SELECT until FROM "sample_namespace".awaited ORDER BY until DESC LIMIT 1) AS awaited_until,
(SELECT at FROM "sample_namespace".oldest_followup) IS NOT NULL AS needs_followup,
request ? 'declared' AND NOT EXISTS (  -- without that record, claim nothing, as under a seal
SELECT FROM "sample_namespace".records WHERE scope = 'declared' AND name = request ->> 'declared') AS undeclared,
(SELECT seal IS NOT NULL FROM "sample_namespace".meta  -- NULL in the usual case
WHERE treadle_format > 0 AND (seal IS NOT NULL OR oldest_release <> request ->> 'expected_oldest')) AS sealed
INTO pending FROM (SELECT) AS one LEFT JOIN (  -- the newest version first, as in `gate_row`
SELECT ctid, number FROM "sample_namespace".lease_owners WHERE id >= holder_id AND id <= holder_id ORDER BY id DESC LIMIT 1
) AS known ON true;
IF pending.sealed IS NOT NULL THEN
refusal := "sample_namespace".write_refusal((request ->> 'release')::integer[], false, true);
IF refusal IS NOT NULL THEN  -- the error undoes the settling
RAISE 'The job store takes no writes from this client.' USING ERRCODE = 'TR004', DETAIL = refusal;
END IF;
END IF;
IF pending.awaited_until > "sample_namespace".clock() THEN
PERFORM "sample_namespace".notify_waiters(request -> 'tokens', request -> 'outcomes');
END IF;
IF pending.due THEN
hit_bound := "sample_namespace".promote_due(now);
END IF;
IF pending.has_rechecks THEN
hit_bound := "sample_namespace".recheck_gates(now) OR hit_bound;
END IF;
IF pending.gates_opened THEN
IF "sample_namespace".open_gates(now) THEN  -- changed limits take two rounds: to list the gates, and to wake them
hit_bound := "sample_namespace".open_gates(now) OR hit_bound;
END IF;
END IF;
IF claimed.raises_floors AND claimed.floored <> '{}' THEN  -- each in turn, since no claim reaches an empty queue
PERFORM "sample_namespace".raise_floor(
claimed.floored[(this_number / 31) % cardinality(claimed.floored) + 1], now);
END IF;
IF pending.repeated THEN
claimed := "sample_namespace".repeat_claims(claimed);
END IF;
FOR n IN 0 .. jsonb_array_length(claim_requests) - 1 LOOP
wanted := wanted + (claim_requests -> n ->> 2)::integer;  -- the request's limit
IF pending.repeated IS NOT TRUE AND pending.sealed IS NOT TRUE AND NOT pending.undeclared THEN
goal := claimed.jobs + (claim_requests -> n ->> 2)::integer;
claimed.passed_over := false;
claimed := "sample_namespace".fill_request(claimed, claim_requests -> n);
IF claimed.passed_over AND claimed.jobs < goal THEN
unfinished := unfinished
|| jsonb_build_array(jsonb_set(claim_requests -> n, '{2}', to_jsonb(goal - claimed.jobs)));
END IF;
END IF;
END LOOP;
FOR n IN 0 .. jsonb_array_length(unfinished) - 1 LOOP
claimed.may_pass_over := false;
claimed.work_budget := least(claimed.work_budget, work_budget / 4);
claimed := "sample_namespace".fill_request(claimed, unfinished -> n);
END LOOP;
IF claimed.work_budget < work_budget THEN  -- a job may have parked for want of a key
pending.needs_followup := (SELECT at FROM "sample_namespace".oldest_followup) IS NOT NULL;
END IF;
IF claimed.jobs < wanted THEN
next_at := CASE WHEN hit_bound OR claimed.work_budget <= 0 THEN claimed.now
ELSE least("sample_namespace".next_work_at(now), "sample_namespace".after_busy_gate(claimed.now)) END;
END IF;
now := claimed.now;
IF claimed.jobs > 0 THEN
UPDATE "sample_namespace".lease_owners SET number = greatest(number, this_number), expires_at = now + lease
WHERE ctid = pending.owner_address AND id IS NOT DISTINCT FROM holder_id;  -- = could choose the index
IF NOT FOUND THEN  -- the owner is new, or a heartbeat has moved its row
INSERT INTO "sample_namespace".lease_owners AS known VALUES (holder_id, this_number, now, now + lease)
ON CONFLICT (id) DO UPDATE SET number = greatest(known.number, this_number), expires_at = now + lease;
END IF;
ELSIF request ? 'resent' THEN  -- the earlier copy must claim nothing, since nobody would read its reply
INSERT INTO "sample_namespace".lease_owners AS known VALUES (holder_id, this_number, now, now)
ON CONFLICT (id) DO UPDATE SET number = greatest(known.number, this_number);
END IF;
reply := json_build_array(now, claimed.batches, overruled, next_at, pending.needs_followup);
IF pg_column_size(reply) > longest_claims AND request ? 'worker' THEN
reply := json_build_array(now, NULL, overruled, next_at, pending.needs_followup);
END IF;
RETURN reply;
END $$;
CREATE FUNCTION sample_namespace.entry_fold() RETURNS boolean
LANGUAGE sql
SET enable_seqscan TO 'off'
SET enable_bitmapscan TO 'off'
SET enable_hashjoin TO 'off'
SET enable_mergejoin TO 'off'
SET jit TO 'off'
SET plan_cache_mode TO 'force_generic_plan'
SET lock_timeout TO '2000'
AS $$
SELECT "sample_namespace".fold_moves()
$$;
CREATE FUNCTION sample_namespace.entry_fold_for_reader(request jsonb, now bigint DEFAULT NULL::bigint) RETURNS json
LANGUAGE plpgsql
SET enable_seqscan TO 'off'
SET enable_bitmapscan TO 'off'
SET enable_hashjoin TO 'off'
SET enable_mergejoin TO 'off'
SET jit TO 'off'
SET plan_cache_mode TO 'force_generic_plan'
SET lock_timeout TO '2000'
AS $$
BEGIN
RETURN to_json("sample_namespace".fold_moves());
EXCEPTION WHEN insufficient_privilege OR read_only_sql_transaction THEN
RETURN 'false';
END $$;
CREATE FUNCTION sample_namespace.entry_gate_use(request jsonb, now bigint DEFAULT NULL::bigint) RETURNS json
LANGUAGE plpgsql STABLE
SET enable_seqscan TO 'off'
SET enable_bitmapscan TO 'off'
SET enable_hashjoin TO 'off'
SET enable_mergejoin TO 'off'
SET jit TO 'off'
SET plan_cache_mode TO 'force_generic_plan'
SET lock_timeout TO '2000'
AS $$
BEGIN
RETURN to_json(ARRAY(
SELECT json_build_array(
coalesce(held, 0) - (SELECT coalesce(sum(permits), 0) FROM "sample_namespace".wakeups WHERE gate = wanted ->> 0),
(SELECT coalesce(sum(cost), 0) FROM "sample_namespace".rate_starts
WHERE gate = wanted ->> 0 AND at > (wanted ->> 1)::bigint),
coalesce(drawn, 0), coalesce(drawn_at, 0), coalesce(idle_at, 0), "sample_namespace".ordered_gate_front(wanted ->> 0))
FROM jsonb_array_elements(request) WITH ORDINALITY AS asked (wanted, n)
LEFT JOIN LATERAL (SELECT * FROM "sample_namespace".gates WHERE name = wanted ->> 0 LIMIT 1) AS stored ON true
ORDER BY n
));
END $$;
CREATE FUNCTION sample_namespace.entry_gates(request jsonb, now bigint DEFAULT NULL::bigint) RETURNS json
LANGUAGE plpgsql STABLE
SET enable_seqscan TO 'off'
SET enable_bitmapscan TO 'off'
SET enable_hashjoin TO 'off'
SET enable_mergejoin TO 'off'
SET jit TO 'off'
SET plan_cache_mode TO 'force_generic_plan'
SET lock_timeout TO '2000'
AS $$
DECLARE
most bigint := (request ->> 'limit')::bigint;
names text[];
counts bigint[];
BEGIN
IF request -> 'names' = 'null' THEN
SELECT array_agg(gate), array_agg(jobs) INTO names, counts FROM (
SELECT * FROM "sample_namespace".count_parked(
' line!', (SELECT max(parked_on) FROM "sample_namespace".live WHERE parked_on IS NOT NULL))
ORDER BY jobs DESC, gate COLLATE "C" LIMIT most
) AS fullest;
ELSE
names := "sample_namespace".text_array(request -> 'names');
counts := ARRAY(
SELECT coalesce((SELECT jobs FROM "sample_namespace".count_parked(wanted, wanted)), 0) FROM unnest(names) AS wanted
);
END IF;
RETURN to_json(ARRAY(
SELECT json_build_array(wanted,
coalesce((SELECT held FROM "sample_namespace".gates WHERE name = wanted), 0)
- (SELECT coalesce(sum(permits), 0) FROM "sample_namespace".wakeups WHERE gate = wanted),
parked, "sample_namespace".ordered_gate_front(wanted))
FROM unnest(names, counts) AS found (wanted, parked)
));
END $$;
CREATE FUNCTION sample_namespace.entry_get(request jsonb, now bigint DEFAULT NULL::bigint) RETURNS json
LANGUAGE plpgsql STABLE
SET enable_seqscan TO 'off'
SET enable_bitmapscan TO 'off'
SET enable_hashjoin TO 'off'
SET enable_mergejoin TO 'off'
SET jit TO 'off'
SET plan_cache_mode TO 'force_generic_plan'
SET lock_timeout TO '2000'
AS $$
BEGIN
RETURN "sample_namespace".jobs_as_json("sample_namespace".text_array(request -> 'ids'), (request -> 'payloads')::boolean);
END $$;
CREATE FUNCTION sample_namespace.entry_heartbeat(request jsonb, now bigint DEFAULT NULL::bigint) RETURNS json
LANGUAGE plpgsql
SET enable_seqscan TO 'off'
SET enable_bitmapscan TO 'off'
SET enable_hashjoin TO 'off'
SET enable_mergejoin TO 'off'
SET jit TO 'off'
SET plan_cache_mode TO 'force_generic_plan'
SET lock_timeout TO '2000'
AS $$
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
INSERT INTO "sample_namespace".progress AS known
SELECT seq, claimed_version, job_progress FROM "sample_namespace".running
WHERE id = job_id AND token = job_token
UNION ALL
SELECT seq, claimed_version, job_progress FROM "sample_namespace".history
WHERE id = job_id AND token = job_token AND state = 'completed' AND claimed_version IS NOT NULL
ON CONFLICT (seq) DO UPDATE SET claimed_version = excluded.claimed_version, value = excluded.value
WHERE known.claimed_version <= excluded.claimed_version;
END LOOP;
now := coalesce(now, "sample_namespace".clock());
INSERT INTO "sample_namespace".lease_owners
VALUES (holder_id, 0, now, now + lease, owner_about)
ON CONFLICT (id) DO UPDATE SET seen_at = now, expires_at = excluded.expires_at, about = excluded.about;
RETURN (
SELECT coalesce(json_agg(json_build_array(id, token, running.request)), '[]') FROM "sample_namespace".running
WHERE holder = holder_id
);
END $$;
CREATE FUNCTION sample_namespace.entry_lookup(request jsonb, now bigint DEFAULT NULL::bigint) RETURNS json
LANGUAGE plpgsql STABLE
SET enable_seqscan TO 'off'
SET enable_bitmapscan TO 'off'
SET enable_hashjoin TO 'off'
SET enable_mergejoin TO 'off'
SET jit TO 'off'
SET plan_cache_mode TO 'force_generic_plan'
SET lock_timeout TO '2000'
AS $$
BEGIN
RETURN to_json(ARRAY(
SELECT (SELECT value FROM "sample_namespace".records WHERE scope = wanted ->> 0 AND name = wanted ->> 1)
FROM jsonb_array_elements(request) AS wanted
));
END $$;
CREATE FUNCTION sample_namespace.entry_mark(request jsonb, now bigint DEFAULT NULL::bigint) RETURNS json
LANGUAGE plpgsql
AS $$
DECLARE
marked_at bigint := "sample_namespace".clock();
BEGIN
IF current_setting('transaction_read_only')::boolean THEN
RETURN 'false';
END IF;
DELETE FROM "sample_namespace".awaited WHERE ctid = ANY (ARRAY(
SELECT ctid FROM "sample_namespace".awaited WHERE until < marked_at ORDER BY until LIMIT 2000 FOR UPDATE SKIP LOCKED));
INSERT INTO "sample_namespace".awaited
SELECT jsonb_array_elements_text(request -> 'ids'), marked_at + (request ->> 'lasts')::bigint;
RETURN 'true';
END $$;
CREATE FUNCTION sample_namespace.entry_now(request jsonb, now bigint DEFAULT NULL::bigint) RETURNS json
LANGUAGE sql
SET enable_seqscan TO 'off'
SET enable_bitmapscan TO 'off'
SET enable_hashjoin TO 'off'
SET enable_mergejoin TO 'off'
SET jit TO 'off'
SET plan_cache_mode TO 'force_generic_plan'
SET lock_timeout TO '2000'
AS $$
SELECT to_json("sample_namespace".clock())
$$;
CREATE FUNCTION sample_namespace.entry_page(request jsonb, now bigint DEFAULT NULL::bigint) RETURNS json
LANGUAGE plpgsql STABLE
SET enable_seqscan TO 'off'
SET enable_bitmapscan TO 'off'
SET enable_hashjoin TO 'off'
SET enable_mergejoin TO 'off'
SET jit TO 'off'
SET plan_cache_mode TO 'force_generic_plan'
SET lock_timeout TO '2000'
AS $$
DECLARE
of_task text := request ->> 'task';
of_queue text := request ->> 'queue';
states jsonb := nullif(request -> 'states', 'null');
below bigint := coalesce((request ->> 'before')::bigint, 9223372036854775807);
size bigint := (request ->> 'limit')::bigint;
with_payloads boolean := (request -> 'payloads')::boolean;
ids text[];
BEGIN
ids := ARRAY(
SELECT id FROM (
SELECT job.* FROM (
SELECT "sample_namespace".lane_of(queue, task) AS lane, task, state FROM "sample_namespace".current_counts
WHERE task = coalesce(of_task, task) AND queue = coalesce(of_queue, queue)
AND state <> 'running' AND coalesce(states ? state, true)
GROUP BY queue, task, state HAVING sum(jobs) > 0 OFFSET 0
) AS part, LATERAL (
(SELECT seq, id FROM "sample_namespace".history WHERE lane = part.lane AND state = part.state AND seq < below
ORDER BY seq DESC LIMIT size)
UNION ALL
(SELECT seq, id FROM "sample_namespace".live WHERE lane = part.lane AND state = part.state AND seq < below
AND holder IS NULL AND (state <> 'ready' OR parked_on IS NOT NULL OR priority <> 0 OR rank <> 0)
ORDER BY seq DESC LIMIT size)
UNION ALL
(SELECT seq, id FROM "sample_namespace".live WHERE part.state = 'ready' AND lane = part.lane AND seq < below
AND task = part.task AND state = 'ready' AND parked_on IS NULL AND priority = 0 AND rank = 0
ORDER BY seq DESC LIMIT size)
) AS job
UNION ALL
SELECT seq, id FROM "sample_namespace".running WHERE holder IS NOT NULL AND coalesce(states ? 'running', true)
AND task = coalesce(of_task, task) AND queue = coalesce(of_queue, queue) AND seq < below
) AS found
ORDER BY seq DESC LIMIT size
);
IF with_payloads THEN  -- cut the page short, to bound the size of the reply
ids := ARRAY(
SELECT id FROM (
SELECT id, n, sum(bytes) OVER (ORDER BY n) - bytes AS earlier
FROM unnest(ids) WITH ORDINALITY AS wanted (id, n), LATERAL (
SELECT coalesce(octet_length(result), 0) + coalesce(octet_length(args),
(SELECT octet_length(args) FROM "sample_namespace".payloads WHERE id = wanted.id)) AS bytes
FROM "sample_namespace".stored WHERE id = wanted.id LIMIT 1
) AS job
) AS sized
WHERE earlier < 16777216 ORDER BY n
);
END IF;
RETURN "sample_namespace".jobs_as_json(ids, with_payloads);
END $$;
CREATE FUNCTION sample_namespace.entry_records(request jsonb, now bigint DEFAULT NULL::bigint) RETURNS json
LANGUAGE plpgsql STABLE
SET enable_seqscan TO 'off'
SET enable_bitmapscan TO 'off'
SET enable_hashjoin TO 'off'
SET enable_mergejoin TO 'off'
SET jit TO 'off'
SET plan_cache_mode TO 'force_generic_plan'
SET lock_timeout TO '2000'
AS $$
BEGIN
RETURN (
SELECT coalesce(json_object_agg(name, value), '{}') FROM (
SELECT name, value FROM "sample_namespace".records
WHERE scope = request ->> 'scope' AND name >= request ->> 'prefix' AND name > request ->> 'after'
ORDER BY name LIMIT (request ->> 'limit')::bigint
) AS found
WHERE starts_with(name, request ->> 'prefix')
);
END $$;
CREATE FUNCTION sample_namespace.entry_restore(request jsonb, now bigint DEFAULT NULL::bigint) RETURNS json
LANGUAGE plpgsql
SET enable_seqscan TO 'off'
SET enable_bitmapscan TO 'off'
SET enable_hashjoin TO 'off'
SET enable_mergejoin TO 'off'
SET jit TO 'off'
SET plan_cache_mode TO 'force_generic_plan'
SET lock_timeout TO '2000'
AS $$
BEGIN
PERFORM pg_advisory_xact_lock("sample_namespace".lock_key('fold'));  -- which also makes a resend wait for the first copy
PERFORM "sample_namespace".restore_jobs(request -> 'jobs', coalesce(now, "sample_namespace".clock()));
PERFORM "sample_namespace".put_records(request -> 'records', coalesce(now, "sample_namespace".clock()));
PERFORM "sample_namespace".restore_rate(rate) FROM jsonb_array_elements(request -> 'rates') AS rate;
WHILE "sample_namespace".fold_moves() LOOP
END LOOP;
INSERT INTO "sample_namespace".counts AS so_far
SELECT queue, task, state, 0, max(entered), max(elapsed)
FROM jsonb_populate_recordset(NULL::"sample_namespace".counts, request -> 'totals') GROUP BY queue, task, state
ON CONFLICT (queue, task, state) DO UPDATE
SET entered = greatest(so_far.entered, excluded.entered), elapsed = greatest(so_far.elapsed, excluded.elapsed);
RETURN 'null';
END $$;
CREATE FUNCTION sample_namespace.entry_sample_ready(request jsonb, now bigint DEFAULT NULL::bigint) RETURNS json
LANGUAGE plpgsql STABLE
SET enable_seqscan TO 'off'
SET enable_bitmapscan TO 'off'
SET enable_hashjoin TO 'off'
SET enable_mergejoin TO 'off'
SET jit TO 'off'
SET plan_cache_mode TO 'force_generic_plan'
SET lock_timeout TO '2000'
AS $$
DECLARE
of_task text := request ->> 'task';
in_lane bigint := "sample_namespace".lane_of(request ->> 'queue', of_task);
size bigint := (request ->> 'limit')::bigint;
in_line bigint := (request ->> 'in_line')::bigint;
BEGIN
RETURN (
SELECT coalesce(json_object_agg(id, CASE WHEN woken_from IS NULL THEN 0 ELSE (
SELECT count(*) FROM (
SELECT keys FROM "sample_namespace".live WHERE parked_on = "sample_namespace".key_line(in_lane, job.priority, job.keys)
ORDER BY lane, priority, rank, seq LIMIT in_line / job.sampled
) AS behind WHERE behind.keys = job.keys
) END), '{}')
FROM (
SELECT *, count(*) OVER () AS sampled FROM (
(SELECT id, priority, keys, woken_from FROM "sample_namespace".live
WHERE task = of_task AND lane = in_lane AND state = 'ready' AND parked_on IS NULL
ORDER BY priority, rank, seq LIMIT size)
UNION ALL
(SELECT id, priority, keys, woken_from FROM "sample_namespace".live
WHERE lane = in_lane AND state = 'ready' AND holder IS NULL
AND (parked_on IS NOT NULL OR priority <> 0 OR rank <> 0)
ORDER BY seq LIMIT least(size, 100))
) AS sample
) AS job
);
END $$;
CREATE FUNCTION sample_namespace.entry_scopes_with(request jsonb, now bigint DEFAULT NULL::bigint) RETURNS json
LANGUAGE plpgsql STABLE
SET enable_seqscan TO 'off'
SET enable_bitmapscan TO 'off'
SET enable_hashjoin TO 'off'
SET enable_mergejoin TO 'off'
SET jit TO 'off'
SET plan_cache_mode TO 'force_generic_plan'
SET lock_timeout TO '2000'
AS $$
DECLARE
prefix text := request ->> 'prefix';
BEGIN
RETURN (
SELECT coalesce(json_agg(wanted), '[]') FROM jsonb_array_elements_text(request -> 'scopes') AS wanted
WHERE starts_with(
(SELECT name FROM "sample_namespace".records WHERE scope = wanted AND name >= prefix ORDER BY name LIMIT 1), prefix)
);
END $$;
CREATE FUNCTION sample_namespace.entry_seal(request jsonb, now bigint DEFAULT NULL::bigint) RETURNS json
LANGUAGE plpgsql
SET enable_seqscan TO 'off'
SET enable_bitmapscan TO 'off'
SET enable_hashjoin TO 'off'
SET enable_mergejoin TO 'off'
SET jit TO 'off'
SET plan_cache_mode TO 'force_generic_plan'
SET lock_timeout TO '2000'
AS $$
BEGIN
PERFORM pg_advisory_xact_lock("sample_namespace".lock_key('write'));
UPDATE "sample_namespace".meta SET seal = nullif(request, 'null') WHERE seal IS DISTINCT FROM nullif(request, 'null');
PERFORM "sample_namespace".notify_workers();
RETURN 'true';
EXCEPTION WHEN lock_not_available THEN
RETURN 'false';
END $$;
CREATE FUNCTION sample_namespace.entry_sealed(request jsonb, now bigint DEFAULT NULL::bigint) RETURNS json
LANGUAGE sql STABLE
SET enable_seqscan TO 'off'
SET enable_bitmapscan TO 'off'
SET enable_hashjoin TO 'off'
SET enable_mergejoin TO 'off'
SET jit TO 'off'
SET plan_cache_mode TO 'force_generic_plan'
SET lock_timeout TO '2000'
AS $$
SELECT coalesce(seal, 'null')::json FROM "sample_namespace".meta WHERE treadle_format > 0
$$;
CREATE FUNCTION sample_namespace.entry_settle_in(request jsonb, now bigint DEFAULT NULL::bigint) RETURNS json
LANGUAGE plpgsql
SET enable_seqscan TO 'off'
SET enable_bitmapscan TO 'off'
SET enable_hashjoin TO 'off'
SET enable_mergejoin TO 'off'
SET jit TO 'off'
SET plan_cache_mode TO 'force_generic_plan'
AS $$
DECLARE
job_id text := request ->> 0;
claim_token text := request ->> 1;
BEGIN
IF NOT EXISTS (
SELECT FROM "sample_namespace".running WHERE id = job_id AND token = claim_token AND running.request IS NULL
) THEN
RETURN 'false';
END IF;
PERFORM "sample_namespace".notify_waiter(job_id);
RETURN to_json("sample_namespace".settle_job(request, false, coalesce(now, "sample_namespace".clock())) IS NULL);
END $$;
CREATE FUNCTION sample_namespace.entry_stats(request jsonb, now bigint DEFAULT NULL::bigint) RETURNS json
LANGUAGE plpgsql STABLE
SET enable_seqscan TO 'off'
SET enable_bitmapscan TO 'off'
SET enable_hashjoin TO 'off'
SET enable_mergejoin TO 'off'
SET jit TO 'off'
SET plan_cache_mode TO 'force_generic_plan'
SET lock_timeout TO '2000'
AS $$
DECLARE
span bigint := (request ->> 'span')::bigint;
step bigint := greatest((request ->> 'step')::bigint / 1000000, 1);
since bigint;
BEGIN
now := coalesce(now, "sample_namespace".clock());
since := (now - span) / 1000000;
RETURN json_build_array(now, ARRAY(
SELECT json_build_array(queue, task, json_object_agg(state, sums),
CASE WHEN bool_or(has_ready) THEN "sample_namespace".ready_since(queue, task) END)
FROM (
SELECT queue, task, state, ARRAY[sum(jobs), sum(entered), sum(elapsed)] AS sums,
state = 'ready' AND sum(jobs) > 0 AS has_ready
FROM "sample_namespace".current_counts GROUP BY queue, task, state
) AS by_state
GROUP BY queue, task ORDER BY queue, task
), ARRAY(
SELECT json_build_array(queue, began, json_object_agg(state, sums))
FROM (
SELECT queue, second / step * step * 1000000 AS began, state, ARRAY[0, sum(entered), sum(elapsed)] AS sums
FROM (
SELECT * FROM "sample_namespace".metric_buckets
UNION ALL
SELECT at / 1000000, queue, state, entered, elapsed FROM "sample_namespace".unfolded
WHERE entered > 0 AND "sample_namespace".has_totals(state)
) AS each
WHERE span > 0 AND second > since GROUP BY 1, 2, 3
) AS by_state
GROUP BY began, queue ORDER BY began, queue
), (SELECT at FROM "sample_namespace".oldest_followup) IS NOT NULL, EXISTS (SELECT FROM "sample_namespace".moves OFFSET 5000));
END $$;
CREATE FUNCTION sample_namespace.entry_sweep(request jsonb, now bigint DEFAULT NULL::bigint) RETURNS json
LANGUAGE plpgsql
SET enable_seqscan TO 'off'
SET enable_bitmapscan TO 'off'
SET enable_hashjoin TO 'off'
SET enable_mergejoin TO 'off'
SET jit TO 'off'
SET plan_cache_mode TO 'force_generic_plan'
SET lock_timeout TO '2000'
AS $$
DECLARE
most bigint := (request ->> 'limit')::bigint;
recover boolean := (request -> 'recover')::boolean;
more boolean := false;
followups text[];
expired text[];
lost text[] := '{}';
BEGIN
now := coalesce(now, "sample_namespace".clock());
IF (request -> 'prune')::boolean THEN
more := "sample_namespace".prune(now);
END IF;
followups := ARRAY(
WITH unstarted AS MATERIALIZED (
SELECT followup_since, seq, id FROM "sample_namespace".live WHERE followup_since IS NOT NULL
AND (state <> 'waiting' OR NOT "sample_namespace".needs_locked_job(id))
ORDER BY followup_since, seq LIMIT most FOR KEY SHARE SKIP LOCKED
), started AS MATERIALIZED (
SELECT followup_since, seq, id FROM "sample_namespace".running WHERE followup_since IS NOT NULL
ORDER BY followup_since, seq LIMIT most FOR KEY SHARE SKIP LOCKED
), finished AS MATERIALIZED (
SELECT followup_since, seq, id FROM "sample_namespace".history WHERE followup_since IS NOT NULL
AND (state = 'completed' OR NOT "sample_namespace".needs_locked_job(id))
AND NOT "sample_namespace".any_locked("sample_namespace".linked_ids(id, 'dependant:'))
ORDER BY followup_since, seq LIMIT most FOR KEY SHARE SKIP LOCKED
)
SELECT id FROM (TABLE unstarted UNION ALL TABLE started UNION ALL TABLE finished) AS each
ORDER BY followup_since, seq LIMIT most
);
expired := ARRAY(
SELECT id FROM "sample_namespace".live WHERE expires_at <= now
ORDER BY expires_at, seq LIMIT most FOR KEY SHARE SKIP LOCKED
);
IF recover THEN
lost := ARRAY(
SELECT id FROM "sample_namespace".running AS job
WHERE holder IS NOT NULL
AND coalesce((SELECT expires_at <= now FROM "sample_namespace".lease_owners WHERE id = job.holder), true)
LIMIT most FOR KEY SHARE SKIP LOCKED
);
END IF;
RETURN json_build_array(now, "sample_namespace".jobs_as_json(followups, false), "sample_namespace".jobs_as_json(expired, false),
"sample_namespace".jobs_as_json(lost, false), more);
END $$;
CREATE FUNCTION sample_namespace.entry_workers(request jsonb, now bigint DEFAULT NULL::bigint) RETURNS json
LANGUAGE plpgsql STABLE
SET enable_seqscan TO 'off'
SET enable_bitmapscan TO 'off'
SET enable_hashjoin TO 'off'
SET enable_mergejoin TO 'off'
SET jit TO 'off'
SET plan_cache_mode TO 'force_generic_plan'
SET lock_timeout TO '2000'
AS $$
BEGIN
now := coalesce(now, "sample_namespace".clock());
RETURN to_json(ARRAY(
SELECT json_build_array(id, about, (SELECT count(*) FROM "sample_namespace".running WHERE holder = worker.id), seen_at)
FROM "sample_namespace".lease_owners AS worker WHERE about IS NOT NULL AND expires_at > now ORDER BY id
));
END $$;
CREATE FUNCTION sample_namespace.fail(id text, token text, message text, retry boolean DEFAULT true) RETURNS boolean
LANGUAGE plpgsql
SET enable_seqscan TO 'off'
SET enable_bitmapscan TO 'off'
SET enable_hashjoin TO 'off'
SET enable_mergejoin TO 'off'
SET jit TO 'off'
SET plan_cache_mode TO 'force_generic_plan'
AS $$
DECLARE
job "sample_namespace".live;
BEGIN
PERFORM "sample_namespace".check_writable();
job := "sample_namespace".lock_job(id);
IF (job.token = token AND job.state = 'running') IS NOT TRUE THEN
RETURN false;
END IF;
RETURN "sample_namespace".end_attempt(job, 'Error', coalesce(message, ''), coalesce(retry, true), NULL);
END $$;
CREATE FUNCTION sample_namespace.fair_line(lane bigint, priority integer, keys jsonb) RETURNS text
LANGUAGE sql STABLE
AS $_$
SELECT "sample_namespace".line_name(lane, priority,
nullif(jsonb_path_query_array(keys, 'strict $[*] ? (@[0] starts with "Fair")'), '[]'))
$_$;
CREATE FUNCTION sample_namespace.fair_rule(rules jsonb) RETURNS jsonb
LANGUAGE sql IMMUTABLE
AS $_$
SELECT jsonb_path_query_first(rules, '$[*] ? (@.kind == "fair")')
$_$;
CREATE FUNCTION sample_namespace.fill_request(claimed sample_namespace.claim_result, request jsonb) RETURNS sample_namespace.claim_result
LANGUAGE plpgsql
AS $$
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
WHERE (SELECT name FROM "sample_namespace".records WHERE scope = 'paused' AND name = queue) IS NULL),
count(*), bool_and(has_work)
INTO queues, total, all_have_work FROM (
SELECT * FROM "sample_namespace".busy_queues(wanted_queues, wanted_tasks, '', NULL) WHERE claimed.floored = '{}'
UNION ALL
SELECT * FROM "sample_namespace".busy_queues_by_floors(wanted_queues, wanted_tasks, claimed.floored)
WHERE claimed.floored <> '{}'
) AS busy;
IF NOT all_have_work THEN
IF total > 1 THEN  -- a queue with no work must not count in the turns
queues := ARRAY(
SELECT queue FROM "sample_namespace".wanted_lanes(
CASE WHEN wanted_queues IS NOT NULL THEN coalesce(queues, '{}') END, wanted_tasks)
GROUP BY queue
HAVING (SELECT name FROM "sample_namespace".records WHERE scope = 'paused' AND name = queue) IS NULL
ORDER BY queue
);
ELSE
task_names := "sample_namespace".task_names(wanted_tasks);
IF NOT EXISTS (SELECT FROM "sample_namespace".busy_lanes(task_names)) THEN
RETURN claimed;
END IF;
END IF;
END IF;
IF cardinality(queues) = 1 AND NOT is_ahead THEN
RETURN "sample_namespace".claim_from_queue(claimed, queues[1], wanted_tasks, job_limit);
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
claimed := "sample_namespace".claim_ahead(claimed, queues[n], wanted_tasks, unfit_tasks, wanted);
ELSE
claimed := "sample_namespace".claim_from_queue(claimed, queues[n], wanted_tasks, wanted);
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
CREATE TABLE sample_namespace.gates (
name text NOT NULL COLLATE pg_catalog."C",
held integer DEFAULT 0 NOT NULL,
opens_at bigint,
idle_at bigint DEFAULT 0 NOT NULL,
starts bigint DEFAULT 0 NOT NULL,
drawn double precision DEFAULT 0 NOT NULL,
drawn_at bigint DEFAULT 0 NOT NULL,
reservations jsonb,
forgotten bigint DEFAULT 0 NOT NULL,
idle_from bigint GENERATED ALWAYS AS (((idle_at / 10000000) * 10000000)) STORED
)
WITH (autovacuum_vacuum_scale_factor='0', autovacuum_vacuum_threshold='2000', autovacuum_vacuum_cost_delay='0', vacuum_index_cleanup='on', vacuum_truncate='false', fillfactor='70');
CREATE FUNCTION sample_namespace.fits_at(rate sample_namespace.gates, rule jsonb, amount bigint) RETURNS bigint
LANGUAGE plpgsql
AS $$
BEGIN
IF rule ->> 'burst' IS NOT NULL THEN
RETURN "sample_namespace".refilled_at(rate, (rule ->> 'burst')::float8 - amount, rule);
END IF;
RETURN "sample_namespace".leaves_window_at(
rate.name, rate.starts - (rule ->> 'max')::bigint + amount, (rule ->> 'period')::bigint);
END $$;
CREATE FUNCTION sample_namespace.floor_of(in_queue text) RETURNS bigint
LANGUAGE plpgsql STABLE
AS $$
DECLARE
stored_seq bigint;
first_note bigint;
BEGIN
IF current_setting('treadle_floors.used', true) IS DISTINCT FROM 'yes' THEN
RETURN 0;
END IF;
SELECT seq, notes_from INTO stored_seq, first_note FROM "sample_namespace".floors
WHERE queue >= in_queue AND queue <= in_queue ORDER BY queue DESC LIMIT 1;
IF NOT FOUND THEN
RETURN 0;
END IF;
RETURN least(stored_seq, (
SELECT seq FROM "sample_namespace".floor_notes WHERE queue = in_queue AND seq < stored_seq AND number >= first_note
ORDER BY seq LIMIT 1
));
END $$;
CREATE FUNCTION sample_namespace.fold_moves() RETURNS boolean
LANGUAGE plpgsql
AS $$
DECLARE
bound CONSTANT integer := 20000;
batch tid[];
BEGIN
IF NOT pg_try_advisory_xact_lock("sample_namespace".lock_key('fold')) THEN
RETURN false;
END IF;
batch := ARRAY(SELECT ctid FROM "sample_namespace".moves LIMIT bound);
WITH gone AS (
DELETE FROM "sample_namespace".moves WHERE ctid = ANY (batch) RETURNING *
), summed AS (
SELECT at / 1000000 AS second, queue, task, old_state, state, sum(jobs) AS jobs, sum(elapsed) AS elapsed
FROM gone GROUP BY 1, 2, 3, 4, 5
), sides AS (
SELECT second, queue, task, old_state AS state, -jobs AS jobs, 0 AS entered, 0 AS elapsed FROM summed
WHERE old_state IS NOT NULL
UNION ALL
SELECT second, queue, task, state, jobs, CASE WHEN old_state IS NULL THEN 0 ELSE jobs END, elapsed FROM summed
WHERE state IS NOT NULL
), bucketed AS (
INSERT INTO "sample_namespace".metric_buckets AS bucket
SELECT second, queue, state, sum(entered), sum(elapsed) FROM sides
WHERE entered > 0 AND "sample_namespace".has_totals(state) GROUP BY 1, 2, 3
ON CONFLICT (second, queue, state) DO UPDATE
SET entered = bucket.entered + excluded.entered, elapsed = bucket.elapsed + excluded.elapsed
)
INSERT INTO "sample_namespace".counts AS so_far
SELECT queue, task, state, sum(jobs), sum(entered), sum(elapsed) FROM sides GROUP BY 1, 2, 3
ON CONFLICT (queue, task, state) DO UPDATE SET jobs = so_far.jobs + excluded.jobs,
entered = so_far.entered + excluded.entered, elapsed = so_far.elapsed + excluded.elapsed;
RETURN cardinality(batch) = bound;
END $$;
CREATE FUNCTION sample_namespace.gate_address(gate_name text) RETURNS tid
LANGUAGE plpgsql
AS $$
DECLARE
found_at tid := (SELECT address FROM "sample_namespace".gate_row(gate_name));
BEGIN
IF found_at IS NULL THEN
INSERT INTO "sample_namespace".gates (name) VALUES (gate_name) RETURNING ctid INTO found_at;
END IF;
RETURN found_at;
END $$;
CREATE FUNCTION sample_namespace.gate_counts(gate_name text) RETURNS TABLE(address tid, held integer, starts bigint, forgotten bigint, drawn double precision, drawn_at bigint)
LANGUAGE sql STABLE
AS $$
SELECT ctid, held, starts, forgotten, drawn, drawn_at FROM "sample_namespace".gates
WHERE name >= gate_name AND name <= gate_name ORDER BY name DESC LIMIT 1
$$;
CREATE FUNCTION sample_namespace.gate_key(given jsonb, per jsonb) RETURNS text
LANGUAGE plpgsql
AS $_$
DECLARE
key text;
BEGIN
SELECT string_agg("sample_namespace".canonical("sample_namespace".pick(given, path)), ',' ORDER BY place) INTO key
FROM jsonb_array_elements_text(per) WITH ORDINALITY AS each (path, place);
RETURN CASE WHEN key COLLATE "C" !~ '^[ -~]{0,60}$' THEN "sample_namespace".digest(key) ELSE key END;
END $_$;
CREATE FUNCTION sample_namespace.gate_row(gate_name text) RETURNS TABLE(address tid, stored sample_namespace.gates)
LANGUAGE sql STABLE
AS $$
SELECT ctid, gates FROM "sample_namespace".gates WHERE name >= gate_name AND name <= gate_name ORDER BY name DESC LIMIT 1
$$;
CREATE FUNCTION sample_namespace.gate_start(gate_name text, in_lane bigint, in_queue text) RETURNS double precision[]
LANGUAGE plpgsql STABLE
AS $$
DECLARE
lowest bigint := "sample_namespace".floor_of(in_queue);
BEGIN
IF lowest = 0 THEN
RETURN '{-2147483648, 0, 0}';
END IF;
RETURN ARRAY[coalesce((
SELECT priority FROM "sample_namespace".live
WHERE parked_on = gate_name AND lane = in_lane AND priority < 0 AND seq >= lowest ORDER BY priority LIMIT 1
), 0), 0, lowest - 1];
END $$;
CREATE FUNCTION sample_namespace.gates_of(keys jsonb, ordered_gates jsonb, woken_from text[]) RETURNS text[]
LANGUAGE plpgsql IMMUTABLE
AS $$
BEGIN
FOR n IN 0 .. coalesce(jsonb_array_length(keys), 0) - 1 LOOP
CONTINUE WHEN starts_with(keys -> n ->> 0, 'cost ');
woken_from := woken_from || ((keys -> n ->> 0) || '#' || (keys -> n ->> 1));
END LOOP;
FOR n IN 0 .. coalesce(jsonb_array_length(ordered_gates), 0) - 1 LOOP
woken_from := woken_from || (ordered_gates -> n ->> 0);
END LOOP;
RETURN coalesce(woken_from, '{}');
END $$;
CREATE FUNCTION sample_namespace.has_cost(manifest jsonb, rule jsonb) RETURNS boolean
LANGUAGE sql IMMUTABLE
AS $$
SELECT rule ? 'cost' AND "sample_namespace".applies(manifest, (rule -> 'per') || (rule -> 'cost'))
$$;
CREATE FUNCTION sample_namespace.has_dead_front(in_queue text) RETURNS boolean
LANGUAGE plpgsql
AS $$
DECLARE
pages bigint;
BEGIN
FOR look IN 1 .. 2 LOOP
pages := pg_stat_get_xact_blocks_fetched('"sample_namespace".live'::regclass);
PERFORM FROM "sample_namespace".live WHERE queue = in_queue AND state = 'ready' AND parked_on IS NULL
ORDER BY priority, rank, seq LIMIT 1;
IF pg_stat_get_xact_blocks_fetched('"sample_namespace".live'::regclass) - pages < 10 THEN
RETURN false;
END IF;
END LOOP;
RETURN true;
END $$;
CREATE FUNCTION sample_namespace.has_one_snapshot() RETURNS boolean
LANGUAGE sql STABLE
AS $$
SELECT current_setting('transaction_isolation') IN ('repeatable read', 'serializable')
$$;
CREATE FUNCTION sample_namespace.has_totals(state text) RETURNS boolean
LANGUAGE sql IMMUTABLE
AS $$
SELECT state IN ('running', 'completed', 'failed')
$$;
CREATE FUNCTION sample_namespace.hold_rules() RETURNS void
LANGUAGE sql
AS $$
SELECT pg_advisory_xact_lock_shared("sample_namespace".lock_key('gates'))
$$;
CREATE FUNCTION sample_namespace.ids_between(after bigint, last bigint, size bigint) RETURNS text[]
LANGUAGE plpgsql STABLE
AS $$
BEGIN
RETURN ARRAY(
SELECT id FROM (
SELECT job.* FROM (
SELECT "sample_namespace".lane_of(queue, task) AS lane, task, state FROM "sample_namespace".current_counts
WHERE state <> 'running' GROUP BY queue, task, state HAVING sum(jobs) > 0 OFFSET 0
) AS part, LATERAL (
(SELECT seq, id FROM "sample_namespace".history
WHERE lane = part.lane AND state = part.state AND seq > after AND seq <= last ORDER BY seq LIMIT size)
UNION ALL
(SELECT seq, id FROM "sample_namespace".live
WHERE lane = part.lane AND state = part.state AND seq > after AND seq <= last
AND holder IS NULL AND (state <> 'ready' OR parked_on IS NOT NULL OR priority <> 0 OR rank <> 0)
ORDER BY seq LIMIT size)
UNION ALL
(SELECT seq, id FROM "sample_namespace".live
WHERE part.state = 'ready' AND lane = part.lane AND seq > after AND seq <= last
AND task = part.task AND state = 'ready' AND parked_on IS NULL AND priority = 0 AND rank = 0
ORDER BY seq LIMIT size)
) AS job
UNION ALL
SELECT seq, id FROM "sample_namespace".running WHERE holder IS NOT NULL AND seq > after AND seq <= last
) AS found
ORDER BY seq LIMIT size
);
END $$;
CREATE FUNCTION sample_namespace.insert_row(job sample_namespace.live) RETURNS void
LANGUAGE plpgsql
AS $$
BEGIN
IF "sample_namespace".is_finished(job.state) THEN
INSERT INTO "sample_namespace".history SELECT job.*;
ELSIF job.state = 'running' THEN
INSERT INTO "sample_namespace".running SELECT job.*;
ELSE
INSERT INTO "sample_namespace".live SELECT job.*;
IF job.state = 'ready' THEN
PERFORM "sample_namespace".lower_floor(job.queue, job.seq);
END IF;
END IF;
END $$;
CREATE FUNCTION sample_namespace.is_finished(state text) RETURNS boolean
LANGUAGE sql IMMUTABLE
AS $$
SELECT state IN ('cancelled', 'completed', 'failed')
$$;
CREATE FUNCTION sample_namespace.is_idle(gate sample_namespace.gates, now bigint) RETURNS boolean
LANGUAGE sql IMMUTABLE
AS $$
SELECT gate.held = 0 AND gate.opens_at IS NULL AND gate.idle_at <= now
AND coalesce((gate.reservations -> 0 ->> 'until')::bigint, 0) <= now
$$;
CREATE FUNCTION sample_namespace.is_large(args text) RETURNS boolean
LANGUAGE sql IMMUTABLE
AS $$
SELECT octet_length(args) > 1024
$$;
CREATE FUNCTION sample_namespace.is_led(line_name text, after_seq bigint, job_seq bigint, unlocked boolean) RETURNS boolean
LANGUAGE plpgsql
AS $$
BEGIN
IF unlocked THEN
PERFORM FROM "sample_namespace".leaders AS leader WHERE line = line_name AND seq > after_seq AND seq < job_seq
AND (SELECT true FROM "sample_namespace".live WHERE id = leader.id FOR KEY SHARE SKIP LOCKED)
ORDER BY seq DESC LIMIT 1;
ELSE
PERFORM FROM "sample_namespace".leaders WHERE line = line_name AND seq > after_seq AND seq < job_seq
ORDER BY seq DESC LIMIT 1;
END IF;
RETURN FOUND;
END $$;
CREATE FUNCTION sample_namespace.is_line(gate_name text) RETURNS boolean
LANGUAGE sql IMMUTABLE
AS $$
SELECT starts_with(gate_name, ' line ')
$$;
CREATE FUNCTION sample_namespace.is_oversized(manifest jsonb, value text) RETURNS boolean
LANGUAGE plpgsql IMMUTABLE
AS $$
DECLARE
excess integer := octet_length(value) - (manifest ->> 'max_payload')::integer;
BEGIN
IF (excess > 0) IS NOT TRUE THEN
RETURN false;
END IF;
RETURN excess > (  -- with escaped quotes gone, the odd parts are outside strings
SELECT sum(length(part) - length(replace(part, ' ', '')))
FROM unnest(string_to_array(replace(replace(value, '\\', ''), '\"', ''), '"'))
WITH ORDINALITY AS parts (part, place)
WHERE mod(place, 2) = 1);
END $$;
CREATE FUNCTION sample_namespace.is_shut(gate_name text, rule jsonb, now bigint) RETURNS boolean
LANGUAGE plpgsql
AS $$
DECLARE
found_gate "sample_namespace".gates;
most bigint;
due bigint;
BEGIN
rule := "sample_namespace".effective_rule(gate_name, rule);
most := (rule ->> 'max')::bigint;
due := (rule ->> 'paused_until')::bigint;
IF due > now THEN
PERFORM "sample_namespace".wake_at(gate_name, due) WHERE due < 9000000000000000;
RETURN true;
ELSIF rule ?| '{kind, cost}' THEN  -- whether a cost fits depends on the job: see costs.sql
RETURN false;
END IF;
found_gate := (SELECT stored FROM "sample_namespace".gate_row(gate_name));
IF rule ->> 'period' IS NULL THEN
RETURN coalesce(found_gate.held, 0) >= most;
END IF;
due := "sample_namespace".fits_at(found_gate, rule, 1);
IF due IS NULL OR due <= now THEN
RETURN false;
END IF;
IF coalesce(found_gate.opens_at > due, true) THEN
PERFORM "sample_namespace".wake_at(gate_name, due);
END IF;
RETURN true;
END $$;
CREATE FUNCTION sample_namespace.job_from_template(job_group jsonb, now bigint) RETURNS sample_namespace.live
LANGUAGE plpgsql
AS $$
DECLARE
job "sample_namespace".live;
BEGIN
job.task := job_group ->> 'task';
job.queue := job_group ->> 'queue';
job.lane := "sample_namespace".lane_of(job.queue, job.task);
job.priority := (job_group ->> 'priority')::integer;
job.spec := job_group ->> 'spec';
job.has_followup := (job_group -> 'has_followup')::boolean;
job.version := 1;
job.attempt := 0;
job.rank := 0;
job.enqueued_at := now;
job.run_at := coalesce((job_group ->> 'at')::bigint, now + (job_group ->> 'delay')::bigint);
job.expires_at := job.run_at + (job_group ->> 'expires')::bigint;
job.keep_completed := (job_group -> 'keep' ->> 0)::bigint;
job.keep_cancelled := (job_group -> 'keep' ->> 1)::bigint;
job.keep_failed := (job_group -> 'keep' ->> 2)::bigint;
job.keys := job_group -> 'keys';
job.ordered_gates := job_group -> 'ordered_gates';
job.state := CASE WHEN job_group ? 'needs' THEN 'waiting' WHEN job.run_at <= now THEN 'ready' ELSE 'scheduled' END;
IF job_group ? 'needs' THEN
job.followup_since := now;
END IF;
IF job_group ? 'dedupe' THEN
job.dedupe := job_group -> 'dedupe' ->> 'key';
IF jsonb_typeof(job_group -> 'dedupe' -> 'frees') = 'string' THEN
job.dedupe_frees := job_group -> 'dedupe' ->> 'frees';
END IF;
END IF;
RETURN job;
END $$;
CREATE FUNCTION sample_namespace.job_group_of(task text, args text, options jsonb) RETURNS jsonb
LANGUAGE plpgsql
AS $$
DECLARE
manifest jsonb := "sample_namespace".manifest_of(task);
given jsonb := "sample_namespace".checked_args(manifest, args);
settings jsonb := manifest -> 'settings';
rules jsonb;
keep jsonb;
dedupe jsonb := settings -> 'dedupe';
BEGIN
IF jsonb_typeof(options) <> 'object' OR options ?& '{delay, at}' THEN
PERFORM "sample_namespace".raise_invalid('The options must be a JSON object, with at most one of delay and at.');
END IF;
settings := jsonb_build_object('queue', 'default', 'priority', 0, 'delay', 0) || settings || (
SELECT coalesce(jsonb_object_agg(key, "sample_namespace".setting_of(key, value)), '{}') FROM jsonb_each(options));
rules := "sample_namespace".record_at('queues', settings ->> 'queue');
keep := coalesce(settings -> 'keep', '86400000000');
RETURN jsonb_strip_nulls(jsonb_build_object(
'ids', ARRAY[coalesce(settings ->> 'id',
lpad(to_hex("sample_namespace".clock() / 1000), 12, '0') || left("sample_namespace".digest(gen_random_uuid()::text), 16))],
'custom_id', CASE WHEN settings ? 'id' THEN true END,
'args', ARRAY[args], 'task', task, 'queue', settings -> 'queue', 'priority', settings -> 'priority',
'delay', least(greatest((settings ->> 'delay')::bigint, (dedupe ->> 'pause')::bigint),
(dedupe ->> 'max_wait')::bigint),
'at', settings -> 'at', 'expires', settings -> 'expires',
'spec', (settings - '{id, queue, priority, delay, at, expires, dedupe, inherit}'::text[])::text,
'keep', ARRAY[CASE WHEN settings -> 'archive' = 'true' THEN NULL ELSE keep END, keep,
settings -> 'keep_failed'],
'has_followup', settings ->> 'on_failure' IS NOT NULL, 'max_size', rules -> 'max_size'
) || "sample_namespace".keys_of(manifest, given, settings -> 'meta', dedupe,
(manifest -> 'limits') || coalesce(rules -> 'limits', '[]')));
END $$;
CREATE FUNCTION sample_namespace.job_keys(manifest jsonb, given jsonb, rules jsonb) RETURNS jsonb
LANGUAGE plpgsql
AS $$
DECLARE
rule jsonb;
name text;
key text;
keys jsonb := '{}';
ordered_gates jsonb := '{}';
BEGIN
FOR rule IN SELECT jsonb_array_elements(rules) LOOP
name := rule ->> 'name';
key := "sample_namespace".gate_key(given, rule -> 'per');
IF NOT "sample_namespace".applies(manifest, rule -> 'per') THEN
keys := keys || jsonb_build_object(name, CASE lower(rule ->> 'kind')
WHEN 'fair' THEN "sample_namespace".gate_key('{}', rule -> 'per') ELSE '' END);
ELSIF lower(rule ->> 'kind') = 'ordered' THEN
ordered_gates := ordered_gates
|| jsonb_build_object(concat_ws('#', name, key), coalesce(rule -> 'skip_failed', 'false'));
ELSIF key IS NOT NULL OR rule -> 'keyed' = 'true' THEN
keys := keys || jsonb_build_object(name, coalesce(key, ''));
END IF;
IF "sample_namespace".has_cost(manifest, rule) THEN
keys := keys || jsonb_strip_nulls(
jsonb_build_object('cost ' || name, "sample_namespace".read_cost(given, rule ->> 'cost')::text));
ELSIF rule ? 'cost' THEN
keys := jsonb_build_object('cost ' || name, '0') || keys;
END IF;
END LOOP;
RETURN jsonb_build_object('keys', keys, 'ordered_gates', ordered_gates);
END $$;
CREATE FUNCTION sample_namespace.jobs_as_json(ids text[], with_payloads boolean) RETURNS json
LANGUAGE plpgsql STABLE
AS $$
BEGIN
RETURN (
SELECT coalesce(json_agg(json_build_array(id, seq, version, task, queue, state, priority, spec, attempt, errors,
(SELECT value FROM "sample_namespace".progress WHERE seq = job.seq AND claimed_version = job.claimed_version),
enqueued_at, run_at, started_at, finished_at, expires_at, holder, token, request, has_followup,
followup_since IS NOT NULL,
nullif(CASE WHEN "sample_namespace".is_line(parked_on) THEN "sample_namespace".real_gate(parked_on) ELSE parked_on END, ''),
keys, ordered_gates,
CASE WHEN with_payloads THEN coalesce(args, "sample_namespace".large_args(id)) ELSE '' END,
CASE WHEN with_payloads THEN result END,
CASE WHEN with_payloads THEN (SELECT needs FROM "sample_namespace".payloads WHERE id = job.id) END
)), '[]')
FROM unnest(ids) AS wanted, LATERAL (SELECT * FROM "sample_namespace".stored WHERE id = wanted LIMIT 1) AS job
);
END $$;
CREATE FUNCTION sample_namespace.join_line(job sample_namespace.live, line_name text, unlocked boolean) RETURNS sample_namespace.live
LANGUAGE plpgsql
AS $$
BEGIN
IF "sample_namespace".is_led(line_name, 0, job.seq, unlocked) THEN
INSERT INTO "sample_namespace".rechecks (gate, seq) VALUES (line_name, job.seq);
job.parked_on := line_name;
job.rank := 0;  -- a line is in order of seq
IF line_name = ANY (job.woken_from) THEN
DELETE FROM "sample_namespace".leaders WHERE line = line_name AND seq = job.seq;
job.woken_from := nullif(array_remove(job.woken_from, line_name), '{}');
END IF;
ELSIF (line_name = ANY (job.woken_from)) IS NOT TRUE THEN
INSERT INTO "sample_namespace".leaders VALUES (line_name, job.seq, job.id);
job.woken_from := job.woken_from || line_name;
END IF;
RETURN job;
END $$;
CREATE FUNCTION sample_namespace.join_lines(job sample_namespace.live, unlocked boolean) RETURNS sample_namespace.live
LANGUAGE plpgsql
AS $$
DECLARE
key_line text := "sample_namespace".key_line(job.lane, job.priority, job.keys);
fair_line text := "sample_namespace".fair_line(job.lane, job.priority, job.keys);
BEGIN
IF key_line IS DISTINCT FROM fair_line AND (key_line = ANY (job.woken_from)) IS NOT TRUE THEN
job := "sample_namespace".join_line(job, key_line, unlocked);
END IF;
IF fair_line IS NOT NULL AND job.parked_on IS NULL THEN
job := "sample_namespace".join_line(job, fair_line, unlocked);
END IF;
RETURN job;
END $$;
CREATE FUNCTION sample_namespace.join_ordered_gates(job sample_namespace.live) RETURNS void
LANGUAGE plpgsql
AS $$
DECLARE
back bigint := nextval('"sample_namespace".seq');  -- the same at all its gates, or two jobs could each be ahead of the other
BEGIN
INSERT INTO "sample_namespace".ordered_gate_jobs SELECT job.id, entry ->> 0, back
FROM jsonb_array_elements(job.ordered_gates) AS entry
ON CONFLICT DO NOTHING;
END $$;
CREATE FUNCTION sample_namespace.jsonb_or_string(value text) RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE
AS $$
BEGIN
RETURN value::jsonb;
EXCEPTION WHEN data_exception THEN
RETURN to_jsonb(value);
END $$;
CREATE FUNCTION sample_namespace.kept_until(finished_at bigint, keep bigint) RETURNS bigint
LANGUAGE sql IMMUTABLE
AS $$
SELECT finished_at + CASE WHEN keep < 60000000 THEN 60000000 ELSE keep END
$$;
CREATE FUNCTION sample_namespace.key_for(keys jsonb, rule jsonb) RETURNS text
LANGUAGE sql IMMUTABLE
AS $_$
SELECT CASE WHEN keys -> 0 ->> 0 = rule ->> 'name' THEN keys -> 0 ->> 1  -- which costs less than the path
ELSE jsonb_path_query_first(keys, 'strict $[*] ? (@[0] == $name)[1]', rule) #>> '{}' END
$_$;
CREATE FUNCTION sample_namespace.key_line(lane bigint, priority integer, keys jsonb) RETURNS text
LANGUAGE sql STABLE
AS $_$
SELECT "sample_namespace".line_name(lane, priority,
jsonb_path_query_array(keys, 'strict $[*] ? (!(@[0] starts with "cost "))'))
$_$;
CREATE FUNCTION sample_namespace.keys_of(manifest jsonb, given jsonb, meta jsonb, dedupe jsonb, limits jsonb) RETURNS jsonb
LANGUAGE plpgsql
AS $$
DECLARE
rule jsonb;
why text;
entry text;
with_meta jsonb;
gates jsonb;
BEGIN
IF limits = '[]' AND dedupe ->> 'kind' IS NULL THEN
RETURN '{}';
END IF;
given := "sample_namespace".read_arguments(manifest, given);
with_meta := "sample_namespace".with_meta(given, meta);
FOR rule IN SELECT jsonb_array_elements(limits) LOOP
CONTINUE WHEN NOT "sample_namespace".applies(manifest, rule -> 'per');
PERFORM "sample_namespace".check_values(manifest, given, rule -> 'per');
CONTINUE WHEN NOT "sample_namespace".has_cost(manifest, rule);
PERFORM "sample_namespace".check_values(manifest, given, jsonb_build_array(rule -> 'cost'));
why := "sample_namespace".why_unfit(rule, given, CASE split_part(rule ->> 'name', ':', 2)
WHEN 'name' THEN 2147483647 ELSE (rule ->> 'max')::bigint END);
IF why IS NOT NULL THEN
PERFORM "sample_namespace".raise_invalid('This call of %s() could never start: %s.', manifest ->> 'task', why);
END IF;
END LOOP;
gates := "sample_namespace".job_keys(manifest, with_meta, limits);
IF dedupe ->> 'key' IS NOT NULL THEN
given := dedupe -> 'key';
ELSIF dedupe ->> 'per' IS NOT NULL THEN
PERFORM "sample_namespace".check_values(manifest, given, dedupe -> 'per');
FOR entry IN SELECT substr(path, 2) FROM jsonb_array_elements_text(dedupe -> 'per') AS path
WHERE path ^@ '@' AND NOT with_meta ? path
LOOP
PERFORM "sample_namespace".raise_invalid('%s() is deduped per Meta(%L), but this call''s meta has no %L.',
manifest ->> 'task', entry, entry);
END LOOP;
given := (SELECT coalesce(jsonb_object_agg(path, "sample_namespace".pick(with_meta, path)), '{}')
FROM jsonb_array_elements_text(dedupe -> 'per') AS path);
END IF;
RETURN jsonb_build_object(
'keys', "sample_namespace".as_pairs(gates -> 'keys'), 'ordered_gates', "sample_namespace".as_pairs(gates -> 'ordered_gates'),
'dedupe', CASE WHEN dedupe ? 'kind' THEN jsonb_build_object(
'key', "sample_namespace".digest("sample_namespace".canonical(jsonb_build_array(
coalesce(manifest -> 'aliases' -> 0, manifest -> 'task'), dedupe -> 'kind', given)))
|| CASE WHEN dedupe ->> 'pause' IS NULL THEN '' ELSE "sample_namespace".meta_parts(limits, with_meta) END,
'frees', dedupe -> 'frees', 'replace', dedupe ->> 'pause' IS NOT NULL,
'max_wait', dedupe -> 'max_wait') END);
END $$;
CREATE FUNCTION sample_namespace.lane_of(queue text, task text) RETURNS bigint
LANGUAGE sql STABLE
AS $$
SELECT ('x' || left(encode(sha256(convert_to(queue || E'\n' || task, 'UTF8')), 'hex'), 16))::bit(64)::bigint
$$;
CREATE FUNCTION sample_namespace.large_args(job_id text) RETURNS text
LANGUAGE plpgsql STABLE
AS $$
BEGIN
RETURN (SELECT args FROM "sample_namespace".payloads WHERE id = job_id);
END $$;
CREATE FUNCTION sample_namespace.later_reservations(listed jsonb, job_id text) RETURNS jsonb
LANGUAGE sql IMMUTABLE
AS $_$
SELECT jsonb_path_query_array(listed, '$[1 to last] ? (@.id != $id)', jsonb_build_object('id', job_id))
$_$;
CREATE FUNCTION sample_namespace.leads_kept(job sample_namespace.live, rule jsonb, fair jsonb) RETURNS text[]
LANGUAGE plpgsql
AS $$
DECLARE
stopped text[] := ARRAY["sample_namespace".key_line(job.lane, job.priority, job.keys)];
line text;
kept text[];
BEGIN
IF rule -> 'per' = fair -> 'per' AND "sample_namespace".key_for(job.keys, rule) = "sample_namespace".key_for(job.keys, fair) THEN
stopped := stopped || "sample_namespace".fair_line(job.lane, job.priority, job.keys);
END IF;
FOREACH line IN ARRAY job.woken_from LOOP
IF line = ANY (stopped) THEN
kept := kept || line;
END IF;
END LOOP;
RETURN kept;
END $$;
CREATE FUNCTION sample_namespace.leave_ordered_gates(job_id text, gates jsonb, failed boolean) RETURNS void
LANGUAGE plpgsql
AS $$
BEGIN
WITH gone AS (
DELETE FROM "sample_namespace".ordered_gate_jobs AS entry WHERE id = job_id AND (NOT failed OR gate IN (
SELECT each ->> 0 FROM jsonb_array_elements(gates) AS each WHERE (each -> 1)::boolean
))
RETURNING gate
)
INSERT INTO "sample_namespace".wakeups (gate) SELECT gate FROM gone;
END $$;
CREATE FUNCTION sample_namespace.leave_state(job sample_namespace.live) RETURNS sample_namespace.live
LANGUAGE plpgsql
AS $$
BEGIN
IF job.permits IS NOT NULL THEN
INSERT INTO "sample_namespace".wakeups (gate, permits) SELECT unnest(job.permits), 1;
END IF;
job.holder := NULL;
job.permits := NULL;
RETURN "sample_namespace".unpark(job);
END $$;
CREATE FUNCTION sample_namespace.leaves_window_at(gate_name text, unit bigint, period bigint) RETURNS bigint
LANGUAGE plpgsql STABLE
AS $$
BEGIN
RETURN (
SELECT CASE WHEN number - cost < unit THEN at + period END FROM "sample_namespace".rate_starts
WHERE gate = gate_name AND number >= unit ORDER BY number LIMIT 1
);
END $$;
CREATE FUNCTION sample_namespace.line_name(lane bigint, priority integer, keys jsonb) RETURNS text
LANGUAGE sql STABLE
AS $$
SELECT ' line '
|| left(encode(sha256(convert_to(lane::text || ' ' || priority::text || keys::text, 'UTF8')), 'base64'), 20)
$$;
CREATE FUNCTION sample_namespace.line_up(job sample_namespace.live) RETURNS sample_namespace.live
LANGUAGE plpgsql
AS $$
BEGIN
IF job.state <> 'ready' OR job.parked_on IS NOT NULL OR job.woken_from IS NOT NULL THEN
RETURN job;
END IF;
IF job.ordered_gates IS NOT NULL THEN
job.parked_on := "sample_namespace".shut_ordered_gate(job.id, job.ordered_gates);
END IF;
IF job.parked_on IS NOT NULL THEN
INSERT INTO "sample_namespace".rechecks (gate) VALUES (job.parked_on);
ELSIF job.keys IS NOT NULL THEN
job := "sample_namespace".join_lines(job, false);
END IF;
RETURN job;
END $$;
CREATE FUNCTION sample_namespace.linked_ids(job_id text, prefix text) RETURNS text[]
LANGUAGE plpgsql
AS $$
BEGIN
RETURN ARRAY(
SELECT substr(name, length(prefix) + 1) FROM "sample_namespace".records
WHERE scope = 'job:' || job_id AND starts_with(name, prefix)
);
END $$;
CREATE FUNCTION sample_namespace.lock_all_gates() RETURNS void
LANGUAGE sql
AS $$
SELECT pg_advisory_xact_lock("sample_namespace".lock_key('gates'))
$$;
CREATE FUNCTION sample_namespace.lock_contested(job_groups jsonb) RETURNS void
LANGUAGE plpgsql
AS $$
BEGIN
INSERT INTO "sample_namespace".bounded_queues
SELECT DISTINCT job_group ->> 'queue' FROM jsonb_array_elements(job_groups) AS job_group
WHERE job_group ? 'max_size' ORDER BY 1
ON CONFLICT (queue) DO UPDATE SET queue = excluded.queue;
INSERT INTO "sample_namespace".custom_ids
SELECT DISTINCT jsonb_array_elements_text(job_group -> 'ids') FROM jsonb_array_elements(job_groups) AS job_group
WHERE job_group ? 'custom_id' ORDER BY 1
ON CONFLICT (id) DO UPDATE SET id = excluded.id WHERE false;
INSERT INTO "sample_namespace".dedupe_keys
SELECT DISTINCT job_group -> 'dedupe' ->> 'key' FROM jsonb_array_elements(job_groups) AS job_group
WHERE job_group ? 'dedupe' ORDER BY 1
ON CONFLICT (key) DO UPDATE SET id = NULL WHERE false;
END $$;
CREATE FUNCTION sample_namespace.lock_first_parked(gate_name text, in_lane bigint, after_priority integer, after_seq bigint, size integer, now bigint) RETURNS tid[]
LANGUAGE plpgsql
AS $$
DECLARE
first tid[] := ARRAY(
SELECT ctid FROM "sample_namespace".live WHERE parked_on = gate_name AND lane = in_lane
AND (priority, rank, seq) > (after_priority, 0, after_seq) AND seq > after_seq
ORDER BY priority, rank, seq LIMIT size
);
locked tid[];
passed record;
BEGIN
IF first = '{}' THEN
RETURN first;
ELSIF "sample_namespace".lock_rows(first) THEN
RETURN first;
END IF;
locked := ARRAY(
SELECT ctid FROM "sample_namespace".live WHERE parked_on = gate_name AND lane = in_lane
AND (priority, rank, seq) > (after_priority, 0, after_seq) AND seq > after_seq
ORDER BY priority, rank, seq LIMIT size FOR UPDATE SKIP LOCKED
);
FOR passed IN
SELECT ctid, woken_from FROM "sample_namespace".live WHERE parked_on = gate_name AND lane = in_lane
AND (priority, rank, seq) > (after_priority, 0, after_seq) AND seq > after_seq
ORDER BY priority, rank, seq
LOOP
EXIT WHEN passed.ctid = locked[size];
CONTINUE WHEN passed.woken_from IS NULL OR passed.ctid = ANY (locked);
PERFORM "sample_namespace".pass_locked_leader(passed.woken_from, now);
END LOOP;
IF locked = '{}' OR "sample_namespace".is_line(gate_name) THEN
PERFORM "sample_namespace".wake_at(gate_name, "sample_namespace".after_lock_wait(now));
END IF;
RETURN locked;
END $$;
CREATE FUNCTION sample_namespace.lock_gates(names text[], may_wait boolean) RETURNS text[]
LANGUAGE plpgsql
AS $$
DECLARE
held text COLLATE "C" := coalesce(current_setting('treadle_gates.held', true), '');
busy text[] := '{}';
unkeyed text[];
gate_name text;
done text;  -- an assignment skips the executor, which PERFORM would start
BEGIN
IF "sample_namespace".has_one_snapshot() THEN
RETURN names;
ELSIF may_wait THEN
done := "sample_namespace".hold_rules();
ELSIF NOT pg_try_advisory_xact_lock_shared("sample_namespace".lock_key('gates')) THEN
RETURN names;
END IF;
FOREACH gate_name IN ARRAY names LOOP
CONTINUE WHEN "sample_namespace".shares_lock(gate_name) OR gate_name = ANY (unkeyed);
unkeyed := unkeyed || gate_name;
END LOOP;
IF cardinality(unkeyed) > 1 THEN
unkeyed := ARRAY(SELECT unnest(unkeyed) COLLATE "C" ORDER BY 1);
END IF;
FOREACH gate_name IN ARRAY coalesce(unkeyed, '{}') LOOP
IF may_wait AND gate_name > held THEN
done := pg_advisory_xact_lock("sample_namespace".lock_key('gate:' || gate_name));
ELSIF NOT pg_try_advisory_xact_lock("sample_namespace".lock_key('gate:' || gate_name)) THEN
busy := busy || gate_name;
CONTINUE;
END IF;
held := greatest(held, gate_name, ' ');
END LOOP;
FOREACH gate_name IN ARRAY names LOOP
IF gate_name = ANY (unkeyed) THEN
CONTINUE;
ELSIF NOT pg_try_advisory_xact_lock("sample_namespace".shared_lock_key(gate_name)) THEN
busy := busy || gate_name;
ELSIF held = '' THEN
held := ' ';
END IF;
END LOOP;
done := set_config('treadle_gates.held', held, true);
IF busy <> '{}' THEN
done := "sample_namespace".note_busy_gate();
END IF;
RETURN busy;
END $$;
CREATE FUNCTION sample_namespace.lock_gates_of(keys jsonb, ordered_gates jsonb, woken_from text[]) RETURNS boolean
LANGUAGE sql
AS $$
SELECT CASE
WHEN (ordered_gates IS NULL AND keys -> 1 IS NULL AND keys -> 0 ->> 0 ^@ 'cost ' IS FALSE
OR keys IS NULL AND ordered_gates -> 1 IS NULL AND strpos(ordered_gates -> 0 ->> 0, '#') > 0)
AND (woken_from IS NULL OR cardinality(woken_from) = 1 AND "sample_namespace".shares_lock(woken_from[1]))
THEN CASE
WHEN NOT pg_try_advisory_xact_lock("sample_namespace".shared_lock_key(
coalesce(ordered_gates -> 0 ->> 0, (keys -> 0 ->> 0) || '#' || (keys -> 0 ->> 1)))) THEN false
WHEN woken_from IS NULL OR pg_try_advisory_xact_lock("sample_namespace".shared_lock_key(woken_from[1])) THEN true
ELSE "sample_namespace".note_shared_lock() IS NULL END
WHEN num_nonnulls(keys, ordered_gates, woken_from) = 0 THEN true
ELSE "sample_namespace".lock_gates("sample_namespace".gates_of(keys, ordered_gates, woken_from), false) = '{}' END
$$;
CREATE FUNCTION sample_namespace.lock_gates_of_jobs(addresses tid[], wanted integer, OUT jobs tid[], OUT passed integer, OUT last double precision[]) RETURNS record
LANGUAGE plpgsql
AS $$
DECLARE
reached integer := cardinality(addresses);
done text;
BEGIN
jobs := nullif(ARRAY(
SELECT address FROM (SELECT unnest(addresses) AS address) AS each WHERE (
SELECT "sample_namespace".lock_gates_of(keys, ordered_gates, woken_from) FROM "sample_namespace".live WHERE ctid = address
) IS NOT FALSE LIMIT wanted
), '{}');
IF jobs[wanted] <> addresses[reached] THEN
reached := array_position(addresses, jobs[wanted]);
last := (SELECT ARRAY[priority, rank, seq] FROM "sample_namespace".live WHERE ctid = jobs[wanted]);
END IF;
passed := reached - coalesce(cardinality(jobs), 0);
IF jobs IS NOT NULL THEN
done := "sample_namespace".note_shared_lock();
END IF;
IF passed > 0 THEN
done := "sample_namespace".note_busy_gate();
END IF;
END $$;
CREATE FUNCTION sample_namespace.lock_held(held jsonb) RETURNS void
LANGUAGE plpgsql
AS $$
BEGIN
IF EXISTS (
SELECT FROM jsonb_each_text(held) AS wanted WHERE (
SELECT token FROM "sample_namespace".running WHERE id = wanted.key AND state = 'running' FOR UPDATE SKIP LOCKED
) IS DISTINCT FROM wanted.value
) THEN
PERFORM "sample_namespace".refuse_stale();
END IF;
END $$;
CREATE FUNCTION sample_namespace.lock_job(job_id text) RETURNS sample_namespace.live
LANGUAGE plpgsql
AS $$
DECLARE
job "sample_namespace".live;
BEGIN
LOOP  -- its row may be replaced while this waits for it
SELECT * INTO job FROM "sample_namespace".live WHERE id = job_id FOR UPDATE;
EXIT WHEN FOUND;
SELECT * INTO job FROM "sample_namespace".running WHERE id = job_id FOR UPDATE;
EXIT WHEN FOUND;
SELECT * INTO job FROM "sample_namespace".history WHERE id = job_id FOR UPDATE;
EXIT WHEN FOUND OR NOT EXISTS (SELECT FROM "sample_namespace".stored WHERE id = job_id);
END LOOP;
RETURN job;
END $$;
CREATE FUNCTION sample_namespace.lock_key(name text) RETURNS bigint
LANGUAGE sql IMMUTABLE
AS $$
SELECT hashtextextended('"sample_namespace".' || name, 0)
$$;
CREATE FUNCTION sample_namespace.lock_rows(addresses tid[]) RETURNS boolean
LANGUAGE plpgsql
AS $$
BEGIN
RETURN cardinality(addresses) = (
SELECT count(*) FROM (
SELECT ctid FROM "sample_namespace".live WHERE ctid = ANY (addresses) OFFSET 0 FOR UPDATE SKIP LOCKED
) AS locked WHERE ctid = ANY (addresses)
);
END $$;
CREATE FUNCTION sample_namespace.lock_unkeyed_gates(rules jsonb) RETURNS text[]
LANGUAGE plpgsql
AS $_$
DECLARE
names jsonb := jsonb_path_query_array(rules, '$.*[*] ? (@.keyed == false || @.kind == "fair").name');
busy text[];
BEGIN
IF names <> '[]' THEN
busy := "sample_namespace".lock_gates("sample_namespace".text_array(names), true);
END IF;
IF busy <> '{}' THEN
RETURN ARRAY(SELECT key FROM jsonb_each(rules) WHERE jsonb_path_query_array(value, '$[*].name') ?| busy);
END IF;
RETURN '{}';
END $_$;
CREATE FUNCTION sample_namespace.lower_floor(in_queue text, job_seq bigint) RETURNS void
LANGUAGE plpgsql
AS $$
BEGIN
IF "sample_namespace".has_one_snapshot() OR EXISTS (SELECT FROM "sample_namespace".floors WHERE queue = in_queue) THEN
INSERT INTO "sample_namespace".floor_notes VALUES (in_queue, job_seq);
END IF;
END $$;
CREATE FUNCTION sample_namespace.lowest_ready_seq(in_queue text) RETURNS bigint
LANGUAGE plpgsql STABLE
AS $$
DECLARE
lowest bigint := "sample_namespace".floor_of(in_queue);
BEGIN
RETURN (
WITH RECURSIVE lanes AS (
(SELECT lane, queue FROM "sample_namespace".live
WHERE holder IS NULL AND (state <> 'ready' OR parked_on IS NOT NULL OR priority <> 0 OR rank <> 0)
ORDER BY lane DESC LIMIT 1)
UNION ALL
SELECT lower.* FROM lanes, LATERAL (
SELECT lane, queue FROM "sample_namespace".live WHERE lane < lanes.lane
AND holder IS NULL AND (state <> 'ready' OR parked_on IS NOT NULL OR priority <> 0 OR rank <> 0)
ORDER BY lane DESC LIMIT 1
) AS lower
)
SELECT least(min(first.seq), (
SELECT seq FROM "sample_namespace".live WHERE queue = in_queue AND state = 'ready' AND parked_on IS NULL
AND priority = 0 AND rank = 0 AND seq >= lowest
ORDER BY seq LIMIT 1
))
FROM lanes, LATERAL (
SELECT seq FROM "sample_namespace".live WHERE lane = lanes.lane AND state = 'ready' AND seq >= lowest
AND holder IS NULL AND (parked_on IS NOT NULL OR priority <> 0 OR rank <> 0)
ORDER BY seq LIMIT 1
) AS first
WHERE lanes.queue = in_queue
);
END $$;
CREATE FUNCTION sample_namespace.manifest_of(task text) RETURNS jsonb
LANGUAGE plpgsql
AS $$
DECLARE
manifest jsonb := "sample_namespace".record_at('tasks', task);
BEGIN
IF manifest IS NULL THEN
PERFORM "sample_namespace".raise_invalid(
'There is no task %L. A worker declares its tasks when it starts. These are known: %s.',
task, (SELECT coalesce(string_agg(name, ', '), 'none')
FROM (SELECT name FROM "sample_namespace".records WHERE scope = 'tasks' ORDER BY name LIMIT 50) AS known));
END IF;
RETURN manifest;
END $$;
CREATE FUNCTION sample_namespace.max_of(gate_name text, rule jsonb) RETURNS bigint
LANGUAGE sql STABLE
AS $$
SELECT coalesce("sample_namespace".record_number('overrides', gate_name),
"sample_namespace".record_number('overrides', rule ->> 'name'), (rule ->> 'max')::bigint)
$$;
CREATE FUNCTION sample_namespace.may_replace(job sample_namespace.live, other jsonb) RETURNS boolean
LANGUAGE plpgsql STABLE
AS $$
BEGIN
RETURN NOT other ? 'waits_at' AND other ->> 'queue' = job.queue AND (
SELECT state = 'ready' AND (priority, rank, seq) < (job.priority, job.rank, job.seq)
FROM "sample_namespace".live WHERE id = other ->> 'id'
) IS NOT TRUE;
END $$;
CREATE FUNCTION sample_namespace.merge_into(existing sample_namespace.live, job sample_namespace.live, dedupe jsonb, now bigint) RETURNS void
LANGUAGE plpgsql
AS $$
DECLARE
is_extended boolean := existing.expires_at IS NOT NULL AND coalesce(job.expires_at > existing.expires_at, true);
replaces boolean := (dedupe ->> 'replace')::boolean;
due_state text;
BEGIN
IF is_extended THEN
existing.expires_at := job.expires_at;
IF existing.parked_on = '' THEN  -- the clock has gone back since it was parked as expired
existing := "sample_namespace".unpark(existing);
END IF;
END IF;
IF existing.dedupe_frees IS NULL OR (NOT replaces AND job.run_at >= existing.run_at) THEN
IF is_extended THEN
PERFORM "sample_namespace".save_job(existing);
END IF;
RETURN;
ELSIF replaces THEN
job.run_at := least(job.run_at, existing.enqueued_at + (dedupe ->> 'max_wait')::bigint);
existing := "sample_namespace".with_args(existing, job.args);
IF job.ordered_gates IS DISTINCT FROM existing.ordered_gates THEN
existing := "sample_namespace".unpark(existing);
PERFORM "sample_namespace".leave_ordered_gates(existing.id, existing.ordered_gates, false);
existing.ordered_gates := job.ordered_gates;
PERFORM "sample_namespace".join_ordered_gates(existing);
END IF;
ELSE
job.keys := existing.keys;
END IF;
IF job.keys IS DISTINCT FROM existing.keys THEN
existing := "sample_namespace".unpark(existing);
END IF;
existing.run_at := job.run_at;
existing.keys := job.keys;
due_state := CASE WHEN job.run_at <= now THEN 'ready' ELSE 'scheduled' END;
IF existing.state IN ('ready', 'scheduled') AND existing.state <> due_state THEN
existing := "sample_namespace".move_job(existing, due_state, now);
END IF;
PERFORM "sample_namespace".save_job(existing);
END $$;
CREATE FUNCTION sample_namespace.meta_is_stale() RETURNS boolean
LANGUAGE plpgsql
AS $$
BEGIN
IF "sample_namespace".has_one_snapshot() THEN
PERFORM FROM "sample_namespace".meta WHERE treadle_format > 0 FOR SHARE;
END IF;
RETURN false;
EXCEPTION WHEN serialization_failure THEN
RETURN true;
END $$;
CREATE FUNCTION sample_namespace.meta_parts(limits jsonb, with_meta jsonb) RETURNS text
LANGUAGE plpgsql
AS $$
BEGIN
RETURN (
SELECT coalesce(string_agg(' ' || part, '' ORDER BY part COLLATE "C"), '') FROM (
SELECT DISTINCT "sample_namespace".digest("sample_namespace".canonical(jsonb_build_array(path, with_meta -> path))) AS part
FROM jsonb_array_elements(limits) AS each, jsonb_array_elements_text(each -> 'per') AS path
WHERE path ^@ '@' AND with_meta ? path
) AS parts
);
END $$;
CREATE FUNCTION sample_namespace.move_job(job sample_namespace.live, new_state text, now bigint) RETURNS sample_namespace.live
LANGUAGE sql
AS $$
SELECT "sample_namespace".enter_state("sample_namespace".leave_state(job), new_state, now)
$$;
CREATE FUNCTION sample_namespace.needs_locked_job(job_id text) RETURNS boolean
LANGUAGE plpgsql
AS $$
BEGIN
RETURN "sample_namespace".any_locked(ARRAY(SELECT json_array_elements_text(needs) FROM "sample_namespace".payloads WHERE id = job_id)
|| "sample_namespace".linked_ids(job_id, 'need:'));
END $$;
CREATE FUNCTION sample_namespace.next_jobs(in_queue text, wanted jsonb, after double precision[], size integer, OUT seen tid[], OUT tasks text[], OUT last double precision[]) RETURNS record
LANGUAGE plpgsql STABLE
AS $$
DECLARE
after_priority integer := after[1];
after_rank float8 := after[2];
after_seq bigint := after[3];
reach integer := size + 20;  -- a few jobs of other tasks may be in the way
reached integer;
priorities integer[];
ranks float8[];
seqs bigint[];
BEGIN
SELECT count(*), (array_agg(ctid) FILTER (WHERE is_wanted))[:size], array_agg(task) FILTER (WHERE is_wanted),
array_agg(priority) FILTER (WHERE is_wanted), array_agg(rank) FILTER (WHERE is_wanted),
array_agg(seq) FILTER (WHERE is_wanted)
INTO reached, seen, tasks, priorities, ranks, seqs
FROM (
SELECT ctid, task, priority, rank, seq, wanted ? task AS is_wanted FROM "sample_namespace".live
WHERE queue = in_queue AND state = 'ready' AND parked_on IS NULL
AND (priority, rank, seq) > (after_priority, after_rank, after_seq)
ORDER BY priority, rank, seq LIMIT reach
) AS front;
IF cardinality(seen) = size OR reached < reach THEN
tasks := tasks[:size];
last := ARRAY[priorities[cardinality(seen)], ranks[cardinality(seen)], seqs[cardinality(seen)]];
RETURN;
END IF;
SELECT array_agg(ctid), array_agg(task),
ARRAY[max(priority), (array_agg(rank))[count(*)], (array_agg(seq))[count(*)]]
INTO seen, tasks, last
FROM (
SELECT busy.task, job.* FROM "sample_namespace".wanted_lanes(ARRAY[in_queue], wanted) AS busy, LATERAL (
SELECT ctid, priority, rank, seq FROM "sample_namespace".live
WHERE task = busy.task AND lane = busy.lane AND state = 'ready' AND parked_on IS NULL
AND (priority, rank, seq) > (after_priority, after_rank, after_seq)
ORDER BY priority, rank, seq LIMIT size
) AS job
ORDER BY priority, rank, seq LIMIT size
) AS next;
END $$;
CREATE FUNCTION sample_namespace.next_work_at(now bigint) RETURNS bigint
LANGUAGE plpgsql
AS $$
BEGIN
RETURN least(
(SELECT run_at FROM "sample_namespace".live WHERE state IN ('scheduled', 'retrying') AND run_at > now
ORDER BY run_at LIMIT 1),
(SELECT "sample_namespace".after_lock_wait(now) FROM "sample_namespace".live
WHERE state IN ('scheduled', 'retrying') AND run_at <= now LIMIT 1),
(SELECT at FROM "sample_namespace".openings WHERE at >= now ORDER BY at LIMIT 1)
);
END $$;
CREATE FUNCTION sample_namespace.note_busy_gate() RETURNS text
LANGUAGE sql
AS $$
SELECT set_config('treadle_gates.busy', 'yes', true)
$$;
CREATE FUNCTION sample_namespace.note_fair_rule(record_name text, old text, new text) RETURNS void
LANGUAGE plpgsql
AS $$
DECLARE
old_rule jsonb := "sample_namespace".fair_rule("sample_namespace".jsonb_or_string(old));
BEGIN
IF old_rule IS NOT NULL AND old_rule -> 'name' IS DISTINCT FROM
"sample_namespace".fair_rule("sample_namespace".jsonb_or_string(new)) -> 'name'
THEN
INSERT INTO "sample_namespace".wakeups (gate) VALUES (' stale ranks of ' || record_name);
END IF;
END $$;
CREATE FUNCTION sample_namespace.note_shared_lock() RETURNS text
LANGUAGE sql
AS $$
SELECT set_config('treadle_gates.held',
greatest(current_setting('treadle_gates.held', true) COLLATE "C", ' '), true)
$$;
CREATE FUNCTION sample_namespace.notify_at_commit() RETURNS trigger
LANGUAGE plpgsql
AS $$
DECLARE
notified boolean := "sample_namespace".notify_workers();  -- an assignment skips the executor, which PERFORM would start
BEGIN
RETURN NULL;
END $$;
CREATE FUNCTION sample_namespace.notify_waiter(job_id text) RETURNS void
LANGUAGE plpgsql
AS $$
BEGIN
PERFORM pg_notify('"sample_namespace".ends', id) FROM "sample_namespace".awaited WHERE id = job_id;
END $$;
CREATE FUNCTION sample_namespace.notify_waiters(by_id jsonb, lists jsonb) RETURNS void
LANGUAGE plpgsql
AS $$
BEGIN
IF by_id = '{}' AND lists = '[]' THEN
RETURN;
ELSIF (SELECT until FROM "sample_namespace".awaited ORDER BY until DESC LIMIT 1) > "sample_namespace".clock() THEN
PERFORM pg_notify('"sample_namespace".ends', id) FROM "sample_namespace".awaited WHERE id = ANY (ARRAY(
SELECT jsonb_object_keys(by_id) UNION ALL SELECT list ->> 0 FROM jsonb_array_elements(lists) AS list));
END IF;
END $$;
CREATE FUNCTION sample_namespace.notify_workers() RETURNS boolean
LANGUAGE sql
AS $$
SELECT CASE WHEN pg_try_advisory_xact_lock("sample_namespace".lock_key('notify'))
THEN pg_notify('"sample_namespace".wake', '') IS NOT NULL ELSE false END
$$;
CREATE FUNCTION sample_namespace.once_if_equal(items anyarray) RETURNS anyarray
LANGUAGE sql IMMUTABLE
AS $$
SELECT CASE WHEN items[1] = ALL (items) THEN items[:1] ELSE items END
$$;
CREATE FUNCTION sample_namespace.open_gates(now bigint, may_wait boolean DEFAULT true) RETURNS boolean
LANGUAGE plpgsql
AS $$
DECLARE
bound CONSTANT integer := 1000;
wakeup_rows tid[];
opening_rows tid[];
names text[];  -- where '#' stands for a wakeup of every gate
busy text[];
gate_name text;
BEGIN
SELECT array_agg(ctid) FILTER (WHERE NOT is_timed), array_agg(ctid) FILTER (WHERE is_timed),
coalesce(array_agg(coalesce(gate, '#')), '{}')
INTO wakeup_rows, opening_rows, names
FROM (
(SELECT ctid, gate, false AS is_timed FROM "sample_namespace".wakeups ORDER BY number LIMIT bound)
UNION ALL (SELECT ctid, gate, true FROM "sample_namespace".openings WHERE at <= now ORDER BY at LIMIT bound)
) AS due;
busy := "sample_namespace".lock_gates(names, may_wait);
WITH asked AS (
DELETE FROM "sample_namespace".wakeups WHERE ctid = ANY (wakeup_rows) AND coalesce(gate, '#') <> ALL (busy)
RETURNING gate, permits, false AS is_timed
), timed AS (
DELETE FROM "sample_namespace".openings WHERE ctid = ANY (opening_rows) AND gate <> ALL (busy) RETURNING gate, 0, true
), summed AS (
SELECT gate, sum(permits) AS permits, bool_or(is_timed) AS is_timed
FROM (TABLE asked UNION ALL TABLE timed) AS each GROUP BY gate
), updated AS (
UPDATE "sample_namespace".gates SET held = held - permits, opens_at = CASE WHEN NOT is_timed THEN opens_at END
FROM summed, "sample_namespace".gate_row(gate) WHERE gates.ctid = address AND (permits > 0 OR is_timed)
)
SELECT array_agg(gate) INTO names FROM summed;
IF names IS NULL THEN
RETURN false;
END IF;
FOREACH gate_name IN ARRAY names LOOP
IF gate_name IS NULL THEN
PERFORM "sample_namespace".wake_at(name, now) FROM "sample_namespace".gates_with_parked_jobs;
ELSE
PERFORM "sample_namespace".wake_gate(gate_name, now);
END IF;
IF right(gate_name, 1) = '#' THEN
PERFORM "sample_namespace".wake_gates_of_rule(gate_name, now);
END IF;
END LOOP;
RETURN (bound IN (cardinality(wakeup_rows), cardinality(opening_rows))) IS TRUE
OR EXISTS (SELECT FROM "sample_namespace".openings WHERE at = now);
END $$;
CREATE FUNCTION sample_namespace.open_writers() RETURNS text[]
LANGUAGE plpgsql
AS $$
BEGIN
RETURN ARRAY(
SELECT CASE WHEN pid IS NOT NULL THEN virtualtransaction END FROM pg_catalog.pg_locks
WHERE locktype = 'advisory' AND objsubid = 1
AND (classid::bigint << 32 | objid::bigint) = "sample_namespace".lock_key('write')
AND database = (SELECT oid FROM pg_catalog.pg_database WHERE datname = current_database())
);
END $$;
CREATE FUNCTION sample_namespace.ordered_gate_for(gates jsonb, rule_name text) RETURNS text
LANGUAGE plpgsql IMMUTABLE
AS $$
BEGIN
FOR n IN 0 .. coalesce(jsonb_array_length(gates), 0) - 1 LOOP
IF starts_with((gates -> n ->> 0) || '#', rule_name || '#') THEN
RETURN gates -> n ->> 0;
END IF;
END LOOP;
RETURN NULL;
END $$;
CREATE FUNCTION sample_namespace.ordered_gate_front(gate_name text) RETURNS text
LANGUAGE plpgsql STABLE
AS $$
BEGIN
RETURN (SELECT id FROM "sample_namespace".ordered_gate_jobs WHERE gate = gate_name ORDER BY place LIMIT 1);
END $$;
CREATE FUNCTION sample_namespace.park_together(jobs tid[], rules jsonb, now bigint) RETURNS integer
LANGUAGE plpgsql
AS $$
DECLARE
has_overrides boolean := EXISTS (SELECT FROM "sample_namespace".records WHERE scope IN ('overrides', 'gate_pauses'));
refusals "sample_namespace".refusal[];
parked integer;
BEGIN
WITH applied AS MATERIALIZED (  -- a gate that both a task and its queue name counts once
SELECT DISTINCT ON (task, name) * FROM (
SELECT *, row_number() OVER () AS position FROM "sample_namespace".task_rules(rules)
) AS listed ORDER BY task, name, position
)
SELECT array_agg(ROW(turn, gate, address, CASE WHEN opens_at IS NULL THEN due END)::"sample_namespace".refusal),
coalesce(min(turn) FILTER (WHERE (is_simple AND keyed AND NOT is_unusual) IS NOT TRUE OR opens_at > due) - 1,
cardinality(jobs))
INTO refusals, parked
FROM (
SELECT array_position(jobs, ctid) AS turn, task, keys, ordered_gates IS NULL AND (woken_from IS NULL
OR woken_from = ARRAY["sample_namespace".key_line(lane, priority, keys)]) AS is_simple
FROM "sample_namespace".live WHERE ctid = ANY (jobs)
) AS job LEFT JOIN LATERAL (
SELECT * FROM (
SELECT position, keyed, gate, address, (stored).opens_at,
gate IS NULL OR kind NOT IN ('permit', 'window', 'bucket')
OR coalesce((rule ->> 'paused_until')::bigint > now, false) AS is_unusual,
kind = 'permit' AND (stored).held >= (rule ->> 'max')::bigint AS is_full,
CASE WHEN kind IN ('window', 'bucket') THEN "sample_namespace".fits_at(stored, rule, 1) END AS due
FROM (
SELECT position, keyed, kind, gate,
CASE WHEN has_overrides THEN "sample_namespace".effective_rule(gate, rule) ELSE rule END AS rule
FROM applied, LATERAL (SELECT CASE WHEN NOT keyed THEN name
ELSE name || '#' || nullif("sample_namespace".key_for(keys, rule), '') END AS gate OFFSET 0) AS named
WHERE task = job.task OFFSET 0
) AS governing LEFT JOIN "sample_namespace".gate_row(gate) ON true OFFSET 0
) AS tried
WHERE is_unusual OR is_full OR due > now ORDER BY is_unusual DESC, position LIMIT 1
) AS first_shut ON true;
IF parked > 0 THEN
WITH refused AS (SELECT * FROM unnest(refusals) WHERE turn <= parked), timed AS (
UPDATE "sample_namespace".gates SET opens_at = due
FROM (SELECT gate_address, min(due) AS due FROM refused WHERE due IS NOT NULL GROUP BY 1) AS each
WHERE gates.ctid = gate_address RETURNING opens_at, name
), planned AS (
INSERT INTO "sample_namespace".openings TABLE timed
)
UPDATE "sample_namespace".live SET parked_on = gate FROM refused WHERE live.ctid = jobs[turn];
END IF;
RETURN parked;
END $$;
CREATE FUNCTION sample_namespace.pass_all_leads(leads sample_namespace.lead[], now bigint, OUT woken integer, OUT first_woken double precision[]) RETURNS record
LANGUAGE plpgsql
AS $$
DECLARE
lead "sample_namespace".lead;
next record;
batch tid[] := '{}';
key_ranks float8[] := '{}';  -- by position in `batch`, and NULL for a job that does not become a leader
others "sample_namespace".lead[] := '{}';
BEGIN
DELETE FROM "sample_namespace".leaders WHERE ctid = ANY (ARRAY(
SELECT (SELECT ctid FROM "sample_namespace".leaders WHERE line = ended.line AND seq = ended.seq)
FROM unnest(leads) AS ended
));
FOREACH lead IN ARRAY leads LOOP
IF lead.is_simple THEN
batch := batch || lead.behind;
key_ranks[cardinality(batch)] := lead.key_rank;
first_woken := least(first_woken, ARRAY[
lead.priority, CASE WHEN cardinality(lead.behind) = 1 THEN lead.key_rank ELSE 0 END, lead.first_seq]);
ELSIF lead.first_seq IS NOT NULL THEN
others := array_append(others, lead);
END IF;
END LOOP;
woken := cardinality(batch);
IF woken > 0 AND NOT "sample_namespace".lock_rows(batch) THEN
woken := 0;
others := leads;
ELSIF woken > 0 THEN
WITH unparked AS (
UPDATE "sample_namespace".live SET parked_on = NULL, rank = coalesce(key_ranks[n], 0),
woken_from = CASE WHEN key_ranks[n] IS NULL THEN woken_from ELSE woken_from || parked_on END
FROM unnest(batch) WITH ORDINALITY AS each (address, n) WHERE live.ctid = address
RETURNING woken_from[cardinality(woken_from)] AS line, seq, id, key_ranks[n] IS NOT NULL AS is_leader
)
INSERT INTO "sample_namespace".leaders SELECT line, seq, id FROM unparked WHERE is_leader;
END IF;
FOREACH lead IN ARRAY others LOOP
next := "sample_namespace".wake_line(lead.line, lead.lane, lead.priority, lead.seq, lead.size, lead.key_rank, now);
woken := woken + next.woken;
first_woken := least(first_woken, next.first_woken);
END LOOP;
END $$;
CREATE FUNCTION sample_namespace.pass_gate(gate_name text, rule jsonb, now bigint) RETURNS void
LANGUAGE plpgsql
AS $$
DECLARE
passed "sample_namespace".gates;
found_at tid;
most bigint;
period bigint := (rule ->> 'period')::bigint;
amount bigint := coalesce((rule ->> 'amount')::bigint, 1);
BEGIN
IF rule ? 'kind' OR amount = 0 THEN
RETURN;
ELSIF period IS NOT NULL THEN
rule := "sample_namespace".effective_rule(gate_name, rule);
most := (rule ->> 'max')::bigint;
END IF;
found_at := "sample_namespace".gate_address(gate_name);
SELECT * INTO passed FROM "sample_namespace".gates WHERE ctid = found_at;
IF period IS NULL THEN
passed.held := passed.held + 1;
ELSIF rule ->> 'burst' IS NULL THEN
passed.starts := passed.starts + amount;
passed.idle_at := greatest(passed.idle_at, now + period);
INSERT INTO "sample_namespace".rate_starts VALUES (gate_name, passed.starts, now, amount);
IF rule ? 'cost' THEN  -- its max may be far more than its starts in a period
most := passed.starts + 1 - (
SELECT number FROM "sample_namespace".rate_starts
WHERE gate = gate_name AND number > passed.forgotten AND at > now - period
ORDER BY number LIMIT 1
);
END IF;
DELETE FROM "sample_namespace".rate_starts
WHERE gate = gate_name AND number > passed.forgotten AND number <= passed.starts - most;
passed.forgotten := greatest(passed.forgotten, passed.starts - most);
ELSE
passed.drawn := "sample_namespace".drawn_now(passed.drawn, passed.drawn_at, period, most, now) + amount;
passed.drawn_at := greatest(now, passed.drawn_at);
passed.idle_at := "sample_namespace".refilled_at(passed, 0, rule);
END IF;
UPDATE "sample_namespace".gates SET (held, starts, forgotten, idle_at, drawn, drawn_at)
= (passed.held, passed.starts, passed.forgotten, passed.idle_at, passed.drawn, passed.drawn_at)
WHERE ctid = found_at;
END $$;
CREATE FUNCTION sample_namespace.pass_leads(job sample_namespace.live, kept text[], size integer, now bigint, OUT woken integer, OUT first_woken double precision[]) RETURNS record
LANGUAGE plpgsql
AS $$
DECLARE
line_name text;
passed text[];
next record;
BEGIN
woken := 0;
FOREACH line_name IN ARRAY job.woken_from LOOP
IF "sample_namespace".is_line(line_name) AND (line_name = ANY (kept)) IS NOT TRUE THEN
DELETE FROM "sample_namespace".leaders WHERE line = line_name AND seq = job.seq;
passed := passed || line_name;
END IF;
END LOOP;
FOREACH line_name IN ARRAY coalesce(passed, '{}') LOOP
next := "sample_namespace".wake_line(line_name, job.lane, job.priority, job.seq, size, job.rank, now);
woken := woken + next.woken;
first_woken := least(first_woken, next.first_woken);
END LOOP;
END $$;
CREATE FUNCTION sample_namespace.pass_locked_leader(woken_from text[], now bigint) RETURNS void
LANGUAGE plpgsql
AS $$
BEGIN
PERFORM "sample_namespace".hold_rules();
PERFORM "sample_namespace".wake_at(line, now) FROM unnest(woken_from) AS line, LATERAL (
SELECT seq FROM "sample_namespace".live WHERE parked_on = line AND "sample_namespace".is_line(line)
ORDER BY lane, priority, rank, seq LIMIT 1 FOR UPDATE SKIP LOCKED
) AS next
WHERE NOT "sample_namespace".is_led(line, 0, next.seq, true);
END $$;
CREATE FUNCTION sample_namespace.pass_together(jobs tid[], rules jsonb, has_ordered boolean, has_woken boolean, now bigint, OUT chosen tid[], OUT permits_taken jsonb, OUT woken integer, OUT first_woken double precision[]) RETURNS record
LANGUAGE plpgsql
AS $$
DECLARE
plan record := "sample_namespace".plan_passes(jobs, rules, now);
ranks float8[] := CASE WHEN 'fair' = ANY (plan.kinds) THEN "sample_namespace".plan_turns(plan.passes) END;
started integer := plan.admitted;
fronts tid[];  -- the jobs' rows in `ordered_gate_jobs`
turns integer[];  -- of the job of each
leads "sample_namespace".lead[];
next record;
BEGIN
chosen := jobs[:started];
IF has_ordered AND started > 0 THEN
SELECT coalesce(min(turn) FILTER (WHERE front.id <> job.id) - 1, started),
array_agg(front.ctid), array_agg(turn)
INTO started, fronts, turns
FROM (
SELECT array_position(chosen, ctid) AS turn, id, jsonb_array_elements(ordered_gates) ->> 0 AS name
FROM "sample_namespace".live WHERE ctid = ANY (chosen)
) AS job, LATERAL (
SELECT ctid, id FROM "sample_namespace".ordered_gate_jobs WHERE gate = name ORDER BY place LIMIT 1
) AS front;
END IF;
IF has_woken AND started > 0 THEN
next := "sample_namespace".plan_leads(jobs[:started], rules, ranks);
leads := next.leads;
IF next.admitted < started THEN
started := next.admitted;
leads := ARRAY(SELECT lead FROM unnest(leads) AS lead WHERE turn <= started);
END IF;
END IF;
chosen := jobs[:started];
woken := 0;
IF started = 0 THEN
RETURN;
END IF;
permits_taken := "sample_namespace".record_passes(plan.passes, plan.kinds, plan.has_new, ranks, started, now);
IF fronts IS NOT NULL THEN
UPDATE "sample_namespace".ordered_gate_jobs SET place = 0 WHERE (place > 0) IS TRUE AND ctid = ANY (ARRAY(
SELECT front FROM (SELECT unnest(fronts) AS front, unnest(turns) AS turn) AS each WHERE turn <= started
));
END IF;
IF cardinality(leads) > 0 THEN
next := "sample_namespace".pass_all_leads(leads, now);
woken := next.woken;
first_woken := next.first_woken;
END IF;
END $$;
CREATE FUNCTION sample_namespace.patch_job(job sample_namespace.live, fields jsonb, now bigint) RETURNS void
LANGUAGE plpgsql
AS $$
BEGIN
job.run_at := coalesce((fields ->> 'run_at')::bigint, job.run_at);
job.attempt := coalesce((fields ->> 'attempt')::integer, job.attempt);
job.has_followup := coalesce((fields ->> 'has_followup')::boolean, job.has_followup);
job.spec := coalesce(fields ->> 'spec', job.spec);
job.request := CASE WHEN fields ? 'request' THEN fields ->> 'request' ELSE job.request END;
job.result := CASE WHEN fields ? 'result' THEN fields ->> 'result' ELSE job.result END;
job.errors := CASE WHEN fields ? 'errors' THEN fields ->> 'errors' ELSE job.errors END;
IF fields ? 'args' THEN
job := "sample_namespace".with_args(job, fields ->> 'args');
END IF;
IF fields ? 'progress' THEN
DELETE FROM "sample_namespace".progress WHERE seq = job.seq;
END IF;
IF fields ? 'holder' AND job.state = 'running' THEN
job.holder := fields ->> 'holder';
END IF;
IF fields ? 'keep' THEN
job.keep_completed := (fields -> 'keep' ->> 0)::bigint;
job.keep_cancelled := (fields -> 'keep' ->> 1)::bigint;
job.keep_failed := (fields -> 'keep' ->> 2)::bigint;
job.prune_at := "sample_namespace".prune_time(job);
END IF;
IF job.dedupe = fields -> 'dedupe_key' ->> 0 THEN
INSERT INTO "sample_namespace".dedupe_keys SELECT fields -> 'dedupe_key' ->> 1, id, until FROM "sample_namespace".dedupe_keys
WHERE key = job.dedupe AND id = job.id ON CONFLICT DO NOTHING;
IF FOUND THEN
PERFORM "sample_namespace".drop_keys(ARRAY[job.dedupe], ARRAY[job.id]);
job.dedupe := fields -> 'dedupe_key' ->> 1;
END IF;
END IF;
IF fields ? 'keys' THEN
job.keys := nullif(fields -> 'keys', '[]');
END IF;
IF fields ? 'keys' OR (job.parked_on = 'needs keys' AND fields ?| '{queue, state}') THEN
job := "sample_namespace".unpark(job);
END IF;
IF fields ? 'ordered_gates' THEN
job := "sample_namespace".patch_ordered_gates("sample_namespace".unpark(job), fields -> 'ordered_gates');
END IF;
IF fields ->> 'queue' <> job.queue THEN
job := "sample_namespace".unpark(job);
INSERT INTO "sample_namespace".moves
VALUES (now, 1, job.queue, job.task, job.state, NULL), (now, 1, fields ->> 'queue', job.task, NULL, job.state);
job.queue := fields ->> 'queue';
job.lane := "sample_namespace".lane_of(job.queue, job.task);
END IF;
IF fields ->> 'state' <> job.state THEN
IF job.state = 'running' THEN
job.token := NULL;
END IF;
job := "sample_namespace".move_job(job, fields ->> 'state', now);
END IF;
IF fields ? 'needs_followup' THEN
job.followup_since := CASE WHEN (fields -> 'needs_followup')::boolean
THEN coalesce(job.followup_since, now) END;
END IF;
PERFORM "sample_namespace".save_job(job);
END $$;
CREATE FUNCTION sample_namespace.patch_jobs(patches jsonb, now bigint) RETURNS void
LANGUAGE plpgsql
AS $$
DECLARE
patch jsonb;
read_version bigint;
fields jsonb;
job "sample_namespace".live;
BEGIN
IF jsonb_array_length(patches) > 1 THEN  -- lock in order of id, so that two changes cannot deadlock
FOR patch IN SELECT each FROM jsonb_array_elements(patches) AS each ORDER BY (each ->> 0) COLLATE "C" LOOP
job := "sample_namespace".lock_job(patch ->> 0);
END LOOP;
END IF;
FOR n IN 0 .. jsonb_array_length(patches) - 1 LOOP
patch := patches -> n;
read_version := (patch ->> 1)::bigint;
fields := patch -> 2;
job := "sample_namespace".lock_job(patch ->> 0);
IF job.version IS DISTINCT FROM read_version THEN
PERFORM "sample_namespace".refuse_stale();
ELSIF fields = 'null' THEN
PERFORM "sample_namespace".delete_job(job, now);
ELSIF fields <> '{}' THEN
PERFORM "sample_namespace".patch_job(job, fields, now);
END IF;
END LOOP;
END $$;
CREATE FUNCTION sample_namespace.patch_ordered_gates(job sample_namespace.live, gates jsonb) RETURNS sample_namespace.live
LANGUAGE plpgsql
AS $$
DECLARE
wanted text[] := ARRAY(
SELECT each ->> 0 FROM jsonb_array_elements(gates) AS each
WHERE job.state NOT IN ('completed', 'cancelled') AND NOT (job.state = 'failed' AND (each -> 1)::boolean)
);
joined text[] := ARRAY(SELECT unnest(wanted) EXCEPT SELECT gate FROM "sample_namespace".ordered_gate_jobs WHERE id = job.id);
own_place bigint := coalesce((SELECT max(place) FROM "sample_namespace".ordered_gate_jobs WHERE id = job.id), job.seq);
gate_name text;
front text;
ahead bigint;
BEGIN
FOREACH gate_name IN ARRAY joined LOOP
front := "sample_namespace".ordered_gate_front(gate_name);
IF EXISTS (
SELECT FROM "sample_namespace".stored, "sample_namespace".ordered_gate_jobs AS entry
WHERE stored.id = front AND entry.id = front AND gate = gate_name AND started_at IS NOT NULL
AND place >= (job.state <> 'running')::integer AND (state <> 'ready' OR place = seq)
) THEN
ahead := -4503599627370496 + nextval('"sample_namespace".seq');
UPDATE "sample_namespace".ordered_gate_jobs SET place = ahead WHERE id = front;
END IF;
END LOOP;
IF joined <> '{}' AND (job.state = 'running' OR own_place <= 0) THEN
own_place := CASE job.state WHEN 'running' THEN -4503599627370496 + nextval('"sample_namespace".seq') ELSE job.seq END;
joined := wanted;
END IF;
WITH gone AS (
DELETE FROM "sample_namespace".ordered_gate_jobs WHERE id = job.id AND (gate <> ALL (wanted) OR gate = ANY (joined))
RETURNING gate
)
INSERT INTO "sample_namespace".wakeups (gate) SELECT gate FROM gone;
INSERT INTO "sample_namespace".ordered_gate_jobs SELECT job.id, unnest(joined), own_place ON CONFLICT DO NOTHING;
job.ordered_gates := nullif(gates, '[]');
RETURN job;
END $$;
CREATE FUNCTION sample_namespace.paused_until(gate_name text, rule jsonb) RETURNS bigint
LANGUAGE sql STABLE
AS $$
SELECT greatest("sample_namespace".record_number('gate_pauses', gate_name),
"sample_namespace".record_number('gate_pauses', rule ->> 'name'), 0)
$$;
CREATE FUNCTION sample_namespace.pick(given jsonb, path text) RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE
AS $$
DECLARE
step text;
BEGIN
FOREACH step IN ARRAY CASE WHEN path ^@ '@' THEN ARRAY[path] ELSE string_to_array(path, '.') END LOOP
given := given -> step;
END LOOP;
RETURN coalesce(given, 'null');
END $$;
CREATE FUNCTION sample_namespace.pin_plans(entry regproc) RETURNS void
LANGUAGE plpgsql
AS $$
BEGIN
EXECUTE format('ALTER FUNCTION %s SET enable_seqscan = off SET enable_bitmapscan = off SET enable_hashjoin = off
SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan', entry::oid::regprocedure);
END $$;
CREATE FUNCTION sample_namespace.plan_leads(jobs tid[], rules jsonb, ranks double precision[], OUT leads sample_namespace.lead[], OUT admitted integer) RETURNS record
LANGUAGE plpgsql
AS $$
DECLARE
sizes jsonb := (SELECT jsonb_object_agg(key, "sample_namespace".wake_size(value)) FROM jsonb_each(rules));
earliest float8[];  -- no job that these starts wake has an earlier place
BEGIN
SELECT array_agg(ROW(turn, woken_by, lane, priority, seq, size, key_rank, behind, first_seq, CASE
WHEN first_seq IS NULL OR joins_fair_line THEN false
ELSE (SELECT seq FROM "sample_namespace".leaders WHERE line = woken_by AND seq > job.seq ORDER BY seq LIMIT 1) IS NULL
END)::"sample_namespace".lead) FILTER (WHERE "sample_namespace".is_line(woken_by)),
min(ARRAY[priority, key_rank, first_seq]) FILTER (WHERE first_seq IS NOT NULL),
coalesce(min(turn) FILTER (WHERE CASE WHEN NOT "sample_namespace".is_line(woken_by) THEN lane = (
SELECT lane FROM "sample_namespace".live WHERE parked_on = woken_by AND lane <= job.lane
AND seq >= (SELECT "sample_namespace".floor_of(queue) FROM "sample_namespace".live WHERE ctid = jobs[1])
ORDER BY lane DESC LIMIT 1
) END) - 1, cardinality(jobs))
INTO leads, earliest, admitted
FROM (
SELECT array_position(jobs, ctid) AS turn, lane, priority, seq, unnest(woken_from) AS woken_by,
coalesce((sizes -> task)::integer, "sample_namespace".wake_size(NULL)) AS size
FROM "sample_namespace".live WHERE ctid = ANY (jobs) AND woken_from IS NOT NULL
) AS job, LATERAL (SELECT coalesce(ranks[turn], 0) AS key_rank) AS ranked, LATERAL (
SELECT array_agg(ctid) AS behind, min(seq) AS first_seq, bool_or(
keys -> 1 IS NOT NULL AND "sample_namespace".fair_line(job.lane, job.priority, keys) <> woken_by) AS joins_fair_line
FROM (
SELECT ctid, seq, keys FROM "sample_namespace".live
WHERE parked_on = CASE WHEN "sample_namespace".is_line(woken_by) THEN woken_by END AND lane = job.lane
AND (priority, rank, seq) > (job.priority, 0, job.seq)
ORDER BY priority, rank, seq LIMIT size
) AS first
) AS next;
IF earliest IS NOT NULL THEN
admitted := least(admitted, greatest(1, (
SELECT count(*) FROM "sample_namespace".live
WHERE ctid = ANY (jobs) AND ARRAY[priority, rank, seq] < earliest
)));
END IF;
END $$;
CREATE FUNCTION sample_namespace.plan_passes(jobs tid[], rules jsonb, now bigint, OUT passes sample_namespace.pass[], OUT kinds text[], OUT admitted integer, OUT has_new boolean) RETURNS record
LANGUAGE plpgsql
AS $$
DECLARE
has_overrides boolean := EXISTS (SELECT FROM "sample_namespace".records WHERE scope IN ('overrides', 'gate_pauses'));
BEGIN
WITH applied AS MATERIALIZED (
SELECT *, jsonb_hash_extended(rule, 0) AS digest FROM "sample_namespace".task_rules(rules)
), named AS (  -- a gate is NULL if the job lacks its key
SELECT turn, id, rank, CASE WHEN has_overrides THEN rule END AS rule, digest, name, most, period, burst, kind,
CASE WHEN kind = 'ordered' THEN "sample_namespace".ordered_gate_for(ordered_gates, name)
WHEN keyed THEN name || '#' || key ELSE name END COLLATE "C" AS gate
FROM (
SELECT array_position(jobs, live.ctid) AS turn, id, rank, ordered_gates, applied.*,
CASE WHEN keyed THEN "sample_namespace".key_for(keys, rule) END AS key
FROM "sample_namespace".live LEFT JOIN applied USING (task) WHERE live.ctid = ANY (jobs) OFFSET 0
) AS governed
WHERE kind IS NOT NULL
AND (key IS DISTINCT FROM '' OR kind = 'fair' OR kind = 'ordered' AND ordered_gates IS NOT NULL)
), counted AS (  -- `nth` counts the set's passes through the gate
SELECT turn, id, rank, name, period, burst, kind, gate, row_number() OVER at_gate AS nth,
lead(turn) OVER at_gate AS next_turn,
CASE WHEN has_overrides THEN "sample_namespace".max_of(gate, rule) ELSE most END AS most,
gate IS NULL OR has_overrides AND "sample_namespace".paused_until(gate, rule) > now
OR lag(digest) OVER at_gate <> digest AS is_unusual
FROM named WINDOW at_gate AS (PARTITION BY gate ORDER BY turn ROWS UNBOUNDED PRECEDING)
), measured AS (
SELECT counted.*, coalesce(stored.address, ranked.address) AS address, coalesce(forgotten, 0) AS forgotten,
coalesce(starts, 0) + nth AS number, CASE kind
WHEN 'permit' THEN coalesce(held, 0) + nth
WHEN 'bucket' THEN "sample_namespace".drawn_now(drawn, drawn_at, period, most, now) + nth
WHEN 'fair' THEN coalesce(ranked.rank, 0) END AS level
FROM counted
LEFT JOIN "sample_namespace".gate_counts(CASE WHEN kind NOT IN ('fair', 'ordered') THEN gate END) AS stored ON true
LEFT JOIN "sample_namespace".rank_row(CASE WHEN kind = 'fair' THEN gate END) AS ranked ON true
OFFSET 0
)
SELECT array_agg(
ROW(turn, id, gate, kind, most, period, number, level, name, address, next_turn, forgotten)::"sample_namespace".pass),
ARRAY(SELECT kind FROM applied),
coalesce(min(turn) FILTER (WHERE is_unusual OR next_turn = turn OR NOT CASE kind
WHEN 'permit' THEN level <= most
WHEN 'bucket' THEN level <= burst
WHEN 'window' THEN number <= most OR nth <= most
AND coalesce("sample_namespace".leaves_window_at(gate, number - most, period) <= now, true)
WHEN 'fair' THEN nth = 1 AND rank >= level
ELSE kind = 'ordered' END) - 1, cardinality(jobs)),
bool_or(address IS NULL)
INTO passes, kinds, admitted, has_new FROM measured;
END $$;
CREATE FUNCTION sample_namespace.plan_turns(passes sample_namespace.pass[]) RETURNS double precision[]
LANGUAGE plpgsql STABLE
AS $$
DECLARE
pass "sample_namespace".pass;
fair_name text;
front float8;
ranks float8[];
BEGIN
FOR pass IN SELECT * FROM unnest(passes) WHERE kind = 'fair' ORDER BY rule_name COLLATE "C", turn LOOP
IF pass.rule_name IS DISTINCT FROM fair_name THEN
fair_name := pass.rule_name;
front := "sample_namespace".rank_of(fair_name);
END IF;
front := greatest(front, pass.level);
ranks[pass.turn] := front + 1 / pass.most::float8;
END LOOP;
RETURN ranks;
END $$;
CREATE FUNCTION sample_namespace.promote_due(now bigint) RETURNS boolean
LANGUAGE plpgsql
AS $$
DECLARE
bound CONSTANT integer := 2000;
due tid[] := ARRAY(
SELECT ctid FROM "sample_namespace".live WHERE state IN ('scheduled', 'retrying') AND run_at <= now
ORDER BY run_at, seq LIMIT bound FOR UPDATE SKIP LOCKED
);
gates text[];
BEGIN
INSERT INTO "sample_namespace".moves
SELECT now, count(*), queue, task, state, 'ready' FROM "sample_namespace".live WHERE ctid = ANY (due)
GROUP BY queue, task, state;
PERFORM "sample_namespace".lower_floor(queue, min(seq)) FROM "sample_namespace".live WHERE ctid = ANY (due) GROUP BY queue;
WITH promoted AS (
UPDATE "sample_namespace".live SET state = 'ready', version = version + 1, parked_on = coalesce(
CASE WHEN ordered_gates IS NOT NULL THEN "sample_namespace".shut_ordered_gate(id, ordered_gates) END,
"sample_namespace".key_line(lane, priority, keys))
WHERE ctid = ANY (due) RETURNING parked_on, seq
)
SELECT array_agg(parked_on ORDER BY first) INTO gates
FROM (SELECT parked_on, min(seq) AS first FROM promoted WHERE parked_on IS NOT NULL GROUP BY parked_on) AS each;
IF gates IS NOT NULL THEN
PERFORM "sample_namespace".wake_gates(gates, now);
END IF;
RETURN cardinality(due) = bound;
END $$;
CREATE FUNCTION sample_namespace.prune(now bigint) RETURNS boolean
LANGUAGE plpgsql
AS $$
DECLARE
bound CONSTANT integer := 1000;
resend_keep CONSTANT bigint := 300 * 1000000;  -- how late a copy of a call may arrive
more boolean := "sample_namespace".prune_jobs(now, bound) = bound;
batch tid[];
freed text[];  -- the keys that `drop_key_later` noted
BEGIN
batch := ARRAY(SELECT ctid FROM "sample_namespace".dedupe_keys WHERE until <= now LIMIT bound FOR UPDATE SKIP LOCKED);
WITH gone AS (DELETE FROM "sample_namespace".dedupe_keys WHERE ctid = ANY (batch) RETURNING key, id)
SELECT array_agg(id) INTO freed FROM gone WHERE starts_with(key, 'freed:');
IF freed IS NOT NULL THEN
PERFORM "sample_namespace".prune_freed_keys(freed);
END IF;
more := more OR cardinality(batch) = bound;
batch := ARRAY(SELECT ctid FROM "sample_namespace".receipts WHERE at < now - resend_keep LIMIT bound FOR UPDATE SKIP LOCKED);
DELETE FROM "sample_namespace".receipts WHERE ctid = ANY (batch);
more := more OR cardinality(batch) = bound;
IF pg_try_advisory_xact_lock("sample_namespace".lock_key('fold')) THEN
more := "sample_namespace".fold_moves() OR more;
batch := ARRAY(SELECT ctid FROM "sample_namespace".metric_buckets
WHERE second < (now - 3600000000) / 1000000 LIMIT bound);
DELETE FROM "sample_namespace".metric_buckets WHERE ctid = ANY (batch);
more := more OR cardinality(batch) = bound;
END IF;
more := "sample_namespace".prune_gates(now, bound) = bound OR more;
more := "sample_namespace".prune_ranks(now, bound) = bound OR more;
more := "sample_namespace".prune_floors(now, bound) = bound OR more;
batch := ARRAY(
SELECT ctid FROM "sample_namespace".lease_owners AS gone
WHERE expires_at <= now - resend_keep
AND (SELECT seq FROM "sample_namespace".running WHERE holder = gone.id LIMIT 1) IS NULL
LIMIT bound FOR UPDATE SKIP LOCKED
);
DELETE FROM "sample_namespace".lease_owners WHERE ctid = ANY (batch);
RETURN more OR cardinality(batch) = bound;
END $$;
CREATE FUNCTION sample_namespace.prune_floors(now bigint, most integer) RETURNS integer
LANGUAGE plpgsql
AS $$
DECLARE
batch tid[];
BEGIN
IF NOT pg_try_advisory_xact_lock("sample_namespace".lock_key('floors')) THEN
RETURN 0;
END IF;
DELETE FROM "sample_namespace".floors WHERE queue >= '' AND needed_at < now - 600 * 1000000;
batch := ARRAY(
SELECT ctid FROM "sample_namespace".floor_notes
WHERE queue >= '' AND queue <> ALL (ARRAY(SELECT queue FROM "sample_namespace".floors WHERE queue >= '')) LIMIT most
);
DELETE FROM "sample_namespace".floor_notes WHERE ctid = ANY (batch);
RETURN cardinality(batch);
END $$;
CREATE FUNCTION sample_namespace.prune_freed_keys(freed text[]) RETURNS void
LANGUAGE plpgsql
AS $$
BEGIN
freed := ARRAY(SELECT key FROM "sample_namespace".dedupe_keys WHERE key = ANY (freed) FOR UPDATE SKIP LOCKED);
DELETE FROM "sample_namespace".dedupe_keys AS known WHERE key = ANY (freed)
AND (SELECT dedupe FROM "sample_namespace".stored WHERE id = known.id LIMIT 1) IS DISTINCT FROM key;
END $$;
CREATE FUNCTION sample_namespace.prune_gates(now bigint, bound integer) RETURNS integer
LANGUAGE plpgsql
AS $$
DECLARE
idle text[];
busy text[];
BEGIN
IF (SELECT number FROM "sample_namespace".wakeups ORDER BY number LIMIT 1) IS NOT NULL THEN
PERFORM "sample_namespace".open_gates(now, false);
END IF;
idle := ARRAY(
SELECT name FROM "sample_namespace".gates WHERE idle_from <= now AND "sample_namespace".is_idle(gates, now)
ORDER BY idle_from LIMIT bound
);
IF idle = '{}' THEN
RETURN 0;
END IF;
busy := "sample_namespace".lock_gates(idle, false);
WITH gone AS (
DELETE FROM "sample_namespace".gates WHERE name = ANY (idle) AND name <> ALL (busy) AND "sample_namespace".is_idle(gates, now)
RETURNING name
)
SELECT coalesce(array_agg(name), '{}') INTO idle FROM gone;
DELETE FROM "sample_namespace".rate_starts WHERE gate = ANY (idle);
RETURN cardinality(idle);
END $$;
CREATE FUNCTION sample_namespace.prune_jobs(now bigint, bound integer) RETURNS integer
LANGUAGE plpgsql
AS $$
DECLARE
cutoff bigint;
batch tid[];
ids text[];
seqs bigint[];
BEGIN
IF NOT pg_try_advisory_xact_lock("sample_namespace".lock_key('prune')) THEN
RETURN 0;
END IF;
cutoff := least(now, (SELECT at FROM "sample_namespace".oldest_followup));
batch := ARRAY(
SELECT ctid FROM "sample_namespace".history WHERE followup_since IS NULL AND prune_at <= cutoff
ORDER BY prune_at LIMIT bound FOR UPDATE SKIP LOCKED
);
WITH gone AS (
DELETE FROM "sample_namespace".history WHERE ctid = ANY (batch) RETURNING id, seq, queue, task, state
), counted AS (
INSERT INTO "sample_namespace".moves SELECT now, count(*), queue, task, state, NULL FROM gone GROUP BY queue, task, state
)
SELECT array_agg(id), array_agg(seq) INTO ids, seqs FROM gone;
IF ids IS NOT NULL THEN
PERFORM "sample_namespace".delete_job_data(ids, seqs);
END IF;
RETURN cardinality(batch);
END $$;
CREATE FUNCTION sample_namespace.prune_ranks(now bigint, bound integer) RETURNS integer
LANGUAGE plpgsql
AS $$
DECLARE
names text[] := ARRAY(SELECT name FROM "sample_namespace".ranks WHERE forget_at <= now ORDER BY forget_at LIMIT bound);
busy text[];
idle jsonb;  -- {gate: rank}
highest float8;
total integer;
BEGIN
IF names = '{}' THEN
RETURN 0;
END IF;
busy := "sample_namespace".lock_gates(names, false);
WITH gone AS (
DELETE FROM "sample_namespace".ranks WHERE name = ANY (names) AND name <> ALL (busy) AND (forget_at <= now) IS TRUE
RETURNING name, rank
)
SELECT jsonb_object_agg(name, rank), max(rank), count(*) INTO idle, highest, total FROM gone;
IF total > 0 THEN
UPDATE "sample_namespace".live SET rank = 0 WHERE ctid = ANY (ARRAY(
SELECT ctid FROM "sample_namespace".live WHERE rank > 0 AND rank <= highest AND EXISTS (
SELECT FROM jsonb_array_elements(keys) AS pair WHERE idle ? ((pair ->> 0) || '#' || (pair ->> 1))
) FOR UPDATE SKIP LOCKED
));
END IF;
RETURN total;
END $$;
CREATE FUNCTION sample_namespace.prune_time(job sample_namespace.live) RETURNS bigint
LANGUAGE plpgsql
AS $$
DECLARE
due bigint := "sample_namespace".kept_until(job.finished_at, CASE job.state
WHEN 'completed' THEN job.keep_completed WHEN 'cancelled' THEN job.keep_cancelled ELSE job.keep_failed END);
BEGIN
RETURN coalesce("sample_namespace".after_key_expiry(due, job.dedupe, job.id), due);
END $$;
CREATE FUNCTION sample_namespace.put_records(puts jsonb, now bigint) RETURNS void
LANGUAGE plpgsql
AS $$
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
SELECT value INTO old FROM "sample_namespace".records WHERE scope = put_scope AND name = put_name FOR UPDATE;
EXIT WHEN FOUND;
INSERT INTO "sample_namespace".records VALUES (put_scope, put_name, coalesce(new_value, '')) ON CONFLICT DO NOTHING;
EXIT WHEN FOUND;
END LOOP;
IF is_checked AND expected IS DISTINCT FROM old THEN
PERFORM "sample_namespace".refuse_stale();
ELSIF new_value IS NULL THEN
DELETE FROM "sample_namespace".records WHERE scope = put_scope AND name = put_name;
ELSIF new_value <> old THEN
UPDATE "sample_namespace".records SET value = new_value WHERE scope = put_scope AND name = put_name;
END IF;
IF put_scope = 'limits' THEN
PERFORM "sample_namespace".note_fair_rule(put_name, old, new_value);
END IF;
limits_changed := limits_changed OR (put_scope = 'limits' AND new_value IS DISTINCT FROM old);
CONTINUE WHEN new_value IS NOT DISTINCT FROM old;
IF put_scope IN ('overrides', 'gate_pauses') THEN  -- the name is of a gate, or of a keyed rule
INSERT INTO "sample_namespace".wakeups (gate) VALUES (put_name), (put_name || '#');
rules_changed := rules_changed OR strpos(put_name, ':#') = 0;
END IF;
IF put_scope IN ('limits', 'overrides') THEN
paces := paces || ARRAY[[put_scope, put_name]];
END IF;
END LOOP;
IF limits_changed OR rules_changed THEN
PERFORM "sample_namespace".lock_all_gates();
END IF;
FOR n IN 1 .. cardinality(paces) / 2 LOOP
PERFORM "sample_namespace".retime_buckets(paces[n][1], paces[n][2], now);
END LOOP;
IF limits_changed THEN
INSERT INTO "sample_namespace".wakeups (gate) VALUES (NULL);  -- any gate may have opened
END IF;
END $$;
CREATE FUNCTION sample_namespace.queue_start(in_queue text) RETURNS double precision[]
LANGUAGE plpgsql STABLE
AS $$
DECLARE
lowest bigint := "sample_namespace".floor_of(in_queue);
BEGIN
IF lowest = 0 THEN
RETURN '{-2147483648, 0, 0}';
END IF;
RETURN ARRAY[coalesce((
SELECT priority FROM "sample_namespace".live
WHERE queue = in_queue AND state = 'ready' AND parked_on IS NULL AND priority < 0 AND seq >= lowest
ORDER BY priority LIMIT 1
), 0), 0, lowest - 1];
END $$;
CREATE FUNCTION sample_namespace.raise_floor(in_queue text, now bigint) RETURNS void
LANGUAGE plpgsql
AS $$
DECLARE
known record;
new_bound bigint;
open_now text[];
BEGIN
IF "sample_namespace".has_one_snapshot() OR NOT pg_try_advisory_xact_lock("sample_namespace".lock_key('floors')) THEN
RETURN;
END IF;
SELECT ctid, * INTO known FROM "sample_namespace".floors
WHERE queue >= in_queue AND queue <= in_queue ORDER BY queue DESC LIMIT 1;
IF known.ctid IS NULL OR known.needed_at < now - 30 * 1000000 THEN
IF NOT ("sample_namespace".has_dead_front(in_queue) AND has_table_privilege('pg_catalog.pg_locks', 'SELECT')) THEN
DELETE FROM "sample_namespace".floors WHERE ctid = known.ctid;
RETURN;
ELSIF known.ctid IS NULL THEN
INSERT INTO "sample_namespace".floors (queue, writers, needed_at) VALUES (in_queue, "sample_namespace".open_writers(), now);
RETURN;
END IF;
known.needed_at := now;
END IF;
new_bound := nextval('"sample_namespace".seq');
open_now := "sample_namespace".open_writers();
IF NOT (open_now && known.writers OR array_position(open_now, NULL) IS NOT NULL) THEN
known.seq := least(known.bound, "sample_namespace".lowest_ready_seq(in_queue));
DELETE FROM "sample_namespace".floor_notes WHERE queue = in_queue AND number >= known.notes_from AND number < known.bound;
known.notes_from := known.bound;
known.bound := new_bound;
known.writers := open_now;
END IF;
UPDATE "sample_namespace".floors SET (seq, notes_from, bound, writers, needed_at)
= (known.seq, known.notes_from, known.bound, known.writers, known.needed_at)
WHERE ctid = known.ctid;
END $$;
CREATE FUNCTION sample_namespace.raise_invalid(message text, VARIADIC parts text[] DEFAULT '{}'::text[]) RETURNS void
LANGUAGE plpgsql
AS $$
BEGIN
RAISE invalid_parameter_value USING MESSAGE = format(message, VARIADIC parts);
END $$;
CREATE FUNCTION sample_namespace.rank_forgotten_at(now bigint) RETURNS bigint
LANGUAGE sql IMMUTABLE
AS $$
SELECT (now / (60 * 1000000) + 1) * 60 * 1000000 + 3600000000
$$;
CREATE FUNCTION sample_namespace.rank_of(rank_name text) RETURNS double precision
LANGUAGE plpgsql STABLE
AS $$
BEGIN
RETURN coalesce((SELECT rank FROM "sample_namespace".rank_row(rank_name)), 0);
END $$;
CREATE FUNCTION sample_namespace.rank_row(rank_name text) RETURNS TABLE(address tid, rank double precision)
LANGUAGE sql STABLE
AS $$
SELECT ctid, rank FROM "sample_namespace".ranks WHERE name >= rank_name AND name <= rank_name ORDER BY name DESC LIMIT 1
$$;
CREATE FUNCTION sample_namespace.read_absorber(job_id text, now bigint) RETURNS sample_namespace.live
LANGUAGE plpgsql
AS $$
DECLARE
job "sample_namespace".live;
BEGIN
SELECT * INTO job FROM "sample_namespace".stored WHERE id = job_id;
IF job.state IN ('waiting', 'scheduled', 'ready', 'retrying') THEN
INSERT INTO "sample_namespace".moves VALUES (now, 0, job.queue, job.task, NULL, job.state);
job := "sample_namespace".lock_job(job_id);
END IF;
RETURN job;
END $$;
CREATE FUNCTION sample_namespace.read_arguments(manifest jsonb, given jsonb) RETURNS jsonb
LANGUAGE sql STABLE
AS $$
SELECT "sample_namespace".respelt("sample_namespace".with_defaults(manifest, given), manifest -> 'key_types', '0')
$$;
CREATE FUNCTION sample_namespace.read_cost(given jsonb, path text) RETURNS integer
LANGUAGE plpgsql IMMUTABLE
AS $$
DECLARE
value jsonb := "sample_namespace".pick(given, path);
cost numeric := CASE jsonb_typeof(value) WHEN 'number' THEN value #>> '{}' END;
BEGIN
RETURN CASE WHEN cost = trunc(cost) AND cost BETWEEN 0 AND 2147483647 THEN cost END;
END $$;
CREATE FUNCTION sample_namespace.ready_since(in_queue text, of_task text) RETURNS bigint
LANGUAGE plpgsql STABLE
AS $$
DECLARE
in_lane bigint := "sample_namespace".lane_of(in_queue, of_task);
BEGIN
RETURN (
SELECT min(greatest(enqueued_at, run_at)) FROM (
(SELECT seq, enqueued_at, run_at FROM "sample_namespace".live
WHERE task = of_task AND lane = in_lane AND state = 'ready' AND parked_on IS NULL
AND priority = 0 AND rank = 0
ORDER BY seq LIMIT 100)
UNION ALL
(SELECT seq, enqueued_at, run_at FROM "sample_namespace".live
WHERE lane = in_lane AND state = 'ready' AND holder IS NULL
AND (parked_on IS NOT NULL OR priority <> 0 OR rank <> 0)
ORDER BY seq LIMIT 100)
ORDER BY seq LIMIT 100
) AS first
);
END $$;
CREATE FUNCTION sample_namespace.real_gate(gate_name text) RETURNS text
LANGUAGE plpgsql STABLE
AS $$
BEGIN
WHILE "sample_namespace".is_line(gate_name) LOOP
gate_name := (SELECT parked_on FROM "sample_namespace".live
WHERE id = (SELECT id FROM "sample_namespace".leaders WHERE line = gate_name ORDER BY seq LIMIT 1));
END LOOP;
RETURN gate_name;
END $$;
CREATE FUNCTION sample_namespace.recheck_gates(now bigint) RETURNS boolean
LANGUAGE plpgsql
AS $$
DECLARE
most_rows CONSTANT integer := 10000;
most_gates CONSTANT integer := 1000;
names text[];
addresses tid[];
busy text[];
hit_bound boolean;
BEGIN
WITH batch AS (
SELECT gate, array_agg(ctid) AS at_gate, min(number) AS first
FROM (SELECT ctid, * FROM "sample_namespace".rechecks ORDER BY number LIMIT most_rows) AS oldest
GROUP BY gate ORDER BY first LIMIT most_gates
)
SELECT ARRAY(SELECT gate FROM batch), ARRAY(SELECT unnest(at_gate) FROM batch) INTO names, addresses;
busy := "sample_namespace".lock_gates(names, true);
hit_bound := cardinality(names) > cardinality(busy)
AND (cardinality(names) = most_gates OR cardinality(addresses) = most_rows);
WITH gone AS (
DELETE FROM "sample_namespace".rechecks WHERE ctid = ANY (addresses) AND gate <> ALL (busy) RETURNING *
)
SELECT array_agg(gate ORDER BY first) INTO names
FROM (SELECT gate, min(number) AS first, min(coalesce(seq, 0)) AS first_seq FROM gone GROUP BY gate) AS each
WHERE (SELECT seq FROM "sample_namespace".leaders WHERE line = gate AND seq <= first_seq ORDER BY seq DESC LIMIT 1) IS NULL;
PERFORM "sample_namespace".wake_gate(gate, now) FROM unnest(names) AS gate;
RETURN hit_bound;
END $$;
CREATE FUNCTION sample_namespace.record_at(in_scope text, at_name text) RETURNS jsonb
LANGUAGE sql STABLE
AS $$
SELECT value::jsonb FROM "sample_namespace".records WHERE scope = in_scope AND name = at_name
$$;
CREATE FUNCTION sample_namespace.record_failure(job sample_namespace.live, type text, message text, retry boolean, delay bigint) RETURNS boolean
LANGUAGE plpgsql
AS $$
DECLARE
now bigint := "sample_namespace".clock();
backoff jsonb := coalesce("sample_namespace".spec_field(job.spec, 'backoff'), '["exponential", 1000000, 3600000000, 0.2]');
growth text := backoff ->> 0;
first_wait numeric := backoff ->> 1;
cap numeric := backoff ->> 2;
jitter numeric := backoff ->> 3;
wait numeric := least(cap, first_wait * CASE growth
WHEN 'exponential' THEN 2::numeric ^ least(job.attempt - 1, 64)
WHEN 'linear' THEN job.attempt ELSE 1 END);
BEGIN
delay := coalesce(delay, least(cap, wait * (1 + jitter * (2 * random()::numeric - 1))));
retry := retry AND job.attempt < coalesce("sample_namespace".spec_field(job.spec, 'attempts')::integer, 10);
PERFORM "sample_namespace".notify_waiter(job.id);
RETURN "sample_namespace".settle_job(jsonb_build_array(job.id, job.token, CASE WHEN retry THEN 'retrying' ELSE 'failed' END,
NULL, "sample_namespace".with_error(job, type, message, now), delay, false), true, now) IS NULL;
END $$;
CREATE FUNCTION sample_namespace.record_number(in_scope text, record_name text) RETURNS bigint
LANGUAGE plpgsql STABLE
AS $_$
DECLARE
digits text := (SELECT value FROM "sample_namespace".records WHERE scope = in_scope AND name = record_name);
BEGIN
RETURN CASE WHEN digits ~ '^[1-9][0-9]{0,17}$' THEN digits::bigint END;
END $_$;
CREATE FUNCTION sample_namespace.record_passes(passes sample_namespace.pass[], kinds text[], has_new boolean, new_ranks double precision[], started integer, now bigint) RETURNS jsonb
LANGUAGE plpgsql
AS $$
DECLARE
permits_taken jsonb;
BEGIN
IF 'permit' = ANY (kinds) THEN
SELECT jsonb_object_agg(id, gates) INTO permits_taken FROM (
SELECT id COLLATE "C", array_agg(gate)::text AS gates FROM unnest(passes)
WHERE kind = 'permit' AND turn <= started GROUP BY 1
) AS each;
END IF;
IF 'window' = ANY (kinds) THEN
WITH taken AS (SELECT * FROM unnest(passes) WHERE kind = 'window' AND turn <= started), noted AS (
INSERT INTO "sample_namespace".rate_starts SELECT gate, number, now, 1 FROM taken
)
DELETE FROM "sample_namespace".rate_starts WHERE ctid = ANY (ARRAY(
SELECT old.ctid FROM taken, LATERAL (
SELECT ctid FROM "sample_namespace".rate_starts
WHERE gate = taken.gate AND number > forgotten AND number <= taken.number - most OFFSET 0
) AS old
WHERE coalesce(next_turn > started, true) AND taken.number - most > forgotten
));
END IF;
IF kinds && '{permit, window, bucket}' THEN
IF has_new THEN
INSERT INTO "sample_namespace".gates (name, held, starts, drawn, drawn_at, idle_at)
SELECT gate, CASE kind WHEN 'permit' THEN level ELSE 0 END, CASE kind WHEN 'window' THEN number ELSE 0 END,
CASE kind WHEN 'bucket' THEN level ELSE 0 END, CASE kind WHEN 'bucket' THEN now ELSE 0 END,
CASE kind WHEN 'permit' THEN 0 WHEN 'window' THEN now + period
ELSE now + "sample_namespace".refill_time(level, period, most) END
FROM unnest(passes) WHERE address IS NULL AND kind IN ('permit', 'window', 'bucket')
AND turn <= started AND coalesce(next_turn > started, true);
END IF;
UPDATE "sample_namespace".gates SET held = CASE kind WHEN 'permit' THEN level ELSE held END,
starts = CASE kind WHEN 'window' THEN number ELSE starts END,
forgotten = greatest(gates.forgotten, CASE kind WHEN 'window' THEN number - most END),
drawn = CASE kind WHEN 'bucket' THEN level ELSE drawn END,
drawn_at = greatest(drawn_at, CASE kind WHEN 'bucket' THEN now END),
idle_at = CASE kind WHEN 'permit' THEN idle_at WHEN 'window' THEN greatest(idle_at, now + period)
ELSE greatest(drawn_at, now) + "sample_namespace".refill_time(level, period, most) END
FROM unnest(passes) WHERE gates.ctid = address AND kind <> 'fair'
AND turn <= started AND coalesce(next_turn > started, true);
END IF;
IF 'fair' = ANY (kinds) THEN
PERFORM "sample_namespace".save_rank(rule_name, front, NULL) FROM (
SELECT rule_name COLLATE "C", max(level) AS front FROM unnest(passes)
WHERE kind = 'fair' AND turn <= started GROUP BY 1
) AS each WHERE front > "sample_namespace".rank_of(rule_name);
WITH taken AS (SELECT * FROM unnest(passes) WHERE kind = 'fair' AND turn <= started), added AS (
INSERT INTO "sample_namespace".ranks SELECT gate, new_ranks[turn], "sample_namespace".rank_forgotten_at(now) FROM taken
WHERE address IS NULL
)
UPDATE "sample_namespace".ranks SET rank = new_ranks[turn], forget_at = "sample_namespace".rank_forgotten_at(now)
FROM taken WHERE ranks.ctid = address;
END IF;
RETURN permits_taken;
END $$;
CREATE FUNCTION sample_namespace.refill_time(tokens double precision, period bigint, most bigint) RETURNS bigint
LANGUAGE sql IMMUTABLE
AS $$
SELECT ceil(tokens * (period::float8 / most) - 0.001)::bigint
$$;
CREATE FUNCTION sample_namespace.refilled_at(bucket sample_namespace.gates, lacking double precision, rule jsonb) RETURNS bigint
LANGUAGE sql IMMUTABLE
AS $$
SELECT CASE WHEN bucket.drawn <= lacking THEN 0 ELSE bucket.drawn_at
+ "sample_namespace".refill_time(bucket.drawn - lacking, (rule ->> 'period')::bigint, (rule ->> 'max')::bigint) END
$$;
CREATE FUNCTION sample_namespace.refuse(message text, reason json) RETURNS void
LANGUAGE plpgsql
AS $$
BEGIN
RAISE EXCEPTION USING ERRCODE = 'TR001', MESSAGE = message, DETAIL = reason::text;
END $$;
CREATE FUNCTION sample_namespace.refuse_stale() RETURNS void
LANGUAGE sql
AS $$
SELECT "sample_namespace".refuse('The change was made from an old read.', '["stale"]')
$$;
CREATE FUNCTION sample_namespace.release_gates(returned text[], left_gates text[], now bigint) RETURNS void
LANGUAGE plpgsql
AS $$
DECLARE
busy text[] := "sample_namespace".lock_gates(returned || left_gates, true);
fronts tid[];
to_wake text[];
BEGIN
IF busy <> '{}' AND "sample_namespace".wait_for_gate(busy) THEN
busy := "sample_namespace".lock_gates(busy, true);
END IF;
IF busy <> '{}' THEN
INSERT INTO "sample_namespace".wakeups (gate, permits)
SELECT * FROM (SELECT unnest(returned) AS gate, 1 UNION ALL SELECT unnest(left_gates), 0) AS each
WHERE gate = ANY (busy);
END IF;
IF left_gates IS NOT NULL THEN
SELECT array_agg(front) FILTER (WHERE front IS NOT NULL), array_agg(name) FILTER (WHERE CASE WHEN front IS NULL
THEN (SELECT lane FROM "sample_namespace".live WHERE parked_on = name ORDER BY lane DESC LIMIT 1) IS NOT NULL END)
INTO fronts, to_wake
FROM (
SELECT name, (
SELECT ctid FROM "sample_namespace".live
WHERE id = (SELECT id FROM "sample_namespace".ordered_gate_jobs WHERE gate = name ORDER BY place LIMIT 1)
AND parked_on IS NOT DISTINCT FROM name  -- unlike =, this cannot make the planner use `live_parked`
FOR UPDATE SKIP LOCKED
) AS front
FROM unnest(left_gates) AS name WHERE name <> ALL (busy) OFFSET 0
) AS each;
UPDATE "sample_namespace".live SET parked_on = NULL WHERE ctid = ANY (fronts);
END IF;
IF returned IS NOT NULL THEN
WITH released AS (
UPDATE "sample_namespace".gates SET held = held - permits
FROM (
SELECT gate COLLATE "C", count(*) AS permits FROM unnest(returned) AS gate
WHERE gate <> ALL (busy) GROUP BY 1
) AS each, "sample_namespace".gate_row(gate)
WHERE gates.ctid = address RETURNING name
)
SELECT to_wake || array_agg(name) INTO to_wake FROM released
WHERE (SELECT lane FROM "sample_namespace".live WHERE parked_on = name ORDER BY lane DESC LIMIT 1) IS NOT NULL;
END IF;
IF to_wake IS NOT NULL THEN
PERFORM "sample_namespace".wake_gate(gate, now) FROM unnest(to_wake) AS gate;
END IF;
IF to_wake IS NOT NULL OR fronts IS NOT NULL THEN
PERFORM "sample_namespace".notify_workers();
END IF;
END $$;
CREATE FUNCTION sample_namespace.repeat_claims(claimed sample_namespace.claim_result) RETURNS sample_namespace.claim_result
LANGUAGE plpgsql
AS $$
DECLARE
batch json;
total integer;
BEGIN
SELECT count(*), json_build_array(array_agg(id), array_agg(task), array_agg(queue), array_agg(args),
array_agg(spec), array_agg(attempt), array_agg(errors), array_agg(enqueued_at), array_agg(run_at))
INTO total, batch
FROM (
SELECT * FROM "sample_namespace".running WHERE holder = claimed.holder AND token = claimed.token
ORDER BY priority, rank, seq
) AS held;
IF total > 0 THEN
claimed.jobs := total;
claimed.batches := ARRAY[batch];
END IF;
RETURN claimed;
END $$;
CREATE FUNCTION sample_namespace.reservation(job sample_namespace.live, waits_at text, due bigint) RETURNS jsonb
LANGUAGE sql STABLE
AS $$
SELECT jsonb_build_object(
'id', job.id, 'queue', job.queue, 'until', due + 5000000, 'waits_at', waits_at)
$$;
CREATE FUNCTION sample_namespace.respelt(value jsonb, types jsonb, kind jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE
AS $$
DECLARE
entry jsonb := CASE jsonb_typeof(kind) WHEN 'number' THEN types -> kind::integer END;
BEGIN
IF jsonb_typeof(kind) = 'string' AND jsonb_typeof(value) IN ('string', 'number') THEN
RETURN coalesce(to_jsonb(CASE kind WHEN '"datetime"' THEN "sample_namespace".datetime_key(value #>> '{}')
ELSE "sample_namespace".decimal_key(value #>> '{}') END), value);
ELSIF entry IS NOT NULL AND jsonb_typeof(value) = 'object' THEN
RETURN (
SELECT coalesce(jsonb_object_agg(name,
"sample_namespace".respelt(part, types, coalesce(entry -> name, entry -> '*'))), '{}')
FROM jsonb_each(value) AS parts (name, part));
ELSIF entry IS NOT NULL AND jsonb_typeof(value) = 'array' THEN
RETURN (
SELECT coalesce(jsonb_agg(item
ORDER BY CASE WHEN entry ? '*set' THEN "sample_namespace".canonical(item) END COLLATE "C", place), '[]')
FROM jsonb_array_elements(value) WITH ORDINALITY AS parts (part, place),
"sample_namespace".respelt(part, types, coalesce(entry -> (place - 1)::text, entry -> '*')) AS item);
END IF;
RETURN value;
END $$;
CREATE FUNCTION sample_namespace.restore_job(whole jsonb) RETURNS boolean
LANGUAGE plpgsql
AS $$
DECLARE
job "sample_namespace".live := jsonb_populate_record(NULL::"sample_namespace".live, whole);
BEGIN
IF EXISTS (SELECT FROM "sample_namespace".stored WHERE id = job.id) THEN
RETURN false;
END IF;
job.lane := "sample_namespace".lane_of(job.queue, job.task);
job.rank := 0;
job.holder := CASE job.state WHEN 'running' THEN job.holder END;  -- or `live_listed` would leave the job out
job.followup_since := CASE WHEN (whole -> 'needs_followup')::boolean THEN job.enqueued_at END;
job.claimed_version := CASE WHEN job.started_at IS NOT NULL OR whole ? 'progress' THEN job.version END;
job.outcome := CASE WHEN job.token IS NOT NULL AND job.state <> 'running' THEN job.state END;
IF whole ? 'needs' THEN
INSERT INTO "sample_namespace".payloads (id, needs) VALUES (job.id, (whole -> 'needs')::json);
END IF;
job := "sample_namespace".with_args(job, job.args);
IF whole ? 'progress' THEN
INSERT INTO "sample_namespace".progress VALUES (job.seq, job.claimed_version, whole ->> 'progress');
END IF;
IF job.dedupe IS NOT NULL THEN
INSERT INTO "sample_namespace".dedupe_keys VALUES (job.dedupe, job.id, (whole ->> 'dedupe_until')::bigint)
ON CONFLICT (key) DO UPDATE SET id = excluded.id, until = excluded.until;
END IF;
IF whole ? 'places' THEN
INSERT INTO "sample_namespace".ordered_gate_jobs SELECT job.id, key, value::bigint FROM jsonb_each_text(whole -> 'places');
END IF;
IF whole ? 'records' THEN
PERFORM "sample_namespace".put_records(whole -> 'records', "sample_namespace".clock());
END IF;
IF "sample_namespace".is_finished(job.state) THEN
job.prune_at := "sample_namespace".prune_time(job);
END IF;
PERFORM "sample_namespace".insert_row("sample_namespace".line_up(job));
RETURN true;
END $$;
CREATE FUNCTION sample_namespace.restore_jobs(jobs jsonb, now bigint) RETURNS void
LANGUAGE plpgsql
AS $_$
DECLARE
highest bigint := greatest(
(SELECT max(seq::bigint) FROM jsonb_path_query(jobs, '$[*].seq') AS seq),
(SELECT max(place::bigint) FROM jsonb_path_query(jobs, '$[*].places.*') AS place));
BEGIN
IF highest >= (SELECT last_value FROM "sample_namespace".seq) THEN
PERFORM setval('"sample_namespace".seq', highest);
END IF;
INSERT INTO "sample_namespace".moves
SELECT now, count(*), whole ->> 'queue', whole ->> 'task', NULL, whole ->> 'state'
FROM jsonb_array_elements(jobs) AS whole WHERE "sample_namespace".restore_job(whole) GROUP BY 3, 4, 6;
END $_$;
CREATE FUNCTION sample_namespace.restore_rate(rate jsonb) RETURNS void
LANGUAGE plpgsql
AS $$
BEGIN
PERFORM "sample_namespace".lock_all_gates();
DELETE FROM "sample_namespace".rate_starts WHERE gate = rate ->> 'gate';
INSERT INTO "sample_namespace".rate_starts
SELECT rate ->> 'gate', sum(coalesce(cost::bigint, 1)) OVER (ORDER BY n), at::bigint, coalesce(cost::bigint, 1)
FROM ROWS FROM (jsonb_array_elements_text(rate -> 'starts'), jsonb_array_elements_text(rate -> 'costs'))
WITH ORDINALITY AS each (at, cost, n);
INSERT INTO "sample_namespace".gates (name, starts, drawn, drawn_at, idle_at)
VALUES (rate ->> 'gate', (SELECT coalesce(max(number), 0) FROM "sample_namespace".rate_starts WHERE gate = rate ->> 'gate'),
(rate ->> 'drawn')::float8, (rate ->> 'drawn_at')::bigint, (rate ->> 'idle_at')::bigint)
ON CONFLICT (name) DO UPDATE
SET (starts, forgotten, drawn, drawn_at, idle_at)
= (excluded.starts, 0, excluded.drawn, excluded.drawn_at, excluded.idle_at);
END $$;
CREATE FUNCTION sample_namespace.retime_buckets(in_scope text, record_name text, now bigint) RETURNS void
LANGUAGE plpgsql
AS $_$
DECLARE
rule jsonb;
governed text;  -- a gate, or a keyed rule for all its gates
bucket "sample_namespace".gates;
effective jsonb;
BEGIN
FOR rule, governed IN
SELECT each, CASE in_scope WHEN 'limits' THEN each ->> 'name' ELSE record_name END
FROM "sample_namespace".records, jsonb_array_elements("sample_namespace".checked_rules(name, value)) AS each
WHERE scope = 'limits' AND each ->> 'period' IS NOT NULL AND each ->> 'burst' IS NOT NULL
AND CASE in_scope WHEN 'limits' THEN name = record_name
ELSE starts_with(record_name || '#', (each ->> 'name') || '#') END
LOOP
PERFORM "sample_namespace".lock_all_gates();
FOR bucket IN
SELECT * FROM "sample_namespace".gates WHERE name >= governed AND name < governed || '$'  -- which comes after '#'
AND (name = governed OR name >= governed || '#') AND drawn > 0 AND idle_at > now
LOOP
effective := "sample_namespace".effective_rule(bucket.name, rule);
CONTINUE WHEN bucket.idle_at = "sample_namespace".refilled_at(bucket, 0, effective);
IF now > bucket.drawn_at THEN
bucket.drawn := bucket.drawn * ((bucket.idle_at - now)::float8 / (bucket.idle_at - bucket.drawn_at));
bucket.drawn_at := now;
END IF;
UPDATE "sample_namespace".gates
SET (drawn, drawn_at, idle_at) = (bucket.drawn, bucket.drawn_at, "sample_namespace".refilled_at(bucket, 0, effective))
WHERE name = bucket.name;
END LOOP;
END LOOP;
END $_$;
CREATE FUNCTION sample_namespace.rules_of(queue text, tasks text[]) RETURNS jsonb
LANGUAGE plpgsql
AS $$
BEGIN
IF NOT EXISTS (SELECT FROM "sample_namespace".records WHERE scope = 'limits') THEN
RETURN NULL;
END IF;
RETURN (
SELECT jsonb_object_agg(task, rules) FROM (SELECT DISTINCT unnest(tasks) AS task) AS wanted, LATERAL (
SELECT jsonb_agg(rule ORDER BY rule -> 'keyed', name DESC, n) AS rules
FROM "sample_namespace".records,
jsonb_array_elements("sample_namespace".checked_rules(name, value)) WITH ORDINALITY AS each (rule, n)
WHERE scope = 'limits' AND name = ANY (ARRAY['task:' || task, 'queue:' || queue])
) AS found
WHERE rules IS NOT NULL
);
END $$;
CREATE FUNCTION sample_namespace.save_job(job sample_namespace.live) RETURNS void
LANGUAGE plpgsql
AS $$
BEGIN
job.version := job.version + 1;
IF job.state = 'ready' THEN
job := "sample_namespace".line_up(job);
END IF;
PERFORM "sample_namespace".drop_row(job.id), "sample_namespace".insert_row(job);
END $$;
CREATE FUNCTION sample_namespace.save_rank(rank_name text, new_rank double precision, forgotten_at bigint) RETURNS void
LANGUAGE plpgsql
AS $$
BEGIN
UPDATE "sample_namespace".ranks SET rank = new_rank, forget_at = forgotten_at
WHERE ctid = (SELECT address FROM "sample_namespace".rank_row(rank_name));
IF NOT FOUND THEN
INSERT INTO "sample_namespace".ranks VALUES (rank_name, new_rank, forgotten_at);
END IF;
END $$;
CREATE FUNCTION sample_namespace.save_reservations(gate_name text, listed jsonb) RETURNS void
LANGUAGE plpgsql
AS $$
DECLARE
found_at tid := "sample_namespace".gate_address(gate_name);
BEGIN
UPDATE "sample_namespace".gates SET reservations = nullif(listed, '[]')
WHERE ctid = found_at AND reservations IS DISTINCT FROM nullif(listed, '[]');
END $$;
CREATE FUNCTION sample_namespace.send(job_id text, signal text, value jsonb, id text DEFAULT NULL::text) RETURNS boolean
LANGUAGE plpgsql
SET enable_seqscan TO 'off'
SET enable_bitmapscan TO 'off'
SET enable_hashjoin TO 'off'
SET enable_mergejoin TO 'off'
SET jit TO 'off'
SET plan_cache_mode TO 'force_generic_plan'
AS $_$
DECLARE
signal_name text := "sample_namespace".stripped(signal);
value_text text := coalesce(value::text, 'null');
job_scope text := 'job:' || job_id;
job "sample_namespace".live;
manifest jsonb;
inbox text;
counts jsonb;
sent bigint;
untaken integer;
size bigint;
puts jsonb;
now bigint;
BEGIN
PERFORM "sample_namespace".check_writable();
PERFORM "sample_namespace".check_send_name('A signal''s name', signal_name);
IF id IS NOT NULL THEN
PERFORM "sample_namespace".check_send_name('The id', id);
END IF;
job := "sample_namespace".lock_job(job_id);
manifest := "sample_namespace".record_at('tasks', job.task);
IF "sample_namespace".is_oversized(manifest, value_text) THEN
PERFORM "sample_namespace".raise_invalid('The value of signal %s takes more than max_payload, which is %s bytes.',
signal_name, manifest ->> 'max_payload');
ELSIF value @? 'strict $.**{100} ? (@.type() == "array" || @.type() == "object")' THEN
PERFORM "sample_namespace".raise_invalid('The value is nested more than 100 levels deep.');
END IF;
IF job.id IS NULL OR job.state IN ('completed', 'cancelled') OR job.request IN ('cancel', 'remove')
OR EXISTS (SELECT FROM "sample_namespace".records WHERE scope = job_scope AND name = 'sent:' || id) THEN
RETURN false;
END IF;
inbox := 'inbox:' || coalesce("sample_namespace".spec_field(job.spec, 'inbox'), '0');
counts := coalesce("sample_namespace".record_at(job_scope, inbox), '[0, 0, 0]');
sent := counts ->> 0;
untaken := counts ->> 1;
size := (counts ->> 2)::bigint + octet_length(value_text);
IF untaken >= 1000 OR size > 16777216 THEN
RAISE EXCEPTION USING ERRCODE = 'program_limit_exceeded', MESSAGE = format(
'Job %s has no room for this value: it may hold 1000 values that no wait has taken, '
'of 16777216 bytes in all. Nothing was sent.', job_id);
END IF;
now := "sample_namespace".clock();
puts := jsonb_build_array(
jsonb_build_array(job_scope, inbox, jsonb_build_array(sent + 1, untaken + 1, size)::text),
jsonb_build_array(job_scope,
concat_ws(':', inbox, octet_length(signal_name), signal_name, lpad(sent::text, 16, '0')),
now || ' ' || value_text));
IF id IS NOT NULL THEN
puts := puts || jsonb_build_array(jsonb_build_array(job_scope, 'sent:' || id, 'sent'));
END IF;
PERFORM "sample_namespace".patch_job(job, CASE  -- with no fields, it only raises the version
WHEN job.state IN ('waiting', 'scheduled') AND "sample_namespace".spec_field(job.spec, 'wait_token') = job.token
AND "sample_namespace".spec_field(job.spec, 'wait_signal') = signal_name
THEN jsonb_build_object('state', 'ready', 'run_at', now) ELSE '{}' END, now);
PERFORM "sample_namespace".put_records(puts, now);
RETURN true;
END $_$;
CREATE FUNCTION sample_namespace.setting_of(name text, value jsonb) RETURNS jsonb
LANGUAGE plpgsql
AS $_$
DECLARE
kind text := jsonb_typeof(value);
word text := CASE kind WHEN 'string' THEN "sample_namespace".stripped(value #>> '{}') END;
number numeric := CASE kind WHEN 'number' THEN value #>> '{}' END;
expected text;
BEGIN
CASE
WHEN kind = 'null' AND name IN ('timeout', 'expires', 'keep', 'keep_failed', 'correlation_id', 'trace_id') THEN
RETURN value;
WHEN name IN ('id', 'queue', 'correlation_id', 'trace_id') THEN
IF length(word) BETWEEN 1 AND 200 AND word !~ '[\x01-\x1f\x7f-\x9f]'
AND (name <> 'id' OR word = value #>> '{}') THEN
RETURN to_jsonb(word);
END IF;
expected := 'a string of 1 to 200 characters, with no control character and no space at either end';
WHEN name IN ('priority', 'attempts') THEN
IF number = trunc(number) AND number BETWEEN (CASE name WHEN 'attempts' THEN 1 ELSE -2147483648 END)
AND 2147483647 THEN
RETURN to_jsonb(number::integer);
END IF;
expected := CASE name WHEN 'attempts' THEN 'a whole number of 1 or more' ELSE 'a whole number of 32 bits' END;
WHEN name IN ('delay', 'timeout', 'expires', 'keep', 'keep_failed') THEN
IF number BETWEEN (CASE WHEN name IN ('timeout', 'expires') THEN 1e-6 ELSE 0 END) AND 3162240000 THEN
RETURN to_jsonb((number * 1e6)::bigint);
END IF;
expected := 'a positive number of seconds, up to 100 years';
WHEN name = 'at' THEN
IF word ~* '\d:\d\d.*(z|[+-]\d\d(:?\d\d)?)$' THEN
IF word::timestamptz < '2200-01-01Z' THEN
RETURN to_jsonb(greatest(0, (extract(epoch FROM word::timestamptz) * 1e6)::bigint));
END IF;
END IF;
expected := 'a time with its offset, before the year 2200';
WHEN name = 'archive' THEN
IF kind = 'boolean' THEN
RETURN value;
END IF;
expected := 'true or false';
WHEN name = 'meta' THEN
IF kind = 'object' AND NOT value @? 'strict $.* ? (@.type() != "string")' THEN
IF (SELECT coalesce(sum(length(key) + length(text)), 0) FROM jsonb_each_text(value) AS pairs (key, text))
<= 16384 THEN
RETURN value;
END IF;
END IF;
expected := 'an object of strings, of at most 16384 characters in all its keys and values';
ELSE
PERFORM "sample_namespace".raise_invalid('There is no option %L. The options are id, queue, priority, delay, at, '
'attempts, timeout, expires, keep, keep_failed, archive, correlation_id, trace_id and meta.', name);
END CASE;
PERFORM "sample_namespace".raise_invalid('The option %s must be %s, not %s.', name, expected, left(value::text, 80));
END $_$;
CREATE FUNCTION sample_namespace.settle(tokens jsonb, results jsonb, others jsonb, skip_locked boolean, now bigint) RETURNS jsonb
LANGUAGE plpgsql
AS $$
DECLARE
overruled jsonb := '[]';
job_id text;
completed record;
BEGIN
IF tokens <> '{}' THEN
completed := "sample_namespace".complete_plain(tokens, results, now);
FOREACH job_id IN ARRAY completed.others LOOP
overruled := overruled || CASE WHEN skip_locked AND NOT "sample_namespace".try_lock_job(job_id)
THEN jsonb_build_array(jsonb_build_array(job_id, tokens -> job_id, 'running'))
ELSE coalesce("sample_namespace".settle_job(
jsonb_build_array(job_id, tokens -> job_id, 'completed', results -> job_id), true, now), '[]') END;
END LOOP;
END IF;
FOR n IN 0 .. jsonb_array_length(others) - 1 LOOP
job_id := others -> n ->> 0;
overruled := overruled || CASE WHEN skip_locked AND NOT "sample_namespace".try_lock_job(job_id)
THEN jsonb_build_array(jsonb_build_array(job_id, others -> n -> 1, 'running'))
ELSE coalesce("sample_namespace".settle_job(others -> n, true, now), '[]') END;
END LOOP;
IF tokens <> '{}' THEN  -- last, since the locks of gates come after those of jobs
IF completed.returned IS NOT NULL OR completed.left_gates IS NOT NULL THEN
PERFORM "sample_namespace".release_gates(completed.returned, completed.left_gates, now);
END IF;
END IF;
RETURN overruled;
END $$;
CREATE FUNCTION sample_namespace.settle_job(outcome jsonb, obey boolean, now bigint) RETURNS jsonb
LANGUAGE plpgsql
AS $$
DECLARE
job_id text := outcome ->> 0;
claim_token text := outcome ->> 1;
new_state text := outcome ->> 2;
new_result text := outcome ->> 3;
new_errors text := outcome ->> 4;
delay bigint := (outcome ->> 5)::bigint;
refund boolean := (outcome ->> 6)::boolean;
job "sample_namespace".live := "sample_namespace".lock_job(job_id);
BEGIN
IF job.token IS DISTINCT FROM claim_token THEN
RETURN jsonb_build_array(jsonb_build_array(job_id, claim_token, NULL));
ELSIF job.state <> 'running' OR (job.request IS NOT NULL AND NOT obey) THEN
RETURN jsonb_build_array(jsonb_build_array(job_id, claim_token, job.outcome));
ELSIF job.request IS NOT NULL THEN
job.outcome := CASE job.request WHEN 'fail' THEN 'failed' ELSE 'cancelled' END;
job := "sample_namespace".move_job(job, job.outcome, now);
IF job.request = 'remove' THEN
job.followup_since := coalesce(job.followup_since, now);
ELSE
job.request := NULL;
END IF;
PERFORM "sample_namespace".save_job(job);
RETURN jsonb_build_array(jsonb_build_array(job_id, claim_token, job.outcome));
END IF;
IF NOT obey AND job.dedupe IS NOT NULL AND job.dedupe_frees IS NOT NULL AND "sample_namespace".is_finished(new_state) THEN
PERFORM "sample_namespace".drop_key_later(job, now);
job.dedupe := NULL;
END IF;
job.outcome := new_state;
job.result := new_result;
job.errors := coalesce(new_errors, job.errors);
job.attempt := job.attempt - coalesce(refund, false)::integer;
job := "sample_namespace".move_job(job, job.outcome, now);
IF job.state = 'waiting' THEN
job.followup_since := coalesce(job.followup_since, now);
ELSIF job.state IN ('retrying', 'scheduled') THEN
job.run_at := now + delay;
END IF;
PERFORM "sample_namespace".save_job(job);
RETURN NULL;
END $$;
CREATE FUNCTION sample_namespace.share_write_lock() RETURNS boolean
LANGUAGE sql
SET lock_timeout TO '2000'
AS $$
SELECT pg_advisory_xact_lock_shared("sample_namespace".lock_key('write')) IS NOT NULL
$$;
CREATE FUNCTION sample_namespace.shared_lock_key(gate_name text) RETURNS bigint
LANGUAGE sql IMMUTABLE
AS $$
SELECT "sample_namespace".lock_key('keyed gates') # (hashtext(gate_name) & 2047)
$$;
CREATE FUNCTION sample_namespace.shares_lock(gate_name text) RETURNS boolean
LANGUAGE sql IMMUTABLE
AS $$
SELECT strpos(gate_name, '#') > 0 OR starts_with(gate_name, ' line ')
$$;
CREATE FUNCTION sample_namespace.shut_cost_gate(job sample_namespace.live, names text[], applied jsonb[], shut text, now bigint) RETURNS text
LANGUAGE plpgsql
AS $$
DECLARE
gate_name text;
rule jsonb;
due bigint;
passed text[] := '{}';
listed jsonb;
is_first boolean;
BEGIN
FOR gate_name, rule IN
SELECT each.* FROM unnest(names, applied) AS each (name, rule) WHERE each.rule ? 'cost' AND shut IS NULL
ORDER BY each.rule -> 'keyed' DESC, each.name COLLATE "C"
LOOP
due := "sample_namespace".cost_refusal(job, gate_name, rule, now);
IF due IS NOT NULL THEN
shut := gate_name;
PERFORM "sample_namespace".wake_at(gate_name, due);
EXIT;
END IF;
passed := passed || gate_name;
END LOOP;
FOR gate_name, listed IN
SELECT name, (stored).reservations FROM unnest(names) AS name, "sample_namespace".gate_row(name)
WHERE (stored).reservations IS NOT NULL
LOOP
CONTINUE WHEN due IS NOT NULL AND gate_name = shut;
is_first := listed -> 0 ->> 'id' = job.id;
listed := (listed -> 0) || "sample_namespace".later_reservations(listed, job.id);
IF due IS NOT NULL AND is_first AND gate_name = ANY (passed) THEN
PERFORM "sample_namespace".save_reservations(gate_name, "sample_namespace".reservation(job, shut, due) || (listed - 0));
ELSIF is_first OR shut IS NULL THEN
PERFORM "sample_namespace".end_reservation(gate_name, listed, now);
ELSE
PERFORM "sample_namespace".save_reservations(gate_name, listed);
END IF;
END LOOP;
RETURN shut;
END $$;
CREATE FUNCTION sample_namespace.shut_ordered_gate(job_id text, ordered_gates jsonb) RETURNS text
LANGUAGE plpgsql STABLE
AS $$
BEGIN
RETURN (
SELECT entry ->> 0 FROM jsonb_array_elements(ordered_gates) AS entry
WHERE "sample_namespace".ordered_gate_front(entry ->> 0) <> job_id LIMIT 1
);
END $$;
CREATE FUNCTION sample_namespace.spec_field(spec text, name text) RETURNS text
LANGUAGE sql IMMUTABLE
AS $$
SELECT "sample_namespace".spec_value(spec, name) #>> '{}'
$$;
CREATE FUNCTION sample_namespace.spec_value(spec text, name text) RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE
AS $$
DECLARE
disguise CONSTANT text := '\/' || chr(127);
BEGIN
RETURN spec::jsonb -> name;
EXCEPTION WHEN data_exception THEN
BEGIN
RETURN "sample_namespace".jsonb_or_string(replace((replace(spec, '\u', disguise)::json -> name)::text, disguise, '\u'));
EXCEPTION WHEN data_exception THEN
RETURN NULL;
END;
END $$;
CREATE FUNCTION sample_namespace.start_jobs(claimed sample_namespace.claim_result, in_queue text, chosen tid[], permits_taken jsonb) RETURNS sample_namespace.claim_result
LANGUAGE plpgsql
AS $$
DECLARE
started record;
tasks text[];
BEGIN
INSERT INTO "sample_namespace".running (seq, lane, version, claimed_version, attempt, state, holder, token, started_at,
enqueued_at, run_at, followup_since, keep_completed, keep_cancelled, keep_failed, priority, has_followup,
id, queue, task, request, dedupe_frees, keys, ordered_gates, spec, args, errors, result, rank, dedupe, permits)
SELECT seq, lane, version + 1,
coalesce(CASE WHEN outcome IN ('scheduled', 'waiting') THEN claimed_version END, version + 1),
attempt + 1, 'running', claimed.holder, claimed.token, claimed.now,
enqueued_at, run_at, followup_since, keep_completed, keep_cancelled, keep_failed, priority, has_followup,
id, queue, task, request, dedupe_frees, keys, ordered_gates, spec, args, errors, result, rank,
CASE WHEN dedupe_frees = 'started' THEN NULL ELSE dedupe END,
(permits_taken ->> id)::text[]
FROM "sample_namespace".live WHERE ctid = ANY (chosen);
SELECT array_agg(id) AS ids, array_agg(task) AS tasks, array_agg(args) AS args, array_agg(spec) AS specs,
array_agg(attempt + 1) AS attempts, array_agg(errors) AS errors, array_agg(enqueued_at) AS enqueued_at,
array_agg(run_at) AS run_at, bool_or(dedupe_frees = 'started') AS frees_keys,
sum(greatest(claimed.now - greatest(enqueued_at, run_at), 0)) AS waited
INTO started FROM (
SELECT id, task, args, spec, attempt, errors, enqueued_at, run_at, dedupe_frees FROM "sample_namespace".live
WHERE ctid = ANY (chosen) ORDER BY priority, rank, seq
) AS ordered;
tasks := "sample_namespace".once_if_equal(started.tasks);
IF cardinality(tasks) = 1 THEN
INSERT INTO "sample_namespace".moves
VALUES (claimed.now, cardinality(chosen), in_queue, tasks[1], 'ready', 'running', started.waited);
ELSE
INSERT INTO "sample_namespace".moves
SELECT claimed.now, count(*), in_queue, task, 'ready', 'running',
sum(greatest(claimed.now - greatest(enqueued_at, run_at), 0))
FROM "sample_namespace".live WHERE ctid = ANY (chosen) GROUP BY task;
END IF;
IF started.frees_keys THEN
PERFORM "sample_namespace".drop_keys(array_agg(dedupe), array_agg(id)) FROM "sample_namespace".live
WHERE ctid = ANY (chosen) AND dedupe_frees = 'started' AND dedupe IS NOT NULL;
END IF;
DELETE FROM "sample_namespace".live WHERE ctid = ANY (chosen);
claimed.jobs := claimed.jobs + cardinality(chosen);
claimed.batches := claimed.batches || json_build_array(started.ids, tasks, ARRAY[in_queue], started.args,
"sample_namespace".once_if_equal(started.specs), "sample_namespace".once_if_equal(started.attempts), started.errors,
"sample_namespace".once_if_equal(started.enqueued_at), "sample_namespace".once_if_equal(started.run_at));
RETURN claimed;
END $$;
CREATE FUNCTION sample_namespace.start_or_park(job sample_namespace.live, rules jsonb, now bigint, OUT shut_gate text, OUT stops_lane boolean, OUT permits_taken text[], OUT woken integer, OUT first_woken double precision[]) RETURNS record
LANGUAGE plpgsql
AS $$
DECLARE
names text[] := '{}';
applied jsonb[] := '{}';  -- the rule of each gate in `names`
rule jsonb;
gate_name text;
key text;
lacks_key boolean := false;
has_costs boolean := false;
paused_order text;  -- an ordered gate of the job that a pause has shut
place float8[];
fair jsonb := "sample_namespace".fair_rule(rules);
fair_gate text;
key_rank float8 := 0;
kept text[];  -- the lines that the job goes on leading
next record;
BEGIN
woken := 0;
stops_lane := false;
IF fair IS NOT NULL THEN
fair_gate := fair ->> 'name' || '#' || "sample_namespace".key_for(job.keys, fair);
key_rank := "sample_namespace".rank_of(fair_gate);
IF job.rank < key_rank THEN
shut_gate := '';
first_woken := "sample_namespace".correct_rank(job, key_rank, now);
RETURN;
END IF;
END IF;
FOR n IN 0 .. coalesce(jsonb_array_length(rules), 0) - 1 LOOP
rule := rules -> n;
gate_name := rule ->> 'name';
IF rule ->> 'kind' = 'ordered' THEN
gate_name := "sample_namespace".ordered_gate_for(job.ordered_gates, gate_name);
IF gate_name IS NULL THEN
lacks_key := lacks_key OR "sample_namespace".key_for(job.keys, rule) IS DISTINCT FROM '';
ELSIF "sample_namespace".is_shut(gate_name, rule, now) THEN
paused_order := gate_name;
END IF;
CONTINUE;
END IF;
IF (rule -> 'keyed')::boolean THEN
key := (SELECT pair ->> 1 FROM jsonb_array_elements(job.keys) AS pair WHERE pair ->> 0 = gate_name LIMIT 1);
lacks_key := lacks_key OR key IS NULL;
gate_name := gate_name || '#' || nullif(key, '');
END IF;
IF gate_name IS NOT NULL AND gate_name <> ALL (names) THEN
IF rule ? 'cost' THEN
rule := "sample_namespace".with_amount(job.keys, gate_name, rule);
lacks_key := lacks_key OR rule ->> 'amount' IS NULL;
has_costs := true;
END IF;
names := names || gate_name;
applied := array_append(applied, rule);
END IF;
END LOOP;
IF job.expires_at <= now THEN
shut_gate := '';  -- a gate that never opens, where the job stays until the sweep finds it
ELSIF lacks_key THEN
shut_gate := 'needs keys';  -- which never opens either: follow-up gives the job its keys
ELSIF job.ordered_gates IS NOT NULL THEN
shut_gate := coalesce("sample_namespace".shut_ordered_gate(job.id, job.ordered_gates), paused_order);
END IF;
FOR n IN 1 .. cardinality(names) LOOP
EXIT WHEN shut_gate IS NOT NULL;
IF "sample_namespace".is_shut(names[n], applied[n], now) THEN
shut_gate := names[n];
END IF;
END LOOP;
IF has_costs THEN
shut_gate := "sample_namespace".shut_cost_gate(job, names, applied, shut_gate, now);
END IF;
rule := applied[array_position(names, shut_gate)];
IF rule IS NOT NULL AND rule ->> 'kind' IS DISTINCT FROM 'ordered' THEN
stops_lane := NOT (rule -> 'keyed')::boolean;
IF NOT stops_lane AND job.woken_from IS NOT NULL THEN
kept := "sample_namespace".leads_kept(job, rule, fair);
END IF;
END IF;
IF shut_gate = 'needs keys' THEN
UPDATE "sample_namespace".live SET parked_on = shut_gate, woken_from = NULL, version = version + 1,
followup_since = coalesce(followup_since, now)
WHERE id = job.id;
ELSIF shut_gate IS NOT NULL THEN
UPDATE "sample_namespace".live SET parked_on = shut_gate,
woken_from = CASE WHEN stops_lane THEN nullif(array_remove(woken_from, shut_gate), '{}') ELSE kept END
WHERE id = job.id;
ELSE
FOR n IN 1 .. cardinality(names) LOOP
PERFORM "sample_namespace".pass_gate(names[n], applied[n], now);
IF applied[n] ->> 'period' IS NULL AND NOT applied[n] ? 'kind' THEN
permits_taken := permits_taken || names[n];
END IF;
END LOOP;
IF fair_gate IS NOT NULL THEN
key_rank := "sample_namespace".take_turn(fair, fair_gate, key_rank, now);
END IF;
IF job.ordered_gates IS NOT NULL THEN
UPDATE "sample_namespace".ordered_gate_jobs AS entry SET place = 0 WHERE id = job.id AND entry.place > 0;
END IF;
END IF;
IF job.woken_from IS NULL OR stops_lane THEN
RETURN;
END IF;
IF job.woken_from IS DISTINCT FROM kept THEN
job.rank := key_rank;
next := "sample_namespace".pass_leads(job, kept, "sample_namespace".wake_size(rules), now);
woken := next.woken;
first_woken := next.first_woken;
END IF;
FOREACH gate_name IN ARRAY job.woken_from LOOP
CONTINUE WHEN gate_name = shut_gate OR "sample_namespace".is_line(gate_name);
rule := applied[array_position(names, gate_name)];
CONTINUE WHEN rule IS NOT NULL AND "sample_namespace".is_shut(gate_name, rule, now);
place := "sample_namespace".wake_next_in_lane(gate_name, job.lane, job.queue, now);
CONTINUE WHEN place IS NULL;
woken := woken + 1;
first_woken := least(first_woken, place);
END LOOP;
END $$;
CREATE FUNCTION sample_namespace.store_job(job sample_namespace.live, job_group jsonb, aliases jsonb) RETURNS void
LANGUAGE plpgsql
AS $$
BEGIN
IF job_group ? 'needs' THEN
PERFORM "sample_namespace".store_needs(job.id, job_group -> 'needs', aliases);
END IF;
job := "sample_namespace".with_args(job, job.args);
job.seq := nextval('"sample_namespace".seq');
IF job.ordered_gates IS NOT NULL THEN
PERFORM "sample_namespace".join_ordered_gates(job);
END IF;
job := "sample_namespace".line_up(job);
INSERT INTO "sample_namespace".live SELECT job.*;
IF job_group ? 'custom_id' THEN
PERFORM "sample_namespace".check_unique(ARRAY[job.id]);
END IF;
IF job.dedupe IS NOT NULL THEN
UPDATE "sample_namespace".dedupe_keys SET id = job.id,
until = CASE WHEN job.dedupe_frees IS NULL
THEN job.enqueued_at + (job_group -> 'dedupe' ->> 'frees')::bigint END
WHERE key = job.dedupe;
END IF;
END $$;
CREATE FUNCTION sample_namespace.store_needs(job_id text, wanted jsonb, aliases jsonb) RETURNS void
LANGUAGE plpgsql
AS $$
DECLARE
ids text[] := ARRAY(SELECT coalesce(aliases ->> need, need) FROM jsonb_array_elements_text(wanted) AS need);
missing text;
BEGIN
PERFORM pg_advisory_xact_lock_shared("sample_namespace".lock_key('prune'));
SELECT need INTO missing FROM unnest(ids) AS need
WHERE (SELECT seq FROM "sample_namespace".stored WHERE id = need LIMIT 1) IS NULL LIMIT 1;
IF FOUND THEN
PERFORM "sample_namespace".refuse(format('There is no job %L.', missing), json_build_array('missing', missing));
END IF;
INSERT INTO "sample_namespace".payloads (id, needs) VALUES (job_id, to_json(ids));
END $$;
CREATE FUNCTION sample_namespace.store_set(job sample_namespace.live, job_group jsonb) RETURNS boolean
LANGUAGE plpgsql
AS $$
DECLARE
ids text[];
all_args text[];
lowest text;
highest text;
line text;
BEGIN
IF job_group - '{args, at, custom_id, delay, expires, has_followup, ids, keep, keys, max_size, parent, priority, queue, spec, task}'::text[] <> '{}' THEN
RETURN false;
END IF;
SELECT array_agg(id), min(id COLLATE "C"), max(id COLLATE "C"),
ARRAY(SELECT jsonb_array_elements_text(job_group -> 'args'))
INTO ids, lowest, highest, all_args FROM (SELECT jsonb_array_elements_text(job_group -> 'ids') AS id) AS each;
IF job_group ? 'custom_id'
OR (SELECT id FROM "sample_namespace".stored WHERE id BETWEEN lowest AND highest LIMIT 1) IS NOT NULL
THEN
IF EXISTS (SELECT FROM "sample_namespace".stored WHERE id = ANY (ids)) THEN
RETURN false;
END IF;
END IF;
IF job.keys IS NOT NULL AND job.state = 'ready' THEN  -- the first job joins its lines, and the rest stand behind it
job.id := ids[1];
job.seq := nextval('"sample_namespace".seq');
job := "sample_namespace".join_lines(job, false);
line := "sample_namespace".key_line(job.lane, job.priority, job.keys);
END IF;
INSERT INTO "sample_namespace".live (seq, parked_on, woken_from, id, args, lane, version, enqueued_at, run_at, expires_at,
keep_completed, keep_cancelled, keep_failed, priority, attempt, has_followup, state, queue, task, keys, spec)
SELECT CASE WHEN each.id = job.id THEN job.seq ELSE nextval('"sample_namespace".seq') END,
CASE WHEN each.id = job.id THEN job.parked_on ELSE line END, CASE WHEN each.id = job.id THEN job.woken_from END,
each.id, CASE WHEN NOT "sample_namespace".is_large(each.args) THEN each.args END, job.lane,
job.version, job.enqueued_at, job.run_at, job.expires_at, job.keep_completed, job.keep_cancelled,
job.keep_failed, job.priority, job.attempt, job.has_followup, job.state, job.queue, job.task, job.keys, job.spec
FROM (SELECT unnest(ids) AS id, unnest(all_args) AS args) AS each;
IF job_group ? 'custom_id' THEN
PERFORM "sample_namespace".check_unique(ids);
END IF;
IF pg_column_size(all_args) > 1024 THEN
INSERT INTO "sample_namespace".payloads (id, args)
SELECT * FROM (SELECT unnest(ids), unnest(all_args) AS args) AS each WHERE "sample_namespace".is_large(args);
END IF;
RETURN true;
END $$;
CREATE FUNCTION sample_namespace.stripped(name text) RETURNS text
LANGUAGE sql STABLE
AS $$
SELECT btrim(name, E' \t\n\x0b\f\r\x1c\x1d\x1e\x1f' || CASE getdatabaseencoding() WHEN 'UTF8' THEN convert_from(
decode('c285c2a0e19a80e28080e28081e28082e28083e28084e28085e28086e28087e28088e28089e2808ae280a8e280a9e280af'
'e2819fe38080', 'hex'), 'UTF8') ELSE '' END)
$$;
CREATE FUNCTION sample_namespace.take_turn(fair jsonb, gate_name text, key_rank double precision, now bigint) RETURNS double precision
LANGUAGE plpgsql
AS $$
DECLARE
front float8 := "sample_namespace".rank_of(fair ->> 'name');
weight float8 := "sample_namespace".effective_rule(gate_name, fair) ->> 'max';
BEGIN
IF key_rank > front THEN
front := key_rank;
PERFORM "sample_namespace".save_rank(fair ->> 'name', front, NULL);
END IF;
key_rank := front + 1 / weight;
PERFORM "sample_namespace".save_rank(gate_name, key_rank, "sample_namespace".rank_forgotten_at(now));
RETURN key_rank;
END $$;
CREATE FUNCTION sample_namespace.task_names(tasks jsonb) RETURNS text[]
LANGUAGE plpgsql IMMUTABLE
AS $$
BEGIN
RETURN ARRAY(SELECT jsonb_object_keys(tasks) COLLATE "C" ORDER BY 1);
END $$;
CREATE FUNCTION sample_namespace.task_rules(rules jsonb) RETURNS SETOF sample_namespace.task_rule
LANGUAGE sql IMMUTABLE
AS $$
SELECT task COLLATE "C", rule ->> 'name', (rule -> 'keyed')::boolean,
CASE WHEN rule ? 'cost' THEN 'cost' WHEN rule ? 'kind' THEN rule ->> 'kind'
WHEN rule ->> 'period' IS NULL THEN 'permit' WHEN rule ->> 'burst' IS NULL THEN 'window' ELSE 'bucket' END,
(rule ->> 'max')::bigint, (rule ->> 'period')::bigint, (rule ->> 'burst')::bigint, rule
FROM (SELECT key AS task, jsonb_array_elements(value) AS rule FROM jsonb_each(rules)) AS each
$$;
CREATE FUNCTION sample_namespace.text_array(list jsonb) RETURNS text[]
LANGUAGE plpgsql IMMUTABLE
AS $$
BEGIN
RETURN ARRAY(SELECT jsonb_array_elements_text(list));
END $$;
CREATE FUNCTION sample_namespace.to_time(micros bigint) RETURNS timestamp with time zone
LANGUAGE sql STABLE
AS $$
SELECT 'epoch'::timestamptz + micros * interval '1 microsecond'
$$;
CREATE FUNCTION sample_namespace.try_change(request jsonb, now bigint) RETURNS json
LANGUAGE plpgsql
AS $$
DECLARE
reason text;
BEGIN
IF request ? 'held' THEN
PERFORM "sample_namespace".lock_held(request -> 'held');
END IF;
IF request ? 'patches' THEN
PERFORM "sample_namespace".patch_jobs(request -> 'patches', now), "sample_namespace".notify_waiters('{}', request -> 'patches');
END IF;
IF request ? 'puts' THEN
PERFORM "sample_namespace".put_records(request -> 'puts', now);
END IF;
RETURN json_build_object('absorbed', "sample_namespace".add_jobs(request -> 'job_groups', now));
EXCEPTION WHEN SQLSTATE 'TR001' THEN
GET STACKED DIAGNOSTICS reason = PG_EXCEPTION_DETAIL;
RETURN json_build_object('refused', reason::json);
END $$;
CREATE FUNCTION sample_namespace.try_lock_job(job_id text) RETURNS boolean
LANGUAGE plpgsql
AS $$
BEGIN
RETURN EXISTS (SELECT FROM "sample_namespace".running WHERE id = job_id FOR UPDATE SKIP LOCKED)
OR EXISTS (SELECT FROM "sample_namespace".history WHERE id = job_id FOR UPDATE SKIP LOCKED)
OR EXISTS (SELECT FROM "sample_namespace".live WHERE id = job_id FOR UPDATE SKIP LOCKED)
OR NOT EXISTS (SELECT FROM "sample_namespace".stored WHERE id = job_id);
END $$;
CREATE FUNCTION sample_namespace.unpark(job sample_namespace.live) RETURNS sample_namespace.live
LANGUAGE plpgsql
AS $$
BEGIN
IF job.keys IS NOT NULL AND num_nonnulls(job.parked_on, job.woken_from) > 0 THEN  -- it may have gates reserved
INSERT INTO "sample_namespace".wakeups (gate) SELECT unnest(names) FROM "sample_namespace".cost_gates_of(job.keys) AS names
WHERE job.woken_from IS NOT NULL OR job.parked_on = ANY (names);
END IF;
IF job.woken_from IS NOT NULL THEN
INSERT INTO "sample_namespace".wakeups (gate) SELECT unnest(job.woken_from);
DELETE FROM "sample_namespace".leaders WHERE line = ANY (job.woken_from) AND seq = job.seq;
END IF;
job.rank := 0;
job.parked_on := NULL;
job.woken_from := NULL;
RETURN job;
END $$;
CREATE FUNCTION sample_namespace.use_floors() RETURNS text[]
LANGUAGE plpgsql
AS $$
DECLARE
floored text[] := ARRAY(SELECT queue FROM "sample_namespace".floors ORDER BY queue);
BEGIN
IF floored <> '{}' THEN
PERFORM set_config('treadle_floors.used', 'yes', true);
END IF;
RETURN floored;
END $$;
CREATE FUNCTION sample_namespace.wait_for_gate(names text[]) RETURNS boolean
LANGUAGE plpgsql
AS $$
DECLARE
gate_name text := names[cardinality(names)];
BEGIN
IF current_setting('treadle_gates.held', true) <> '' OR "sample_namespace".shares_lock(gate_name) IS NOT TRUE THEN
RETURN false;
END IF;
PERFORM pg_advisory_xact_lock("sample_namespace".shared_lock_key(gate_name)), "sample_namespace".note_shared_lock();
RETURN true;
END $$;
CREATE FUNCTION sample_namespace.wait_for_turn(job sample_namespace.live, listed jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE
AS $$
DECLARE
own jsonb := jsonb_build_object('id', job.id, 'queue', job.queue);
BEGIN
FOR n IN 0 .. jsonb_array_length(listed) - 1 LOOP
CONTINUE WHEN listed -> n ? 'waits_at' OR listed -> n ->> 'queue' <> job.queue;
RETURN CASE WHEN n > 0 AND "sample_namespace".may_replace(job, listed -> n)
THEN jsonb_set(listed, ARRAY[n::text], own) ELSE listed END;
END LOOP;
RETURN listed || own;
END $$;
CREATE FUNCTION sample_namespace.wake_at(gate_name text, due bigint) RETURNS void
LANGUAGE plpgsql
AS $$
DECLARE
found_at tid;
planned bigint;
BEGIN
IF "sample_namespace".lock_gates(ARRAY[gate_name], false) <> '{}' THEN
INSERT INTO "sample_namespace".wakeups (gate) VALUES (gate_name);
RETURN;
END IF;
SELECT address, (stored).opens_at INTO found_at, planned FROM "sample_namespace".gate_row(gate_name);
IF planned <= due THEN
RETURN;
ELSIF planned IS NOT NULL THEN
DELETE FROM "sample_namespace".openings WHERE at = planned AND gate = gate_name;
ELSIF found_at IS NULL THEN
found_at := "sample_namespace".gate_address(gate_name);
END IF;
UPDATE "sample_namespace".gates SET opens_at = due WHERE ctid = found_at;
INSERT INTO "sample_namespace".openings VALUES (due, gate_name);
END $$;
CREATE FUNCTION sample_namespace.wake_gate(gate_name text, now bigint) RETURNS void
LANGUAGE plpgsql
AS $$
DECLARE
front text;
next_lane bigint;
next_queue text;
BEGIN
IF "sample_namespace".is_line(gate_name) THEN
PERFORM "sample_namespace".check_line(gate_name, now);
RETURN;
ELSIF starts_with(gate_name, ' stale ranks of ') THEN
PERFORM "sample_namespace".clear_ranks(gate_name, now);
RETURN;
END IF;
front := "sample_namespace".ordered_gate_front(gate_name);
IF front IS NULL THEN
PERFORM "sample_namespace".wake_reserving_job(gate_name, now);
SELECT lane, queue INTO next_lane, next_queue FROM "sample_namespace".live
WHERE parked_on = gate_name ORDER BY lane DESC LIMIT 1;
WHILE next_lane IS NOT NULL LOOP
PERFORM "sample_namespace".wake_next_in_lane(gate_name, next_lane, next_queue, now);
SELECT lane, queue INTO next_lane, next_queue FROM "sample_namespace".live
WHERE parked_on = gate_name AND lane < next_lane ORDER BY lane DESC LIMIT 1;
END LOOP;
ELSIF (SELECT parked_on FROM "sample_namespace".live WHERE id = front) = gate_name THEN
UPDATE "sample_namespace".live SET parked_on = nullif(parked_on, gate_name)
WHERE id = (SELECT id FROM "sample_namespace".live WHERE id = front FOR UPDATE SKIP LOCKED);
IF NOT FOUND THEN
PERFORM "sample_namespace".wake_at(gate_name, "sample_namespace".after_lock_wait(now));
END IF;
END IF;
END $$;
CREATE FUNCTION sample_namespace.wake_gates(names text[], now bigint) RETURNS void
LANGUAGE plpgsql
AS $$
DECLARE
busy text[] := "sample_namespace".lock_gates(names, true);
BEGIN
PERFORM "sample_namespace".wake_gate(gate, now) FROM unnest(names) AS gate WHERE gate <> ALL (busy);
IF busy <> '{}' THEN
INSERT INTO "sample_namespace".wakeups (gate) SELECT unnest(busy);
END IF;
END $$;
CREATE FUNCTION sample_namespace.wake_gates_of_rule(prefix text, now bigint) RETURNS void
LANGUAGE plpgsql
AS $$
DECLARE
gate_name text := prefix;
BEGIN
LOOP
SELECT parked_on INTO gate_name FROM "sample_namespace".live WHERE parked_on > gate_name ORDER BY parked_on LIMIT 1;
EXIT WHEN starts_with(gate_name, prefix) IS NOT TRUE;
PERFORM "sample_namespace".wake_at(gate_name, now);
END LOOP;
END $$;
CREATE FUNCTION sample_namespace.wake_line(line_name text, in_lane bigint, of_priority integer, after_seq bigint, size integer, key_rank double precision, now bigint, OUT woken integer, OUT first_woken double precision[]) RETURNS record
LANGUAGE plpgsql
AS $$
DECLARE
first_seq bigint := (
SELECT seq FROM "sample_namespace".live WHERE parked_on = line_name AND lane = in_lane
AND (priority, rank, seq) > (of_priority, 0, after_seq)
ORDER BY priority, rank, seq LIMIT 1
);
job "sample_namespace".live;
batch tid[];
fair_line text;
BEGIN
woken := 0;
IF first_seq IS NULL OR "sample_namespace".is_led(line_name, after_seq, first_seq, true) THEN
RETURN;
END IF;
batch := "sample_namespace".lock_first_parked(line_name, in_lane, of_priority, first_seq - 1, size, now);
SELECT * INTO job FROM "sample_namespace".live WHERE ctid = batch[1];
IF NOT FOUND OR job.seq > first_seq AND "sample_namespace".is_led(line_name, first_seq, job.seq, true) THEN
RETURN;
END IF;
woken := cardinality(batch);
first_woken := ARRAY[job.priority, CASE WHEN woken = 1 THEN key_rank ELSE 0 END, job.seq];
IF woken > 1 THEN
UPDATE "sample_namespace".live SET parked_on = NULL WHERE ctid = ANY (batch[:woken - 1]);
SELECT * INTO job FROM "sample_namespace".live WHERE ctid = batch[woken];
END IF;
INSERT INTO "sample_namespace".leaders VALUES (line_name, job.seq, job.id);
job.parked_on := NULL;
job.woken_from := job.woken_from || line_name;
job.rank := key_rank;
fair_line := "sample_namespace".fair_line(job.lane, job.priority, job.keys);
IF fair_line <> line_name THEN
job := "sample_namespace".join_line(job, fair_line, true);
END IF;
UPDATE "sample_namespace".live SET (parked_on, woken_from, rank) = (job.parked_on, job.woken_from, job.rank)
WHERE ctid = batch[woken];
END $$;
CREATE FUNCTION sample_namespace.wake_next_in_lane(gate_name text, in_lane bigint, in_queue text, now bigint) RETURNS double precision[]
LANGUAGE plpgsql
AS $$
DECLARE
start float8[] := "sample_namespace".gate_start(gate_name, in_lane, in_queue);
first_parked tid := ("sample_namespace".lock_first_parked(gate_name, in_lane, start[1]::integer, start[3]::bigint, 1, now))[1];
place float8[];
BEGIN
IF first_parked IS NOT NULL THEN
UPDATE "sample_namespace".live SET woken_from = woken_from || parked_on, parked_on = NULL WHERE ctid = first_parked
RETURNING ARRAY[priority, rank, seq] INTO place;
END IF;
RETURN place;
END $$;
CREATE FUNCTION sample_namespace.wake_reserving_job(gate_name text, now bigint) RETURNS void
LANGUAGE plpgsql
AS $$
DECLARE
job_id text := (SELECT (stored).reservations -> 0 ->> 'id' FROM "sample_namespace".gate_row(gate_name));
BEGIN
IF job_id IS NULL OR (SELECT parked_on FROM "sample_namespace".live WHERE id = job_id) IS DISTINCT FROM gate_name THEN
RETURN;
END IF;
UPDATE "sample_namespace".live SET woken_from = woken_from || parked_on, parked_on = NULL
WHERE id = (SELECT id FROM "sample_namespace".live WHERE id = job_id FOR UPDATE SKIP LOCKED) AND parked_on = gate_name;
IF NOT FOUND THEN
PERFORM "sample_namespace".wake_at(gate_name, "sample_namespace".after_lock_wait(now));
END IF;
END $$;
CREATE FUNCTION sample_namespace.wake_size(rules jsonb) RETURNS integer
LANGUAGE plpgsql IMMUTABLE
AS $$
DECLARE
size bigint := 32;
BEGIN
FOR n IN 0 .. coalesce(jsonb_array_length(rules), 0) - 1 LOOP
size := least(size, CASE rules -> n ->> 'kind' WHEN 'fair' THEN 1 WHEN 'ordered' THEN NULL
ELSE coalesce(rules -> n ->> 'burst', rules -> n ->> 'max')::bigint END);
END LOOP;
RETURN greatest(size, 1);
END $$;
CREATE FUNCTION sample_namespace.wanted_lanes(queues text[], tasks jsonb) RETURNS SETOF sample_namespace.busy_lane
LANGUAGE plpgsql STABLE
AS $$
DECLARE
names text[] := "sample_namespace".task_names(tasks);
pairs bigint := cardinality(queues)::bigint * cardinality(names);
busy "sample_namespace".busy_lane[] := ARRAY(SELECT each FROM "sample_namespace".busy_lanes(names) AS each LIMIT pairs + 1);
BEGIN
IF queues IS NULL OR cardinality(busy) <= pairs THEN
RETURN QUERY SELECT * FROM unnest(busy) WHERE queues IS NULL OR queue = ANY (queues);
ELSE
RETURN QUERY SELECT found.* FROM unnest(queues) AS in_queue, unnest(names) AS name, LATERAL (
SELECT lane, queue, task FROM "sample_namespace".live
WHERE task = name AND lane = "sample_namespace".lane_of(in_queue, name) AND state = 'ready' AND parked_on IS NULL
ORDER BY priority DESC, rank DESC, seq DESC LIMIT 1
) AS found;
END IF;
END $$;
CREATE FUNCTION sample_namespace.why_unfit(rule jsonb, given jsonb, most bigint) RETURNS text
LANGUAGE plpgsql
AS $$
DECLARE
cost integer := "sample_namespace".read_cost(given, rule ->> 'cost');
BEGIN
most := coalesce((rule ->> 'burst')::bigint, most);
RETURN CASE
WHEN cost IS NULL THEN format('its cost, %L, must be a whole number from 0 to 2147483647, not %s',
rule ->> 'cost', left("sample_namespace".canonical("sample_namespace".pick(given, rule ->> 'cost')), 80))
WHEN cost > most THEN format('its cost, %L, is %s, and the limit %s never allows more than %s',
rule ->> 'cost', cost, rule ->> 'name', most) END;
END $$;
CREATE FUNCTION sample_namespace.with_amount(keys jsonb, gate_name text, rule jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE
AS $_$
DECLARE
digits text := (
SELECT pair ->> 1 FROM jsonb_array_elements(keys) AS pair
WHERE pair ->> 0 = 'cost ' || (rule ->> 'name') LIMIT 1
);
amount bigint := CASE WHEN digits ~ '^[0-9]{1,18}$' THEN digits::bigint END;
most bigint := coalesce(rule ->> 'burst', "sample_namespace".effective_rule(gate_name, rule) ->> 'max');
BEGIN
RETURN rule || jsonb_build_object('amount', CASE WHEN amount <= most THEN amount END);
END $_$;
CREATE FUNCTION sample_namespace.with_args(job sample_namespace.live, new_args text) RETURNS sample_namespace.live
LANGUAGE plpgsql
AS $$
BEGIN
IF "sample_namespace".is_large(new_args) THEN
INSERT INTO "sample_namespace".payloads (id, args) VALUES (job.id, new_args)
ON CONFLICT (id) DO UPDATE SET args = new_args;
new_args := NULL;
ELSIF job.args IS NULL THEN
UPDATE "sample_namespace".payloads SET args = NULL WHERE id = job.id;
END IF;
job.args := new_args;
RETURN job;
END $$;
CREATE FUNCTION sample_namespace.with_defaults(manifest jsonb, given jsonb) RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE
AS $$
DECLARE
steps text[];
plain text;
BEGIN
FOR steps, plain IN  -- a value before its fields
SELECT string_to_array(key, '.'), value FROM jsonb_each_text(manifest -> 'defaults') ORDER BY length(key)
LOOP
IF jsonb_typeof(given #> steps[:cardinality(steps) - 1]) = 'object' AND given #> steps IS NULL THEN
given := jsonb_set(given, steps, "sample_namespace".jsonb_or_string(plain));
END IF;
END LOOP;
RETURN given;
END $$;
CREATE FUNCTION sample_namespace.with_error(job sample_namespace.live, type text, message text, now bigint) RETURNS text
LANGUAGE sql
AS $$
SELECT json_agg(error ORDER BY place)::text FROM (
SELECT error, place FROM (
SELECT * FROM json_array_elements(coalesce(job.errors, '[]')::json) WITH ORDINALITY
UNION ALL
SELECT json_build_object(
'attempt', job.attempt, 'at', now, 'type', type,
'message', left(message, 2000), 'traceback', ''
), 10 + 1
) AS errors (error, place) ORDER BY place DESC LIMIT 10
) AS latest
$$;
CREATE FUNCTION sample_namespace.with_meta(given jsonb, meta jsonb) RETURNS jsonb
LANGUAGE sql IMMUTABLE
AS $$
SELECT given || coalesce(jsonb_object_agg('@' || key, value), '{}')
FROM jsonb_each(CASE jsonb_typeof(meta) WHEN 'object' THEN meta END)
$$;
CREATE FUNCTION sample_namespace.write_refusal(release integer[], in_user_transaction boolean, obeys_seal boolean) RETURNS text
LANGUAGE plpgsql
AS $$
DECLARE
sealed boolean;
oldest text;
touched boolean;  -- some transaction has locked or replaced the row
BEGIN
IF NOT pg_try_advisory_xact_lock_shared("sample_namespace".lock_key('write')) THEN
IF in_user_transaction THEN
PERFORM pg_advisory_xact_lock_shared("sample_namespace".lock_key('write'));
ELSE
PERFORM "sample_namespace".share_write_lock();
END IF;
END IF;
SELECT seal ->> 0 = 'writes', oldest_release, xmax <> 0 INTO sealed, oldest, touched
FROM "sample_namespace".meta WHERE treadle_format > 0;
IF in_user_transaction AND (touched OR NOT FOUND) THEN
IF NOT FOUND OR "sample_namespace".meta_is_stale() THEN
RETURN '{"closed": null}';
END IF;
END IF;
IF (sealed AND obeys_seal) OR release < string_to_array(oldest, '.')::integer[] THEN
RETURN (SELECT format('{"closed": %s}', to_json(meta)) FROM "sample_namespace".meta WHERE treadle_format > 0);
END IF;
RETURN NULL;
END $$;
CREATE UNLOGGED TABLE sample_namespace.awaited (
id text NOT NULL COLLATE pg_catalog."C",
until bigint NOT NULL
);
CREATE TABLE sample_namespace.bounded_queues (
queue text NOT NULL COLLATE pg_catalog."C"
);
CREATE TABLE sample_namespace.counts (
queue text NOT NULL COLLATE pg_catalog."C",
task text NOT NULL COLLATE pg_catalog."C",
state text NOT NULL COLLATE pg_catalog."C",
jobs bigint NOT NULL,
entered bigint NOT NULL,
elapsed numeric NOT NULL
)
WITH (autovacuum_vacuum_scale_factor='0', autovacuum_vacuum_threshold='2000', autovacuum_vacuum_cost_delay='0', vacuum_index_cleanup='on', vacuum_truncate='false');
CREATE VIEW sample_namespace.unfolded AS
SELECT moves.at,
moves.queue,
moves.task,
side.state,
side.jobs,
side.entered,
side.elapsed
FROM sample_namespace.moves,
LATERAL ( VALUES (moves.old_state,(- moves.jobs),0,0), (moves.state,moves.jobs,
CASE
WHEN (moves.old_state IS NULL) THEN (0)::bigint
ELSE moves.jobs
END,moves.elapsed)) side(state, jobs, entered, elapsed)
WHERE (side.state IS NOT NULL);
CREATE VIEW sample_namespace.current_counts AS
SELECT counts.queue,
counts.task,
counts.state,
counts.jobs,
counts.entered,
counts.elapsed
FROM sample_namespace.counts
UNION ALL
SELECT unfolded.queue,
unfolded.task,
unfolded.state,
unfolded.jobs,
unfolded.entered,
unfolded.elapsed
FROM sample_namespace.unfolded;
CREATE TABLE sample_namespace.custom_ids (
id text NOT NULL COLLATE pg_catalog."C"
);
CREATE TABLE sample_namespace.dedupe_keys (
key text NOT NULL COLLATE pg_catalog."C",
id text COLLATE pg_catalog."C",
until bigint
)
WITH (autovacuum_vacuum_scale_factor='0', autovacuum_vacuum_threshold='2000', autovacuum_vacuum_cost_delay='0', vacuum_index_cleanup='on', vacuum_truncate='false');
CREATE TABLE sample_namespace.definitions (
digest text NOT NULL,
release text NOT NULL,
objects jsonb NOT NULL
);
CREATE SEQUENCE sample_namespace.seq
START WITH 1
INCREMENT BY 1
NO MINVALUE
NO MAXVALUE
CACHE 1;
CREATE TABLE sample_namespace.floor_notes (
queue text NOT NULL COLLATE pg_catalog."C",
seq bigint NOT NULL,
number bigint DEFAULT nextval('sample_namespace.seq'::regclass) NOT NULL
)
WITH (autovacuum_vacuum_scale_factor='0', autovacuum_vacuum_threshold='2000', autovacuum_vacuum_cost_delay='0', vacuum_index_cleanup='on', vacuum_truncate='false');
CREATE TABLE sample_namespace.floors (
queue text NOT NULL COLLATE pg_catalog."C",
seq bigint DEFAULT 0 NOT NULL,
notes_from bigint DEFAULT 0 NOT NULL,
bound bigint DEFAULT 0 NOT NULL,
writers text[] NOT NULL,
needed_at bigint NOT NULL
);
CREATE VIEW sample_namespace.gates_with_parked_jobs AS
WITH RECURSIVE parked(name) AS (
( SELECT live.parked_on
FROM sample_namespace.live
WHERE (live.parked_on > ' line!'::text)
ORDER BY live.parked_on
LIMIT 1)
UNION ALL
SELECT ( SELECT live.parked_on
FROM sample_namespace.live
WHERE (live.parked_on > parked_1.name)
ORDER BY live.parked_on
LIMIT 1) AS parked_on
FROM parked parked_1
WHERE (parked_1.name IS NOT NULL)
)
SELECT parked.name
FROM parked
WHERE (parked.name <> 'needs keys'::text);
CREATE TABLE sample_namespace.history (
seq bigint NOT NULL,
lane bigint NOT NULL,
version bigint NOT NULL,
enqueued_at bigint NOT NULL,
run_at bigint NOT NULL,
started_at bigint,
finished_at bigint,
expires_at bigint,
prune_at bigint,
followup_since bigint,
claimed_version bigint,
keep_completed bigint,
keep_cancelled bigint,
keep_failed bigint,
priority integer NOT NULL,
attempt integer NOT NULL,
has_followup boolean NOT NULL,
id text NOT NULL COLLATE pg_catalog."C",
state text NOT NULL COLLATE pg_catalog."C",
queue text NOT NULL COLLATE pg_catalog."C",
task text NOT NULL COLLATE pg_catalog."C",
holder text COLLATE pg_catalog."C",
token text COLLATE pg_catalog."C",
outcome text COLLATE pg_catalog."C",
request text COLLATE pg_catalog."C",
parked_on text COLLATE pg_catalog."C",
woken_from text[] COLLATE pg_catalog."C",
permits text[] COLLATE pg_catalog."C",
dedupe text COLLATE pg_catalog."C",
dedupe_frees text COLLATE pg_catalog."C",
keys jsonb,
ordered_gates jsonb,
spec text NOT NULL,
args text,
errors text,
result text,
rank double precision DEFAULT 0 NOT NULL
);
ALTER TABLE ONLY sample_namespace.history ALTER COLUMN result SET STORAGE EXTERNAL;
CREATE TABLE sample_namespace.running (
seq bigint NOT NULL,
lane bigint NOT NULL,
version bigint NOT NULL,
enqueued_at bigint NOT NULL,
run_at bigint NOT NULL,
started_at bigint,
finished_at bigint,
expires_at bigint,
prune_at bigint,
followup_since bigint,
claimed_version bigint,
keep_completed bigint,
keep_cancelled bigint,
keep_failed bigint,
priority integer NOT NULL,
attempt integer NOT NULL,
has_followup boolean NOT NULL,
id text NOT NULL COLLATE pg_catalog."C",
state text NOT NULL COLLATE pg_catalog."C",
queue text NOT NULL COLLATE pg_catalog."C",
task text NOT NULL COLLATE pg_catalog."C",
holder text COLLATE pg_catalog."C",
token text COLLATE pg_catalog."C",
outcome text COLLATE pg_catalog."C",
request text COLLATE pg_catalog."C",
parked_on text COLLATE pg_catalog."C",
woken_from text[] COLLATE pg_catalog."C",
permits text[] COLLATE pg_catalog."C",
dedupe text COLLATE pg_catalog."C",
dedupe_frees text COLLATE pg_catalog."C",
keys jsonb,
ordered_gates jsonb,
spec text NOT NULL,
args text,
errors text,
result text,
rank double precision DEFAULT 0 NOT NULL
)
WITH (autovacuum_vacuum_scale_factor='0', autovacuum_vacuum_threshold='2000', autovacuum_vacuum_cost_delay='0', vacuum_index_cleanup='on', vacuum_truncate='false');
CREATE VIEW sample_namespace.stored AS
SELECT live.seq,
live.lane,
live.version,
live.enqueued_at,
live.run_at,
live.started_at,
live.finished_at,
live.expires_at,
live.prune_at,
live.followup_since,
live.claimed_version,
live.keep_completed,
live.keep_cancelled,
live.keep_failed,
live.priority,
live.attempt,
live.has_followup,
live.id,
live.state,
live.queue,
live.task,
live.holder,
live.token,
live.outcome,
live.request,
live.parked_on,
live.woken_from,
live.permits,
live.dedupe,
live.dedupe_frees,
live.keys,
live.ordered_gates,
live.spec,
live.args,
live.errors,
live.result,
live.rank
FROM sample_namespace.live
UNION ALL
SELECT running.seq,
running.lane,
running.version,
running.enqueued_at,
running.run_at,
running.started_at,
running.finished_at,
running.expires_at,
running.prune_at,
running.followup_since,
running.claimed_version,
running.keep_completed,
running.keep_cancelled,
running.keep_failed,
running.priority,
running.attempt,
running.has_followup,
running.id,
running.state,
running.queue,
running.task,
running.holder,
running.token,
running.outcome,
running.request,
running.parked_on,
running.woken_from,
running.permits,
running.dedupe,
running.dedupe_frees,
running.keys,
running.ordered_gates,
running.spec,
running.args,
running.errors,
running.result,
running.rank
FROM sample_namespace.running
UNION ALL
SELECT history.seq,
history.lane,
history.version,
history.enqueued_at,
history.run_at,
history.started_at,
history.finished_at,
history.expires_at,
history.prune_at,
history.followup_since,
history.claimed_version,
history.keep_completed,
history.keep_cancelled,
history.keep_failed,
history.priority,
history.attempt,
history.has_followup,
history.id,
history.state,
history.queue,
history.task,
history.holder,
history.token,
history.outcome,
history.request,
history.parked_on,
history.woken_from,
history.permits,
history.dedupe,
history.dedupe_frees,
history.keys,
history.ordered_gates,
history.spec,
history.args,
history.errors,
history.result,
history.rank
FROM sample_namespace.history;
CREATE VIEW sample_namespace.jobs AS
SELECT stored.id,
stored.task,
stored.queue,
stored.state,
stored.priority,
stored.attempt,
(LEAST((COALESCE("substring"(sample_namespace.spec_field(stored.spec, 'attempts'::text), '^[0-9]+$'::text), '10'::text))::numeric, (2147483647)::numeric))::integer AS attempts,
sample_namespace.jsonb_or_string(COALESCE(stored.args, sample_namespace.large_args(stored.id))) AS args,
CASE
WHEN (NOT starts_with(stored.result, 'unstored '::text)) THEN sample_namespace.jsonb_or_string(stored.result)
ELSE NULL::jsonb
END AS result,
sample_namespace.jsonb_or_string(COALESCE(stored.errors, '[]'::text)) AS errors,
sample_namespace.to_time(stored.enqueued_at) AS enqueued_at,
sample_namespace.to_time(stored.run_at) AS run_at,
sample_namespace.to_time(stored.started_at) AS started_at,
sample_namespace.to_time(stored.finished_at) AS finished_at,
sample_namespace.spec_field(stored.spec, 'parent'::text) AS parent,
sample_namespace.spec_field(stored.spec, 'correlation_id'::text) AS correlation_id,
sample_namespace.spec_field(stored.spec, 'trace_id'::text) AS trace_id,
COALESCE(sample_namespace.spec_value(stored.spec, 'meta'::text), '{}'::jsonb) AS meta
FROM sample_namespace.stored;
CREATE TABLE sample_namespace.leaders (
line text NOT NULL COLLATE pg_catalog."C",
seq bigint NOT NULL,
id text NOT NULL COLLATE pg_catalog."C"
)
WITH (autovacuum_vacuum_scale_factor='0', autovacuum_vacuum_threshold='2000', autovacuum_vacuum_cost_delay='0', vacuum_index_cleanup='on', vacuum_truncate='false');
CREATE TABLE sample_namespace.lease_owners (
id text NOT NULL COLLATE pg_catalog."C",
number bigint NOT NULL,
seen_at bigint NOT NULL,
expires_at bigint NOT NULL,
about text
)
WITH (autovacuum_vacuum_scale_factor='0', autovacuum_vacuum_threshold='2000', autovacuum_vacuum_cost_delay='0', vacuum_index_cleanup='on', vacuum_truncate='false');
CREATE TABLE sample_namespace.meta (
treadle_format integer NOT NULL,
oldest_release text,
seal jsonb
);
CREATE TABLE sample_namespace.metric_buckets (
second bigint NOT NULL,
queue text NOT NULL COLLATE pg_catalog."C",
state text NOT NULL COLLATE pg_catalog."C",
entered bigint NOT NULL,
elapsed numeric NOT NULL
);
CREATE VIEW sample_namespace.oldest_followup AS
SELECT LEAST(( SELECT live.followup_since
FROM sample_namespace.live
WHERE (live.followup_since IS NOT NULL)
ORDER BY live.followup_since
LIMIT 1), ( SELECT running.followup_since
FROM sample_namespace.running
WHERE (running.followup_since IS NOT NULL)
ORDER BY running.followup_since
LIMIT 1), ( SELECT history.followup_since
FROM sample_namespace.history
WHERE (history.followup_since IS NOT NULL)
ORDER BY history.followup_since
LIMIT 1)) AS at;
CREATE TABLE sample_namespace.openings (
at bigint NOT NULL,
gate text NOT NULL COLLATE pg_catalog."C"
)
WITH (autovacuum_vacuum_scale_factor='0', autovacuum_vacuum_threshold='2000', autovacuum_vacuum_cost_delay='0', vacuum_index_cleanup='on', vacuum_truncate='false');
CREATE TABLE sample_namespace.ordered_gate_jobs (
id text NOT NULL COLLATE pg_catalog."C",
gate text NOT NULL COLLATE pg_catalog."C",
place bigint NOT NULL
)
WITH (autovacuum_vacuum_scale_factor='0', autovacuum_vacuum_threshold='2000', autovacuum_vacuum_cost_delay='0', vacuum_index_cleanup='on', vacuum_truncate='false');
CREATE TABLE sample_namespace.payloads (
id text NOT NULL COLLATE pg_catalog."C",
args text,
needs json
);
ALTER TABLE ONLY sample_namespace.payloads ALTER COLUMN args SET STORAGE EXTERNAL;
CREATE TABLE sample_namespace.progress (
seq bigint NOT NULL,
claimed_version bigint NOT NULL,
value text NOT NULL
)
WITH (autovacuum_vacuum_scale_factor='0', autovacuum_vacuum_threshold='2000', autovacuum_vacuum_cost_delay='0', vacuum_index_cleanup='on', vacuum_truncate='false');
CREATE TABLE sample_namespace.ranks (
name text NOT NULL COLLATE pg_catalog."C",
rank double precision NOT NULL,
forget_at bigint
)
WITH (autovacuum_vacuum_scale_factor='0', autovacuum_vacuum_threshold='2000', autovacuum_vacuum_cost_delay='0', vacuum_index_cleanup='on', vacuum_truncate='false', fillfactor='70');
CREATE TABLE sample_namespace.rate_starts (
gate text NOT NULL COLLATE pg_catalog."C",
number bigint NOT NULL,
at bigint NOT NULL,
cost bigint DEFAULT 1 NOT NULL
);
CREATE TABLE sample_namespace.receipts (
id uuid NOT NULL,
at bigint NOT NULL,
reply json NOT NULL
);
CREATE TABLE sample_namespace.rechecks (
number bigint DEFAULT nextval('sample_namespace.seq'::regclass) NOT NULL,
gate text NOT NULL COLLATE pg_catalog."C",
seq bigint
)
WITH (autovacuum_vacuum_scale_factor='0', autovacuum_vacuum_threshold='2000', autovacuum_vacuum_cost_delay='0', vacuum_index_cleanup='on', vacuum_truncate='false');
CREATE TABLE sample_namespace.records (
scope text NOT NULL COLLATE pg_catalog."C",
name text NOT NULL COLLATE pg_catalog."C",
value text NOT NULL
);
CREATE TABLE sample_namespace.wakeups (
number bigint DEFAULT nextval('sample_namespace.seq'::regclass) NOT NULL,
gate text COLLATE pg_catalog."C",
permits integer DEFAULT 0 NOT NULL
)
WITH (autovacuum_vacuum_scale_factor='0', autovacuum_vacuum_threshold='2000', autovacuum_vacuum_cost_delay='0', vacuum_index_cleanup='on', vacuum_truncate='false');
INSERT INTO sample_namespace.counts VALUES ('default', 'ordered', 'scheduled', 1, 0, 0);
INSERT INTO sample_namespace.counts VALUES ('default', 'steps', 'ready', 1, 0, 0);
INSERT INTO sample_namespace.counts VALUES ('default', 'echo', 'waiting', 1, 0, 0);
INSERT INTO sample_namespace.counts VALUES ('default', 'echo', 'scheduled', 1, 0, 0);
INSERT INTO sample_namespace.counts VALUES ('default', 'ordered', 'ready', 1, 0, 0);
INSERT INTO sample_namespace.counts VALUES ('default', 'early', 'ready', 2, 0, 0);
INSERT INTO sample_namespace.counts VALUES ('default', 'echo', 'ready', 1, 0, 0);
INSERT INTO sample_namespace.counts VALUES ('default', 'echo', 'cancelled', 1, 1, 0);
INSERT INTO sample_namespace.custom_ids VALUES ('completed');
INSERT INTO sample_namespace.custom_ids VALUES ('failed');
INSERT INTO sample_namespace.custom_ids VALUES ('retrying');
INSERT INTO sample_namespace.custom_ids VALUES ('waiting');
INSERT INTO sample_namespace.custom_ids VALUES ('scheduled');
INSERT INTO sample_namespace.custom_ids VALUES ('cancelled');
INSERT INTO sample_namespace.custom_ids VALUES ('sleeping');
INSERT INTO sample_namespace.custom_ids VALUES ('front');
INSERT INTO sample_namespace.custom_ids VALUES ('behind');
INSERT INTO sample_namespace.custom_ids VALUES ('running');
INSERT INTO sample_namespace.custom_ids VALUES ('parked');
INSERT INTO sample_namespace.custom_ids VALUES ('ready');
INSERT INTO sample_namespace.custom_ids VALUES ('keyed');
INSERT INTO sample_namespace.dedupe_keys VALUES ('a51cc9e6678c025a7aeebaca875f7cfe', 'keyed', NULL);
INSERT INTO sample_namespace.definitions VALUES ('bb219324425cb2943846a9b393ac66e0', '0.2.0', '{"type": ["busy_lane", "claim_result", "lead", "pass", "refusal", "task_rule"], "view": ["current_counts", "gates_with_parked_jobs", "oldest_followup", "stored", "unfolded"], "trigger": ["notify_workers ON moves", "notify_workers ON wakeups"], "function": ["absorb(live,jsonb,bigint)", "add_jobs(jsonb,bigint)", "add_missing_keys(text)", "add_plain_job(text,text,text,bigint,text,text,integer,text,bigint,bigint,bigint,bigint,bigint)", "after_busy_gate(bigint)", "after_key_expiry(bigint,text,text)", "after_lock_wait(bigint)", "any_locked(text[])", "applies(jsonb,jsonb)", "args_cost(text)", "as_pairs(jsonb)", "busy_lanes(text[])", "busy_queues(text[],jsonb,text,text)", "busy_queues_by_floors(text[],jsonb,text[])", "cancel(text)", "canonical(jsonb)", "check_line(text,bigint)", "check_room(text,bigint)", "check_send_name(text,text)", "check_unique(text[])", "check_values(jsonb,jsonb,jsonb)", "check_writable()", "checked_args(jsonb,text)", "checked_rules(text,text)", "claim(text,integer,interval)", "claim_ahead(claim_result,text,jsonb,jsonb,integer)", "claim_from_queue(claim_result,text,jsonb,integer)", "claim_slow(claim_result,text,jsonb,integer,double precision[],boolean)", "clear_ranks(text,bigint)", "clock()", "complete(text,text,jsonb)", "complete_plain(jsonb,jsonb,bigint)", "correct_rank(live,double precision,bigint)", "cost_gates_of(jsonb)", "cost_refusal(live,text,jsonb,bigint)", "count_new(moves[])", "count_parked(text,text)", "datetime_key(text)", "decimal_key(text)", "delete_job(live,bigint)", "delete_job_data(text[],bigint[])", "digest(text)", "drawn_now(double precision,bigint,bigint,bigint,bigint)", "drop_key_later(live,bigint)", "drop_keys(text[],text[])", "drop_row(text)", "effective_rule(text,jsonb)", "end_attempt(live,text,text,boolean,bigint)", "end_reservation(text,jsonb,bigint)", "enqueue(text,json,jsonb)", "enqueue(text,jsonb,jsonb)", "enqueue(text,text,jsonb)", "enter_state(live,text,bigint)", "entry_args(jsonb,bigint)", "entry_change(jsonb,bigint)", "entry_change_in(jsonb,bigint)", "entry_claims(jsonb,bigint)", "entry_dump_jobs(jsonb,bigint)", "entry_dump_rates(jsonb,bigint)", "entry_dump_records(jsonb,bigint)", "entry_enqueue_in(jsonb,bigint)", "entry_exchange(jsonb,bigint)", "entry_fold()", "entry_fold_for_reader(jsonb,bigint)", "entry_gate_use(jsonb,bigint)", "entry_gates(jsonb,bigint)", "entry_get(jsonb,bigint)", "entry_heartbeat(jsonb,bigint)", "entry_lookup(jsonb,bigint)", "entry_mark(jsonb,bigint)", "entry_now(jsonb,bigint)", "entry_page(jsonb,bigint)", "entry_records(jsonb,bigint)", "entry_restore(jsonb,bigint)", "entry_sample_ready(jsonb,bigint)", "entry_scopes_with(jsonb,bigint)", "entry_seal(jsonb,bigint)", "entry_sealed(jsonb,bigint)", "entry_settle_in(jsonb,bigint)", "entry_stats(jsonb,bigint)", "entry_sweep(jsonb,bigint)", "entry_workers(jsonb,bigint)", "fail(text,text,text,boolean)", "fair_line(bigint,integer,jsonb)", "fair_rule(jsonb)", "fill_request(claim_result,jsonb)", "fits_at(gates,jsonb,bigint)", "floor_of(text)", "fold_moves()", "gate_address(text)", "gate_counts(text)", "gate_key(jsonb,jsonb)", "gate_row(text)", "gate_start(text,bigint,text)", "gates_of(jsonb,jsonb,text[])", "has_cost(jsonb,jsonb)", "has_dead_front(text)", "has_one_snapshot()", "has_totals(text)", "hold_rules()", "ids_between(bigint,bigint,bigint)", "insert_row(live)", "is_finished(text)", "is_idle(gates,bigint)", "is_large(text)", "is_led(text,bigint,bigint,boolean)", "is_line(text)", "is_oversized(jsonb,text)", "is_shut(text,jsonb,bigint)", "job_from_template(jsonb,bigint)", "job_group_of(text,text,jsonb)", "job_keys(jsonb,jsonb,jsonb)", "jobs_as_json(text[],boolean)", "join_line(live,text,boolean)", "join_lines(live,boolean)", "join_ordered_gates(live)", "jsonb_or_string(text)", "kept_until(bigint,bigint)", "key_for(jsonb,jsonb)", "key_line(bigint,integer,jsonb)", "keys_of(jsonb,jsonb,jsonb,jsonb,jsonb)", "lane_of(text,text)", "large_args(text)", "later_reservations(jsonb,text)", "leads_kept(live,jsonb,jsonb)", "leave_ordered_gates(text,jsonb,boolean)", "leave_state(live)", "leaves_window_at(text,bigint,bigint)", "line_name(bigint,integer,jsonb)", "line_up(live)", "linked_ids(text,text)", "lock_all_gates()", "lock_contested(jsonb)", "lock_first_parked(text,bigint,integer,bigint,integer,bigint)", "lock_gates(text[],boolean)", "lock_gates_of(jsonb,jsonb,text[])", "lock_gates_of_jobs(tid[],integer)", "lock_held(jsonb)", "lock_job(text)", "lock_key(text)", "lock_rows(tid[])", "lock_unkeyed_gates(jsonb)", "lower_floor(text,bigint)", "lowest_ready_seq(text)", "manifest_of(text)", "max_of(text,jsonb)", "may_replace(live,jsonb)", "merge_into(live,live,jsonb,bigint)", "meta_is_stale()", "meta_parts(jsonb,jsonb)", "move_job(live,text,bigint)", "needs_locked_job(text)", "next_jobs(text,jsonb,double precision[],integer)", "next_work_at(bigint)", "note_busy_gate()", "note_fair_rule(text,text,text)", "note_shared_lock()", "notify_at_commit()", "notify_waiter(text)", "notify_waiters(jsonb,jsonb)", "notify_workers()", "once_if_equal(anyarray)", "open_gates(bigint,boolean)", "open_writers()", "ordered_gate_for(jsonb,text)", "ordered_gate_front(text)", "park_together(tid[],jsonb,bigint)", "pass_all_leads(lead[],bigint)", "pass_gate(text,jsonb,bigint)", "pass_leads(live,text[],integer,bigint)", "pass_locked_leader(text[],bigint)", "pass_together(tid[],jsonb,boolean,boolean,bigint)", "patch_job(live,jsonb,bigint)", "patch_jobs(jsonb,bigint)", "patch_ordered_gates(live,jsonb)", "paused_until(text,jsonb)", "pick(jsonb,text)", "pin_plans(regproc)", "plan_leads(tid[],jsonb,double precision[])", "plan_passes(tid[],jsonb,bigint)", "plan_turns(pass[])", "promote_due(bigint)", "prune(bigint)", "prune_floors(bigint,integer)", "prune_freed_keys(text[])", "prune_gates(bigint,integer)", "prune_jobs(bigint,integer)", "prune_ranks(bigint,integer)", "prune_time(live)", "put_records(jsonb,bigint)", "queue_start(text)", "raise_floor(text,bigint)", "raise_invalid(text,text[])", "rank_forgotten_at(bigint)", "rank_of(text)", "rank_row(text)", "read_absorber(text,bigint)", "read_arguments(jsonb,jsonb)", "read_cost(jsonb,text)", "ready_since(text,text)", "real_gate(text)", "recheck_gates(bigint)", "record_at(text,text)", "record_failure(live,text,text,boolean,bigint)", "record_number(text,text)", "record_passes(pass[],text[],boolean,double precision[],integer,bigint)", "refill_time(double precision,bigint,bigint)", "refilled_at(gates,double precision,jsonb)", "refuse(text,json)", "refuse_stale()", "release_gates(text[],text[],bigint)", "repeat_claims(claim_result)", "reservation(live,text,bigint)", "respelt(jsonb,jsonb,jsonb)", "restore_job(jsonb)", "restore_jobs(jsonb,bigint)", "restore_rate(jsonb)", "retime_buckets(text,text,bigint)", "rules_of(text,text[])", "save_job(live)", "save_rank(text,double precision,bigint)", "save_reservations(text,jsonb)", "send(text,text,jsonb,text)", "setting_of(text,jsonb)", "settle(jsonb,jsonb,jsonb,boolean,bigint)", "settle_job(jsonb,boolean,bigint)", "share_write_lock()", "shared_lock_key(text)", "shares_lock(text)", "shut_cost_gate(live,text[],jsonb[],text,bigint)", "shut_ordered_gate(text,jsonb)", "spec_field(text,text)", "spec_value(text,text)", "start_jobs(claim_result,text,tid[],jsonb)", "start_or_park(live,jsonb,bigint)", "store_job(live,jsonb,jsonb)", "store_needs(text,jsonb,jsonb)", "store_set(live,jsonb)", "stripped(text)", "take_turn(jsonb,text,double precision,bigint)", "task_names(jsonb)", "task_rules(jsonb)", "text_array(jsonb)", "to_time(bigint)", "try_change(jsonb,bigint)", "try_lock_job(text)", "unpark(live)", "use_floors()", "wait_for_gate(text[])", "wait_for_turn(live,jsonb)", "wake_at(text,bigint)", "wake_gate(text,bigint)", "wake_gates(text[],bigint)", "wake_gates_of_rule(text,bigint)", "wake_line(text,bigint,integer,bigint,integer,double precision,bigint)", "wake_next_in_lane(text,bigint,text,bigint)", "wake_reserving_job(text,bigint)", "wake_size(jsonb)", "wanted_lanes(text[],jsonb)", "why_unfit(jsonb,jsonb,bigint)", "with_amount(jsonb,text,jsonb)", "with_args(live,text)", "with_defaults(jsonb,jsonb)", "with_error(live,text,text,bigint)", "with_meta(jsonb,jsonb)", "write_refusal(integer[],boolean,boolean)"]}');
INSERT INTO sample_namespace.gates VALUES ('Ordered:task:ordered:', 0, NULL, 0, 0, 0, 0, NULL, 0, DEFAULT);
INSERT INTO sample_namespace.gates VALUES ('Concurrency:task:limited:', 1, NULL, 0, 0, 0, 0, NULL, 0, DEFAULT);
INSERT INTO sample_namespace.history VALUES (6, -7405519966032058566, 2, 1800000000000000, 1800000000000000, NULL, 1800000000000000, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0, 0, false, 'cancelled', 'cancelled', 'default', 'echo', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{"backoff":["fixed",600000000,null,0.0],"keep":null}', '{"word":"cancelled"}', NULL, NULL, 0);
INSERT INTO sample_namespace.history VALUES (1, -7405519966032058566, 3, 1800000000000000, 1800000000000000, 1800000000000000, 1800000000000000, NULL, NULL, NULL, 2, NULL, NULL, NULL, 0, 1, false, 'completed', 'completed', 'default', 'echo', NULL, '01a2cdba20a3b89e3e1dbd05ce4f:1', 'completed', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{"backoff":["fixed",600000000,null,0.0],"keep":null,"meta":{"kept":"yes"}}', '{"word":"é \"雪\" \u0000"}', NULL, '"é \"雪\" \u0000"', 0);
INSERT INTO sample_namespace.history VALUES (2, 7813855322414933651, 4, 1800000000000000, 1800000000000000, 1800000000000000, 1800000000000000, NULL, NULL, NULL, 2, NULL, NULL, NULL, 0, 1, false, 'failed', 'failed', 'default', 'early', NULL, '01a2cdba20a3b89e3e1dbd05ce4f:1', 'failed', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{"backoff":["fixed",600000000,null,0.0],"keep":null,"attempts":1}', '{"word":"failed"}', '[{"attempt":1,"at":1800000000000000,"type":"ValueError","message":"too early","traceback":"Traceback","started":1800000000000000}]', NULL, 0);
INSERT INTO sample_namespace.lease_owners VALUES ('01a2cdba20a3b89e3e1dbd05ce4f', 1, 1800000000000000, 1800000000000000, '{"host": "vm", "pid": 28924, "queues": null, "tasks": ["echo", "unique", "limited", "ordered", "early", "steps"], "cursors": [], "slots": 10, "since": 1800000000000000, "lease": 15000000, "limits": "d0e21bb41565d768859ee1cb5b412efc"}');
INSERT INTO sample_namespace.lease_owners VALUES ('fetch-gone', 1, 1800000000000000, 1800000060000000, NULL);
INSERT INTO sample_namespace.live VALUES (5, -7405519966032058566, 1, 1800000000000000, 1800000600000000, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0, 0, false, 'scheduled', 'scheduled', 'default', 'echo', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{"backoff":["fixed",600000000,null,0.0],"keep":null}', '{"word":"scheduled"}', NULL, NULL, 0);
INSERT INTO sample_namespace.live VALUES (8, -2262180476507121169, 1, 1800000000000000, 1800000600000000, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0, 0, false, 'front', 'scheduled', 'default', 'ordered', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, '[["Ordered:task:ordered:", false]]', '{"backoff":["fixed",600000000,null,0.0],"keep":null}', '{"word":"front"}', NULL, NULL, 0);
INSERT INTO sample_namespace.live VALUES (10, -2262180476507121169, 1, 1800000000000000, 1800000000000000, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, -1, 0, false, 'behind', 'ready', 'default', 'ordered', NULL, NULL, NULL, NULL, 'Ordered:task:ordered:', NULL, NULL, NULL, NULL, NULL, '[["Ordered:task:ordered:", false]]', '{"backoff":["fixed",600000000,null,0.0],"keep":null}', '{"word":"behind"}', NULL, NULL, 0);
INSERT INTO sample_namespace.live VALUES (4, -7405519966032058566, 2, 1800000000000000, 1800000000000000, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0, 0, false, 'waiting', 'waiting', 'default', 'echo', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{"backoff":["fixed",600000000,null,0.0],"keep":null,"awaits":true,"tied":null,"holes":"7895264e48ce"}', '{"word":"future_result:7895264e48ce:0"}', NULL, NULL, 0);
INSERT INTO sample_namespace.live VALUES (7, 821316758099547392, 4, 1800000000000000, 1800000600000000, 1800000000000000, NULL, NULL, NULL, NULL, 2, NULL, NULL, NULL, 0, 0, false, 'sleeping', 'scheduled', 'default', 'steps', NULL, '01a2cdba20a3b89e3e1dbd05ce4f:1', 'scheduled', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{"backoff":["fixed",600000000,null,0.0],"keep":null,"first_started_at":1800000000000000}', '{"word":"sleeping"}', NULL, NULL, 0);
INSERT INTO sample_namespace.live VALUES (3, 7813855322414933651, 5, 1800000000000000, 1800000600000000, 1800000000000000, NULL, NULL, NULL, NULL, 3, NULL, NULL, NULL, 0, 1, true, 'retrying', 'retrying', 'default', 'early', NULL, '01a2cdba20a3b89e3e1dbd05ce4f:1', 'retrying', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{"backoff":["fixed",600000000,null,0.0],"keep":null}', '{"word":"retrying"}', '[{"attempt":1,"at":1800000000000000,"type":"ValueError","message":"too early","traceback":"Traceback","started":1800000000000000}]', NULL, 0);
INSERT INTO sample_namespace.live VALUES (15, -8805055736111364552, 1, 1800000000000000, 1800000000000000, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0, 0, false, 'parked', 'ready', 'default', 'limited', NULL, NULL, NULL, NULL, 'Concurrency:task:limited:', NULL, NULL, NULL, NULL, NULL, NULL, '{"backoff":["fixed",600000000,null,0.0],"keep":null}', '{"word":"parked"}', NULL, NULL, 0);
INSERT INTO sample_namespace.live VALUES (16, 5432467961150424718, 1, 1800000000000000, 1800000000000000, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 5, 0, false, 'ready', 'ready', 'other', 'echo', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{"backoff":["fixed",600000000,null,0.0],"keep":null}', '{"word":"ready"}', NULL, NULL, 0);
INSERT INTO sample_namespace.live VALUES (17, 8223053024865652138, 1, 1800000000000000, 1800000000000000, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0, 0, false, 'keyed', 'ready', 'default', 'unique', NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'a51cc9e6678c025a7aeebaca875f7cfe', 'started', NULL, NULL, '{"backoff":["fixed",600000000,null,0.0],"keep":null}', '{"word":"keyed"}', NULL, NULL, 0);
INSERT INTO sample_namespace.meta VALUES (2, '0.2.0', NULL);
INSERT INTO sample_namespace.moves VALUES (1800000000000000, 2, 'default', 'early', 'ready', 'running', 0);
INSERT INTO sample_namespace.moves VALUES (1800000000000000, 1, 'default', 'echo', 'ready', 'running', 0);
INSERT INTO sample_namespace.moves VALUES (1800000000000000, 1, 'default', 'steps', 'ready', 'running', 0);
INSERT INTO sample_namespace.moves VALUES (1800000000000000, 1, 'default', 'echo', 'running', 'completed', 0);
INSERT INTO sample_namespace.moves VALUES (1800000000000000, 1, 'default', 'early', 'running', 'failed', 0);
INSERT INTO sample_namespace.moves VALUES (1800000000000000, 1, 'default', 'early', 'running', 'retrying', 0);
INSERT INTO sample_namespace.moves VALUES (1800000000000000, 1, 'default', 'steps', 'running', 'scheduled', 0);
INSERT INTO sample_namespace.moves VALUES (1800000000000000, 1, 'default', 'limited', NULL, 'ready', 0);
INSERT INTO sample_namespace.moves VALUES (1800000000000000, 1, 'default', 'limited', NULL, 'ready', 0);
INSERT INTO sample_namespace.moves VALUES (1800000000000000, 1, 'default', 'limited', 'ready', 'running', 0);
INSERT INTO sample_namespace.moves VALUES (1800000000000000, 1, 'other', 'echo', NULL, 'ready', 0);
INSERT INTO sample_namespace.moves VALUES (1800000000000000, 1, 'default', 'unique', NULL, 'ready', 0);
INSERT INTO sample_namespace.ordered_gate_jobs VALUES ('front', 'Ordered:task:ordered:', 9);
INSERT INTO sample_namespace.ordered_gate_jobs VALUES ('behind', 'Ordered:task:ordered:', 11);
INSERT INTO sample_namespace.payloads VALUES ('waiting', NULL, '["retrying"]');
INSERT INTO sample_namespace.progress VALUES (14, 2, '[40,"under way"]');
INSERT INTO sample_namespace.receipts VALUES ('2fe7b5cc-cd6b-fa4d-90b7-9513d4a5c57d', 1800000000000000, '{"absorbed" : []}');
INSERT INTO sample_namespace.receipts VALUES ('e18bae95-8154-8eb8-7d4d-707571bd7762', 1800000000000000, '{"absorbed" : []}');
INSERT INTO sample_namespace.receipts VALUES ('42886f34-ae2e-825e-e742-4f95119794ff', 1800000000000000, '{"absorbed" : []}');
INSERT INTO sample_namespace.receipts VALUES ('c1626f1f-da66-077b-b663-4aa301f9f659', 1800000000000000, '{"absorbed" : []}');
INSERT INTO sample_namespace.receipts VALUES ('53c6b7eb-0a23-6731-7b93-2314ccc56545', 1800000000000000, '{"absorbed" : []}');
INSERT INTO sample_namespace.receipts VALUES ('70c3f6b4-230a-d977-fd77-5f094463d668', 1800000000000000, '{"absorbed" : []}');
INSERT INTO sample_namespace.receipts VALUES ('6aa37899-e189-2a13-4ddf-d1277a28a7db', 1800000000000000, '{"absorbed" : []}');
INSERT INTO sample_namespace.receipts VALUES ('0275bb5a-3e27-a449-0d8f-41300e2a7837', 1800000000000000, '{"absorbed" : []}');
INSERT INTO sample_namespace.receipts VALUES ('7ffadb7f-4694-4ad5-4d0d-bbf223385306', 1800000000000000, '{"absorbed" : []}');
INSERT INTO sample_namespace.receipts VALUES ('b08d71c2-9ddb-824e-cf43-4ffdb43b1df2', 1800000000000000, '{"absorbed" : []}');
INSERT INTO sample_namespace.receipts VALUES ('711a4565-ef25-ee0d-cb38-428e23e2a566', 1800000000000000, '{"absorbed" : []}');
INSERT INTO sample_namespace.receipts VALUES ('114bb2b6-ac46-ea1d-2d51-7c28152be84c', 1800000000000000, '{"absorbed" : []}');
INSERT INTO sample_namespace.receipts VALUES ('e139104d-ec72-090d-13b3-23a1f8f53998', 1800000000000000, '{"absorbed" : []}');
INSERT INTO sample_namespace.receipts VALUES ('cb543257-698e-a3c3-b928-b2131cffb25c', 1800000000000000, '{"absorbed" : []}');
INSERT INTO sample_namespace.receipts VALUES ('eae8952b-9d88-c858-8399-3541e96a2126', 1800000000000000, '{"absorbed" : []}');
INSERT INTO sample_namespace.receipts VALUES ('c023477d-159c-63ff-3c77-ec8f374132e8', 1800000000000000, '{"absorbed" : []}');
INSERT INTO sample_namespace.receipts VALUES ('06c545a6-563f-8bc9-a1e5-028b446dcce6', 1800000000000000, '{"absorbed" : []}');
INSERT INTO sample_namespace.receipts VALUES ('b16ab702-28df-d0e5-a662-73db72522d83', 1800000000000000, '{"absorbed" : []}');
INSERT INTO sample_namespace.receipts VALUES ('12bbe745-baad-5b0e-fb04-880a53091398', 1800000000000000, '{"absorbed" : []}');
INSERT INTO sample_namespace.receipts VALUES ('b6035e99-95a6-1d01-7b0a-d767154c41d4', 1800000000000000, '{"absorbed" : []}');
INSERT INTO sample_namespace.receipts VALUES ('111daf4c-055e-a148-e99f-34b7107b2d70', 1800000000000000, '{"absorbed" : []}');
INSERT INTO sample_namespace.receipts VALUES ('132a29a6-4877-3f62-5295-18578cfafc12', 1800000000000000, '{"absorbed" : []}');
INSERT INTO sample_namespace.receipts VALUES ('3f4482e1-b10a-f26c-fe7a-564270e4d8b8', 1800000000000000, '{"absorbed" : []}');
INSERT INTO sample_namespace.receipts VALUES ('8e92a157-a75a-d893-4d43-f52e5a913c12', 1800000000000000, '{"absorbed" : []}');
INSERT INTO sample_namespace.receipts VALUES ('037322c4-e6bd-0cde-ee4b-8aa628b168dd', 1800000000000000, '{"absorbed" : []}');
INSERT INTO sample_namespace.receipts VALUES ('a166ede0-fc87-216a-896f-3e4700a333c9', 1800000000000000, '{"absorbed" : []}');
INSERT INTO sample_namespace.records VALUES ('agenda', '00001800003600000000 hourly', 'hourly');
INSERT INTO sample_namespace.records VALUES ('schedules', 'hourly', '[{"cron":null,"tz":"UTC","every":3600000000,"start":null,"times":null,"missed":"run","overlap":"allow","settings":{}},{"task":"echo","settings":{"backoff":["fixed",600000000,null,0.0],"keep":null},"parameters":["word"],"required":["word"],"defaults":{},"max_payload":8388608,"limits":[],"schedules":{}},"{\"word\":\"tick\"}","{\"timing\":\"[null,\\\"UTC\\\",3600000000,null]\",\"began\":1800000000000000,\"passed\":1800000000000000,\"ticks\":0,\"last_job\":null,\"spent\":{\"616d268d9c226b44e803\":0},\"ended_by\":null,\"name\":\"\",\"withdrawn\":null,\"grace\":0}"]');
INSERT INTO sample_namespace.records VALUES ('declared', 'd0e21bb41565d768859ee1cb5b412efc', '{"task:limited":{"max_size":null,"limits":[{"kind":"Concurrency","name":"Concurrency:task:limited:","per":[],"max":1,"period":null,"burst":null,"skip_failed":false}]},"task:ordered":{"max_size":null,"limits":[{"kind":"Ordered","name":"Ordered:task:ordered:","per":[],"max":1,"period":null,"burst":null,"skip_failed":false}]}}');
INSERT INTO sample_namespace.records VALUES ('limits', 'task:limited', '[{"name":"Concurrency:task:limited:","keyed":false,"per":[],"max":1,"period":null,"burst":null}]');
INSERT INTO sample_namespace.records VALUES ('limits', 'task:ordered', '[{"name":"Ordered:task:ordered:","keyed":false,"per":[],"max":1,"period":null,"burst":null,"kind":"ordered","skip_failed":false}]');
INSERT INTO sample_namespace.records VALUES ('tasks', 'early', '{"task":"early","settings":{"backoff":["fixed",600000000,null,0.0],"keep":null},"parameters":["word"],"required":["word"],"defaults":{},"max_payload":8388608,"limits":[],"schedules":{}}');
INSERT INTO sample_namespace.records VALUES ('tasks', 'echo', '{"task":"echo","settings":{"backoff":["fixed",600000000,null,0.0],"keep":null},"parameters":["word"],"required":["word"],"defaults":{},"max_payload":8388608,"limits":[],"schedules":{}}');
INSERT INTO sample_namespace.records VALUES ('tasks', 'limited', '{"task":"limited","settings":{"backoff":["fixed",600000000,null,0.0],"keep":null},"parameters":["word"],"required":["word"],"defaults":{},"max_payload":8388608,"limits":[{"kind":"Concurrency","name":"Concurrency:task:limited:","per":[],"max":1,"period":null,"burst":null,"skip_failed":false}],"schedules":{}}');
INSERT INTO sample_namespace.records VALUES ('tasks', 'ordered', '{"task":"ordered","settings":{"backoff":["fixed",600000000,null,0.0],"keep":null},"parameters":["word"],"required":["word"],"defaults":{},"max_payload":8388608,"limits":[{"kind":"Ordered","name":"Ordered:task:ordered:","per":[],"max":1,"period":null,"burst":null,"skip_failed":false}],"schedules":{}}');
INSERT INTO sample_namespace.records VALUES ('tasks', 'steps', '{"task":"steps","settings":{"backoff":["fixed",600000000,null,0.0],"keep":null},"parameters":["word"],"required":["word"],"defaults":{},"max_payload":8388608,"limits":[],"schedules":{}}');
INSERT INTO sample_namespace.records VALUES ('tasks', 'unique', '{"task":"unique","settings":{"backoff":["fixed",600000000,null,0.0],"keep":null,"dedupe":{"kind":"Unique","per":null,"key":null,"frees":"started","pause":null,"max_wait":null}},"parameters":["word"],"required":["word"],"defaults":{},"max_payload":8388608,"limits":[],"schedules":{}}');
INSERT INTO sample_namespace.records VALUES ('declared', 'edition', '01a2cdba20b85152536857e94c1a 01a2cdba20deac3bb376e42b1c66');
INSERT INTO sample_namespace.records VALUES ('job:retrying', 'dependant:waiting', 'result');
INSERT INTO sample_namespace.records VALUES ('job:waiting', 'need:retrying', 'result');
INSERT INTO sample_namespace.records VALUES ('job:sleeping', 'step:0:first', '{"kind":"step","state":"completed","order":1,"started_at":1800000000000000,"finished_at":1800000000000000} "step"');
INSERT INTO sample_namespace.records VALUES ('job:sleeping', 'step:0:nap', '{"kind":"sleep","state":"waiting","order":2,"started_at":1800000000000000} [1800000600000000,0]');
INSERT INTO sample_namespace.records VALUES ('history:reports', '01800000000000000 01a2cdba2138cf21f853f5a99f82', '{"early":[0,1,1,[0,0],[0,0,2]],"steps":[0,0,0,[0,0],[0,0,1]],"echo":[1,0,0,[0,0,1],[0,0,1]]}');
INSERT INTO sample_namespace.running VALUES (14, -8805055736111364552, 2, 1800000000000000, 1800000000000000, 1800000000000000, NULL, NULL, NULL, NULL, 2, NULL, NULL, NULL, 0, 1, false, 'running', 'running', 'default', 'limited', 'fetch-gone', 'fetch-gone:1', NULL, NULL, NULL, NULL, '{Concurrency:task:limited:}', NULL, NULL, NULL, NULL, '{"backoff":["fixed",600000000,null,0.0],"keep":null}', '{"word":"running"}', NULL, NULL, 0);
SELECT pg_catalog.setval('sample_namespace.seq', 17, true);
ALTER TABLE ONLY sample_namespace.bounded_queues
ADD CONSTRAINT bounded_queues_pkey PRIMARY KEY (queue);
ALTER TABLE ONLY sample_namespace.counts
ADD CONSTRAINT counts_pkey PRIMARY KEY (queue, task, state);
ALTER TABLE ONLY sample_namespace.custom_ids
ADD CONSTRAINT custom_ids_pkey PRIMARY KEY (id);
ALTER TABLE ONLY sample_namespace.dedupe_keys
ADD CONSTRAINT dedupe_keys_pkey PRIMARY KEY (key);
ALTER TABLE ONLY sample_namespace.definitions
ADD CONSTRAINT definitions_pkey PRIMARY KEY (digest);
ALTER TABLE ONLY sample_namespace.floor_notes
ADD CONSTRAINT floor_notes_pkey PRIMARY KEY (queue, seq, number);
ALTER TABLE ONLY sample_namespace.floors
ADD CONSTRAINT floors_pkey PRIMARY KEY (queue) WITH (deduplicate_items=off);
ALTER TABLE ONLY sample_namespace.gates
ADD CONSTRAINT gates_pkey PRIMARY KEY (name) WITH (deduplicate_items=off);
ALTER TABLE ONLY sample_namespace.history
ADD CONSTRAINT history_pkey PRIMARY KEY (id);
ALTER TABLE ONLY sample_namespace.leaders
ADD CONSTRAINT leaders_pkey PRIMARY KEY (line, seq);
ALTER TABLE ONLY sample_namespace.lease_owners
ADD CONSTRAINT lease_owners_pkey PRIMARY KEY (id) WITH (deduplicate_items=off);
ALTER TABLE ONLY sample_namespace.live
ADD CONSTRAINT live_pkey PRIMARY KEY (id);
ALTER TABLE ONLY sample_namespace.meta
ADD CONSTRAINT meta_pkey PRIMARY KEY (treadle_format);
ALTER TABLE ONLY sample_namespace.metric_buckets
ADD CONSTRAINT metric_buckets_pkey PRIMARY KEY (second, queue, state);
ALTER TABLE ONLY sample_namespace.openings
ADD CONSTRAINT openings_pkey PRIMARY KEY (at, gate);
ALTER TABLE ONLY sample_namespace.ordered_gate_jobs
ADD CONSTRAINT ordered_gate_jobs_pkey PRIMARY KEY (id, gate);
ALTER TABLE ONLY sample_namespace.payloads
ADD CONSTRAINT payloads_pkey PRIMARY KEY (id);
ALTER TABLE ONLY sample_namespace.progress
ADD CONSTRAINT progress_pkey PRIMARY KEY (seq);
ALTER TABLE ONLY sample_namespace.ranks
ADD CONSTRAINT ranks_pkey PRIMARY KEY (name) WITH (deduplicate_items=off);
ALTER TABLE ONLY sample_namespace.rate_starts
ADD CONSTRAINT rate_starts_pkey PRIMARY KEY (gate, number);
ALTER TABLE ONLY sample_namespace.receipts
ADD CONSTRAINT receipts_pkey PRIMARY KEY (id);
ALTER TABLE ONLY sample_namespace.rechecks
ADD CONSTRAINT rechecks_pkey PRIMARY KEY (number);
ALTER TABLE ONLY sample_namespace.records
ADD CONSTRAINT records_pkey PRIMARY KEY (scope, name);
ALTER TABLE ONLY sample_namespace.running
ADD CONSTRAINT running_pkey PRIMARY KEY (id);
ALTER TABLE ONLY sample_namespace.wakeups
ADD CONSTRAINT wakeups_pkey PRIMARY KEY (number);
CREATE INDEX awaited_id ON sample_namespace.awaited USING btree (id);
CREATE INDEX awaited_until ON sample_namespace.awaited USING btree (until);
CREATE INDEX dedupe_keys_spent ON sample_namespace.dedupe_keys USING btree (until) WHERE (until IS NOT NULL);
CREATE INDEX gates_idle ON sample_namespace.gates USING btree (idle_from);
CREATE INDEX history_followups ON sample_namespace.history USING btree (followup_since, seq) WHERE (followup_since IS NOT NULL);
CREATE INDEX history_listed ON sample_namespace.history USING btree (lane, state, seq);
CREATE INDEX history_prunable ON sample_namespace.history USING btree (prune_at) WHERE ((prune_at IS NOT NULL) AND (followup_since IS NULL));
CREATE INDEX live_due ON sample_namespace.live USING btree (run_at, seq) WHERE (state = ANY (ARRAY['scheduled'::text, 'retrying'::text]));
CREATE INDEX live_expiring ON sample_namespace.live USING btree (expires_at, seq) WHERE (expires_at IS NOT NULL);
CREATE INDEX live_followups ON sample_namespace.live USING btree (followup_since, seq) WHERE (followup_since IS NOT NULL);
CREATE INDEX live_leading ON sample_namespace.live USING btree (parked_on) WHERE ((parked_on IS NOT NULL) AND (woken_from IS NOT NULL));
CREATE INDEX live_listed ON sample_namespace.live USING btree (lane, state, seq) WHERE ((holder IS NULL) AND ((state <> 'ready'::text) OR (parked_on IS NOT NULL) OR (priority <> 0) OR (rank <> (0)::double precision)));
CREATE INDEX live_parked ON sample_namespace.live USING btree (parked_on, lane, priority, rank, seq) WHERE (parked_on IS NOT NULL);
CREATE INDEX live_queued ON sample_namespace.live USING btree (queue, priority, rank, seq) WHERE ((state = 'ready'::text) AND (parked_on IS NULL) AND (queue IS NOT NULL));
CREATE INDEX live_ranked ON sample_namespace.live USING btree (rank) WHERE (rank > (0)::double precision);
CREATE INDEX live_ready ON sample_namespace.live USING btree (task, lane, priority, rank, seq) WHERE ((state = 'ready'::text) AND (parked_on IS NULL) AND (task IS NOT NULL) AND (lane IS NOT NULL));
CREATE INDEX ordered_gate_jobs_order ON sample_namespace.ordered_gate_jobs USING btree (gate, place);
CREATE INDEX ranks_idle ON sample_namespace.ranks USING btree (forget_at) WHERE (forget_at IS NOT NULL);
CREATE INDEX receipts_age ON sample_namespace.receipts USING btree (at);
CREATE INDEX running_followups ON sample_namespace.running USING btree (followup_since, seq) WHERE (followup_since IS NOT NULL);
CREATE INDEX running_held ON sample_namespace.running USING btree (holder);
CREATE CONSTRAINT TRIGGER notify_workers AFTER INSERT ON sample_namespace.moves DEFERRABLE INITIALLY DEFERRED FOR EACH ROW WHEN ((new.state = ANY ('{ready,scheduled,retrying,waiting}'::text[]))) EXECUTE FUNCTION sample_namespace.notify_at_commit();
CREATE CONSTRAINT TRIGGER notify_workers AFTER INSERT ON sample_namespace.wakeups DEFERRABLE INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION sample_namespace.notify_at_commit();
