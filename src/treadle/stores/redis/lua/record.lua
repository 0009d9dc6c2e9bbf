-- A job as it is stored: one packed value in the hash JOBS, by id.
--
-- RECORD has the fields that every job needs. Any others that it has follow as a MessagePack map, so a record
-- that ends with RECORD is of a plain job, which the hot paths rewrite without building a table.

local JOBS, NEEDS = PREFIX .. 'jobs', PREFIX .. 'needs'
local ARGS, RESULTS = PREFIX .. 'args', PREFIX .. 'results' -- large payloads, which a change of state must not copy
local LARGE = 512

-- state, outcome, version, attempt, priority, seq, origin, enqueued_at, run_at, started_at, finished_at,
-- token, lane, keep, spec, args, result. `origin` tells a resend of the call that stored it from another call.
local RECORD = '<BBI4i4i4ddddddssssss'
local NEVER = -1
local ABSENT, APART = '\255', '\254' -- in place of a payload; no UTF-8 text has these bytes

-- As numbered in `treadle.model.records.STATES`, from 1. Those from COMPLETED on are finished.
local WAITING, SCHEDULED, READY, RUNNING, RETRYING, COMPLETED, FAILED, CANCELLED = 1, 2, 3, 4, 5, 6, 7, 8

-- Returns what stands for a new payload in the record, where `old` stood.
local function place(key, id, text, old)
  if text and #text > LARGE then
    defer('HSET', key, id, text)
    return APART
  end
  if old == APART then defer('HDEL', key, id) end
  return text or ABSENT
end

local function payload(key, id, placed)
  if placed == APART then return call('HGET', key, id) end
  return placed ~= ABSENT and placed
end
