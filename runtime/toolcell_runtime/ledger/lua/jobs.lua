-- A job's life. An unfinished job always has exactly one of these: a step, running calls, or pending approvals.

local COUNTED_BYTES = 1024  -- A smaller result that is soon read is not charged to its tenant, to save the writes.

local JOB_PARTS = {  -- Beside its events and its messages (history.lua).
  'open',  -- The calls that have no result.
  'running',  -- Those of them that have been started.
  'pending', 'decided',  -- Approvals.
  'sessions',  -- The sessions that end with the job.
  'over',  -- A list that gets an item at the end, for callers that wait for the result alone.
}
local JOB_FIELDS = {
  'format', 'tenant', 'stack', 'group', 'model', 'status', 'created', 'finished', 'retention',
  'cursor',  -- The id of the event that begins the current turn.
}

local function read_job(id)
  local job = read_record('job', id, JOB_FIELDS)
  check_format(job and job.format)
  return job and job.tenant and job.model and job.created and job or nil
end

local function lists_of(job, status)
  return {key('jobs', job.tenant, status, ''), job.group and key('jobs', job.tenant, status, job.group)}
end

-- The only place where a job's status changes.
local function set_status(job, status)
  if job.status == status then return end
  if job.status then
    for _, list in ipairs(lists_of(job, job.status)) do r('ZREM', list, job.id) end
  end
  for _, list in ipairs(lists_of(job, status)) do r('ZADD', list, job.created, job.id) end
  r('HSET', key('job', job.id), 'status', status)
  job.status = status
  announce(job, 'status')
end

local function pin_bundles(job, change)
  for _, bundle in ipairs(cjson.decode(r('HGET', key('job', job.id), 'bundles'))) do
    if r('HINCRBY', key('pins'), bundle, change) == 0 then r('HDEL', key('pins'), bundle) end
    keep_for(retention_seconds(job.stack, job.retention), 'bundle', bundle)
  end
end

local function add_job_session(job, id)
  r('SADD', key('job', job.id, 'sessions'), id)
  r('HSET', key('session', id), 'tenant', job.tenant, 'job', job.id)
end

-- Older jobs go first in a lane, so that a backlog finishes jobs and does not half-finish them all.
local function add_job_work(job, id, work)
  work.tenant, work.stack, work.job, work.rank = job.tenant, job.stack, job.id, job.created
  work.lane = job.tenant .. ' ' .. (job.group and 'bulk ' or 'job ') .. (work.toolset or '') .. work.name
  if job.finished then work.lane = job.tenant .. ' closing' end  -- Or new jobs would wait behind cancelled ones.
  if work.session and string.find(work.session, job.id .. '.', 1, true) then add_job_session(job, work.session) end
  add_work(id, work)
end

-- A job's step has the job's own id.
local function queue_step(job)
  add_job_work(job, job.id, {kind = 'step', queue = 'steps', name = job.model})
end

local function work_of(job)
  local found = {read_work(job.id)}
  for _, id in ipairs(r('SMEMBERS', key('job', job.id, 'running'))) do found[#found + 1] = require_work(id) end
  return found
end

local function record_result(job_id, call_id, name, result, spans)
  add_event(job_id, '{"type":"tool_result","call_id":' .. cjson.encode(call_id) .. ',"name":' ..
    cjson.encode(name) .. ',"spans":' .. (spans or '[]') .. ',"result":' .. result .. '}')
  r('HDEL', key('job', job_id, 'open'), call_id)
end

local function failed_result(work, kind, message)
  return cjson.encode({
    error = {kind = kind, message = message, may_have_run = work.once ~= nil},
    attempts = tonumber(work.attempt or 0),
    files_discarded = work.writes and work.attempt and not work.session or nil,
  })
end

-- Whatever ends a job, each of its calls has one result before the last event.
local function finish_job(job, status, event)
  local open = r('HGETALL', key('job', job.id, 'open'))
  for i = 1, #open, 2 do
    local work = read_work(open[i])
    if work then remove_work(work) end
    local result = failed_result(work or {}, 'cancelled', 'The job ended before this call had a result.')
    record_result(job.id, open[i], open[i + 1], result)
  end
  for _, session in ipairs(r('SMEMBERS', key('job', job.id, 'sessions'))) do end_session(session) end
  r('DEL', key('job', job.id, 'running'), key('job', job.id, 'pending'))
  add_event(job.id, event)
  job.finished = now
  r('HSET', key('job', job.id), 'finished', now)
  r('RPUSH', key('job', job.id, 'over'), 1)
  set_status(job, status)
  pin_bundles(job, -1)
  keep_for(retention_seconds(job.stack, job.retention), 'job', job.id)
end

-- Ends a job from outside its loop. One more step follows, which exports the job's trace.
local function stop_job(job, status, result)
  local step = read_work(job.id)
  if step then remove_work(step) end
  result.usage = job_usage(job.id)
  finish_job(job, status, cjson.encode({type = 'finish', result = result}))
  queue_step(job)
end

local function leave_stack(job)
  r('SREM', key('stack', job.stack), job.id)
  if r('EXISTS', key('stack', job.stack)) == 0 then r('SREM', key('stacks'), job.stack) end
end

-- Ends a finished job's last step. Until now the job stays with its stack, so that this step too can be adopted.
local function close_job(job)
  local step = read_work(job.id)
  if step then remove_work(step) end
  leave_stack(job)
end

local function delete_job(job)
  if job.stack then close_job(job) end  -- A job that format 1 closed has none.
  for _, status in ipairs({'', job.status}) do
    for _, list in ipairs(lists_of(job, status)) do r('ZREM', list, job.id) end
  end
  drop_group_if_empty(job.tenant, job.group)
  for _, session in ipairs(r('SMEMBERS', key('job', job.id, 'sessions'))) do delete_session(session) end
  for _, part in ipairs(JOB_PARTS) do r('UNLINK', key('job', job.id, part)) end
  r('UNLINK', key('job', job.id))
  r('HDEL', key('workspaces'), job.tenant .. '/' .. job.id)
  expire_account(job.id)
end

-- Deletes what is left of a job whose own record is lost.
local function forget_job(id, tenant, stack)
  for _, status in ipairs({'queued', 'running', 'waiting', 'succeeded', 'failed', 'cancelled'}) do
    delete_job({id = id, tenant = tenant, stack = stack, status = status})
  end
  report_damage(id)
end

local function job_of(work)
  return read_job(work.job) or forget_job(work.job, work.tenant, work.stack)
end

local function inherit(job, earlier)
  continue_history(job.id, earlier)
  if read_session(code_session_of(earlier.id)) then
    add_job_session(job, code_session_of(job.id))
    copy_save(code_session_of(earlier.id), code_session_of(job.id))
  end
end

-- A failure with no effect is void: it does not use up its key, so the same key may try again.
local function keep_result(work, result)
  r('ZREM', key('wanted'), work.id)
  r('RPUSH', key('result', work.id), result)
  r('EXPIRE', key('result', work.id), work.keep)
  notify(work.id)
  if work.tenant and (work.key or work.void or #result > COUNTED_BYTES or has_reference(result)) then
    open_account(work.id, work.tenant)
    charge(work.id, #result)
    r('ZADD', key('expires'), now + work.keep * 1000, 'account ' .. work.id)
  end
  if not work.key then return end
  if work.void and not work.once then r('SET', key('void', work.id), 1, 'EX', work.keep) end
  extend_expiry(key('key', work.key), work.keep)
end

-- Gives work its one result. The last result of a batch queues the job's next step.
local function settle(work, result, spans)
  remove_work(work)
  if not work.job then return keep_result(work, result) end
  record_result(work.job, work.id, work.name, result, spans)
  r('SREM', key('job', work.job, 'running'), work.id)
  local job = r('EXISTS', key('job', work.job, 'running')) == 0 and job_of(work)
  if job then queue_step(job) end
end

-- Ends work that no role has finished.
local function withdraw(work, kind, message)
  if work.session and work.state == 'assigned' then
    recall_if_unread(work)
    nudge(work.role, work.id)
  end
  work.void = true
  settle(work, failed_result(work, kind, message))
end

local function cancel_children(id)
  for _, child_id in ipairs(r('SMEMBERS', key('children', id))) do
    local child = require_work(child_id)
    if child then withdraw(child, 'cancelled', 'The call that made this one has ended.') end
  end
end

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

local function cancel_job(job)
  if not job.finished then stop_job(job, 'cancelled', {finish_reason = 'cancelled'}) end
end

local function move_job(job, stack)
  leave_stack(job)
  r('SADD', key('stack', stack), job.id)
  r('SADD', key('stacks'), stack)
  r('HSET', key('job', job.id), 'stack', stack)
  for _, work in ipairs(work_of(job)) do move_work(work, stack) end
end
