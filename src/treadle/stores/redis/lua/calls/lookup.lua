#!lua flags=no-writes
-- include: base keys

local values = {}
for at, key in ipairs(request.keys) do values[at] = call('HGET', (scope_keys(key[1])), key[2]) end
return values
