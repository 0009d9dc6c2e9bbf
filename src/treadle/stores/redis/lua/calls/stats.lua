#!lua flags=no-writes
-- `Store.stats`: returns the fields of a `Snapshot`.
--
-- import base: PREFIX, call, digits, fetch, now, request, unpack_from
-- import jobs: JOB_LAYOUT
-- import keys: BUCKETS, FOLLOWUPS, JOBS, TOTALS, UNRANKED, bucket_key, state_key
-- import lanes: TOTALS_LAYOUT, lane_of, running_count

-- Returns a lane's `ready_since`: the earliest time that one of its first ready jobs became due.
local function ready_since(lane_name)
  local ids, seqs, since, earliest = {}, {}, {}, false
  for _, key in ipairs({PREFIX .. UNRANKED .. lane_name, state_key(lane_name, ${READY})}) do
    for _, id in ipairs(call('ZRANGE', key, '0', digits(${READY_SAMPLE} - 1))) do table.insert(ids, id) end
  end
  for at, packed in ipairs(fetch(JOBS, ids)) do
    local _, _, _, _, _, seq, _, enqueued_at, run_at = unpack_from(JOB_LAYOUT, packed)
    seqs[at], since[seq] = seq, math.max(enqueued_at, run_at)
  end
  if #seqs > ${READY_SAMPLE} then table.sort(seqs) end
  for at = 1, math.min(#seqs, ${READY_SAMPLE}) do earliest = math.min(earliest or math.huge, since[seqs[at]]) end
  return earliest
end

-- Returns the fields of `Totals` as text, since a sum can outgrow the 64 bits of an integer reply.
local function totals_text(...)
  return string.format('%.0f %.0f %.0f %.0f %.0f', ...)
end

-- Returns the fields of each `Lane`, with its counts as a list by state.
local function read_lanes()
  local found, stored = {}, call('HGETALL', TOTALS)
  for at = 1, #stored, 2 do
    local name, packed, counts = stored[at], stored[at + 1], {}
    for state = 1, ${STATE_COUNT} do counts[state] = call('ZCARD', state_key(name, state)) end
    counts[${RUNNING}] = running_count(name)
    counts[${READY}] = counts[${READY}] + call('ZCARD', PREFIX .. UNRANKED .. name)
    local lane, totals = lane_of(name), totals_text(unpack_from(TOTALS_LAYOUT, packed))
    table.insert(found, {lane.queue, lane.task, counts, totals, counts[${READY}] > 0 and ready_since(name)})
  end
  return found
end

-- Adds up the metric buckets of the span in steps. Returns the start, the queue and the totals of each.
local function read_buckets()
  local steps, found = {}, {}
  local after = '(' .. digits(math.floor((now - request.span) / ${SECOND}))
  for _, second in ipairs(call('ZRANGE', BUCKETS, after, '+inf', 'BYSCORE')) do
    local first, bucket = second - second % request.step_seconds, call('HGETALL', bucket_key(second))
    steps[first] = steps[first] or {}
    for at = 1, #bucket, 2 do
      local queue, more = bucket[at], {unpack_from(TOTALS_LAYOUT, bucket[at + 1])}
      local totals = steps[first][queue] or {0, 0, 0, 0, 0}
      for field = 1, #totals do totals[field] = totals[field] + more[field] end
      steps[first][queue] = totals
    end
  end
  for first, queues in pairs(steps) do
    for queue, totals in pairs(queues) do
      table.insert(found, {first * ${SECOND}, queue, totals_text(unpack(totals))})
    end
  end
  return found
end

return {now, read_lanes(), request.span > 0 and read_buckets() or {}, call('EXISTS', FOLLOWUPS)}
