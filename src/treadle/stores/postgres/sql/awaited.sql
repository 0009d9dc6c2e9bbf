-- Telling waiters that their jobs have changed. Marks go by the server's own clock.

-- Takes {"ids", "lasts"}, marks those jobs, and deletes some marks that have ended. Returns false if it may not write.
CREATE FUNCTION treadle.entry_mark(request jsonb, now bigint DEFAULT NULL) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    marked_at bigint := treadle.clock();
BEGIN
    IF current_setting('transaction_read_only')::boolean THEN
        RETURN 'false';
    END IF;
    DELETE FROM treadle.awaited WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM treadle.awaited WHERE until < marked_at ORDER BY until LIMIT 2000 FOR UPDATE SKIP LOCKED));
    INSERT INTO treadle.awaited
    SELECT jsonb_array_elements_text(request -> 'ids'), marked_at + (request ->> 'lasts')::bigint;
    RETURN 'true';
END $$;

-- Notifies the waiters of the marked jobs among these. The ids are the keys of `by_id`, and the first item of each list
-- in `lists`. They are read only while some job is marked.
CREATE FUNCTION treadle.notify_waiters(by_id jsonb, lists jsonb) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF by_id = '{}' AND lists = '[]' THEN
        RETURN;
    ELSIF (SELECT until FROM treadle.awaited ORDER BY until DESC LIMIT 1) > treadle.clock() THEN
        PERFORM pg_notify('treadle.ends', id) FROM treadle.awaited WHERE id = ANY (ARRAY(
            SELECT jsonb_object_keys(by_id) UNION ALL SELECT list ->> 0 FROM jsonb_array_elements(lists) AS list));
    END IF;
END $$;

-- Notifies the waiters of one job, if it is marked.
CREATE FUNCTION treadle.notify_waiter(job_id text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_notify('treadle.ends', id) FROM treadle.awaited WHERE id = job_id;
END $$;
