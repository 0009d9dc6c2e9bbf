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
  if not string.find(entry, ' ', 1, true) then return tonumber(entry), 1, 0 end
  local time, cost, surplus = string.match(entry, '^(%d+) ?(%d*) ?(%d*)')
  return tonumber(time), tonumber(cost) or 1, tonumber(surplus) or 0
end

-- Returns the entry of a start, given the surplus up to and including it.
local function start_entry(time, cost, surplus)
  return surplus == 0 and digits(time) or string.format('%d %d %d', time, cost, surplus)
end

local windows = {} -- by gate, what `window_of` has returned

-- Returns the `key` of a gate's list, and the `surplus` of its newest start.
local function window_of(name)
  local window = windows[name]
  if not window then
    local key = starts_key(name)
    local _, _, surplus = read_start(call('LINDEX', key, '0') or '0')
    window = {key = key, surplus = surplus}
    windows[name] = window
  end
  return window
end

-- Adds a start to a gate's list, and returns the list's length.
local function add_start(name, cost)
  local window = window_of(name)
  window.surplus = window.surplus + cost - 1
  return call('LPUSH', window.key, start_entry(now, cost, window.surplus))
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
  local key, newest_surplus = window_of(name).key, window_of(name).surplus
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
  local key, newest_surplus = window_of(name).key, window_of(name).surplus
  local low, high, found = 0, call('LLEN', key) - 1, 0
  while low <= high do
    local middle = math.floor((low + high) / 2)
    local time, cost, surplus = read_start(call('LINDEX', key, digits(middle)))
    if time > since then found, low = middle + newest_surplus - surplus + cost, middle + 1 else high = middle - 1 end
  end
  return found
end
