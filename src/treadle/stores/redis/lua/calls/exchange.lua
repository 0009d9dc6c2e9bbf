#!lua flags=allow-oom
-- include: base record keys lanes retention heap haul holders ( jobs indexes gates transitions limits detours ) claim settle
-- The tasks of each demand are in ARGV from 3 on, where a long list costs no parsing.

-- The receipt of the holder's last exchange. It has the highest number that asked for jobs, even if it got none:
-- a delayed copy of that exchange would claim jobs that nobody is waiting to hear of.
local receipt_key = PREFIX .. 'exchanged:' .. request.holder
local receipt, asked, origin, overruled = call('GET', receipt_key), 0, nil, nil
if receipt then asked, origin, overruled = cmsgpack.unpack(receipt) end
if origin ~= request.origin then overruled = settle(request.outcomes) end

local function next_time()
  local due, opens = lowest_score(DUE), lowest_score(OPENING)
  return due and opens and math.min(due, opens) or due or opens or false
end

local timed, behind, short = any_exists(DUE, OPENING, REOPENING), false, false
if timed and ((next_time() or now + 1) <= now or any_exists(REOPENING)) then behind = detours().catch_up() end
if detoured then detoured.send_scouts() end

if request.number <= math.max(asked, tonumber(call('HGET', NUMBERS, request.holder)) or 0) then
  detours().claim_again()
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
if detoured then detoured.flush_gates() end
flush_lanes()
commit()

local next_at = false
if short and (behind or spent >= EFFORT) then
  next_at = now
elseif short and (timed or limited) then
  next_at = next_time()
end
return {now, claims, overruled, next_at, call('EXISTS', MARKED)}
