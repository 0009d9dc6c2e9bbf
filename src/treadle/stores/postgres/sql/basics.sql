-- Small parts that the other files share.

CREATE FUNCTION treadle.clock() RETURNS bigint LANGUAGE sql AS $$
    SELECT (date_part('epoch', clock_timestamp()) * 1000000)::bigint
$$;

-- A hash needs no row, which an open transaction that was first to use a lane would keep locked.
CREATE FUNCTION treadle.lane_of(queue text, task text) RETURNS bigint LANGUAGE sql IMMUTABLE AS $$
    SELECT ('x' || left(md5(queue || E'\n' || task), 16))::bit(64)::bigint
$$;

CREATE FUNCTION treadle.lock_key(name text) RETURNS bigint LANGUAGE sql IMMUTABLE AS $$
    SELECT hashtextextended('treadle.' || name, 0)
$$;

CREATE FUNCTION treadle.is_finished(state text) RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT state IN ('completed', 'failed', 'cancelled')
$$;

CREATE FUNCTION treadle.is_large(args text) RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT octet_length(args) > 1024
$$;

CREATE FUNCTION treadle.texts(list jsonb) RETURNS text[] LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN ARRAY(SELECT jsonb_array_elements_text(list));
END $$;

CREATE FUNCTION treadle.large_args(job_id text) RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT args FROM treadle.payloads WHERE id = job_id);
END $$;

-- Undoes the call. `reason` is a JSON list, which `try_change` returns as a value.
CREATE FUNCTION treadle.refuse(message text, reason json) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    RAISE EXCEPTION USING ERRCODE = 'TR001', MESSAGE = message, DETAIL = reason::text;
END $$;

-- A notifying transaction holds a lock of the whole server through its commit, so only one at a time does.
-- Listeners look again shortly after each notification, for the commits that overlapped it.
CREATE FUNCTION treadle.ring() RETURNS boolean LANGUAGE sql AS $$
    SELECT CASE WHEN pg_try_advisory_xact_lock(treadle.lock_key('ring'))
        THEN pg_notify('treadle.wake', '') IS NOT NULL ELSE false END
$$;

CREATE FUNCTION treadle.ring_at_commit() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    rang boolean := treadle.ring();  -- an assignment skips the executor, which PERFORM would start
BEGIN
    RETURN NULL;
END $$;

-- Deferred, so that a user's long transaction does not keep the others from ringing. A condition is parsed again for
-- each statement, so this one is a single constant.
CREATE CONSTRAINT TRIGGER ring AFTER INSERT ON treadle.moves INITIALLY DEFERRED FOR EACH ROW
    WHEN (NEW.state = ANY ('{ready, scheduled, retrying, waiting}')) EXECUTE FUNCTION treadle.ring_at_commit();
CREATE CONSTRAINT TRIGGER ring AFTER INSERT ON treadle.wakeups INITIALLY DEFERRED FOR EACH ROW
    EXECUTE FUNCTION treadle.ring_at_commit();

-- Every function that is called from outside needs this. A queue's statistics are always out of date, and a plan
-- made for an empty table would stay in use after a million jobs arrived. For the same reason, no query takes min() of
-- an index: where few rows are expected, that is planned as reading them all.
CREATE FUNCTION treadle.pin_plans(entry regproc) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE format('ALTER FUNCTION %s SET enable_seqscan = off SET enable_bitmapscan = off SET enable_hashjoin = off
        SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan', entry::oid::regprocedure);
END $$;
