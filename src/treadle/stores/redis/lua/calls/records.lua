#!lua flags=no-writes
-- include: base keys

local values, names = scope_keys(request.scope)
-- No UTF-8 text has the byte FF, so the prefix followed by it is above every name that starts with the prefix.
local last = '(' .. request.prefix .. '\255'
local found = call('ZRANGE', names, request.first, last, 'BYLEX', 'LIMIT', '0', digits(request.limit))
return {found, fetch(values, found)}
