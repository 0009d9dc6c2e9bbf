-- Keeping a lane's indexes and totals in step with its jobs.

local changed_sources = {}

local function source_of(job)
  return (job.priority == 0 and PLAIN or RANKED) .. job.lane
end

-- Enters the job in the indexes that follow from its lane, state, run_at, holder and `parked_on`.
local function index(job)
  local state, id, seq = job.state, job.id, job.seq
  if state == RUNNING then
    defer('SADD', listed_key(job.lane, state), ref(seq, id))
    defer('SADD', held_key(holder_of(job)), id)
    return
  elseif state == READY and not job.parked_on then
    local source = source_of(job)
    changed_sources[source] = true
    if job.priority == 0 then return defer('ZADD', PREFIX .. source, seq, id) end
    defer('ZADD', PREFIX .. source, job.priority, ref(seq, id))
  elseif state == SCHEDULED or state == RETRYING then
    defer('ZADD', DUE, job.run_at, ref(seq, id))
  end
  defer('ZADD', listed_key(job.lane, state), seq, id)
end

-- Undoes `index`. It must come before a change to any of those fields.
local function unindex(job)
  local state, id, seq = job.state, job.id, job.seq
  if state == RUNNING then
    defer('SREM', listed_key(job.lane, state), ref(seq, id))
    defer('SREM', held_key(holder_of(job)), id)
    return
  elseif state == READY and not job.parked_on then
    local source = source_of(job)
    changed_sources[source] = true
    if job.priority == 0 then return defer('ZREM', PREFIX .. source, id) end
    defer('ZREM', PREFIX .. source, ref(seq, id))
  elseif state == SCHEDULED or state == RETRYING then
    defer('ZREM', DUE, ref(seq, id))
  end
  defer('ZREM', listed_key(job.lane, state), id)
end

local function flush_sources()
  for source in pairs(changed_sources) do
    local first = call('ZRANGE', PREFIX .. source, '0', '0', 'WITHSCORES')[2]
    if first then defer('ZADD', BUSY, first, source) else defer('ZREM', BUSY, source) end
    changed_sources[source] = nil
  end
end

-- True if the field is new.
local function add_sums(key, field, lane)
  local old = call('HGET', key, field)
  local started, completed, failed, run_time, wait_time = 0, 0, 0, 0, 0
  if old then started, completed, failed, run_time, wait_time = unpack_from(SUMS, old) end
  call('HSET', key, field, pack(
    SUMS, started + lane.started, completed + lane.completed, failed + lane.failed,
    run_time + lane.run_time, wait_time + lane.wait_time
  ))
  return not old
end

local function flush_lanes()
  flush_sources()
  for name, lane in pairs(lanes) do
    if lane.size ~= 0 then call('HINCRBY', SIZES, lane.queue, digits(lane.size)) end
    if lane.started + lane.completed + lane.failed > 0 then
      local second = digits(math.floor(now / SECOND))
      add_sums(TOTALS, name, lane)
      if add_sums(PREFIX .. 'pulse:' .. second, lane.queue, lane) then call('ZADD', PULSES, second, second) end
    elseif lane.joined then
      call('HSETNX', TOTALS, name, pack(SUMS, 0, 0, 0, 0, 0))
    end
  end
end
