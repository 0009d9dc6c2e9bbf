-- A job that runs while its ordered gates are replaced gets a negative place.
DROP INDEX treadle.ordered_gate_jobs_order;
CREATE INDEX ordered_gate_jobs_order ON treadle.ordered_gate_jobs (gate, place);
