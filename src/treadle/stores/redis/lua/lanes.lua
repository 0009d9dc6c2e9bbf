-- Lanes, and what a script adds to their counts and totals.

-- A lane is named by its queue, SEP and its task.
local lanes = {}

local function lane_of(name)
  local lane = lanes[name]
  if not lane then
    local at = string.find(name, SEP, 1, true)
    lane = {
      name = name, queue = string.sub(name, 1, at - 1), task = string.sub(name, at + 1),
      -- What this script adds to the queue's unfinished jobs, to its own running ones, and to the totals.
      size = 0, running = 0, started = 0, completed = 0, failed = 0, run_time = 0, wait_time = 0,
    }
    lanes[name] = lane
  end
  return lane
end

local changed_sources = {}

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
