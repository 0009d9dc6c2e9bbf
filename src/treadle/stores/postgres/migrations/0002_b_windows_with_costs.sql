-- Format 2: costs. A start's `number`, and its gate's `starts`, now add up costs.

ALTER TABLE treadle.rate_starts ADD cost bigint NOT NULL DEFAULT 1;
ALTER TABLE treadle.gates ADD reservations jsonb;  -- see costs.sql
