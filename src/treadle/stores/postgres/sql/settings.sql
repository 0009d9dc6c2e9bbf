-- The store calls the functions named call_*. One that waits for a lock gives up before the client does, so that it
-- does not land after the caller was told that it failed. In a user's transaction, that is for the user to decide.
DO $$
DECLARE
    entry record;
BEGIN
    FOR entry IN
        SELECT oid, proname FROM pg_proc
        WHERE pronamespace = (SELECT relnamespace FROM pg_class WHERE oid = 'treadle.meta'::regclass)
            AND starts_with(proname, 'call_')
    LOOP
        PERFORM treadle.pin_plans(entry.oid);
        IF right(entry.proname, 3) <> '_in' THEN
            EXECUTE format('ALTER FUNCTION %s SET lock_timeout = 2000', entry.oid::regprocedure);
        END IF;
    END LOOP;
END $$;
