-- Jobs as a reply has them.

-- The fields of `StoredJob`, in order.
local function row(job, payloads)
  local lane, id = lane_of(job.lane), job.id
  return {
    id, job.seq, job.version, lane.task, lane.queue, job.state, job.priority, job.spec, job.attempt,
    job.errors or false, job.progress or false, job.enqueued_at, job.run_at,
    job.started_at ~= NEVER and job.started_at, job.finished_at ~= NEVER and job.finished_at, job.expires_at or false,
    job.state == RUNNING and holder_of(job), job.token ~= '' and job.token, job.request or false,
    job.watched or false, job.marked_at ~= nil, job.parked_on ~= '' and job.parked_on or false,
    job.keys or false, job.lines or false,
    payloads and payload(ARGS, id, job.args) or '', payloads and payload(RESULTS, id, job.result),
    payloads and job.has_needs and call('HGET', NEEDS, id) or false,
  }
end

-- Those of the jobs that exist.
local function rows(ids, payloads)
  local found = {}
  for at, record in ipairs(fetch(JOBS, ids)) do
    if record then table.insert(found, row(decode(ids[at], record), payloads)) end
  end
  return found
end
