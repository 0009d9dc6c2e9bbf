-- Keeping a lane's indexes and totals in step with its jobs.

local changed_sources = {}

local function source_of(job)
  return (job.priority == 0 and PLAIN or RANKED) .. job.lane
end

-- Enters the job in the indexes that follow from its lane, state, run_at, holder and `parked_on`.
local function index(job)
  local state, id, seq = job.state, job.id, job.seq
  if state == RUNNING then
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

-- `additions` has what to add to each of the fields. True if one of them is new.
local function add_sums(key, fields, additions)
  local is_new = false
  for at, old in ipairs(fetch(key, fields)) do
    local more, started, completed, failed, run_time, wait_time = additions[fields[at]], 0, 0, 0, 0, 0
    if old then started, completed, failed, run_time, wait_time = unpack_from(SUMS, old) else is_new = true end
    defer('HSET', key, fields[at], pack(
      SUMS, started + more.started, completed + more.completed, failed + more.failed,
      run_time + more.run_time, wait_time + more.wait_time
    ))
  end
  return is_new
end

local function flush_lanes()
  flush_sources()
  local sizes, lane_names, queue_names, queues = {}, {}, {}, {}
  for name, lane in pairs(lanes) do
    sizes[lane.queue] = (sizes[lane.queue] or 0) + lane.size
    if lane.running ~= 0 and call('HINCRBY', RUNS, name, digits(lane.running)) == 0 then call('HDEL', RUNS, name) end
    if lane.started + lane.completed + lane.failed > 0 then
      local sums = queues[lane.queue]
      if not sums then
        sums = {started = 0, completed = 0, failed = 0, run_time = 0, wait_time = 0}
        queues[lane.queue], queue_names[#queue_names + 1] = sums, lane.queue
      end
      for field, sum in pairs(sums) do sums[field] = sum + lane[field] end
      lane_names[#lane_names + 1] = name
    elseif lane.joined then
      call('HSETNX', TOTALS, name, pack(SUMS, 0, 0, 0, 0, 0))
    end
  end
  for queue, size in pairs(sizes) do
    if size ~= 0 then call('HINCRBY', SIZES, queue, digits(size)) end
  end
  if lane_names[1] then
    local second = digits(math.floor(now / SECOND))
    add_sums(TOTALS, lane_names, lanes)
    if add_sums(PREFIX .. 'pulse:' .. second, queue_names, queues) then call('ZADD', PULSES, second, second) end
  end
end
