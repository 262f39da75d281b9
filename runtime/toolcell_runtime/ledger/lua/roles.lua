-- Heartbeats, and the sweep that each one carries: any one live role keeps the whole ledger moving.

local SWEEP_BATCH = 200
local IN_USE_SECONDS = 60  -- How much longer a workspace is kept while a call is writing to it.
local GRACE_MS = 3000  -- Three heartbeats of the slowest role, whatever the sweeper's own lease.

local faults

-- A damaged record is reported, and stops neither the heartbeat nor the rest of the sweep.
local function try(chore, subject, ...)
  local done, fault = pcall(chore, subject, ...)
  if not done then faults[#faults + 1] = subject .. ': ' .. tostring(fault) end
end

local function for_each_due(timetable, time, chore, ...)
  for _, entry in ipairs(r('ZRANGE', key(timetable), '-inf', time, 'BYSCORE', 'LIMIT', 0, SWEEP_BATCH)) do
    r('ZREM', key(timetable), entry)
    try(chore, entry, ...)
  end
end

local function drop_unwanted(id)
  local work = read_work(id)
  if work and work.state ~= 'assigned' then withdraw(work, 'cancelled', 'The caller stopped waiting.') end
end

local function end_lease(id, max_lost)
  local work = require_work(id)
  if work and work.state == 'assigned' then take_back(work, max_lost) end
end

local function end_delay(id)
  local work = require_work(id)
  if work and work.state == 'delayed' then enqueue(work) end
end

local function remove_role(id, max_lost)
  for _, queue in ipairs(cjson.decode(r('HGET', key('role', id), 'queues') or '[]')) do
    r('SREM', key('servers', queue), id)
  end
  r('ZREM', key('roles'), id)
  local stack = r('HGET', key('role', id), 'stack')
  if stack == '' then r('SET', key('last_retention', stack), retention_seconds(stack)) end
  r('ZREM', key('retentions', stack or ''), id)
  stop_hosting(id)
  forget_memory(id)
  r('DEL', key('role', id))
  for _, work_id in ipairs(r('HKEYS', key('held', id))) do try(end_lease, work_id, max_lost) end
  r('DEL', key('held', id), key('warm', id), key('inbox', id))
end

local function expire(entry)
  local kind, name = string.match(entry, '(%a+) (.*)')
  if expirers[kind] then return expirers[kind](name) end
  if kind == 'session' then return expire_session(name) end
  if kind == 'line' then return advance_line(name) end
  if kind == 'approval' then return expire_approval(name) end
  if kind == 'account' then return expire_account(name) end
  local job = kind == 'job' and read_job(name)
  if r('EXISTS', key('line', job and job.tenant .. '/' .. name or name)) == 1 then
    keep_for(IN_USE_SECONDS, kind, name)
  elseif job then
    delete_job(job)
  elseif kind == 'job' then
    forget_job(name, r('HGET', key('account', name), 'tenant') or '')
  elseif kind == 'workspace' then
    r('HDEL', key('workspaces'), name)
    close_account(entry)
  elseif r('HEXISTS', key('pins'), name) == 0 then
    r('UNLINK', key('bundle', name))
    close_account(entry)
  end
end

local function adopt(id, stack, heir)
  leave_stack({id = id, stack = stack})
  move_job(read_job(id), heir)
end

-- Moves a batch of the jobs of each stack that has ended to the stack `heir`.
local function adopt_orphans(heir)
  for _, stack in ipairs(r('SMEMBERS', key('stacks'))) do
    if stack ~= heir and not stack_is_alive(stack) then
      for _, id in ipairs(r('SRANDMEMBER', key('stack', stack), SWEEP_BATCH)) do try(adopt, id, stack, heir) end
    end
  end
end

-- For a server on the embedded stack, whose callers do not wait at their jobs as a client does. It takes over
-- every tenant's, a batch at a time. Returns whether the stack has jobs to run.
function ops.adopt_jobs(options)
  faults = {}
  -- Just after Redis has been away, a live stack may not yet have renewed its leases.
  if stack_is_alive(options.stack) and r('EXISTS', key('grace')) == 0 then adopt_orphans(options.stack) end
  return r('EXISTS', key('stack', options.stack))
end

-- If nobody has swept for a while, Redis itself may have been away. Live roles then get time to renew.
local function may_expire(role)
  local last = tonumber(r('SET', key('swept'), now, 'GET') or 0)
  if now - last > 3 * role.beat then r('SET', key('grace'), 1, 'PX', GRACE_MS) end
  return r('EXISTS', key('grace')) == 0
end

local function release_limited(queue)
  local model = string.match(queue, '^(.*)/limited$')
  if model then return make_reservations(queue, model) end
  if string.find(queue, '/calls$') then release_calls(queue) end
end

local function sweep(role)
  if may_expire(role) then
    for_each_due('roles', now, remove_role, role.max_lost)
    for_each_due('leases', now, end_lease, role.max_lost)
    for_each_due('wanted', now, drop_unwanted)
    if role.stack == '' then adopt_orphans('') end
  end
  for _, queue in ipairs(r('SMEMBERS', key('queues'))) do try(release_limited, queue) end
  for_each_due('delayed', now, end_delay)
end

-- A role that has left a message unread for two heartbeats gets no more until it reads again.
local function is_consuming(role)
  local name, oldest = key('role', role.id), r('LINDEX', key('inbox', role.id), -1)
  local mark = oldest and redis.sha1hex(oldest) or ''
  if mark == '' or mark ~= r('HGET', name, 'unread') then
    r('HSET', name, 'unread', mark, 'unread_since', now)
  end
  return now - r('HGET', name, 'unread_since') < 2 * role.beat
end

-- Returns replies.py's `Heartbeat`.
function ops.beat(role)
  faults = r('LPOP', key('faults'), 100) or {}
  announce_limits(role)
  for_each_due('expires', now, expire)
  r('ZADD', key('retentions', role.stack), role.retention, role.id)
  -- Format 1 recorded when each thing was last used, and not how long it was to be kept.
  local longest_ms = 1000 * math.max(retention_seconds(role.stack), DEFAULT_RETENTION_SECONDS)
  for_each_due('expiring', now - longest_ms, function(entry) r('ZADD', key('expires'), 'GT', now, entry) end)
  local consuming = is_consuming(role)
  local slots, queues, lost = consuming and role.slots or 0, {role.id}, {}
  for _, queue in ipairs(role.queues) do queues[#queues + 1] = role.stack .. '/' .. queue end
  for _, queue in ipairs(queues) do r('SADD', key('servers', queue), role.id) end
  write_hash(key('role', role.id), {
    stack = role.stack,
    queues = cjson.encode(queues),
    slots = slots,
    lease = role.lease,
    fresh_until = now + 3 * role.beat,
    report = role.report,
    outage = role.outage,
    message = role.message,
    store = role.store or '',
  })
  if role.store then r('SET', key('last_store'), role.store) end
  -- A draining worker keeps its sessions' calls waiting until it has saved and released each session.
  if consuming and role.outage == '' then r('HSET', key('role', role.id), 'hosts', 1) else stop_hosting(role.id) end
  r('ZADD', key('roles'), now + role.lease, role.id)
  if role.memory then record_memory(role.id, role.memory, role.sessions) end
  r('DEL', key('warm', role.id))
  for _, toolset in ipairs(role.warm) do r('SADD', key('warm', role.id), toolset) end
  for _, lease in ipairs(role.leases) do
    if redis.pcall('HGET', key('work', lease.id), 'token') == lease.token then
      r('ZADD', key('leases'), now + role.lease, lease.id)
    else
      lost[#lost + 1] = lease.id .. '@' .. lease.token
    end
  end
  sweep(role)
  freed[role.id] = true
  local next_due = r('ZRANGE', key('delayed'), 0, 0, 'WITHSCORES')[2]
  if r('ZCOUNT', key('expires'), '-inf', now) > 0 then next_due = now end  -- There was more than one batch.
  local held, current = r('HLEN', key('held', role.id)), read_role(role.id)
  local next_due_ms = next_due and math.ceil(next_due - now) or role.beat
  return {lost, held, next_due_ms, faults, shortfall_of(current), warn_of_long_wait(current) or ''}
end

-- For a change that should not wait for the next heartbeat. Returns memory.py's `Shortfall`.
function ops.report_memory(role)
  if not r('ZSCORE', key('roles'), role.id) then return {} end
  record_memory(role.id, role.memory, role.sessions)
  fill_slots(role.id)
  return shortfall_of(read_role(role.id))
end

-- Work that has not begun, or is harmless, waits again with another footprint. That does not count as an attempt.
ops.restate_footprint = leased(function(work, options)
  drop_presumption(work)
  unschedule(work)
  work.footprint, work.restated, work.attempt = options.footprint, options.is_changed and 1 or nil, work.attempt - 1
  write_hash(key('work', work.id), {footprint = work.footprint, restated = work.restated, attempt = work.attempt})
  enqueue(work, not options.is_changed and work.since)
end)

function ops.leave(role)
  remove_role(role.id)
end

function ops.ping(options)
  if r('EXISTS', key('role', options.role)) == 0 then return end
  send_task(options.role, {task = 'toolcell.ping', title = 'toolcell.ping', id = options.id, ticket = options.id})
end

function ops.answer_ping(options)
  r('RPUSH', key('result', options.id), 'pong')
  r('EXPIRE', key('result', options.id), 60)
end

-- For Celery's `revoke`. Revoking a step cancels its job. Returns whether the id is known.
function ops.revoke(options)
  local id = string.match(options.id, '^[^@]*')
  local job, work = read_job(id), read_work(id)
  if job then
    cancel_job(job)
  elseif work then
    withdraw(work, 'cancelled', 'An operator revoked the call.')
  end
  return (job or work) ~= nil
end

-- Adds a row for each lane in which work waits for a slot.
local function describe_lanes(queue, rows)
  for _, tenant in ipairs(r('LRANGE', key('tenants', queue), 0, -1)) do
    for _, name in ipairs(r('LRANGE', key('lanes', queue, tenant), 0, -1)) do
      local lane = key('lane', queue, name)
      local first = read_work(r('ZRANGE', lane, 0, 0)[1] or '')
      if first and first.state == 'ready' then
        rows[#rows + 1] = {first.queue, r('ZCARD', lane), math.max(0, math.floor(now - first.since / 1000))}
      end
    end
  end
end

-- Returns replies.py's `StatusReply`.
function ops.status()
  local roles, lanes = {}, {}
  for i, id in ipairs(r('ZRANGE', key('roles'), now, '+inf', 'BYSCORE')) do
    local role = read_role(id)
    local used = role.memory and survey_engine(role).busy + role.engine.idle or 0
    roles[i] = {r('HGET', key('role', id), 'report'), role.slots, role.slots - role.free, used}
  end
  for _, queue in ipairs(r('SMEMBERS', key('queues'))) do describe_lanes(queue, lanes) end
  return {roles, lanes}
end
