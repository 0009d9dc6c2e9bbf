-- Gates, the jobs parked on them, and ordered gates.

-- name: load_gate
SELECT held, parked, opens_at, idle_at, starts, drawn, drawn_at, reservations FROM ns_gates WHERE name = ?

-- name: save_gate
INSERT OR REPLACE INTO ns_gates VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)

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

-- name: record_value
SELECT value FROM ns_records WHERE scope = ? AND name = ?

-- name: limit_records
SELECT value FROM ns_records WHERE scope = '${LIMITS}'

-- name: park
-- The flags say whether the jobs stay in their lines, and in their fair lines.
UPDATE ns_jobs SET parked_on = ?, woken_from = ?, line = iif(?, line, NULL), fair_line = iif(?, fair_line, NULL)
WHERE seq IN (SELECT value FROM json_each(?))

-- name: park_for_keys
UPDATE ns_jobs SET
    parked_on = '${NEEDS_KEYS}', woken_from = NULL, followup_since = coalesce(followup_since, ?), version = version + 1,
    line = NULL, fair_line = NULL
WHERE seq IN (SELECT value FROM json_each(?))

-- name: next_parked_lane
SELECT min(lane) FROM ns_jobs INDEXED BY ns_parked WHERE parked_on = ? AND lane > ?

-- name: wake_first_parked
UPDATE ns_jobs SET woken_from = coalesce(woken_from || char(10), '') || parked_on, parked_on = NULL
WHERE seq = (
    SELECT seq FROM ns_jobs INDEXED BY ns_parked WHERE parked_on = ? AND lane = ? ORDER BY priority, rank, seq LIMIT 1
)
RETURNING {candidate}

-- name: start_time
-- When the unit of cost with this number was taken, if that is remembered.
SELECT CASE WHEN number - cost < ?2 THEN at END FROM ns_starts WHERE gate = ?1 AND number >= ?2 ORDER BY number LIMIT 1

-- name: add_start
INSERT OR REPLACE INTO ns_starts VALUES (?, ?, ?, ?)

-- name: forget_starts
DELETE FROM ns_starts WHERE gate = ? AND number <= ?

-- name: forget_starts_until
DELETE FROM ns_starts
WHERE gate = ?1 AND number < (SELECT number FROM ns_starts WHERE gate = ?1 AND at > ?2 ORDER BY number LIMIT 1)

-- name: wake_reserving_job
UPDATE ns_jobs SET woken_from = coalesce(woken_from || char(10), '') || parked_on, parked_on = NULL
WHERE seq = ? AND parked_on = ? RETURNING seq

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

-- name: wake_front
UPDATE ns_jobs SET parked_on = NULL WHERE seq = ({ordered_gate_front}) AND parked_on = ? RETURNING seq
