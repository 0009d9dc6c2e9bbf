#!lua flags=no-writes
-- include: base record keys lanes

local SAMPLE = 100

local function ready_since(name)
  local ids, seqs, since, earliest = {}, {}, {}, false
  for _, key in ipairs({PREFIX .. PLAIN .. name, listed_key(name, READY)}) do
    for _, id in ipairs(call('ZRANGE', key, '0', digits(SAMPLE - 1))) do table.insert(ids, id) end
  end
  for at, record in ipairs(fetch(JOBS, ids)) do
    local _, _, _, _, _, seq, _, enqueued_at, run_at = unpack_from(RECORD, record)
    seqs[at], since[seq] = seq, math.max(enqueued_at, run_at)
  end
  if #seqs > SAMPLE then table.sort(seqs) end
  for at = 1, math.min(#seqs, SAMPLE) do earliest = math.min(earliest or math.huge, since[seqs[at]]) end
  return earliest
end

-- As text, since a sum can outgrow the 64 bits of an integer reply.
local function sums_text(...)
  return string.format('%.0f %.0f %.0f %.0f %.0f', ...)
end

local function read_lanes()
  local found, totals = {}, call('HGETALL', TOTALS)
  for at = 1, #totals, 2 do
    local name, counts = totals[at], {}
    for state = WAITING, CANCELLED do
      counts[state] = call('ZCARD', listed_key(name, state))
    end
    counts[RUNNING] = tonumber(call('HGET', RUNS, name)) or 0
    counts[READY] = counts[READY] + call('ZCARD', PREFIX .. PLAIN .. name)
    local lane, sums = lane_of(name), sums_text(unpack_from(SUMS, totals[at + 1]))
    table.insert(found, {lane.queue, lane.task, counts, sums, counts[READY] > 0 and ready_since(name)})
  end
  return found
end

local function read_pulses()
  local steps, found = {}, {}
  local after = '(' .. digits(math.floor((now - request.span) / SECOND))
  for _, second in ipairs(call('ZRANGE', PULSES, after, '+inf', 'BYSCORE')) do
    local first, pulse = second - second % request.seconds, call('HGETALL', PREFIX .. 'pulse:' .. second)
    steps[first] = steps[first] or {}
    for at = 1, #pulse, 2 do
      local sums, more = steps[first][pulse[at]] or {0, 0, 0, 0, 0}, {unpack_from(SUMS, pulse[at + 1])}
      for field = 1, #sums do sums[field] = sums[field] + more[field] end
      steps[first][pulse[at]] = sums
    end
  end
  for first, queues in pairs(steps) do
    for queue, sums in pairs(queues) do table.insert(found, {first * SECOND, queue, sums_text(unpack(sums))}) end
  end
  return found
end

return {now, read_lanes(), request.span > 0 and read_pulses() or {}, call('EXISTS', MARKED)}
