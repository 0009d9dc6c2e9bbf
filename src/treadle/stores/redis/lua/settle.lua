-- Recording how attempts ended.

-- `outcomes` has a list for each field of `Outcome`. Returns the id and the state, or 0, of each that was overruled.
local function settle(outcomes)
  local ids, tokens, states, results, errors, delays, refunds = unpack(outcomes)
  local overruled, seen, held_keys, lists = {}, {}, {}, {}
  for at, record in ipairs(ids and fetch(JOBS, ids) or NONE) do
    local id, instead = ids[at], 0
    if seen[id] then record = call('HGET', JOBS, id) end
    seen[id] = true
    if record then
      local state, outcome, version, attempt, priority, seq, origin, enqueued_at, run_at, started_at, _, token, name,
        keep, spec, args, result, rest = unpack_from(RECORD, record)
      if token ~= tokens[at] then
        instead = 0
      elseif state ~= RUNNING then
        instead = outcome
      elseif rest > #record and states[at] == COMPLETED and errors[at] == NULL and not refunds[at] then
        -- `release` and `admit` would only move and count it.
        local lane = lane_of(name)
        if not lane.completed_key then lane.completed_key = listed_key(name, COMPLETED) end
        if not held_keys[token] then held_keys[token] = held_key(string.match(token, '^(.*):')) end
        if lists[keep] == nil then
          local time = kept_for(keep, COMPLETED)
          lists[keep] = time and prune_list(now + time) or false
        end
        defer('SREM', held_keys[token], id)
        defer('ZADD', lane.completed_key, digits(seq), id)
        if lists[keep] then defer('RPUSH', lists[keep], id) end
        defer('HSET', JOBS, id, pack(
          RECORD, COMPLETED, COMPLETED, version + 1, attempt, priority, seq, origin, enqueued_at, run_at, started_at,
          now, token, name, keep, spec, args, place(RESULTS, id, given(results[at]), result)
        ))
        lane.size, lane.running = lane.size - 1, lane.running - 1
        lane.completed, lane.run_time = lane.completed + 1, lane.run_time + (now - started_at)
        instead = nil
      else
        local text, failures = given(results[at]), given(errors[at])
        instead = detours().settle_one(id, record, states[at], text, failures, delays[at], refunds[at])
      end
    end
    if instead then
      table.insert(overruled, id)
      table.insert(overruled, instead)
    end
  end
  return overruled
end
