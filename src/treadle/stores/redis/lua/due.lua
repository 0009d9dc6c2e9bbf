-- Choosing the due jobs that an exchange makes ready.
--
-- A backlog that falls due together takes many exchanges. So that it does not delay the jobs behind it, those exchanges
-- also look ahead, and take the first due job of each tag: see `due_tag` in indexes.lua.
--
-- import base: call, digits, now, scored_up_to
-- import keys: DUE, DUE_SEEN
-- export: due_ids, end_look_ahead

local MAX_LOOKED_AT, MAX_NEW_TAGS = 25000, 2000 -- for one exchange

-- Forgets what a look ahead has seen.
local function end_look_ahead()
  call('UNLINK', DUE_SEEN)
end

-- Adds to `members`, which are the first of DUE, each later one that has a new tag. `total` are due.
local function look_ahead(members, total)
  local from, first_count, seen, new_tags = tonumber(call('HGET', DUE_SEEN, 'count')) or 0, #members, {}, 0
  local count = from
  for _, member in ipairs(call('ZRANGE', DUE, digits(from), digits(math.min(from + MAX_LOOKED_AT, total) - 1))) do
    if new_tags == MAX_NEW_TAGS then break end
    local tag = string.sub(member, -9)
    count = count + 1
    if not seen[tag] then
      seen[tag] = true
      if call('HSETNX', DUE_SEEN, tag, '') == 1 then
        new_tags = new_tags + 1
        if count > first_count then table.insert(members, member) end
      end
    end
  end
  call('HSET', DUE_SEEN, 'count', digits(math.max(count - #members, 0)))
end

-- Returns the ids of the first `limit` due jobs, and of any that a look ahead finds. The caller must make all ready.
local function due_ids(limit)
  local members = scored_up_to(DUE, now, limit)
  local total = #members == limit and call('ZCOUNT', DUE, '-inf', now) or 0
  if total > limit then look_ahead(members, total) else end_look_ahead() end
  for at, member in ipairs(members) do members[at] = string.sub(member, 9, -10) end -- between the seq and the tag
  return members
end
