#!lua flags=no-writes
-- include: base record keys holders

local found, workers = {}, call('HGETALL', WORKERS)
for at = 1, #workers, 2 do
  local id, seen_at, rest = workers[at], unpack_from('<d', workers[at + 1])
  if tonumber(call('ZSCORE', LEASES, id)) > now then
    table.insert(found, {id, string.sub(workers[at + 1], rest), call('SCARD', held_key(id)), seen_at})
  end
end
return found
