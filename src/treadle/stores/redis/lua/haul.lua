-- An exchange's claims so far.

local EFFORT = 500 -- of one exchange: parking a job takes 1, and so does each WEIGHT bytes of a job's arguments
local WEIGHT = 65536 -- a reply that took too long would be asked for again for ever

local limited = call('EXISTS', LIMITS) == 1
local claims, claimed, spent = {}, 0, 0 -- `claims` has the fields of each `Claim` but its token, end to end

-- It leaves out large arguments, which the client reads sooner by itself: Lua would copy and hash them.
local function add_claim(id, lane, args, spec, attempt, errors, enqueued_at, run_at)
  local at = claimed * 9
  claims[at + 1], claims[at + 2], claims[at + 3] = id, lane.task, lane.queue
  claims[at + 4], claims[at + 5], claims[at + 6] = args ~= APART and args, spec, attempt
  claims[at + 7], claims[at + 8], claims[at + 9] = errors or false, enqueued_at, run_at
  claimed = claimed + 1
  if args == APART then spent = spent + math.floor(call('HSTRLEN', ARGS, id) / WEIGHT) end
end

local function count_start(lane, enqueued_at, run_at)
  local since = run_at > enqueued_at and run_at or enqueued_at
  lane.started, lane.running = lane.started + 1, lane.running + 1
  if since < now then lane.wait_time = lane.wait_time + (now - since) end
end
