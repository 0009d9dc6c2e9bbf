-- The hot path. A batch goes in as one JSON parameter and comes out as one row, since each row fetched gives up the GIL.
-- An UPDATE OR FAIL that calls no function need not copy each page in order to undo itself. Any error rolls back the
-- whole write anyway.

-- name: plain_running
-- The running jobs whose completion calls for no follow-up, each with what it must release if it has anything.
SELECT json_group_object(job.id, json_array(seq, token, lane, started_at,
    CASE WHEN coalesce(permits, dedupe, ordered_gates) IS NOT NULL
        THEN json_array(permits, dedupe IS NOT NULL, ordered_gates IS NOT NULL) END))
FROM json_each(?) AS wanted CROSS JOIN ns_jobs AS job ON job.id = wanted.value
WHERE state = 'running' AND NOT has_followup AND request IS NULL

-- name: completion
state = 'completed', outcome = 'completed', version = version + 1, holder = NULL, permits = NULL,
finished_at = ?, prune_at = ? + CASE WHEN keep_completed < ${MIN_KEEP} THEN ${MIN_KEEP} ELSE keep_completed END

-- name: complete_with_same_result
UPDATE OR FAIL ns_jobs SET {completion}, result = ? WHERE seq IN (SELECT value FROM json_each(?))

-- name: complete_each
UPDATE OR FAIL ns_jobs SET {completion}, result = done.value FROM json_each(?) AS done WHERE seq = CAST(done.key AS INTEGER)

-- name: held_keys
SELECT dedupe, seq FROM json_each(?) AS wanted CROSS JOIN ns_jobs ON seq = wanted.value

-- name: free_keys_at_start
DELETE FROM ns_keys WHERE (key, +seq) IN ({held_keys}) AND frees = 'started'

-- name: free_keys_at_finish
DELETE FROM ns_keys WHERE (key, +seq) IN ({held_keys}) AND frees IS NOT NULL

-- name: keep_for_timed_keys
-- As `prune_time` does, for jobs that have just finished.
UPDATE ns_jobs SET prune_at = held.until FROM json_each(?) AS wanted, ns_keys AS held
WHERE ns_jobs.seq = wanted.value AND held.key = dedupe AND +held.seq = ns_jobs.seq AND +held.until > +prune_at

-- name: summary
SELECT
    {access_columns},
    (SELECT number FROM ns_owners WHERE id = ?),
    EXISTS (SELECT 1 FROM ns_records WHERE scope = '${DECLARED}' AND name = ?),
    (SELECT min(run_at) FROM ns_jobs INDEXED BY ns_due WHERE state = 'scheduled' OR state = 'retrying'),
    (SELECT min(opens_at) FROM ns_gates INDEXED BY ns_opening WHERE opens_at IS NOT NULL),
    EXISTS (SELECT 1 FROM ns_records WHERE scope = '${LIMITS}'),
    EXISTS (SELECT 1 FROM ns_records WHERE scope = '${PAUSED}'),
    EXISTS (SELECT 1 FROM ns_jobs INDEXED BY ns_followups WHERE followup_since IS NOT NULL)
FROM ns_meta

-- name: due_jobs
SELECT json_group_array(json_array(seq, lane, state, priority, keys, ordered_gates)) FROM (
    SELECT seq, lane, state, priority, keys, ordered_gates FROM ns_jobs INDEXED BY ns_due
    WHERE (state = 'scheduled' OR state = 'retrying') AND run_at <= ? ORDER BY run_at LIMIT ?
)

-- name: promote
UPDATE OR FAIL ns_jobs SET state = 'ready', version = version + 1 WHERE seq IN (SELECT value FROM json_each(?))

-- name: claimable
ns_jobs INDEXED BY ns_ready WHERE direct IS NULL AND state = 'ready' AND parked_on IS NULL

-- name: lane_listing
-- The fields of `LaneListing`.
count(*), json_group_array(ns_lanes.id), json_group_array(queue), json_group_array(task), json_group_array(head),
(SELECT max(seq) FROM ns_jobs), EXISTS (SELECT 1 FROM {claimable})

-- name: lanes_of
{lane_listing} FROM json_each(?) AS wanted CROSS JOIN ns_lanes WHERE task = wanted.value

-- name: lanes_in
-- Of these queues and tasks.
{lane_listing} FROM json_each(?) AS queues CROSS JOIN ns_lanes
WHERE queue = queues.value AND task IN (SELECT value FROM json_each(?))

-- name: with_head
ns_lanes INDEXED BY ns_busy WHERE head IS NOT NULL

-- name: direct_lanes
-- It finds the last lane within the limit first, since a subquery with a LIMIT would copy each row.
SELECT {lane_listing} FROM {with_head}
    AND id <= coalesce((SELECT id FROM {with_head} ORDER BY id LIMIT 1 OFFSET ? - 1), (SELECT max(id) FROM ns_lanes))

-- name: direct_lanes_of
SELECT {lanes_of} AND +head IS NOT NULL

-- name: direct_lanes_in
SELECT {lanes_in} AND +head IS NOT NULL

-- name: indexed_lanes
-- Hops from one lane to the next in the ready index.
WITH RECURSIVE hop (id) AS (
    SELECT min(lane) FROM {claimable}
    UNION ALL
    SELECT (SELECT min(lane) FROM {claimable} AND lane > hop.id) FROM hop WHERE id IS NOT NULL LIMIT ?
)
SELECT {lane_listing} FROM hop CROSS JOIN ns_lanes USING (id)

-- name: indexed_lanes_of
SELECT {lanes_of} AND EXISTS (SELECT 1 FROM {claimable} AND lane = ns_lanes.id)

-- name: indexed_lanes_in
SELECT {lanes_in} AND EXISTS (SELECT 1 FROM {claimable} AND lane = ns_lanes.id)

-- name: constraints
-- The columns in `JobConstraints`. A job with any of them takes the general path of a claim.
expires_at, woken_from, dedupe, keys, ordered_gates, line, fair_line

-- name: claim_columns
priority, rank, seq, lane, id, args, spec, attempt + 1, errors, enqueued_at, run_at, direct

-- name: candidate
-- A ready job: its place in the order of claims, its lane, the rest of its claim, and its constraints if it has any.
json_array({claim_columns}, CASE WHEN coalesce({constraints}) IS NOT NULL THEN json_array(
    {constraints}, CASE WHEN line IS NOT NULL THEN (
        SELECT min(next.seq) FROM ns_jobs AS next INDEXED BY ns_lined
        WHERE next.line = ns_jobs.line AND next.lane = ns_jobs.lane AND next.priority = ns_jobs.priority
            AND next.seq > ns_jobs.seq
    ) END
) END)

-- name: woken_candidate
-- The same for RETURNING, where that subquery would scan its whole index. The job's own seq is the bound instead.
json_array({claim_columns}, json_array({constraints}, seq))

-- name: first_indexed
-- SQLite moves on to the next lane as soon as one's entries fall outside the limit, here and below.
FROM {claimable} AND lane IN (SELECT value FROM json_each(?2)) ORDER BY priority, rank, seq LIMIT ?1

-- name: indexed_candidates
SELECT json_group_array({candidate}) FROM (SELECT seq AS first {first_indexed}) CROSS JOIN ns_jobs ON seq = first

-- name: first_direct
-- ?3 has the heads, by lane.
FROM json_each(?3) AS head CROSS JOIN ns_jobs INDEXED BY ns_direct
WHERE direct IS NOT NULL AND lane = CAST(head.key AS INTEGER) AND seq >= head.value ORDER BY seq LIMIT ?1

-- name: direct_candidates
SELECT json_group_array({candidate}) FROM (SELECT seq AS first {first_direct}) CROSS JOIN ns_jobs ON seq = first

-- name: mixed_candidates
SELECT json_group_array({candidate}) FROM ns_jobs WHERE seq IN (
    SELECT seq FROM (
        SELECT * FROM (SELECT priority, rank, seq {first_indexed})
        UNION ALL
        SELECT * FROM (SELECT 0, 0, seq {first_direct})
        ORDER BY 1, 2, 3 LIMIT ?1
    )
)

-- name: direct_candidates_between
-- Of the lanes in ?2, or of all if that is NULL.
SELECT '[' || coalesce(group_concat(candidate), '') || ']' FROM (
    SELECT {candidate} AS candidate FROM ns_jobs NOT INDEXED
    WHERE seq >= ?3 AND seq < ?4 AND state = 'ready' AND direct
        AND (?2 IS NULL OR lane IN (SELECT value FROM json_each(?2)))
    ORDER BY seq LIMIT ?1
)

-- name: unfit_to_wait
-- Those of the jobs that a request which is `ahead` must not take. ?2 is the default number of attempts.
SELECT json_group_array(seq) FROM ns_jobs WHERE seq IN (SELECT value FROM json_each(?1)) AND (
    coalesce(expires_at, keys, ordered_gates, woken_from) IS NOT NULL
    OR EXISTS (SELECT 1 FROM ns_keys WHERE key = ns_jobs.dedupe AND ns_keys.seq = ns_jobs.seq AND frees = 'started')
    OR attempt + 1 >= coalesce(CASE WHEN json_valid(spec) THEN json_extract(spec, '$.attempts') END, ?2)
)

-- name: starting
state = 'running', version = version + 1, attempt = attempt + 1, holder = ?, holder_end = ?, token = ?, started_at = ?,
room = NULL, outcome = NULL, progress = CASE WHEN outcome IN ('scheduled', 'waiting') THEN progress END

-- name: start_plain
-- SQLite visits the index of every column that is set, so this sets none that a job with no constraints lacks.
UPDATE OR FAIL ns_jobs SET {starting} WHERE seq IN (SELECT value FROM json_each(?))

-- name: unconstraining
expires_at = NULL, woken_from = NULL, rank = 0, line = NULL, fair_line = NULL

-- name: start_with_same_permits
UPDATE OR FAIL ns_jobs SET {starting}, {unconstraining}, permits = ? WHERE seq IN (SELECT value FROM json_each(?))

-- name: start_each
UPDATE OR FAIL ns_jobs SET {starting}, {unconstraining}, permits = taken.value
FROM json_each(?) AS taken WHERE seq = CAST(taken.key AS INTEGER)

-- name: large_args
SELECT args FROM ns_payloads WHERE seq = ?

-- name: claimed_before
SELECT job.id, token, task, queue, coalesce(job.args, payload.args), spec, attempt, errors, enqueued_at, run_at
FROM ns_jobs AS job INDEXED BY ns_held
CROSS JOIN ns_lanes AS lane ON lane.id = job.lane
LEFT JOIN ns_payloads AS payload USING (seq)
WHERE holder_end = substr(?1, -${HOLDER_END}) AND holder = ?1 AND token = ?2 ORDER BY priority, seq

-- name: renew
INSERT INTO ns_owners VALUES (?, ?, ?, ?, NULL)
ON CONFLICT DO UPDATE SET number = max(number, excluded.number), expires_at = excluded.expires_at

-- name: heartbeat
INSERT INTO ns_owners VALUES (?, 0, ?, ?, ?)
ON CONFLICT DO UPDATE SET seen_at = excluded.seen_at, expires_at = excluded.expires_at, about = excluded.about

-- name: write_progress
UPDATE ns_jobs SET progress = ? WHERE id = ? AND token = ? AND state IN ('running', 'completed')

-- name: held_jobs
SELECT json_group_array(json_array(id, token, request)) FROM ns_jobs INDEXED BY ns_held
WHERE holder_end = substr(?1, -${HOLDER_END}) AND holder = ?1
