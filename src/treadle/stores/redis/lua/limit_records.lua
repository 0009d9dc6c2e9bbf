-- Reading a LIMITS record that may be damaged. This repeats stores/limit_records.py.
--
-- import base: NULL
-- export: checked_rules

-- Says whether a value is a whole number above 0.
local function is_size(value)
  return type(value) == 'number' and value > 0 and value < 1e18 and value % 1 == 0
end

-- Says whether a value is a list whose items all pass a test.
local function is_list_of(value, test)
  if type(value) ~= 'table' then return false end
  for at, item in pairs(value) do
    if type(at) ~= 'number' or not test(item) then return false end
  end
  return true
end

-- Says whether a value is a `LimitRule`.
local function is_rule(rule)
  return type(rule) == 'table' and type(rule.name) == 'string' and rule.name ~= '' and type(rule.keyed) == 'boolean'
    and is_list_of(rule.per, function(path) return type(path) == 'string' end) and is_size(rule.max)
    and (rule.period == NULL or is_size(rule.period)) and (rule.burst == NULL or is_size(rule.burst))
    and (rule.kind == nil or rule.kind == 'ordered' or rule.kind == 'fair')
    and (rule.cost == nil or rule.period ~= NULL)
end

-- Returns the rules that a claim applies for a record. A damaged record gives one, whose gate never opens.
local function checked_rules(name, text)
  local is_json, rules = pcall(cjson.decode, text)
  if is_json and string.find(text, '^%s*%[') and is_list_of(rules, is_rule) then return rules end
  return {{name = '${DAMAGED_PREFIX}' .. name, keyed = false, max = 0}}
end
