-- One spelling in keys for equal datetimes, and for equal Decimals. This repeats limits/equal_values.py.

-- Returns the one spelling of a number, or NULL if the text is no number.
CREATE FUNCTION treadle.decimal_key(plain text) RETURNS text LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    parts text[] := regexp_match(plain COLLATE "C", $pattern$^${DECIMAL_PATTERN}\Z$pattern$);
    digits text := concat(parts[2], parts[3]);
    exponent bigint := coalesce(parts[4]::bigint, 0) + length(parts[2]) - length(rtrim(digits, '0'));
    number text := concat(parts[1], btrim(digits, '0'), 'E', exponent);
BEGIN
    IF btrim(digits, '0') = '' THEN
        RETURN CASE WHEN digits <> '' THEN '0' END;
    ELSIF abs(exponent) > ${LONGEST_PLAIN_DECIMAL} THEN
        RETURN number;
    END IF;
    RETURN number::numeric;
END $$;

-- Returns the one spelling of a time in ISO 8601, or of a Unix time. That is NULL if the text is neither.
CREATE FUNCTION treadle.datetime_key(plain text) RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    parts text[] := regexp_match(plain COLLATE "C", $pattern$^${DATETIME_PATTERN}\Z$pattern$);
    digits text := treadle.decimal_key(plain);
    moment timestamp := 'epoch';
    micros numeric;
BEGIN
    IF parts IS NOT NULL THEN
        -- This adds the fields up, since `make_date` would raise an error for a day that does not exist.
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
            digits::numeric * CASE WHEN abs(digits::numeric) > ${LARGEST_UNIX_SECONDS} THEN 1e3 ELSE 1e6 END);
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
END $$;

-- Returns JSON with one spelling for each value that a manifest's `key_types` point to. `kind` is what they say of it.
CREATE FUNCTION treadle.respelt(value jsonb, types jsonb, kind jsonb) RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
DECLARE
    entry jsonb := CASE jsonb_typeof(kind) WHEN 'number' THEN types -> kind::integer END;
BEGIN
    IF jsonb_typeof(kind) = 'string' AND jsonb_typeof(value) IN ('string', 'number') THEN
        RETURN coalesce(to_jsonb(CASE kind WHEN '"datetime"' THEN treadle.datetime_key(value #>> '{}')
            ELSE treadle.decimal_key(value #>> '{}') END), value);
    ELSIF entry IS NOT NULL AND jsonb_typeof(value) = 'object' THEN
        RETURN (
            SELECT coalesce(jsonb_object_agg(name,
                treadle.respelt(part, types, coalesce(entry -> name, entry -> '*'))), '{}')
            FROM jsonb_each(value) AS parts (name, part));
    ELSIF entry IS NOT NULL AND jsonb_typeof(value) = 'array' THEN
        RETURN (
            SELECT coalesce(jsonb_agg(item
                ORDER BY CASE WHEN entry ? '*set' THEN treadle.canonical(item) END COLLATE "C", place), '[]')
            FROM jsonb_array_elements(value) WITH ORDINALITY AS parts (part, place),
                treadle.respelt(part, types, coalesce(entry -> (place - 1)::text, entry -> '*')) AS item);
    END IF;
    RETURN value;
END $$;
