-- Keeping a lane's indexes in step with its jobs.

local function source_of(job)
  return (job.priority == 0 and PLAIN or RANKED) .. job.lane
end

-- Enters the job in the indexes that follow from its lane, state, run_at, holder and `parked_on`.
local function index(job)
  local state, id, seq = job.state, job.id, job.seq
  if state == RUNNING then
    defer('SADD', held_key(holder_of(job)), id)
    return
  elseif state == READY and not job.parked_on then
    local source = source_of(job)
    changed_sources[source] = true
    if job.priority == 0 then return defer('ZADD', PREFIX .. source, seq, id) end
    defer('ZADD', PREFIX .. source, job.priority, ref(seq, id))
  elseif state == SCHEDULED or state == RETRYING then
    defer('ZADD', DUE, job.run_at, ref(seq, id))
  end
  defer('ZADD', listed_key(job.lane, state), seq, id)
end

-- Undoes `index`. It must come before a change to any of those fields.
local function unindex(job)
  local state, id, seq = job.state, job.id, job.seq
  if state == RUNNING then
    defer('SREM', held_key(holder_of(job)), id)
    return
  elseif state == READY and not job.parked_on then
    local source = source_of(job)
    changed_sources[source] = true
    if job.priority == 0 then return defer('ZREM', PREFIX .. source, id) end
    defer('ZREM', PREFIX .. source, ref(seq, id))
  elseif state == SCHEDULED or state == RETRYING then
    defer('ZREM', DUE, ref(seq, id))
  end
  defer('ZREM', listed_key(job.lane, state), id)
end
