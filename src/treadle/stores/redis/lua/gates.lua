-- Gates, and waking the jobs that are parked on them.
--
-- Waking a gate does not free all of its jobs, as most would only park again. It sends the first of each lane back
-- to its source as a scout. When a scout moves on and the gate is not shut, the next of its lane follows. So a lane
-- that is paused or has no worker holds up only itself.

local GATES = PREFIX .. 'gates'
local IDLE = PREFIX .. 'idle' -- gates, by when to forget them
local CROWDED = PREFIX .. 'crowded' -- gates with parked jobs, fullest first
local JUDGED, EDITION = PREFIX .. 'judged', PREFIX .. 'edition' -- the same gates, by the edition of the limits then
local GATE = '<dddddd' -- held, parked, opens_at, idle_at, and the tokens that a bucket lacked at a time
local EXPIRED = '' -- keeps an expired job from claims until the sweep finds it; it is not stored and never opens

local gates, to_wake = {}, {}

local function gate_of(name)
  local gate = gates[name]
  if not gate then
    local stored = call('HGET', GATES, name) or pack(GATE, 0, 0, NEVER, 0, 0, 0)
    local held, parked, opens_at, idle_at, drawn, drawn_at = unpack_from(GATE, stored)
    gate = {
      held = held, parked = parked, opens_at = opens_at, idle_at = idle_at, drawn = drawn, drawn_at = drawn_at,
      stored = stored, was_parked = parked,
    }
    gates[name] = gate
  end
  return gate
end

local function wake(name)
  to_wake[name], signal = true, true
end

local function parked_keys(name, lane)
  return PREFIX .. 'parked:' .. name .. SEP .. lane, PREFIX .. 'parkedlanes:' .. name
end

-- This and `leave_gate` take a job that is out of its indexes.
local function join_gate(job, name)
  job.parked_on = name
  if name == EXPIRED then return end
  local gate, jobs, its_lanes = gate_of(name), parked_keys(name, job.lane)
  gate.parked = gate.parked + 1
  defer('ZADD', jobs, job.priority, ref(job.seq, job.id))
  defer('SADD', its_lanes, job.lane)
end

local function leave_gate(job)
  local name = job.parked_on
  job.parked_on = nil
  if not name or name == EXPIRED then return end
  local gate, jobs, its_lanes = gate_of(name), parked_keys(name, job.lane)
  gate.parked = gate.parked - 1
  call('ZREM', jobs, ref(job.seq, job.id))
  if call('EXISTS', jobs) == 0 then defer('SREM', its_lanes, job.lane) end
end

local function set_free(job)
  unindex(job)
  leave_gate(job)
  index(job)
  store(job)
end

-- Unparks the first of the lane's jobs on the gate, and returns it.
local function send_scout(name, lane)
  local first = gate_of(name).parked > 0 and call('ZRANGE', (parked_keys(name, lane)), '0', '0')[1]
  if not first then return nil end
  local job = load_job(id_of(first))
  job.scouting = job.scouting or {}
  table.insert(job.scouting, name)
  set_free(job)
  return job
end

local function line_front(name)
  return call('ZRANGE', line_key(name), '0', '0')[1]
end

local function leave_line(name, id)
  signal = true
  if call('ZREM', line_key(name), id) == 0 then return end
  local front = line_front(name)
  local job = front and load_job(front)
  if job and job.parked_on == name then set_free(job) end
end

local function send_scouts()
  for name in pairs(to_wake) do
    to_wake[name] = nil
    if gate_of(name).parked > 0 then
      local _, its_lanes = parked_keys(name, '')
      for _, lane in ipairs(call('SMEMBERS', its_lanes)) do send_scout(name, lane) end
    end
  end
end

local function rank(key, name, score)
  if score then defer('ZADD', key, score, name) else defer('ZREM', key, name) end
end

local function flush_gates()
  send_scouts()
  for name, gate in pairs(gates) do
    if gate.parked == 0 then gate.opens_at = NEVER end
    local packed = pack(GATE, gate.held, gate.parked, gate.opens_at, gate.idle_at, gate.drawn, gate.drawn_at)
    if packed ~= gate.stored then
      defer('HSET', GATES, name, packed)
      rank(OPENING, name, gate.opens_at ~= NEVER and gate.opens_at)
      rank(IDLE, name, gate.held + gate.parked == 0 and gate.idle_at)
      rank(CROWDED, name, gate.parked > 0 and -gate.parked)
      if (gate.parked > 0) ~= (gate.was_parked > 0) then
        rank(JUDGED, name, gate.parked > 0 and (call('GET', EDITION) or 0))
      end
    end
    gates[name] = nil
  end
end
