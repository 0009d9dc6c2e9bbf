-- Jobs as tables.

local EXTRAS = {
  'errors', 'progress', 'expires_at', 'marked_at', 'handed_to', 'request', 'watched', 'parked_on', 'scouting',
  'permits', 'dedupe', 'keys', 'lines', 'has_needs',
}

local function decode(id, record)
  local state, outcome, version, attempt, priority, seq, origin, enqueued_at, run_at, started_at, finished_at,
    token, lane, keep, spec, args, result, rest = unpack_from(RECORD, record)
  local job = {
    id = id, state = state, outcome = outcome, version = version, attempt = attempt, priority = priority, seq = seq,
    origin = origin, enqueued_at = enqueued_at, run_at = run_at, started_at = started_at, finished_at = finished_at,
    token = token, lane = lane, keep = keep, spec = spec, args = args, result = result,
  }
  if rest <= #record then
    for name, value in pairs(cmsgpack.unpack(string.sub(record, rest))) do job[name] = value end
  end
  return job
end

local function load_job(id)
  local record = call('HGET', JOBS, id)
  return record and decode(id, record)
end

local function pack_extras(job)
  local extras
  for at = 1, #EXTRAS do
    local value = job[EXTRAS[at]]
    if value then
      extras = extras or {}
      extras[EXTRAS[at]] = value
    end
  end
  return extras and cmsgpack.pack(extras) or ''
end

-- Writes the job without raising its version.
local function store(job)
  defer('HSET', JOBS, job.id, pack(
    RECORD, job.state, job.outcome, job.version, job.attempt, job.priority, job.seq, job.origin, job.enqueued_at,
    job.run_at, job.started_at, job.finished_at, job.token, job.lane, job.keep, job.spec, job.args, job.result
  ) .. pack_extras(job))
end

local function save(job)
  job.version = job.version + 1
  store(job)
end

-- A job as the member of an index in which equal scores must go by seq.
local function ref(seq, id)
  return pack('>d', seq) .. id
end

local function id_of(member)
  return string.sub(member, 9)
end

local function holder_of(job)
  return job.handed_to or string.match(job.token, '^(.*):')
end

local function held_jobs(holder)
  local ids = call('SMEMBERS', held_key(holder))
  local jobs = fetch(JOBS, ids)
  for at, record in ipairs(jobs) do jobs[at] = decode(ids[at], record) end
  return jobs
end
