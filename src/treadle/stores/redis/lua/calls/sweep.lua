#!lua flags=allow-oom
-- include: base record keys lanes retention jobs indexes gates transitions holders rows

local BATCH = 1000 -- things of each kind that one sweep deletes
local PULSE_KEEP = 3600

-- Each of these returns how many it dealt with.
local function prune_jobs()
  local cutoff, ids, seen = math.min(now, lowest_score(MARKED) or now), {}, {}
  for _, second in ipairs(scored_up_to(PRUNES, math.floor(cutoff / SECOND), BATCH)) do
    local list = PREFIX .. 'prune:' .. second
    for _, id in ipairs(call('LPOP', list, digits(BATCH - #ids)) or NONE) do table.insert(ids, id) end
    if call('EXISTS', list) == 0 then defer('ZREM', PRUNES, second) end
    if #ids == BATCH then break end
  end
  for at, record in ipairs(fetch(JOBS, ids)) do
    local job = record and not seen[ids[at]] and decode(ids[at], record)
    seen[ids[at]] = true
    if job and not job.marked_at and (prune_at(job) or math.huge) <= cutoff then delete(job) end
  end
  return #ids
end

local function prune_keys()
  local keys = scored_up_to(SPENT, now, BATCH)
  for _, key in ipairs(keys) do free_key({dedupe = key}) end
  return #keys
end

local function prune_gates()
  flush_gates()
  local names = scored_up_to(IDLE, now, BATCH)
  for _, name in ipairs(names) do
    defer('HDEL', GATES, name)
    defer('ZREM', IDLE, name)
    call('UNLINK', PREFIX .. 'starts:' .. name)
  end
  return #names
end

local function prune_pulses()
  local seconds = scored_up_to(PULSES, math.floor(now / SECOND) - PULSE_KEEP - 1, BATCH)
  for _, second in ipairs(seconds) do
    defer('ZREM', PULSES, second)
    call('UNLINK', PREFIX .. 'pulse:' .. second)
  end
  return #seconds
end

local function prune_holders()
  local count = 0
  for _, holder in ipairs(scored_up_to(LEASES, now, BATCH)) do
    if call('EXISTS', held_key(holder)) == 0 then
      defer('ZREM', LEASES, holder)
      defer('HDEL', NUMBERS, holder)
      defer('HDEL', WORKERS, holder)
      count = count + 1
    end
  end
  return count
end

local function first_rows(key, score)
  local ids = scored_up_to(key, score, request.limit)
  for at = 1, #ids do ids[at] = id_of(ids[at]) end
  return rows(ids, false)
end

local function lost_rows()
  local ids = {}
  for _, holder in ipairs(scored_up_to(LEASES, now, BATCH + request.limit)) do
    if #ids >= request.limit then break end
    for _, id in ipairs(call('SRANDMEMBER', held_key(holder), digits(request.limit - #ids))) do
      table.insert(ids, id)
    end
  end
  return rows(ids, false)
end

local more = false
if request.prune and format then
  more = math.max(prune_jobs(), prune_keys(), prune_gates(), prune_pulses(), prune_holders()) == BATCH
  flush()
end
return {now, first_rows(MARKED, '+inf'), first_rows(EXPIRING, now), request.recover and lost_rows() or {}, more}
