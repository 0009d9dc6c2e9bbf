-- Floors, which let claims and wakes leap over the dead rows that an old snapshot keeps.
--
-- A queue's floor is a seq. In every snapshot, no ready job of the queue, parked or not, has a seq below it. So parking
-- and waking need not think of it, and a job can get below it in only two ways:
--
--   - It becomes ready with an old seq, or moves in from another queue. Its writer then adds a row to `floor_notes`,
--     which lowers the floor from the same commit.
--   - Its writer commits late. So a floor rises only to a `bound` that was drawn from the sequence earlier, and only
--     once every transaction that then shared the write lock has ended. All seqs and notes below it are then visible.
--
-- A new floor is 0, with the bound 0. So it first rises once those who could not see it, and left no note, have ended.
--
-- Floors hold nothing that cannot be found again, and a queue has one only while its claims meet many dead rows.

-- Has the rest of the transaction read floors. An exchange calls this only if there are any, to spare it the probes.
CREATE FUNCTION treadle.use_floors() RETURNS text LANGUAGE sql AS $$
    SELECT set_config('treadle_floors.used', 'yes', true)
$$;

-- Returns the queue's floor, or 0, which is always safe. It reads the newest version, as `gate_row` does.
CREATE FUNCTION treadle.floor_of(in_queue text) RETURNS bigint LANGUAGE plpgsql STABLE AS $$
DECLARE
    stored_seq bigint;
    first_note bigint;
BEGIN
    IF current_setting('treadle_floors.used', true) IS DISTINCT FROM 'yes' THEN
        RETURN 0;
    END IF;
    SELECT seq, notes_from INTO stored_seq, first_note FROM treadle.floors
    WHERE queue >= in_queue AND queue <= in_queue ORDER BY queue DESC LIMIT 1;
    IF NOT FOUND THEN
        RETURN 0;
    END IF;
    RETURN least(stored_seq, (
        SELECT seq FROM treadle.floor_notes WHERE queue = in_queue AND seq < stored_seq AND number >= first_note
        ORDER BY seq LIMIT 1
    ));
END $$;

-- Returns a place before every job that a claim could take from the queue. Its seq is below those of all of them.
-- Call it in the statement that reads the jobs: a later snapshot may have new jobs on both sides of the place.
CREATE FUNCTION treadle.queue_start(in_queue text) RETURNS float8[] LANGUAGE plpgsql STABLE AS $$
DECLARE
    lowest bigint := treadle.floor_of(in_queue);
BEGIN
    IF lowest = 0 THEN
        RETURN '{-2147483648, 0, 0}';
    END IF;
    RETURN ARRAY[coalesce((
        SELECT priority FROM treadle.live
        WHERE queue = in_queue AND state = 'ready' AND parked_on IS NULL AND priority < 0 AND seq >= lowest
        ORDER BY priority LIMIT 1
    ), 0), 0, lowest - 1];
END $$;

-- Returns the same for a lane's jobs that are parked on a gate, whose lock keeps others from parking there meanwhile.
CREATE FUNCTION treadle.gate_start(gate_name text, in_lane bigint, in_queue text)
RETURNS float8[] LANGUAGE plpgsql STABLE AS $$
DECLARE
    lowest bigint := treadle.floor_of(in_queue);
BEGIN
    IF lowest = 0 THEN
        RETURN '{-2147483648, 0, 0}';
    END IF;
    RETURN ARRAY[coalesce((
        SELECT priority FROM treadle.live
        WHERE parked_on = gate_name AND lane = in_lane AND priority < 0 AND seq >= lowest ORDER BY priority LIMIT 1
    ), 0), 0, lowest - 1];
END $$;

-- Notes that a job with this seq, which is not new, is ready in the queue. One snapshot may hide a floor.
CREATE FUNCTION treadle.lower_floor(in_queue text, job_seq bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF treadle.has_one_snapshot() OR EXISTS (SELECT FROM treadle.floors WHERE queue = in_queue) THEN
        INSERT INTO treadle.floor_notes VALUES (in_queue, job_seq);
    END IF;
END $$;

-- Returns whether many pages of dead rows lie before the queue's first job. One look marks the index entries of the
-- rows that no snapshot needs, so only a second look tells.
CREATE FUNCTION treadle.has_dead_front(in_queue text) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    pages bigint;
BEGIN
    FOR look IN 1 .. 2 LOOP
        pages := pg_stat_get_xact_blocks_fetched('treadle.live'::regclass);
        PERFORM FROM treadle.live WHERE queue = in_queue AND state = 'ready' AND parked_on IS NULL
        ORDER BY priority, rank, seq LIMIT 1;
        IF pg_stat_get_xact_blocks_fetched('treadle.live'::regclass) - pages < ${FLOOR_PAGES} THEN
            RETURN false;
        END IF;
    END LOOP;
    RETURN true;
END $$;

-- Returns the lowest seq of the queue's ready jobs, or NULL if it has none. It reads from one snapshot, since a job
-- that parks or is woken goes from one index to the other.
CREATE FUNCTION treadle.lowest_ready_seq(in_queue text) RETURNS bigint LANGUAGE plpgsql STABLE AS $$
DECLARE
    lowest bigint := treadle.floor_of(in_queue);
BEGIN
    RETURN (
        WITH RECURSIVE lanes AS (
            (SELECT lane, queue FROM treadle.live
            WHERE holder IS NULL AND (state <> 'ready' OR parked_on IS NOT NULL OR priority <> 0 OR rank <> 0)
            ORDER BY lane DESC LIMIT 1)
            UNION ALL
            SELECT lower.* FROM lanes, LATERAL (
                SELECT lane, queue FROM treadle.live WHERE lane < lanes.lane
                    AND holder IS NULL AND (state <> 'ready' OR parked_on IS NOT NULL OR priority <> 0 OR rank <> 0)
                ORDER BY lane DESC LIMIT 1
            ) AS lower
        )
        SELECT least(min(first.seq), (
            SELECT seq FROM treadle.live WHERE queue = in_queue AND state = 'ready' AND parked_on IS NULL
                AND priority = 0 AND rank = 0 AND seq >= lowest
            ORDER BY seq LIMIT 1
        ))
        FROM lanes, LATERAL (
            SELECT seq FROM treadle.live WHERE lane = lanes.lane AND state = 'ready' AND seq >= lowest
                AND holder IS NULL AND (parked_on IS NOT NULL OR priority <> 0 OR rank <> 0)
            ORDER BY seq LIMIT 1
        ) AS first
        WHERE lanes.queue = in_queue
    );
END $$;

-- Lists the transactions that share the write lock. A prepared one is NULL, as it no longer has its earlier name.
CREATE FUNCTION treadle.open_writers() RETURNS text[] LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(
        SELECT CASE WHEN pid IS NOT NULL THEN virtualtransaction END FROM pg_catalog.pg_locks
        WHERE locktype = 'advisory' AND objsubid = 1
            AND (classid::bigint << 32 | objid::bigint) = treadle.lock_key('write')
            AND database = (SELECT oid FROM pg_catalog.pg_database WHERE datname = current_database())
    );
END $$;

-- Returns whether this role may call `open_writers`. A view gives no right to the function that it calls.
CREATE FUNCTION treadle.may_list_writers() RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT has_table_privilege('pg_catalog.pg_locks', 'SELECT')
        AND has_function_privilege('pg_catalog.pg_lock_status()', 'EXECUTE')
$$;

-- Raises the queue's floor. It first makes one if that is needed, and now and then deletes one that no longer is.
CREATE FUNCTION treadle.raise_floor(in_queue text, now bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    known record;
    new_bound bigint;
    open_now text[];
BEGIN
    IF treadle.has_one_snapshot() OR NOT treadle.may_list_writers() THEN
        RETURN;
    ELSIF NOT pg_try_advisory_xact_lock(treadle.lock_key('floors')) THEN
        RETURN;
    END IF;
    SELECT ctid, * INTO known FROM treadle.floors
    WHERE queue >= in_queue AND queue <= in_queue ORDER BY queue DESC LIMIT 1;
    IF known.ctid IS NULL OR known.needed_at < now - 30 * ${SECOND} THEN
        IF NOT treadle.has_dead_front(in_queue) THEN
            DELETE FROM treadle.floors WHERE ctid = known.ctid;
            RETURN;
        ELSIF known.ctid IS NULL THEN
            INSERT INTO treadle.floors (queue, writers, needed_at) VALUES (in_queue, treadle.open_writers(), now);
            RETURN;
        END IF;
        known.needed_at := now;
    END IF;
    -- The order matters: the bound, then the writers, and then a new snapshot for the jobs.
    new_bound := nextval('treadle.seq');
    open_now := treadle.open_writers();
    IF NOT (open_now && known.writers OR array_position(open_now, NULL) IS NOT NULL) THEN
        known.seq := least(known.bound, treadle.lowest_ready_seq(in_queue));
        DELETE FROM treadle.floor_notes WHERE queue = in_queue AND number >= known.notes_from AND number < known.bound;
        known.notes_from := known.bound;
        known.bound := new_bound;
        known.writers := open_now;
    END IF;
    UPDATE treadle.floors SET (seq, notes_from, bound, writers, needed_at)
        = (known.seq, known.notes_from, known.bound, known.writers, known.needed_at)
    WHERE ctid = known.ctid;
END $$;

-- Deletes the floors that no exchange attends to, and up to `most` notes of queues with none. Returns how many notes.
CREATE FUNCTION treadle.prune_floors(now bigint, most integer) RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    batch tid[];
BEGIN
    IF NOT pg_try_advisory_xact_lock(treadle.lock_key('floors')) THEN
        RETURN 0;
    END IF;
    DELETE FROM treadle.floors WHERE queue >= '' AND needed_at < now - 600 * ${SECOND};
    batch := ARRAY(
        SELECT ctid FROM treadle.floor_notes
        WHERE queue >= '' AND queue <> ALL (ARRAY(SELECT queue FROM treadle.floors WHERE queue >= '')) LIMIT most
    );
    DELETE FROM treadle.floor_notes WHERE ctid = ANY (batch);
    RETURN cardinality(batch);
END $$;
