-- Reading the rules of limits from their records.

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
