-- Lines, which keep a held backlog out of the sources, so that no claim has to park it.
--
-- A job's `line` has the ready jobs of its lane and priority that have the same keys, costs aside. Whatever gate stops
-- one of them stops all. So only the first goes to the source, and the others are parked on the line until it leaves.
-- A job that joins ahead of the first does not send that one back, so a line may have several jobs out.
--
-- A job with a fair key, once it is out of its line, also joins a `fair_line`. That goes by only those of its keys that
-- equal the fair key, so a tenant has one job out, whatever other keys its jobs have.
--
-- To wake jobs one at a time is slow, so a line that keeps moving lets a few out early, ahead of its next first job.
-- Those leave the line, and a gate that refuses them parks them one by one. Under a fair rule a line lets out one job
-- at each start, since that gives the next its rank. In both cases a job is let out unwritten: only indexes change,
-- and `follow_line` corrects the job when it is read.
--
-- import base: NONE, SEP, call, defer, digits
-- import indexes: index_unparked
-- import jobs: decode_outline, read_gated_job, write_outline
-- import line_records: line_of, may_be_fair, write_lines
-- import ranks: key_rank, set_rank
-- export: advance_lines, flush_lines, gate_ahead, join_lines, keep_fair_line_at, leave_lines, pass_turn, recheck_lines

local MAX_EARLY = 15
local SEP_BYTE = string.byte(SEP)

local lines_to_check = {} -- a list of those whose first jobs may have changed or moved
local known_lines = {} -- what `lines_for` has returned, by lane, priority and keys
local gate_changes = {} -- by a gate's name, what this script adds to the jobs that are in line for it

-- Says whether a `parked_on` names a line. No gate's name has SEP.
local function is_line(name)
  return string.byte(name) == SEP_BYTE
end

-- Names the line of the jobs that have these gates. `prefix` has their lane and priority.
local function name_line(prefix, gates)
  return SEP .. string.sub(redis.sha1hex(prefix .. cjson.encode(gates)), 1, 24)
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
  found = {line = name_line(prefix, gates), stops = stops}
  -- A fair line must not be another job's `line`, which would let its jobs out unwritten and past `follow_line`.
  if #fair_gates > 0 and #fair_gates < #gates then found.fair_line = name_line(prefix .. 'fair', fair_gates) end
  known_lines[prefix .. job.keys] = found
  return found
end

-- Returns the name of the fair line that a job's keys call for, if any. A fair key alone needs no second line.
local function fair_line_for(job)
  return string.find(job.keys, '],', 1, true) and may_be_fair(job) and lines_for(job).fair_line or nil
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
  if line.turn_seq == job.seq then line.turn_seq = 0 end
  call('ZREM', line.key, job.id)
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
  if not (job.parked_on or job.fair_line) then
    job.fair_line = fair_line_for(job)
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

-- Notes that the next job in the line of one that starts under a fair rule has this rank. Call it before `leave_lines`.
local function pass_turn(job, rank)
  if not job.line or not may_be_fair(job) or fair_line_for(job) then return end
  line_of(job.line).next_job = {id = false, seq = false, lane = job.lane, priority = job.priority, rank = rank}
end

-- Takes a job that a keyed gate has refused out of its fair line, unless that gate stops all of the line.
local function keep_fair_line_at(job, gate)
  if not job.fair_line or lines_for(job).stops[gate] then return end
  leave_line(job, job.fair_line)
  job.fair_line = nil
end

-- Unparks a line's first job, and adds it to `woken` if it reaches its source. The caller writes the job.
local function let_out(job, line, woken)
  job.parked_on = nil
  add_waiting(line.name, -1)
  join_lines(job)
  if job.line ~= line.name then recheck_line(line_of(job.line)) end
  if not job.parked_on then
    index_unparked(job)
    woken[#woken + 1] = job
  end
  if not may_be_fair(job) then line.early = math.min(line.early * 4 + 3, MAX_EARLY) end
end

-- Lets jobs out early from a line that has only parked jobs, and adds the first to `woken`. Returns what
-- `decode_outline` does for the job that is then first in the line, if any.
local function let_out_early(line, woken)
  local entries = call('ZRANGE', line.key, '0', digits(line.early), 'WITHSCORES')
  local count, last_id = math.min(line.early, line.waiting), entries[#entries - 1]
  local last, head = decode_outline(last_id, read_gated_job(last_id))
  call('ZREMRANGEBYRANK', line.key, '0', digits(count - 1))
  add_waiting(line.name, -count)
  local job = {id = false, seq = false, lane = last.lane, priority = last.priority}
  for at = count * 2, 2, -2 do -- backwards, so that `job` ends as the first
    job.id, job.seq = entries[at - 1], tonumber(entries[at])
    index_unparked(job, entries[at])
  end
  line.first_seq, woken[#woken + 1] = nil, job
  if line.waiting > 0 then return last, head end
end

-- Lets out the first job of a line that has only parked jobs, and adds it to `woken`. `job` is from `pass_turn`.
local function let_out_in_turn(line, job, woken)
  local entry = call('ZRANGE', line.key, '0', '0', 'WITHSCORES')
  job.id, job.seq = entry[1], tonumber(entry[2])
  line.turn_seq, line.turn_rank = job.seq, job.rank
  add_waiting(line.name, -1)
  set_rank(job, job.rank)
  index_unparked(job)
  woken[#woken + 1] = job
end

-- Lets out a line's first jobs if they are parked on it. Then counts the line's jobs where its first job is.
local function advance_line(line, woken)
  local next_job, first, head = line.next_job, nil, nil
  if next_job then line.next_job = nil end
  if (next_job or line.early > 0) and line.waiting > 0 and call('ZCARD', line.key) == line.waiting then
    if next_job then let_out_in_turn(line, next_job, woken) else first, head = let_out_early(line, woken) end
  elseif line.waiting > 0 then
    local id = call('ZRANGE', line.key, '0', '0')[1]
    first, head = decode_outline(id, read_gated_job(id))
    if first.parked_on == line.name and first.seq == line.turn_seq then first = nil end -- it is in its source
  end
  if first and first.parked_on == line.name then
    let_out(first, line, woken)
    write_outline(first, head)
  end
  local at = first and first.parked_on or ''
  if at ~= '' then line.early = 0 end
  if at == line.at then return end
  add_waiting(line.at, -line.waiting)
  line.at = at
  add_waiting(at, line.waiting)
end

-- Advances each line that has changed. Returns the jobs that this sent to their sources, but of those let out early
-- together only the first.
--
-- It reads jobs, so the caller must have written every job that it changed.
local function advance_lines()
  if not lines_to_check[1] then return NONE end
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
  write_lines()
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
