-- Lanes, and their counts and totals. A script gathers its changes in each lane's table, and writes them at its end.
--
-- import base: SEP, call, defer, digits, fetch, now, pack, unpack_from, write_each
-- import keys: BUCKETS, QUEUE_SIZES, TOTALS, bucket_key, queues_key
-- export: LANE_LAYOUT, TOTALS_LAYOUT, flush_lanes, lane_of, register_lane, running_count

local TOTALS_LAYOUT = '<ddddd' -- started, completed, failed, run_time, wait_time: the fields of `Totals`
local LANE_LAYOUT = '<dddddd${PADDING}' -- the same, and then the number of running jobs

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
  if call('HSETNX', TOTALS, name, pack(LANE_LAYOUT, 0, 0, 0, 0, 0, 0)) == 0 then return end
  local queue, task = string.match(name, '^(.-)${SEP}(.*)')
  call('SADD', queues_key(task), queue)
end

-- Returns how many of a lane's jobs are running, as stored.
local function running_count(name)
  local _, _, _, _, _, running = unpack_from(LANE_LAYOUT, call('HGET', TOTALS, name))
  return running
end

-- Adds to the totals and the running counts of the lanes with these names.
local function add_to_lanes(names)
  local writes = {}
  for at, old in ipairs(fetch(TOTALS, names)) do
    local lane, started, completed, failed, run_time, wait_time, running = lanes[names[at]], 0, 0, 0, 0, 0, 0
    if old then started, completed, failed, run_time, wait_time, running = unpack_from(LANE_LAYOUT, old) end
    writes[at * 2 - 1] = names[at]
    writes[at * 2] = pack(
      LANE_LAYOUT, started + lane.started, completed + lane.completed, failed + lane.failed, run_time + lane.run_time,
      wait_time + lane.wait_time, running + lane.running
    )
  end
  write_each('HSET', TOTALS, writes)
end

-- Adds `additions[queue]` to this second's metric bucket, for each queue in a list.
local function add_to_bucket(queues, additions)
  local second = digits(math.floor(now / ${SECOND}))
  local key, is_new = bucket_key(second), false
  for at, old in ipairs(fetch(key, queues)) do
    local more, started, completed, failed, run_time, wait_time = additions[queues[at]], 0, 0, 0, 0, 0
    if old then started, completed, failed, run_time, wait_time = unpack_from(TOTALS_LAYOUT, old) else is_new = true end
    defer('HSET', key, queues[at], pack(
      TOTALS_LAYOUT, started + more.started, completed + more.completed, failed + more.failed,
      run_time + more.run_time, wait_time + more.wait_time
    ))
  end
  if is_new then call('ZADD', BUCKETS, second, second) end
end

-- Writes what this script added to the counts, to the lanes' totals, and to this second's metric bucket.
-- Returns how many lanes had a job start, stop or finish.
local function flush_lanes()
  local sizes, lane_names, queue_names, queue_totals = {}, {}, {}, {}
  for name, lane in pairs(lanes) do
    local queue, started, completed, failed = lane.queue, lane.started, lane.completed, lane.failed
    local has_totals = started + completed + failed > 0
    sizes[queue] = (sizes[queue] or 0) + lane.size
    if lane.may_be_new then register_lane(name) end
    if has_totals or lane.running ~= 0 then lane_names[#lane_names + 1] = name end
    if has_totals then
      local sums = queue_totals[queue]
      if not sums then
        sums = {started = 0, completed = 0, failed = 0, run_time = 0, wait_time = 0}
        queue_totals[queue], queue_names[#queue_names + 1] = sums, queue
      end
      sums.started, sums.completed = sums.started + started, sums.completed + completed
      sums.failed, sums.run_time = sums.failed + failed, sums.run_time + lane.run_time
      sums.wait_time = sums.wait_time + lane.wait_time
    end
  end
  for queue, size in pairs(sizes) do
    if size ~= 0 then call('HINCRBY', QUEUE_SIZES, queue, digits(size)) end
  end
  if #lane_names > 0 then add_to_lanes(lane_names) end
  if #queue_names > 0 then add_to_bucket(queue_names, queue_totals) end
  return #lane_names
end
