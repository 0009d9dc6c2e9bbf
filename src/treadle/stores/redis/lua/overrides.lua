-- What is set at run time for a gate: its max, and its pause.
--
-- import base: any_exists, call
-- import keys: scope_keys
-- export: max_of, overrides, paused_until

local overrides = {} -- `exist` says whether either scope has a record, once that has been asked

-- Returns the positive integer in a record, or nil if there is none.
local function record_number(scope, name)
  if overrides.exist == nil then
    overrides.exist = any_exists(scope_keys('${OVERRIDES}'), (scope_keys('${GATE_PAUSES}')))
  end
  local value = overrides.exist and call('HGET', (scope_keys(scope)), name)
  return value and #value <= 18 and tonumber(string.match(value, '^[1-9]%d*$')) or nil
end

-- Returns a gate's effective max, which under a fair rule is its key's weight.
local function max_of(name, rule)
  if overrides.exist == false then return rule.max end
  return record_number('${OVERRIDES}', name) or record_number('${OVERRIDES}', rule.name) or rule.max
end

-- Returns when a gate's pause ends, which may be past, or 0 if it has none.
local function paused_until(name, rule)
  if overrides.exist == false then return 0 end
  return math.max(record_number('${GATE_PAUSES}', name) or 0, record_number('${GATE_PAUSES}', rule.name) or 0)
end
