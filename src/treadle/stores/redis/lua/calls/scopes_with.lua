#!lua flags=no-writes
-- `ScopeSearchingStore.scopes_with`.
--
-- import base: call, request
-- import keys: scope_keys

local first, last = '[' .. request.prefix, '(' .. request.prefix .. '\255' -- no UTF-8 text has the byte FF
local found = {}
for _, scope in ipairs(request.scopes) do
  local _, names_key = scope_keys(scope)
  if call('ZLEXCOUNT', names_key, first, last) > 0 then found[#found + 1] = scope end
end
return found
