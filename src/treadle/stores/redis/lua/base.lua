-- What every script starts with: its request, the format check, the time, and batched writes.
--
-- KEYS[1] is the namespace's format key, whose hash tag every other key shares. A key is the prefix, a fixed word,
-- and perhaps a colon and a user's text. No name holds a control character, so SEP can join two of them.
-- Times have 16 digits, and `..`, tostring and cjson.encode keep 14: only `digits` may turn a number into text.

local FORMAT = 'treadle 1'
local PREFIX = string.sub(KEYS[1], 1, -#'format' - 1)
local SEP, SECOND, CHUNK = '\31', 1000000, 2000 -- `unpack` fails at 8,000 values
local RECEIPT_MS = '60000' -- how long a resend is known for one
local NONE = {}
local NULL, redis_call, pack, unpack_from, unpack = cjson.null, redis.call, struct.pack, struct.unpack, unpack

local format = redis.pcall('GET', KEYS[1])
if format ~= FORMAT then
  if type(format) == 'table' and not string.find(format.err, 'WRONGTYPE', 1, true) then return format end
  if format or redis_call('EXISTS', PREFIX .. 'jobs', PREFIX .. 'seq') > 0 then
    return redis.error_reply('TREADLEFORMAT ' .. string.match(type(format) == 'string' and format or '', '^[%w ]*'))
  end
end

local now = tonumber(ARGV[1])
if not now then
  local time = redis_call('TIME')
  now = time[1] * SECOND + time[2]
end
local request = cjson.decode(ARGV[2])

local function digits(number)
  return string.format('%d', number)
end

local function given(value)
  if value ~= NULL then return value end
end

-- Writes wait here by key, so that a batch costs one command for each key. Any other use of a key sends them first.
local deferred = {}

local function send(key)
  local values = deferred[key]
  deferred[key] = nil
  redis_call(values.command, key, unpack(values, 1, values.count))
end

local function defer(command, key, first, second)
  local values = deferred[key]
  if not values or values.command ~= command or values.count >= CHUNK then
    if values then send(key) end
    values = {first, second, command = command, count = 0}
    deferred[key] = values
  end
  local count = values.count + 1
  values[count] = first
  if second then
    count = count + 1
    values[count] = second
  end
  values.count = count
end

local function call(command, key, ...)
  if deferred[key] then send(key) end
  return redis_call(command, key, ...)
end

-- The values of a hash's fields, with false for those that it lacks.
local function fetch(key, fields)
  if #fields == 0 then return {} end
  local values = call('HMGET', key, unpack(fields, 1, math.min(#fields, CHUNK)))
  for first = CHUNK + 1, #fields, CHUNK do
    local more = call('HMGET', key, unpack(fields, first, math.min(#fields, first + CHUNK - 1)))
    for at = 1, #more do values[first + at - 1] = more[at] end
  end
  return values
end

local function any_exists(...)
  for _, key in ipairs({...}) do
    if deferred[key] then send(key) end
  end
  return redis_call('EXISTS', ...) > 0
end

local function scored_up_to(key, score, limit)
  return call('ZRANGE', key, '-inf', score, 'BYSCORE', 'LIMIT', '0', digits(limit))
end

local function lowest_score(key)
  return tonumber(call('ZRANGE', key, '0', '0', 'WITHSCORES')[2])
end

local signal = false -- whether listeners should look again

local function commit()
  if not format then redis_call('SET', KEYS[1], FORMAT) end
  for key in pairs(deferred) do send(key) end
  -- An ACL may forbid the channel, and workers then poll.
  if signal then redis.pcall('SPUBLISH', PREFIX .. 'wake', '') end
end
