-- Lanes, and their counts and totals. A script gathers its changes in each lane's table, and writes them at its end.
--
-- import base: SEP, call, defer, digits, fetch, now, pack, unpack_from
-- import keys: BUCKETS, QUEUE_SIZES, RUNNING_COUNTS, TOTALS, bucket_key, queues_key
-- export: TOTALS_LAYOUT, flush_lanes, lane_of, register_lane

local TOTALS_LAYOUT = '<ddddd' -- started, completed, failed, run_time, wait_time: the fields of `Totals`

local lanes = {} -- by name, those that this script has used

-- Returns the table of the lane with this name.
local function lane_of(name)
  local lane = lanes[name]
  if not lane then
    local at = string.find(name, SEP, 1, true)
    lane = {
      name = name, queue = string.sub(name, 1, at - 1), task = string.sub(name, at + 1),
      -- What this script adds to the lane's unfinished jobs, to its running jobs, and to its totals.
      size = 0, running = 0, started = 0, completed = 0, failed = 0, run_time = 0, wait_time = 0,
      -- A script that puts a job in the lane also sets `may_be_new`.
    }
    lanes[name] = lane
  end
  return lane
end

-- Gives a lane totals of zero and enters it under its task, if it is new. Reads find the lanes through those.
local function register_lane(name)
  if call('HSETNX', TOTALS, name, pack(TOTALS_LAYOUT, 0, 0, 0, 0, 0)) == 0 then return end
  local queue, task = string.match(name, '^(.-)${SEP}(.*)')
  call('SADD', queues_key(task), queue)
end

-- Adds `additions[field]` to the packed totals in each of a hash's fields. Returns true if a field was new.
local function add_totals(key, fields, additions)
  local is_new = false
  for at, old in ipairs(fetch(key, fields)) do
    local more, started, completed, failed, run_time, wait_time = additions[fields[at]], 0, 0, 0, 0, 0
    if old then started, completed, failed, run_time, wait_time = unpack_from(TOTALS_LAYOUT, old) else is_new = true end
    defer('HSET', key, fields[at], pack(
      TOTALS_LAYOUT, started + more.started, completed + more.completed, failed + more.failed,
      run_time + more.run_time, wait_time + more.wait_time
    ))
  end
  return is_new
end

-- Adds to the running counts of the lanes with these names.
local function add_running(names)
  local counts, emptied = fetch(RUNNING_COUNTS, names), {}
  for at = 1, #names do
    local name = names[at]
    local count = (counts[at] or 0) + lanes[name].running
    if count == 0 then emptied[#emptied + 1] = name else defer('HSET', RUNNING_COUNTS, name, digits(count)) end
  end
  for at = 1, #emptied do defer('HDEL', RUNNING_COUNTS, emptied[at]) end
end

-- Writes what this script added to the counts, to the lanes' totals, and to this second's metric bucket.
-- Returns how many lanes had a job start or finish.
local function flush_lanes()
  local sizes, running_names, lane_names, queue_names, queue_totals = {}, {}, {}, {}, {}
  for name, lane in pairs(lanes) do
    local queue = lane.queue
    sizes[queue] = (sizes[queue] or 0) + lane.size
    if lane.may_be_new then register_lane(name) end
    if lane.running ~= 0 then running_names[#running_names + 1] = name end
    local started, completed, failed = lane.started, lane.completed, lane.failed
    if started + completed + failed > 0 then
      local sums = queue_totals[queue]
      if not sums then
        sums = {started = 0, completed = 0, failed = 0, run_time = 0, wait_time = 0}
        queue_totals[queue], queue_names[#queue_names + 1] = sums, queue
      end
      sums.started, sums.completed = sums.started + started, sums.completed + completed
      sums.failed, sums.run_time = sums.failed + failed, sums.run_time + lane.run_time
      sums.wait_time = sums.wait_time + lane.wait_time
      lane_names[#lane_names + 1] = name
    end
  end
  add_running(running_names)
  for queue, size in pairs(sizes) do
    if size ~= 0 then call('HINCRBY', QUEUE_SIZES, queue, digits(size)) end
  end
  if #lane_names > 0 then
    local second = digits(math.floor(now / ${SECOND}))
    add_totals(TOTALS, lane_names, lanes)
    if add_totals(bucket_key(second), queue_names, queue_totals) then call('ZADD', BUCKETS, second, second) end
  end
  return #lane_names
end
