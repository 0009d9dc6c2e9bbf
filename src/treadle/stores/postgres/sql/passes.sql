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

-- A rule of one task, with its fields read.
CREATE TYPE treadle.task_rule AS (
    task text COLLATE "C", name text, keyed boolean, kind text, most bigint, period bigint, burst bigint, rule jsonb
);

-- Lists the rules in what `rules_of` returned. `kind` is that of a pass, or 'cost'.
CREATE FUNCTION treadle.task_rules(rules jsonb) RETURNS SETOF treadle.task_rule LANGUAGE sql IMMUTABLE AS $$
    SELECT task COLLATE "C", rule ->> 'name', (rule -> 'keyed')::boolean,
        CASE WHEN rule ? 'cost' THEN 'cost' WHEN rule ? 'kind' THEN rule ->> 'kind'
            WHEN rule ->> 'period' IS NULL THEN 'permit' WHEN rule ->> 'burst' IS NULL THEN 'window' ELSE 'bucket' END,
        (rule ->> 'max')::bigint, (rule ->> 'period')::bigint, (rule ->> 'burst')::bigint, rule
    FROM (SELECT key AS task, jsonb_array_elements(value) AS rule FROM jsonb_each(rules)) AS each
$$;

-- Works out the passes of jobs that start in this order, and writes nothing. `admitted` is how many of the jobs all
-- rules let through, and `has_new` whether a gate has no row yet. `rules` is as `rules_of` returns it.
CREATE FUNCTION treadle.plan_passes(
    jobs tid[], rules jsonb, now bigint,
    OUT passes treadle.pass[], OUT kinds text[], OUT admitted integer, OUT has_new boolean
) LANGUAGE plpgsql AS $$
DECLARE
    has_overrides boolean := EXISTS (SELECT FROM treadle.records WHERE scope IN ('${OVERRIDES}', '${GATE_PAUSES}'));
BEGIN
    WITH applied AS MATERIALIZED (
        SELECT *, jsonb_hash_extended(rule, 0) AS digest FROM treadle.task_rules(rules)
    ), named AS (  -- a gate is NULL if the job lacks its key
        SELECT turn, id, rank, CASE WHEN has_overrides THEN rule END AS rule, digest, name, most, period, burst, kind,
            CASE WHEN kind = 'ordered' THEN treadle.ordered_gate_for(ordered_gates, name)
                WHEN keyed THEN name || '#' || key ELSE name END COLLATE "C" AS gate
        FROM (
            SELECT array_position(jobs, live.ctid) AS turn, id, rank, ordered_gates, applied.*,
                CASE WHEN keyed THEN treadle.key_for(keys, rule) END AS key
            FROM treadle.live LEFT JOIN applied USING (task) WHERE live.ctid = ANY (jobs) OFFSET 0
        ) AS governed
        WHERE kind IS NOT NULL
            AND (key IS DISTINCT FROM '${EXEMPT}' OR kind = 'fair' OR kind = 'ordered' AND ordered_gates IS NOT NULL)
    ), counted AS (  -- `nth` counts the set's passes through the gate
        SELECT turn, id, rank, name, period, burst, kind, gate, row_number() OVER at_gate AS nth,
            lead(turn) OVER at_gate AS next_turn,
            CASE WHEN has_overrides THEN treadle.max_of(gate, rule) ELSE most END AS most,
            gate IS NULL OR has_overrides AND treadle.paused_until(gate, rule) > now
                OR lag(digest) OVER at_gate <> digest AS is_unusual
        FROM named WINDOW at_gate AS (PARTITION BY gate ORDER BY turn ROWS UNBOUNDED PRECEDING)
    ), measured AS (
        SELECT counted.*, coalesce(stored.address, ranked.address) AS address, coalesce(forgotten, 0) AS forgotten,
            coalesce(starts, 0) + nth AS number, CASE kind
                WHEN 'permit' THEN coalesce(held, 0) + nth
                WHEN 'bucket' THEN treadle.drawn_now(drawn, drawn_at, period, most, now) + nth
                WHEN 'fair' THEN coalesce(ranked.rank, 0) END AS level
        FROM counted
            LEFT JOIN treadle.gate_counts(CASE WHEN kind NOT IN ('fair', 'ordered') THEN gate END) AS stored ON true
            LEFT JOIN treadle.rank_row(CASE WHEN kind = 'fair' THEN gate END) AS ranked ON true
        OFFSET 0
    )
    SELECT array_agg(
            ROW(turn, id, gate, kind, most, period, number, level, name, address, next_turn, forgotten)::treadle.pass),
        ARRAY(SELECT kind FROM applied),
        coalesce(min(turn) FILTER (WHERE is_unusual OR next_turn = turn OR NOT CASE kind
            WHEN 'permit' THEN level <= most
            WHEN 'bucket' THEN level <= burst
            WHEN 'window' THEN number <= most OR nth <= most
                AND coalesce(treadle.leaves_window_at(gate, number - most, period) <= now, true)
            WHEN 'fair' THEN nth = 1 AND rank >= level
            ELSE kind = 'ordered' END) - 1, cardinality(jobs)),
        bool_or(address IS NULL)
    INTO passes, kinds, admitted, has_new FROM measured;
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
    passes treadle.pass[], kinds text[], has_new boolean, new_ranks float8[], started integer, now bigint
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
        IF has_new THEN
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

-- Returns the leads of these jobs, with the jobs that are next in each line. `admitted` is how many of the jobs come
-- before any that must wake another at a real gate, and before any job that the leads would wake. `ranks` is from
-- `plan_turns`. The jobs are of one queue.
CREATE FUNCTION treadle.plan_leads(
    jobs tid[], rules jsonb, ranks float8[], OUT leads treadle.lead[], OUT admitted integer
) LANGUAGE plpgsql AS $$
DECLARE
    sizes jsonb := (SELECT jsonb_object_agg(key, treadle.wake_size(value)) FROM jsonb_each(rules));
    earliest float8[];  -- no job that these starts wake has an earlier place
BEGIN
    SELECT array_agg(ROW(turn, woken_by, lane, priority, seq, size, key_rank, behind, first_seq, CASE
            WHEN first_seq IS NULL OR joins_fair_line THEN false
            ELSE (SELECT seq FROM treadle.leaders WHERE line = woken_by AND seq > job.seq ORDER BY seq LIMIT 1) IS NULL
        END)::treadle.lead) FILTER (WHERE treadle.is_line(woken_by)),
        min(ARRAY[priority, key_rank, first_seq]) FILTER (WHERE first_seq IS NOT NULL),
        coalesce(min(turn) FILTER (WHERE CASE WHEN NOT treadle.is_line(woken_by) THEN lane = (
            SELECT lane FROM treadle.live WHERE parked_on = woken_by AND lane <= job.lane
                AND seq >= (SELECT treadle.floor_of(queue) FROM treadle.live WHERE ctid = jobs[1])
            ORDER BY lane DESC LIMIT 1
        ) END) - 1, cardinality(jobs))
    INTO leads, earliest, admitted
    FROM (
        SELECT array_position(jobs, ctid) AS turn, lane, priority, seq, unnest(woken_from) AS woken_by,
            coalesce((sizes -> task)::integer, treadle.wake_size(NULL)) AS size
        FROM treadle.live WHERE ctid = ANY (jobs) AND woken_from IS NOT NULL
    ) AS job, LATERAL (SELECT coalesce(ranks[turn], 0) AS key_rank) AS ranked, LATERAL (
        SELECT array_agg(ctid) AS behind, min(seq) AS first_seq, bool_or(
            keys -> 1 IS NOT NULL AND treadle.fair_line(job.lane, job.priority, keys) <> woken_by) AS joins_fair_line
        FROM (
            SELECT ctid, seq, keys FROM treadle.live
            WHERE parked_on = CASE WHEN treadle.is_line(woken_by) THEN woken_by END AND lane = job.lane
                AND (priority, rank, seq) > (job.priority, 0, job.seq)
            ORDER BY priority, rank, seq LIMIT size
        ) AS first
    ) AS next;
    IF earliest IS NOT NULL THEN
        admitted := least(admitted, greatest(1, (
            SELECT count(*) FROM treadle.live
            WHERE ctid = ANY (jobs) AND ARRAY[priority, rank, seq] < earliest
        )));
    END IF;
END $$;

-- Takes the permits of the first of these locked jobs, which are in order and unexpired, and wakes the jobs in line
-- behind them. The caller does the starting. It stops before a job that may have to park, that must wake another at a
-- real gate, or that a woken job would be ahead of. The other results are those of `start_or_park`, for the whole set.
CREATE FUNCTION treadle.pass_together(
    jobs tid[], rules jsonb, has_ordered boolean, has_woken boolean, now bigint,
    OUT chosen tid[], OUT permits_taken jsonb, OUT woken integer, OUT first_woken float8[]
) LANGUAGE plpgsql AS $$
DECLARE
    plan record := treadle.plan_passes(jobs, rules, now);
    ranks float8[] := CASE WHEN 'fair' = ANY (plan.kinds) THEN treadle.plan_turns(plan.passes) END;
    started integer := plan.admitted;
    fronts tid[];  -- the jobs' rows in `ordered_gate_jobs`
    turns integer[];  -- of the job of each
    leads treadle.lead[];
    next record;
BEGIN
    chosen := jobs[:started];
    IF has_ordered AND started > 0 THEN
        SELECT coalesce(min(turn) FILTER (WHERE front.id <> job.id) - 1, started),
            array_agg(front.ctid), array_agg(turn)
        INTO started, fronts, turns
        FROM (
            SELECT array_position(chosen, ctid) AS turn, id, jsonb_array_elements(ordered_gates) ->> 0 AS name
            FROM treadle.live WHERE ctid = ANY (chosen)
        ) AS job, LATERAL (
            SELECT ctid, id FROM treadle.ordered_gate_jobs WHERE gate = name ORDER BY place LIMIT 1
        ) AS front;
    END IF;
    IF has_woken AND started > 0 THEN
        next := treadle.plan_leads(jobs[:started], rules, ranks);
        leads := next.leads;
        IF next.admitted < started THEN
            started := next.admitted;
            leads := ARRAY(SELECT lead FROM unnest(leads) AS lead WHERE turn <= started);
        END IF;
    END IF;
    chosen := jobs[:started];
    woken := 0;
    IF started = 0 THEN
        RETURN;
    END IF;
    permits_taken := treadle.record_passes(plan.passes, plan.kinds, plan.has_new, ranks, started, now);
    IF fronts IS NOT NULL THEN
        UPDATE treadle.ordered_gate_jobs SET place = 0 WHERE (place > 0) IS TRUE AND ctid = ANY (ARRAY(
            SELECT front FROM (SELECT unnest(fronts) AS front, unnest(turns) AS turn) AS each WHERE turn <= started
        ));
    END IF;
    IF cardinality(leads) > 0 THEN
        next := treadle.pass_all_leads(leads, now);
        woken := next.woken;
        first_woken := next.first_woken;
    END IF;
END $$;
