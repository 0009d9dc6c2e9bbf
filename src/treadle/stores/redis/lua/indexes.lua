-- Keeping the indexes in step with the jobs. keys.lua says what each index holds.
--
-- import base: PREFIX, call, defer
-- import jobs: holder_of, ranked_ref, ref
-- import keys: BUSY_SOURCES, DUE, RANKED, UNRANKED, held_key, state_key
-- export: changed_sources, flush_sources, index_job, source_of, unindex_job

local changed_sources = {} -- the set of the sources whose entries in BUSY_SOURCES may be out of date

-- Brings BUSY_SOURCES up to date with the changed sources.
local function flush_sources()
  for source in pairs(changed_sources) do
    local _, score = unpack(call('ZRANGE', PREFIX .. source, '0', '0', 'WITHSCORES'))
    if score then defer('ZADD', BUSY_SOURCES, score, source) else defer('ZREM', BUSY_SOURCES, source) end
    changed_sources[source] = nil
  end
end

-- Names the source that has the job while it is ready and not parked.
local function source_of(job)
  return (job.priority == 0 and not job.rank and UNRANKED or RANKED) .. job.lane
end

-- Enters the job in the indexes that follow from its lane, state, run_at, rank, holder and `parked_on`.
local function index_job(job)
  local state, id, seq = job.state, job.id, job.seq
  if state == ${RUNNING} then
    defer('SADD', held_key(holder_of(job)), id)
    return
  elseif state == ${READY} and not job.parked_on then
    local source = source_of(job)
    changed_sources[source] = true
    if job.priority == 0 and not job.rank then return defer('ZADD', PREFIX .. source, seq, id) end
    defer('ZADD', PREFIX .. source, job.priority, ranked_ref(job))
  elseif state == ${SCHEDULED} or state == ${RETRYING} then
    defer('ZADD', DUE, job.run_at, ref(job))
  end
  defer('ZADD', state_key(job.lane, state), seq, id)
end

-- Undoes `index_job`. Call it before changing any of the fields that `index_job` reads.
local function unindex_job(job)
  local state, id = job.state, job.id
  if state == ${RUNNING} then
    defer('SREM', held_key(holder_of(job)), id)
    return
  elseif state == ${READY} and not job.parked_on then
    local source = source_of(job)
    changed_sources[source] = true
    if job.priority == 0 and not job.rank then return defer('ZREM', PREFIX .. source, id) end
    defer('ZREM', PREFIX .. source, ranked_ref(job))
  elseif state == ${SCHEDULED} or state == ${RETRYING} then
    defer('ZREM', DUE, ref(job))
  end
  defer('ZREM', state_key(job.lane, state), id)
end
