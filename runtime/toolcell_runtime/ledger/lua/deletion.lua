-- Deleting a job or a group before it expires.
--
-- A group goes a batch at a time. What is left is due in `expires`, so heartbeats finish it if its client dies.

local DELETE_BATCH = 25  -- Jobs in one operation, however many groups are being deleted.
local WITHDRAW_BATCH = 500
local MAX_HEIRS = 20
local LATE_SECONDS = 120

local last_batch_us

-- Direct calls and uploads may be using a job's workspace. One that landed later would bring it back.
local function clear_line(workspace)
  for _, id in ipairs(r('LRANGE', key('line', workspace), 0, WITHDRAW_BATCH - 1)) do
    local work = read_work(id)
    if work then withdraw(work, 'cancelled', 'The job whose workspace this call needed was deleted.') end
  end
  if r('EXISTS', key('line', workspace)) == 1 then expire_now('workspace', workspace) end
end

local function erase_job(job)
  cancel_job(job)
  clear_line(job.tenant .. '/' .. job.id)
  delete_results(job.tenant .. '/' .. job.id)
  -- A role may be about to store a value for it, or for one of its sub-agents.
  for _, id in ipairs(r('HVALS', key('job', job.id, 'agents'))) do
    r('SET', key('deleted', id), 1, 'EX', LATE_SECONDS)
  end
  r('SET', key('deleted', job.id), 1, 'EX', LATE_SECONDS)
  delete_job(job)
  announce(job, 'deleted')
  r('ZREM', key('expires'), 'job ' .. job.id)
  note_deletion()
end

-- Some of the jobs whose conversations include this one's.
local function heirs_of(id)
  local heirs, deleted = {}, {id}
  for _ = 1, PAGE do
    local earlier = table.remove(deleted)
    if not earlier or #heirs >= MAX_HEIRS then break end
    for _, later in ipairs(r('SRANDMEMBER', key('continuations', earlier), MAX_HEIRS)) do
      table.insert(r('EXISTS', key('job', later)) == 1 and heirs or deleted, later)
    end
  end
  return heirs
end

-- Returns the jobs that still hold its conversation. A job that is gone already is no error, as this may be a repeat.
function ops.delete_job(options)
  local job = read_job(options.job)
  if job and job.tenant == options.tenant then
    if job.ancestors then refuse('sub_agent', string.match(job.ancestors, '%S+$')) end
    erase_job(job)
  end
  return r('HGET', key('account', options.job), 'tenant') == options.tenant and heirs_of(options.job) or {}
end

local function delete_some_of(tenant, group)
  local list = jobs_of_group(tenant, group)
  for _, id in ipairs(last_batch_us ~= now_us and r('ZRANGE', list, 0, DELETE_BATCH - 1) or {}) do
    local job = read_job(id)
    if job then erase_job(job) else forget_job(id, tenant) end
    r('ZREM', list, id)
  end
  last_batch_us = now_us
  if not drop_group_if_empty(tenant, group) then expire_now('group', tenant .. ' ' .. group) end
end

function expirers.group(name)
  local tenant, group = string.match(name, '(%S+) (.*)')
  if r('EXISTS', jobs_of_group(tenant, group)) == 0 then return drop_group(tenant, group) end
  if is_being_deleted(tenant, group) then delete_some_of(tenant, group) end
end

-- Returns how many jobs it has.
function ops.delete_group(options)
  r('HSET', key('group', options.tenant, options.group), 'deleting', 1)
  r('HDEL', key('group', options.tenant, options.group), 'retention')
  expire_now('group', options.tenant .. ' ' .. options.group)
  note_deletion()
  return r('ZCARD', jobs_of_group(options.tenant, options.group))
end

-- Does what a heartbeat would, since no role may be running. Returns whether there is more: of the group if one is
-- named, and of anything else that is due, such as a deleted job's sub-agents.
function ops.continue_deletion(options)
  faults = {}
  for_each_due('expires', now, expire)
  for _, fault in ipairs(faults) do r('RPUSH', key('faults'), fault) end
  if is_being_deleted(options.tenant, options.group) then return true end
  local due = r('ZRANGE', key('expires'), '-inf', now, 'BYSCORE', 'LIMIT', 0, SWEEP_BATCH)
  for _, entry in ipairs(due) do
    if string.find(entry, '^job ') or string.find(entry, '^account ') then return true end
  end
  return false
end
