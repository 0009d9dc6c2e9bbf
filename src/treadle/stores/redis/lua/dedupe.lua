-- Dedupe keys. `frees` is what frees a key: 'started', 'finished' or a time.
--
-- import base: call, defer, now, set_score
-- import keys: DEDUPE, DEDUPE_EXPIRY
-- export: free_key, frees_for, hold_key, key_frees, key_holder, rename_key, state_frees_key, take_key

-- Returns the id of the job that holds a key, and the key's `frees`.
local function key_holder(key)
  local held = call('HGET', DEDUPE, key)
  if held then return cmsgpack.unpack(held) end
end

-- Returns a key's `frees`, or nil if there is no key or the job `id` does not hold it.
local function frees_for(id, key)
  if not key then return nil end
  local holder, frees = key_holder(key)
  if holder == id then return frees end
end

-- Returns the `frees` of the job's key, or nil if the job holds none.
local function key_frees(job)
  return job.dedupe_key and frees_for(job.id, job.dedupe_key)
end

-- Makes a job the holder of a key.
local function hold_key(id, key, frees)
  defer('HSET', DEDUPE, key, cmsgpack.pack(id, frees))
  set_score(DEDUPE_EXPIRY, key, type(frees) == 'number' and frees)
end

-- Gives a job the key of a template's `Dedupe`, whose `frees` may be a duration.
local function take_key(id, dedupe)
  hold_key(id, dedupe.key, type(dedupe.frees) == 'number' and now + dedupe.frees or dedupe.frees)
end

-- Frees a key, whichever job holds it. A caller that knows the key's `frees` may save a write by passing it.
local function free_key(key, frees)
  defer('HDEL', DEDUPE, key)
  if type(frees) ~= 'string' then set_score(DEDUPE_EXPIRY, key, nil) end
end

-- If the job holds the key `old` and no job has `new`, has it hold `new` instead.
local function rename_key(job, old, new)
  local frees = job.dedupe_key == old and key_frees(job)
  if not frees or call('HSETNX', DEDUPE, new, cmsgpack.pack(job.id, frees)) == 0 then return end
  hold_key(job.id, new, frees)
  free_key(old)
  job.dedupe_key = new
end

-- Says whether a key with this `frees` is freed when its job moves to the state.
local function state_frees_key(state, frees)
  return frees and (state == ${CANCELLED} or (state >= ${FIRST_FINISHED} and type(frees) == 'string'))
end
