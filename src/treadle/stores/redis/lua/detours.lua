-- The parts of an exchange that plain jobs do not need.

local PROMOTIONS, OPENINGS = 1000, 200

local function promote()
  local ids = scored_up_to(DUE, now, PROMOTIONS)
  for at = 1, #ids do ids[at] = id_of(ids[at]) end
  local signalled = signal -- every worker already knew when these were due
  for at, record in ipairs(fetch(JOBS, ids)) do
    local job = decode(ids[at], record)
    release(job)
    admit(job, READY)
    save(job)
  end
  signal = signalled
end

-- True if it left some gates that older limits shut.
local function catch_up()
  promote()
  return wake_due(OPENINGS)
end

local function claim_again()
  local jobs = held_jobs(request.holder)
  table.sort(jobs, precedes)
  for _, job in ipairs(jobs) do
    if job.token == request.token then
      add_claim(job.id, lane_of(job.lane), job.args, job.spec, job.attempt, job.errors, job.enqueued_at, job.run_at)
    end
  end
end

local function start(job, names, rules)
  local lane = lane_of(job.lane)
  for _, name in ipairs(names) do take_permit(job, name, rules[name]) end
  if key_frees(job) == 'started' then free_key(job) end
  set_expiry(job, nil)
  job.state, job.outcome, job.attempt, job.progress = RUNNING, 0, job.attempt + 1, nil
  job.token, job.started_at, job.version = request.token, now, job.version + 1
  count_start(lane, job.enqueued_at, job.run_at)
  add_claim(job.id, lane, job.args, job.spec, job.attempt, job.errors, job.enqueued_at, job.run_at)
end

-- Returns the scouts that follow the job.
local function start_or_park(id, record)
  local job = decode(id, record)
  local names, rules = gates_for(job)
  local shut, scouting, scouts = obstacle(job, names, rules), job.scouting or NONE, {}
  unindex(job)
  job.scouting = nil
  if shut then
    spent = spent + 1
    join_gate(job, shut)
  else
    start(job, names, rules)
  end
  if shut and rules[shut] and not rules[shut].keyed then
    -- This gate stops the whole lane, so the job stays the scout of any other. Otherwise a backlog would cross from
    -- one gate to the other each time that they opened in turn.
    local seen = {[shut] = true}
    for _, name in ipairs(scouting) do
      if not seen[name] then
        seen[name], job.scouting = true, job.scouting or {}
        table.insert(job.scouting, name)
      end
    end
    scouting = NONE
  end
  index(job)
  store(job)
  for _, name in ipairs(scouting) do
    if name ~= shut and not (rules[name] and is_shut(name, rules[name])) then
      scouts[#scouts + 1] = send_scout(name, job.lane)
    end
  end
  return scouts
end

-- Returns the state that a request gave the job instead, if one did.
local function settle_one(id, record, state, result, errors, delay, refund)
  local job = decode(id, record)
  local requested = job.request
  release(job)
  if job.request then
    state = job.request == 'fail' and FAILED or CANCELLED
    if job.request == 'remove' then mark(job) else job.request = nil end
  else
    if refund then job.attempt = job.attempt - 1 end
    if state == WAITING then mark(job) end
    if state == RETRYING or state == SCHEDULED then job.run_at = now + delay end
    job.result, job.errors = place(RESULTS, job.id, result, job.result), errors or job.errors
  end
  job.outcome = state
  admit(job, state)
  save(job)
  return requested and state
end

-- Reads all the busy sources, or looks up all that the tasks may have, whichever are fewer.
local function sources_among_many(tasks)
  local _, separators = string.gsub(tasks, SEP, SEP)
  local most = 2 * (separators - 1) * call('HLEN', SIZES)
  if most > CHUNK or most >= call('ZCARD', BUSY) then return call('ZRANGE', BUSY, '0', '-1', 'WITHSCORES') end
  local sources, busy = {}, {}
  for _, queue in ipairs(call('HKEYS', SIZES)) do
    for task in string.gmatch(tasks, '[^\31]+') do
      table.insert(sources, PLAIN .. queue .. SEP .. task)
      table.insert(sources, RANKED .. queue .. SEP .. task)
    end
  end
  for at, score in ipairs(sources[1] and call('ZMSCORE', BUSY, unpack(sources)) or NONE) do
    if score then busy[#busy + 1], busy[#busy + 2] = sources[at], score end
  end
  return busy
end

return {
  catch_up = catch_up, claim_again = claim_again, start_or_park = start_or_park, settle_one = settle_one,
  rules_of = rules_of, id_of = id_of, source_of = source_of, send_scouts = send_scouts, flush_gates = flush_gates,
  sources_among_many = sources_among_many,
}
