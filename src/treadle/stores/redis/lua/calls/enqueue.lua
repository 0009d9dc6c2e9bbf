#!lua
-- include: base record keys lanes retention jobs indexes gates transitions enqueue
-- With no allow-oom flag, a full server refuses this script before it starts, and never part of the way through.

local function write()
  local batch, refusal = judge({}, {})
  if not batch then return refusal end
  enqueue(batch)
  flush()
  return batch.reply
end

-- A job that a key absorbs is not stored, so its `origin` cannot tell of a resend.
if request.dedupes then return with_receipt(write) end
return write()
