-- The seal, and dumping and restoring a namespace.

-- name: seal
SELECT seal FROM ns_meta

-- name: set_seal
UPDATE ns_meta SET seal = ?

-- name: seqs_after
SELECT seq FROM ns_jobs WHERE seq > ? ORDER BY seq LIMIT ?

-- name: belongings
-- What a `WholeJob` has beside its job and its records.
SELECT
    keep_completed, keep_cancelled, keep_failed, held.key, coalesce(held.frees, held.until),
    (SELECT json_group_object(gate, place) FROM ns_ordered WHERE seq = job.seq)
FROM json_each(?) AS wanted
CROSS JOIN ns_jobs AS job ON job.seq = wanted.value
LEFT JOIN ns_keys AS held ON held.key = job.dedupe AND held.seq = job.seq AND (held.until IS NULL OR held.until > ?)

-- name: records_of_scopes
SELECT scope, name, record.value FROM json_each(?) AS wanted CROSS JOIN ns_records AS record ON scope = wanted.value

-- name: record_sizes
SELECT scope, name, length(value) FROM ns_records
WHERE (scope, name) >= (?, ?) AND (scope, name) IS NOT (?, ?) AND scope NOT GLOB '${JOB_SCOPE_PREFIX}*'
ORDER BY scope, name LIMIT ?

-- name: rate_gates
SELECT name, drawn, drawn_at, idle_at FROM ns_gates WHERE name > ? AND idle_at > ? ORDER BY name LIMIT ?

-- name: past_starts
SELECT at, cost FROM ns_starts WHERE gate = ? ORDER BY number

-- name: restore_job
-- The fields of `StoredJob` that are stored as they are, then the others.
INSERT INTO ns_jobs (
    id, seq, version, state, priority, spec, attempt, errors, progress, enqueued_at, run_at, started_at, finished_at,
    expires_at, holder, token, request, has_followup, result,
    lane, followup_since, prune_at, keep_completed, keep_cancelled, keep_failed, dedupe, keys, ordered_gates, args,
    parked_on, line, fair_line, holder_end
) VALUES (
    ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?,
    substr(?15, -${HOLDER_END})
)

-- name: stored_ids
SELECT job.id FROM json_each(?) AS wanted CROSS JOIN ns_jobs AS job ON job.id = wanted.value

-- name: restore_place
INSERT INTO ns_ordered VALUES (?, ?, ?)

-- name: raise_seq
UPDATE ns_meta SET seq = max(seq, ?)

-- name: restore_starts
INSERT INTO ns_starts SELECT ?, value ->> 0, value ->> 1, value ->> 2 FROM json_each(?)

-- name: restore_totals
-- They come as JSON, because a sum may be past 64 bits.
UPDATE ns_lanes SET (starts, completions, failures, run_time, wait_time) = (
    SELECT totals ->> 0, totals ->> 1, totals ->> 2, totals ->> 3, totals ->> 4 FROM (SELECT ? AS totals)
) WHERE id = ?
