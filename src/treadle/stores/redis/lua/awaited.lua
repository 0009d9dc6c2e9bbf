-- The marks that waiters put on jobs, so that those jobs' ends are published. Marks go by the server's own clock.
--
-- import base: CHUNK, PREFIX, SEP, call
-- import keys: AWAITED
-- export: drop_old_marks, notify_waiters

-- Deletes the marks that have ended, and returns the time in seconds.
local function drop_old_marks()
  local seconds = redis.call('TIME')[1]
  call('ZREMRANGEBYSCORE', AWAITED, '-inf', seconds)
  return tonumber(seconds)
end

-- Publishes those of the ids that are marked, and spends their marks.
local function notify_waiters(ids)
  if #ids == 0 or call('EXISTS', AWAITED) == 0 then return end
  drop_old_marks()
  for first = 1, #ids, CHUNK do
    local marked = {}
    for at, score in ipairs(call('ZMSCORE', AWAITED, unpack(ids, first, math.min(#ids, first + CHUNK - 1)))) do
      if score then marked[#marked + 1] = ids[first + at - 1] end
    end
    if #marked > 0 then
      call('ZREM', AWAITED, unpack(marked))
      redis.pcall('SPUBLISH', PREFIX .. '${ENDS_CHANNEL}', table.concat(marked, SEP)) -- an ACL may forbid the channel
    end
  end
end
