-- Recording how attempts ended.
--
-- import base: NONE, call, defer, digits, fetch, given, now, pack, unpack_from
-- import dedupe: free_key, frees_for
-- import gates: leave_ordered_gate, ordered_gates_of
-- import indexes: held_key_for
-- import jobs: JOB_LAYOUT, decode_job, save_job, write_payload
-- import keys: JOBS, RESULTS, state_key
-- import lanes: lane_of
-- import loader: lazy
-- import retention: kept_for, prune_list
-- import transitions: enter_state, leave_state, request_followup, return_permits
-- export: settle

-- Records an outcome of any kind, on a job that is running under its token. `outcome` has the fields of `Outcome`.
-- If the job has a stop request, that decides its state instead, and this returns that state.
local function settle_job(job, outcome, result)
  local state, stop_request = outcome.state, job.request
  leave_state(job)
  if stop_request then
    state = stop_request == 'fail' and ${FAILED} or ${CANCELLED}
    if stop_request == 'remove' then request_followup(job) else job.request = nil end
  else
    if outcome.refund then job.attempt = job.attempt - 1 end
    if state == ${WAITING} then request_followup(job) end
    if state == ${RETRYING} or state == ${SCHEDULED} then job.run_at = now + outcome.delay end
    job.result = write_payload(RESULTS, job.id, result, job.result)
    job.errors = given(outcome.errors) or job.errors
  end
  job.outcome = state
  enter_state(job, state)
  save_job(job)
  return stop_request and state
end

-- The extras that `finish_extras` deals with.
local FAST_EXTRAS = {keys = true, permits = true, dedupe_key = true, ordered_gates = true}

-- Lets a running job whose extras are all in FAST_EXTRAS complete by the fast path: gives back its permits, its dedupe
-- key and its places, and returns the packed extras that it keeps. For any other job it does nothing, and returns nil.
local function finish_extras(id, packed_extras)
  local extras = cmsgpack.unpack(packed_extras)
  for name in pairs(extras) do
    if not FAST_EXTRAS[name] then return nil end
  end
  if extras.dedupe_key then
    local frees = frees_for(id, extras.dedupe_key)
    if type(frees) == 'number' then return nil end -- the job stays until that time
    if frees then free_key(extras.dedupe_key, frees) end
  end
  if extras.ordered_gates then
    for _, ordered in ipairs(ordered_gates_of(extras)) do leave_ordered_gate(ordered.gate, id) end
  end
  if not extras.permits then return packed_extras end
  return_permits(extras)
  return next(extras) and cmsgpack.pack(extras) or ''
end

-- Records an exchange's outcomes: see `outcome_columns` in wire.py.
-- Returns in one flat list, for each outcome that was overruled, its id, its token and the state that its job took
-- under that token. The state is 0 if the token no longer holds.
local function settle(outcomes)
  local ids, tokens, results, others = outcomes.id, outcomes.token, outcomes.result, outcomes.others or NONE
  local overruled, has_repeats = {}, outcomes.has_repeats
  local prune_keys = {} -- by `keep`, so that the fast path makes each key once
  local packed_jobs = ids and fetch(JOBS, ids) or NONE
  for at = 1, #packed_jobs do
    local id, overruled_by = ids[at], 0
    local packed = has_repeats and call('HGET', JOBS, id) or packed_jobs[at] -- an earlier outcome may change the job
    if packed then
      local state, outcome, version, attempt, priority, seq, origin, enqueued_at, run_at, started_at, _, token,
        lane_name, keep, spec, args, result, extras_at = unpack_from(JOB_LAYOUT, packed)
      local extras = not others[at] and token == tokens[at] and state == ${RUNNING}
        and (extras_at > #packed and '' or lazy().finish_extras(id, string.sub(packed, extras_at)))
      if token ~= tokens[at] then
        overruled_by = 0
      elseif state ~= ${RUNNING} then
        overruled_by = outcome
      elseif extras then -- the fast path: all that `settle_job` would do for this job
        local lane = lane_of(lane_name)
        if not lane.completed_key then lane.completed_key = state_key(lane_name, ${COMPLETED}) end
        if prune_keys[keep] == nil then
          local time = kept_for(keep, ${COMPLETED})
          prune_keys[keep] = time and prune_list(now + time) or false
        end
        defer('SREM', held_key_for(token), id)
        defer('ZADD', lane.completed_key, digits(seq), id)
        if prune_keys[keep] then defer('RPUSH', prune_keys[keep], id) end
        defer('HSET', JOBS, id, pack(
          JOB_LAYOUT, ${COMPLETED}, ${COMPLETED}, version + 1, attempt, priority, seq, origin, enqueued_at, run_at,
          started_at, now, token, lane_name, keep, spec, args, write_payload(RESULTS, id, given(results[at]), result)
        ) .. extras)
        lane.size, lane.running = lane.size - 1, lane.running - 1
        lane.completed, lane.run_time = lane.completed + 1, lane.run_time + (now - started_at)
        overruled_by = nil
      else
        local fields = others[at] or {state = ${COMPLETED}}
        overruled_by = lazy().settle_job(lazy().decode_job(id, packed), fields, given(results[at]))
      end
    end
    if overruled_by then
      table.insert(overruled, id)
      table.insert(overruled, tokens[at])
      table.insert(overruled, overruled_by)
    end
  end
  return overruled
end
