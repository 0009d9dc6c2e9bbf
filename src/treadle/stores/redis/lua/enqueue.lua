-- Storing new jobs. A script has no rollback, so `check_batch` decides what becomes of every job before `store_batch`
-- writes any.
--
-- The request has `total` jobs in `groups`, each of `count` jobs in a row that share a `template`: see `new_jobs` in
-- wire.py. ARGV[3] has each job's id and arguments, with a NUL after each.
--
-- When the same call also patches jobs, `patched` has by id each state that a patch changes, or false for a deletion.
-- `stops` has each stop request that a patch sets, or false for one that it clears.
--
-- import base: PREFIX, SEP, call, defer, digits, fetch, listeners, now, pack, request, unpack_from
-- import dedupe: key_frees, key_holder, state_frees_key, take_key
-- import gates: EXPIRED, leave_gates, leave_ordered_gate, place_job
-- import indexes: changed_sources, unindex_job
-- import jobs: ABSENT, JOB_LAYOUT, NEVER, decode_job, load_job, save_job, write_job, write_payload
-- import keys: ARGS, JOBS, NEEDS, QUEUE_SIZES, SEQ, UNRANKED
-- import lanes: lane_of
-- import ordered_gate_lists: ordered_gates_of
-- import receipts: read_receipt, write_receipt
-- import transitions: enter_state, leave_state, request_followup, set_expiry
-- export: check_batch, create_plain_job, read_new_jobs, store_batch, with_receipt

-- Returns the list of the new jobs' ids, and the list of their arguments.
local function read_new_jobs()
  local ids, args, text, from = {}, {}, ARGV[3], 1
  for at = 1, request.total do ids[at], args[at], from = unpack_from('ss', text, from) end
  return ids, args
end

-- Returns when a new job of the template expires, or nil for never.
local function expiry_of(template)
  return template.expires and (template.at or now + template.delay) + template.expires or nil
end

-- Returns the id of the job that absorbs a new one by the template's dedupe key, if any.
-- `taken` has each key that an earlier job of the batch took: that job's id, or false if it freed the key at once.
local function absorbing_job(template, taken, patched, stops)
  local key = template.dedupe.key
  if taken[key] ~= nil then return taken[key] end
  local id, frees = key_holder(key)
  if not id or (type(frees) == 'number' and frees <= now) then return nil end
  local state = patched[id]
  if state == false or (state and state_frees_key(state, frees)) then return nil end
  local job, stop = load_job(id), stops and stops[id]
  state = state or job.state
  if id == template.parent and state == ${RUNNING} then return nil end
  if state < ${FIRST_FINISHED} and job.expires_at and job.expires_at <= now then return nil end
  if stop == nil then stop = job.request end
  if stop and (stop ~= 'fail' or type(frees) == 'string') then return nil end
  return id
end

-- Says whether the job `id` may be replaced by one of the template, which it may not if their queues and their ordered
-- gates both differ. `latest` has by key the lane and ordered gates that earlier jobs of the batch gave its holder.
local function may_replace(id, template, latest)
  local key = template.dedupe.key
  local holder = latest[key] or load_job(id)
  if holder.lane ~= template.lane then return holder.ordered_gates == template.ordered_gates end
  latest[key] = template
  return true
end

-- Returns the template's dependencies as they are stored, or else nil and an id that names no job.
local function resolve_needs(template, task_of, absorbed_by, patched)
  local needs = {}
  for at, id in ipairs(template.needs) do
    id = absorbed_by[id] or id
    if not task_of[id] and (patched[id] == false or call('HEXISTS', JOBS, id) == 0) then return nil, id end
    needs[at] = id
  end
  return table.concat(needs, SEP)
end

-- Decides what becomes of each new job, and writes nothing. Returns the batch, or else nil and the reply that refuses
-- it. `growth` has by queue how many unfinished jobs the call's patches add.
local function check_batch(patched, growth, stops)
  local ids, args = read_new_jobs()
  local batch = {
    ids = ids, args = args,
    -- These three go by a job's position.
    skipped = {}, -- true if the job is not to be created
    merges = {}, -- the id of the job that absorbs it by its dedupe key
    needs = {},
    reply = {'stored'}, -- then for each absorbed job, its position from 0 and the id that absorbs it
  }
  local existing, at = fetch(JOBS, ids), 0
  local task_of = {} -- by id, for the jobs of the batch so far that will exist
  local taken, latest, absorbed_by, sizes = {}, {}, {}, {}

  -- Notes that the job `id` absorbs the current one.
  local function absorb_into(id)
    batch.skipped[at] = true
    table.insert(batch.reply, at - 1)
    table.insert(batch.reply, id)
  end

  for _, group in ipairs(request.groups) do
    local template = group.template
    local lane, dedupe, created = lane_of(template.lane), template.dedupe, 0
    for _ = 1, group.count do
      at = at + 1
      local id = ids[at]
      local old = not task_of[id] and existing[at] and patched[id] ~= false and decode_job(id, existing[at])
      local task = task_of[id] or (old and lane_of(old.lane).task)
      local absorber = not task and dedupe and absorbing_job(template, taken, patched, stops)
      if absorber and dedupe.replace and not may_replace(absorber, template, latest) then absorber = nil end
      if old and old.origin == request.origin then -- this call is a resend, and its first copy stored the job
        task_of[id], batch.skipped[at], batch.is_resend = task, true, true
      elseif task then
        if task ~= lane.task then return nil, {'taken', id, task} end
        absorb_into(id)
      elseif absorber then
        absorbed_by[id], batch.merges[at] = absorber, absorber
        absorb_into(absorber)
      else
        if absorbed_by[id] then absorbed_by[id] = nil end
        if template.needs then
          local needs, missing = resolve_needs(template, task_of, absorbed_by, patched)
          if missing then return nil, {'missing', missing} end
          batch.needs[at] = needs
        end
        if dedupe then
          latest[dedupe.key] = template
          local is_live = (expiry_of(template) or math.huge) > now
          taken[dedupe.key] = is_live and (type(dedupe.frees) == 'string' or dedupe.frees > 0) and id
        end
        task_of[id], created = lane.task, created + 1
        if template.max_size then
          local queue = lane.queue
          sizes[queue] = sizes[queue] or tonumber(call('HGET', QUEUE_SIZES, queue)) or 0
          if sizes[queue] + (growth[queue] or 0) + created > template.max_size then
            return nil, {'full', queue, template.max_size}
          end
        end
      end
    end
    growth[lane.queue] = (growth[lane.queue] or 0) + created
  end
  return batch
end

-- Has a job leave its ordered gates and join the template's at `place`. The job must be out of its indexes.
local function replace_ordered_gates(job, template, place)
  leave_gates(job)
  for _, ordered in ipairs(ordered_gates_of(job)) do leave_ordered_gate(ordered.gate, job.id) end
  job.ordered_gates = template.ordered_gates
  for _, ordered in ipairs(ordered_gates_of(job)) do defer('ZADD', ordered.key, place, job.id) end
end

-- Changes the job `id` for a new job that it absorbs by its dedupe key, as `Dedupe` describes.
local function merge_into(id, template, args, seq, run_at)
  local job, dedupe, expires_at = load_job(id), template.dedupe, expiry_of(template)
  if job.started_at ~= NEVER then return end
  local is_extended = job.expires_at and (expires_at or math.huge) > job.expires_at
  local takes_run_at = type(key_frees(job)) == 'string' and (dedupe.replace or run_at < job.run_at)
  if not (is_extended or takes_run_at) then return end
  local keys, replaces = job.keys, takes_run_at and dedupe.replace
  if replaces then
    if dedupe.max_wait then run_at = math.min(run_at, job.enqueued_at + dedupe.max_wait) end
    job.args, keys = write_payload(ARGS, id, args, job.args), template.keys
  elseif not takes_run_at then
    run_at = job.run_at
  end
  local state = run_at <= now and ${READY} or ${SCHEDULED}
  local changes_state = takes_run_at and (job.state == ${READY} or job.state == ${SCHEDULED}) and job.state ~= state
  if changes_state then leave_state(job) else unindex_job(job) end
  if keys ~= job.keys or (is_extended and job.parked_on == EXPIRED) then leave_gates(job) end
  if replaces and job.ordered_gates ~= template.ordered_gates then
    replace_ordered_gates(job, template, seq)
  end
  if is_extended then set_expiry(job, expires_at) end
  job.run_at, job.keys = run_at, keys
  if changes_state then enter_state(job, state) else place_job(job) end
  save_job(job)
end

-- Stores, indexes and counts a new job of any template.
local function create_job(template, id, args, seq, run_at, needs)
  local job = {
    id = id, state = ${WAITING}, outcome = 0, version = 1, attempt = 0, priority = template.priority, seq = seq,
    origin = request.origin, enqueued_at = now, run_at = run_at, started_at = NEVER, finished_at = NEVER, token = '',
    lane = template.lane, keep = template.keep, spec = template.spec, args = write_payload(ARGS, id, args),
    result = ABSENT, has_followup = template.has_followup, dedupe_key = template.dedupe and template.dedupe.key,
    keys = template.keys, ordered_gates = template.ordered_gates,
  }
  if needs then
    job.has_needs = true
    defer('HSET', NEEDS, id, needs)
    request_followup(job)
  end
  if template.expires then set_expiry(job, run_at + template.expires) end
  if template.dedupe then take_key(id, template.dedupe) end
  for _, ordered in ipairs(ordered_gates_of(job)) do defer('ZADD', ordered.key, seq, id) end
  enter_state(job, needs and ${WAITING} or run_at <= now and ${READY} or ${SCHEDULED})
  write_job(job)
end

-- Stores and indexes a new job that is plain, due and of priority 0: the fast path of `create_job`.
-- The caller counts the job, and updates BUSY_SOURCES.
local function create_plain_job(template, id, args, seq, run_at, source_key)
  local outcome, version, attempt, priority, token = 0, 1, 0, 0, ''
  defer('HSET', JOBS, id, pack(
    JOB_LAYOUT, ${READY}, outcome, version, attempt, priority, seq, request.origin, now, run_at, NEVER, NEVER,
    token, template.lane, template.keep, template.spec, write_payload(ARGS, id, args), ABSENT
  ))
  defer('ZADD', source_key, digits(seq), id)
end

-- Writes a batch that `check_batch` returned.
local function store_batch(batch)
  if request.total == 0 then return end
  local ids, args, skipped = batch.ids, batch.args, batch.skipped
  local last_seq, done = call('INCRBY', SEQ, digits(request.total)) - request.total, 0
  listeners.should_wake = true
  for _, group in ipairs(request.groups) do
    local template = group.template
    local lane, run_at = lane_of(template.lane), template.at or now + template.delay
    local is_plain, source_key = group.is_plain_when_due and run_at <= now, PREFIX .. UNRANKED .. lane.name
    if is_plain then changed_sources[UNRANKED .. lane.name] = true end
    for at = done + 1, done + group.count do
      if skipped[at] then
        if batch.merges[at] then merge_into(batch.merges[at], template, args[at], last_seq + at, run_at) end
      elseif is_plain then
        create_plain_job(template, ids[at], args[at], last_seq + at, run_at, source_key)
        lane.size, lane.may_be_new = lane.size + 1, true
      else
        create_job(template, ids[at], args[at], last_seq + at, run_at, batch.needs[at])
        lane.may_be_new = true
      end
    end
    done = done + group.count
  end
end

-- Runs `write` and keeps its reply for a while, so that a resend of this call gets that reply and writes nothing.
-- A refusal wrote nothing, and so needs no receipt.
local function with_receipt(write)
  local name = 'call:' .. digits(request.origin)
  local receipt, began_at = read_receipt(name)
  if receipt then return cmsgpack.unpack(receipt) end
  local reply = write()
  if type(reply) == 'table' and reply[1] == 'stored' then write_receipt(name, cmsgpack.pack(reply), began_at) end
  return reply
end
