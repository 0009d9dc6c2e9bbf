-- Gates with costs, and the reservations that keep cheap jobs from starving a costly one.
--
-- A gate has a list of reservations. The first is in force, and the others wait their turn, one for each queue. Until
-- the job of the first has been looked at again, an earlier job of its queue may take its place. Every job tries its
-- gates in the same order, and keeps only reservations of earlier gates while it waits at one, so no two jobs wait for
-- each other.
--
-- A reservation has its job's `id` and `queue`. The first has `ends_at`, and then `waits_at`, which is the gate where
-- the job parked once its turn had come.
--
-- import base: NONE, listeners, now
-- import gates: gate_of, wake_at
-- import heap: precedes
-- import jobs: load_job
-- import lanes: lane_of
-- import limits: fits_at
-- export: may_admit_another, shut_cost_gate

-- Returns a gate's reservations as a list that may be changed.
local function reservations_of(name)
  local gate = gate_of(name)
  if gate.reservations == NONE then gate.reservations = {} end
  return gate.reservations
end

-- Ends a gate's first reservation.
local function end_reservation(name)
  local listed = reservations_of(name)
  table.remove(listed, 1)
  if listed[1] then listed[1].ends_at = now + ${RESERVATION_GRACE} end
  wake_at(name, now)
  listeners.should_wake = true
end

-- Says whether a gate's first reservation has run out, or its job has stopped waiting there.
local function reservation_is_over(name, first)
  local job = first.ends_at > now and load_job(first.id)
  if not job or job.state ~= ${READY} then return true end
  return job.parked_on and job.parked_on ~= name and job.parked_on ~= first.waits_at
end

-- Says whether a job may take the place of this reservation.
local function may_replace(job, other)
  if other.waits_at or other.queue ~= lane_of(job.lane).queue then return false end
  local rival = load_job(other.id)
  return not (rival and rival.state == ${READY} and precedes(rival, job))
end

-- Has a job wait its turn for a reservation, unless an earlier job of its queue does.
local function wait_for_turn(job, listed)
  local own = {id = job.id, queue = lane_of(job.lane).queue}
  for at, other in ipairs(listed) do
    if not other.waits_at and other.queue == own.queue then
      if at > 1 and may_replace(job, other) then listed[at] = own end
      return
    end
  end
  table.insert(listed, own)
end

-- Undoes `wait_for_turn`.
local function stop_waiting(job, listed)
  for at = #listed, 2, -1 do
    if listed[at].id == job.id then table.remove(listed, at) end
  end
end

-- Gives the first reservation to a job that parks at a gate until `due`.
local function reserve(job, listed, waits_at, due)
  stop_waiting(job, listed)
  listed[1] = {id = job.id, queue = lane_of(job.lane).queue, ends_at = due + ${RESERVATION_GRACE}, waits_at = waits_at}
end

-- Returns when to look again at a gate that refuses a job, which then has a reservation or waits for one. Returns nil
-- if the gate admits the job.
local function cost_refusal(job, name, rule, cost)
  local listed = reservations_of(name)
  while listed[1] and listed[1].id ~= job.id and reservation_is_over(name, listed[1]) do end_reservation(name) end
  if listed[1] and listed[1].id ~= job.id and not may_replace(job, listed[1]) then
    wait_for_turn(job, listed)
    return listed[1].ends_at
  end
  local due = fits_at(name, rule, cost)
  if due <= now then return nil end
  reserve(job, listed, name, due)
  return due
end

-- Tries a job at its gates with costs, and returns the gate where it must park, or nil if it starts. `rules` and
-- `costs` are from `gates_for`, and `shut` is any other gate that has refused the job.
local function shut_cost_gate(job, rules, costs, shut)
  local names, due, passed = {}, nil, {}
  for name in pairs(costs) do table.insert(names, name) end
  table.sort(names, function(a, b)
    if rules[a].keyed ~= rules[b].keyed then return rules[a].keyed end
    return a < b
  end)
  for _, name in ipairs(names) do
    if shut then break end
    due = cost_refusal(job, name, rules[name], costs[name])
    if due then shut = name else passed[name] = true end
  end
  for _, name in ipairs(names) do
    local listed = reservations_of(name)
    local is_first = listed[1] and listed[1].id == job.id
    if due and name == shut then
      wake_at(name, due)
    elseif due and is_first and passed[name] then
      reserve(job, listed, shut, due)
    else
      stop_waiting(job, listed)
      if is_first or (listed[1] and not shut) then end_reservation(name) end
    end
  end
  return shut
end

-- Says whether a gate that has refused this job is reserved for another that a claim may yet meet.
local function may_admit_another(job, name)
  local first = gate_of(name).reservations[1]
  local other = first and first.id ~= job.id and load_job(first.id)
  return other and not other.parked_on
end
