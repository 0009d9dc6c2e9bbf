-- Storing jobs, changing them one at a time, and counting them.

-- name: last_seq
max(ns_meta.seq, coalesce((SELECT max(seq) FROM ns_jobs), 0))

-- name: access_columns
-- The arguments of `check_access`.
treadle_format, oldest_release, seal

-- name: reserve
UPDATE ns_meta SET seq = {last_seq} + ? RETURNING seq, {access_columns}

-- name: take_lock
UPDATE ns_meta SET seq = seq WHERE 0

-- name: signal
UPDATE ns_meta SET wakeups = wakeups + 1

-- name: find_lane
SELECT id FROM ns_lanes WHERE queue = ? AND task = ?

-- name: add_lane
INSERT INTO ns_lanes (queue, task) VALUES (?, ?) RETURNING id

-- name: lane_task
SELECT task FROM ns_lanes WHERE id = ?

-- name: count
-- Each row is a lane, and what to add to each of its columns. Every lane exists, so nothing is inserted: this form
-- needs no temporary table, as an UPDATE with a join would.
INSERT INTO ns_lanes (
    queue, task, id, waiting, scheduled, ready, running, retrying, completed, failed, cancelled,
    starts, completions, failures, run_time, wait_time
) SELECT '', '', * FROM (<rows>) WHERE true
ON CONFLICT (id) DO UPDATE SET
    waiting = waiting + excluded.waiting, scheduled = scheduled + excluded.scheduled, ready = ready + excluded.ready,
    running = running + excluded.running, retrying = retrying + excluded.retrying,
    completed = completed + excluded.completed, failed = failed + excluded.failed,
    cancelled = cancelled + excluded.cancelled, starts = starts + excluded.starts,
    completions = completions + excluded.completions, failures = failures + excluded.failures,
    run_time = run_time + excluded.run_time, wait_time = wait_time + excluded.wait_time

-- name: count_tallies
-- Each row is a lane, and then the fields of its `Tally`.
INSERT OR FAIL INTO ns_lanes (queue, task, id, starts, wait_time, completions, run_time, head)
SELECT '', '', * FROM (<rows>) WHERE true
ON CONFLICT (id) DO UPDATE SET
    ready = ready - excluded.starts, running = running + excluded.starts - excluded.completions,
    completed = completed + excluded.completions, starts = starts + excluded.starts,
    completions = completions + excluded.completions,
    run_time = run_time + excluded.run_time, wait_time = wait_time + excluded.wait_time,
    head = (
        SELECT seq FROM ns_jobs INDEXED BY ns_direct
        WHERE direct IS NOT NULL AND lane = ns_lanes.id
            AND seq >= CASE WHEN excluded.head > ns_lanes.head THEN excluded.head ELSE ns_lanes.head END
        ORDER BY seq
    )

-- name: give_heads
UPDATE ns_lanes SET head = column2 FROM (<rows>) WHERE id = column1 AND +head IS NULL

-- name: queues_of_lanes
SELECT json_group_array(queue) FROM json_each(?) AS wanted CROSS JOIN ns_lanes ON ns_lanes.id = wanted.value

-- name: add_to_buckets
INSERT INTO ns_buckets <rows>
ON CONFLICT DO UPDATE SET
    starts = starts + excluded.starts, completions = completions + excluded.completions,
    failures = failures + excluded.failures,
    run_time = run_time + excluded.run_time, wait_time = wait_time + excluded.wait_time

-- name: queue_size
SELECT sum(waiting + scheduled + ready + running + retrying) FROM ns_lanes WHERE queue = ?

-- name: template_columns
lane, state, priority, enqueued_at, run_at, expires_at, followup_since, has_followup,
keep_completed, keep_cancelled, keep_failed, dedupe, keys, ordered_gates, spec, parked_on, line, fair_line, direct, room

-- name: insert_job
INSERT INTO ns_jobs (seq, id, args, {template_columns})
VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, zeroblob(?))

-- name: insert_jobs
-- The batch is an object of args by id, as an array of pairs would be parsed again for each field.
INSERT OR IGNORE INTO ns_jobs (seq, id, args, {template_columns})
SELECT ? + rowid, key, value, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, zeroblob(?) FROM json_each(?)

-- name: append_job
-- It writes nothing if the id is taken, or if `lane` is NULL because the lane is new, there is a seal, or
-- the oldest release has changed.
INSERT OR IGNORE INTO ns_jobs (
    seq, id, args, state, has_followup, enqueued_at, run_at, priority, direct, spec,
    keep_completed, keep_cancelled, keep_failed, lane
) VALUES (
    (SELECT {last_seq} + 1 FROM ns_meta), ?, ?, 'ready', 0, ?, ?, ?, ?, ?, ?, ?, ?,
    (SELECT id FROM ns_lanes WHERE queue = ? AND task = ? AND (
        SELECT seal IS NULL AND oldest_release = '${OLDEST_RELEASE}' FROM ns_meta
    ))
)

-- name: count_appended
-- It writes nothing if the job is direct and its lane has no head. Setting the head would rewrite a page of ns_busy.
UPDATE ns_lanes SET ready = ready + 1 WHERE queue = ? AND task = ? AND (head IS NOT NULL OR ? IS NULL)

-- name: count_appended_head
UPDATE ns_lanes SET ready = ready + 1, head = last_insert_rowid() WHERE queue = ? AND task = ?

-- name: changes
SELECT changes()

-- name: older_jobs
SELECT json_group_object(job.id, lane.task)
FROM json_each(?) AS wanted
CROSS JOIN ns_jobs AS job ON job.id = wanted.value
CROSS JOIN ns_lanes AS lane ON lane.id = job.lane
WHERE job.seq < ?

-- name: missing_job
SELECT value FROM json_each(?) AS wanted WHERE NOT EXISTS (SELECT 1 FROM ns_jobs WHERE id = wanted.value) LIMIT 1

-- name: put_needs
INSERT INTO ns_payloads (seq, needs) VALUES (?, ?)

-- name: put_args
INSERT INTO ns_payloads (seq, args) VALUES (?, ?) ON CONFLICT DO UPDATE SET args = excluded.args

-- name: drop_args
UPDATE ns_payloads SET args = NULL WHERE seq = ?

-- name: job_columns
-- The fields of `JobRow`, in order.
seq, id, lane, state, version, attempt, enqueued_at, run_at, started_at, finished_at, expires_at, prune_at,
followup_since, holder, token, outcome, request, has_followup, keep_completed, keep_cancelled, keep_failed,
parked_on, woken_from, permits, dedupe, keys, ordered_gates, priority, rank, line, fair_line, direct

-- name: load_job
SELECT {job_columns} FROM ns_jobs WHERE id = ?

-- name: save_job
UPDATE ns_jobs SET <assignments> WHERE seq = ?

-- name: delete_jobs
DELETE FROM ns_jobs WHERE seq IN (SELECT value FROM json_each(?))

-- name: delete_payloads
DELETE FROM ns_payloads WHERE seq IN (SELECT value FROM json_each(?))

-- name: delete_scopes
DELETE FROM ns_records WHERE scope IN (SELECT value FROM json_each(?))

-- name: key_holder
SELECT job.id, held.frees FROM ns_keys AS held CROSS JOIN ns_jobs AS job USING (seq)
WHERE held.key = ? AND (held.until IS NULL OR held.until > ?)

-- name: take_key
INSERT OR REPLACE INTO ns_keys VALUES (?, ?, ?, ?)

-- name: rename_key
UPDATE OR IGNORE ns_keys SET key = ? WHERE key = ? AND seq = ? RETURNING seq

-- name: key_until
SELECT until FROM ns_keys WHERE key = ? AND seq = ? AND until IS NOT NULL

-- name: free_key
DELETE FROM ns_keys WHERE key = ? AND seq = ?

-- name: free_key_at_finish
DELETE FROM ns_keys WHERE key = ? AND seq = ? AND frees IS NOT NULL

-- name: put_record
INSERT INTO ns_records VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET value = excluded.value

-- name: delete_record
DELETE FROM ns_records WHERE scope = ? AND name = ?
