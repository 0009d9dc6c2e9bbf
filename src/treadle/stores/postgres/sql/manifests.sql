-- From a task's name, arguments and options to a group for `add_jobs`, for callers with no Python. This repeats the
-- logic of tasks/manifest.py, tasks/settings.py, limits/keys.py and limits/costs.py.
-- tests/stores/postgres/test_sql_interface.py checks that they agree.

-- Raises an error for a caller's bad input. `message` is a format() string.
CREATE FUNCTION treadle.raise_invalid(message text, VARIADIC parts text[] DEFAULT '{}')
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    RAISE invalid_parameter_value USING MESSAGE = format(message, VARIADIC parts);
END $$;

-- Returns a name without the spaces around it, as Python's `str.strip` does. In SQL_ASCII a character is a byte, so
-- only ASCII's spaces can be told.
CREATE FUNCTION treadle.stripped(name text) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT btrim(name, E' \t\n\x0b\f\r\x1c\x1d\x1e\x1f' || CASE getdatabaseencoding() WHEN 'UTF8' THEN convert_from(
        decode('c285c2a0e19a80e28080e28081e28082e28083e28084e28085e28086e28087e28088e28089e2808ae280a8e280a9e280af'
            'e2819fe38080', 'hex'), 'UTF8') ELSE '' END)
$$;

-- Returns a record's value as JSON, or NULL if there is no such record.
CREATE FUNCTION treadle.record_at(in_scope text, at_name text) RETURNS jsonb LANGUAGE sql STABLE AS $$
    SELECT value::jsonb FROM treadle.records WHERE scope = in_scope AND name = at_name
$$;

-- Returns a task's stored manifest. An unknown task is an error.
CREATE FUNCTION treadle.manifest_of(task text) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    manifest jsonb := treadle.record_at('${TASKS}', task);
BEGIN
    IF manifest IS NULL THEN
        PERFORM treadle.raise_invalid(
            'There is no task %L. A worker declares its tasks when it starts. These are known: %s.',
            task, (SELECT coalesce(string_agg(name, ', '), 'none')
                FROM (SELECT name FROM treadle.records WHERE scope = '${TASKS}' ORDER BY name LIMIT 50) AS known));
    END IF;
    RETURN manifest;
END $$;

-- Checks one option, and returns it as it is stored, with times in microseconds.
CREATE FUNCTION treadle.setting_of(name text, value jsonb) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    kind text := jsonb_typeof(value);
    word text := CASE kind WHEN 'string' THEN treadle.stripped(value #>> '{}') END;
    number numeric := CASE kind WHEN 'number' THEN value #>> '{}' END;
    expected text;
BEGIN
    CASE
    WHEN kind = 'null' AND name IN ('timeout', 'expires', 'keep', 'keep_failed', 'correlation_id', 'trace_id') THEN
        RETURN value;
    WHEN name IN ('id', 'queue', 'correlation_id', 'trace_id') THEN
        IF length(word) BETWEEN 1 AND ${LONGEST_NAME} AND word !~ '[\x01-\x1f\x7f-\x9f]'
            AND (name <> 'id' OR word = value #>> '{}') THEN
            RETURN to_jsonb(word);
        END IF;
        expected := 'a string of 1 to ${LONGEST_NAME} characters, with no control character and no space at either end';
    WHEN name IN ('priority', 'attempts') THEN
        IF number = trunc(number) AND number BETWEEN (CASE name WHEN 'attempts' THEN 1 ELSE -2147483648 END)
            AND 2147483647 THEN
            RETURN to_jsonb(number::integer);
        END IF;
        expected := CASE name WHEN 'attempts' THEN 'a whole number of 1 or more' ELSE 'a whole number of 32 bits' END;
    WHEN name IN ('delay', 'timeout', 'expires', 'keep', 'keep_failed') THEN
        IF number BETWEEN (CASE WHEN name IN ('timeout', 'expires') THEN 1e-6 ELSE 0 END) AND ${LONGEST_SECONDS} THEN
            RETURN to_jsonb((number * 1e6)::bigint);
        END IF;
        expected := 'a positive number of seconds, up to 100 years';
    WHEN name = 'at' THEN
        IF word ~* '\d:\d\d.*(z|[+-]\d\d(:?\d\d)?)$' THEN
            IF word::timestamptz < '${LATEST_YEAR}-01-01Z' THEN
                RETURN to_jsonb(greatest(0, (extract(epoch FROM word::timestamptz) * 1e6)::bigint));
            END IF;
        END IF;
        expected := 'a time with its offset, before the year ${LATEST_YEAR}';
    WHEN name = 'archive' THEN
        IF kind = 'boolean' THEN
            RETURN value;
        END IF;
        expected := 'true or false';
    WHEN name = 'meta' THEN
        IF kind = 'object' AND NOT value @? 'strict $.* ? (@.type() != "string")' THEN
            IF (SELECT coalesce(sum(length(key) + length(text)), 0) FROM jsonb_each_text(value) AS pairs (key, text))
                <= ${LARGEST_META} THEN
                RETURN value;
            END IF;
        END IF;
        expected := 'an object of strings, of at most ${LARGEST_META} characters in all its keys and values';
    ELSE
        PERFORM treadle.raise_invalid('There is no option %L. The options are id, queue, priority, delay, at, '
            'attempts, timeout, expires, keep, keep_failed, archive, correlation_id, trace_id and meta.', name);
    END CASE;
    PERFORM treadle.raise_invalid('The option %s must be %s, not %s.', name, expected, left(value::text, 80));
END $$;

-- Returns whether JSON takes more than a task's max_payload. Python writes no spaces between values, and jsonb does, so
-- those are not counted.
CREATE FUNCTION treadle.is_oversized(manifest jsonb, value text) RETURNS boolean LANGUAGE plpgsql IMMUTABLE AS $$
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

-- Parses the arguments, and checks their size, depth and names. Only a worker can check their types.
CREATE FUNCTION treadle.checked_args(manifest jsonb, args text) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    task text := manifest ->> 'task';
    given jsonb;
    name text;
BEGIN
    IF treadle.is_oversized(manifest, args) THEN
        PERFORM treadle.raise_invalid('The arguments of %s() take more than max_payload, which is %s bytes.',
            task, manifest ->> 'max_payload');
    END IF;
    given := args;
    IF jsonb_typeof(given) IS DISTINCT FROM 'object' THEN
        PERFORM treadle.raise_invalid('The arguments of %s() must be a JSON object, by parameter name.', task);
    ELSIF given @? 'strict $.**{${TOO_DEEP}} ? (@.type() == "array" || @.type() == "object")' THEN
        PERFORM treadle.raise_invalid('The arguments of %s() are nested more than ${MAX_DEPTH} levels deep.', task);
    END IF;
    FOR name IN SELECT jsonb_object_keys(given - treadle.text_array(manifest -> 'parameters')) LOOP
        PERFORM treadle.raise_invalid('%s() has no parameter %L. It takes %s.', task, name, manifest ->> 'parameters');
    END LOOP;
    FOREACH name IN ARRAY treadle.text_array(manifest -> 'required') LOOP
        IF NOT given ? name THEN
            PERFORM treadle.raise_invalid('%s() is missing %L.', task, name);
        END IF;
    END LOOP;
    RETURN given;
END $$;

-- Returns JSON text in which the order of an object's keys and the spelling of a number make no difference.
CREATE FUNCTION treadle.canonical(value jsonb) RETURNS text LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    CASE jsonb_typeof(value)
    WHEN 'object' THEN
        RETURN '{' || (
            SELECT coalesce(string_agg(to_json(name) || ':' || treadle.canonical(part), ','
                ORDER BY name COLLATE "C"), '')
            FROM jsonb_each(value) AS parts (name, part)) || '}';
    WHEN 'array' THEN
        RETURN '[' || (
            SELECT coalesce(string_agg(treadle.canonical(part), ',' ORDER BY place), '')
            FROM jsonb_array_elements(value) WITH ORDINALITY AS parts (part, place)) || ']';
    WHEN 'number' THEN
        RETURN trim_scale(value::numeric);
    ELSE
        RETURN coalesce(value::text, 'null');
    END CASE;
END $$;

-- Hashes the text of a key.
CREATE FUNCTION treadle.digest(plain text) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT left(encode(sha256(convert_to(plain, 'UTF8')), 'hex'), ${DIGEST_LENGTH})
$$;

-- Returns the value at a path in a job's arguments and meta, or JSON null where the path leads nowhere.
CREATE FUNCTION treadle.pick(given jsonb, path text) RETURNS jsonb LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    step text;
BEGIN
    FOREACH step IN ARRAY CASE WHEN path ^@ '@' THEN ARRAY[path] ELSE string_to_array(path, '.') END LOOP
        given := given -> step;
    END LOOP;
    RETURN coalesce(given, 'null');
END $$;

-- Refuses arguments in which one of the `per` paths leads nowhere. A null on the way is the path's value.
CREATE FUNCTION treadle.check_values(manifest jsonb, given jsonb, per jsonb) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    path text;
    steps text[];
    value jsonb;
BEGIN
    FOREACH path IN ARRAY treadle.text_array(per) LOOP
        CONTINUE WHEN path ^@ '@';
        steps := string_to_array(path, '.');
        value := given -> steps[1];
        IF value IS NULL AND (cardinality(steps) > 1 OR manifest -> 'factory_defaults' ? path) THEN
            PERFORM treadle.raise_invalid('%s() has a key per %L, but %L was left out, and its default is not stored. '
                'Pass a value there, or null.', manifest ->> 'task', path, steps[1]);
        END IF;
        FOR n IN 2 .. cardinality(steps) LOOP
            EXIT WHEN value = 'null';
            value := value -> steps[n];
            IF value IS NULL THEN
                PERFORM treadle.raise_invalid('%s() has a key per %L, but %L has no %L. Pass a value there, or null.',
                    manifest ->> 'task', path, array_to_string(steps[:n - 1], '.'), steps[n]);
            END IF;
        END LOOP;
    END LOOP;
END $$;

-- Returns the arguments in `given`, with the manifest's defaults for the parameters and fields that are left out.
CREATE FUNCTION treadle.with_defaults(manifest jsonb, given jsonb) RETURNS jsonb LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    steps text[];
    plain text;
BEGIN
    FOR steps, plain IN  -- a value before its fields
        SELECT string_to_array(key, '.'), value FROM jsonb_each_text(manifest -> 'defaults') ORDER BY length(key)
    LOOP
        IF jsonb_typeof(given #> steps[:cardinality(steps) - 1]) = 'object' AND given #> steps IS NULL THEN
            given := jsonb_set(given, steps, treadle.jsonb_or_string(plain));
        END IF;
    END LOOP;
    RETURN given;
END $$;

-- Returns a job's arguments as keys are made from them: with their defaults, and equal values spelt alike.
CREATE FUNCTION treadle.read_arguments(manifest jsonb, given jsonb) RETURNS jsonb LANGUAGE sql STABLE AS $$
    SELECT treadle.respelt(treadle.with_defaults(manifest, given), manifest -> 'key_types', '0')
$$;

-- Returns a job's arguments together with its meta, each entry under its path.
CREATE FUNCTION treadle.with_meta(given jsonb, meta jsonb) RETURNS jsonb LANGUAGE sql IMMUTABLE AS $$
    SELECT given || coalesce(jsonb_object_agg('@' || key, value), '{}')
    FROM jsonb_each(CASE jsonb_typeof(meta) WHEN 'object' THEN meta END)
$$;

-- Returns whether a task has the parameter at the start of each path. A Meta needs none.
CREATE FUNCTION treadle.applies(manifest jsonb, per jsonb) RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT manifest -> 'parameters' ?& ARRAY(
        SELECT split_part(path, '.', 1) FROM jsonb_array_elements_text(per) AS path WHERE NOT path ^@ '@')
$$;

-- Returns whether a rule takes a cost from a task's arguments.
CREATE FUNCTION treadle.has_cost(manifest jsonb, rule jsonb) RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT rule ? 'cost' AND treadle.applies(manifest, (rule -> 'per') || (rule -> 'cost'))
$$;

-- Returns a job's key for a rule that is `per` these paths, or NULL if there are none.
CREATE FUNCTION treadle.gate_key(given jsonb, per jsonb) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    key text;
BEGIN
    SELECT string_agg(treadle.canonical(treadle.pick(given, path)), ',' ORDER BY place) INTO key
    FROM jsonb_array_elements_text(per) WITH ORDINALITY AS each (path, place);
    RETURN CASE WHEN key COLLATE "C" !~ '^[ -~]{0,${LONGEST_READABLE_KEY}}$' THEN treadle.digest(key) ELSE key END;
END $$;

-- Returns the cost at a path, or NULL unless that is a whole number in range.
CREATE FUNCTION treadle.read_cost(given jsonb, path text) RETURNS integer LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    value jsonb := treadle.pick(given, path);
    cost numeric := CASE jsonb_typeof(value) WHEN 'number' THEN value #>> '{}' END;
BEGIN
    RETURN CASE WHEN cost = trunc(cost) AND cost BETWEEN 0 AND ${LARGEST_COST} THEN cost END;
END $$;

-- Returns why a job's cost could never pass a gate of the rule whose max is `most`, or NULL if it could.
CREATE FUNCTION treadle.why_unfit(rule jsonb, given jsonb, most bigint) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    cost integer := treadle.read_cost(given, rule ->> 'cost');
BEGIN
    most := coalesce((rule ->> 'burst')::bigint, most);
    RETURN CASE
        WHEN cost IS NULL THEN format('its cost, %L, must be a whole number from 0 to ${LARGEST_COST}, not %s',
            rule ->> 'cost', left(treadle.canonical(treadle.pick(given, rule ->> 'cost')), 80))
        WHEN cost > most THEN format('its cost, %L, is %s, and the limit %s never allows more than %s',
            rule ->> 'cost', cost, rule ->> 'name', most) END;
END $$;

-- Returns {"keys": {name: key}, "ordered_gates": {gate: skip_failed}} for a job whose arguments and meta are `given`.
-- `rules` are a manifest's limits, or those of LIMITS records.
CREATE FUNCTION treadle.job_keys(manifest jsonb, given jsonb, rules jsonb) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    rule jsonb;
    name text;
    key text;
    keys jsonb := '{}';
    ordered_gates jsonb := '{}';
BEGIN
    FOR rule IN SELECT jsonb_array_elements(rules) LOOP
        name := rule ->> 'name';
        key := treadle.gate_key(given, rule -> 'per');
        IF NOT treadle.applies(manifest, rule -> 'per') THEN
            keys := keys || jsonb_build_object(name, CASE lower(rule ->> 'kind')
                WHEN 'fair' THEN treadle.gate_key('{}', rule -> 'per') ELSE '${EXEMPT}' END);
        ELSIF lower(rule ->> 'kind') = 'ordered' THEN
            ordered_gates := ordered_gates
                || jsonb_build_object(concat_ws('#', name, key), coalesce(rule -> 'skip_failed', 'false'));
        ELSIF key IS NOT NULL OR rule -> 'keyed' = 'true' THEN
            keys := keys || jsonb_build_object(name, coalesce(key, '${EXEMPT}'));
        END IF;
        IF treadle.has_cost(manifest, rule) THEN
            keys := keys || jsonb_strip_nulls(
                jsonb_build_object('${COST_PREFIX}' || name, treadle.read_cost(given, rule ->> 'cost')::text));
        ELSIF rule ? 'cost' THEN
            keys := jsonb_build_object('${COST_PREFIX}' || name, '0') || keys;
        END IF;
    END LOOP;
    RETURN jsonb_build_object('keys', keys, 'ordered_gates', ordered_gates);
END $$;

-- Returns an object as a list of [name, value], or NULL if it is empty.
CREATE FUNCTION treadle.as_pairs(object jsonb) RETURNS jsonb LANGUAGE sql IMMUTABLE AS $$
    SELECT jsonb_agg(jsonb_build_array(name, value)) FROM jsonb_each(object) AS each (name, value)
$$;

-- Returns what `apart_by_meta` in limits/dedupe.py adds to a debounced call's key.
CREATE FUNCTION treadle.meta_parts(limits jsonb, with_meta jsonb) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    RETURN (
        SELECT coalesce(string_agg(' ' || part, '' ORDER BY part COLLATE "C"), '') FROM (
            SELECT DISTINCT treadle.digest(treadle.canonical(jsonb_build_array(path, with_meta -> path))) AS part
            FROM jsonb_array_elements(limits) AS each, jsonb_array_elements_text(each -> 'per') AS path
            WHERE path ^@ '@' AND with_meta ? path
        ) AS parts
    );
END $$;

-- Returns the "dedupe", "keys" and "ordered_gates" of a group, made from the arguments in `given` and from `meta`.
CREATE FUNCTION treadle.keys_of(manifest jsonb, given jsonb, meta jsonb, dedupe jsonb, limits jsonb)
RETURNS jsonb LANGUAGE plpgsql AS $$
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
    given := treadle.read_arguments(manifest, given);
    with_meta := treadle.with_meta(given, meta);
    FOR rule IN SELECT jsonb_array_elements(limits) LOOP
        CONTINUE WHEN NOT treadle.applies(manifest, rule -> 'per');
        PERFORM treadle.check_values(manifest, given, rule -> 'per');
        CONTINUE WHEN NOT treadle.has_cost(manifest, rule);
        PERFORM treadle.check_values(manifest, given, jsonb_build_array(rule -> 'cost'));
        -- Only a limit that has a name can have its max overridden.
        why := treadle.why_unfit(rule, given, CASE split_part(rule ->> 'name', ':', 2)
            WHEN 'name' THEN ${LARGEST_COST} ELSE (rule ->> 'max')::bigint END);
        IF why IS NOT NULL THEN
            PERFORM treadle.raise_invalid('This call of %s() could never start: %s.', manifest ->> 'task', why);
        END IF;
    END LOOP;
    gates := treadle.job_keys(manifest, with_meta, limits);
    IF dedupe ->> 'key' IS NOT NULL THEN
        given := dedupe -> 'key';
    ELSIF dedupe ->> 'per' IS NOT NULL THEN
        PERFORM treadle.check_values(manifest, given, dedupe -> 'per');
        FOR entry IN SELECT substr(path, 2) FROM jsonb_array_elements_text(dedupe -> 'per') AS path
            WHERE path ^@ '@' AND NOT with_meta ? path
        LOOP
            PERFORM treadle.raise_invalid('%s() is deduped per Meta(%L), but this call''s meta has no %L.',
                manifest ->> 'task', entry, entry);
        END LOOP;
        given := (SELECT coalesce(jsonb_object_agg(path, treadle.pick(with_meta, path)), '{}')
            FROM jsonb_array_elements_text(dedupe -> 'per') AS path);
    END IF;
    RETURN jsonb_build_object(
        'keys', treadle.as_pairs(gates -> 'keys'), 'ordered_gates', treadle.as_pairs(gates -> 'ordered_gates'),
        'dedupe', CASE WHEN dedupe ? 'kind' THEN jsonb_build_object(
            'key', treadle.digest(treadle.canonical(jsonb_build_array(
                coalesce(manifest -> 'aliases' -> 0, manifest -> 'task'), dedupe -> 'kind', given)))
                || CASE WHEN dedupe ->> 'pause' IS NULL THEN '' ELSE treadle.meta_parts(limits, with_meta) END,
            'frees', dedupe -> 'frees', 'replace', dedupe ->> 'pause' IS NOT NULL,
            'max_wait', dedupe -> 'max_wait') END);
END $$;

-- Returns the group for one job: its task's declared settings, overridden by `options`, with its queue's rules.
CREATE FUNCTION treadle.job_group_of(task text, args text, options jsonb) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    manifest jsonb := treadle.manifest_of(task);
    given jsonb := treadle.checked_args(manifest, args);
    settings jsonb := manifest -> 'settings';
    rules jsonb;
    keep jsonb;
    dedupe jsonb := settings -> 'dedupe';
BEGIN
    IF jsonb_typeof(options) <> 'object' OR options ?& '{delay, at}' THEN
        PERFORM treadle.raise_invalid('The options must be a JSON object, with at most one of delay and at.');
    END IF;
    settings := jsonb_build_object('queue', '${DEFAULT_QUEUE}', 'priority', 0, 'delay', 0) || settings || (
        SELECT coalesce(jsonb_object_agg(key, treadle.setting_of(key, value)), '{}') FROM jsonb_each(options));
    rules := treadle.record_at('${QUEUES}', settings ->> 'queue');
    keep := coalesce(settings -> 'keep', '${DEFAULT_KEEP}');
    RETURN jsonb_strip_nulls(jsonb_build_object(
        -- A random id has the form that `new_id` in model/names.py gives it.
        'ids', ARRAY[coalesce(settings ->> 'id',
            lpad(to_hex(treadle.clock() / 1000), 12, '0') || left(treadle.digest(gen_random_uuid()::text), 16))],
        'custom_id', CASE WHEN settings ? 'id' THEN true END,
        'args', ARRAY[args], 'task', task, 'queue', settings -> 'queue', 'priority', settings -> 'priority',
        'delay', least(greatest((settings ->> 'delay')::bigint, (dedupe ->> 'pause')::bigint),
            (dedupe ->> 'max_wait')::bigint),
        'at', settings -> 'at', 'expires', settings -> 'expires',
        'spec', (settings - '{id, queue, priority, delay, at, expires, dedupe, inherit}'::text[])::text,
        'keep', ARRAY[CASE WHEN settings -> 'archive' = 'true' THEN NULL ELSE keep END, keep,
            settings -> 'keep_failed'],
        'has_followup', settings ->> 'on_failure' IS NOT NULL, 'max_size', rules -> 'max_size'
    ) || treadle.keys_of(manifest, given, settings -> 'meta', dedupe,
        (manifest -> 'limits') || coalesce(rules -> 'limits', '[]')));
END $$;
