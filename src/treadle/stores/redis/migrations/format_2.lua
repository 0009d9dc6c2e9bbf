#!lua flags=allow-oom
-- The migration from format 1 to 2. format_2.py runs its actions, which are at the end, and base.lua describes KEYS and
-- ARGV. It names its keys and layouts itself, so that it stays right when later formats change those.
--
-- It runs on a full server too, where it needs a few more bytes for each job that has limits, a dedupe key, a delay
-- or follow-up. Its cursor counts ranks in sorted sets, which nothing else changes meanwhile. A cursor of HSCAN would
-- not do, since that means something else after a restart or a failover.

local PREFIX = string.sub(KEYS[1], 1, -#'format' - 1)
local OLD_FORMAT, MIGRATING, NEW_FORMAT = 'treadle 1', 'treadle 2 0.2.0 migrating', 'treadle 2 0.2.0'
local SEP = '\31'
local JOB_LAYOUT, GATE_LAYOUT = '<BBI4i4i4ddddddssssss', '<dddddd'
local GATING_LAYOUT, GATING_MARK, NOT_PARKED = '<Bdsssss', 1, '\255'
local PADDING = string.rep('\0', 17) -- ends a lane's totals
local STATE_FIELD, SEQ_FIELD, LANE_FIELD = 1, 6, 13 -- of JOB_LAYOUT
local DUE_STATES = {[2] = true, [5] = true} -- scheduled and retrying
local BATCH = 100 -- things in one read
local STEP_WORK = 2000 -- that ends a step; one small job is 1

local CURSOR = PREFIX .. 'migration' -- hash: the `phase`, and in that the `index` of a lane and a `rank`
local LANES_LEFT = PREFIX .. 'migration:lanes' -- list
local HELD_LEFT = PREFIX .. 'migration:held' -- set: ids of one lease owner's jobs
local GATES_LEFT = PREFIX .. 'migration:gates' -- the old hash of gates

local NEW_KEYS = {
  marked = 'followups', pulses = 'buckets', spent = 'dedupe_expiry', crowded = 'gates_by_parked',
  judged = 'gates_by_edition', reopening = 'limits_changed', numbers = 'last_claims',
}
local NEW_FIELDS = {
  watched = 'has_followup', marked_at = 'followup_since', scouting = 'woken_from', lines = 'ordered_gates',
  dedupe = 'dedupe_key',
}
-- With a lane's name, these name the sorted sets that have each of its jobs once, but for those that are running.
local LANE_INDEXES = {'unranked:', 'state1:', 'state2:', 'state3:', 'state5:', 'state6:', 'state7:', 'state8:'}

local call, request = redis.call, cjson.decode(ARGV[2])
local work = 0 -- that this step has done

-- Renames a key, if it exists. Both names are without the prefix.
local function rename_key(old, new)
  if old ~= new and call('EXISTS', PREFIX .. old) == 1 then call('RENAME', PREFIX .. old, PREFIX .. new) end
end

-- Renames a member of a sorted set, if the set has it.
local function rename_member(key, old, new)
  local score = call('ZSCORE', PREFIX .. key, old)
  if not score then return end
  call('ZREM', PREFIX .. key, old)
  call('ZADD', PREFIX .. key, score, new)
end

-- Returns a gate's new name, as `RuleRenames.gate` does.
local function new_gate_name(old)
  if request.unkeyed[old] then return request.unkeyed[old] end
  local new = old
  for at in string.gmatch(old, '()#') do -- the longest rule's name wins
    local rule = request.keyed[string.sub(old, 1, at - 1)]
    if rule then new = rule .. string.sub(old, at) end
  end
  return new
end

-- Returns an ordered gate's new name, and moves its jobs there unless that is done.
local function move_ordered_gate(old)
  local new = new_gate_name(old)
  rename_key('line:' .. old, 'ordered:' .. new)
  return new
end

-- Returns the JSON of a job's keys, with their rules' new names.
local function new_keys(json)
  local found = cjson.decode(json)
  for _, pair in ipairs(found) do pair[1] = request.keyed[pair[1]] or pair[1] end
  return (string.gsub(cjson.encode(found), '\\/', '/')) -- cjson escapes every slash, and Python none
end

-- Writes the record which says that a job of this lane's task has an ordered gate with an old name.
local function note_old_ordered_gate(lane)
  local task = string.match(lane, SEP .. '(.*)')
  call('HSET', PREFIX .. 'records:' .. request.old_ordered_gates, task, 'true')
  call('ZADD', PREFIX .. 'names:' .. request.old_ordered_gates, 0, task)
end

-- Returns a job's ordered gates as the text of format 2, or nil if its JSON has none.
local function new_ordered_gates(json, lane)
  local found = cjson.decode(json)
  for at, pair in ipairs(found) do
    local name = move_ordered_gate(pair[1])
    if string.find(name, '^Ordered:.*:%d') then note_old_ordered_gate(lane) end
    found[at] = (pair[2] and '1' or '0') .. name
  end
  return found[1] and table.concat(found, SEP)
end

-- Returns a table of a job's extras with the names of format 2, and whether any of those are new.
local function new_extras(packed, lane)
  local extras, is_changed = {}, false
  for name, value in pairs(packed ~= '' and cmsgpack.unpack(packed) or {}) do
    extras[NEW_FIELDS[name] or name], is_changed = value, is_changed or NEW_FIELDS[name]
  end
  if not (is_changed or extras.keys or extras.parked_on or extras.permits) then return extras, false end
  extras.keys = extras.keys and new_keys(extras.keys)
  extras.ordered_gates = extras.ordered_gates and new_ordered_gates(extras.ordered_gates, lane)
  extras.parked_on = extras.parked_on and new_gate_name(extras.parked_on)
  for _, names in ipairs({extras.permits or {}, extras.woken_from or {}}) do
    for at, name in ipairs(names) do names[at] = new_gate_name(name) end
  end
  return extras, true
end

-- Packs a table of extras as format 2 does, and spoils the table.
local function pack_extras(extras)
  local gating = ''
  if extras.keys or extras.ordered_gates or extras.parked_on or extras.permits then
    local parked_on, permits = extras.parked_on or NOT_PARKED, table.concat(extras.permits or {}, SEP)
    gating = struct.pack(
      GATING_LAYOUT, GATING_MARK, 0, extras.keys or '', extras.ordered_gates or '', '', parked_on, permits
    )
    extras.keys, extras.ordered_gates, extras.parked_on, extras.permits = nil, nil, nil, nil
  end
  return gating .. (next(extras) and cmsgpack.pack(extras) or '')
end

-- Gives a scheduled or retrying job its tag, in its extras and in the index of due jobs.
local function add_due_tag(id, fields, extras)
  local ref = struct.pack('>d', fields[SEQ_FIELD]) .. id
  local text = fields[LANE_FIELD] .. (extras.keys or '') .. (extras.ordered_gates or '')
  extras.due_tag = SEP .. string.sub(redis.sha1hex(text), 1, 8)
  rename_member('due', ref, ref .. extras.due_tag)
end

-- Rewrites a job, if it needs that.
local function migrate_job(id)
  local packed = call('HGET', PREFIX .. 'jobs', id)
  local fields = {struct.unpack(JOB_LAYOUT, packed)}
  local extras_at, is_due = fields[#fields], DUE_STATES[fields[STATE_FIELD]]
  local extras, is_changed = new_extras(string.sub(packed, extras_at), fields[LANE_FIELD])
  if is_due then add_due_tag(id, fields, extras) end
  if is_changed or is_due then
    call('HSET', PREFIX .. 'jobs', id, string.sub(packed, 1, extras_at - 1) .. pack_extras(extras))
  end
  work = work + ((is_changed or is_due) and 4 or 1) + #packed / 2048
end

-- Moves a lane's number of running jobs to the end of its totals, unless that is done.
local function move_running_count(lane)
  local totals, running = call('HGET', PREFIX .. 'totals', lane), call('HGET', PREFIX .. 'runs', lane)
  if #totals > struct.size('<ddddd') then return end
  call('HSET', PREFIX .. 'totals', lane, totals .. struct.pack('<d', running or 0) .. PADDING)
  call('HDEL', PREFIX .. 'runs', lane)
end

-- Calls `migrate` on the next members of a sorted set. Returns true at the set's end, where it resets the rank.
local function walk(cursor, key, migrate)
  local members = call('ZRANGE', PREFIX .. key, cursor.rank, cursor.rank + BATCH - 1)
  work = work + 1
  for _, member in ipairs(members) do
    if work >= STEP_WORK then return false end
    migrate(member)
    cursor.rank = cursor.rank + 1
  end
  if #members < BATCH then cursor.rank = 0 end
  return #members < BATCH
end

-- Each of the next four functions does a little of one phase, and returns true when that phase is over.

local function migrate_lanes(cursor)
  local lane = call('LINDEX', LANES_LEFT, 0)
  if not lane then return true end
  if cursor.index == 1 then
    rename_key('plain:' .. lane, 'unranked:' .. lane)
    rename_member('busy', 'plain:' .. lane, 'unranked:' .. lane)
    local queue, task = string.match(lane, '^(.-)' .. SEP .. '(.*)')
    call('SADD', PREFIX .. 'queues:' .. task, queue)
    move_running_count(lane)
  end
  if walk(cursor, LANE_INDEXES[cursor.index] .. lane, migrate_job) then
    cursor.index = cursor.index % #LANE_INDEXES + 1
    if cursor.index == 1 then call('LPOP', LANES_LEFT) end
  end
end

local function migrate_running_jobs(cursor)
  local ids = call('SPOP', HELD_LEFT, BATCH)
  for _, id in ipairs(ids) do migrate_job(id) end
  if #ids > 0 then return false end
  local owner = call('ZRANGE', PREFIX .. 'leases', cursor.rank, cursor.rank)[1]
  cursor.rank, work = owner and cursor.rank + 1 or 0, work + 2
  if not owner then return true end
  call('COPY', PREFIX .. 'held:' .. owner, HELD_LEFT)
  call('DEL', PREFIX .. 'exchanged:' .. owner)
end

local function migrate_gates(cursor)
  -- Here HSCAN's cursor is safe: each gate that it gives is deleted, and the phase ends only when none is left.
  local position, found = unpack(call('HSCAN', GATES_LEFT, cursor.scan, 'COUNT', BATCH))
  cursor.scan, work = position, work + 10
  for at = 1, #found, 2 do
    local old, packed, new = found[at], found[at + 1], new_gate_name(found[at])
    call('HDEL', GATES_LEFT, old)
    local _, _, _, idle_at = struct.unpack(GATE_LAYOUT, packed)
    if idle_at > 0 then call('ZADD', PREFIX .. 'rates', 0, new) end
    for _, key in ipairs({'opening', 'idle', 'gates_by_parked', 'gates_by_edition'}) do rename_member(key, old, new) end
    local is_ordered = call('EXISTS', PREFIX .. 'ordered:' .. new) == 1 -- format 2 lists no jobs as parked there
    for _, lane in ipairs(call('SMEMBERS', PREFIX .. 'parkedlanes:' .. old)) do
      if is_ordered then call('UNLINK', PREFIX .. 'parked:' .. old .. SEP .. lane) end
      rename_key('parked:' .. old .. SEP .. lane, 'parked:' .. new .. SEP .. lane)
      work = work + 2
    end
    if is_ordered then call('UNLINK', PREFIX .. 'parkedlanes:' .. old) end
    rename_key('parkedlanes:' .. old, 'parkedlanes:' .. new)
    rename_key('starts:' .. old, 'starts:' .. new)
    local lanes_key, starts = PREFIX .. 'parkedlanes:' .. new, call('LLEN', PREFIX .. 'starts:' .. new)
    local only_lane = call('SCARD', lanes_key) == 1 and call('SPOP', lanes_key) or ''
    call('HSET', PREFIX .. 'gates', new, packed .. struct.pack('<dds', starts, 0, only_lane))
    work = work + 8
  end
  return call('EXISTS', GATES_LEFT) == 0
end

local function migrate_buckets(cursor)
  return walk(cursor, 'buckets', function(second)
    rename_key('pulse:' .. second, 'bucket:' .. second)
    work = work + 2
  end)
end

local PHASES = {migrate_lanes, migrate_running_jobs, migrate_gates, migrate_buckets}

-- Returns how many workers have a lease that has not run out.
local function count_live_workers()
  local time, count = call('TIME'), 0
  local now = tonumber(ARGV[1]) or time[1] * 1000000 + time[2]
  for _, owner in ipairs(call('HKEYS', PREFIX .. 'workers')) do
    if tonumber(call('ZSCORE', PREFIX .. 'leases', owner)) > now then count = count + 1 end
  end
  return count
end

local actions = {}

-- Returns the number of live workers that stop the migration, or else shuts format 1 out. One script does both, so no
-- worker can start in between.
function actions.begin()
  local live_workers = request.force and 0 or count_live_workers()
  if live_workers > 0 then return live_workers end
  call('SET', KEYS[1], MIGRATING)
  call('HSET', CURSOR, 'phase', 1, 'index', 1, 'rank', 0, 'scan', 0)
  for old, new in pairs(NEW_KEYS) do rename_key(old, new) end
  rename_key('gates', 'migration:gates')
  for _, lane in ipairs(call('HKEYS', PREFIX .. 'totals')) do call('RPUSH', LANES_LEFT, lane) end
end

-- Returns the name and the value of a scope's next records.
function actions.read()
  local found = call('ZRANGE', PREFIX .. 'names:' .. request.scope, request.skip, request.skip + BATCH - 1)
  for at, name in ipairs(found) do found[at] = {name, call('HGET', PREFIX .. 'records:' .. request.scope, name)} end
  return found
end

-- Does a bounded part of the work. Returns true if more is left.
function actions.step()
  local phase, index, rank, scan = unpack(call('HMGET', CURSOR, 'phase', 'index', 'rank', 'scan'))
  local cursor = {phase = tonumber(phase), index = tonumber(index), rank = tonumber(rank), scan = scan}
  while PHASES[cursor.phase] and work < STEP_WORK do
    if PHASES[cursor.phase](cursor) then cursor.phase = cursor.phase + 1 end
  end
  call('HSET', CURSOR, 'phase', cursor.phase, 'index', cursor.index, 'rank', cursor.rank, 'scan', cursor.scan)
  return PHASES[cursor.phase] ~= nil
end

-- Writes the records that name rules, indexes the scopes, and opens the namespace. It does nothing if work is left,
-- as it is after a failover to a replica that lacked the last steps.
function actions.finish()
  if PHASES[tonumber(call('HGET', CURSOR, 'phase'))] then return end
  for _, record in ipairs(request.records) do
    local scope, name, value = unpack(record)
    call('HSET', PREFIX .. 'records:' .. scope, name, value)
  end
  for _, scope in ipairs(request.scopes) do
    if call('EXISTS', PREFIX .. 'records:' .. scope) == 1 then call('ZADD', PREFIX .. 'scopes', 0, scope) end
  end
  call('DEL', CURSOR)
  call('SET', KEYS[1], NEW_FORMAT)
end

-- Another process may have begun the migration, or ended it.
if call('GET', KEYS[1]) ~= (request.action == 'begin' and OLD_FORMAT or MIGRATING) then return false end
return actions[request.action]()
