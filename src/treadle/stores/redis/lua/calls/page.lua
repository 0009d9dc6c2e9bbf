#!lua flags=no-writes
-- include: base record keys lanes jobs heap holders rows

local MOST_JOBS, MOST_BYTES = 1000, 4 * 1024 * 1024

local before, heap = given(request.before) or math.huge, {}

-- A cursor's `entries` are ids and seqs, highest first. The heap gives the lowest first, so its `seq` is negated.
local function queue_up(cursor, entries, at)
  if not entries[at] then return end
  cursor.entries, cursor.at, cursor.seq = entries, at, -entries[at + 1]
  push(heap, cursor)
end

local function read(key, below, size)
  local from = below == math.huge and '+inf' or '(' .. digits(below)
  local entries = call('ZRANGE', key, from, '-inf', 'BYSCORE', 'REV', 'LIMIT', '0', digits(size), 'WITHSCORES')
  if entries[1] then queue_up({priority = 0, key = #entries == size * 2 and key, size = size}, entries, 1) end
end

local function read_running(names)
  local seqs, ids, entries = {}, {}, {}
  for _, holder in ipairs(call('ZRANGE', LEASES, '0', '-1')) do
    for _, job in ipairs(held_jobs(holder)) do
      if names[job.lane] and job.seq < before then seqs[#seqs + 1], ids[job.seq] = job.seq, job.id end
    end
  end
  table.sort(seqs)
  for at = #seqs, 1, -1 do
    table.insert(entries, ids[seqs[at]])
    table.insert(entries, seqs[at])
  end
  queue_up({priority = 0}, entries, 1)
end

local running = {} -- the lanes whose running jobs are wanted
for _, name in ipairs(call('HKEYS', TOTALS)) do
  local lane = lane_of(name)
  if (given(request.task) or lane.task) == lane.task and (given(request.queue) or lane.queue) == lane.queue then
    for _, state in ipairs(request.states) do
      if state ~= RUNNING then read(listed_key(name, state), before, 1) end
      if state == RUNNING and call('HEXISTS', RUNS, name) == 1 then running[name] = true end
      if state == READY then read(PREFIX .. PLAIN .. name, before, 1) end
    end
  end
end
if next(running) then read_running(running) end

local found, bytes = {}, 0
while heap[1] and #found < math.min(request.limit, MOST_JOBS) and bytes < MOST_BYTES do
  local cursor = pop(heap)
  local fields = row(load_job(cursor.entries[cursor.at]), request.payloads)
  table.insert(found, fields)
  for _, field in ipairs(fields) do
    if type(field) == 'string' then bytes = bytes + #field end
  end
  if cursor.entries[cursor.at + 2] then
    queue_up(cursor, cursor.entries, cursor.at + 2)
  elseif cursor.key then
    read(cursor.key, -cursor.seq, cursor.size * 2)
  end
end
return found
