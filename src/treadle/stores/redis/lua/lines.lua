-- Lines, which keep a held backlog out of the sources, so that no claim has to park it.
--
-- A job's `line` has the ready jobs of its lane and priority that have the same keys, costs aside. Whatever gate stops
-- one of them stops all. So only the first goes to the source, and the others are parked on the line until it leaves.
-- A job that joins ahead of the first does not send that one back, so a line may have several jobs out.
--
-- A job with a fair key, once it is out of its line, also joins a `fair_line`. That goes by only those of its keys that
-- equal the fair key, so a tenant has one job out, whatever other keys its jobs have.
--
-- To wake jobs one at a time is slow, so a line that keeps moving lets a few out together. All but the last of those
-- leave the line, and a gate that refuses them parks them one by one.
--
-- import base: NONE, SEP, call, defer, digits, pack, unpack_from
-- import indexes: index_job, unindex_job
-- import jobs: decode_outline, read_gated_job, write_outline
-- import keys: LINES, line_key
-- import ranks: key_rank, set_rank
-- export: advance_lines, flush_lines, gate_ahead, join_lines, keep_fair_line_at, leave_lines, recheck_lines

-- waiting, streak, at. `waiting` counts the jobs parked on the line, and those in line behind them. `at` is the
-- `parked_on` of the line's first job, where they count too, or empty if that job is in its source. `streak` counts the
-- jobs that the line has let out since its first job was last parked, up to MAX_STREAK.
local LINE_LAYOUT = '<dBs'
local MAX_STREAK = 16 -- and so the most jobs that a line lets out together
local SEP_BYTE = string.byte(SEP)

local lines = {} -- by name, those that this script has read; `flush_lines` writes them back
local lines_to_check = {} -- a list of those whose first jobs may have changed or moved
local known_lines = {} -- what `lines_for` has returned, by lane, priority and keys
local gate_changes = {} -- by a gate's name, what this script adds to the jobs that are in line for it

-- Says whether a `parked_on` names a line. No gate's name has SEP.
local function is_line(name)
  return string.byte(name) == SEP_BYTE
end

-- Returns the table of the line with this name.
local function line_of(name)
  local line = lines[name]
  if not line then
    local stored = call('HGET', LINES, name)
    line = {name = name, key = line_key(name), stored = stored, waiting = 0, streak = 0, at = ''}
    if stored then line.waiting, line.streak, line.at = unpack_from(LINE_LAYOUT, stored) end
    lines[name] = line
  end
  return line
end

-- Says whether a job may have a fair key, without decoding its keys.
local function may_be_fair(job)
  return string.find(job.keys, '["Fair', 1, true)
end

-- Returns the names of a job's `line` and any `fair_line`, and as `stops` the set of the keyed gates of that fair line.
local function lines_for(job)
  local prefix = job.lane .. SEP .. digits(job.priority) .. SEP
  local found = known_lines[prefix .. job.keys]
  if found then return found end
  local keys, fair_keys, gates, fair_gates, stops = cjson.decode(job.keys), {}, {}, {}, {}
  for _, pair in ipairs(keys) do
    if string.find(pair[1], '^Fair') then fair_keys[pair[2]] = true end
  end
  for _, pair in ipairs(keys) do
    if not string.find(pair[1], '^${COST_PREFIX}') then
      local gate = pair[1] .. '#' .. pair[2]
      table.insert(gates, gate)
      if fair_keys[pair[2]] then fair_gates[#fair_gates + 1], stops[gate] = gate, true end
    end
  end
  found = {line = SEP .. redis.sha1hex(prefix .. cjson.encode(gates)), stops = stops}
  if #fair_gates > 0 and #fair_gates < #gates then
    found.fair_line = SEP .. redis.sha1hex(prefix .. cjson.encode(fair_gates))
  end
  known_lines[prefix .. job.keys] = found
  return found
end

-- Notes a line for `advance_lines`.
local function recheck_line(line)
  if not line.is_noted then lines_to_check[#lines_to_check + 1], line.is_noted = line, true end
end

-- Notes a job's lines for `advance_lines`, since the job is moving.
local function recheck_lines(job)
  if job.line then recheck_line(line_of(job.line)) end
  if job.fair_line then recheck_line(line_of(job.fair_line)) end
end

-- Adds to the number of jobs that wait at a line or a gate, and at whatever that line waits at.
local function add_waiting(name, count)
  if name == '' then return end
  if not is_line(name) then
    gate_changes[name] = (gate_changes[name] or 0) + count
    return
  end
  local line = line_of(name)
  if line.waiting == 0 then recheck_line(line) end -- a line with no job waiting keeps no `at`
  line.waiting = line.waiting + count
  add_waiting(line.at, count)
end

-- Adds a job to a line, and parks it there if an earlier job is in it.
local function join_line(job, name)
  local line = line_of(name)
  line.first_seq = line.first_seq or tonumber(call('ZRANGE', line.key, '0', '0', 'WITHSCORES')[2]) or job.seq
  defer('ZADD', line.key, digits(job.seq), job.id)
  if line.first_seq < job.seq then
    job.parked_on = name
    add_waiting(name, 1)
  else
    line.first_seq = job.seq
    if line.waiting > 0 then recheck_line(line) end
  end
end

-- Takes a job out of a line.
local function leave_line(job, name)
  local line = line_of(name)
  line.first_seq = nil
  defer('ZREM', line.key, job.id)
  recheck_line(line)
  if job.parked_on ~= name then return end
  job.parked_on = nil
  add_waiting(name, -1)
end

-- Takes a job that is parked on no line as far as it can go: into its lines, and if it is first there, to its rank.
-- The job must be ready, have keys, and be out of its indexes.
local function join_lines(job)
  if not job.line then
    job.line = lines_for(job).line
    join_line(job, job.line)
  end
  local has_several_keys = string.find(job.keys, '],', 1, true) -- a fair key alone needs no second line
  if has_several_keys and may_be_fair(job) and not (job.parked_on or job.fair_line) then
    job.fair_line = lines_for(job).fair_line
    if job.fair_line then join_line(job, job.fair_line) end
  end
  if not job.parked_on then set_rank(job, key_rank(job)) end
end

-- Takes a job out of any lines that it is in. The job must be out of its indexes.
local function leave_lines(job)
  if job.line then
    leave_line(job, job.line)
    job.line = nil
  end
  if job.fair_line then
    leave_line(job, job.fair_line)
    job.fair_line = nil
  end
end

-- Takes a job that a keyed gate has refused out of its fair line, unless that gate stops all of the line.
local function keep_fair_line_at(job, gate)
  if not job.fair_line or lines_for(job).stops[gate] then return end
  leave_line(job, job.fair_line)
  job.fair_line = nil
end

-- Unparks a job from a line, and adds it to `woken` if it reaches its source. It leaves the line unless it `leads`.
-- The caller writes the job.
local function let_out(job, line, leads, woken)
  unindex_job(job)
  job.parked_on = nil
  add_waiting(line.name, -1)
  if leads then
    join_lines(job)
    if job.line ~= line.name then recheck_line(line_of(job.line)) end
  else
    defer('ZREM', line.key, job.id)
    job.line, line.first_seq = nil, nil
  end
  index_job(job)
  if not job.parked_on then table.insert(woken, job) end
  if not may_be_fair(job) then line.streak = math.min(line.streak + 1, MAX_STREAK) end
end

-- Lets out a line's first jobs if they are parked on it. Then counts the line's jobs where its first job is.
local function advance_line(line, woken)
  local ids = line.waiting > 0 and call('ZRANGE', line.key, '0', digits(math.min(line.streak, MAX_STREAK - 1))) or NONE
  local first, head
  for index = 1, #ids do
    first, head = decode_outline(ids[index], read_gated_job(ids[index]))
    if first.parked_on ~= line.name then break end
    let_out(first, line, index == #ids, woken)
    write_outline(first, head)
  end
  local at = first and first.parked_on or ''
  if at ~= '' then line.streak = 0 end
  if at == line.at then return end
  add_waiting(line.at, -line.waiting)
  line.at = at
  add_waiting(at, line.waiting)
end

-- Advances each line that has changed. Returns the jobs that this sent to their sources.
-- It reads jobs, so the caller must have written every job that it changed.
local function advance_lines()
  local woken, at = {}, 1
  while lines_to_check[at] do
    local line = lines_to_check[at]
    line.is_noted, at = nil, at + 1
    advance_line(line, woken)
  end
  for done = at - 1, 1, -1 do lines_to_check[done] = nil end
  return woken
end

-- Writes each changed line, after `advance_lines`. Returns by gate the change in how many jobs are in line for it.
local function flush_lines()
  local emptied = {} -- deleted last, so that the writes are one command
  for name, line in pairs(lines) do
    local packed = line.waiting > 0 and pack(LINE_LAYOUT, line.waiting, line.streak, line.at)
    if packed ~= line.stored then
      if packed then defer('HSET', LINES, name, packed) else emptied[#emptied + 1] = name end
    end
    lines[name] = nil
  end
  for at = 1, #emptied do defer('HDEL', LINES, emptied[at]) end
  local changes = {}
  for name, count in pairs(gate_changes) do changes[name], gate_changes[name] = count, nil end
  return changes
end

-- Returns a job's `parked_on` as callers see it: for a job in line, that of the line's first job. It is false for none.
local function gate_ahead(job)
  local name = job.parked_on or ''
  while is_line(name) do name = line_of(name).at end
  return name ~= '' and name
end
