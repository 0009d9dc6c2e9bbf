-- Small parts that the other files share. The schema `treadle` stands for the namespace, and migration.py fills in
-- constants from Python. The tables are in ../migrations/.
--
-- Locks are taken in this order: the write lock, a call's own lock, bounded queues, custom ids, dedupe keys, jobs,
-- records, gates (gate_locks.sql), the lease owner's row. A function that needs an earlier lock later skips what is
-- locked. The exception is a change that both patches and adds jobs, which is sent again if it deadlocks.

-- Every job.
CREATE VIEW treadle.stored AS TABLE treadle.live UNION ALL TABLE treadle.running UNION ALL TABLE treadle.history;

-- Returns the time in microseconds. Unlike now(), it moves on during a transaction.
CREATE FUNCTION treadle.clock() RETURNS bigint LANGUAGE sql AS $$
    SELECT (date_part('epoch', clock_timestamp()) * 1000000)::bigint
$$;

-- Returns the number of the lane for a queue and a task. It is a hash, since a row in a table of lanes would stay
-- locked by the open transaction that first used the lane.
CREATE FUNCTION treadle.lane_of(queue text, task text) RETURNS bigint LANGUAGE sql STABLE AS $$
    SELECT ('x' || left(encode(sha256(convert_to(queue || E'\n' || task, 'UTF8')), 'hex'), 16))::bit(64)::bigint
$$;

-- Returns the number of this namespace's advisory lock of that name.
CREATE FUNCTION treadle.lock_key(name text) RETURNS bigint LANGUAGE sql IMMUTABLE AS $$
    SELECT hashtextextended('treadle.' || name, 0)
$$;

-- Returns whether the transaction reads from one snapshot, which only a user's may.
CREATE FUNCTION treadle.has_one_snapshot() RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT current_setting('transaction_isolation') IN ('repeatable read', 'serializable')
$$;

-- Returns whether jobs in this state are kept in `history`.
CREATE FUNCTION treadle.is_finished(state text) RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT state IN (${FINISHED})
$$;

-- Returns whether these arguments are kept in `payloads`.
CREATE FUNCTION treadle.is_large(args text) RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT octet_length(args) > ${LARGE_ARGS_BYTES}
$$;

-- Converts a JSON list of strings to an array.
CREATE FUNCTION treadle.text_array(list jsonb) RETURNS text[] LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN ARRAY(SELECT jsonb_array_elements_text(list));
END $$;

-- Returns just the first of the items if all are equal, and otherwise all of them.
CREATE FUNCTION treadle.once_if_equal(items anyarray) RETURNS anyarray LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN items[1] = ALL (items) THEN items[:1] ELSE items END
$$;

-- Returns a job's arguments from `payloads`.
CREATE FUNCTION treadle.large_args(job_id text) RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT args FROM treadle.payloads WHERE id = job_id);
END $$;

-- Raises an error that undoes the call. `reason` is a JSON list, [kind, details...], which `try_change` returns.
CREATE FUNCTION treadle.refuse(message text, reason json) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    RAISE EXCEPTION USING ERRCODE = 'TR001', MESSAGE = message, DETAIL = reason::text;
END $$;

-- Notifies listening workers, unless another transaction is doing so. A notifying transaction holds a lock of the whole
-- server through its commit, so producers that all notified would commit one by one. Listeners look again shortly after
-- each notification, for the commits that overlapped it.
CREATE FUNCTION treadle.notify_workers() RETURNS boolean LANGUAGE sql AS $$
    SELECT CASE WHEN pg_try_advisory_xact_lock(treadle.lock_key('notify'))
        THEN pg_notify('treadle.wake', '') IS NOT NULL ELSE false END
$$;

-- The trigger function that calls `notify_workers`.
CREATE FUNCTION treadle.notify_at_commit() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    notified boolean := treadle.notify_workers();  -- an assignment skips the executor, which PERFORM would start
BEGIN
    RETURN NULL;
END $$;

-- These triggers wait for the commit, so that a user's long transaction does not keep others from notifying. WHEN is
-- parsed again for each statement, so its list of states is a single constant.
CREATE CONSTRAINT TRIGGER notify_workers AFTER INSERT ON treadle.moves INITIALLY DEFERRED FOR EACH ROW
    WHEN (NEW.state = ANY ('{ready, scheduled, retrying, waiting}')) EXECUTE FUNCTION treadle.notify_at_commit();
CREATE CONSTRAINT TRIGGER notify_workers AFTER INSERT ON treadle.wakeups INITIALLY DEFERRED FOR EACH ROW
    EXECUTE FUNCTION treadle.notify_at_commit();
