-- Recording how attempts ended.
--
-- import base: NONE, call, defer, digits, fetch, given, now, pack, unpack_from
-- import jobs: JOB_LAYOUT, decode_job, owner_of_token, save_job, write_payload
-- import keys: JOBS, RESULTS, held_key, state_key
-- import lanes: lane_of
-- import loader: lazy
-- import retention: kept_for, prune_list
-- import transitions: enter_state, leave_state, request_followup, return_permits
-- export: settle

-- Records the outcome at position `at`, of any kind, on a job that is running under its token.
-- If the job has a stop request, that decides its state instead, and this returns that state.
local function settle_job(job, outcomes, at)
  local state, stop_request = outcomes.state[at], job.request
  leave_state(job)
  if stop_request then
    state = stop_request == 'fail' and ${FAILED} or ${CANCELLED}
    if stop_request == 'remove' then request_followup(job) else job.request = nil end
  else
    if outcomes.refund[at] then job.attempt = job.attempt - 1 end
    if state == ${WAITING} then request_followup(job) end
    if state == ${RETRYING} or state == ${SCHEDULED} then job.run_at = now + outcomes.delay[at] end
    job.result = write_payload(RESULTS, job.id, given(outcomes.result[at]), job.result)
    job.errors = given(outcomes.errors[at]) or job.errors
  end
  job.outcome = state
  enter_state(job, state)
  save_job(job)
  return stop_request and state
end

-- Lets a running job whose only extras are keys and permits take the fast path: gives back its permits, and returns the
-- packed extras that it keeps. For any other job it does nothing, and returns nil.
local function extras_without_permits(packed_extras)
  local extras = cmsgpack.unpack(packed_extras)
  for name in pairs(extras) do
    if name ~= 'keys' and name ~= 'permits' then return nil end
  end
  return_permits(extras)
  return extras.keys and cmsgpack.pack(extras) or ''
end

-- Records an exchange's outcomes, which come as a list for each field of `Outcome` and one for `is_plain`.
-- Returns in one flat list, for each outcome that was overruled, its id, its token and the state that its job took
-- under that token. The state is 0 if the token no longer holds.
local function settle(outcomes)
  local ids, tokens, results, is_plain = outcomes.id, outcomes.token, outcomes.result, outcomes.is_plain
  local overruled, seen = {}, {}
  local held_keys, prune_keys = {}, {} -- by token and by `keep`, so that the fast path makes each key once
  for at, packed in ipairs(ids and fetch(JOBS, ids) or NONE) do
    local id, overruled_by = ids[at], 0
    if seen[id] then packed = call('HGET', JOBS, id) end -- an earlier outcome may have changed the job
    seen[id] = true
    if packed then
      local state, outcome, version, attempt, priority, seq, origin, enqueued_at, run_at, started_at, _, token,
        lane_name, keep, spec, args, result, extras_at = unpack_from(JOB_LAYOUT, packed)
      local extras = is_plain[at] and token == tokens[at] and state == ${RUNNING}
        and (extras_at > #packed and '' or lazy().extras_without_permits(string.sub(packed, extras_at)))
      if token ~= tokens[at] then
        overruled_by = 0
      elseif state ~= ${RUNNING} then
        overruled_by = outcome
      elseif extras then -- the fast path: all that `settle_job` would do for this job
        local lane = lane_of(lane_name)
        if not lane.completed_key then lane.completed_key = state_key(lane_name, ${COMPLETED}) end
        if not held_keys[token] then held_keys[token] = held_key(owner_of_token(token)) end
        if prune_keys[keep] == nil then
          local time = kept_for(keep, ${COMPLETED})
          prune_keys[keep] = time and prune_list(now + time) or false
        end
        defer('SREM', held_keys[token], id)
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
        overruled_by = lazy().settle_job(lazy().decode_job(id, packed), outcomes, at)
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
