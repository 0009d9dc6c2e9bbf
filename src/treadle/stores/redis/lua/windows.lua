-- The past starts through a rate with no burst, which are a list, newest first.
--
-- An entry is a start's time. Once any start has cost more than 1, an entry also has the start's cost, and its surplus:
-- by how much the costs up to and including it have outrun their count. So any two entries tell the cost between them.
--
-- import base: call, digits, now
-- import keys: starts_key
-- export: add_start, cost_since, forget_old_starts, start_entry, start_past

local MAX_FORGOTTEN = 10 -- starts that one new start removes

-- Returns the time, the cost and the surplus in an entry.
local function read_start(entry)
  local time, cost, surplus = string.match(entry, '^(%d+) ?(%d*) ?(%d*)')
  return tonumber(time), tonumber(cost) or 1, tonumber(surplus) or 0
end

-- Returns the entry of a start that follows `previous`, which is false for the first.
local function start_entry(previous, time, cost)
  local _, _, surplus = read_start(previous or '0')
  surplus = surplus + cost - 1
  return surplus == 0 and digits(time) or string.format('%d %d %d', time, cost, surplus)
end

-- Adds a start to a gate's list, and returns the list's length.
local function add_start(name, cost)
  return call('LPUSH', starts_key(name), start_entry(call('LINDEX', starts_key(name), '0'), now, cost))
end

-- Removes a few starts that have left the window. The newest must be in it.
local function forget_old_starts(name, period)
  for _ = 1, MAX_FORGOTTEN do
    if read_start(call('LINDEX', starts_key(name), '-1')) > now - period then return end
    call('RPOP', starts_key(name))
  end
end

-- Returns the time of the newest start that, with all the starts since, cost more than `room`. Nil if there is none.
local function start_past(name, room)
  local key = starts_key(name)
  local _, _, newest_surplus = read_start(call('LINDEX', key, '0') or '0')
  if newest_surplus == 0 then return tonumber(call('LINDEX', key, digits(room))) end
  local low, high, found = 0, call('LLEN', key) - 1, nil
  while low <= high do
    local middle = math.floor((low + high) / 2)
    local time, cost, surplus = read_start(call('LINDEX', key, digits(middle)))
    if middle + newest_surplus - surplus + cost > room then found, high = time, middle - 1 else low = middle + 1 end
  end
  return found
end

-- Returns the sum of the costs of the starts after this time.
local function cost_since(name, since)
  local key = starts_key(name)
  local _, _, newest_surplus = read_start(call('LINDEX', key, '0') or '0')
  local low, high, found = 0, call('LLEN', key) - 1, 0
  while low <= high do
    local middle = math.floor((low + high) / 2)
    local time, cost, surplus = read_start(call('LINDEX', key, digits(middle)))
    if time > since then found, low = middle + newest_surplus - surplus + cost, middle + 1 else high = middle - 1 end
  end
  return found
end
