-- Choosing the jobs that start.

local WINDOW = 500 -- candidates in one read
local FEW_SOURCES = 16

-- A cursor reads one source. No job that it has yet to give comes before its `priority` and `seq`.
local function open_cursor(queue, source, lane, priority, seq)
  local old = queue.cursors[source]
  if old then
    old.closed = true
    if precedes(old, {priority = priority, seq = seq}) then priority, seq = old.priority, old.seq end
  end
  local cursor = {source = source, lane = lane, priority = priority, seq = seq}
  if old then cursor.size = 2 end
  queue.cursors[source] = cursor
  push(queue.heap, cursor)
end

-- Every job that the cursor gave has left the source, so each read is from the front.
local function refill(cursor, share)
  local size = math.min(cursor.size or share, WINDOW)
  local ids = call('ZRANGE', PREFIX .. cursor.source, '0', digits(size - 1))
  cursor.plain = cursor.source == PLAIN .. cursor.lane
  if not cursor.plain then
    for at = 1, #ids do ids[at] = detours().id_of(ids[at]) end
  end
  cursor.ids, cursor.records, cursor.at, cursor.is_all = ids, fetch(JOBS, ids), 1, #ids < size
  cursor.size = size * 2
end

-- Works through what the cursor has read, for as long as it is first. False if it has no more to give.
local function advance(queue, cursor, goal)
  local lane, ids, records, rival = lane_of(cursor.lane), cursor.ids, cursor.records, queue.heap[1]
  local free = cursor.plain and not (limited and detours().rules_of(lane)[1])
  local source, held, token = PREFIX .. cursor.source, held_key(request.holder), request.token
  changed_sources[cursor.source] = true
  for at = cursor.at, #ids do
    local id, record = ids[at], records[at]
    local _, _, version, attempt, priority, seq, origin, enqueued_at, run_at, _, _, _, name, keep, spec, args, result,
      rest = unpack_from(RECORD, record)
    cursor.at, cursor.priority, cursor.seq = at, priority, seq
    if claimed >= goal or spent >= EFFORT or (rival and precedes(rival, cursor)) then return true end
    if free and rest > #record then -- `start_or_park` would only move and count it
      defer('ZREM', source, id)
      defer('SADD', held, id)
      defer('HSET', JOBS, id, pack(
        RECORD, RUNNING, 0, version + 1, attempt + 1, priority, seq, origin, enqueued_at, run_at, now, NEVER,
        token, name, keep, spec, args, result
      ))
      count_start(lane, enqueued_at, run_at)
      add_claim(id, lane, args, spec, attempt + 1, nil, enqueued_at, run_at)
    else
      for _, scout in ipairs(detours().start_or_park(id, record)) do
        open_cursor(queue, detours().source_of(scout), name, scout.priority, scout.seq)
      end
      if cursor.closed then return false end
      rival = queue.heap[1]
    end
  end
  cursor.ids = nil
  return not cursor.is_all
end

-- Claims `count` jobs from one queue. False if it came short.
local function take(queue, count)
  local goal, heap = claimed + count, queue.heap
  while claimed < goal and spent < EFFORT and heap[1] do
    local cursor = pop(heap)
    if not cursor.closed then
      if not cursor.ids then refill(cursor, math.ceil((goal - claimed) / (#heap + 1))) end
      if advance(queue, cursor, goal) then
        push(heap, cursor)
      elseif not cursor.closed then
        queue.cursors[cursor.source] = nil
      end
    end
  end
  return claimed == goal
end

-- Lua's own `<` follows the server's locale.
local function by_name(a, b)
  for at = 1, math.min(#a.name, #b.name) do
    local x, y = string.byte(a.name, at), string.byte(b.name, at)
    if x ~= y then return x < y end
  end
  return #a.name < #b.name
end

-- `names` has SEP around each name. Searching it is cheaper than making a set, unless there are many searches.
local function matcher(names, searches)
  if searches <= 16 then
    return function(name) return string.find(names, SEP .. name .. SEP, 1, true) end
  end
  local set = {}
  for name in string.gmatch(names, '[^\31]+') do set[name] = true end
  return function(name) return set[name] end
end

-- Busy sources and their scores, end to end. Those of other tasks may be left out.
local function busy_sources(tasks)
  flush_sources()
  local busy = call('ZRANGE', BUSY, '0', digits(FEW_SOURCES), 'WITHSCORES')
  return #busy > 2 * FEW_SOURCES and detours().sources_among_many(tasks) or busy
end

local function queues_with_work(demand, tasks)
  local busy, queues, named = busy_sources(tasks), {}, {}
  local wants_task = matcher(tasks, #busy / 2)
  for at = 1, #busy, 2 do
    local kind, lane, name, task = string.match(busy[at], '^(%a+:)(([^\31]*)\31(.*))')
    if wants_task(task) then
      if named[name] == nil then
        local wanted = demand.queues == NULL or string.find(demand.queues, SEP .. name .. SEP, 1, true)
        named[name] = wanted and call('HEXISTS', PAUSED, name) == 0 and {name = name, heap = {}, cursors = {}} or false
        if named[name] then table.insert(queues, named[name]) end
      end
      if named[name] then
        local score, plain = tonumber(busy[at + 1]), kind == PLAIN
        open_cursor(named[name], busy[at], lane, plain and 0 or score, plain and score or 0)
      end
    end
  end
  table.sort(queues, by_name)
  return queues
end

-- The queues that are not dry, starting after the first `skip`.
local function rotated(queues, skip)
  local turned = {}
  for at = 1, #queues do
    local queue = queues[(at - 1 + skip) % #queues + 1]
    if not queue.dry then table.insert(turned, queue) end
  end
  return turned
end

-- Shares the demand among its queues. False if it came short.
local function meet(demand, tasks)
  if demand.limit <= 0 then return true end
  local queues, goal = rotated(queues_with_work(demand, tasks), demand.turn), claimed + demand.limit
  while queues[1] and claimed < goal do
    local share, extra = math.floor((goal - claimed) / #queues), (goal - claimed) % #queues
    for at, queue in ipairs(queues) do queue.dry = not take(queue, share + (at <= extra and 1 or 0)) end
    queues = rotated(queues, extra)
  end
  return claimed >= goal
end
