-- Lines, fair lines and ranks. lines.py and ranks.py describe them.

-- name: lead_lines
-- Each entry is a line's name, lane and priority, and the name of its fair line.
UPDATE ns_jobs SET fair_line = head.fair_line, parked_on = iif(head.fair_line IS NULL, NULL, '${IN_FAIR_LINE}')
FROM (
    SELECT value ->> 3 AS fair_line, (
        SELECT min(seq) FROM ns_jobs INDEXED BY ns_lined
        WHERE line = value ->> 0 AND lane = value ->> 1 AND priority = value ->> 2
    ) AS seq FROM json_each(?) LIMIT -1
) AS head
WHERE ns_jobs.seq = head.seq AND +parked_on = '${IN_LINE}'

-- name: lead_fair_lines
-- Each entry is a fair line's name, lane and priority, and its key's rank.
UPDATE ns_jobs SET rank = head.rank, parked_on = NULL
FROM (
    SELECT value ->> 3 AS rank, (
        SELECT min(seq) FROM ns_jobs INDEXED BY ns_fair
        WHERE fair_line = value ->> 0 AND lane = value ->> 1 AND priority = value ->> 2
    ) AS seq FROM json_each(?) LIMIT -1
) AS head
WHERE ns_jobs.seq = head.seq AND +parked_on = '${IN_FAIR_LINE}'

-- name: wake_lines
-- Each row is a line's name, lane and priority, the seq of a job that has left it, and the rank and the fair line of
-- the jobs to wake. Only the last of those stays in the line, as its leader.
UPDATE OR FAIL ns_jobs INDEXED BY ns_lined
SET parked_on = NULL, rank = column5, fair_line = column6, line = iif(seq = last, line, NULL)
FROM (
    SELECT *, (
        SELECT max(seq) FROM (
            SELECT seq FROM ns_jobs INDEXED BY ns_lined
            WHERE line = column1 AND lane = column2 AND priority = column3 AND seq > column4 ORDER BY seq LIMIT ?
        )
    ) AS last FROM (<rows>) LIMIT -1
)
WHERE line = column1 AND lane = column2 AND priority = column3 AND seq > column4 AND seq <= last
    AND +parked_on = '${IN_LINE}'

-- name: wake_and_read_lines
{wake_lines} RETURNING {woken_candidate}

-- name: wake_fair_lines
-- Each row is a fair line's name, lane and priority, the seq of a job that has left it, and its key's rank.
UPDATE OR FAIL ns_jobs SET parked_on = NULL, rank = column5 FROM (<rows>)
WHERE +parked_on = '${IN_FAIR_LINE}' AND seq = (
    SELECT min(seq) FROM ns_jobs INDEXED BY ns_fair
    WHERE fair_line = column1 AND lane = column2 AND priority = column3 AND seq > column4
)

-- name: wake_and_read_fair_lines
{wake_fair_lines} RETURNING {woken_candidate}

-- name: has_earlier_in_fair_line
SELECT 1 FROM ns_jobs INDEXED BY ns_fair WHERE fair_line = ? AND lane = ? AND priority = ? AND seq < ? LIMIT 1

-- name: rerank
UPDATE ns_jobs SET rank = ?, fair_line = ?, parked_on = ?, woken_from = NULL WHERE seq = ? RETURNING {woken_candidate}

-- name: due_unseen
-- The due jobs that come after the last one that a look ahead has seen, up to a limit.
SELECT run_at, seq, lane, state, priority, keys, ordered_gates FROM ns_jobs INDEXED BY ns_due
WHERE (state = 'scheduled' OR state = 'retrying') AND run_at <= ?
    AND (run_at, seq) > ((SELECT seen_run_at FROM ns_meta), (SELECT seen_seq FROM ns_meta))
ORDER BY run_at, seq LIMIT ?

-- name: first_of_each_due_line
-- They come in the form of `due_jobs`. Small lines go first, as those are the ones that a backlog would delay.
SELECT json_group_array(json_array(seq, lane, state, priority, keys, ordered_gates)) FROM (
    SELECT min(seq) AS seq, lane, state, priority, keys, ordered_gates FROM ({due_unseen})
    GROUP BY lane, priority, keys, ordered_gates ORDER BY count(*) LIMIT ?
)

-- name: last_due_unseen
SELECT run_at, seq FROM ({due_unseen}) ORDER BY run_at DESC, seq DESC LIMIT 1

-- name: note_due_seen
UPDATE ns_meta SET seen_run_at = ?, seen_seq = ?

-- name: promote_into_lines
-- Each entry is a job's seq, and then the fields of `Position`.
UPDATE ns_jobs SET
    state = 'ready', version = version + 1, parked_on = value ->> 1, line = value ->> 2, fair_line = value ->> 3
FROM json_each(?) WHERE seq = value ->> 0

-- name: limits_of_lane
SELECT value FROM ns_lanes CROSS JOIN ns_records
WHERE id = ? AND scope = '${LIMITS}' AND name IN ('queue:' || queue, 'task:' || task)

-- name: load_ranks
SELECT json_group_array(coalesce((SELECT rank FROM ns_ranks WHERE name = wanted.value), 0)) FROM json_each(?) AS wanted

-- name: save_ranks
-- Each row is a name and its rank. ?1 is when to forget them.
INSERT OR FAIL INTO ns_ranks SELECT column1, column2, ?1, ?1 FROM (<rows>) WHERE true
ON CONFLICT DO UPDATE SET rank = excluded.rank, forget_at = excluded.forget_at

-- name: clear_ranks
-- Of the jobs that a LIMITS record governs.
UPDATE ns_jobs SET rank = 0
WHERE lane IN (SELECT id FROM ns_lanes WHERE ? IN ('queue:' || queue, 'task:' || task))
    AND direct IS NULL AND state != 'running' AND state = 'ready' AND rank != 0

-- name: first_in_line
-- The seq of the first job in the line that `job` is in.
SELECT min(seq) FROM ns_jobs INDEXED BY ns_lined WHERE line = job.line AND lane = job.lane AND priority = job.priority

-- name: first_in_fair_line
SELECT min(seq) FROM ns_jobs INDEXED BY ns_fair
WHERE fair_line = job.fair_line AND lane = job.lane AND priority = job.priority

-- name: gate_of_leader
-- The gate that holds `job` back, if it is not parked in its line.
iif(job.parked_on = '${IN_FAIR_LINE}', (SELECT parked_on FROM ns_jobs WHERE seq = ({first_in_fair_line})), job.parked_on)

-- name: gate_of_job
-- The gate that holds `job` back: its own, or that of the first job in its line.
iif(
    job.parked_on = '${IN_LINE}',
    (SELECT (SELECT {gate_of_leader} FROM ns_jobs AS job WHERE seq = head.seq) FROM (SELECT ({first_in_line}) AS seq) AS head),
    {gate_of_leader}
)

-- name: count_in_line
-- How many jobs are parked in line behind `job`. They all count for the first job of their line.
iif(job.line IS NOT NULL AND job.seq = ({first_in_line}), (
    SELECT count(*) FROM ns_jobs INDEXED BY ns_lined
    WHERE line = job.line AND lane = job.lane AND priority = job.priority AND parked_on = '${IN_LINE}'
), 0)

-- name: count_in_fair_line
iif(job.fair_line IS NOT NULL AND job.seq = ({first_in_fair_line}), (
    SELECT (
        SELECT coalesce(sum(1 + {count_in_line}), 0) FROM ns_jobs AS job INDEXED BY ns_fair
        WHERE fair_line = head.name AND lane = head.lane AND priority = head.priority AND parked_on = '${IN_FAIR_LINE}'
    ) FROM (SELECT job.fair_line AS name, job.lane AS lane, job.priority AS priority) AS head
), 0)

-- name: count_waiting
-- The jobs that are parked on `gate`, or in line behind one that is. An ordered gate's own are in no line.
gate.parked + iif(EXISTS (SELECT 1 FROM ns_ordered WHERE ns_ordered.gate = gate.name), 0, (
    SELECT coalesce(sum({count_in_line} + {count_in_fair_line}), 0)
    FROM ns_jobs AS job INDEXED BY ns_parked WHERE {at_a_gate} AND parked_on = gate.name
))
