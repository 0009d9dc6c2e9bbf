-- Starting limited jobs as one set, which costs a fraction of `start_or_park` for each. It does only what that function
-- would do to the same jobs in turn, and stops at the first job that may have to park. All here needs the gate lock.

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
    rule_name text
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
            CASE WHEN has_overrides THEN treadle.max_of(gate, rule) ELSE most END AS most,
            gate IS NULL OR has_overrides AND treadle.paused_until(gate, rule) > now
                OR coalesce(lag(turn) OVER at_gate = turn OR lag(rule) OVER at_gate <> rule, false) AS is_unusual
        FROM named WINDOW at_gate AS (PARTITION BY gate ORDER BY turn ROWS UNBOUNDED PRECEDING)
    ), measured AS (
        SELECT counted.*, stored, coalesce((stored).starts, 0) + nth AS number, CASE kind
            WHEN 'permit' THEN coalesce((stored).held, 0) + nth
            WHEN 'bucket' THEN treadle.drawn_now(stored, period, most, now) + nth
            WHEN 'fair' THEN coalesce((SELECT rank FROM treadle.ranks WHERE name = gate), 0) END AS level
        FROM counted LEFT JOIN LATERAL (
            SELECT gates AS stored FROM treadle.gates WHERE name = gate AND kind NOT IN ('fair', 'ordered') LIMIT 1
        ) AS found ON true
        OFFSET 0
    )
    SELECT array_agg(ROW(turn, id, gate, kind, most, period, number, level, name)::treadle.pass),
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
CREATE FUNCTION treadle.record_passes(passes treadle.pass[], kinds text[], ranks float8[], started integer, now bigint)
RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    permits_taken jsonb;
BEGIN
    IF 'permit' = ANY (kinds) THEN
        WITH taken AS (SELECT * FROM unnest(passes) WHERE kind = 'permit' AND turn <= started), counted AS (
            INSERT INTO treadle.gates (name, held) SELECT gate, max(level) FROM taken GROUP BY gate
            ON CONFLICT (name) DO UPDATE SET held = excluded.held
        )
        SELECT jsonb_object_agg(id, gates) INTO permits_taken
        FROM (SELECT id, array_agg(gate)::text AS gates FROM taken GROUP BY id) AS each;
    END IF;
    IF 'window' = ANY (kinds) THEN
        WITH taken AS (SELECT * FROM unnest(passes) WHERE kind = 'window' AND turn <= started), latest AS (
            SELECT gate, most, period, max(number) AS number FROM taken GROUP BY gate, most, period
        ), noted AS (
            INSERT INTO treadle.rate_starts SELECT gate, number, now, 1 FROM taken
        ), forgotten AS (
            DELETE FROM treadle.rate_starts WHERE ctid = ANY (ARRAY(
                SELECT old.ctid FROM latest, LATERAL (
                    SELECT ctid FROM treadle.rate_starts WHERE gate = latest.gate AND number <= latest.number - most
                    OFFSET 0
                ) AS old
                WHERE latest.number > most
            ))
        )
        INSERT INTO treadle.gates AS known (name, starts, idle_at) SELECT gate, number, now + period FROM latest
        ON CONFLICT (name) DO UPDATE SET starts = excluded.starts, idle_at = greatest(known.idle_at, excluded.idle_at);
    END IF;
    IF 'bucket' = ANY (kinds) THEN
        INSERT INTO treadle.gates AS known (name, drawn, drawn_at, idle_at)
        SELECT gate, max(level), now, now + treadle.refill_time(max(level), period, most) FROM unnest(passes)
        WHERE kind = 'bucket' AND turn <= started GROUP BY gate, most, period
        ON CONFLICT (name) DO UPDATE SET drawn = excluded.drawn, drawn_at = greatest(known.drawn_at, now),
            idle_at = excluded.idle_at + greatest(known.drawn_at - now, 0);
    END IF;
    IF 'fair' = ANY (kinds) THEN
        WITH taken AS (SELECT * FROM unnest(passes) WHERE kind = 'fair' AND turn <= started), fronts AS (
            INSERT INTO treadle.ranks AS known
            SELECT rule_name, max(level) FROM taken WHERE level > 0 GROUP BY rule_name
            ON CONFLICT (name) DO UPDATE SET rank = excluded.rank WHERE known.rank < excluded.rank
        )
        INSERT INTO treadle.ranks SELECT gate, ranks[turn], treadle.rank_forgotten_at(now) FROM taken
        ON CONFLICT (name) DO UPDATE SET rank = excluded.rank, forget_at = excluded.forget_at;
    END IF;
    RETURN permits_taken;
END $$;

-- Takes the permits of up to `wanted` of the first of these locked jobs, and wakes the jobs in line behind them. The
-- caller does the starting. It stops before a job that may have to park, that must wake another at a real gate, or that
-- a woken job would be ahead of. The other results are those of `start_or_park`, for the whole set.
CREATE FUNCTION treadle.pass_together(
    locked tid[], rules jsonb, wanted integer, now bigint,
    OUT chosen tid[], OUT permits_taken jsonb, OUT woken integer, OUT first_woken float8[]
) LANGUAGE plpgsql AS $$
DECLARE
    jobs tid[] := ARRAY(
        SELECT ctid FROM treadle.live WHERE ctid = ANY (locked) ORDER BY priority, rank, seq LIMIT wanted
    );
    plan record := treadle.plan_passes(jobs, rules, now);
    ranks float8[] := CASE WHEN 'fair' = ANY (plan.kinds) THEN treadle.plan_turns(plan.passes) END;
    job record;
    started integer := 0;
    earliest float8[];  -- no job that these starts wake has an earlier place
    ordered_ids text[];
    leads treadle.lead[];
    sized_task text;
    size integer;
    next record;
BEGIN
    FOR job IN
        SELECT id, task, seq, woken_from, ARRAY[priority, rank, seq] AS place, ordered_gates IS NOT NULL AS is_ordered,
            expires_at <= now OR ordered_gates IS NOT NULL AND EXISTS (
                SELECT FROM jsonb_array_elements(ordered_gates) AS entry WHERE candidate.id <> (
                    SELECT id FROM treadle.ordered_gate_jobs WHERE gate = entry ->> 0 ORDER BY place LIMIT 1)
            ) AS must_park,
            CASE WHEN woken_from IS NOT NULL THEN (  -- 0 for a job at a real gate
                SELECT min(CASE WHEN treadle.is_line(gate) THEN behind.seq ELSE 0 END)
                FROM unnest(woken_from) AS gate, LATERAL (
                    SELECT seq FROM treadle.live WHERE parked_on = gate AND lane = candidate.lane
                    ORDER BY priority, rank, seq LIMIT 1
                ) AS behind
            ) END AS next_seq
        FROM unnest(jobs[:plan.admitted]) WITH ORDINALITY AS each (address, turn),
            LATERAL (SELECT * FROM treadle.live WHERE ctid = address OFFSET 0) AS candidate
        ORDER BY turn
    LOOP
        EXIT WHEN job.must_park OR job.next_seq = 0 OR job.place > earliest;
        started := started + 1;
        IF job.is_ordered THEN
            ordered_ids := array_append(ordered_ids, job.id);
        END IF;
        CONTINUE WHEN job.woken_from IS NULL;
        IF job.next_seq IS NOT NULL THEN
            earliest := least(earliest, ARRAY[job.place[1], coalesce(ranks[started], 0), job.next_seq]);
        END IF;
        IF job.task IS DISTINCT FROM sized_task THEN
            sized_task := job.task;
            size := treadle.wake_size(rules -> job.task);
        END IF;
        FOR n IN 1 .. cardinality(job.woken_from) LOOP
            leads := array_append(leads,
                ROW(job.woken_from[n], job.seq, size, coalesce(ranks[started], 0))::treadle.lead);
        END LOOP;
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
    IF leads IS NOT NULL THEN
        next := treadle.pass_all_leads(leads, now);
        woken := next.woken;
        first_woken := next.first_woken;
    END IF;
END $$;
