-- Deciding whether a ready job may start, and taking its permits.

-- Those that the whole lane must pass come first.
local function rules_of(lane)
  if not limited then return NONE end
  if not lane.rules then
    local rules, keyed = {}, {}
    for _, record in ipairs(call('HMGET', LIMITS, 'task:' .. lane.task, 'queue:' .. lane.queue)) do
      for _, rule in ipairs(record and cjson.decode(record) or NONE) do
        rule.period, rule.burst = given(rule.period), given(rule.burst)
        table.insert(rule.keyed and keyed or rules, rule)
      end
    end
    for _, rule in ipairs(keyed) do table.insert(rules, rule) end
    lane.rules = rules
  end
  return lane.rules
end

-- The gates that a job must pass, in order, and the rule of each.
local function gates_for(job)
  local names, rules, key_for = {}, {}, {}
  for _, pair in ipairs(job.keys and cjson.decode(job.keys) or NONE) do key_for[pair[1]] = pair[2] end
  for _, rule in ipairs(rules_of(lane_of(job.lane))) do
    local name = rule.name
    if rule.keyed then name = key_for[name] and name .. '#' .. key_for[name] end
    if name and not rules[name] then
      table.insert(names, name)
      rules[name] = rule
    end
  end
  return names, rules
end

-- The times of the latest starts through a window, newest first.
local function starts_key(name)
  return PREFIX .. 'starts:' .. name
end

-- When the bucket lacks no more than so many tokens. A rounding error must not add a microsecond.
local function refilled_at(bucket, lacking, interval)
  if bucket.drawn <= lacking then return 0 end
  return bucket.drawn_at + math.ceil((bucket.drawn - lacking) * interval - 0.001)
end

-- Whether the rule refuses a start now. A rate that does is noted to be woken when it opens.
local function is_shut(name, rule)
  local gate, opens_at = gate_of(name), now
  if not rule.period then return gate.held >= rule.max end
  if rule.burst then
    opens_at = refilled_at(gate, rule.burst - 1, rule.period / rule.max)
  else
    local oldest = call('LINDEX', starts_key(name), digits(rule.max - 1))
    if oldest then opens_at = oldest + rule.period end
  end
  if opens_at <= now then return false end
  if gate.opens_at == NEVER or opens_at < gate.opens_at then gate.opens_at = opens_at end
  return true
end

local function take_permit(job, name, rule)
  local gate = gate_of(name)
  if not rule.period then
    gate.held, job.permits = gate.held + 1, job.permits or {}
    table.insert(job.permits, name)
  elseif rule.burst then
    local interval = rule.period / rule.max
    gate.drawn = math.max(gate.drawn - math.max(now - gate.drawn_at, 0) / interval, 0) + 1
    gate.drawn_at = now
    gate.idle_at = refilled_at(gate, 0, interval)
  else
    gate.idle_at = math.max(gate.idle_at, now + rule.period)
    if call('LPUSH', starts_key(name), digits(now)) > rule.max then
      call('LTRIM', starts_key(name), '0', digits(rule.max - 1))
    end
  end
end

local function obstacle(job, names, rules)
  if job.expires_at and job.expires_at <= now then return EXPIRED end
  for _, line in ipairs(lines_of(job)) do
    if line_front(line[1]) ~= job.id then return line[1] end
  end
  for _, name in ipairs(names) do
    if is_shut(name, rules[name]) then return name end
  end
end

-- Wakes up to `limit` rates that have opened, and as many gates that older limits shut. True if some of those remain.
local function wake_due(limit)
  for _, name in ipairs(scored_up_to(OPENING, now, limit)) do
    gate_of(name).opens_at = NEVER
    wake(name)
  end
  if call('EXISTS', REOPENING) == 0 then return false end
  local edition = call('GET', EDITION)
  local names = scored_up_to(JUDGED, '(' .. edition, limit)
  for _, name in ipairs(names) do
    gate_of(name).opens_at = NEVER
    rank(JUDGED, name, edition)
    wake(name)
  end
  if #names < limit then call('DEL', REOPENING) end
  return #names == limit
end
