-- Starting limited jobs as one set, which costs a fraction of `start_or_park` for each. It does only what that function
-- would do to the same jobs in turn, and stops at the first job that may have to park. All here needs the gates' locks.

-- One job's pass through one gate.
CREATE TYPE treadle.pass AS (
    turn bigint,  -- the job's position in the set, from 1
    id text,
    gate text,
    kind text,  -- 'permit', 'window', 'bucket', 'fair' or 'ordered'
    most bigint,  -- the gate's effective max
    period bigint,
    number bigint,  -- of a window: the number of this start
    level float8,  -- the permits held or the tokens drawn, with this start; or a fair key's rank, before it
    rule_name text,
    address tid,  -- of the gate's row in `gates` or `ranks`, if it has one
    next_turn bigint,  -- of the set's next pass through the gate
    forgotten bigint  -- of a window
);

-- Works out the passes of jobs that start in this order, and writes nothing. `admitted` is how many of the jobs all
-- rules let through. `rules` is as `rules_of` returns it.
CREATE FUNCTION treadle.plan_passes(
    jobs tid[], rules jsonb, now bigint, OUT passes treadle.pass[], OUT kinds text[], OUT admitted integer
) LANGUAGE plpgsql AS $$
DECLARE
    has_overrides boolean := EXISTS (SELECT FROM treadle.records WHERE scope IN ('${OVERRIDES}', '${GATE_PAUSES}'));
BEGIN
    WITH applied AS MATERIALIZED (
        SELECT task, rule, rule ->> 'name' AS name, (rule -> 'keyed')::boolean AS keyed,
            (rule ->> 'max')::bigint AS most, (rule ->> 'period')::bigint AS period,
            (rule ->> 'burst')::bigint AS burst,
            CASE WHEN rule ? 'cost' THEN 'cost' WHEN rule ? 'kind' THEN rule ->> 'kind'
                WHEN rule ->> 'period' IS NULL THEN 'permit' WHEN rule ->> 'burst' IS NULL THEN 'window'
                ELSE 'bucket' END AS kind
        FROM jsonb_each(rules) AS each (task, listed), jsonb_array_elements(listed) AS rule
    ), named AS (  -- a gate is NULL if the job lacks its key
        SELECT turn, id, rank, rule, name, most, period, burst, kind, CASE
            WHEN kind = 'ordered' THEN treadle.ordered_gate_for(ordered_gates, name)
            WHEN keyed THEN name || '#' || key ELSE name END COLLATE "C" AS gate
        FROM (
            SELECT turn, id, rank, ordered_gates, applied.*, CASE WHEN keyed THEN treadle.key_for(keys, rule) END AS key
            FROM unnest(jobs) WITH ORDINALITY AS each (address, turn),
                LATERAL (SELECT * FROM treadle.live WHERE ctid = address OFFSET 0) AS job JOIN applied USING (task)
            OFFSET 0
        ) AS governed
        WHERE key IS DISTINCT FROM '${EXEMPT}' OR kind = 'fair' OR kind = 'ordered' AND ordered_gates IS NOT NULL
    ), counted AS (  -- `nth` counts the set's passes through the gate
        SELECT turn, id, rank, rule, name, period, burst, kind, gate, row_number() OVER at_gate AS nth,
            lead(turn) OVER at_gate AS next_turn,
            CASE WHEN has_overrides THEN treadle.max_of(gate, rule) ELSE most END AS most,
            gate IS NULL OR has_overrides AND treadle.paused_until(gate, rule) > now
                OR coalesce(lag(turn) OVER at_gate = turn OR lag(rule) OVER at_gate <> rule, false) AS is_unusual
        FROM named WINDOW at_gate AS (PARTITION BY gate ORDER BY turn ROWS UNBOUNDED PRECEDING)
    ), measured AS (
        SELECT counted.*, stored, coalesce(found.address, ranked.address) AS address,
            coalesce((stored).starts, 0) + nth AS number, CASE kind
                WHEN 'permit' THEN coalesce((stored).held, 0) + nth
                WHEN 'bucket' THEN treadle.drawn_now(stored, period, most, now) + nth
                WHEN 'fair' THEN coalesce(ranked.rank, 0) END AS level
        FROM counted
            LEFT JOIN LATERAL (
                SELECT * FROM treadle.gate_row(gate) WHERE kind NOT IN ('fair', 'ordered') OFFSET 0) AS found ON true
            LEFT JOIN LATERAL (SELECT * FROM treadle.rank_row(gate) WHERE kind = 'fair' OFFSET 0) AS ranked ON true
        OFFSET 0
    )
    SELECT array_agg(ROW(turn, id, gate, kind, most, period, number, level, name, address, next_turn,
            coalesce((stored).forgotten, 0))::treadle.pass),
        array_agg(DISTINCT kind),
        coalesce(min(turn) FILTER (WHERE is_unusual OR NOT CASE kind
            WHEN 'permit' THEN level <= most
            WHEN 'bucket' THEN level <= burst
            WHEN 'window' THEN number <= most OR nth <= most AND coalesce(
                treadle.fits_at(stored, rule || jsonb_build_object('max', most), nth) <= now, true)
            WHEN 'fair' THEN nth = 1 AND rank >= level
            ELSE kind = 'ordered' END) - 1, cardinality(jobs))
    INTO passes, kinds, admitted FROM measured;
END $$;

-- Returns, by each job's turn, the rank that `take_turn` would give its fair key.
CREATE FUNCTION treadle.plan_turns(passes treadle.pass[]) RETURNS float8[] LANGUAGE plpgsql STABLE AS $$
DECLARE
    pass treadle.pass;
    fair_name text;
    front float8;
    ranks float8[];
BEGIN
    FOR pass IN SELECT * FROM unnest(passes) WHERE kind = 'fair' ORDER BY rule_name COLLATE "C", turn LOOP
        IF pass.rule_name IS DISTINCT FROM fair_name THEN
            fair_name := pass.rule_name;
            front := treadle.rank_of(fair_name);
        END IF;
        front := greatest(front, pass.level);
        ranks[pass.turn] := front + 1 / pass.most::float8;
    END LOOP;
    RETURN ranks;
END $$;

-- Records the passes of the first `started` jobs, as `pass_gate` and `take_turn` do. Returns the permits that they
-- took, as `start_jobs` takes them.
CREATE FUNCTION treadle.record_passes(
    passes treadle.pass[], kinds text[], new_ranks float8[], started integer, now bigint
) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    permits_taken jsonb;
BEGIN
    IF 'permit' = ANY (kinds) THEN
        SELECT jsonb_object_agg(id, gates) INTO permits_taken FROM (
            SELECT id COLLATE "C", array_agg(gate)::text AS gates FROM unnest(passes)
            WHERE kind = 'permit' AND turn <= started GROUP BY 1
        ) AS each;
    END IF;
    IF 'window' = ANY (kinds) THEN
        WITH taken AS (SELECT * FROM unnest(passes) WHERE kind = 'window' AND turn <= started), noted AS (
            INSERT INTO treadle.rate_starts SELECT gate, number, now, 1 FROM taken
        )
        DELETE FROM treadle.rate_starts WHERE ctid = ANY (ARRAY(
            SELECT old.ctid FROM taken, LATERAL (
                SELECT ctid FROM treadle.rate_starts
                WHERE gate = taken.gate AND number > forgotten AND number <= taken.number - most OFFSET 0
            ) AS old
            WHERE coalesce(next_turn > started, true) AND taken.number - most > forgotten
        ));
    END IF;
    IF kinds && '{permit, window, bucket}' THEN
        IF EXISTS (SELECT FROM unnest(passes) WHERE address IS NULL) THEN
            INSERT INTO treadle.gates (name, held, starts, drawn, drawn_at, idle_at)
            SELECT gate, CASE kind WHEN 'permit' THEN level ELSE 0 END, CASE kind WHEN 'window' THEN number ELSE 0 END,
                CASE kind WHEN 'bucket' THEN level ELSE 0 END, CASE kind WHEN 'bucket' THEN now ELSE 0 END,
                CASE kind WHEN 'permit' THEN 0 WHEN 'window' THEN now + period
                    ELSE now + treadle.refill_time(level, period, most) END
            FROM unnest(passes) WHERE address IS NULL AND kind IN ('permit', 'window', 'bucket')
                AND turn <= started AND coalesce(next_turn > started, true);
        END IF;
        UPDATE treadle.gates SET held = CASE kind WHEN 'permit' THEN level ELSE held END,
            starts = CASE kind WHEN 'window' THEN number ELSE starts END,
            forgotten = greatest(gates.forgotten, CASE kind WHEN 'window' THEN number - most END),
            drawn = CASE kind WHEN 'bucket' THEN level ELSE drawn END,
            drawn_at = greatest(drawn_at, CASE kind WHEN 'bucket' THEN now END),
            idle_at = CASE kind WHEN 'permit' THEN idle_at WHEN 'window' THEN greatest(idle_at, now + period)
                ELSE greatest(drawn_at, now) + treadle.refill_time(level, period, most) END
        FROM unnest(passes) WHERE gates.ctid = address AND kind <> 'fair'
            AND turn <= started AND coalesce(next_turn > started, true);
    END IF;
    IF 'fair' = ANY (kinds) THEN
        PERFORM treadle.save_rank(rule_name, front, NULL) FROM (
            SELECT rule_name COLLATE "C", max(level) AS front FROM unnest(passes)
            WHERE kind = 'fair' AND turn <= started GROUP BY 1
        ) AS each WHERE front > treadle.rank_of(rule_name);
        WITH taken AS (SELECT * FROM unnest(passes) WHERE kind = 'fair' AND turn <= started), added AS (
            INSERT INTO treadle.ranks SELECT gate, new_ranks[turn], treadle.rank_forgotten_at(now) FROM taken
            WHERE address IS NULL
        )
        UPDATE treadle.ranks SET rank = new_ranks[turn], forget_at = treadle.rank_forgotten_at(now)
        FROM taken WHERE ranks.ctid = address;
    END IF;
    RETURN permits_taken;
END $$;

-- Takes the permits of the first of these locked jobs, which are in order, and wakes the jobs in line behind them. The
-- caller does the starting. It stops before a job that may have to park, that must wake another at a real gate, or that
-- a woken job would be ahead of. The other results are those of `start_or_park`, for the whole set.
CREATE FUNCTION treadle.pass_together(
    jobs tid[], rules jsonb, now bigint,
    OUT chosen tid[], OUT permits_taken jsonb, OUT woken integer, OUT first_woken float8[]
) LANGUAGE plpgsql AS $$
DECLARE
    plan record := treadle.plan_passes(jobs, rules, now);
    ranks float8[] := CASE WHEN 'fair' = ANY (plan.kinds) THEN treadle.plan_turns(plan.passes) END;
    job record;
    started integer := plan.admitted;
    last_turn bigint := 0;
    earliest float8[];  -- no job that these starts wake has an earlier place
    earliest_so_far float8[];  -- the same, with the job in hand
    ordered_ids text[];
    leads treadle.lead[];
    earlier_leads integer := 0;  -- how many of `leads` are of jobs before the one in hand
    next record;
BEGIN
    -- A row for each gate that woke a job, or one if none did.
    FOR job IN
        SELECT turn, id, ARRAY[priority, rank, seq] AS place, ordered_gates IS NOT NULL AS is_ordered,
            expires_at <= now OR ordered_gates IS NOT NULL AND EXISTS (
                SELECT FROM jsonb_array_elements(ordered_gates) AS entry WHERE candidate.id <> (
                    SELECT id FROM treadle.ordered_gate_jobs WHERE gate = entry ->> 0 ORDER BY place LIMIT 1)
            ) OR NOT treadle.is_line(woken_by) AND (
                SELECT lane FROM treadle.live WHERE parked_on = woken_by AND lane <= candidate.lane
                ORDER BY lane DESC LIMIT 1
            ) = lane AS needs_decision,
            CASE WHEN treadle.is_line(woken_by) THEN (
                SELECT ROW(woken_by, candidate.lane, candidate.priority, candidate.seq, size, coalesce(ranks[turn], 0),
                    array_agg(ctid), min(seq), bool_and(is_simple) AND (
                        SELECT seq FROM treadle.leaders WHERE line = woken_by AND seq > candidate.seq
                        ORDER BY seq LIMIT 1
                    ) IS NULL)::treadle.lead
                FROM (
                    SELECT ctid, seq,
                        keys -> 1 IS NULL OR coalesce(treadle.fair_line(lane, priority, keys) = woken_by, true)
                            AS is_simple
                    FROM treadle.live WHERE parked_on = woken_by AND lane = candidate.lane
                        AND (priority, rank, seq) > (candidate.priority, 0, candidate.seq)
                    ORDER BY priority, rank, seq LIMIT size
                ) AS behind
            ) END AS lead
        FROM (
            SELECT turn, id, lane, priority, rank, seq, expires_at, ordered_gates,
                CASE WHEN woken_from IS NOT NULL THEN treadle.wake_size(rules -> task) END AS size,
                unnest(coalesce(woken_from, '{NULL}')) AS woken_by
            FROM unnest(jobs[:plan.admitted]) WITH ORDINALITY AS each (address, turn),
                LATERAL (SELECT * FROM treadle.live WHERE ctid = address OFFSET 0) AS locked
        ) AS candidate
    LOOP
        IF job.turn > last_turn THEN
            last_turn := job.turn;
            earliest := earliest_so_far;
            earlier_leads := coalesce(cardinality(leads), 0);
        END IF;
        IF job.needs_decision OR job.place > earliest THEN
            started := job.turn - 1;
            leads := leads[:earlier_leads];
            ordered_ids := array_remove(ordered_ids, job.id);
            EXIT;
        END IF;
        IF job.is_ordered THEN
            ordered_ids := array_append(ordered_ids, job.id);
        END IF;
        CONTINUE WHEN (job.lead).line IS NULL;
        leads := array_append(leads, job.lead);
        IF (job.lead).first_seq IS NOT NULL THEN
            earliest_so_far := least(earliest_so_far, ARRAY[job.place[1], (job.lead).key_rank, (job.lead).first_seq]);
        END IF;
    END LOOP;
    chosen := jobs[:started];
    woken := 0;
    IF started = 0 THEN
        RETURN;
    END IF;
    permits_taken := treadle.record_passes(plan.passes, plan.kinds, ranks, started, now);
    IF ordered_ids IS NOT NULL THEN
        UPDATE treadle.ordered_gate_jobs SET place = 0 WHERE id = ANY (ordered_ids) AND place > 0;
    END IF;
    IF cardinality(leads) > 0 THEN
        next := treadle.pass_all_leads(leads, now);
        woken := next.woken;
        first_woken := next.first_woken;
    END IF;
END $$;
