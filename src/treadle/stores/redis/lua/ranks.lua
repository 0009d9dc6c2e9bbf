-- The ranks of a fair rule's keys, and the copies of them by which ready jobs are sorted.
--
-- A job gets its key's rank when it enters its source. The key's rank may then rise, so the job's is a lower bound,
-- which the claim that meets the job corrects. A rank of 0 is nil.
--
-- import base: NONE, call, defer, digits, fetch, now, pack, scored_up_to, set_score, unpack_from
-- import indexes: index_job, unindex_job
-- import jobs: key_for, load_job, ranked_ref, write_job
-- import keys: FAIR_STARTS, JOBS_BY_EDITION, LIMITS, LIMITS_EDITION, RANKS, RANKS_CHANGED, parked_key
-- import lanes: lane_of
-- export: advance_rank, fair_gate_of, key_rank, note_new_limits, prune_ranks, read_rank, reset_ranks, set_rank

local fair_names = {} -- by lane, the name of its fair rule, or false if it has none

-- Returns the name of the fair rule in a LIMITS record, or false if it has none or cannot be read.
local function fair_name_in(record)
  if not (record and string.find(record, '"fair"', 1, true)) then return false end
  local _, rules = pcall(cjson.decode, record)
  for _, rule in ipairs(type(rules) == 'table' and rules or NONE) do
    if type(rule) == 'table' and rule.kind == 'fair' and type(rule.name) == 'string' then return rule.name end
  end
  return false
end

-- Returns the name of the job's gate under its fair rule, and that rule's name. Returns nil if it has no such key.
local function fair_gate_of(job)
  if not job.keys then return nil end
  if fair_names[job.lane] == nil then
    local lane = lane_of(job.lane)
    local of_queue, of_task = unpack(call('HMGET', LIMITS, 'queue:' .. lane.queue, 'task:' .. lane.task))
    fair_names[job.lane] = fair_name_in(of_queue) or fair_name_in(of_task)
  end
  local name = fair_names[job.lane]
  local key = name and key_for(job, name)
  if key then return name .. '#' .. key, name end
end

local known_ranks = {} -- the fields of RANKS that this script has read or written, with false for 0
local ranks_edition = {} -- `number` is the latest edition of the limits, once that has been read

-- Returns a gate's rank or a rule's front, or nil for 0.
local function read_rank(name)
  local rank = known_ranks[name]
  if rank == nil then
    local packed = redis.call('HGET', RANKS, name) -- no deferred write is to this field, so they can go on waiting
    rank = packed and (unpack_from('<d', packed))
    known_ranks[name] = rank
  end
  return rank or nil
end

-- Writes a gate's rank or a rule's front, with the time.
local function write_rank(name, rank)
  known_ranks[name] = rank
  defer('HSET', RANKS, name, pack('<dd', rank, now))
end

-- Returns the rank of the job's fair key, or nil for 0.
local function key_rank(job)
  local gate = fair_gate_of(job)
  return gate and read_rank(gate)
end

-- Sets or clears a job's rank. The job must be out of its indexes, and parked on no gate.
local function set_rank(job, rank)
  if rank and not ranks_edition.number then ranks_edition.number = call('GET', LIMITS_EDITION) or '0' end
  if rank or job.rank then set_score(JOBS_BY_EDITION, job.id, rank and ranks_edition.number) end
  job.rank = rank
end

-- Counts the start of a job with this rank against its key's gate. The job's rank is its key's, or else what its key
-- had when that was forgotten. Returns the key's new rank.
local function advance_rank(gate, rule_name, rank, weight)
  local old_front = read_rank(rule_name)
  local front = math.max(old_front or 0, rank or 0)
  if front ~= old_front then write_rank(rule_name, front) end
  if not read_rank(gate) then defer('ZADD', FAIR_STARTS, digits(now), gate) end
  write_rank(gate, front + 1 / weight)
  return front + 1 / weight
end

-- Notes that a LIMITS record has changed, in the latest edition. If that changes its fair rule, jobs' ranks are stale.
local function note_new_limits(old, new)
  if fair_name_in(old) == fair_name_in(new) then return end
  for lane_name in pairs(fair_names) do fair_names[lane_name] = nil end
  ranks_edition.number = call('GET', LIMITS_EDITION)
  call('SET', RANKS_CHANGED, ranks_edition.number)
end

-- Gives up to `limit` jobs their keys' ranks, of those ranked before a fair rule changed. Returns true if more remain.
local function reset_ranks(limit)
  local edition = call('GET', RANKS_CHANGED)
  if not edition then return false end
  local ids = scored_up_to(JOBS_BY_EDITION, '(' .. edition, limit)
  for _, id in ipairs(ids) do
    local job = load_job(id)
    local parked = job.parked_on and parked_key(job.parked_on, job.lane)
    unindex_job(job)
    if parked then defer('ZREM', parked, ranked_ref(job)) end
    set_rank(job, key_rank(job))
    if parked then defer('ZADD', parked, job.priority, ranked_ref(job)) end
    index_job(job)
    write_job(job)
  end
  if #ids < limit then call('DEL', RANKS_CHANGED) end
  return #ids == limit
end

-- Looks at up to `limit` keys that may have long been idle, and forgets the ranks of those that have. Returns how many
-- it looked at.
local function prune_ranks(limit)
  local gates = scored_up_to(FAIR_STARTS, now - ${FAIR_MEMORY}, limit)
  for at, packed in ipairs(fetch(RANKS, gates)) do
    local _, started_at = unpack_from('<dd', packed)
    local is_idle = started_at <= now - ${FAIR_MEMORY}
    if is_idle then
      known_ranks[gates[at]] = false
      defer('HDEL', RANKS, gates[at])
    end
    set_score(FAIR_STARTS, gates[at], not is_idle and digits(started_at))
  end
  return #gates
end
