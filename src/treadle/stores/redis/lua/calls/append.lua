#!lua
-- include: base record keys
-- The common enqueue: distinct plain jobs of one plan, due now. It is apart from `enqueue` because defining that
-- script's functions takes longer than storing a job. If an id is taken it writes nothing, and leaves it to `enqueue`.

local origin, total, plan = unpack(request)
local ids, args, from = {}, {}, 1
for at = 1, total do ids[at], args[at], from = unpack_from('ss', ARGV[3], from) end
for _, record in ipairs(fetch(JOBS, ids)) do
  if record then return false end
end

local lane, source = plan.lane, PREFIX .. PLAIN .. plan.lane
local before = redis_call('INCRBY', PREFIX .. 'seq', digits(total)) - total
for at, id in ipairs(ids) do
  defer('HSET', JOBS, id, pack(
    RECORD, READY, 0, 1, 0, 0, before + at, origin, now, now, NEVER, NEVER,
    '', lane, plan.keep, plan.spec, place(ARGS, id, args[at]), ABSENT
  ))
  defer('ZADD', source, digits(before + at), id)
end
if redis_call('ZADD', BUSY, 'NX', digits(before + 1), PLAIN .. lane) == 1 then
  redis_call('HSETNX', TOTALS, lane, pack(SUMS, 0, 0, 0, 0, 0))
end
redis_call('HINCRBY', SIZES, string.match(lane, '^[^\31]*'), digits(total))
signal = true
commit()
return {'stored'}
