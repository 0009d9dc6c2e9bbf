#!lua flags=no-writes
-- The second half of `PortableStore.dump_jobs`: returns the fields of a `WholeJob` for the first of `request.listed`,
-- or false for a job that has gone since it was listed.
--
-- import base: call, now, request
-- import dedupe: key_frees
-- import jobs: load_job
-- import keys: scope_keys
-- import ordered_gate_lists: ordered_gates_of
-- import rows: job_row, text_bytes

-- Returns the fields of the job's `HeldKey`, or false if it holds no dedupe key now.
local function held_key_of(job)
  local frees = key_frees(job)
  if not frees or (type(frees) == 'number' and frees <= now) then return false end
  return {job.dedupe_key, frees}
end

-- Returns the name of each ordered gate that the job has not left, with its place there.
local function places_of(job)
  local places = {}
  for _, ordered in ipairs(ordered_gates_of(job)) do
    local place = call('ZSCORE', ordered.key, job.id)
    if place then table.insert(places, {ordered.gate, tonumber(place)}) end
  end
  return places
end

local RECORD_BYTES = 100 -- what a record costs apart from its text, so that many small ones end a page too

local found, bytes = {}, 0
for at, listed in ipairs(request.listed) do
  if bytes >= ${PAGE_BYTES} then break end
  local seq, id = unpack(listed)
  local job = load_job(id)
  found[at] = false
  if job and job.seq == seq then
    local row, records = job_row(job, true), call('HGETALL', (scope_keys('${JOB_SCOPE_PREFIX}' .. id)))
    found[at] = {row, job.keep, held_key_of(job), places_of(job), records}
    bytes = bytes + text_bytes(row) + text_bytes(records) + #records / 2 * RECORD_BYTES
  end
end
return found
