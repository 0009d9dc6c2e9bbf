-- Finding the sources that have jobs for a claim request, at a cost that other workers' queues and tasks do not raise.
--
-- A request's `tasks` and `queues` are text with SEP around each name.
--
-- import base: NONE, NULL, SEP, call, call_for_each, digits
-- import indexes: flush_sources
-- import keys: BUSY_SOURCES, RANKED, UNRANKED, queues_key
-- import loader: lazy
-- export: busy_sources, name_matcher

local FEW_SOURCES = 16 -- up to this many busy sources, the simplest way to search them is the cheapest

-- Returns a function that says whether a name is in `names`, which is text with SEP around each name.
-- Searching the text is cheaper than making a set, unless there will be many searches.
local function name_matcher(names, searches)
  if searches <= FEW_SOURCES then
    return function(name) return string.find(names, SEP .. name .. SEP, 1, true) ~= nil end
  end
  local set = {}
  for name in string.gmatch(names, '[^${SEP}]+') do set[name] = true end
  return function(name) return set[name] or false end
end

-- Returns the names in such text as a list.
local function name_list(names)
  local list = {}
  for name in string.gmatch(names, '[^${SEP}]+') do list[#list + 1] = name end
  return list
end

-- Returns every source that a request could take from, or nil if there are more than `most`.
local function possible_sources(claim_request, tasks, most)
  local sources, queues = {}, claim_request.queues ~= NULL and name_list(claim_request.queues)
  for _, task in ipairs(name_list(tasks)) do
    for _, queue in ipairs(queues or call('SRANDMEMBER', queues_key(task), digits(most))) do
      if #sources >= most then return nil end
      table.insert(sources, UNRANKED .. queue .. SEP .. task)
      table.insert(sources, RANKED .. queue .. SEP .. task)
    end
  end
  return sources
end

-- Looks up sources, and returns those that have jobs as `busy_sources` does.
local function look_up_sources(sources)
  local found, scores, busy = {}, {}, {}
  for at, score in ipairs(call_for_each('ZMSCORE', BUSY_SOURCES, sources)) do
    if score and not scores[sources[at]] then found[#found + 1], scores[sources[at]] = sources[at], tonumber(score) end
  end
  table.sort(found, function(a, b) return scores[a] < scores[b] end)
  for at, source in ipairs(found) do busy[at * 2 - 1], busy[at * 2] = source, scores[source] end
  return busy
end

-- Returns each source that has jobs, and its score, in one flat list by score. It reads them all, or looks up each one
-- that the request could take from, whichever are fewer.
local function busy_sources(claim_request, tasks)
  flush_sources()
  local count = call('ZCARD', BUSY_SOURCES)
  if count == 0 then return NONE end
  local is_crowded = count > FEW_SOURCES and count > 2 * claim_request.task_count
  local sources = is_crowded and lazy().possible_sources(claim_request, tasks, count)
  return sources and lazy().look_up_sources(sources) or call('ZRANGE', BUSY_SOURCES, '0', '-1', 'WITHSCORES')
end
