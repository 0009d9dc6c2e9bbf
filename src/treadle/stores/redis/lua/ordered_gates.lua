-- Replacing a job's ordered gates. A job has one place in all that it joins, so no two jobs wait for each other.
--
-- import base: call
-- import gates: front_of, leave_gates, leave_ordered_gate
-- import jobs: NEVER, load_job
-- import keys: SEQ, ordered_gate_key
-- import ordered_gate_lists: ordered_gates_of
-- export: patch_ordered_gates

-- Returns a job's place in an ordered gate, or nil if it is not there.
local function place_in(name, id)
  return tonumber(call('ZSCORE', ordered_gate_key(name), id))
end

-- Moves a gate's front job ahead of any that may join, if it has started. A ready job whose place is not its seq may
-- have started before it rejoined at the back, which does not count.
local function keep_started_front(name)
  local id = front_of(name)
  if not id then return end
  local front, place = load_job(id), place_in(name, id)
  if place < 0 or front.started_at == NEVER or (front.state == ${READY} and place ~= front.seq) then return end
  place = ${STARTED_PLACES} + call('INCR', SEQ)
  for _, ordered in ipairs(ordered_gates_of(front)) do call('ZADD', ordered.key, 'XX', place, id) end
end

-- Gives a job the ordered gates in this text, as `Fields.ordered_gates` describes. It must be out of its indexes.
local function patch_ordered_gates(job, text)
  leave_gates(job)
  local places, wanted, place, joins = {}, {}, nil, false
  for _, ordered in ipairs(ordered_gates_of(job)) do
    local found = place_in(ordered.gate, job.id)
    places[ordered.gate], place = found, found and math.max(found, place or found) or place
  end
  job.ordered_gates, place = text ~= '' and text or nil, place or job.seq
  for _, ordered in ipairs(ordered_gates_of(job)) do
    if job.state < ${FIRST_FINISHED} or (job.state == ${FAILED} and not ordered.skip_failed) then
      wanted[ordered.gate], joins = true, joins or not places[ordered.gate]
      if not places[ordered.gate] then keep_started_front(ordered.gate) end
    end
  end
  local rejoins = joins and (job.state == ${RUNNING} or place <= 0)
  if rejoins then place = job.state == ${RUNNING} and ${STARTED_PLACES} + call('INCR', SEQ) or job.seq end
  for name in pairs(places) do
    if rejoins or not wanted[name] then leave_ordered_gate(name, job.id) end
  end
  for name in pairs(wanted) do call('ZADD', ordered_gate_key(name), 'NX', place, job.id) end
end
