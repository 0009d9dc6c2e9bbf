-- Statements that write nothing.

-- name: schema_names
SELECT lower(name) FROM sqlite_master

-- name: meta_columns
SELECT name FROM pragma_table_info('ns_meta')

-- name: format
SELECT treadle_format FROM ns_meta

-- name: oldest_release
SELECT oldest_release FROM ns_meta

-- name: access
SELECT {access_columns} FROM ns_meta

-- name: last_signal
SELECT wakeups + {last_seq} FROM ns_meta

-- name: ends_counter
-- Changes when a job finishes, or is deleted by a patch.
SELECT wakeups + (SELECT total(completions + failures + cancelled) FROM ns_lanes) FROM ns_meta

-- name: ended_of
SELECT wanted.value FROM json_each(?) AS wanted LEFT JOIN ns_jobs AS job ON job.id = wanted.value
WHERE job.seq IS NULL OR job.finished_at IS NOT NULL

-- name: stored_columns
-- The fields of `StoredJob`, in order, up to its payloads.
job.id, job.seq, version, task, queue, state, priority, spec, attempt, errors, progress, enqueued_at, run_at,
started_at, finished_at, expires_at, holder, token, request, has_followup, followup_since IS NOT NULL,
nullif({gate_of_job}, ''), keys, ordered_gates

-- name: wanted_jobs
json_each(?) AS wanted
CROSS JOIN ns_jobs AS job ON job.seq = wanted.value
CROSS JOIN ns_lanes AS lane ON lane.id = job.lane

-- name: jobs_without_payloads
SELECT {stored_columns}, '', NULL, NULL FROM {wanted_jobs}

-- name: jobs_with_payloads
SELECT {stored_columns}, coalesce(job.args, payload.args), result, needs
FROM {wanted_jobs} LEFT JOIN ns_payloads AS payload ON payload.seq = job.seq

-- name: seqs_of
SELECT json_group_array(seq) FROM json_each(?) AS wanted CROSS JOIN ns_jobs AS job ON job.id = wanted.value

-- name: page_of_all
SELECT seq FROM ns_jobs WHERE seq < ? ORDER BY seq DESC LIMIT ?

-- name: selected_lanes
SELECT id FROM ns_lanes WHERE task = coalesce(?, task) AND queue = coalesce(?, queue)

-- name: listed
ns_jobs INDEXED BY ns_listed WHERE direct IS NULL AND state != 'running'

-- name: direct_ready
-- Of the row of `ns_lanes` that the statement is at.
ns_jobs INDEXED BY ns_direct WHERE direct IS NOT NULL AND lane = ns_lanes.id AND seq >= head

-- name: page_of_state
SELECT seq FROM {listed} AND lane IN ({selected_lanes}) AND state = ? AND seq < ? ORDER BY seq DESC LIMIT ?

-- name: page_of_direct_ready
SELECT seq FROM ns_lanes CROSS JOIN {direct_ready} AND task = coalesce(?, task) AND queue = coalesce(?, queue) AND seq < ?
ORDER BY seq DESC LIMIT ?

-- name: page_of_direct_completed
SELECT seq FROM ns_lanes CROSS JOIN ns_jobs INDEXED BY ns_direct
WHERE direct IS NOT NULL AND lane = ns_lanes.id AND task = coalesce(?1, task) AND queue = coalesce(?2, queue)
    AND seq < min(?3, coalesce(head, ?3)) AND state = 'completed'
ORDER BY seq DESC LIMIT ?4

-- name: page_of_running
SELECT seq FROM ns_jobs INDEXED BY ns_held
WHERE holder IS NOT NULL AND lane IN ({selected_lanes}) AND state = ? AND seq < ? ORDER BY seq DESC LIMIT ?

-- name: lookup
SELECT (SELECT value FROM ns_records WHERE scope = wanted.value ->> 0 AND name = wanted.value ->> 1)
FROM json_each(?) AS wanted

-- name: records
-- No UTF-8 text has the byte FF, so the prefix followed by it is above every name that starts with the prefix.
SELECT name, value FROM ns_records
WHERE scope = ? AND name >= ? AND name != ? AND name < ? || CAST(x'ff' AS TEXT) ORDER BY name LIMIT ?

-- name: lanes
SELECT
    queue, task,
    (
        SELECT min(since) FROM (
            SELECT seq, max(enqueued_at, run_at) AS since FROM {listed} AND lane = ns_lanes.id AND state = 'ready'
            UNION ALL
            SELECT seq, max(enqueued_at, run_at) FROM {direct_ready}
            ORDER BY seq LIMIT ${READY_SAMPLE}
        )
    ),
    waiting, scheduled, ready, running, retrying, completed, failed, cancelled,
    starts, completions, failures, run_time, wait_time
FROM ns_lanes ORDER BY queue, task

-- name: buckets
SELECT queue, second / ? AS step, sum(starts), sum(completions), sum(failures), total(run_time), total(wait_time)
FROM ns_buckets WHERE second > ? GROUP BY step, queue ORDER BY step, queue

-- name: workers
SELECT id, about, (
    SELECT count(*) FROM ns_jobs INDEXED BY ns_held WHERE holder_end = substr(worker.id, -${HOLDER_END}) AND holder = worker.id
), seen_at
FROM ns_owners AS worker WHERE about IS NOT NULL AND expires_at > ? ORDER BY id

-- name: named_gates
SELECT wanted.value, coalesce(held, 0), coalesce({count_waiting}, 0), (
    SELECT id FROM ns_jobs WHERE seq = (SELECT seq FROM ns_ordered WHERE gate = wanted.value ORDER BY place LIMIT 1)
)
FROM json_each(?) AS wanted LEFT JOIN ns_gates AS gate ON name = wanted.value

-- name: fullest_gates
SELECT name FROM ns_gates AS gate WHERE parked > 0 ORDER BY {count_waiting} DESC, name LIMIT ?

-- name: sample_ready
WITH of_lane AS (SELECT id, head FROM ns_lanes WHERE queue = ?1 AND task = ?2), unparked AS (
    SELECT * FROM (
        SELECT priority, rank, seq FROM {claimable} AND lane = (SELECT id FROM of_lane) ORDER BY priority, rank, seq LIMIT ?3
    )
    UNION ALL
    SELECT * FROM (
        SELECT 0, 0, seq FROM ns_jobs INDEXED BY ns_direct
        WHERE direct IS NOT NULL AND lane = (SELECT id FROM of_lane) AND seq >= (SELECT head FROM of_lane)
        ORDER BY seq LIMIT ?3
    )
    ORDER BY 1, 2, 3 LIMIT ?3
), sample AS (
    SELECT seq FROM unparked
    UNION ALL
    SELECT seq FROM (
        SELECT seq FROM {listed} AND lane = (SELECT id FROM of_lane) AND state = 'ready'
            AND seq NOT IN (SELECT seq FROM unparked)
        ORDER BY seq LIMIT min(?3, ${READY_SAMPLE})
    )
), depth AS (SELECT ?4 / max(count(*), 1) AS jobs FROM sample)
SELECT id, CASE
    WHEN line IS NOT NULL THEN (
        SELECT count(*) FROM (
            SELECT 1 FROM ns_jobs INDEXED BY ns_lined
            WHERE line = job.line AND lane = job.lane AND priority = job.priority AND seq > job.seq
            LIMIT (SELECT jobs FROM depth)
        )
    )
    ELSE (
        SELECT count(*) FROM (
            SELECT keys FROM ns_jobs INDEXED BY ns_fair
            WHERE fair_line = job.fair_line AND lane = job.lane AND priority = job.priority AND seq > job.seq
            LIMIT (SELECT jobs FROM depth)
        ) WHERE keys = job.keys
    )
END
FROM sample CROSS JOIN ns_jobs AS job USING (seq)

-- name: gate_use
SELECT
    coalesce(held, 0),
    (SELECT coalesce(sum(cost), 0) FROM ns_starts WHERE gate = name AND at > wanted.value ->> 1),
    coalesce(drawn, 0), coalesce(drawn_at, 0), coalesce(idle_at, 0),
    (SELECT id FROM ns_jobs WHERE seq = (SELECT seq FROM ns_ordered WHERE gate = wanted.value ->> 0 ORDER BY place LIMIT 1))
FROM json_each(?) AS wanted LEFT JOIN ns_gates ON name = wanted.value ->> 0
