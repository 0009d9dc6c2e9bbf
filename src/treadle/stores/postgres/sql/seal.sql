-- The check before every write: that the store is not sealed, and that the writer's release may still use it.
--
-- A writer shares the write lock until its transaction ends, and reads `meta` once it has the lock. A seal and a
-- migration take the lock for themselves. So they wait out open writes, and every later write sees what they did.
--
-- The two hot paths, `add_plain_job` and `entry_exchange`, read `meta` in a query that they make anyway.

-- Waits for a share of the write lock, and returns true. It gives up before the client's deadline.
CREATE FUNCTION treadle.share_write_lock() RETURNS boolean LANGUAGE sql
SET lock_timeout = ${LOCK_TIMEOUT_MS} AS $$
    SELECT pg_advisory_xact_lock_shared(treadle.lock_key('write')) IS NOT NULL
$$;

-- Returns whether `meta` has changed since the transaction's snapshot, which only locking its row can show.
CREATE FUNCTION treadle.meta_is_stale() RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    IF treadle.has_one_snapshot() THEN
        PERFORM FROM treadle.meta WHERE treadle_format > 0 FOR SHARE;
    END IF;
    RETURN false;
EXCEPTION WHEN serialization_failure THEN
    RETURN true;
END $$;

-- Takes a share of the write lock, and returns NULL if a client of this release may write. Otherwise it returns
-- {"closed": the row of `meta`}, or {"closed": null} if the transaction's snapshot is too old to show that row. It
-- raises no error, so a user's transaction stays usable.
CREATE FUNCTION treadle.write_refusal(release integer[], in_user_transaction boolean, obeys_seal boolean)
RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    sealed boolean;
    oldest text;
    touched boolean;  -- some transaction has locked or replaced the row
BEGIN
    IF NOT pg_try_advisory_xact_lock_shared(treadle.lock_key('write')) THEN
        IF in_user_transaction THEN
            PERFORM pg_advisory_xact_lock_shared(treadle.lock_key('write'));
        ELSE
            PERFORM treadle.share_write_lock();
        END IF;
    END IF;
    -- The test is always true. It gives a plan with no sequential scan to a session that has turned those off.
    SELECT seal ->> 0 = 'writes', oldest_release, xmax <> 0 INTO sealed, oldest, touched
    FROM treadle.meta WHERE treadle_format > 0;
    IF in_user_transaction AND (touched OR NOT FOUND) THEN
        IF NOT FOUND OR treadle.meta_is_stale() THEN
            RETURN '{"closed": null}';
        END IF;
    END IF;
    IF (sealed AND obeys_seal) OR release < string_to_array(oldest, '.')::integer[] THEN
        RETURN (SELECT format('{"closed": %s}', to_json(meta)) FROM treadle.meta WHERE treadle_format > 0);
    END IF;
    RETURN NULL;
END $$;

-- Runs `write_refusal` for the SQL interface, and raises an error for a refusal.
CREATE FUNCTION treadle.check_writable() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    closed jsonb := treadle.write_refusal(NULL, true, true)::jsonb -> 'closed';
BEGIN
    IF closed = 'null' THEN
        RAISE serialization_failure USING
            MESSAGE = 'The job store was sealed, unsealed or migrated after this transaction began.';
    ELSIF closed IS NOT NULL THEN
        RAISE object_not_in_prerequisite_state USING MESSAGE = format(
            'The job store is sealed, and nothing was written: %s. `treadle unseal` opens it again.',
            closed -> 'seal' ->> 1);
    END IF;
END $$;

-- Sets the seal to the fields of `Seal`, or lifts it for null. Returns false, with nothing written, if other writes
-- stay open. New writes queue behind this call, so it waits only as long as theirs do.
CREATE FUNCTION treadle.entry_seal(request jsonb, now bigint DEFAULT NULL) RETURNS json LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(treadle.lock_key('write'));
    UPDATE treadle.meta SET seal = nullif(request, 'null') WHERE seal IS DISTINCT FROM nullif(request, 'null');
    PERFORM treadle.notify_workers();
    RETURN 'true';
EXCEPTION WHEN lock_not_available THEN
    RETURN 'false';
END $$;

-- Returns the fields of `Seal`, or null.
CREATE FUNCTION treadle.entry_sealed(request jsonb, now bigint DEFAULT NULL) RETURNS json LANGUAGE sql STABLE AS $$
    SELECT coalesce(seal, 'null')::json FROM treadle.meta WHERE treadle_format > 0
$$;
