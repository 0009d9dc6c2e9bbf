-- Reading the list of a job's ordered gates.
--
-- import base: NONE, SEP
-- import keys: ordered_gate_key
-- export: is_ordered_gate, ordered_gates_in, ordered_gates_of

local known_ordered_gates = {} -- by their text, what `ordered_gates_in` has returned
local SKIPS_FAILED = string.byte('1')

-- Returns a job's ordered gates, each with the fields of `OrderedGate` and its `key`. The list must not be changed.
-- `text` is from `_ordered_gates_text` in wire.py.
local function ordered_gates_in(text)
  local found, from = known_ordered_gates[text], 1
  if found then return found end
  repeat
    local to = string.find(text, SEP, from, true)
    local name = string.sub(text, from + 1, to and to - 1)
    local ordered = {gate = name, skip_failed = string.byte(text, from) == SKIPS_FAILED, key = ordered_gate_key(name)}
    if found then found[#found + 1] = ordered else found = {ordered} end
    from = to and to + 1
  until not from
  known_ordered_gates[text] = found
  return found
end

-- Returns the job's ordered gates, as `ordered_gates_in` does.
local function ordered_gates_of(job)
  return job.ordered_gates and ordered_gates_in(job.ordered_gates) or NONE
end

-- Says whether a gate is one of the job's ordered gates.
local function is_ordered_gate(job, name)
  local ordered = ordered_gates_of(job)
  for at = 1, #ordered do
    if ordered[at].gate == name then return true end
  end
  return false
end
