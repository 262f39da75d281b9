-- Heartbeats, and the sweep that each one carries: any one live role keeps the whole ledger moving.

local SWEEP_BATCH = 200
local BRIEFLY = 2  -- Seconds that the result of withdrawn work is kept, so that its key is soon free again.

local function due(name, time)
  return r('ZRANGE', key(name), '-inf', time, 'BYSCORE', 'LIMIT', 0, SWEEP_BATCH)
end

local function withdraw(work, kind, message)
  if not work.once then work.keep = BRIEFLY end
  settle(work, failed_result(work, kind, message))
end

local function remove_role(id, max_lost)
  for _, queue in ipairs(cjson.decode(r('HGET', key('role', id), 'queues') or '[]')) do
    r('SREM', key('servers', queue), id)
  end
  r('ZREM', key('roles'), id)
  r('DEL', key('role', id))
  for _, work_id in ipairs(r('HKEYS', key('held', id))) do take_back(read_work(work_id), max_lost) end
  r('DEL', key('warm', id), key('inbox', id), '_kombu.binding.' .. key('inbox', id))
end

local function expire(entry)
  local kind, name = string.match(entry, '(%a+) (.*)')
  r('ZREM', key('expiring'), entry)
  if kind == 'job' then
    delete_job(read_job(name))
  elseif kind == 'workspace' then
    r('HDEL', key('workspaces'), name)
  elseif r('HEXISTS', key('pins'), name) == 0 then
    r('UNLINK', key('bundle', name))
  end
end

local function adopt_orphans()
  for _, site in ipairs(r('SMEMBERS', key('sites'))) do
    if site ~= '' and not site_is_alive(site) then
      local orphans = r('SRANDMEMBER', key('site', site), SWEEP_BATCH)
      for _, id in ipairs(orphans) do move_job(read_job(id), '') end
      if #orphans == 0 then r('SREM', key('sites'), site) end
    end
  end
end

-- After a silence Redis itself may have been away, so the living get time to renew before any lease expires.
local function leases_can_expire(role)
  local last = tonumber(r('SET', key('swept'), now, 'GET') or 0)
  if now - last > 3 * role.beat then r('SET', key('grace'), 1, 'PX', math.ceil(3 * role.beat)) end
  return r('EXISTS', key('grace')) == 0
end

local function sweep(role)
  if leases_can_expire(role) then
    for _, id in ipairs(due('roles', now)) do remove_role(id, role.max_lost) end
    for _, id in ipairs(due('leases', now)) do take_back(read_work(id), role.max_lost) end
    for _, id in ipairs(due('wanted', now)) do
      local work = read_work(id)
      r('ZREM', key('wanted'), id)
      if work and work.state ~= 'assigned' then withdraw(work, 'cancelled', 'The caller stopped waiting.') end
    end
  end
  for _, id in ipairs(due('delayed', now)) do
    r('ZREM', key('delayed'), id)
    enqueue(read_work(id))
  end
  for _, entry in ipairs(due('expiring', now - role.retention)) do expire(entry) end
  if role.site == '' then adopt_orphans() end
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

-- Returns the tokens that the role no longer holds, how much it does hold, and the wait until delayed work is due.
function ops.beat(role)
  local queues, lost = {}, {}
  for i, queue in ipairs(role.queues) do
    queues[i] = role.site .. '/' .. queue
    r('SADD', key('servers', queues[i]), role.id)
  end
  write_hash(key('role', role.id), {
    site = role.site,
    queues = cjson.encode(queues),
    slots = is_consuming(role) and role.slots or 0,
    lease = role.lease,
    fresh_until = now + 3 * role.beat,
    report = role.report,
  })
  r('ZADD', key('roles'), now + role.lease, role.id)
  r('DEL', key('warm', role.id))
  for _, toolset in ipairs(role.warm) do r('SADD', key('warm', role.id), toolset) end
  for _, lease in ipairs(role.leases) do
    if r('HGET', key('work', lease.id), 'token') == lease.token then
      r('ZADD', key('leases'), now + role.lease, lease.id)
    else
      lost[#lost + 1] = lease.id .. '@' .. lease.token
    end
  end
  sweep(role)
  freed[role.id] = true
  local next_due = r('ZRANGE', key('delayed'), 0, 0, 'WITHSCORES')[2]
  return {lost, r('HLEN', key('held', role.id)), next_due and math.ceil(next_due - now) or role.beat}
end

function ops.leave(role)
  remove_role(role.id)
end

function ops.ping(options)
  send_task(options.role, 'ping', options.id, options.id)
end

local function queue_status(queue)
  local depth, oldest = 0, now
  for _, tenant in ipairs(r('LRANGE', key('tenants', queue), 0, -1)) do
    for _, name in ipairs(r('LRANGE', key('lanes', queue, tenant), 0, -1)) do
      local lane = key('lane', queue, name)
      depth = depth + r('ZCARD', lane)
      oldest = math.min(oldest, r('HGET', key('work', r('ZRANGE', lane, 0, 0)[1]), 'since') / 1000)
    end
  end
  return {queue, depth, math.floor(now - oldest)}
end

function ops.status()
  local roles, queues = {}, {}
  for i, id in ipairs(r('ZRANGE', key('roles'), now, '+inf', 'BYSCORE')) do
    local role = read_role(id)
    roles[i] = {r('HGET', key('role', id), 'report'), role.slots, role.slots - role.free}
  end
  for i, queue in ipairs(r('SMEMBERS', key('queues'))) do queues[i] = queue_status(queue) end
  return {roles, queues}
end
