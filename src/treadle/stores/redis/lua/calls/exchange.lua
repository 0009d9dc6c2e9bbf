#!lua flags=allow-oom
-- include: base record jobs keys lanes gates transitions heap limits claim settle holders
-- The tasks of each demand are in ARGV from 3 on, where a long list costs no parsing.

local PROMOTIONS, OPENINGS = 1000, 200

local function promote()
  local ids = scored_up_to(DUE, now, PROMOTIONS)
  for at = 1, #ids do ids[at] = id_of(ids[at]) end
  local signalled = signal -- every worker already knew when these were due
  for at, record in ipairs(fetch(JOBS, ids)) do
    local job = decode(ids[at], record)
    release(job)
    admit(job, READY)
    save(job)
  end
  signal = signalled
end

local function claim_again()
  local jobs = held_jobs(request.holder)
  table.sort(jobs, precedes)
  for _, job in ipairs(jobs) do
    if job.token == request.token then
      add_claim(job.id, lane_of(job.lane), job.args, job.spec, job.attempt, job.errors, job.enqueued_at, job.run_at)
    end
  end
end

-- The receipt of the holder's last exchange. It has the highest number that asked for jobs, even if it got none:
-- a delayed copy of that exchange would claim jobs that nobody is waiting to hear of.
local receipt_key = PREFIX .. 'exchanged:' .. request.holder
local receipt, asked, origin, overruled = call('GET', receipt_key), 0, nil, nil
if receipt then asked, origin, overruled = cmsgpack.unpack(receipt) end
if origin ~= request.origin then overruled = settle(request.outcomes) end

local timed, behind, short = any_exists(DUE, OPENING, REOPENING), false, false
if timed then
  promote()
  behind = wake_due(OPENINGS)
end
send_scouts()

if request.number <= math.max(asked, tonumber(call('HGET', NUMBERS, request.holder)) or 0) then
  claim_again()
  local wanted = 0
  for _, demand in ipairs(request.demands) do wanted = wanted + demand.limit end
  short = claimed < wanted
  behind = behind or claimed == 0
else
  for at, demand in ipairs(request.demands) do
    short = not meet(demand, ARGV[2 + at]) or short
    asked = request.number
  end
  if claimed > 0 then call('HSET', NUMBERS, request.holder, digits(request.number)) end
end
if claimed > 0 then renew() end
call('SET', receipt_key, cmsgpack.pack(asked, request.origin, overruled), 'PX', RECEIPT_MS)
flush()

local next_at = false
if short and (behind or spent >= EFFORT) then
  next_at = now
elseif short and (timed or limited) then
  local due, opens = lowest_score(DUE), lowest_score(OPENING)
  next_at = due and opens and math.min(due, opens) or due or opens or false
end
return {now, claims, overruled, next_at, call('EXISTS', MARKED)}
