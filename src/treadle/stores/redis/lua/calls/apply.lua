#!lua flags=allow-oom
-- `Store.apply`. The request has `held`, `patches` and `puts`, and new jobs as enqueue.lua describes.
--
-- import awaited: notify_waiters
-- import base: NULL, SEP, call, given, listeners, request, sealed_for
-- import dedupe: rename_key
-- import enqueue: check_batch, store_batch, with_receipt
-- import gates: leave_gates, place_job
-- import indexes: unindex_job
-- import jobs: load_job, save_job, write_payload
-- import keys: ARGS, LEASES, RESULTS, scope_keys
-- import lanes: lane_of
-- import ordered_gates: patch_ordered_gates
-- import records: put_record
-- import retention: schedule_pruning
-- import seal: seal_refusal
-- import transitions: clear_followup, delete_job, enter_state, flush_and_commit, leave_state, request_followup

-- The fields of a patch that are copied to the job as they are.
local COPIED_FIELDS = {'run_at', 'attempt', 'request', 'has_followup', 'spec', 'errors', 'progress', 'keep', 'keys'}

-- Returns what a job in this state adds to its queue's size: 1 if it is unfinished, and 0 if finished or deleted.
local function size_of(state)
  return state and state < ${FIRST_FINISHED} and 1 or 0
end

-- Checks each held job's token, each patch's version and each put's `expect`, and writes nothing. Returns nil if one is
-- stale, and otherwise the `patched`, `growth` and `stops` that `check_batch` takes.
local function check_change()
  local patched, growth, stops = {}, {}, {}
  for id, token in pairs(request.held) do
    local job = load_job(id)
    if not job or job.state ~= ${RUNNING} or job.token ~= token then return nil end
  end
  for _, patch in ipairs(request.patches) do
    local job, fields = load_job(patch.id), given(patch.fields)
    if not job or job.version ~= patch.version then return nil end
    local state, from = fields and (fields.state or job.state) or false, lane_of(job.lane).queue
    local to = fields and fields.queue or from
    if state ~= job.state then patched[job.id] = state end
    if fields and fields.request ~= nil then stops[job.id] = given(fields.request) or false end
    growth[from] = (growth[from] or 0) - size_of(job.state)
    growth[to] = (growth[to] or 0) + size_of(state)
  end
  for _, put in ipairs(request.puts) do
    if put.expect ~= nil then
      local job_id = string.match(put.scope, '^${JOB_SCOPE_PREFIX}(.*)')
      local is_deleted = job_id and patched[job_id] == false -- patches land first, and a job's records go with it
      if put.expect ~= (not is_deleted and call('HGET', (scope_keys(put.scope)), put.name) or NULL) then return nil end
    end
  end
  return patched, growth, stops
end

-- Moves a job, with its counts, to its task's lane in another queue. The job must be out of its indexes.
local function change_queue(job, queue)
  local from = lane_of(job.lane)
  local to = lane_of(queue .. SEP .. from.task)
  if to == from then return end
  leave_gates(job)
  from.size, to.size = from.size - size_of(job.state), to.size + size_of(job.state)
  if job.state == ${RUNNING} then from.running, to.running = from.running - 1, to.running + 1 end
  job.lane, to.may_be_new = to.name, true
end

-- Writes a patch's `Fields` to a job, with all that follows from them.
local function patch_job(job, fields)
  unindex_job(job)
  for _, name in ipairs(COPIED_FIELDS) do
    if fields[name] ~= nil then job[name] = given(fields[name]) end
  end
  if fields.dedupe_key then rename_key(job, unpack(fields.dedupe_key)) end
  if fields.args then job.args = write_payload(ARGS, job.id, fields.args, job.args) end
  if fields.result then job.result = write_payload(RESULTS, job.id, nil, job.result) end -- a patch can only clear it
  if fields.holder and job.state == ${RUNNING} then
    job.handed_to = fields.holder
    call('ZADD', LEASES, 'NX', '0', fields.holder) -- the sweep finds lost jobs through their lease owners
  end
  local is_moved = fields.queue or fields.state
  if fields.keys ~= nil or (is_moved and job.parked_on == '${NEEDS_KEYS}') then leave_gates(job) end
  if fields.ordered_gates then patch_ordered_gates(job, fields.ordered_gates) end
  if fields.queue then change_queue(job, fields.queue) end
  if fields.state and fields.state ~= job.state then
    leave_state(job)
    if job.state == ${RUNNING} then job.token = '' end
    enter_state(job, fields.state)
  else
    place_job(job)
    -- While the job needed follow-up, a sweep may have passed over it and dropped it from its prune list.
    if fields.keep or (fields.needs_followup == false and job.followup_since) then schedule_pruning(job) end
  end
  if fields.needs_followup then request_followup(job) elseif fields.needs_followup == false then clear_followup(job) end
  save_job(job)
end

return with_receipt(function()
  if sealed_for == 'writes' then return seal_refusal() end
  local patched, growth, stops = check_change()
  if not patched then return {'stale'} end
  local batch, refusal = check_batch(patched, growth, stops)
  if not batch then return refusal end
  local ids = {}
  for at, patch in ipairs(request.patches) do
    ids[at] = patch.id
    local job = load_job(patch.id) -- read again, since an earlier patch may have unparked the job
    if patch.fields == NULL then
      delete_job(job)
    elseif next(patch.fields) then
      patch_job(job, patch.fields)
    end
  end
  for _, put in ipairs(request.puts) do put_record(put.scope, put.name, given(put.value)) end
  listeners.should_wake = #request.patches > 0 or (#request.puts > 0 and not next(request.held))
  notify_waiters(ids)
  store_batch(batch)
  flush_and_commit()
  return batch.reply
end)
