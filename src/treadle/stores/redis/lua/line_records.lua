-- What is stored for a line, and what it says of a job that left it unwritten. lines.lua describes lines.
--
-- import base: call, defer, pack, unpack_from
-- import keys: LINES, line_key
-- export: follow_line, line_of, may_be_fair, write_lines

-- waiting, early, turn_seq, turn_rank, at.
--
-- `waiting` counts the jobs parked on the line, and those in line behind them. `at` is the `parked_on` of the line's
-- first job, where they count too, or empty if that job is in its source. `early` is how many jobs the line will let
-- out early: it grows at each advance, until the line's first job is parked. `turn_seq` and `turn_rank` are those of a
-- job that was let out unwritten under a fair rule, or 0.
local LINE_LAYOUT = '<dBdds'

local lines = {} -- by name, those that this script has read; `write_lines` writes them back

-- Returns the table of the line with this name.
local function line_of(name)
  local line = lines[name]
  if not line then
    local stored = call('HGET', LINES, name)
    local waiting, early, turn_seq, turn_rank, at = 0, 0, 0, 0, ''
    if stored then waiting, early, turn_seq, turn_rank, at = unpack_from(LINE_LAYOUT, stored) end
    line = {
      name = name, key = line_key(name), stored = stored, waiting = waiting, early = early, turn_seq = turn_seq,
      turn_rank = turn_rank, at = at,
    }
    lines[name] = line
  end
  return line
end

-- Writes each changed line.
local function write_lines()
  local emptied = {} -- deleted last, so that the writes are one command
  for name, line in pairs(lines) do
    local packed = line.waiting + line.turn_seq > 0
      and pack(LINE_LAYOUT, line.waiting, line.early, line.turn_seq, line.turn_rank, line.at)
    if packed ~= line.stored then
      if packed then defer('HSET', LINES, name, packed) else emptied[#emptied + 1] = name end
    end
    lines[name] = nil
  end
  for at = 1, #emptied do defer('HDEL', LINES, emptied[at]) end
end

-- Says whether a job may have a fair key, without decoding its keys.
local function may_be_fair(job)
  return string.find(job.keys, '["Fair', 1, true)
end

-- Corrects a job that was stored as parked on its line, if the line has since let it out unwritten. `is_out` says that
-- the caller found the job in its source.
local function follow_line(job, is_out)
  if may_be_fair(job) then
    local line = line_of(job.line)
    if line.turn_seq == job.seq then job.parked_on, job.rank = nil, line.turn_rank end
  elseif is_out or not call('ZSCORE', line_key(job.line), job.id) then
    job.parked_on, job.line = nil, nil
  end
end
