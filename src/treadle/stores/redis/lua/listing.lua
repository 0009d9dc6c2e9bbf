-- Listing jobs by seq. No index has every job, so this merges the indexes of each lane and state.
--
-- A `direction` is 1 to go up by seq, and -1 to go down. A job's position is its seq times that, so it always rises.
--
-- import base: PREFIX, call, digits
-- import heap: heap_pop, heap_push
-- import jobs: held_jobs
-- import keys: LEASES, UNRANKED, state_key
-- import lanes: running_count
-- export: next_listed, open_listing

-- Puts a cursor in the heap, standing at `entries[at]`, unless it has run out. `entries` is a flat list of ids and
-- seqs, in the listing's order. The cursor's `seq` is a position.
local function push_cursor(listing, cursor, entries, at)
  if not entries[at] then return end
  cursor.entries, cursor.at, cursor.seq = entries, at, listing.direction * entries[at + 1]
  heap_push(listing.heap, cursor)
end

-- Adds a cursor on the `size` jobs of an index that follow the seq `past`. It has a `key` if more may follow.
local function read_index(listing, key, past, size)
  local from, entries = past and '(' .. digits(past), nil
  if listing.direction == 1 then
    entries = call('ZRANGE', key, from or '-inf', '+inf', 'BYSCORE', 'LIMIT', '0', digits(size), 'WITHSCORES')
  else
    entries = call('ZRANGE', key, from or '+inf', '-inf', 'BYSCORE', 'REV', 'LIMIT', '0', digits(size), 'WITHSCORES')
  end
  push_cursor(listing, {priority = 0, key = #entries == size * 2 and key, size = size}, entries, 1)
end

-- Adds a cursor on the running jobs of a set of lanes. They have no index, so it reads every lease owner's jobs.
local function read_running(listing, lane_names, past)
  local direction, positions, ids, entries = listing.direction, {}, {}, {}
  for _, owner in ipairs(call('ZRANGE', LEASES, '0', '-1')) do
    for _, job in ipairs(held_jobs(owner)) do
      local position = direction * job.seq
      listing.cost = listing.cost + 1
      if lane_names[job.lane] and (not past or position > direction * past) then
        positions[#positions + 1], ids[position] = position, job.id
      end
    end
  end
  table.sort(positions)
  for _, position in ipairs(positions) do
    table.insert(entries, ids[position])
    table.insert(entries, direction * position)
  end
  push_cursor(listing, {priority = 0}, entries, 1)
end

-- Starts a listing of the jobs of these lanes and states that follow the seq `past`, or of all if that is nil.
-- Its `cost` is how many lanes and running jobs it had to read.
local function open_listing(lane_names, states, direction, past)
  local listing, running = {direction = direction, heap = {}, cost = #lane_names}, {}
  for _, name in ipairs(lane_names) do
    for _, state in ipairs(states) do
      if state ~= ${RUNNING} then read_index(listing, state_key(name, state), past, 1) end
      if state == ${RUNNING} and running_count(name) > 0 then running[name] = true end
      if state == ${READY} then read_index(listing, PREFIX .. UNRANKED .. name, past, 1) end
    end
  end
  if next(running) then read_running(listing, running, past) end
  return listing
end

-- Returns the id and the seq of a listing's next job, or nil at its end.
local function next_listed(listing)
  local cursor = heap_pop(listing.heap)
  if not cursor then return nil end
  local id, seq = cursor.entries[cursor.at], listing.direction * cursor.seq
  if cursor.entries[cursor.at + 2] then
    push_cursor(listing, cursor, cursor.entries, cursor.at + 2)
  elseif cursor.key then
    read_index(listing, cursor.key, seq, cursor.size * 2)
  end
  return id, seq
end
