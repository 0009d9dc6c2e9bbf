-- The name of every key. The quoted words are part of the stored format, so changing one takes a migration.
-- No key has an expiry, since a `volatile-*` policy may evict any key that has one.
--
-- A key is the prefix, a fixed word, and perhaps a colon and a user's text. A lane's name is its queue, SEP and its
-- task. A ref stands for a job in a sorted set whose equal scores must go by seq: see `ref` in jobs.lua.
--
-- import base: PREFIX, SEP
-- export: ARGS, AWAITED, BUCKETS, BUSY_SOURCES, DECLARED, DEDUPE, DEDUPE_EXPIRY, DUE, DUE_SEEN, EXPIRING, FAIR_STARTS
-- export: FOLLOWUPS, GATES, GATES_BY_EDITION, GATES_BY_PARKED, IDLE_GATES, JOBS, JOBS_BY_EDITION, LAST_CLAIMS, LEASES
-- export: LIMITS, LIMITS_CHANGED, LIMITS_EDITION, LINES, NEEDS, OLD_RECEIPTS, OPENING_GATES, PAUSED, PRUNE_SECONDS
-- export: QUEUE_SIZES, RANKED, RANKS, RANKS_CHANGED, RATE_GATES, RECEIPTS, RESULTS, SCOPES, SEAL, SEQ, TOTALS, UNRANKED
-- export: WORKERS, bucket_key, held_key, line_key, ordered_gate_key, parked_key, parked_lanes_key, prune_key
-- export: queues_key, scope_keys, starts_key, state_key

-- Jobs. Large payloads are kept apart, so that a change of state does not copy them.
local JOBS = PREFIX .. 'jobs' -- hash: id to packed job
local ARGS = PREFIX .. '${ARGS_KEY}' -- hash: id to large arguments
local RESULTS = PREFIX .. 'results' -- hash: id to large result
local NEEDS = PREFIX .. 'needs' -- hash: id to the ids of its dependencies, joined by SEP
local SEQ = PREFIX .. 'seq' -- the last sequence number given out

-- A source is a sorted set of one lane's jobs that a claim may take: ready, and not parked. Its name is one of these
-- two words and the lane's name, and its key is the prefix and its name.
local UNRANKED = 'unranked:' -- ids of the jobs of priority 0 that have no rank, by seq
local RANKED = 'ranked:' -- ranked refs of the others, by priority
local BUSY_SOURCES = PREFIX .. 'busy' -- sorted set: each source that has jobs, by the score of its first

-- Jobs by time.
local DUE = PREFIX .. 'due' -- sorted set: refs of scheduled and retrying jobs, each with its tag, by run_at
local DUE_SEEN = PREFIX .. 'due_seen' -- hash: the `count` of DUE's first members that were looked at, and their tags
local EXPIRING = PREFIX .. 'expiring' -- sorted set: refs by expires_at
local FOLLOWUPS = PREFIX .. 'followups' -- sorted set: refs of the jobs that need follow-up, by since when
local AWAITED = PREFIX .. 'awaited' -- sorted set: ids that waiters have marked, by the second when the mark ends
local PRUNE_SECONDS = PREFIX .. 'prunes' -- sorted set: each second that has a `prune_key`

-- Counts.
local QUEUE_SIZES = PREFIX .. 'sizes' -- hash: queue to its number of unfinished jobs
local TOTALS = PREFIX .. 'totals' -- hash: every lane to its packed totals and its number of running jobs
local BUCKETS = PREFIX .. 'buckets' -- sorted set: each second that has a `bucket_key`

-- Dedupe keys.
local DEDUPE = PREFIX .. 'dedupe' -- hash: key to the id that holds it, and what frees it
local DEDUPE_EXPIRY = PREFIX .. 'dedupe_expiry' -- sorted set: the keys that a time frees, by that time

-- Gates. The edition of the limits is a number that rises at each change of a limit.
local GATES = PREFIX .. 'gates' -- hash: name to packed gate
local OPENING_GATES = PREFIX .. 'opening' -- sorted set: shut rates with parked jobs, by when they open
local IDLE_GATES = PREFIX .. 'idle' -- sorted set: unused gates, by when they can be deleted
local GATES_BY_PARKED = PREFIX .. 'gates_by_parked' -- sorted set: gates with parked jobs, fullest first
local GATES_BY_EDITION = PREFIX .. 'gates_by_edition' -- sorted set: the same, by the edition that found them shut
local RATE_GATES = PREFIX .. 'rates' -- sorted set: the gates that have an `idle_at`, by name
local LIMITS_EDITION = PREFIX .. 'edition'
local LIMITS_CHANGED = PREFIX .. 'limits_changed' -- exists until every gate has been woken for the latest edition

-- Lines and ranks.
local LINES = PREFIX .. 'lines' -- hash: name to packed line, for each line that has jobs parked on it, or a turn
local RANKS = PREFIX .. 'ranks' -- hash: a fair rule's name to its front, and its gates' to their ranks and last starts
local FAIR_STARTS = PREFIX .. 'fair_starts' -- sorted set: the gates in RANKS, by a time no later than their last starts
local JOBS_BY_EDITION = PREFIX .. 'jobs_by_edition' -- sorted set: ids of the jobs with ranks, by the edition of those
local RANKS_CHANGED = PREFIX .. 'ranks_changed' -- the edition that changed a fair rule, until no rank is older

-- Lease owners.
local LEASES = PREFIX .. 'leases' -- sorted set: every owner, by when its lease ends
local LAST_CLAIMS = PREFIX .. 'last_claims' -- hash: owner to the number of its last exchange that claimed jobs
local WORKERS = PREFIX .. 'workers' -- hash: each owner with an `about`, to when it was last seen and that text

-- The replies that are kept for resends. receipts.lua says what the two hashes hold.
local RECEIPTS = PREFIX .. 'receipts'
local OLD_RECEIPTS = PREFIX .. 'old_receipts'

local SCOPES = PREFIX .. 'scopes' -- sorted set: each scope that has records and is not a job's, by name
local SEAL = PREFIX .. 'seal' -- the `Seal` as JSON, while there is one

-- Names the sorted set of a lane's ids in one state, by seq. To keep most jobs in one index at a time, it leaves out
-- the ready jobs that are in the UNRANKED source, and running jobs, which are found through their lease owners.
local function state_key(lane_name, state)
  return PREFIX .. 'state' .. string.char(48 + state) .. ':' .. lane_name
end

-- Names the set of the queues in which a task has a lane.
local function queues_key(task)
  return PREFIX .. 'queues:' .. task
end

-- Names the set of the ids that a lease owner holds.
local function held_key(owner)
  return PREFIX .. 'held:' .. owner
end

-- Names the list of the ids that may be pruned from this second on.
local function prune_key(second)
  return PREFIX .. 'prune:' .. second
end

-- Names one second's metric bucket: a hash of queue to packed totals.
local function bucket_key(second)
  return PREFIX .. 'bucket:' .. second
end

-- Names the sorted set of the ids at an ordered gate, in the order that they joined.
local function ordered_gate_key(gate_name)
  return PREFIX .. 'ordered:' .. gate_name
end

-- Names the sorted set of the ids in a line, by seq.
local function line_key(line_name)
  return PREFIX .. 'inline:' .. line_name
end

-- Names the sorted set of the ranked refs of one lane's jobs that are parked on a gate, by priority. An ordered
-- gate has none.
local function parked_key(gate_name, lane_name)
  return PREFIX .. 'parked:' .. gate_name .. SEP .. lane_name
end

-- Names the set of the lanes that have jobs parked on a gate, but for the gate's own `lane`.
local function parked_lanes_key(gate_name)
  return PREFIX .. 'parkedlanes:' .. gate_name
end

-- Names the list of the latest starts through a rate with no burst: see windows.lua.
local function starts_key(gate_name)
  return PREFIX .. 'starts:' .. gate_name
end

-- Names the two keys of a scope of records: a hash of their values, and a sorted set of their names.
local function scope_keys(scope)
  return PREFIX .. 'records:' .. scope, PREFIX .. 'names:' .. scope
end

-- The values of the scopes that claims read.
local DECLARED = scope_keys('${DECLARED}')
local LIMITS = scope_keys('${LIMITS}')
local PAUSED = scope_keys('${PAUSED}')
