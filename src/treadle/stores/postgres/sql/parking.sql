-- Parking jobs at keyed gates as one set, for a held backlog of many keys. Like passes.sql, it does only what
-- `start_or_park` would do to the same jobs in turn, and needs the gates' locks.

-- A job, and the first of its gates that is shut.
CREATE TYPE treadle.refusal AS (
    turn integer,  -- the job's position in the set, from 1
    gate text,
    gate_address tid,
    due bigint  -- when to wake the gate, or NULL if that is planned already or is not a matter of time
);

-- Parks the first of these locked jobs, which are in order and unexpired, and returns how many. It stops before a job
-- that no keyed gate refuses, that has any other kind of rule or gate, or that would have to wake another.
CREATE FUNCTION treadle.park_together(jobs tid[], rules jsonb, now bigint) RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    has_overrides boolean := EXISTS (SELECT FROM treadle.records WHERE scope IN ('${OVERRIDES}', '${GATE_PAUSES}'));
    refusals treadle.refusal[];
    parked integer;
BEGIN
    WITH applied AS MATERIALIZED (  -- a gate that both a task and its queue name counts once
        SELECT DISTINCT ON (task, name) * FROM (
            SELECT *, row_number() OVER () AS position FROM treadle.task_rules(rules)
        ) AS listed ORDER BY task, name, position
    )
    SELECT array_agg(ROW(turn, gate, address, CASE WHEN opens_at IS NULL THEN due END)::treadle.refusal),
        coalesce(min(turn) FILTER (WHERE (is_simple AND keyed AND NOT is_unusual) IS NOT TRUE OR opens_at > due) - 1,
            cardinality(jobs))
    INTO refusals, parked
    FROM (
        SELECT array_position(jobs, ctid) AS turn, task, keys, ordered_gates IS NULL AND (woken_from IS NULL
            OR woken_from = ARRAY[treadle.key_line(lane, priority, keys)]) AS is_simple
        FROM treadle.live WHERE ctid = ANY (jobs)
    ) AS job LEFT JOIN LATERAL (
        SELECT * FROM (
            SELECT position, keyed, gate, address, (stored).opens_at,
                gate IS NULL OR kind NOT IN ('permit', 'window', 'bucket')
                    OR coalesce((rule ->> 'paused_until')::bigint > now, false) AS is_unusual,
                kind = 'permit' AND (stored).held >= (rule ->> 'max')::bigint AS is_full,
                CASE WHEN kind IN ('window', 'bucket') THEN treadle.fits_at(stored, rule, 1) END AS due
            FROM (
                SELECT position, keyed, kind, gate,
                    CASE WHEN has_overrides THEN treadle.effective_rule(gate, rule) ELSE rule END AS rule
                FROM applied, LATERAL (SELECT CASE WHEN NOT keyed THEN name
                    ELSE name || '#' || nullif(treadle.key_for(keys, rule), '${EXEMPT}') END AS gate OFFSET 0) AS named
                WHERE task = job.task OFFSET 0
            ) AS governing LEFT JOIN treadle.gate_row(gate) ON true OFFSET 0
        ) AS tried
        WHERE is_unusual OR is_full OR due > now ORDER BY is_unusual DESC, position LIMIT 1
    ) AS first_shut ON true;
    IF parked > 0 THEN
        WITH refused AS (SELECT * FROM unnest(refusals) WHERE turn <= parked), timed AS (
            UPDATE treadle.gates SET opens_at = due
            FROM (SELECT gate_address, min(due) AS due FROM refused WHERE due IS NOT NULL GROUP BY 1) AS each
            WHERE gates.ctid = gate_address RETURNING opens_at, name
        ), planned AS (
            INSERT INTO treadle.openings TABLE timed
        )
        UPDATE treadle.live SET parked_on = gate FROM refused WHERE live.ctid = jobs[turn];
    END IF;
    RETURN parked;
END $$;
