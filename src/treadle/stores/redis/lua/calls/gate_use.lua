#!lua flags=no-writes
-- `SamplingStore.gate_use`: returns the fields of each `GateUse`, with `drawn` as text.
--
-- import base: request
-- import gates: front_of, gate_of
-- import windows: cost_since

local found = {}
for at, asked in ipairs(request.gates) do
  local name, since = unpack(asked)
  local gate = gate_of(name)
  local spent, drawn = gate.idle_at > 0 and cost_since(name, since) or 0, string.format('%.17g', gate.drawn)
  found[at] = {gate.held, spent, drawn, gate.drawn_at, gate.idle_at, front_of(name) or false}
end
return found
