-- Moving jobs from a stack that has ended to one that runs.

-- A stack is one embedded client's own roles or, with the empty id, the roles that all clients share.
local function stack_is_alive(stack)
  for _, id in ipairs(r('ZRANGE', key('roles'), now, '+inf', 'BYSCORE')) do
    if r('HGET', key('role', id), 'stack') == stack then return true end
  end
  return false
end

local function move_work(work, stack)
  if work.state == 'ready' then leave_lane(work) end
  work.stack = stack
  r('HSET', key('work', work.id), 'stack', stack)
  if work.state == 'ready' then enqueue(work) end
end

local function move_job(job, stack)
  leave_stack(job)
  r('SADD', key('stack', stack), job.id)
  r('SADD', key('stacks'), stack)
  r('HSET', key('job', job.id), 'stack', stack)
  for _, work in ipairs(work_of(job)) do move_work(work, stack) end
  for _, id in ipairs(r('HVALS', key('job', job.id, 'agents'))) do
    local agent = r('SISMEMBER', key('stack', job.stack), id) == 1 and read_job(id)
    if agent then move_job(agent, stack) end
  end
end
