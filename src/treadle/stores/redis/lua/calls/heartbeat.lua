#!lua flags=allow-oom
-- include: base record keys jobs holders

renew()
if request.about == NULL then
  call('HDEL', WORKERS, request.holder)
else
  call('HSET', WORKERS, request.holder, pack('<d', now) .. request.about)
end
for _, each in ipairs(request.progress) do
  local job = load_job(each[1])
  if job and job.state == RUNNING and job.token == each[2] then
    job.progress = each[3]
    store(job)
  end
end
local held = held_jobs(request.holder)
for at, job in ipairs(held) do held[at] = {job.id, job.token, job.request or false} end
commit()
return held
