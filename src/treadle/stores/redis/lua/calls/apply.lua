#!lua flags=allow-oom
-- include: base record keys lanes retention jobs indexes gates transitions enqueue holders

local STATES = {
  waiting = WAITING, scheduled = SCHEDULED, ready = READY, retrying = RETRYING,
  completed = COMPLETED, failed = FAILED, cancelled = CANCELLED,
}

local function is_unfinished(state)
  return state and state < COMPLETED and 1 or 0
end

-- What `judge` must know of the patches before they land, or nil if one is stale.
local function foresee()
  local patched, growth = {}, {}
  for _, patch in ipairs(request.patches) do
    local job, fields = load_job(patch[1]), given(patch[3])
    if not job or job.version ~= patch[2] then return nil end
    local state, from = fields and (STATES[fields.state] or job.state) or false, lane_of(job.lane).queue
    local to = fields and fields.queue or from
    if state ~= job.state then patched[job.id] = state end
    growth[from] = (growth[from] or 0) - is_unfinished(job.state)
    growth[to] = (growth[to] or 0) + is_unfinished(state)
  end
  for _, put in ipairs(request.puts) do
    local gone = string.sub(put[1], 1, 4) == 'job:' and patched[string.sub(put[1], 5)] == false
    if put[4] ~= nil and put[4] ~= (not gone and call('HGET', (scope_keys(put[1])), put[2]) or NULL) then return nil end
  end
  return patched, growth
end

local function change_queue(job, queue)
  local from = lane_of(job.lane)
  local to = lane_of(queue .. SEP .. from.task)
  if to == from then return end
  unpark(job)
  from.size, to.size = from.size - is_unfinished(job.state), to.size + is_unfinished(job.state)
  if job.state == RUNNING then from.running, to.running = from.running - 1, to.running + 1 end
  job.lane, to.joined = to.name, true
end

local function patch_job(job, fields)
  unindex(job)
  for _, name in ipairs({'run_at', 'attempt', 'request', 'watched', 'spec', 'errors', 'progress', 'keep'}) do
    if fields[name] ~= nil then job[name] = given(fields[name]) end
  end
  if fields.args then job.args = place(ARGS, job.id, fields.args, job.args) end
  if fields.result then job.result = place(RESULTS, job.id, nil, job.result) end
  if fields.holder and job.state == RUNNING then
    job.handed_to = fields.holder
    call('ZADD', LEASES, 'NX', '0', fields.holder) -- the sweep finds lost jobs through their holders
  end
  if fields.queue then change_queue(job, fields.queue) end
  if fields.state and STATES[fields.state] ~= job.state then
    release(job)
    if job.state == RUNNING then job.token = '' end
    admit(job, STATES[fields.state])
  else
    index(job)
    -- The sweep drops a marked job from its list.
    if fields.keep or (fields.attention == false and job.marked_at) then retain(job) end
  end
  if fields.attention then mark(job) elseif fields.attention == false then unmark(job) end
  save(job)
end

local function put_record(scope, name, value)
  local values, names = scope_keys(scope)
  if scope == 'limits' and value ~= (call('HGET', values, name) or NULL) then
    flush_gates()
    call('INCR', EDITION)
    call('SET', REOPENING, '')
  end
  if value == NULL then
    defer('HDEL', values, name)
    defer('ZREM', names, name)
  else
    defer('HSET', values, name, value)
    defer('ZADD', names, '0', name)
  end
end

return with_receipt(function()
  local patched, growth = foresee()
  if not patched then return {'stale'} end
  local batch, refusal = judge(patched, growth)
  if not batch then return refusal end
  for _, patch in ipairs(request.patches) do
    local job = load_job(patch[1]) -- again, since an earlier patch may have unparked it
    if patch[3] == NULL then
      delete(job)
    elseif next(patch[3]) then
      patch_job(job, patch[3])
    end
  end
  for _, put in ipairs(request.puts) do put_record(put[1], put[2], put[3]) end
  signal = #request.patches + #request.puts > 0
  enqueue(batch)
  flush()
  return batch.reply
end)
