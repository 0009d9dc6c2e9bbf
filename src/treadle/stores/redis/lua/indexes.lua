-- Keeping the indexes in step with the jobs. keys.lua says what each index holds.
--
-- import base: PREFIX, SEP, call, defer, digits, set_score
-- import jobs: owner_of_token, ranked_ref, ref
-- import keys: BUSY_SOURCES, DUE, RANKED, UNRANKED, held_key, state_key
-- export: changed_sources, flush_sources, held_key_for, index_job, index_unparked, source_of, unindex_job

-- By source, what to make of its entry in BUSY_SOURCES: its new score, or true if that must be read.
local changed_sources = {}

-- Brings BUSY_SOURCES up to date with the changed sources.
local function flush_sources()
  for source, score in pairs(changed_sources) do
    score = score ~= true and digits(score) or call('ZRANGE', PREFIX .. source, '0', '0', 'WITHSCORES')[2]
    set_score(BUSY_SOURCES, source, score)
    changed_sources[source] = nil
  end
end

local lane_indexes = {} -- by lane, what `indexes_of` has returned

-- Returns the names and the keys of a lane's two sources, and the key of its other ready jobs.
local function indexes_of(lane_name)
  local found = lane_indexes[lane_name]
  if not found then
    local unranked, ranked = UNRANKED .. lane_name, RANKED .. lane_name
    found = {
      unranked = unranked, unranked_key = PREFIX .. unranked, ranked = ranked, ranked_key = PREFIX .. ranked,
      ready_key = state_key(lane_name, ${READY}),
    }
    lane_indexes[lane_name] = found
  end
  return found
end

-- Names the source that has the job while it is ready and not parked.
local function source_of(job)
  return indexes_of(job.lane)[job.priority == 0 and not job.rank and 'unranked' or 'ranked']
end

local held_keys = {} -- by token

-- Names the set that has the jobs which run under a token.
local function held_key_for(token)
  local key = held_keys[token] or held_key(owner_of_token(token))
  held_keys[token] = key
  return key
end

local due_tags = {} -- by what they stand for, those that this script has made

-- Returns nine bytes, starting with SEP, that jobs share if the same gates would hold them.
local function due_tag(job)
  local keys = job.keys and string.gsub(job.keys, '%["${COST_PREFIX}.-"%]', '') or ''
  local text = job.lane .. keys .. (job.ordered_gates or '')
  due_tags[text] = due_tags[text] or SEP .. string.sub(redis.sha1hex(text), 1, 8)
  return due_tags[text]
end

-- Enters a ready job in its indexes with `seq` as text, or with no `seq` takes it out of them.
local function index_ready_job(job, seq)
  local indexes = indexes_of(job.lane)
  if not job.parked_on then
    if job.priority == 0 and not job.rank then
      changed_sources[indexes.unranked] = true
      return set_score(indexes.unranked_key, job.id, seq)
    end
    changed_sources[indexes.ranked] = true
    set_score(indexes.ranked_key, ranked_ref(job), seq and digits(job.priority))
  end
  set_score(indexes.ready_key, job.id, seq)
end

-- Changes the indexes of a job that was indexed as parked, and is so no longer. `seq` may be its seq as text.
local function index_unparked(job, seq)
  local indexes = indexes_of(job.lane)
  if job.priority == 0 and not job.rank then
    changed_sources[indexes.unranked] = true
    set_score(indexes.unranked_key, job.id, seq or digits(job.seq))
    set_score(indexes.ready_key, job.id, nil)
  else
    changed_sources[indexes.ranked] = true
    set_score(indexes.ranked_key, ranked_ref(job), job.priority == 0 and '0' or digits(job.priority))
  end
end

-- Enters the job in the indexes that follow from its lane, state, run_at, rank, holder and `parked_on`. The caller must
-- then write the job.
local function index_job(job)
  local state = job.state
  if state == ${READY} then return index_ready_job(job, digits(job.seq)) end
  if state == ${RUNNING} then
    return defer('SADD', job.handed_to and held_key(job.handed_to) or held_key_for(job.token), job.id)
  end
  if state == ${SCHEDULED} or state == ${RETRYING} then
    job.due_tag = due_tag(job)
    defer('ZADD', DUE, job.run_at, ref(job) .. job.due_tag)
  end
  defer('ZADD', state_key(job.lane, state), digits(job.seq), job.id)
end

-- Undoes `index_job`. Call it before changing any of the fields that `index_job` reads.
local function unindex_job(job)
  local state = job.state
  if state == ${READY} then return index_ready_job(job, nil) end
  if state == ${RUNNING} then
    return defer('SREM', job.handed_to and held_key(job.handed_to) or held_key_for(job.token), job.id)
  end
  if state == ${SCHEDULED} or state == ${RETRYING} then
    defer('ZREM', DUE, ref(job) .. (job.due_tag or '')) -- a patch may unindex a job twice
    job.due_tag = nil
  end
  defer('ZREM', state_key(job.lane, state), job.id)
end
