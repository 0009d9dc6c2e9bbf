-- Starting or parking a job that claim.lua has chosen, and gathering the exchange's claims.
--
-- import base: NONE, call, now, request
-- import dedupe: free_key, key_frees
-- import gates: park, wake_next_job
-- import heap: precedes
-- import indexes: index_job, unindex_job
-- import jobs: APART, decode_job, held_jobs, write_job
-- import keys: ARGS
-- import lanes: lane_of
-- import limits: first_shut_gate, gates_for, is_shut, take_permit
-- import transitions: request_followup, set_expiry
-- export: add_claim, claimed, count_start, repeat_claims, start_or_park

-- What this exchange has claimed so far.
local claimed = {
  count = 0,
  fields = {}, -- the fields of each `Claim` but its token, in one flat list
  -- Claiming stops when this is used up, since a script blocks the server, and a reply that took too long would be
  -- asked for again for ever. Parking a job costs 1, and so does each 64 KiB of a claimed job's arguments.
  work_budget = 500,
}

-- Adds a claim to the reply. It leaves out large arguments, which Lua would copy and hash: the client reads those.
local function add_claim(id, lane, args, spec, attempt, errors, enqueued_at, run_at)
  local fields, at = claimed.fields, claimed.count * ${CLAIM_WIDTH}
  fields[at + 1], fields[at + 2], fields[at + 3] = id, lane.task, lane.queue
  fields[at + 4], fields[at + 5], fields[at + 6] = args ~= APART and args, spec, attempt
  fields[at + 7], fields[at + 8], fields[at + 9] = errors or false, enqueued_at, run_at
  claimed.count = claimed.count + 1
  if args == APART then claimed.work_budget = claimed.work_budget - math.floor(call('HSTRLEN', ARGS, id) / 65536) end
end

-- Adds a job's start, and the time that it waited, to its lane's counts.
local function count_start(lane, enqueued_at, run_at)
  local since = run_at > enqueued_at and run_at or enqueued_at
  lane.started, lane.running = lane.started + 1, lane.running + 1
  if since < now then lane.wait_time = lane.wait_time + (now - since) end
end

-- Answers a resent exchange with the jobs that its first copy claimed, and that still run under its token.
local function repeat_claims()
  local jobs = held_jobs(request.owner)
  table.sort(jobs, precedes)
  for _, job in ipairs(jobs) do
    if job.token == request.token then
      add_claim(job.id, lane_of(job.lane), job.args, job.spec, job.attempt, job.errors, job.enqueued_at, job.run_at)
    end
  end
end

-- Takes a job's permits, makes it running, and adds its claim. The caller indexes and writes the job.
local function start_job(job, gate_names, rules)
  local lane = lane_of(job.lane)
  for _, name in ipairs(gate_names) do take_permit(job, name, rules[name]) end
  if key_frees(job) == 'started' then free_key(job.dedupe_key) end
  set_expiry(job, nil)
  if job.outcome ~= ${SCHEDULED} and job.outcome ~= ${WAITING} then job.progress = nil end
  job.state, job.outcome, job.attempt = ${RUNNING}, 0, job.attempt + 1
  job.token, job.started_at, job.version = request.token, now, job.version + 1
  count_start(lane, job.enqueued_at, job.run_at)
  add_claim(job.id, lane, job.args, job.spec, job.attempt, job.errors, job.enqueued_at, job.run_at)
end

-- Starts a ready job, or parks it on the first gate that is shut. If gates had woken this job, each that is still open
-- wakes the next of the lane. Returns those newly woken jobs.
local function start_or_park(id, packed)
  local job = decode_job(id, packed)
  local gate_names, rules, lacks_key = gates_for(job)
  local shut, woken_from, woken = first_shut_gate(job, gate_names, rules, lacks_key), job.woken_from or NONE, {}
  unindex_job(job)
  job.woken_from = nil
  if shut then
    claimed.work_budget = claimed.work_budget - 1
    park(job, shut)
    if shut == '${NEEDS_KEYS}' then
      request_followup(job)
      job.version = job.version + 1 -- or a follow-up that is under way would clear the flag
    end
  else
    start_job(job, gate_names, rules)
  end
  if shut and rules[shut] and not rules[shut].keyed then
    -- The shut gate stops the whole lane, so the other gates wake nobody until this job moves on. Otherwise a backlog
    -- would cross from one gate to the other each time that they opened in turn.
    local seen = {[shut] = true}
    for _, name in ipairs(woken_from) do
      if not seen[name] then
        seen[name], job.woken_from = true, job.woken_from or {}
        table.insert(job.woken_from, name)
      end
    end
    woken_from = NONE
  end
  index_job(job)
  write_job(job)
  for _, name in ipairs(woken_from) do
    if name ~= shut and not (rules[name] and is_shut(name, rules[name])) then
      woken[#woken + 1] = wake_next_job(name, job.lane)
    end
  end
  return woken
end
