-- Gates, the jobs parked on them, and ordered gates.

-- name: load_gates
-- JSON would lose digits of a fraction, so that is left to `drawn_tokens`.
SELECT json_group_object(name, json_array(
    held, parked, opens_at, idle_at, starts, iif(drawn = CAST(drawn AS INTEGER), CAST(drawn AS INTEGER), NULL), drawn_at,
    reservations
)) FROM json_each(?) AS wanted CROSS JOIN ns_gates ON name = wanted.value

-- name: drawn_tokens
SELECT name, drawn FROM json_each(?) AS wanted CROSS JOIN ns_gates ON name = wanted.value

-- name: save_gates
-- Each row is a name and the fields of `GateState`.
INSERT OR REPLACE INTO ns_gates SELECT *, column5 FROM (<rows>)

-- name: save_permits
-- For gates that have nothing but permits out.
INSERT OR REPLACE INTO ns_gates SELECT *, 0, NULL, 0, 0, 0, 0, NULL, 0 FROM (<rows>)

-- name: save_rates
-- For stored gates of which only these columns have changed, and `idle_at` has not fallen. It writes no index.
INSERT OR FAIL INTO ns_gates (name, idle_at, starts, drawn, drawn_at, held, parked) SELECT *, 0, 0 FROM (<rows>) WHERE true
ON CONFLICT DO UPDATE SET
    idle_at = excluded.idle_at, starts = excluded.starts, drawn = excluded.drawn, drawn_at = excluded.drawn_at

-- name: delete_gates_of_one_permit
DELETE FROM ns_gates WHERE name IN (SELECT value FROM json_each(?))
    AND held = 1 AND parked = 0 AND idle_at = 0 AND reservations IS NULL

-- name: count_unparked
-- A gate that this leaves unused goes at the next sweep.
UPDATE OR FAIL ns_gates SET parked = parked - 1, opens_at = CASE WHEN parked > 1 THEN opens_at END
WHERE name IN (SELECT value FROM json_each(?))

-- name: delete_gates
DELETE FROM ns_gates WHERE name IN (SELECT value FROM json_each(?))

-- name: due_gates
SELECT name FROM ns_gates INDEXED BY ns_opening WHERE opens_at <= ? ORDER BY opens_at LIMIT ?

-- name: reopen_gates
UPDATE ns_gates SET opens_at = ? WHERE parked > 0

-- name: governed
-- The gate of this name, or every gate of the keyed rule of this name. '$' is the character after '#'.
name >= ?1 AND name < ?1 || '$' AND (name = ?1 OR name >= ?1 || '#')

-- name: reopen_governed_gates
UPDATE ns_gates SET opens_at = ?2 WHERE {governed} AND parked > 0

-- name: drawn_buckets
SELECT name FROM ns_gates WHERE {governed} AND drawn > 0 AND idle_at > ?2

-- name: has_overrides
SELECT EXISTS (SELECT 1 FROM ns_records WHERE scope IN ('${OVERRIDES}', '${GATE_PAUSES}'))

-- name: overrides_named
SELECT json_group_array(json_array(scope, name, record.value)) FROM json_each(?) AS wanted
CROSS JOIN ns_records AS record ON scope IN ('${OVERRIDES}', '${GATE_PAUSES}') AND name = wanted.value

-- name: limits_named
SELECT json_group_object(name, record.value) FROM json_each(?) AS wanted
CROSS JOIN ns_records AS record ON scope = '${LIMITS}' AND name = wanted.value

-- name: limit_records
SELECT value FROM ns_records WHERE scope = '${LIMITS}'

-- name: park
-- Each row has the fields of `Parking`.
UPDATE OR FAIL ns_jobs SET
    parked_on = column2, woken_from = column3, line = iif(column4, line, NULL), fair_line = iif(column5, fair_line, NULL),
    direct = NULL
FROM (<rows>) WHERE seq = column1

-- name: park_in_place
-- Each row is a job that keeps all but its `woken_from`, and its gate. This spares it the indexes of what it keeps.
UPDATE OR FAIL ns_jobs SET parked_on = column2, woken_from = NULL FROM (<rows>) WHERE seq = column1

-- name: park_for_keys
UPDATE ns_jobs SET
    parked_on = '${NEEDS_KEYS}', woken_from = NULL, followup_since = coalesce(followup_since, ?), version = version + 1,
    line = NULL, fair_line = NULL, direct = NULL
WHERE seq IN (SELECT value FROM json_each(?))

-- name: at_a_gate
parked_on != '${IN_LINE}' AND parked_on != '${IN_FAIR_LINE}'

-- name: parked
ns_jobs INDEXED BY ns_parked WHERE {at_a_gate}

-- name: first_parked_of_each_lane
-- Hops from one lane to the next at each of these gates.
WITH RECURSIVE waiting (gate, id) AS (
    SELECT wanted.value, (SELECT min(lane) FROM {parked} AND parked_on = wanted.value) FROM json_each(?) AS wanted
    UNION ALL
    SELECT gate, (SELECT min(lane) FROM {parked} AND parked_on = gate AND lane > waiting.id) FROM waiting
    WHERE id IS NOT NULL
)
SELECT json_group_array(json_array(gate, (
    SELECT seq FROM {parked} AND parked_on = gate AND lane = waiting.id ORDER BY priority, rank, seq LIMIT 1
))) FROM waiting WHERE id IS NOT NULL

-- name: waking
woken_from = coalesce(woken_from || char(10), '') || parked_on, parked_on = NULL

-- name: wake_parked
UPDATE OR FAIL ns_jobs SET {waking} WHERE seq IN (SELECT value FROM json_each(?))

-- name: wake_first_parked
UPDATE ns_jobs SET {waking}
WHERE seq = (SELECT seq FROM {parked} AND parked_on = ? AND lane = ? ORDER BY priority, rank, seq LIMIT 1)
RETURNING {woken_candidate}

-- name: start_times
-- For each gate and number, when the unit of cost with that number was taken, if that is remembered.
SELECT json_group_array((
    SELECT CASE WHEN number - cost < value ->> 1 THEN at END FROM ns_starts
    WHERE gate = value ->> 0 AND number >= value ->> 1 ORDER BY number LIMIT 1
)) FROM json_each(?)

-- name: add_starts
INSERT OR REPLACE INTO ns_starts <rows>

-- name: forget_starts
-- Each row is a gate, and the last number to forget.
DELETE FROM ns_starts WHERE (gate, number) IN (
    SELECT gate, number FROM (<rows>) CROSS JOIN ns_starts ON gate = column1 AND number <= column2
)

-- name: forget_starts_until
DELETE FROM ns_starts
WHERE gate = ?1 AND number < (SELECT number FROM ns_starts WHERE gate = ?1 AND at > ?2 ORDER BY number LIMIT 1)

-- name: wake_reserving_job
UPDATE ns_jobs SET {waking} WHERE seq = ? AND parked_on = ? RETURNING seq

-- name: still_waits
SELECT 1 FROM ns_jobs WHERE seq = ? AND state = 'ready' AND (parked_on IS NULL OR parked_on IN (?, ?))

-- name: comes_before
-- Whether the first job is ready, and comes before the second in a claim.
SELECT (a.priority, a.rank, a.seq) < (b.priority, b.rank, b.seq) FROM ns_jobs AS a, ns_jobs AS b
WHERE a.seq = ? AND a.state = 'ready' AND b.seq = ?

-- name: ordered_gate_front
SELECT seq FROM ns_ordered WHERE gate = ? ORDER BY place LIMIT 1

-- name: join_ordered_gate
INSERT OR IGNORE INTO ns_ordered VALUES (?, ?, ?)

-- name: places
SELECT gate, place FROM ns_ordered WHERE seq = ?

-- name: started_front
-- A ready job whose place is not its seq may have started before it rejoined at the back, which does not count.
SELECT seq FROM (SELECT seq, place FROM ns_ordered WHERE gate = ? ORDER BY place LIMIT 1) JOIN ns_jobs USING (seq)
WHERE place >= 0 AND started_at IS NOT NULL AND (state <> 'ready' OR place = seq)

-- name: move_places
UPDATE ns_ordered SET place = ? WHERE seq = ?

-- name: leave_ordered_gate
DELETE FROM ns_ordered WHERE gate = ? AND seq = ?

-- name: ordered_gates_joined
SELECT json_group_array(gate) FROM json_each(?) AS wanted CROSS JOIN ns_ordered ON seq = wanted.value

-- name: leave_all_ordered_gates
DELETE FROM ns_ordered WHERE seq IN (SELECT value FROM json_each(?))

-- name: front_of_wanted
SELECT seq FROM ns_ordered WHERE gate = wanted.value ORDER BY place LIMIT 1

-- name: ordered_gate_fronts
SELECT json_group_array(({front_of_wanted})) FROM json_each(?) AS wanted

-- name: parked_fronts
-- The front job of each of these ordered gates, if it is parked there.
SELECT json_group_object(wanted.value, job.seq) FROM json_each(?) AS wanted
CROSS JOIN ns_jobs AS job ON job.seq = ({front_of_wanted}) AND +parked_on = wanted.value

-- name: unpark
UPDATE OR FAIL ns_jobs SET parked_on = NULL WHERE seq IN (SELECT value FROM json_each(?))
