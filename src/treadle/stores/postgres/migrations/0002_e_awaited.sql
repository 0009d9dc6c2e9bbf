-- The marks that waiters put on jobs. A job may have several, so that no waiter ever waits for another's row. The
-- table is not logged, so a mark costs no write to disk. Waiters mark their jobs again after a restart or a failover.
CREATE UNLOGGED TABLE treadle.awaited (id text COLLATE "C" NOT NULL, until bigint NOT NULL);
CREATE INDEX awaited_id ON treadle.awaited (id);
CREATE INDEX awaited_until ON treadle.awaited (until);
