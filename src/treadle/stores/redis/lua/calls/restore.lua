#!lua
-- `PortableStore.restore`. The request has the lists of `Contents`: see `contents` in wire.py.
--
-- With no allow-oom flag, a full server refuses this script before it starts, and never part of the way through.
--
-- import base: NONE, call, defer, digits, listeners, pack, request
-- import dedupe: hold_key
-- import gates: gate_of, place_job
-- import jobs: NEVER, owner_of_token, ref, write_job, write_payload
-- import keys: ARGS, FOLLOWUPS, JOBS, LEASES, NEEDS, RESULTS, SEQ, TOTALS, ordered_gate_key, starts_key
-- import lanes: LANE_LAYOUT, lane_of, register_lane, running_count
-- import records: put_record
-- import retention: schedule_pruning
-- import transitions: flush_and_commit, set_expiry
-- import windows: add_start

-- Stores, indexes and counts a job, which comes as a job's table with its payloads in full. Returns the highest
-- sequence number that it uses.
local function restore_job(job)
  local id, lane, highest = job.id, lane_of(job.lane), job.seq
  job.outcome, job.origin = 0, 0
  job.started_at, job.finished_at = job.started_at or NEVER, job.finished_at or NEVER
  job.args, job.result = write_payload(ARGS, id, job.args), write_payload(RESULTS, id, job.result)
  if job.needs then
    job.has_needs = true
    defer('HSET', NEEDS, id, job.needs)
  end
  if job.state == ${RUNNING} then
    if job.holder ~= owner_of_token(job.token) then job.handed_to = job.holder end
    call('ZADD', LEASES, 'NX', '0', job.holder) -- the sweep finds lost jobs through their lease owners
    lane.running = lane.running + 1
  end
  if job.state < ${FIRST_FINISHED} then lane.size = lane.size + 1 end
  lane.may_be_new = true
  if job.followup_since then defer('ZADD', FOLLOWUPS, job.followup_since, ref(job)) end
  if job.dedupe_key then hold_key(id, job.dedupe_key, job.key_frees) end
  for name, place in pairs(job.places or NONE) do
    defer('ZADD', ordered_gate_key(name), place, id)
    highest = math.max(highest, place)
  end
  for name, value in pairs(job.records or NONE) do put_record('${JOB_SCOPE_PREFIX}' .. id, name, value) end
  set_expiry(job, job.expires_at)
  schedule_pruning(job)
  place_job(job)
  write_job(job)
  return highest
end

-- Gives a rate's gate its past starts, unless it remembers later ones.
local function restore_rate(name, starts, drawn, drawn_at, idle_at, costs)
  local gate = gate_of(name)
  if gate.idle_at >= idle_at then return end
  gate.drawn, gate.drawn_at, gate.idle_at = drawn, drawn_at, idle_at
  call('UNLINK', starts_key(name))
  gate.starts, gate.surplus = 0, 0
  for at, start in ipairs(starts) do add_start(name, start, costs[at] or 1) end
end

for _, record in ipairs(request.records) do put_record(unpack(record)) end
for _, rate in ipairs(request.rates) do restore_rate(unpack(rate)) end
for name, totals in pairs(request.totals) do
  register_lane(name)
  totals[#totals + 1] = running_count(name)
  defer('HSET', TOTALS, name, pack(LANE_LAYOUT, unpack(totals)))
end
local highest = 0
for _, job in ipairs(request.jobs) do
  if call('HEXISTS', JOBS, job.id) == 0 then highest = math.max(highest, restore_job(job)) end
end
if highest > (tonumber(call('GET', SEQ)) or 0) then call('SET', SEQ, digits(highest)) end
listeners.should_wake = true
flush_and_commit()
