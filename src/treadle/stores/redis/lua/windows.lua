-- The past starts through a rate with no burst, which are a list, newest first.
--
-- An entry is a start's time. Once any start has cost more than 1, an entry also has the start's cost, and its surplus:
-- by how much the costs up to and including it have outrun their count. So any two entries tell the cost between them.
-- The gate has the list's length as `starts`, and its newest entry's `surplus`, so a rate with room reads no entry.
--
-- import base: call, digits, now
-- import gates: gate_of
-- import keys: starts_key
-- export: add_start, cost_since, start_past, trim_starts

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

-- Adds a start to a gate's list.
local function add_start(name, time, cost)
  local gate = gate_of(name)
  gate.surplus = gate.surplus + cost - 1
  gate.starts = call('LPUSH', starts_key(name), start_entry(time, cost, gate.surplus))
end

-- Removes starts that a gate no longer needs, under a rule whose effective max is `most`. The newest must be in the
-- window.
local function trim_starts(name, rule, most)
  local gate = gate_of(name)
  if rule.cost then -- its max may be far more than its starts in a period, so remove a few that have left the window
    for _ = 1, MAX_FORGOTTEN do
      if read_start(call('LINDEX', starts_key(name), '-1')) > now - rule.period then return end
      call('RPOP', starts_key(name))
      gate.starts = gate.starts - 1
    end
  elseif gate.starts > most then
    call('LTRIM', starts_key(name), '0', digits(most - 1))
    gate.starts = most
  end
end

-- Returns the time of the newest start that, with all the starts since, cost more than `room`. Nil if there is none.
local function start_past(name, room)
  local gate = gate_of(name)
  if gate.starts + gate.surplus <= room then return nil end
  local key, newest_surplus = starts_key(name), gate.surplus
  if newest_surplus == 0 then return tonumber(call('LINDEX', key, digits(room))) end
  local low, high, found = 0, gate.starts - 1, nil
  while low <= high do
    local middle = math.floor((low + high) / 2)
    local time, cost, surplus = read_start(call('LINDEX', key, digits(middle)))
    if middle + newest_surplus - surplus + cost > room then found, high = time, middle - 1 else low = middle + 1 end
  end
  return found
end

-- Returns the sum of the costs of the starts after this time.
local function cost_since(name, since)
  local key, newest_surplus = starts_key(name), gate_of(name).surplus
  local low, high, found = 0, gate_of(name).starts - 1, 0
  while low <= high do
    local middle = math.floor((low + high) / 2)
    local time, cost, surplus = read_start(call('LINDEX', key, digits(middle)))
    if time > since then found, low = middle + newest_surplus - surplus + cost, middle + 1 else high = middle - 1 end
  end
  return found
end
