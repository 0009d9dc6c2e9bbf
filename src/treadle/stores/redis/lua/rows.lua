-- Jobs as a reply has them. A reply ends a list at its first nil, so false stands for None.
--
-- import base: call, fetch
-- import jobs: NEVER, decode_job, holder_of, read_payload
-- import keys: ARGS, JOBS, NEEDS, RESULTS
-- import lanes: lane_of
-- import lines: gate_ahead
-- export: job_row, job_rows, text_bytes

-- Returns the fields of `StoredJob`, in order, for `stored_job` in wire.py.
local function job_row(job, payloads)
  local lane, id = lane_of(job.lane), job.id
  return {
    id, job.seq, job.version, lane.task, lane.queue, job.state, job.priority, job.spec, job.attempt,
    job.errors or false, job.progress or false, job.enqueued_at, job.run_at,
    job.started_at ~= NEVER and job.started_at, job.finished_at ~= NEVER and job.finished_at, job.expires_at or false,
    job.state == ${RUNNING} and holder_of(job), job.token ~= '' and job.token, job.request or false,
    job.has_followup or false, job.followup_since ~= nil, gate_ahead(job),
    job.keys or false, job.ordered_gates or false,
    payloads and read_payload(ARGS, id, job.args) or '', payloads and read_payload(RESULTS, id, job.result),
    payloads and job.has_needs and call('HGET', NEEDS, id) or false,
  }
end

-- Returns how many bytes of text a flat list has.
local function text_bytes(values)
  local bytes = 0
  for _, value in ipairs(values) do
    if type(value) == 'string' then bytes = bytes + #value end
  end
  return bytes
end

-- Returns a row for each of the ids that names a job.
local function job_rows(ids, payloads)
  local found = {}
  for at, packed in ipairs(fetch(JOBS, ids)) do
    if packed then table.insert(found, job_row(decode_job(ids[at], packed), payloads)) end
  end
  return found
end
