-- Writing records.
--
-- import base: call, defer, set_score
-- import keys: SCOPES, scope_keys
-- import limit_changes: follow_limit_change
-- import ranks: note_new_limits
-- export: put_record

-- Writes a record, or with no value deletes it.
local function put_record(scope, name, value)
  local values_key, names_key = scope_keys(scope)
  local is_limit = scope == '${LIMITS}' or scope == '${OVERRIDES}' or scope == '${GATE_PAUSES}'
  local old = is_limit and call('HGET', values_key, name)
  local changes_limit = is_limit and (value or false) ~= old
  if value then defer('HSET', values_key, name, value) else defer('HDEL', values_key, name) end
  set_score(names_key, name, value and '0')
  if changes_limit then follow_limit_change(scope, name, value) end
  if scope == '${LIMITS}' then note_new_limits(old, value) end
  if not string.find(scope, '^${JOB_SCOPE_PREFIX}') then
    set_score(SCOPES, scope, (value or call('EXISTS', values_key) == 1) and '0')
  end
end
