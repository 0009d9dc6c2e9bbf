-- Choosing the jobs that start. Read from `fill_request`, at the end.
--
-- A claim request is shared among the queues that have work for it. A queue's jobs lie in several sources (see
-- keys.lua), so each source gets a cursor, and the cursors are merged by priority, rank and seq. Those on unranked
-- sources start in order, in the queue's list `sorted` from its position `at`. All others are in its `heap`.
--
-- import base: NULL, PREFIX, SEP, call, defer, digits, fetch, now, pack, request, unpack_from
-- import busy_sources: busy_sources, name_matcher
-- import claimed: add_claim, claimed
-- import heap: heap_pop, heap_push, precedes
-- import indexes: changed_sources, source_of
-- import jobs: JOB_LAYOUT, NEVER, ORDER_LAYOUT, WHOLE_LAYOUT, split_refs
-- import keys: JOBS, PAUSED, UNRANKED
-- import lanes: lane_of
-- import limits: has_rules
-- import loader: lazy, lazy_was_used
-- import start: can_wait, start_extras, start_or_park
-- export: fill_request

local MAX_READ = 500 -- jobs in one read of a source

-- Returns a new cursor on one of a queue's sources. A cursor's `priority`, `rank` and `seq` are a lower bound: no job
-- that it has yet to give comes before them. Its `read` has the jobs that it has read, until it has given them all.
local function new_cursor(queue, source, lane_name, is_unranked, priority, seq, rank)
  local cursor = {
    source = source, lane = lane_name, is_unranked = is_unranked, priority = priority, seq = seq, rank = rank,
    read = false, read_size = false,
  }
  queue.cursors[source] = cursor
  return cursor
end

-- Adds cursors on the sources that `queues_with_work` put off.
local function open_later_sources(queue)
  local later, sorted = queue.later, queue.sorted
  queue.later, later.closed = nil, true
  for _, at in ipairs(later) do
    local source, seq = later.busy[at], tonumber(later.busy[at + 1])
    local lane_name, task = string.match(source, '^%a+:([^${SEP}]*${SEP}(.*))')
    if later.wants_task(task) then sorted[#sorted + 1] = new_cursor(queue, source, lane_name, true, 0, seq) end
  end
end

-- Returns the cursor that comes first in a queue, if it has any left.
local function first_cursor(queue)
  local unread, other = queue.sorted[queue.at], queue.heap[1]
  return unread and not (other and precedes(other, unread)) and unread or other
end

-- Has a queue's cursors find a job that has just entered its source.
local function follow_woken_job(queue, job)
  local source = source_of(job)
  if queue.later and not queue.cursors[source] then open_later_sources(queue) end
  local old = queue.cursors[source]
  local read = old and old.read
  if read and read.last and precedes(read.last, job) then -- a later read of the old cursor will find the job
    read.is_last = false
    return
  end
  local first = old and precedes(old, job) and old or job
  local is_unranked = job.priority == 0 and not job.rank
  local cursor = new_cursor(queue, source, job.lane, is_unranked, first.priority, first.seq, first.rank)
  heap_push(queue.heap, cursor)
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
    local priority, seq = unpack_from(ORDER_LAYOUT, packed_jobs[#ids])
    last = {priority = priority, seq = seq, rank = ranks and ranks[#ids] or nil}
  end
  cursor.read = {
    key = key, ids = ids, ranks = ranks, packed_jobs = packed_jobs, at = 1, last = last, is_last = #ids < size,
  }
  cursor.read_size = size * 2
end

-- Takes out of a source the jobs at these positions of a read, which the fast path has started.
local function remove_started(read, first, last)
  if first > last then return end
  if lazy_was_used then return call('ZREM', read.key, unpack(read.ids, first, last)) end
  redis.call('ZREMRANGEBYRANK', read.key, '0', digits(last - first)) -- only the fast path has changed the source
end

-- Starts or parks the jobs that a cursor has read, until `goal` jobs are claimed or another cursor's job comes first.
-- Returns true if the cursor may have more to give.
local function claim_from_cursor(queue, cursor, goal)
  local lane, read, source, next_cursor = lane_of(cursor.lane), cursor.read, cursor.source, first_cursor(queue)
  local ids, ranks, packed_jobs = read.ids, read.ranks, read.packed_jobs
  local is_plain_source = cursor.is_unranked and not has_rules(lane)
  local token, is_ahead = request.token, claimed.unfit_tasks ~= nil
  local is_unfit = is_ahead and (has_rules(lane) or string.find(claimed.unfit_tasks, SEP .. lane.task .. SEP, 1, true))
  local first = read.at -- of the jobs that the fast path has started, and that are still in the source
  for at = first, #ids do
    local id, packed = ids[at], packed_jobs[at]
    local is_done = claimed.count >= goal or claimed.work_budget <= 0
    if is_done or next_cursor or not is_plain_source then
      local priority, seq = unpack_from(ORDER_LAYOUT, packed)
      read.at, cursor.priority, cursor.seq, cursor.rank = at, priority, seq, ranks and ranks[at] or nil
      if is_done or (next_cursor and precedes(next_cursor, cursor)) then
        if is_plain_source and changed_sources[source] ~= true then changed_sources[source] = seq end
        remove_started(read, first, at - 1)
        return true
      end
    end
    if is_ahead and (is_unfit or not lazy().can_wait(id, packed)) then
      claimed.work_budget = 0 -- which ends the request in the other queues too
      changed_sources[source] = true
      remove_started(read, first, at - 1)
      return false
    end
    local extras
    if is_plain_source then
      local _, _, version, attempt, priority, seq, origin, enqueued_at, run_at, _, _, _, lane_name, keep, spec, args,
        result, extras_at = unpack_from(JOB_LAYOUT, packed)
      extras = extras_at > #packed and '' or lazy().start_extras(id, packed, extras_at)
      if extras then -- the fast path: all that `start_or_park` would do for this job
        defer('HSET', JOBS, id, pack(
          WHOLE_LAYOUT, ${RUNNING}, 0, version + 1, attempt + 1, priority, seq, origin, enqueued_at, run_at, now, NEVER,
          token, lane_name, keep, spec, args, result, extras
        ))
        add_claim(id, lane, args, spec, attempt + 1, false, enqueued_at, run_at)
      else
        cursor.priority, cursor.seq = priority, seq
        remove_started(read, first, at - 1)
      end
    end
    if not extras then
      local woken = lazy().start_or_park(id, packed)
      for index = 1, #woken do lazy().follow_woken_job(queue, woken[index]) end
      if cursor.closed or lane.is_held then return false end
      next_cursor, first = first_cursor(queue), at + 1
    end
  end
  remove_started(read, first, #ids)
  cursor.read, changed_sources[source] = false, true
  return not read.is_last
end

-- Claims up to `count` jobs from one queue. Returns true if it got them all.
local function claim_from_queue(queue, count)
  local goal, heap = claimed.count + count, queue.heap
  while claimed.count < goal and claimed.work_budget > 0 do
    local cursor = first_cursor(queue)
    if not cursor then break end
    if cursor == heap[1] then heap_pop(heap) else queue.at = queue.at + 1 end
    if cursor == queue.later then
      open_later_sources(queue)
    elseif not cursor.closed then
      local cursor_count = #queue.sorted - queue.at + 1 + #heap + 1
      if not cursor.read then read_source(cursor, math.ceil((goal - claimed.count) / cursor_count)) end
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

-- Returns the unpaused queues that have jobs for a claim request, sorted by name, with cursors on their sources.
--
-- Unranked sources come by seq, so a request seldom reaches more of a queue's than its limit. The positions of the rest
-- go in the queue's `later`, which stands for them among the cursors.
local function queues_with_work(claim_request, tasks)
  local busy, queues, queue_named = busy_sources(claim_request, tasks), {}, {}
  local wants_task, later = name_matcher(tasks, #busy / 2), nil
  for at = 1, #busy, 2 do
    local source, score = busy[at], busy[at + 1]
    if later and string.find(source, later.start, 1, true) == 1 then
      later[#later + 1] = at
    else
      local kind, lane_name, name, task = string.match(source, '^(%a+:)(([^${SEP}]*)${SEP}(.*))')
      local queue = wants_task(task) and queue_named[name]
      if queue == nil then
        local wanted = claim_request.queues == NULL or string.find(claim_request.queues, SEP .. name .. SEP, 1, true)
        queue = wanted and call('HEXISTS', PAUSED, name) == 0
          and {name = name, sorted = {}, at = 1, heap = {}, cursors = {}} or false
        queue_named[name] = queue
        if queue then table.insert(queues, queue) end
      end
      if queue and kind ~= UNRANKED then
        heap_push(queue.heap, new_cursor(queue, source, lane_name, false, tonumber(score), 0))
      elseif queue and #queue.sorted < claim_request.limit then
        queue.sorted[#queue.sorted + 1] = new_cursor(queue, source, lane_name, true, 0, tonumber(score)) -- its seq
      elseif queue then
        if not queue.later then
          queue.later = {
            priority = 0, seq = tonumber(score), start = kind .. name .. SEP, busy = busy, wants_task = wants_task,
          }
          table.insert(queue.sorted, queue.later)
        end
        later = queue.later
        later[#later + 1] = at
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
  claimed.unfit_tasks = claim_request.unfit_tasks
  while #queues > 0 and claimed.count < goal do
    local share, extra = math.floor((goal - claimed.count) / #queues), (goal - claimed.count) % #queues
    for at, queue in ipairs(queues) do
      queue.is_exhausted = not claim_from_queue(queue, share + (at <= extra and 1 or 0))
    end
    queues = rotated(queues, extra)
  end
  return claimed.count >= goal
end
