#!lua flags=no-writes
-- include: base record keys lanes jobs indexes gates

local found = {}
for at, name in ipairs(given(request.names) or scored_up_to(CROWDED, '+inf', request.limit)) do
  local gate = gate_of(name)
  found[at] = {name, gate.held, gate.parked, line_front(name) or false}
end
return found
