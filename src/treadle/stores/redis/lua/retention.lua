-- How long finished jobs stay.

local MIN_KEEP, DAY = 60 * SECOND, 86400 * SECOND

-- `keep` is empty for the default, or else a JSON list for completed, failed and cancelled.
local function kept_for(keep, state)
  if keep == '' then return state ~= FAILED and DAY end
  local time = given(cjson.decode(keep)[state - COMPLETED + 1])
  return time and math.max(time, MIN_KEEP)
end

-- The list of the jobs to look at after that time. Nothing leaves it early, so the sweep checks each job again.
local prune_lists = {}

local function prune_list(at)
  local second = math.ceil(at / SECOND)
  if not prune_lists[second] then
    prune_lists[second] = PREFIX .. 'prune:' .. digits(second)
    defer('ZADD', PRUNES, second, digits(second))
  end
  return prune_lists[second]
end
