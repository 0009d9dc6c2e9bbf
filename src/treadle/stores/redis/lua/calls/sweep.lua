#!lua flags=allow-oom
-- `Store.sweep`: prunes, and returns the fields of a `SweepResult`.
--
-- import base: NONE, call, defer, digits, fetch, lowest_score, now, request, scored_up_to, sealed_for, stored_format
-- import dedupe: free_key
-- import due: end_look_ahead
-- import gates: flush_gates
-- import jobs: decode_job, id_of
-- import keys: BUCKETS, DEDUPE_EXPIRY, DUE, EXPIRING, FOLLOWUPS, GATES, IDLE_GATES, JOBS, LAST_CLAIMS, LEASES
-- import keys: PRUNE_SECONDS, RATE_GATES, WORKERS, bucket_key, held_key, prune_key, starts_key
-- import ranks: prune_ranks
-- import receipts: prune_receipts
-- import retention: prune_at
-- import rows: job_rows
-- import seal: seal_refusal
-- import transitions: delete_job, flush_and_commit

local BATCH = 1000 -- the most things that each `prune_` function deals with; each returns how many it did

-- Deletes the jobs whose retention has ended. It keeps those whose retention ended after the oldest standing request
-- for follow-up, since that follow-up may read their results.
local function prune_jobs()
  local cutoff, ids, seen = math.min(now, lowest_score(FOLLOWUPS) or now), {}, {}
  for _, second in ipairs(scored_up_to(PRUNE_SECONDS, math.floor(cutoff / ${SECOND}), BATCH)) do
    local list = prune_key(second)
    for _, id in ipairs(call('LPOP', list, digits(BATCH - #ids)) or NONE) do table.insert(ids, id) end
    if call('EXISTS', list) == 0 then defer('ZREM', PRUNE_SECONDS, second) end
    if #ids == BATCH then break end
  end
  for at, packed in ipairs(fetch(JOBS, ids)) do
    local job = packed and not seen[ids[at]] and decode_job(ids[at], packed)
    seen[ids[at]] = true
    if job and not job.followup_since and (prune_at(job) or math.huge) <= cutoff then delete_job(job) end
  end
  return #ids
end

-- Deletes the dedupe keys whose time has come.
local function prune_dedupe_keys()
  local keys = scored_up_to(DEDUPE_EXPIRY, now, BATCH)
  for _, key in ipairs(keys) do free_key(key) end
  return #keys
end

-- Deletes the gates that have no permits out, no parked jobs and no recent starts.
local function prune_gates()
  flush_gates()
  local names = scored_up_to(IDLE_GATES, now, BATCH)
  for _, name in ipairs(names) do
    defer('HDEL', GATES, name)
    defer('ZREM', IDLE_GATES, name)
    defer('ZREM', RATE_GATES, name)
    call('UNLINK', starts_key(name))
  end
  return #names
end

-- Deletes the old metric buckets.
local function prune_buckets()
  local seconds = scored_up_to(BUCKETS, math.floor((now - ${BUCKET_KEEP}) / ${SECOND}) - 1, BATCH)
  for _, second in ipairs(seconds) do
    defer('ZREM', BUCKETS, second)
    call('UNLINK', bucket_key(second))
  end
  return #seconds
end

-- Deletes the lease owners that have no lease and no jobs.
local function prune_owners()
  local count = 0
  for _, owner in ipairs(scored_up_to(LEASES, now, BATCH)) do
    if call('EXISTS', held_key(owner)) == 0 then
      defer('ZREM', LEASES, owner)
      defer('HDEL', LAST_CLAIMS, owner)
      defer('HDEL', WORKERS, owner)
      count = count + 1
    end
  end
  return count
end

-- Returns the rows of the first jobs in a sorted set of refs, up to a score.
local function first_rows(key, score)
  local ids = scored_up_to(key, score, request.limit)
  for at = 1, #ids do ids[at] = id_of(ids[at]) end
  return job_rows(ids, false)
end

-- Returns the rows of running jobs whose owners' leases have run out.
local function lost_rows()
  local ids = {}
  for _, owner in ipairs(scored_up_to(LEASES, now, BATCH + request.limit)) do
    if #ids >= request.limit then break end
    for _, id in ipairs(call('SRANDMEMBER', held_key(owner), digits(request.limit - #ids))) do
      table.insert(ids, id)
    end
  end
  return job_rows(ids, false)
end

local more = false
if request.prune and stored_format then
  if sealed_for == 'writes' then return seal_refusal() end
  prune_receipts()
  if (lowest_score(DUE) or math.huge) > now then end_look_ahead() end
  more = BATCH == math.max(
    prune_jobs(), prune_dedupe_keys(), prune_gates(), prune_ranks(BATCH), prune_buckets(), prune_owners()
  )
  flush_and_commit()
end
return {now, first_rows(FOLLOWUPS, '+inf'), first_rows(EXPIRING, now), request.recover and lost_rows() or {}, more}
