-- Deciding whether a ready job may start, and taking its permits. A rule has the fields of `LimitRule`.
--
-- import base: NONE, SEP, call, given, now, scored_up_to, set_score
-- import gates: EXPIRED, front_of, gate_of, reopen_gate, wake_at
-- import jobs: key_for
-- import keys: GATES_BY_EDITION, LIMITS, LIMITS_CHANGED, LIMITS_EDITION, OPENING_GATES
-- import lanes: lane_of
-- import limit_records: checked_rules
-- import ordered_gate_lists: ordered_gates_of
-- import overrides: max_of, overrides, paused_until
-- import windows: add_start, start_past, trim_starts
-- export: first_shut_gate, fits_at, gates_for, has_limits, has_rules, is_shut, refilled_at, rules_of, take_permit
-- export: wake_opened_gates

local has_limits = call('EXISTS', LIMITS) == 1 -- whether any task or queue has a limit

-- Says whether a lane's task or queue has a limit, without decoding any.
local function has_rules(lane)
  if not has_limits then return false end
  if lane.limit_records == nil then
    local records = call('HMGET', LIMITS, 'task:' .. lane.task, 'queue:' .. lane.queue)
    lane.limit_records = ((records[1] or '[]') ~= '[]' or (records[2] or '[]') ~= '[]') and records
  end
  return lane.limit_records ~= false
end

-- Returns the rules of a lane's task and queue. Those with no key, which stop the whole lane, come first.
local function rules_of(lane)
  if not lane.rules then
    if not has_rules(lane) then return NONE end
    local rules, keyed = {}, {}
    local names = {'task:' .. lane.task, 'queue:' .. lane.queue}
    for at, record in ipairs(lane.limit_records) do
      for _, rule in ipairs(record and checked_rules(names[at], record) or NONE) do
        rule.period, rule.burst, rule.gate_start = given(rule.period), given(rule.burst), rule.name .. '#'
        table.insert(rule.keyed and keyed or rules, rule)
      end
    end
    for _, rule in ipairs(keyed) do table.insert(rules, rule) end
    lane.rules = rules
  end
  return lane.rules
end

-- Returns the name of a job's gate for an ordered rule, or nil if it has none.
local function ordered_gate_for(job, rule)
  local ordered, start = ordered_gates_of(job), rule.gate_start
  for at = 1, #ordered do
    local name = ordered[at].gate
    if name == rule.name or string.find(name, start, 1, true) == 1 then return name end
  end
end

-- Returns the names of the gates whose permits a job needs, in order, and the rule of each by that name.
-- Its third result is true if the job lacks the key for some rule, or a cost that could ever fit. Its fourth has the
-- job's cost at each gate that has costs, and is nil if there is none.
local function gates_for(job, lane)
  local names, rules, lacks_key, costs = NONE, NONE, false, nil
  local lane_rules = rules_of(lane)
  for at = 1, #lane_rules do
    local rule = lane_rules[at]
    local name = rule.name
    if rule.kind == 'ordered' then
      name, lacks_key = nil, lacks_key or (key_for(job, name) ~= '${EXEMPT}' and not ordered_gate_for(job, rule))
    elseif rule.keyed then
      local key = key_for(job, name)
      name, lacks_key = key and key ~= '${EXEMPT}' and rule.gate_start .. key, lacks_key or not key
    end
    if name and not rules[name] then
      if names == NONE then names, rules = {name}, {[name] = rule} else names[#names + 1], rules[name] = name, rule end
      if rule.cost then
        local cost = tonumber(string.match(key_for(job, '${COST_PREFIX}' .. rule.name) or '', '^%d+$') or '')
        costs, lacks_key = costs or {}, lacks_key or not cost or cost > (rule.burst or max_of(name, rule))
        costs[name] = cost
      end
    end
  end
  return names, rules, lacks_key, costs
end

-- Returns when a rate with a burst, which gains a token every `interval`, will lack no more than `lacking` tokens.
local function refilled_at(gate, lacking, interval)
  if gate.drawn <= lacking then return 0 end
  -- The 0.001 keeps a rounding error from adding a microsecond.
  return gate.drawn_at + math.ceil((gate.drawn - lacking) * interval - 0.001)
end

-- Returns when a rate has room for a start of this cost, which may be past.
local function fits_at(name, rule, cost)
  local most = max_of(name, rule)
  if rule.burst then return refilled_at(gate_of(name), rule.burst - cost, rule.period / most) end
  local oldest = start_past(name, most - cost)
  return oldest and oldest + rule.period or 0
end

-- Says whether a gate refuses a start now. A gate that time will open is also woken then.
local function is_shut(name, rule)
  local pause_ends = paused_until(name, rule)
  if pause_ends > now then wake_at(name, pause_ends) end
  if pause_ends > now or rule.kind or rule.cost then return pause_ends > now end -- costs.lua judges costs
  if not rule.period then return gate_of(name).held >= max_of(name, rule) end
  local opens_at = fits_at(name, rule, 1)
  if opens_at <= now then return false end
  wake_at(name, opens_at)
  return true
end

-- Takes an open gate's permit for a job. Only a gate with no period gets its permit back when the job stops running.
local function take_permit(job, name, rule, cost)
  if rule.kind or cost == 0 then return end
  local gate = gate_of(name)
  if not rule.period then
    gate.held = gate.held + 1
    job.permits = job.permits and job.permits .. SEP .. name or name
  elseif rule.burst then
    local interval = rule.period / max_of(name, rule)
    gate.drawn = math.max(gate.drawn - math.max(now - gate.drawn_at, 0) / interval, 0) + cost
    gate.drawn_at = now
    gate.idle_at = refilled_at(gate, 0, interval)
  else
    gate.idle_at = math.max(gate.idle_at, now + rule.period)
    add_start(name, now, cost)
    trim_starts(name, rule, max_of(name, rule))
  end
end

-- Returns the name of the first gate that stops a job, or nil if it may start. `gates_for` gives the other arguments.
local function first_shut_gate(job, names, rules, lacks_key)
  if job.expires_at and job.expires_at <= now then return EXPIRED end
  if lacks_key then return '${NEEDS_KEYS}' end
  if job.ordered_gates then
    for _, ordered in ipairs(ordered_gates_of(job)) do
      if front_of(ordered.gate, ordered.key) ~= job.id then return ordered.gate end
    end
    for _, rule in ipairs(overrides.exist ~= false and rules_of(lane_of(job.lane)) or NONE) do
      local name = rule.kind == 'ordered' and ordered_gate_for(job, rule)
      if name and is_shut(name, rule) then return name end -- it is paused
    end
  end
  for at = 1, #names do
    if is_shut(names[at], rules[names[at]]) then return names[at] end
  end
end

-- Wakes up to `limit` rates whose time has come, and up to `limit` gates that were shut under an older edition of the
-- limits. Returns true if more of the second kind may remain.
local function wake_opened_gates(limit)
  for _, name in ipairs(scored_up_to(OPENING_GATES, now, limit)) do reopen_gate(name) end
  if call('EXISTS', LIMITS_CHANGED) == 0 then return false end
  local edition = call('GET', LIMITS_EDITION)
  local names = scored_up_to(GATES_BY_EDITION, '(' .. edition, limit)
  for _, name in ipairs(names) do
    set_score(GATES_BY_EDITION, name, edition)
    reopen_gate(name)
  end
  if #names < limit then call('DEL', LIMITS_CHANGED) end
  return #names == limit
end
