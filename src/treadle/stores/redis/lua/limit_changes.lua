-- What a changed LIMITS, OVERRIDES or GATE_PAUSES record does to the gates that it governs.
--
-- import base: call, given, now
-- import gates: flush_gates, gate_of, wake_at
-- import keys: LIMITS, LIMITS_CHANGED, LIMITS_EDITION, RATE_GATES
-- import limit_records: checked_rules
-- import limits: refilled_at
-- import overrides: max_of, overrides
-- export: follow_limit_change

-- Returns the rules in these LIMITS records.
local function rules_in(records)
  local found = {}
  for _, record in ipairs(records) do
    for _, rule in ipairs(checked_rules('', record)) do table.insert(found, rule) end
  end
  return found
end

-- If the rule is a bucket's, has the gate of this name, or every gate of the rule of this name, refill at its effective
-- pace from now on. A bucket's `idle_at` tells its old pace.
local function retime_buckets(governed, rule)
  if not (given(rule.period) and given(rule.burst)) then return end
  local names = call('ZRANGE', RATE_GATES, '[' .. governed .. '#', '(' .. governed .. '$', 'BYLEX')
  table.insert(names, governed)
  for _, name in ipairs(names) do
    local gate = gate_of(name)
    local interval = gate.drawn > 0 and gate.idle_at > now and rule.period / max_of(name, rule)
    if interval and gate.idle_at ~= refilled_at(gate, 0, interval) then
      if now > gate.drawn_at then
        gate.drawn, gate.drawn_at = gate.drawn * ((gate.idle_at - now) / (gate.idle_at - gate.drawn_at)), now
      end
      gate.idle_at = refilled_at(gate, 0, interval)
    end
  end
end

-- Starts a new edition of the limits, so that exchanges wake every gate with parked jobs.
local function start_edition()
  flush_gates()
  call('INCR', LIMITS_EDITION)
  call('SET', LIMITS_CHANGED, '')
end

-- Gives buckets their new pace, and has the gates that a written record governs looked at again.
local function follow_limit_change(scope, name, value)
  overrides.exist = nil
  if scope == '${LIMITS}' then
    for _, rule in ipairs(rules_in({value})) do retime_buckets(rule.name, rule) end
    return start_edition()
  end
  local is_keyed_rule = false
  for _, rule in ipairs(rules_in(call('HVALS', LIMITS))) do
    is_keyed_rule = is_keyed_rule or (rule.keyed and name == rule.name)
    local governs = string.sub(name .. '#', 1, #rule.name + 1) == rule.name .. '#'
    if governs and scope == '${OVERRIDES}' then retime_buckets(name, rule) end
  end
  if is_keyed_rule then start_edition() else wake_at(name, now) end
end
