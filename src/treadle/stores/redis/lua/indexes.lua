-- Keeping the indexes in step with the jobs. keys.lua says what each index holds.
--
-- import base: PREFIX, SEP, call, defer, digits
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

local due_tags = {} -- by what they stand for, those that this script has made

-- Returns nine bytes, starting with SEP, that jobs share if the same gates would hold them.
local function due_tag(job)
  local keys = job.keys and string.gsub(job.keys, '%["${COST_PREFIX}.-"%]', '') or ''
  local text = job.lane .. keys .. (job.ordered_gates or '')
  due_tags[text] = due_tags[text] or SEP .. string.sub(redis.sha1hex(text), 1, 8)
  return due_tags[text]
end

-- Enters the job in the indexes that follow from its lane, state, run_at, rank, holder and `parked_on`. The caller must
-- then write the job.
local function index_job(job)
  local state, id, seq = job.state, job.id, digits(job.seq)
  if state == ${RUNNING} then
    defer('SADD', held_key(holder_of(job)), id)
    return
  elseif state == ${READY} and not job.parked_on then
    local source = source_of(job)
    changed_sources[source] = true
    if job.priority == 0 and not job.rank then return defer('ZADD', PREFIX .. source, seq, id) end
    defer('ZADD', PREFIX .. source, job.priority, ranked_ref(job))
  elseif state == ${SCHEDULED} or state == ${RETRYING} then
    job.due_tag = due_tag(job)
    defer('ZADD', DUE, job.run_at, ref(job) .. job.due_tag)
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
    defer('ZREM', DUE, ref(job) .. (job.due_tag or '')) -- a patch may unindex a job twice
    job.due_tag = nil
  end
  defer('ZREM', state_key(job.lane, state), id)
end
