-- What follows from a job's change of state. A caller runs `leave_state`, then `enter_state`, then writes the job.
--
-- The fast paths in enqueue.lua, claim.lua and settle.lua do the same in line, for jobs with no extras, or only
-- those that `start_extras` and `finish_extras` admit. A new effect that such a job has must be added to them too.
--
-- import base: SEP, call, commit, defer, fetch, listeners, now
-- import dedupe: free_key, key_frees, state_frees_key
-- import due: due_ids
-- import gates: flush_gates, gate_of, leave_gates, leave_ordered_gate, place_job, wake_gate
-- import indexes: flush_sources, index_job, unindex_job
-- import jobs: NEVER, decode_job, ref, save_job, write_payload
-- import keys: ARGS, EXPIRING, FOLLOWUPS, JOBS, NEEDS, RESULTS, SEQ, scope_keys
-- import lanes: flush_lanes, lane_of
-- import ordered_gate_lists: ordered_gates_of
-- import retention: schedule_pruning
-- export: clear_followup, delete_job, enter_state, flush_and_commit, leave_state, make_due_jobs_ready, request_followup
-- export: return_permits, set_expiry

-- Notes that a job needs follow-up, so that the sweep returns it.
local function request_followup(job)
  if job.followup_since then return end
  job.followup_since = now
  defer('ZADD', FOLLOWUPS, now, ref(job))
end

-- Undoes `request_followup`.
local function clear_followup(job)
  if job.followup_since then defer('ZREM', FOLLOWUPS, ref(job)) end
  job.followup_since = nil
end

-- Sets when a job expires, or with no time clears that.
local function set_expiry(job, time)
  if time then
    defer('ZADD', EXPIRING, time, ref(job))
  elseif job.expires_at then
    defer('ZREM', EXPIRING, ref(job))
  end
  job.expires_at = time
end

-- Gives a running job's `permits` back to their gates.
local function return_permits(permits)
  local from = 1
  repeat
    local to = string.find(permits, SEP, from, true)
    local name = (to or from > 1) and string.sub(permits, from, to and to - 1) or permits
    local gate = gate_of(name)
    gate.held, listeners.should_wake = gate.held - 1, true
    if gate.parked > 0 then wake_gate(name) end
    from = to and to + 1
  until not from
end

-- Gives up what a job has by being in its state: its indexes, its holder and permits, or its place at a gate.
local function leave_state(job)
  unindex_job(job)
  leave_gates(job)
  if job.permits then return_permits(job.permits) end
  job.permits, job.handed_to = nil, nil
  if job.state < ${FIRST_FINISHED} then
    local lane = lane_of(job.lane)
    lane.size = lane.size - 1
    if job.state == ${RUNNING} then lane.running = lane.running - 1 end
  end
end

-- Applies the effects of finishing, to a job that has just moved from `old_state` to a finished state.
local function finish_job(job, old_state)
  local lane = lane_of(job.lane)
  job.finished_at = now
  set_expiry(job, nil)
  if job.state == ${FAILED} then
    lane.failed = lane.failed + 1
  elseif job.state == ${COMPLETED} then
    lane.completed = lane.completed + 1
    if old_state == ${RUNNING} then lane.run_time = lane.run_time + (now - job.started_at) end
  end
  if state_frees_key(job.state, key_frees(job)) then free_key(job.dedupe_key) end
  for _, ordered in ipairs(ordered_gates_of(job)) do
    if job.state ~= ${FAILED} or ordered.skip_failed then leave_ordered_gate(ordered.gate, job.id) end
  end
  if job.has_followup then request_followup(job) end
  schedule_pruning(job)
end

-- Puts a job in any state but running, and indexes and counts it there.
local function enter_state(job, state)
  local old_state, lane = job.state, lane_of(job.lane)
  job.state = state
  if state >= ${FIRST_FINISHED} then
    index_job(job)
    return finish_job(job, old_state)
  end
  lane.size, listeners.should_wake = lane.size + 1, true
  if old_state >= ${FIRST_FINISHED} then
    job.finished_at = NEVER
    for _, ordered in ipairs(ordered_gates_of(job)) do
      call('ZADD', ordered.key, 'NX', call('INCR', SEQ), job.id)
    end
  end
  place_job(job)
end

-- Makes the first `limit` due jobs ready, and any that a look ahead finds.
local function make_due_jobs_ready(limit)
  local ids = due_ids(limit)
  local should_wake = listeners.should_wake
  for at, packed in ipairs(fetch(JOBS, ids)) do
    local job = decode_job(ids[at], packed)
    leave_state(job)
    enter_state(job, ${READY})
    save_job(job)
  end
  listeners.should_wake = should_wake -- these jobs wake nobody: every worker already knew when they were due
end

-- Deletes a job with its payloads and its records, and releases all that it holds.
local function delete_job(job)
  leave_state(job)
  clear_followup(job)
  set_expiry(job, nil)
  if key_frees(job) then free_key(job.dedupe_key) end
  for _, ordered in ipairs(ordered_gates_of(job)) do leave_ordered_gate(ordered.gate, job.id) end
  write_payload(ARGS, job.id, nil, job.args)
  write_payload(RESULTS, job.id, nil, job.result)
  if job.has_needs then defer('HDEL', NEEDS, job.id) end
  defer('HDEL', JOBS, job.id)
  redis.call('UNLINK', scope_keys('${JOB_SCOPE_PREFIX}' .. job.id)) -- UNLINK frees a large scope in the background
end

-- Writes all that the script has gathered. A script that changes jobs' states ends with this.
local function flush_and_commit()
  flush_gates()
  flush_sources()
  flush_lanes()
  commit()
end
