#!lua flags=allow-oom
-- `Store.exchange`: settles outcomes, makes due jobs ready, and claims.
--
-- The tasks of each claim request are in ARGV from 3 on, where a long list costs no parsing. All that plain jobs do
-- not need is reached through `lazy()`, so that an exchange of plain jobs does not define it.
--
-- import awaited: notify_waiters
-- import base: any_exists, call, commit, digits, lowest_score, now, request, sealed_for
-- import claim: fill_request
-- import claimed: claimed, hold_claims, repeat_claims
-- import gates: flush_gates, wake_parked_jobs
-- import indexes: flush_sources
-- import keys: AWAITED, DECLARED, DUE, FOLLOWUPS, LAST_CLAIMS, LEASES, LIMITS_CHANGED, OPENING_GATES, RANKS_CHANGED
-- import lanes: flush_lanes
-- import limits: has_limits, wake_opened_gates
-- import loader: lazy, lazy_was_used
-- import ranks: reset_ranks
-- import receipts: read_receipt, write_receipt
-- import seal: seal_refusal
-- import settle: settle
-- import start: park_held_lanes
-- import transitions: make_due_jobs_ready

local MAX_DUE_JOBS, MAX_OPENED_GATES, MAX_RESET_RANKS = 1000, 200, 1000 -- for one exchange
local FEW_LANES = 8 -- with more, even plain jobs cost the server more than they cost a worker

-- Returns the next time that a job falls due or a rate opens, or false if there is none.
local function next_timer()
  local due, opens = lowest_score(DUE), lowest_score(OPENING_GATES)
  return due and opens and math.min(due, opens) or due or opens or false
end

if sealed_for == 'writes' then return lazy().seal_refusal() end

-- Settle, unless the receipt shows that this call is a resend. `last_asked` is the highest number of an exchange that
-- asked for jobs, even if it got none: a delayed copy of that exchange must not claim jobs that nobody will hear of.
local receipt_name = 'owner:' .. request.owner
local receipt, receipts_began_at = read_receipt(receipt_name)
local last_asked, last_origin, overruled = 0, nil, nil
if receipt then last_asked, last_origin, overruled = cmsgpack.unpack(receipt) end
if last_origin ~= request.origin then overruled = settle(request.outcomes) end

-- Return to their sources the jobs that are due, and those at gates that have opened.
local has_timers = any_exists(DUE, OPENING_GATES, LIMITS_CHANGED, RANKS_CHANGED, AWAITED) -- or marks, in one command
if has_timers then notify_waiters(request.outcomes.id or {}) end
local has_more_work = false -- whether another exchange, sent at once, may get further
if has_timers and ((next_timer() or now + 1) <= now or any_exists(LIMITS_CHANGED, RANKS_CHANGED)) then
  lazy().make_due_jobs_ready(MAX_DUE_JOBS)
  has_more_work = lazy().wake_opened_gates(MAX_OPENED_GATES)
  has_more_work = lazy().reset_ranks(MAX_RESET_RANKS) or has_more_work
end
if lazy_was_used then lazy().wake_parked_jobs() end

-- Claim, unless an exchange with this number or a later one already has.
local came_short = false
if request.number <= math.max(last_asked, tonumber(call('HGET', LAST_CLAIMS, request.owner)) or 0) then
  lazy().repeat_claims()
  local wanted = 0
  for _, claim_request in ipairs(request.claim_requests) do wanted = wanted + claim_request.limit end
  came_short = claimed.count < wanted
  has_more_work = has_more_work or claimed.count == 0
else
  local may_claim = not sealed_for and (not request.declared or call('HEXISTS', DECLARED, request.declared) == 1)
  for at, claim_request in ipairs(request.claim_requests) do
    if may_claim and not fill_request(claim_request, ARGV[2 + at]) then came_short = true end
    last_asked = request.number
  end
  if lazy_was_used then lazy().park_held_lanes() end
  if claimed.count > 0 then
    hold_claims()
    call('HSET', LAST_CLAIMS, request.owner, digits(request.number))
  end
end

if claimed.count > 0 then call('ZADD', LEASES, digits(now + request.lease), request.owner) end
write_receipt(receipt_name, cmsgpack.pack(last_asked, request.origin, overruled), receipts_began_at)
if lazy_was_used then lazy().flush_gates() end
flush_sources()
local lane_count = flush_lanes()
commit()

local next_at = false
if came_short and (has_more_work or claimed.work_budget <= 0) then
  next_at = now
elseif came_short and (has_timers or has_limits) then
  next_at = next_timer()
end
local was_costly = lazy_was_used or lane_count > FEW_LANES
return {
  now, claimed.ids, claimed.args, claimed.groups, overruled, next_at, call('EXISTS', FOLLOWUPS), was_costly or false,
}
