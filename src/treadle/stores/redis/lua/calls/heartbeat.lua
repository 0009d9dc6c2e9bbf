#!lua flags=allow-oom
-- `Store.heartbeat`: renews a lease, writes progress, and returns the fields of each `HeldJob`.
--
-- import base: NULL, call, commit, now, pack, request, sealed_for
-- import jobs: held_jobs, load_job, write_job
-- import keys: LEASES, WORKERS
-- import seal: seal_refusal

if sealed_for == 'writes' then return seal_refusal() end
call('ZADD', LEASES, now + request.lease, request.owner)
if request.about == NULL then
  call('HDEL', WORKERS, request.owner)
else
  call('HSET', WORKERS, request.owner, pack('<d', now) .. request.about)
end
for _, report in ipairs(request.progress) do
  local job = load_job(report.id)
  if job and (job.state == ${RUNNING} or job.state == ${COMPLETED}) and job.token == report.token then
    job.progress = report.progress
    write_job(job)
  end
end
local held = held_jobs(request.owner)
for at, job in ipairs(held) do held[at] = {job.id, job.token, job.request or false} end
commit()
return held
