#!lua flags=allow-oom
-- `EndSubscription.mark`. It passes over a job that is gone or finished, whose mark nothing would spend.
--
-- import awaited: drop_old_marks
-- import base: call, request
-- import jobs: load_job
-- import keys: AWAITED

local ends_at = drop_old_marks() + math.ceil(request.seconds) + 1
for _, id in ipairs(request.ids) do
  local job = load_job(id)
  if job and job.state < ${FIRST_FINISHED} then call('ZADD', AWAITED, 'GT', ends_at, id) end
end
return 1
