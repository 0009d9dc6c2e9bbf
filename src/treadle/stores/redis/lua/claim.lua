-- Choosing the jobs that start. Read from `fill_request`, at the end.
--
-- A claim request is shared among the queues that have work for it. A queue's jobs lie in several sources (see
-- keys.lua), so each source gets a cursor, and a heap of the queue's cursors gives the jobs by priority, rank and seq.
--
-- import base: NULL, PREFIX, SEP, call, defer, digits, fetch, now, pack, request, unpack_from
-- import busy_sources: busy_sources, name_matcher
-- import heap: heap_pop, heap_push, precedes
-- import indexes: changed_sources, held_key_for, source_of
-- import jobs: JOB_LAYOUT, NEVER, split_refs
-- import keys: JOBS, PAUSED, UNRANKED
-- import lanes: lane_of
-- import limits: has_rules
-- import loader: lazy, lazy_was_used
-- import start: add_claim, can_wait, claimed, count_start, start_extras, start_or_park
-- export: fill_request

local MAX_READ = 500 -- jobs in one read of a source

-- Adds a cursor on a source to a queue's heap. A cursor's `priority`, `rank` and `seq` are a lower bound: no job that
-- it has yet to give comes before them.
local function open_cursor(queue, source, lane_name, is_unranked, priority, seq, rank)
  local cursor = {
    source = source, lane = lane_name, is_unranked = is_unranked, priority = priority, seq = seq, rank = rank,
  }
  queue.cursors[source] = cursor
  heap_push(queue.heap, cursor)
  return cursor
end

-- Has a queue's cursors find a job that has just entered its source.
local function follow_woken_job(queue, job)
  local source = source_of(job)
  local old = queue.cursors[source]
  local read = old and old.read
  if read and read.last and precedes(read.last, job) then -- a later read of the old cursor will find the job
    read.is_last = false
    return
  end
  local first = old and precedes(old, job) and old or job
  local is_unranked = job.priority == 0 and not job.rank
  local cursor = open_cursor(queue, source, job.lane, is_unranked, first.priority, first.seq, first.rank)
  if old then old.closed, cursor.read_size = true, 2 end -- the next woken job may soon replace this cursor too
end

-- Reads a cursor's next jobs: one more than `share` at first, which tells where the cursor then stands, and twice as
-- many each time after. Every job that the cursor gave has left the source, so each read is from the front.
local function read_source(cursor, share)
  local size = math.min(cursor.read_size or share + 1, MAX_READ)
  local key = PREFIX .. cursor.source
  local ids = call('ZRANGE', key, '0', digits(size - 1))
  local ranks = not cursor.is_unranked and lazy().split_refs(ids)
  -- The fast paths write no job that is in a source, so their writes can go on waiting.
  local packed_jobs = (lazy_was_used or #ids == 0) and fetch(JOBS, ids) or redis.call('HMGET', JOBS, unpack(ids))
  local last = nil
  if #ids > 0 and has_rules(lane_of(cursor.lane)) then -- where starts often wake other jobs
    local _, _, _, _, priority, seq = unpack_from(JOB_LAYOUT, packed_jobs[#ids])
    last = {priority = priority, seq = seq, rank = ranks and ranks[#ids] or nil}
  end
  cursor.read = {
    key = key, ids = ids, ranks = ranks, packed_jobs = packed_jobs, at = 1, last = last, is_last = #ids < size,
  }
  cursor.read_size = size * 2
end

-- Starts or parks the jobs that a cursor has read, until `goal` jobs are claimed or another cursor's job comes first.
-- Returns true if the cursor may have more to give.
local function claim_from_cursor(queue, cursor, goal)
  local lane, read, source, next_cursor = lane_of(cursor.lane), cursor.read, cursor.source, queue.heap[1]
  local ids, ranks, packed_jobs, source_key = read.ids, read.ranks, read.packed_jobs, read.key
  local is_plain_source = cursor.is_unranked and not has_rules(lane)
  local token, is_ahead = request.token, claimed.is_ahead
  local held = held_key_for(token)
  for at = read.at, #ids do
    local id, packed = ids[at], packed_jobs[at]
    local _, _, version, attempt, priority, seq, origin, enqueued_at, run_at, _, _, _, lane_name, keep, spec, args,
      result, extras_at = unpack_from(JOB_LAYOUT, packed)
    local is_done = claimed.count >= goal or claimed.work_budget <= 0
    if is_done or next_cursor or not is_plain_source then
      read.at, cursor.priority, cursor.seq, cursor.rank = at, priority, seq, ranks and ranks[at] or nil
      if is_done or (next_cursor and precedes(next_cursor, cursor)) then
        if is_plain_source and changed_sources[source] ~= true then changed_sources[source] = seq end
        return true
      end
    end
    if is_ahead and (has_rules(lane) or not lazy().can_wait(id, packed, extras_at, spec, attempt)) then
      claimed.work_budget = 0 -- which ends the request in the other queues too
      changed_sources[source] = true
      return false
    end
    local extras = is_plain_source and (extras_at > #packed and '' or lazy().start_extras(id, packed, extras_at))
    if extras then -- the fast path: all that `start_or_park` would do for this job
      defer('ZREM', source_key, id)
      defer('SADD', held, id)
      defer('HSET', JOBS, id, pack(
        JOB_LAYOUT, ${RUNNING}, 0, version + 1, attempt + 1, priority, seq, origin, enqueued_at, run_at, now, NEVER,
        token, lane_name, keep, spec, args, result
      ) .. extras)
      count_start(lane, enqueued_at, run_at)
      add_claim(id, lane, args, spec, attempt + 1, nil, enqueued_at, run_at)
    else
      cursor.priority, cursor.seq = priority, seq
      local woken = lazy().start_or_park(id, packed)
      for index = 1, #woken do lazy().follow_woken_job(queue, woken[index]) end
      if cursor.closed or lane.is_held then return false end
      next_cursor = queue.heap[1]
    end
  end
  cursor.read, changed_sources[source] = nil, true
  return not read.is_last
end

-- Claims up to `count` jobs from one queue. Returns true if it got them all.
local function claim_from_queue(queue, count)
  local goal, heap = claimed.count + count, queue.heap
  while claimed.count < goal and claimed.work_budget > 0 and #heap > 0 do
    local cursor = heap_pop(heap)
    if not cursor.closed then
      if not cursor.read then read_source(cursor, math.ceil((goal - claimed.count) / (#heap + 1))) end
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

-- Returns the unpaused queues that have jobs for a claim request, sorted by name, with a cursor on each source.
local function queues_with_work(claim_request, tasks)
  local busy, queues, queue_named = busy_sources(claim_request, tasks), {}, {}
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
      local queue = queue_named[name]
      if queue and kind == UNRANKED then
        open_cursor(queue, source, lane_name, true, 0, tonumber(score)) -- there, a job's score is its seq
      elseif queue then
        open_cursor(queue, source, lane_name, false, tonumber(score), 0)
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
  claimed.is_ahead = claim_request.ahead
  while #queues > 0 and claimed.count < goal do
    local share, extra = math.floor((goal - claimed.count) / #queues), (goal - claimed.count) % #queues
    for at, queue in ipairs(queues) do
      queue.is_exhausted = not claim_from_queue(queue, share + (at <= extra and 1 or 0))
    end
    queues = rotated(queues, extra)
  end
  return claimed.count >= goal
end
