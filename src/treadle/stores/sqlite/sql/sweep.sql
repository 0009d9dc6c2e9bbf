-- Pruning, and finding the jobs that need the caller's work.

-- name: prunable_jobs
SELECT json_group_array(json_array(seq, id, lane, state, ordered_gates)) FROM (
    SELECT seq, id, lane, state, ordered_gates FROM ns_jobs INDEXED BY ns_prunable
    WHERE followup_since IS NULL AND prune_at <= min(?, coalesce(
        (SELECT min(followup_since) FROM ns_jobs INDEXED BY ns_followups WHERE followup_since IS NOT NULL), ?
    ))
    ORDER BY prune_at LIMIT ?
)

-- name: prune_keys
DELETE FROM ns_keys WHERE key IN (SELECT key FROM ns_keys INDEXED BY ns_spent WHERE until <= ? LIMIT ?)

-- name: gates_to_check
SELECT json_group_array(name) FROM (
    SELECT name FROM ns_gates INDEXED BY ns_idle
    WHERE held = 0 AND parked = 0 AND check_at <= ?1 AND coalesce(reservations ->> '$[0][2]', 0) <= ?1  -- its `until`
    ORDER BY check_at LIMIT ?2
)

-- name: checked
name IN (SELECT value FROM json_each(?1))

-- name: prune_starts
DELETE FROM ns_starts WHERE gate IN (SELECT name FROM ns_gates WHERE {checked} AND idle_at <= ?2)

-- name: prune_gates
DELETE FROM ns_gates WHERE {checked} AND idle_at <= ?2

-- name: keep_gates
UPDATE ns_gates SET check_at = idle_at WHERE {checked} AND idle_at > ?2

-- name: ranks_to_check
SELECT json_group_array(name) FROM (
    SELECT name FROM ns_ranks INDEXED BY ns_forgettable WHERE check_at <= ? ORDER BY check_at LIMIT ?
)

-- name: prune_ranks
-- A key with jobs in line keeps its rank, which their leaders carry.
DELETE FROM ns_ranks
WHERE {checked} AND forget_at <= ?2 AND NOT EXISTS (SELECT 1 FROM ns_jobs INDEXED BY ns_fair WHERE fair_line = name)

-- name: keep_ranks
UPDATE ns_ranks SET check_at = iif(forget_at > ?2, forget_at, ?2 + ${FAIR_MEMORY}) WHERE {checked}

-- name: prune_buckets
DELETE FROM ns_buckets WHERE (second, queue) IN (SELECT second, queue FROM ns_buckets WHERE second < ? LIMIT ?)

-- name: prune_lease_owners
DELETE FROM ns_owners WHERE id IN (
    SELECT id FROM ns_owners AS gone
    WHERE expires_at <= ? AND NOT EXISTS (
        SELECT 1 FROM ns_jobs INDEXED BY ns_held WHERE holder_end = substr(gone.id, -${HOLDER_END}) AND holder = gone.id
    ) LIMIT ?
)

-- name: jobs_needing_followup
SELECT seq FROM ns_jobs INDEXED BY ns_followups WHERE followup_since IS NOT NULL ORDER BY followup_since, seq LIMIT ?

-- name: expired_jobs
SELECT seq FROM ns_jobs INDEXED BY ns_expiring WHERE expires_at <= ? ORDER BY expires_at, seq LIMIT ?

-- name: lost_jobs
SELECT seq FROM ns_jobs AS job INDEXED BY ns_held
WHERE holder IS NOT NULL AND NOT EXISTS (SELECT 1 FROM ns_owners WHERE id = job.holder AND expires_at > ?) LIMIT ?
