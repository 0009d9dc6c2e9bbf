-- Starting or parking a job that claim.lua has chosen.
--
-- import base: NONE, PREFIX, call, digits, fetch, now, pack, request, unpack_from
-- import claimed: add_claim, claimed
-- import costs: may_admit_another, shut_cost_gate
-- import dedupe: free_key, frees_for, key_frees
-- import gates: EXPIRED, park, place_job, wake_next_job
-- import indexes: unindex_job
-- import jobs: GATING_MARK, JOB_LAYOUT, WHOLE_LAYOUT, id_of, outline_of, pack_extras, write_packed
-- import keys: JOBS, RANKED, UNRANKED
-- import lanes: lane_of
-- import limits: first_shut_gate, gates_for, is_shut, rules_of, take_permit
-- import line_records: follow_line
-- import lines: advance_lines, keep_fair_line_at, leave_lines, pass_turn
-- import ordered_gate_lists: is_ordered_gate
-- import overrides: max_of
-- import ranks: advance_rank, fair_gate_of, read_rank, set_rank
-- import transitions: request_followup, set_expiry
-- export: can_wait, park_held_lanes, start_extras, start_or_park

-- Lets a job with no limits take the fast path if its only extras are a dedupe key and `has_followup`: frees a key that
-- the start frees, and returns the packed extras. For any other job it does nothing, and returns nil.
local function start_extras(id, packed, extras_at)
  if string.byte(packed, extras_at) == GATING_MARK then return nil end
  local packed_extras = string.sub(packed, extras_at)
  local extras = cmsgpack.unpack(packed_extras)
  for name in pairs(extras) do
    if name ~= 'dedupe_key' and name ~= 'has_followup' then return nil end
  end
  if frees_for(id, extras.dedupe_key) == 'started' then free_key(extras.dedupe_key, 'started') end
  return packed_extras
end

-- Says whether a job of a lane with no limits is fit to be claimed ahead.
local function can_wait(id, packed)
  local _, _, _, attempt, _, _, _, _, _, _, _, _, _, _, spec, _, _, extras_at = unpack_from(JOB_LAYOUT, packed)
  if string.byte(packed, extras_at) == GATING_MARK then return false end
  local extras = extras_at <= #packed and cmsgpack.unpack(string.sub(packed, extras_at)) or NONE
  if extras.expires_at or extras.woken_from then return false end
  if frees_for(id, extras.dedupe_key) == 'started' then return false end
  local _, options = pcall(cjson.decode, spec)
  return attempt + 1 < (type(options) == 'table' and tonumber(options.attempts) or ${DEFAULT_ATTEMPTS})
end

-- Counts a job's start against the gate of its fair key.
local function take_turn(job, lane, gate, rule_name)
  for _, rule in ipairs(rules_of(lane)) do
    if rule.name == rule_name then
      return pass_turn(job, advance_rank(gate, rule_name, job.rank, max_of(gate, rule)))
    end
  end
end

-- Takes a job's permits, and gives up what it has only until it starts.
local function admit(job, gate_names, rules, costs)
  for at = 1, #gate_names do
    local name = gate_names[at]
    take_permit(job, name, rules[name], costs and costs[name] or 1)
  end
  if job.dedupe_key and key_frees(job) == 'started' then free_key(job.dedupe_key, 'started') end
  if job.expires_at then set_expiry(job, nil) end
end

-- Says whether a job that is parked at `shut` waits for a reason of its own, which need not stop the rest of its line.
local function waits_alone(job, shut)
  return shut == EXPIRED or shut == '${NEEDS_KEYS}' or is_ordered_gate(job, shut)
end

local held_lanes = {} -- a list of those that an unkeyed gate has stopped in this exchange; `is_held` names the gate

-- Parks a job at the gate that refused it. Returns the gates that had woken it, and that should now wake another.
local function park_refused(job, shut, rule, woken_from)
  claimed.work_budget = claimed.work_budget - 1
  if waits_alone(job, shut) then
    leave_lines(job)
    set_rank(job, nil)
  elseif not rule or rule.keyed then
    keep_fair_line_at(job, shut)
  else
    -- The shut gate stops the whole lane, so the other gates wake nobody until this job moves on. Otherwise a backlog
    -- would cross from one gate to the other each time that they opened in turn.
    local lane, seen = lane_of(job.lane), {[shut] = true}
    for _, name in ipairs(woken_from) do
      if not seen[name] then
        seen[name], job.woken_from = true, job.woken_from or {}
        table.insert(job.woken_from, name)
      end
    end
    woken_from = NONE
    if not (lane.is_held or may_admit_another(job, shut)) then
      held_lanes[#held_lanes + 1], lane.is_held = lane, shut
    end
  end
  park(job, shut)
  if shut == '${NEEDS_KEYS}' then request_followup(job) end
  return woken_from
end

-- Starts a ready job, or parks it on the first gate that is shut. A job whose rank is behind its key's only gets that
-- rank, since others may now come first. If gates had woken this job, each that is still open wakes the next of the
-- lane, as do the lines that it leaves. Returns the jobs that have entered the lane's sources.
local function start_or_park(id, packed)
  local state, outcome, version, attempt, priority, seq, origin, enqueued_at, run_at, started_at, finished_at, token,
    lane_name, keep, spec, args, result, extras_at = unpack_from(JOB_LAYOUT, packed)
  local job, lane = outline_of(id, state, lane_name, priority, seq, packed, extras_at), lane_of(lane_name)
  if job.parked_on then follow_line(job, true) end
  local gate_names, rules, lacks_key, costs = gates_for(job, lane)
  local fair_gate, fair_rule = fair_gate_of(job)
  local is_behind = fair_gate and not lane.is_held and (read_rank(fair_gate) or 0) > (job.rank or 0)
  local shut = not is_behind and first_shut_gate(job, gate_names, rules, lacks_key)
  if costs and not is_behind then
    -- A reservation may end during the exchange, but a held lane's jobs are past what the claim asked for.
    shut = shut_cost_gate(job, rules, costs, shut or lane.is_held)
  end
  local woken_from = job.woken_from or NONE
  unindex_job(job)
  if job.woken_from then job.woken_from = nil end
  if shut then
    woken_from = park_refused(job, shut, rules[shut], woken_from)
    if shut == '${NEEDS_KEYS}' then version = version + 1 end -- or a follow-up under way would clear the flag
    place_job(job)
  elseif is_behind then
    claimed.work_budget = claimed.work_budget - 1
    leave_lines(job)
    set_rank(job, nil)
    place_job(job)
  else
    admit(job, gate_names, rules, costs)
    if fair_gate then take_turn(job, lane, fair_gate, fair_rule) end
    leave_lines(job)
    if job.rank then set_rank(job, nil) end
    if job.progress and outcome ~= ${SCHEDULED} and outcome ~= ${WAITING} then job.progress = nil end
    state, outcome, version, attempt, started_at, token = ${RUNNING}, 0, version + 1, attempt + 1, now, request.token
    add_claim(id, lane, args, spec, attempt, job.errors or false, enqueued_at, run_at)
  end
  write_packed(id, pack(
    WHOLE_LAYOUT, state, outcome, version, attempt, priority, seq, origin, enqueued_at, run_at, started_at, finished_at,
    token, lane_name, keep, spec, args, result, pack_extras(job)
  ))
  local woken = advance_lines()
  if woken == NONE and (is_behind or #woken_from > 0) then woken = {} end
  if is_behind and not job.parked_on then table.insert(woken, job) end
  for at = 1, #woken_from do
    local name = woken_from[at]
    if name ~= shut and not (rules[name] and is_shut(name, rules[name])) then
      woken[#woken + 1] = wake_next_job(name, job.lane)
    end
  end
  return woken
end

-- Parks the first jobs of a held lane's source. Returns true if it had any.
local function park_source(lane, kind)
  local ids = call('ZRANGE', PREFIX .. kind .. lane.name, '0', digits(claimed.work_budget - 1))
  if kind == RANKED then
    for at = 1, #ids do ids[at] = id_of(ids[at]) end
  end
  for at, packed in ipairs(fetch(JOBS, ids)) do start_or_park(ids[at], packed) end
  return #ids > 0
end

-- Parks the rest of the lanes that the claims passed over, with what they left of the budget.
local function park_held_lanes()
  for _, lane in ipairs(held_lanes) do
    while claimed.work_budget > 0 and (park_source(lane, UNRANKED) or park_source(lane, RANKED)) do end
  end
end
