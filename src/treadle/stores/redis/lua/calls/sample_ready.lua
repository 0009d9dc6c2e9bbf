#!lua flags=no-writes
-- `SamplingStore.sample_ready`: returns each job's id, with how many jobs are in its line after it.
--
-- import base: PREFIX, SEP, call, digits, fetch, request
-- import jobs: decode_job, id_of
-- import keys: JOBS, RANKED, UNRANKED, line_key, state_key

local lane_name = request.queue .. SEP .. request.task
local ids = call('ZRANGE', PREFIX .. UNRANKED .. lane_name, '0', digits(request.limit - 1))
if #ids < request.limit then
  for _, ref in ipairs(call('ZRANGE', PREFIX .. RANKED .. lane_name, '0', digits(request.limit - #ids - 1))) do
    table.insert(ids, id_of(ref))
  end
end
local last = digits(math.min(request.limit, ${READY_SAMPLE}) - 1)
for _, id in ipairs(call('ZRANGE', state_key(lane_name, ${READY}), '0', last)) do table.insert(ids, id) end

local found = {}
for at, packed in ipairs(fetch(JOBS, ids)) do
  local line = decode_job(ids[at], packed).line
  found[at] = {ids[at], line and call('ZREVRANK', line_key(line), ids[at]) or 0}
end
return found
