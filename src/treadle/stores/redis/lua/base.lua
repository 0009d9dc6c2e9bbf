-- What every script starts with: the format check, its request, the time, and batched commands.
--
-- KEYS[1] is the namespace's format key, ARGV[1] a test's time or else empty, and ARGV[2] the request as JSON.
-- A script that refuses the whole call returns text, which no other reply is: see refusals.py.
-- Times have 16 digits, but `..`, tostring and cjson.encode keep 14: only `digits` may turn a number into text.
--
-- export: CHUNK, NONE, NULL, PREFIX, SEP, any_exists, call, call_for_each, commit, defer, digits, fetch, given
-- export: listeners, lowest_score, now, pack, request, scored_up_to, sealed_for, set_score, stored_format, unpack_from
-- export: write_each

local PREFIX = string.sub(KEYS[1], 1, -#'format' - 1) -- starts every key, with the namespace's hash tag
local SEP = '${SEP}' -- joins two names; it is a control character, which no name may hold
local CHUNK = 2000 -- the most values in one command; `unpack` fails at 8,000
local NONE = {} -- an empty list, which must stay empty
local NULL = cjson.null
local redis_call = redis.call
local pack = struct.pack
local unpack_from = struct.unpack

-- The format key has the format, the oldest release that may use it, and perhaps a status: `treadle 2 0.2.0 migrating`,
-- or `sealed:` and what a seal stops. So the one read that every script makes finds a seal too.
local stored_format = redis.pcall('GET', KEYS[1]) -- false in a namespace that has never been written to
local sealed_for = nil -- 'claims' or 'writes', if there is a seal
if stored_format ~= '${FORMAT_TEXT}' then
  if type(stored_format) == 'table' then return stored_format end -- an error
  if stored_format or redis_call('EXISTS', PREFIX .. 'jobs', PREFIX .. 'seq') > 0 then
    local text = stored_format or ''
    local format, major, minor, patch, status = string.match(text, '^treadle (%d+) (%d+)%.(%d+)%.(%d+)%S* ?(.*)')
    sealed_for = status and string.match(status, '^sealed:(%a+)$')
    local admits_this_release = format and (major * 1e6 + minor) * 1e6 + patch <= ${RELEASE_NUMBER}
    if not (admits_this_release and tonumber(format) >= ${FORMAT} and (status == '' or sealed_for)) then
      return '${WRONG_FORMAT}' .. string.match(text, '^[%w .:]*')
    end
  end
end

local now = tonumber(ARGV[1])
if not now then
  local seconds, micros = unpack(redis_call('TIME'))
  now = seconds * ${SECOND} + micros
end

local request = cjson.decode(ARGV[2])

-- Returns a whole number as text, with all of its digits.
local function digits(number)
  return string.format('%d', number)
end

-- Returns a value of the request, with nil for JSON's null.
local function given(value)
  if value ~= NULL then return value end
end

local deferred = {} -- by key, what has yet to be sent: a command and its values, or the `scores` of `set_score`

-- Sends a sorted set's new scores, which are false for the members that it loses.
local function send_scores(key, scores)
  local added, removed, added_count, removed_count = {}, {}, 0, 0
  for member, score in pairs(scores) do
    if score then
      added[added_count + 1], added[added_count + 2], added_count = score, member, added_count + 2
    else
      removed[removed_count + 1], removed_count = member, removed_count + 1
    end
  end
  if added_count > 0 then redis_call('ZADD', key, unpack(added)) end
  if removed_count > 0 then redis_call('ZREM', key, unpack(removed)) end
end

-- Sends the writes that wait for a key.
local function send_deferred(key)
  local values = deferred[key]
  deferred[key] = nil
  if values.scores then return send_scores(key, values.scores) end
  redis_call(values.command, key, unpack(values, 1, values.count))
end

-- Queues a write of one or two values, so that a batch costs one command for each key.
local function defer(command, key, first, second)
  local values = deferred[key]
  local count = values and values.command == command and values.count
  if count and count < CHUNK then
    values[count + 1] = first
    if second then values[count + 2], values.count = second, count + 2 else values.count = count + 1 end
  else
    if values then send_deferred(key) end
    deferred[key] = {first, second, command = command, count = second and 2 or 1}
  end
end

-- Runs a command on a key now, after any deferred writes to that key.
local function call(command, key, ...)
  if deferred[key] then send_deferred(key) end
  return redis_call(command, key, ...)
end

-- Runs a command that answers for each of a list's values, however long the list is.
local function call_for_each(command, key, list)
  local count = #list
  if count == 0 then return {} end
  local values = call(command, key, unpack(list, 1, count < CHUNK and count or CHUNK))
  for first = CHUNK + 1, count, CHUNK do
    local more = call(command, key, unpack(list, first, math.min(count, first + CHUNK - 1)))
    for at = 1, #more do values[first + at - 1] = more[at] end
  end
  return values
end

-- Runs a command that writes a list's values, singly or in pairs, however long the list is.
local function write_each(command, key, list)
  local count = #list
  for first = 1, count, CHUNK do
    call(command, key, unpack(list, first, count - first < CHUNK and count or first + CHUNK - 1))
  end
end

-- Returns the values of a hash's fields, with false for those that the hash lacks.
local function fetch(key, fields)
  return call_for_each('HMGET', key, fields)
end

-- Says whether any of the keys exists.
local function any_exists(...)
  for _, key in ipairs({...}) do
    if deferred[key] then send_deferred(key) end
  end
  return redis_call('EXISTS', ...) > 0
end

-- Returns the first `limit` members of a sorted set whose scores are at most `score`.
local function scored_up_to(key, score, limit)
  return call('ZRANGE', key, '-inf', score, 'BYSCORE', 'LIMIT', '0', digits(limit))
end

-- Returns the lowest score in a sorted set, or nil if the set is empty.
local function lowest_score(key)
  local _, score = unpack(call('ZRANGE', key, '0', '0', 'WITHSCORES'))
  return tonumber(score)
end

-- Gives a member of a sorted set its score, or with no score removes the member. Any mix of the two costs two commands.
local function set_score(key, member, score)
  local values = deferred[key]
  if not (values and values.scores and values.count < CHUNK) then
    if values then send_deferred(key) end
    values = {scores = {}, count = 0}
    deferred[key] = values
  end
  values.scores[member], values.count = score or false, values.count + 1
end

local listeners = {should_wake = false} -- set by a write that may give a worker something to do

-- Sends every deferred write, and wakes the listeners if they may have work. A script that writes ends with this.
local function commit()
  if not stored_format then redis_call('SET', KEYS[1], '${FORMAT_TEXT}') end
  for key in pairs(deferred) do send_deferred(key) end
  -- An ACL may forbid the channel. That is no error: workers then poll.
  if listeners.should_wake then redis.pcall('SPUBLISH', PREFIX .. '${WAKE_CHANNEL}', '') end
end
