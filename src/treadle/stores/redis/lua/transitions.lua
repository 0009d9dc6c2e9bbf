-- What follows from a job's change of state: `release` on the way out of one, and `admit` on the way into the next.

local function lines_of(job)
  return job.lines and cjson.decode(job.lines) or NONE
end

-- The id that holds a dedupe key, and what frees it: 'started', 'finished' or a time.
local function key_holder(key)
  local held = call('HGET', DEDUPE, key)
  if held then return cmsgpack.unpack(held) end
end

local function key_frees(job)
  if not job.dedupe then return nil end
  local id, frees = key_holder(job.dedupe)
  if id == job.id then return frees end
end

local function free_key(job)
  defer('HDEL', DEDUPE, job.dedupe)
  defer('ZREM', SPENT, job.dedupe)
end

local function frees_key(frees, state)
  return frees and (state == CANCELLED or (state >= COMPLETED and type(frees) == 'string'))
end

local function mark(job)
  if job.marked_at then return end
  job.marked_at = now
  defer('ZADD', MARKED, now, ref(job.seq, job.id))
end

local function unmark(job)
  if job.marked_at then defer('ZREM', MARKED, ref(job.seq, job.id)) end
  job.marked_at = nil
end

local function set_expiry(job, at)
  if at then
    defer('ZADD', EXPIRING, at, ref(job.seq, job.id))
  elseif job.expires_at then
    defer('ZREM', EXPIRING, ref(job.seq, job.id))
  end
  job.expires_at = at
end

-- When a finished job may be pruned. That covers a key it holds.
local function prune_at(job)
  local time = job.state >= COMPLETED and kept_for(job.keep, job.state)
  if not time then return nil end
  local frees = key_frees(job)
  return math.max(job.finished_at + time, type(frees) == 'number' and frees or 0)
end

local function retain(job)
  local at = prune_at(job)
  if at then defer('RPUSH', prune_list(at), job.id) end
end

-- Takes a job that is out of its indexes.
local function unpark(job)
  leave_gate(job)
  for _, name in ipairs(job.scouting or NONE) do wake(name) end
  job.scouting = nil
end

-- Gives up what the job has by being in its state: its indexes, its holder and permits, or its place at a gate.
local function release(job)
  unindex(job)
  unpark(job)
  for _, name in ipairs(job.permits or NONE) do
    local gate = gate_of(name)
    gate.held = gate.held - 1
    wake(name)
  end
  job.handed_to, job.permits = nil, nil
  if job.state < COMPLETED then
    local lane = lane_of(job.lane)
    lane.size = lane.size - 1
    if job.state == RUNNING then lane.running = lane.running - 1 end
  end
end

local function finish(job, before)
  local lane = lane_of(job.lane)
  job.finished_at = now
  set_expiry(job, nil)
  if job.state == FAILED then
    lane.failed = lane.failed + 1
  elseif job.state == COMPLETED then
    lane.completed = lane.completed + 1
    if before == RUNNING then lane.run_time = lane.run_time + (now - job.started_at) end
  end
  if frees_key(key_frees(job), job.state) then free_key(job) end
  for _, line in ipairs(lines_of(job)) do
    if job.state ~= FAILED or line[2] then leave_line(line[1], job.id) end
  end
  if job.watched then mark(job) end
  retain(job)
end

local function admit(job, state)
  local before, lane = job.state, lane_of(job.lane)
  job.state = state
  index(job)
  if state >= COMPLETED then return finish(job, before) end
  lane.size, signal = lane.size + 1, true
  if before >= COMPLETED then
    job.finished_at = NEVER
    for _, line in ipairs(lines_of(job)) do
      call('ZADD', line_key(line[1]), 'NX', call('INCR', PREFIX .. 'seq'), job.id)
    end
  end
end

local function delete(job)
  release(job)
  unmark(job)
  set_expiry(job, nil)
  if key_frees(job) then free_key(job) end
  for _, line in ipairs(lines_of(job)) do leave_line(line[1], job.id) end
  place(ARGS, job.id, nil, job.args)
  place(RESULTS, job.id, nil, job.result)
  if job.has_needs then defer('HDEL', NEEDS, job.id) end
  defer('HDEL', JOBS, job.id)
  redis_call('UNLINK', scope_keys('job:' .. job.id)) -- which frees a large scope in the background
end

local function flush()
  flush_gates()
  flush_lanes()
  commit()
end
