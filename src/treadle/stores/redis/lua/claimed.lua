-- Gathering an exchange's claims, for its reply: see `claims` in wire.py.
--
-- Claims in a row that differ only in their ids and arguments are a group, as are most jobs of one enqueue.
--
-- import base: call, now, request, write_each
-- import heap: precedes
-- import jobs: APART, held_jobs
-- import keys: ARGS, held_key
-- import lanes: lane_of
-- export: add_claim, claimed, hold_claims, repeat_claims

-- What this exchange has claimed so far.
local claimed = {
  count = 0,
  unfit_tasks = nil, -- of the claim request that is being filled, if it is `ahead`
  ids = {},
  args = {}, -- false for large arguments, which Lua would copy and hash: the client reads those
  groups = {}, -- a flat list of each group's size, task, queue, spec, attempt, errors, enqueued_at and run_at
  lanes = {}, -- of each group
  -- Claiming stops when this is used up, since a script blocks the server, and a reply that took too long would be
  -- asked for again for ever. Parking or ranking a job costs 1, as does each 64 KiB of a claimed job's arguments.
  work_budget = 500,
}

-- Adds a claim to the reply. `errors` is false if the job has none.
local function add_claim(id, lane, args, spec, attempt, errors, enqueued_at, run_at)
  local count, groups, group_lanes = claimed.count + 1, claimed.groups, claimed.lanes
  claimed.count, claimed.ids[count], claimed.args[count] = count, id, args ~= APART and args
  if args == APART then claimed.work_budget = claimed.work_budget - math.floor(call('HSTRLEN', ARGS, id) / 65536) end
  local last = #group_lanes
  local at = last * ${GROUP_WIDTH}
  if groups[at] == run_at and group_lanes[last] == lane and groups[at - 1] == enqueued_at and groups[at - 2] == errors
    and groups[at - 3] == attempt and groups[at - 4] == spec then
    groups[at - 7] = groups[at - 7] + 1
    return
  end
  group_lanes[last + 1] = lane
  groups[at + 1], groups[at + 2], groups[at + 3], groups[at + 4] = 1, lane.task, lane.queue, spec
  groups[at + 5], groups[at + 6], groups[at + 7], groups[at + 8] = attempt, errors, enqueued_at, run_at
end

-- Gives the claimed jobs to their lease owner, and adds their starts and the time that they waited to their lanes.
local function hold_claims()
  write_each('SADD', held_key(request.owner), claimed.ids)
  local groups = claimed.groups
  for number, lane in ipairs(claimed.lanes) do
    local at = number * ${GROUP_WIDTH}
    local size, enqueued_at, run_at = groups[at - 7], groups[at - 1], groups[at]
    local since = run_at > enqueued_at and run_at or enqueued_at
    lane.started, lane.running = lane.started + size, lane.running + size
    if since < now then lane.wait_time = lane.wait_time + size * (now - since) end
  end
end

-- Answers a resent exchange with the jobs that its first copy claimed, and that still run under its token.
local function repeat_claims()
  local jobs = held_jobs(request.owner)
  table.sort(jobs, precedes)
  for _, job in ipairs(jobs) do
    if job.token == request.token then
      local errors = job.errors or false
      add_claim(job.id, lane_of(job.lane), job.args, job.spec, job.attempt, errors, job.enqueued_at, job.run_at)
    end
  end
end
