#!lua flags=no-writes
-- `PortableStore.dump_rates`: returns the last gate that it read, or false if none was left, and the fields of each
-- `RateState`, with its starts as windows.lua keeps them. It leaves out the idle gates that have yet to be pruned.
--
-- import base: call, now, request
-- import gates: gate_of
-- import keys: RATE_GATES, starts_key

local MAX_STARTS = 50000 -- that end a page

local found, last, start_count = {}, false, 0
for _, name in ipairs(call('ZRANGE', RATE_GATES, '(' .. request.after, '+', 'BYLEX', 'LIMIT', '0', '${PAGE_ITEMS}')) do
  if #found >= request.limit or start_count >= MAX_STARTS then break end
  local gate = gate_of(name)
  if gate.idle_at > now then
    local starts = call('LRANGE', starts_key(name), '0', '-1')
    table.insert(found, {name, starts, string.format('%.17g', gate.drawn), gate.drawn_at, gate.idle_at})
    start_count = start_count + #starts
  end
  last = name
end
return {last, found}
