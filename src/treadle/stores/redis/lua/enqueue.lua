-- Storing new jobs. A script has no rollback, so `judge` decides every job's fate before `enqueue` writes any.
--
-- `request.plans` has a plan for each run of `request.counts` jobs, and ARGV[3] each job's id and args.

-- `patched` has the state that the same call's patches give to each job, or false if they delete it.
local function live_holder(plan, taken, patched)
  local id, frees = taken[plan.dedupe], nil
  if id ~= nil then return id end
  id, frees = key_holder(plan.dedupe)
  if not id or (type(frees) == 'number' and frees <= now) then return nil end
  local state = patched[id]
  if state == false or (state and frees_key(frees, state)) then return nil end
  if id == plan.parent and (state or load_job(id).state) == RUNNING then return nil end
  return id
end

-- Returns the needs with absorbed ids replaced, or else nil and an id that names no job.
local function resolve_needs(plan, tasks, absorbed, patched)
  local needs = {}
  for at, id in ipairs(plan.needs) do
    id = absorbed[id] or id
    if not tasks[id] and (patched[id] == false or call('HEXISTS', JOBS, id) == 0) then return nil, id end
    needs[at] = id
  end
  return table.concat(needs, SEP)
end

-- Returns the batch, or else nil and a refusal. `growth` is what the patches add to each queue.
local function judge(patched, growth)
  local ids, args, text, from = {}, {}, ARGV[3], 1
  for at = 1, request.total do ids[at], args[at], from = unpack_from('ss', text, from) end
  -- `reply` pairs the place of each job that is absorbed with the id that absorbs it.
  local batch = {ids = ids, args = args, skipped = {}, merges = {}, needs = {}, reply = {'stored'}}
  local records, tasks, taken, absorbed, sizes, at = fetch(JOBS, ids), {}, {}, {}, {}, 0

  local function absorb(id)
    batch.skipped[at] = true
    table.insert(batch.reply, at - 1)
    table.insert(batch.reply, id)
  end

  for run, plan in ipairs(request.plans) do
    local lane, created = lane_of(plan.lane), 0
    for _ = 1, request.counts[run] do
      at = at + 1
      local id = ids[at]
      local old = not tasks[id] and records[at] and patched[id] ~= false and decode(id, records[at])
      local task = tasks[id] or (old and lane_of(old.lane).task)
      local holder = not task and plan.dedupe and live_holder(plan, taken, patched)
      if old and old.origin == request.origin then
        tasks[id], batch.skipped[at] = task, true
      elseif task then
        if task ~= lane.task then return nil, {'taken', id, task} end
        absorb(id)
      elseif holder then
        absorbed[id], batch.merges[at] = holder, holder
        absorb(holder)
      else
        if absorbed[id] then absorbed[id] = nil end
        if plan.needs then
          local needs, missing = resolve_needs(plan, tasks, absorbed, patched)
          if missing then return nil, {'missing', missing} end
          batch.needs[at] = needs
        end
        if plan.dedupe then taken[plan.dedupe] = (type(plan.frees) == 'string' or plan.frees > 0) and id end
        tasks[id], created = lane.task, created + 1
        if plan.max_size then
          local queue = lane.queue
          sizes[queue] = sizes[queue] or tonumber(call('HGET', SIZES, queue)) or 0
          if sizes[queue] + (growth[queue] or 0) + created > plan.max_size then
            return nil, {'full', queue, plan.max_size}
          end
        end
      end
    end
    growth[lane.queue] = (growth[lane.queue] or 0) + created
  end
  return batch
end

local function merge(id, plan, args, run_at)
  local job = load_job(id)
  if type(key_frees(job)) ~= 'string' or job.started_at ~= NEVER then return end
  local keys = job.keys
  if plan.replace then
    if plan.max_wait then run_at = math.min(run_at, job.enqueued_at + plan.max_wait) end
    job.args, keys = place(ARGS, id, args, job.args), plan.keys
  elseif run_at >= job.run_at then
    return
  end
  local state = run_at <= now and READY or SCHEDULED
  local moves = (job.state == READY or job.state == SCHEDULED) and job.state ~= state
  if moves then release(job) else unindex(job) end
  if keys ~= job.keys or job.parked_on == EXPIRED then unpark(job) end
  if job.expires_at then set_expiry(job, job.expires_at + (run_at - job.run_at)) end
  job.run_at, job.keys = run_at, keys
  if moves then admit(job, state) else index(job) end
  save(job)
end

local function create(plan, id, args, seq, run_at, needs)
  local job = {
    id = id, state = WAITING, outcome = 0, version = 1, attempt = 0, priority = plan.priority, seq = seq,
    origin = request.origin, enqueued_at = now, run_at = run_at, started_at = NEVER, finished_at = NEVER, token = '',
    lane = plan.lane, keep = plan.keep, spec = plan.spec, args = place(ARGS, id, args), result = ABSENT,
    watched = plan.watched, dedupe = plan.dedupe, keys = plan.keys, lines = plan.lines,
  }
  if needs then
    job.has_needs = true
    defer('HSET', NEEDS, id, needs)
    mark(job)
  end
  if plan.expires then set_expiry(job, run_at + plan.expires) end
  if plan.dedupe then
    local timed = type(plan.frees) == 'number' and now + plan.frees
    defer('HSET', DEDUPE, plan.dedupe, cmsgpack.pack(id, timed or plan.frees))
    rank(SPENT, plan.dedupe, timed)
  end
  for _, line in ipairs(lines_of(job)) do defer('ZADD', line_key(line[1]), seq, id) end
  admit(job, needs and WAITING or run_at <= now and READY or SCHEDULED)
  store(job)
end

local function enqueue(batch)
  if request.total == 0 then return end
  local ids, args, skipped, origin = batch.ids, batch.args, batch.skipped, request.origin
  local before, last = call('INCRBY', PREFIX .. 'seq', digits(request.total)) - request.total, 0
  signal = true
  for run, plan in ipairs(request.plans) do
    local name, keep, spec, run_at = plan.lane, plan.keep, plan.spec, plan.at or now + plan.delay
    local lane, source = lane_of(name), PREFIX .. PLAIN .. name
    local plain = plan.plain and run_at <= now -- so that `create` would only store and count it
    if plain then changed_sources[PLAIN .. name] = true end
    for at = last + 1, last + request.counts[run] do
      local id = ids[at]
      if skipped[at] then
        if batch.merges[at] then merge(batch.merges[at], plan, args[at], run_at) end
      elseif plain then
        defer('HSET', JOBS, id, pack(
          RECORD, READY, 0, 1, 0, 0, before + at, origin, now, run_at, NEVER, NEVER,
          '', name, keep, spec, place(ARGS, id, args[at]), ABSENT
        ))
        defer('ZADD', source, digits(before + at), id)
        lane.size, lane.joined = lane.size + 1, true
      else
        create(plan, id, args[at], before + at, run_at, batch.needs[at])
        lane.joined = true
      end
    end
    last = last + request.counts[run]
  end
end

-- Runs a write that leaves no trace of its own by which to know a resend. Only one that landed needs a receipt.
local function with_receipt(write)
  local key = PREFIX .. 'receipt:' .. digits(request.origin)
  local receipt = call('GET', key)
  if receipt then return cmsgpack.unpack(receipt) end
  local reply = write()
  if reply[1] == 'stored' then call('SET', key, cmsgpack.pack(reply), 'PX', RECEIPT_MS) end
  return reply
end
