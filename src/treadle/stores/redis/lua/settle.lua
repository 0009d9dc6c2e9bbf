-- Recording how attempts ended.
--
-- import base: NONE, NULL, call, defer, digits, fetch, given, now, pack, unpack_from, write_each
-- import dedupe: free_key, frees_for
-- import gates: leave_ordered_gate
-- import indexes: held_key_for
-- import jobs: ABSENT, APART, GATING_LAYOUT, GATING_MARK, JOB_LAYOUT, WHOLE_LAYOUT, decode_job, save_job, write_payload
-- import keys: JOBS, RESULTS, state_key
-- import lanes: lane_of
-- import loader: lazy
-- import ordered_gate_lists: ordered_gates_in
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

-- Lets a running job complete by the fast path if it has no OTHER_EXTRAS but a dedupe key: gives back its permits, that
-- key and its places, and returns the packed extras that it keeps. For any other job it does nothing, and returns nil.
local function finish_extras(id, packed, extras_at)
  local _, keys, ordered_gates, permits, others_at = nil, '', '', '', extras_at
  if string.byte(packed, extras_at) == GATING_MARK then
    _, _, keys, ordered_gates, _, _, permits, others_at = unpack_from(GATING_LAYOUT, packed, extras_at)
  end
  local others = others_at <= #packed and string.sub(packed, others_at) or ''
  if others ~= '' then
    local extras = cmsgpack.unpack(others)
    if not extras.dedupe_key or next(extras, (next(extras))) then return nil end
    local frees = frees_for(id, extras.dedupe_key)
    if type(frees) == 'number' then return nil end -- the job stays until that time
    if frees then free_key(extras.dedupe_key, frees) end
  end
  if ordered_gates ~= '' then
    for _, ordered in ipairs(ordered_gates_in(ordered_gates)) do leave_ordered_gate(ordered.gate, id) end
  end
  if permits == '' then return string.sub(packed, extras_at) end
  return_permits(permits)
  if keys == '' and ordered_gates == '' then return others end
  return pack(GATING_LAYOUT, GATING_MARK, 0, keys, ordered_gates, '', ABSENT, '') .. others
end

-- Indexes and counts the jobs that the fast path completed. `entries` has by lane a flat list of their seqs and ids.
local function index_completed(entries)
  local start = state_key('', ${COMPLETED})
  for lane, values in pairs(entries) do
    local count = #values / 2
    lane.size, lane.running, lane.completed = lane.size - count, lane.running - count, lane.completed + count
    write_each('ZADD', start .. lane.name, values)
  end
end

-- Records an exchange's outcomes: see `outcome_columns` in wire.py.
-- Returns in one flat list, for each outcome that was overruled, its id, its token and the state that its job took
-- under that token. The state is 0 if the token no longer holds.
local function settle(outcomes)
  local ids, tokens, results, others = outcomes.id, outcomes.token, outcomes.result, outcomes.others or NONE
  if not ids then return NONE end
  local overruled, has_repeats, packed_jobs = {}, outcomes.has_repeats, fetch(JOBS, ids)
  local entries, prune_keys, last_token, held = {}, {}, nil, nil -- `prune_keys` goes by `keep`
  for at = 1, #packed_jobs do
    local id, overruled_by = ids[at], 0
    local packed = has_repeats and call('HGET', JOBS, id) or packed_jobs[at] -- an earlier outcome may change the job
    if packed then
      local state, outcome, version, attempt, priority, seq, origin, enqueued_at, run_at, started_at, _, token,
        lane_name, keep, spec, args, old_result, extras_at = unpack_from(JOB_LAYOUT, packed)
      local extras = not others[at] and token == tokens[at] and state == ${RUNNING}
        and (extras_at > #packed and '' or lazy().finish_extras(id, packed, extras_at))
      if extras then -- the fast path: all that `settle_job` would do for this job
        local lane, result = lane_of(lane_name), results[at]
        if result == NULL or #result > ${INLINE_BYTES} or old_result == APART then
          result = write_payload(RESULTS, id, given(result), old_result)
        end
        defer('HSET', JOBS, id, pack(
          WHOLE_LAYOUT, ${COMPLETED}, ${COMPLETED}, version + 1, attempt, priority, seq, origin, enqueued_at, run_at,
          started_at, now, token, lane_name, keep, spec, args, result, extras
        ))
        if token ~= last_token then last_token, held = token, held_key_for(token) end
        if prune_keys[keep] == nil then
          local time = kept_for(keep, ${COMPLETED})
          prune_keys[keep] = time and prune_list(now + time) or false
        end
        defer('SREM', held, id)
        if prune_keys[keep] then defer('RPUSH', prune_keys[keep], id) end
        local values = entries[lane]
        if values then
          local count = #values
          values[count + 1], values[count + 2] = digits(seq), id
        else
          entries[lane] = {digits(seq), id}
        end
        lane.run_time, overruled_by = lane.run_time + (now - started_at), nil
      elseif token == tokens[at] and state ~= ${RUNNING} then
        overruled_by = outcome
      elseif token == tokens[at] then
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
  index_completed(entries)
  return overruled
end
