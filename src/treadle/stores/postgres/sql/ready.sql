-- Finding the ready jobs that a claim request wants, without reading the others. A lane is one task in one queue.

-- Lists the queues that have a job to claim, and whether the last job of each is of a wanted task. It makes one index
-- probe for each queue. The probes go backwards, since the front of a queue has dead entries for the jobs that were
-- claimed. It reads the queues from `lowest` to just before `beyond`, where NULL is the end.
--
-- Given `names`, in order, it leaps over all other queues. Given none, it stops once it has two queues and one of them
-- may have no wanted job, since `busy_lanes` then finds the wanted ones without reading the rest.
CREATE FUNCTION treadle.busy_queues(names text[], tasks jsonb, lowest text, beyond text)
RETURNS TABLE (queue text, has_work boolean) LANGUAGE sql STABLE AS $$
    WITH RECURSIVE busy AS (
        (SELECT queue, tasks ? task AS has_work, true AS goes_on FROM treadle.live
        WHERE state = 'ready' AND parked_on IS NULL AND queue >= lowest
            AND queue < coalesce(beyond, repeat(E'\xf4\x8f\xbf\xbf', ${LONGEST_NAME} + 1))  -- the last character
        ORDER BY queue DESC LIMIT 1)
        UNION ALL
        SELECT lower.queue, lower.has_work, names IS NOT NULL OR (busy.has_work AND lower.has_work) FROM busy, LATERAL (
            SELECT queue, tasks ? task AS has_work FROM treadle.live
            WHERE state = 'ready' AND parked_on IS NULL AND queue >= lowest AND queue < busy.queue
                AND queue <= CASE WHEN names IS NULL THEN busy.queue ELSE names[width_bucket(busy.queue, names)] END
            ORDER BY queue DESC LIMIT 1
        ) AS lower
        WHERE busy.goes_on
    )
    SELECT queue, has_work FROM busy WHERE names IS NULL OR queue = names[width_bucket(queue, names)]
$$;

-- Does what `busy_queues` does, but reads each of the `floored` queues, which are in order, from its floor. With no job
-- to claim, a backward probe would read all its dead rows.
CREATE FUNCTION treadle.busy_queues_by_floors(names text[], tasks jsonb, floored text[])
RETURNS TABLE (busy_queue text, has_work boolean) LANGUAGE plpgsql STABLE AS $$
DECLARE
    lowest text := '';
    name text;
    start float8[];
BEGIN
    FOREACH name IN ARRAY floored LOOP
        RETURN QUERY SELECT * FROM treadle.busy_queues(names, tasks, lowest, name);
        lowest := name || E'\x01';  -- the very next text
        CONTINUE WHEN name <> ALL (names);
        start := treadle.queue_start(name);
        RETURN QUERY SELECT name, tasks ? task FROM treadle.live
        WHERE queue = name AND state = 'ready' AND parked_on IS NULL
            AND (priority, rank, seq) > (start[1]::integer, 0, start[3]::bigint) AND seq > start[3]::bigint
        ORDER BY priority, rank, seq LIMIT 1;
    END LOOP;
    RETURN QUERY SELECT * FROM treadle.busy_queues(names, tasks, lowest, NULL);
END $$;

-- Returns the tasks of a claim request in the order of `live_ready`.
CREATE FUNCTION treadle.task_names(tasks jsonb) RETURNS text[] LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN ARRAY(SELECT jsonb_object_keys(tasks) COLLATE "C" ORDER BY 1);
END $$;

CREATE TYPE treadle.busy_lane AS (lane bigint, queue text COLLATE "C", task text COLLATE "C");

-- Lists the lanes of these tasks that have a job to claim. It probes as `busy_queues` does, and leaps over the lanes of
-- other tasks. `names` comes from `task_names`. Comparing a column with itself proves the IS NOT NULL that `live_ready`
-- asks for. PostgreSQL 18 would drop a plain IS NOT NULL as always true, and then read the whole table.
CREATE FUNCTION treadle.busy_lanes(names text[])
RETURNS SETOF treadle.busy_lane LANGUAGE sql STABLE AS $$
    WITH RECURSIVE busy AS (
        (SELECT lane, queue, task FROM treadle.live
        WHERE state = 'ready' AND parked_on IS NULL AND task <= names[cardinality(names)] AND lane <= lane
        ORDER BY task DESC, lane DESC LIMIT 1)
        UNION ALL
        SELECT lower.* FROM busy, LATERAL (SELECT names[width_bucket(busy.task, names)] AS task) AS wanted, LATERAL (
            SELECT lane, queue, task FROM treadle.live
            WHERE state = 'ready' AND parked_on IS NULL AND task <= task AND lane <= lane
                AND (task, lane)
                    < (wanted.task, CASE WHEN busy.task = wanted.task THEN busy.lane ELSE 9223372036854775807 END)
            ORDER BY task DESC, lane DESC LIMIT 1
        ) AS lower
    )
    SELECT * FROM busy WHERE task = names[width_bucket(task, names)]
$$;

-- Returns the busy lanes of these tasks in these queues, where NULL is all. It lists the tasks' busy lanes or probes
-- for each (queue, task) pair, whichever are fewer.
CREATE FUNCTION treadle.wanted_lanes(queues text[], tasks jsonb)
RETURNS SETOF treadle.busy_lane LANGUAGE plpgsql STABLE AS $$
DECLARE
    names text[] := treadle.task_names(tasks);
    pairs bigint := cardinality(queues)::bigint * cardinality(names);
    busy treadle.busy_lane[] := ARRAY(SELECT each FROM treadle.busy_lanes(names) AS each LIMIT pairs + 1);
BEGIN
    IF queues IS NULL OR cardinality(busy) <= pairs THEN
        RETURN QUERY SELECT * FROM unnest(busy) WHERE queues IS NULL OR queue = ANY (queues);
    ELSE
        RETURN QUERY SELECT found.* FROM unnest(queues) AS in_queue, unnest(names) AS name, LATERAL (
            SELECT lane, queue, task FROM treadle.live
            WHERE task = name AND lane = treadle.lane_of(in_queue, name) AND state = 'ready' AND parked_on IS NULL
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
            WHERE task = busy.task AND lane = busy.lane AND state = 'ready' AND parked_on IS NULL
                AND (priority, rank, seq) > (after_priority, after_rank, after_seq)
            ORDER BY priority, rank, seq LIMIT size
        ) AS job
        ORDER BY priority, rank, seq LIMIT size
    ) AS next;
END $$;
