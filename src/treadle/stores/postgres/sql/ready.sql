-- Finding the ready jobs that a claim request wants, without reading the others. A lane is one task in one queue.

-- The lanes that have a job to claim, found with one index probe for each lane. The probes go backwards, since the
-- front of a lane has dead entries for the jobs that were claimed. The first test of `lane` is always true, and makes
-- the planner use `live_ready`.
CREATE VIEW treadle.busy_lanes AS
WITH RECURSIVE busy AS (
    (SELECT lane, queue, task FROM treadle.live
    WHERE state = 'ready' AND parked_on IS NULL AND lane <= 9223372036854775807 ORDER BY lane DESC LIMIT 1)
    UNION ALL
    SELECT lower.* FROM busy, LATERAL (
        SELECT lane, queue, task FROM treadle.live
        WHERE state = 'ready' AND parked_on IS NULL AND lane < busy.lane ORDER BY lane DESC LIMIT 1
    ) AS lower
)
SELECT * FROM busy;

-- The queues that have a job to claim, each with the task of its last job. They are found as `busy_lanes` are.
CREATE VIEW treadle.busy_queues AS
WITH RECURSIVE busy AS (
    (SELECT queue, task FROM treadle.live
    WHERE state = 'ready' AND parked_on IS NULL AND queue >= '' ORDER BY queue DESC LIMIT 1)
    UNION ALL
    SELECT lower.* FROM busy, LATERAL (
        SELECT queue, task FROM treadle.live
        WHERE state = 'ready' AND parked_on IS NULL AND queue < busy.queue ORDER BY queue DESC LIMIT 1
    ) AS lower
)
SELECT * FROM busy;

-- Returns the busy lanes of these queues and tasks. It lists the busy lanes or probes for each (queue, task) pair,
-- whichever are fewer.
CREATE FUNCTION treadle.wanted_lanes(queues text[], tasks jsonb)
RETURNS SETOF treadle.busy_lanes LANGUAGE plpgsql STABLE AS $$
DECLARE
    names text[] := ARRAY(SELECT jsonb_object_keys(tasks));
    pairs bigint := cardinality(queues)::bigint * cardinality(names);
    busy treadle.busy_lanes[] := ARRAY(SELECT each FROM treadle.busy_lanes AS each LIMIT pairs + 1);
BEGIN
    IF cardinality(busy) <= pairs THEN
        RETURN QUERY SELECT * FROM unnest(busy) WHERE queue = ANY (queues) AND tasks ? task;
    ELSE
        RETURN QUERY SELECT found.* FROM unnest(queues) AS in_queue, unnest(names) AS name, LATERAL (
            SELECT lane, queue, task FROM treadle.live
            WHERE lane = treadle.lane_of(in_queue, name) AND state = 'ready' AND parked_on IS NULL
            ORDER BY priority DESC, rank DESC, seq DESC LIMIT 1
        ) AS found;
    END IF;
END $$;

-- Reads up to `size` of a queue's ready jobs of the wanted tasks, after the place `after`. It returns their ctids as
-- `seen`, their tasks, and the place of the last. It locks nothing, since it reads more jobs than it returns, and other
-- workers would pass over those.
CREATE FUNCTION treadle.next_jobs(
    in_queue text, wanted jsonb, after float8[], size integer, OUT seen tid[], OUT tasks text[], OUT last float8[]
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    after_priority integer := after[1];
    after_rank float8 := after[2];
    after_seq bigint := after[3];
    reach integer := size + 20;  -- a few jobs of other tasks may be in the way
    reached integer;
    priorities integer[];
    ranks float8[];
    seqs bigint[];
BEGIN
    -- Usually the wanted jobs are at the front of the queue, and then it does not matter how many lanes are busy.
    SELECT count(*), (array_agg(ctid) FILTER (WHERE is_wanted))[:size], array_agg(task) FILTER (WHERE is_wanted),
        array_agg(priority) FILTER (WHERE is_wanted), array_agg(rank) FILTER (WHERE is_wanted),
        array_agg(seq) FILTER (WHERE is_wanted)
    INTO reached, seen, tasks, priorities, ranks, seqs
    FROM (
        SELECT ctid, task, priority, rank, seq, wanted ? task AS is_wanted FROM treadle.live
        WHERE queue = in_queue AND state = 'ready' AND parked_on IS NULL
            AND (priority, rank, seq) > (after_priority, after_rank, after_seq)
        ORDER BY priority, rank, seq LIMIT reach
    ) AS front;
    IF cardinality(seen) = size OR reached < reach THEN
        tasks := tasks[:size];
        last := ARRAY[priorities[cardinality(seen)], ranks[cardinality(seen)], seqs[cardinality(seen)]];
        RETURN;
    END IF;
    -- Jobs of other tasks fill the front of the queue, so merge the fronts of the wanted lanes.
    SELECT array_agg(ctid), array_agg(task),
        ARRAY[max(priority), (array_agg(rank))[count(*)], (array_agg(seq))[count(*)]]
    INTO seen, tasks, last
    FROM (
        SELECT busy.task, job.* FROM treadle.wanted_lanes(ARRAY[in_queue], wanted) AS busy, LATERAL (
            SELECT ctid, priority, rank, seq FROM treadle.live
            WHERE lane = busy.lane AND state = 'ready' AND parked_on IS NULL
                AND (priority, rank, seq) > (after_priority, after_rank, after_seq)
            ORDER BY priority, rank, seq LIMIT size
        ) AS job
        ORDER BY priority, rank, seq LIMIT size
    ) AS next;
END $$;
