-- The indexes. Besides these, each lane has sorted sets of ids by seq for its states: see `listed_key`.

local BUSY = PREFIX .. 'busy' -- each source that has jobs, by the score of its first
local DUE, EXPIRING, MARKED = PREFIX .. 'due', PREFIX .. 'expiring', PREFIX .. 'marked' -- refs by time
local PRUNES = PREFIX .. 'prunes' -- each second that has a list of jobs to prune
local SIZES, TOTALS, PULSES = PREFIX .. 'sizes', PREFIX .. 'totals', PREFIX .. 'pulses'
local RUNS = PREFIX .. 'runs' -- how many jobs of each lane are running, if any are
local SUMS = '<ddddd' -- the fields of `Totals`
local OPENING = PREFIX .. 'opening' -- gates, by when to wake them
local REOPENING = PREFIX .. 'reopening' -- exists while some gate may not have been woken since the limits changed
local DEDUPE, SPENT = PREFIX .. 'dedupe', PREFIX .. 'spent' -- who holds each key, and when timed ones are free

-- A claim reads two sources for each lane. The PLAIN one has the ids of unparked jobs of priority 0, by seq, and
-- lists them too, so most jobs are in one index at a time. The RANKED one has refs by priority.
local PLAIN, RANKED = 'plain:', 'ranked:'

-- For READY it leaves out those in the PLAIN source. Running jobs are few, and are found through their holders.
local function listed_key(lane, state)
  return PREFIX .. 'state' .. string.char(48 + state) .. ':' .. lane
end

local function held_key(holder)
  return PREFIX .. 'held:' .. holder
end

local function line_key(gate)
  return PREFIX .. 'line:' .. gate
end

-- A scope's values by name, and its names in order.
local function scope_keys(scope)
  return PREFIX .. 'records:' .. scope, PREFIX .. 'names:' .. scope
end

local LIMITS, PAUSED = (scope_keys('limits')), (scope_keys('paused'))
