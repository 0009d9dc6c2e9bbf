-- Choosing the jobs that start. Read from `fill_request`, at the end.
--
-- A claim request is shared among the queues that have work for it. A queue's jobs lie in several sources (see
-- keys.lua), so each source gets a cursor, and a heap of the queue's cursors gives the jobs by priority, rank and seq.
--
-- import base: CHUNK, NONE, NULL, PREFIX, SEP, call, defer, digits, fetch, now, pack, request, unpack_from
-- import heap: heap_pop, heap_push, precedes
-- import indexes: changed_sources, flush_sources, source_of
-- import jobs: JOB_LAYOUT, NEVER, id_of, rank_in
-- import keys: BUSY_SOURCES, JOBS, PAUSED, QUEUE_SIZES, RANKED, UNRANKED, held_key
-- import lanes: lane_of
-- import limits: has_limits, rules_of
-- import loader: lazy
-- import start: add_claim, claimed, count_start, start_or_park
-- export: fill_request

local MAX_READ = 500 -- jobs in one read of a source
local FEW_SOURCES = 16 -- up to this many busy sources, the simplest way to search them is the cheapest

-- Adds a cursor on a source to a queue's heap, in place of any that the source has. A cursor's `priority`, `rank` and
-- `seq` are a lower bound: no job that it has yet to give comes before them.
local function open_cursor(queue, source, lane_name, priority, seq, rank)
  local old = queue.cursors[source]
  local cursor = {source = source, lane = lane_name, priority = priority, seq = seq, rank = rank}
  if old then
    if old.last and precedes(old.last, cursor) then -- a later read of the old cursor will find the job
      old.is_last_read = false
      return
    end
    if precedes(old, cursor) then cursor.priority, cursor.seq, cursor.rank = old.priority, old.seq, old.rank end
    old.closed, cursor.read_size = true, 2 -- a woken job reopened it, and the next may soon do the same
  end
  queue.cursors[source] = cursor
  heap_push(queue.heap, cursor)
end

-- Reads a cursor's next jobs: `share` at first, then twice as many each time.
-- Every job that the cursor gave has left the source, so each read is from the front.
local function read_source(cursor, share)
  local size = math.min(cursor.read_size or share, MAX_READ)
  local ids = call('ZRANGE', PREFIX .. cursor.source, '0', digits(size - 1))
  cursor.is_unranked = cursor.source == UNRANKED .. cursor.lane
  if not cursor.is_unranked then
    cursor.ranks = {}
    for at = 1, #ids do ids[at], cursor.ranks[at] = lazy().id_of(ids[at]), lazy().rank_in(ids[at]) end
  end
  cursor.ids, cursor.packed_jobs, cursor.at, cursor.is_last_read = ids, fetch(JOBS, ids), 1, #ids < size
  cursor.read_size, cursor.last = size * 2, nil
  if has_limits and #ids > 0 then
    local _, _, _, _, priority, seq = unpack_from(JOB_LAYOUT, cursor.packed_jobs[#ids])
    cursor.last = {priority = priority, seq = seq, rank = cursor.ranks and cursor.ranks[#ids]}
  end
end

-- Starts or parks the jobs that a cursor has read, until `goal` jobs are claimed or another cursor's job comes first.
-- Returns true if the cursor may have more to give.
local function claim_from_cursor(queue, cursor, goal)
  local lane, ids, packed_jobs, next_cursor = lane_of(cursor.lane), cursor.ids, cursor.packed_jobs, queue.heap[1]
  local is_plain_source = cursor.is_unranked and not (has_limits and #lazy().rules_of(lane) > 0)
  local source_key, held, token = PREFIX .. cursor.source, held_key(request.owner), request.token
  local ranks = cursor.ranks
  changed_sources[cursor.source] = true
  for at = cursor.at, #ids do
    local id, packed = ids[at], packed_jobs[at]
    local _, _, version, attempt, priority, seq, origin, enqueued_at, run_at, _, _, _, lane_name, keep, spec, args,
      result, extras_at = unpack_from(JOB_LAYOUT, packed)
    cursor.at, cursor.priority, cursor.seq, cursor.rank = at, priority, seq, ranks and ranks[at]
    if claimed.count >= goal or claimed.work_budget <= 0 then return true end
    if next_cursor and precedes(next_cursor, cursor) then return true end
    if is_plain_source and extras_at > #packed then -- the fast path: all that `start_or_park` would do for this job
      defer('ZREM', source_key, id)
      defer('SADD', held, id)
      defer('HSET', JOBS, id, pack(
        JOB_LAYOUT, ${RUNNING}, 0, version + 1, attempt + 1, priority, seq, origin, enqueued_at, run_at, now, NEVER,
        token, lane_name, keep, spec, args, result
      ))
      count_start(lane, enqueued_at, run_at)
      add_claim(id, lane, args, spec, attempt + 1, nil, enqueued_at, run_at)
    else
      for _, woken in ipairs(lazy().start_or_park(id, packed)) do
        open_cursor(queue, lazy().source_of(woken), lane_name, woken.priority, woken.seq, woken.rank)
      end
      if cursor.closed or lane.is_held then return false end
      next_cursor = queue.heap[1]
    end
  end
  cursor.ids = nil
  return not cursor.is_last_read
end

-- Claims up to `count` jobs from one queue. Returns true if it got them all.
local function claim_from_queue(queue, count)
  local goal, heap = claimed.count + count, queue.heap
  while claimed.count < goal and claimed.work_budget > 0 and #heap > 0 do
    local cursor = heap_pop(heap)
    if not cursor.closed then
      if not cursor.ids then read_source(cursor, math.ceil((goal - claimed.count) / (#heap + 1))) end
      if claim_from_cursor(queue, cursor, goal) then
        heap_push(heap, cursor)
      elseif not cursor.closed then
        queue.cursors[cursor.source] = nil
      end
    end
  end
  return claimed.count == goal
end

-- Orders two queues by the bytes of their names. Lua's own `<` follows the server's locale.
local function by_name(a, b)
  for at = 1, math.min(#a.name, #b.name) do
    local x, y = string.byte(a.name, at), string.byte(b.name, at)
    if x ~= y then return x < y end
  end
  return #a.name < #b.name
end

-- Returns a function that says whether a name is in `names`, which is text with SEP around each name.
-- Searching the text is cheaper than making a set, unless there will be many searches.
local function name_matcher(names, searches)
  if searches <= FEW_SOURCES then
    return function(name) return string.find(names, SEP .. name .. SEP, 1, true) end
  end
  local set = {}
  for name in string.gmatch(names, '[^${SEP}]+') do set[name] = true end
  return function(name) return set[name] end
end

-- Does the work of `busy_sources` when many are busy. It reads them all, or looks up each source that the tasks could
-- have, whichever are fewer.
local function busy_sources_among_many(tasks)
  local _, separators = string.gsub(tasks, SEP, SEP)
  local possible = 2 * (separators - 1) * call('HLEN', QUEUE_SIZES)
  if possible > CHUNK or possible >= call('ZCARD', BUSY_SOURCES) then
    return call('ZRANGE', BUSY_SOURCES, '0', '-1', 'WITHSCORES')
  end
  local sources, busy = {}, {}
  for _, queue in ipairs(call('HKEYS', QUEUE_SIZES)) do
    for task in string.gmatch(tasks, '[^${SEP}]+') do
      table.insert(sources, UNRANKED .. queue .. SEP .. task)
      table.insert(sources, RANKED .. queue .. SEP .. task)
    end
  end
  for at, score in ipairs(#sources > 0 and call('ZMSCORE', BUSY_SOURCES, unpack(sources)) or NONE) do
    if score then busy[#busy + 1], busy[#busy + 2] = sources[at], score end
  end
  return busy
end

-- Returns each source that has jobs, and its score, in one flat list. Sources of other tasks may be left out.
local function busy_sources(tasks)
  flush_sources()
  local busy = call('ZRANGE', BUSY_SOURCES, '0', digits(FEW_SOURCES), 'WITHSCORES')
  return #busy > 2 * FEW_SOURCES and lazy().busy_sources_among_many(tasks) or busy
end

-- Returns the unpaused queues that have jobs for a claim request, sorted by name, with a cursor on each source.
local function queues_with_work(claim_request, tasks)
  local busy, queues, queue_named = busy_sources(tasks), {}, {}
  local wants_task = name_matcher(tasks, #busy / 2)
  for at = 1, #busy, 2 do
    local source, score = busy[at], busy[at + 1]
    local kind, lane_name, name, task = string.match(source, '^(%a+:)(([^${SEP}]*)${SEP}(.*))')
    if wants_task(task) then
      if queue_named[name] == nil then
        local wanted = claim_request.queues == NULL or string.find(claim_request.queues, SEP .. name .. SEP, 1, true)
        local queue = wanted and call('HEXISTS', PAUSED, name) == 0 and {name = name, heap = {}, cursors = {}}
        queue_named[name] = queue or false
        if queue then table.insert(queues, queue) end
      end
      if queue_named[name] then
        local priority, seq = tonumber(score), 0
        if kind == UNRANKED then priority, seq = 0, priority end -- there, a job's score is its seq
        open_cursor(queue_named[name], source, lane_name, priority, seq)
      end
    end
  end
  table.sort(queues, by_name)
  return queues
end

-- Returns the queues that are not exhausted, with the first `skip` moved to the back.
local function rotated(queues, skip)
  local turned = {}
  for at = 1, #queues do
    local queue = queues[(at - 1 + skip) % #queues + 1]
    if not queue.is_exhausted then table.insert(turned, queue) end
  end
  return turned
end

-- Claims jobs for one `ClaimRequest`, sharing its limit evenly among the queues. Returns true if it got them all.
local function fill_request(claim_request, tasks)
  if claim_request.limit <= 0 then return true end
  local queues = rotated(queues_with_work(claim_request, tasks), claim_request.turn)
  local goal = claimed.count + claim_request.limit
  while #queues > 0 and claimed.count < goal do
    local share, extra = math.floor((goal - claimed.count) / #queues), (goal - claimed.count) % #queues
    for at, queue in ipairs(queues) do
      queue.is_exhausted = not claim_from_queue(queue, share + (at <= extra and 1 or 0))
    end
    queues = rotated(queues, extra)
  end
  return claimed.count >= goal
end
