-- Gates, and the jobs that are parked on them.
--
-- Waking a gate does not unpark all of its jobs, as most would only park again. It wakes the first job of each lane,
-- which goes back to its source. When a woken job moves on and the gate is not shut, the next of its lane is woken.
-- So a lane that is paused or has no worker holds up only itself.
--
-- import base: NONE, call, defer, digits, listeners, pack, set_score, unpack_from
-- import indexes: index_job, index_unparked, unindex_job
-- import jobs: GATING_LAYOUT, GATING_MARK, JOB_LAYOUT, NEVER, decode_outline, id_of, load_job, ranked_ref
-- import jobs: read_gated_job, write_job, write_outline, write_unparked
-- import keys: GATES, GATES_BY_EDITION, GATES_BY_PARKED, IDLE_GATES, LIMITS_EDITION, OPENING_GATES, RATE_GATES
-- import keys: ordered_gate_key, parked_key, parked_lanes_key
-- import lines: advance_lines, flush_lines, join_lines, leave_lines, recheck_lines
-- import ordered_gate_lists: is_ordered_gate, ordered_gates_of
-- import ranks: set_rank
-- export: EXPIRED, flush_gates, front_of, gate_of, leave_gates, leave_ordered_gate, park, place_job, reopen_gate
-- export: wake_at, wake_gate, wake_next_job, wake_parked_jobs

-- held, parked, opens_at, idle_at, drawn, drawn_at, starts, surplus, lane. Any reservations (see costs.lua) follow as
-- MessagePack. That is over 64 bytes, so it needs no PADDING (see constants.py).
--
-- `parked` includes the jobs that are in line behind a parked one. A rate with a burst lacked `drawn` tokens at the
-- time `drawn_at`, and windows.lua describes `starts` and `surplus`. `lane` is empty, or one that has jobs parked here:
-- only the others need a `parked_lanes_key`.
local GATE_LAYOUT = '<dddddddds'

-- The `parked_on` of an expired job, which keeps it from claims until the sweep finds it. No gate has this name.
local EXPIRED = ''

-- Says whether a `parked_on` names a gate. A job that is expired or lacks a key waits for maintenance instead.
local function is_gate(name)
  return name ~= EXPIRED and name ~= '${NEEDS_KEYS}'
end

local gates = {} -- by name, those that this script has read; `flush_gates` writes them back
local gates_to_wake = {} -- a set of names

-- Returns the table of the gate with this name. A gate that is not stored is idle.
local function gate_of(name)
  local gate = gates[name]
  if not gate then
    local stored = call('HGET', GATES, name)
    local held, parked, opens_at, idle_at, drawn, drawn_at, starts, surplus = 0, 0, NEVER, 0, 0, 0, 0, 0
    local lane, rest_at = '', nil
    if stored then
      held, parked, opens_at, idle_at, drawn, drawn_at, starts, surplus, lane, rest_at =
        unpack_from(GATE_LAYOUT, stored)
    end
    gate = {
      held = held, parked = parked, opens_at = opens_at, idle_at = idle_at, drawn = drawn, drawn_at = drawn_at,
      starts = starts, surplus = surplus, lane = lane, stored = stored,
      reservations = stored and rest_at <= #stored and cmsgpack.unpack(string.sub(stored, rest_at)) or NONE,
    }
    gates[name] = gate
  end
  return gate
end

-- Notes that a gate may have opened, for `wake_parked_jobs`.
local function wake_gate(name)
  gates_to_wake[name], listeners.should_wake = true, true
end

-- Has a gate woken at `due`, unless it is to be woken earlier.
local function wake_at(name, due)
  local gate = gate_of(name)
  if due < (gate.opens_at == NEVER and ${UNTIL_RESUMED} or gate.opens_at) then gate.opens_at = due end
end

-- Parks a job on a gate. The job must be out of its indexes.
local function park(job, name)
  job.parked_on = name
  if not is_gate(name) then return end
  local gate = gate_of(name)
  gate.parked = gate.parked + 1
  recheck_lines(job)
  if is_ordered_gate(job, name) then return end -- which wakes only its front, and so needs no list of parked jobs
  defer('ZADD', parked_key(name, job.lane), digits(job.priority), ranked_ref(job))
  if gate.parked == 1 then gate.lane = job.lane end
  if gate.lane ~= job.lane then defer('SADD', parked_lanes_key(name), job.lane) end
end

-- Undoes `park`, if the job is parked. The caller changes its indexes.
local function unpark(job)
  local name = job.parked_on
  job.parked_on = nil
  if not (name and is_gate(name)) then return end
  local gate = gate_of(name)
  gate.parked = gate.parked - 1
  recheck_lines(job)
  if is_ordered_gate(job, name) then return end
  local key = parked_key(name, job.lane)
  call('ZREM', key, ranked_ref(job))
  if call('EXISTS', key) == 1 then return end
  if gate.lane == job.lane then gate.lane = '' else defer('SREM', parked_lanes_key(name), job.lane) end
end

-- Wakes the gates that a job which is leaving may have reserved, so that others find the reservation over.
local function wake_cost_gates(job)
  if not string.find(job.keys, '${COST_PREFIX}', 1, true) then return end
  local keys, names, may_have_reserved = {}, {}, job.woken_from
  for _, pair in ipairs(cjson.decode(job.keys)) do keys[pair[1]] = pair[2] end
  for key_name in pairs(keys) do
    local rule_name = string.match(key_name, '^${COST_PREFIX}(.*)')
    local name = rule_name and keys[rule_name] and rule_name .. '#' .. keys[rule_name] or rule_name
    names[#names + 1], may_have_reserved = name, may_have_reserved or (name and name == job.parked_on)
  end
  for _, name in ipairs(may_have_reserved and names or NONE) do wake_gate(name) end
end

-- Unparks a job, and has its lines and each gate that woke it wake another in its place. The job must be out of its
-- indexes.
local function leave_gates(job)
  if job.keys and (job.parked_on or job.woken_from) then wake_cost_gates(job) end
  leave_lines(job)
  unpark(job)
  if job.rank then set_rank(job, nil) end
  if not job.woken_from then return end
  for _, name in ipairs(job.woken_from) do wake_gate(name) end
  job.woken_from = nil
end

-- Moves a parked job back to its source, and writes it.
local function return_to_source(job)
  unpark(job)
  index_unparked(job)
  write_job(job)
end

-- Wakes a job that is parked on a gate, and returns it.
local function wake_job(job, name)
  job.woken_from = job.woken_from or {}
  table.insert(job.woken_from, name)
  return_to_source(job)
  return job
end

-- Wakes the first of a lane's jobs that are parked on a gate. Returns that job, or nil if there is none.
local function wake_next_job(name, lane_name)
  local first = gate_of(name).parked > 0 and call('ZRANGE', parked_key(name, lane_name), '0', '0')[1]
  if not first then return nil end
  return wake_job(load_job(id_of(first)), name)
end

-- Wakes one job of each lane at every gate that `wake_gate` noted, and the first job of each line that lost its own.
local function wake_parked_jobs()
  for name in pairs(gates_to_wake) do
    gates_to_wake[name] = nil
    if gate_of(name).parked > 0 then
      local lane_names, own = call('SMEMBERS', parked_lanes_key(name)), gate_of(name).lane
      if own ~= '' then lane_names[#lane_names + 1] = own end
      for _, lane_name in ipairs(lane_names) do wake_next_job(name, lane_name) end
    end
  end
  advance_lines()
end

-- Returns the id of the job at the front of an ordered gate, if any. A caller that has the gate's `key` may pass it.
local function front_of(name, key)
  return call('ZRANGE', key or ordered_gate_key(name), '0', '0')[1]
end

-- Indexes a job. A ready one that is new to its gates is first parked, if it is behind at an ordered gate or in a line.
-- `fronted` may name an ordered gate whose front the job is known to be.
local function place_job(job, fronted)
  if job.state == ${READY} and not (job.parked_on or job.line or job.woken_from) then
    local ordered = ordered_gates_of(job)
    for at = 1, #ordered do
      local name = ordered[at].gate
      if not job.parked_on and name ~= fronted and front_of(name, ordered[at].key) ~= job.id then park(job, name) end
    end
    if job.keys and not job.parked_on then join_lines(job) end
  end
  index_job(job)
end

-- Unparks the job at the front of an ordered gate. Returns false if the gate is empty, or of another kind.
local function wake_front(name, key)
  local front = front_of(name, key)
  local packed = front and read_gated_job(front)
  if not packed then return front ~= nil end
  local _, _, _, _, priority, seq, _, _, _, _, _, _, lane, _, _, _, _, extras_at = unpack_from(JOB_LAYOUT, packed)
  if string.byte(packed, extras_at) ~= GATING_MARK then return true end
  local _, _, keys, ordered_gates, _, parked_on, _, others_at = unpack_from(GATING_LAYOUT, packed, extras_at)
  if parked_on ~= name then return true end
  if keys == '' and #ordered_gates == #name + 1 and others_at > #packed then -- nothing else can hold the job
    local gate = gate_of(name)
    gate.parked = gate.parked - 1
    index_unparked({id = front, seq = seq, lane = lane, priority = priority})
    write_unparked(front, packed, name)
  else
    local job, head = decode_outline(front, packed)
    unindex_job(job)
    leave_gates(job)
    place_job(job, name)
    write_outline(job, head)
  end
  return true
end

-- Wakes a gate of any kind whose time has come. An ordered gate's front need not be the first of its lane, and
-- nor need the job that has a gate reserved.
local function reopen_gate(name)
  gate_of(name).opens_at, listeners.should_wake = NEVER, true
  local first = gate_of(name).reservations[1]
  local job = first and load_job(first.id)
  if job and job.parked_on == name then wake_job(job, name) end
  if not wake_front(name) then wake_gate(name) end
end

-- Takes a job out of an ordered gate, and unparks the job that is then at the front.
local function leave_ordered_gate(name, id)
  listeners.should_wake = true
  local key = ordered_gate_key(name)
  if call('ZREM', key, id) > 0 then wake_front(name, key) end
end

-- Writes a gate, and those of its entries in the gates' indexes that have changed. Returns true if the stored gate
-- has nothing left to remember, and the caller must delete it.
local function write_gate(name, gate, edition)
  local held, parked, idle_at, stored, first = gate.held, gate.parked, gate.idle_at, gate.stored, gate.reservations[1]
  local opens_at, is_idle = parked > 0 and gate.opens_at or NEVER, held + parked == 0
  local packed = (not is_idle or idle_at > 0 or first ~= nil)
    and pack(
      GATE_LAYOUT, held, parked, opens_at, idle_at, gate.drawn, gate.drawn_at, gate.starts, gate.surplus, gate.lane
    )
  if first then packed = packed .. cmsgpack.pack(gate.reservations) end
  if packed == stored then return end
  if packed then defer('HSET', GATES, name, packed) end
  local old_held, old_parked, old_opens_at, old_idle_at = 0, 0, NEVER, 0
  if stored then old_held, old_parked, old_opens_at, old_idle_at = unpack_from('<dddd', stored) end
  if opens_at ~= old_opens_at then set_score(OPENING_GATES, name, opens_at ~= NEVER and digits(opens_at)) end
  if is_idle and packed then
    set_score(IDLE_GATES, name, digits(math.max(idle_at, first and first.ends_at or 0)))
  elseif stored and old_held + old_parked == 0 then
    set_score(IDLE_GATES, name, nil)
  end
  if idle_at > 0 and old_idle_at <= 0 then defer('ZADD', RATE_GATES, '0', name) end
  if parked ~= old_parked then set_score(GATES_BY_PARKED, name, parked > 0 and digits(-parked)) end
  if (parked > 0) ~= (old_parked > 0) then
    set_score(GATES_BY_EDITION, name, parked > 0 and edition)
  end
  return not packed
end

-- Wakes the jobs at gates that may have opened, then writes each changed gate.
local function flush_gates()
  wake_parked_jobs()
  for name, count in pairs(flush_lines()) do gate_of(name).parked = gate_of(name).parked + count end
  local emptied, edition = {}, nil -- `emptied` are deleted last, so that the writes are one command
  for name, gate in pairs(gates) do
    if gate.parked > 0 and not edition then edition = call('GET', LIMITS_EDITION) or '0' end
    if write_gate(name, gate, edition) then emptied[#emptied + 1] = name end
    gates[name] = nil
  end
  for at = 1, #emptied do defer('HDEL', GATES, emptied[at]) end
end
