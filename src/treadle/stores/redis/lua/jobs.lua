-- A job as it is stored, and as a table.
--
-- A packed job is the fields of JOB_LAYOUT, then its extras: those of GATING_LAYOUT if it has any of them, and any
-- OTHER_EXTRAS as a MessagePack map. The fast paths rewrite a job without building a table, and take none with an extra
-- that they do not know. So a new one takes the slow path.
--
-- import base: SEP, call, defer, fetch, pack, unpack_from
-- import keys: JOBS, held_key
-- import line_records: follow_line
-- export: ABSENT, APART, GATING_LAYOUT, GATING_MARK, JOB_LAYOUT, NEVER, ORDER_LAYOUT, WHOLE_LAYOUT, decode_job
-- export: decode_outline, held_jobs, holder_of, id_of, key_for, load_job, outline_of, owner_of_token, pack_extras
-- export: ranked_ref, read_gated_job, read_payload, ref, save_job, split_refs, write_job, write_outline, write_packed
-- export: write_payload, write_unparked

-- state, outcome, version, attempt, priority, seq, origin, enqueued_at, run_at, started_at, finished_at,
-- token, lane, keep, spec, args, result
--
-- `outcome` is the state that the attempt under `token` left the job in, or 0 if that attempt has not ended.
-- `origin` is the random number of the call that stored the job, by which a resend of that call is known.
local JOB_LAYOUT = '<BBI4i4i4ddddddssssss'
local WHOLE_LAYOUT = '<BBI4i4i4ddddddssssssc0' -- for packing: the same, and then the packed extras
local ORDER_LAYOUT = '<xxxxxxxxxxi4d' -- for unpacking only the priority and the seq
local NEVER = -1 -- in place of a time
local ABSENT = '\255' -- in place of a payload that the job lacks; no UTF-8 text has this byte, or the next
local APART = '\254' -- in place of a payload that is in ARGS or RESULTS

-- The extras that gates and lines read at each of a job's moves. A layout costs less than MessagePack.
--
-- GATING_MARK, which starts no MessagePack map
-- rank, or 0: see ranks.lua
-- keys, as JSON or empty
-- ordered_gates, or empty: see ordered_gate_lists.lua
-- line, or empty: see lines.lua
-- parked_on, or ABSENT, or SEP for the job's `line`
-- permits: the gates whose permits the running job holds, joined by SEP
local GATING_LAYOUT, GATING_MARK = '<Bdsssss', 1

-- The other fields that only some jobs have. Their names are part of the stored format.
local OTHER_EXTRAS = {
  'errors', 'progress', 'expires_at', 'request', 'has_followup', 'dedupe_key',
  'followup_since', -- set while the job needs follow-up
  'handed_to', -- the lease owner, if a patch made that another than the token's
  'woken_from', -- the gates that woke the job, each of which wakes another when this one moves on
  'fair_line', -- see lines.lua
  'due_tag', -- what follows the job's ref in DUE
  'has_needs', -- whether NEEDS has the job's dependencies
}

-- Stores a payload in the hash `key` if it is large, and returns what the packed job keeps in its place.
-- `old` is what the packed job had there before.
local function write_payload(key, id, text, old)
  if text and #text > ${INLINE_BYTES} then
    defer('HSET', key, id, text)
    return APART
  end
  if old == APART then defer('HDEL', key, id) end
  return text or ABSENT
end

-- Returns a payload's text, or false if there is none. `inline` is what `write_payload` returned.
local function read_payload(key, id, inline)
  if inline == APART then return call('HGET', key, id) end
  return inline ~= ABSENT and inline
end

-- Returns a job's outline: a table of its extras, with only its id, state, lane, priority and seq beside them. That is
-- all that gates, lines and indexes read of a ready job.
local function outline_of(id, state, lane, priority, seq, packed, extras_at)
  local job
  if string.byte(packed, extras_at) == GATING_MARK then
    local _, rank, keys, ordered_gates, line, parked_on, permits
    _, rank, keys, ordered_gates, line, parked_on, permits, extras_at = unpack_from(GATING_LAYOUT, packed, extras_at)
    job = {
      id = id, state = state, lane = lane, priority = priority, seq = seq, rank = rank ~= 0 and rank or nil,
      keys = keys ~= '' and keys or nil, ordered_gates = ordered_gates ~= '' and ordered_gates or nil,
      line = line ~= '' and line or nil, permits = permits ~= '' and permits or nil,
      parked_on = parked_on == SEP and line or parked_on ~= ABSENT and parked_on or nil,
    }
  else
    job = {id = id, state = state, lane = lane, priority = priority, seq = seq}
  end
  if extras_at <= #packed then
    for name, value in pairs(cmsgpack.unpack(string.sub(packed, extras_at))) do job[name] = value end
  end
  return job
end

-- Returns a packed job as a table.
local function decode_job(id, packed)
  local state, outcome, version, attempt, priority, seq, origin, enqueued_at, run_at, started_at, finished_at,
    token, lane, keep, spec, args, result, extras_at = unpack_from(JOB_LAYOUT, packed)
  local job = {
    id = id, state = state, outcome = outcome, version = version, attempt = attempt, priority = priority, seq = seq,
    origin = origin, enqueued_at = enqueued_at, run_at = run_at, started_at = started_at, finished_at = finished_at,
    token = token, lane = lane, keep = keep, spec = spec, args = args, result = result,
  }
  if extras_at <= #packed then
    for name, value in pairs(outline_of(id, state, lane, priority, seq, packed, extras_at)) do job[name] = value end
    if job.line and job.parked_on == job.line then follow_line(job) end
  end
  return job
end

-- Reads a job as a table, or returns false if there is no such job.
local function load_job(id)
  local packed = call('HGET', JOBS, id)
  return packed and decode_job(id, packed)
end

-- Returns the extras of a job or an outline as they are stored, or empty text if it has none.
local function pack_extras(job)
  local others
  for at = 1, #OTHER_EXTRAS do
    if job[OTHER_EXTRAS[at]] then
      others = others or {}
      others[OTHER_EXTRAS[at]] = job[OTHER_EXTRAS[at]]
    end
  end
  others = others and cmsgpack.pack(others) or ''
  local keys, ordered_gates, line, parked_on = job.keys, job.ordered_gates, job.line, job.parked_on
  if not (keys or ordered_gates or line or parked_on or job.permits or job.rank) then return others end
  parked_on = parked_on and (parked_on == line and SEP or parked_on) or ABSENT
  return pack(
    GATING_LAYOUT, GATING_MARK, job.rank or 0, keys or '', ordered_gates or '', line or '', parked_on, job.permits or ''
  ) .. others
end

local written = {} -- by id, what `write_packed` last wrote

-- Writes a packed job. Only the fast paths write one in any other way.
local function write_packed(id, packed)
  written[id] = packed
  defer('HSET', JOBS, id, packed)
end

-- Reads a job that is in a line or at an ordered gate, without sending the writes that wait. A fast path leaves no job
-- in either, so any such write to this job is in `written`.
local function read_gated_job(id)
  return written[id] or redis.call('HGET', JOBS, id)
end

-- Writes the job without raising its version.
local function write_job(job)
  write_packed(job.id, pack(
    WHOLE_LAYOUT, job.state, job.outcome, job.version, job.attempt, job.priority, job.seq, job.origin, job.enqueued_at,
    job.run_at, job.started_at, job.finished_at, job.token, job.lane, job.keep, job.spec, job.args, job.result,
    pack_extras(job)
  ))
end

-- Returns the outline of a packed job, and the part of the packed job that comes before its extras.
local function decode_outline(id, packed)
  local state, _, _, _, priority, seq, _, _, _, _, _, _, lane, _, _, _, _, extras_at = unpack_from(JOB_LAYOUT, packed)
  return outline_of(id, state, lane, priority, seq, packed, extras_at), string.sub(packed, 1, extras_at - 1)
end

-- Writes a job whose extras alone have changed. The arguments are from `decode_outline`.
local function write_outline(job, head)
  write_packed(job.id, head .. pack_extras(job))
end

-- Writes a job as no longer parked on a gate. The job must have no OTHER_EXTRAS.
local function write_unparked(id, packed, gate_name)
  write_packed(id, string.sub(packed, 1, -#gate_name - 3) .. ABSENT .. '\0\0') -- `parked_on`, and no `permits`
end

-- Raises the job's version, and writes the job.
local function save_job(job)
  job.version = job.version + 1
  write_job(job)
end

local last_keys = {} -- the `json` that `key_for` last decoded, and its `list`

-- Returns the job's key for the rule with this name, or nil if it has none.
local function key_for(job, rule_name)
  local json = job.keys
  if not json then return nil end
  if last_keys.json ~= json then last_keys.json, last_keys.list = json, cjson.decode(json) end
  local list = last_keys.list
  for at = #list, 1, -1 do
    if list[at][1] == rule_name then return list[at][2] end
  end
end

-- Returns a job's ref: eight bytes that sort by seq, then its id. Redis orders equal scores by the members' bytes.
local function ref(job)
  return pack('>dc0', job.seq, job.id)
end

local RANK_MARK = 127 -- a byte that sorts after the first of any seq

-- Returns a ref that sorts by rank and then seq. For a job with no rank, it is the same as `ref`.
local function ranked_ref(job)
  return job.rank and pack('>Bddc0', RANK_MARK, job.rank, job.seq, job.id) or ref(job)
end

-- Returns the rank in a ranked ref, if it has one.
local function rank_in(job_ref)
  return string.byte(job_ref) == RANK_MARK and (unpack_from('>d', job_ref, 2)) or nil
end

-- Returns the id in a ref or a ranked ref.
local function id_of(job_ref)
  return string.sub(job_ref, string.byte(job_ref) == RANK_MARK and 18 or 9)
end

-- Replaces each of a list's ranked refs by its id, and returns their ranks by position.
local function split_refs(refs)
  local ranks = {}
  for at = 1, #refs do refs[at], ranks[at] = id_of(refs[at]), rank_in(refs[at]) or false end
  return ranks
end

-- Returns the id of the lease owner whose exchange made the token.
local function owner_of_token(token)
  return string.match(token, '^(.*):')
end

-- Returns the id of a running job's lease owner.
local function holder_of(job)
  return job.handed_to or owner_of_token(job.token)
end

-- Reads the jobs that a lease owner holds.
local function held_jobs(owner)
  local ids = call('SMEMBERS', held_key(owner))
  local jobs = fetch(JOBS, ids)
  for at, packed in ipairs(jobs) do jobs[at] = decode_job(ids[at], packed) end
  return jobs
end
