-- A job's life, and giving work its result. An unfinished job always has exactly one of these: a step, running calls,
-- or calls of its model's that wait for approval.

local COUNTED_BYTES = 1024  -- A smaller result that is soon read is not charged to its tenant, to save the writes.
local JOB_OVERHEAD_BYTES = 4096  -- About what a job's keys take in Redis, beside its records.

local function record_result(call, result, spans)
  local event = '{"type":"tool_result","call_id":' .. cjson.encode(call.id) .. ',"name":' ..
    cjson.encode(call.name) .. ',"spans":' .. (spans or '[]') .. ',"result":' .. result .. '}'
  if call.parent then add_aside(call.job, event) else end_aside(call.job, add_event(call.job, event)) end
  r('HDEL', key('job', call.job, 'open'), call.id)
  close_request(call.id, event)
end

-- What a sub-agent or the caller has done with a call is not known here.
local function failed_result(work, kind, message)
  return cjson.encode({
    error = {kind = kind, message = message, may_have_run = work.once ~= nil or work.target ~= nil},
    attempts = tonumber(work.attempt or 0),
    files_discarded = work.writes and work.attempt and not work.session or nil,
  })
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

local cancel_job, job_of  -- Defined below: the end of a call can end a job, and the end of a job a call.

local function agent_of(work)
  return work.target == 'agent' and read_job(r('HGET', key('job', work.job, 'agents'), work.id) or '')
end

local function end_work(work, result, spans)
  remove_work(work)
  local agent = agent_of(work)
  if agent then cancel_job(agent) end
  if work.job then record_result(work, result, spans) end
  if work.keep or not work.job then keep_result(work, result) end
end

-- Gives work its one result. The last result of a batch queues the job's next step.
local function settle(work, result, spans)
  end_work(work, result, spans)
  if not work.job or work.parent then return end
  r('SREM', key('job', work.job, 'running'), work.id)
  local job = r('EXISTS', key('job', work.job, 'running')) == 0 and job_of(work)
  if job then queue_step(job) end
end

local function answer_parent(call_id, result)
  local work = call_id and read_work(call_id)
  if work then settle(work, result) end
end

-- Whatever ends a job, each of its calls has one result before the last event. `answer` is for a sub-agent's parent.
local function finish_job(job, status, event, answer)
  job.finished = now
  r('HSET', key('job', job.id), 'finished', now)
  local open = r('HGETALL', key('job', job.id, 'open'))
  for i = 1, #open, 2 do
    local work = read_work(open[i])
    local result = failed_result(work or {}, 'cancelled', 'The job ended before this call had a result.')
    if work then end_work(work, result) else record_result({id = open[i], job = job.id, name = open[i + 1]}, result) end
  end
  for _, session in ipairs(r('SMEMBERS', key('job', job.id, 'sessions'))) do end_session(session) end
  r('DEL', key('job', job.id, 'running'), key('job', job.id, 'pending'), key('job', job.id, 'opened'))
  add_event(job.id, event)
  r('RPUSH', key('job', job.id, 'over'), 1)
  set_status(job, status)
  pin_bundles(job, -1)
  if job.call then return answer_parent(job.call, answer) end  -- It is kept for as long as its parent.
  keep_for(retention_seconds(job.stack, job.retention), 'job', job.id)
end

-- Ends a job from outside its loop. One more step follows, which may archive it.
local function stop_job(job, status, result)
  local step = read_work(job.id)
  if step then remove_work(step) end
  result.usage = job_usage(job.id)
  local answer = failed_result({once = true}, status, 'The sub-agent gave no answer, and what it did is not undone. ' ..
    (result.error or 'It was cancelled.'))
  finish_job(job, status, cjson.encode({type = 'finish', result = result}), answer)
  queue_step(job)
end

function cancel_job(job)
  if not job.finished then stop_job(job, 'cancelled', {finish_reason = 'cancelled'}) end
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
  for _, id in ipairs(r('HVALS', key('job', job.id, 'agents'))) do
    local agent = read_job(id)
    if agent then cancel_job(agent) end
    keep_for(0, 'job', id)
  end
  for _, part in ipairs(JOB_PARTS) do r('UNLINK', key('job', job.id, part)) end
  r('UNLINK', key('job', job.id))
  r('HDEL', key('workspaces'), job.tenant .. '/' .. job.id)
  expire_account(job.id)
end

-- Deletes what is left of a job whose own record is lost.
local function forget_job(id, tenant, stack)
  local lost = failed_result({once = true}, 'outcome_unknown', "The ledger's record of the sub-agent is missing.")
  answer_parent(r('HGET', key('account', id), 'call'), lost)
  for _, status in ipairs({'queued', 'running', 'waiting', 'succeeded', 'failed', 'cancelled'}) do
    delete_job({id = id, tenant = tenant, stack = stack, status = status})
  end
  report_damage(id)
end

function job_of(work)
  return read_job(work.job) or forget_job(work.job, work.tenant, work.stack)
end

-- `options` are those of `submit_job`.
local function create_job(options, spec)
  open_account(options.job, options.tenant)
  charge(options.job, #spec + JOB_OVERHEAD_BYTES)
  local fields = options.fields
  fields.format, fields.created, fields.spec = FORMAT, now_us, spec
  fields.tenant, fields.bundles = options.tenant, cjson.encode(options.bundles)
  write_hash(key('job', options.job), fields)
  local job = read_job(options.job)
  for _, list in ipairs(lists_of(job, '')) do r('ZADD', list, job.created, job.id) end
  set_status(job, 'queued')
  pin_bundles(job, 1)
  r('SADD', key('stacks'), job.stack)
  r('SADD', key('stack', job.stack), job.id)
  add_event(job.id, options.event)
  queue_step(job)
  return job
end

-- The job at the top has pinned its sub-agents' bundles, and it outlasts them.
local function start_agent(parent, call_id, agent)
  local fields = agent.fields
  fields.stack, fields.group, fields.retention, fields.call = parent.stack, parent.group, parent.retention, call_id
  fields.ancestors = parent.id .. (parent.ancestors and ' ' .. parent.ancestors or '')
  fields.rank = parent.rank or parent.created
  agent.tenant, agent.bundles = parent.tenant, {}
  create_job(agent, agent.spec)
  r('HSET', key('account', agent.job), 'call', call_id)
  r('HSET', key('job', parent.id, 'agents'), call_id, agent.job)
end

-- A call that the code of one of the job's calls has made. With `approval`, it is held until that is decided.
local function add_nested_call(job, id, work, called, approval)
  add_aside(job.id, called)
  r('HSET', key('job', job.id, 'open'), id, work.name)
  if not approval then return add_job_work(job, id, work) end
  write_hash(key('work', id), assign_to_job(job, work))
  work.id = id
  r('SADD', key('children', work.parent), id)
  set_state(work, 'external', 'since', now_us)
  open_request(job, id, approval.event, add_aside(job.id, approval.event))
  keep_for(approval.seconds, 'approval', id)
end

local function is_held(work)
  return work.state == 'external' and not work.target
end

local function deny(work, message)
  work.void = true
  settle(work, failed_result(work, 'denied', message))
end

local function expire_approval(id)
  local work = read_work(id)
  if work and is_held(work) then deny(work, 'Nobody approved this call in time.') end
end

local function inherit(job, earlier)
  continue_history(job.id, earlier)
  if read_session(code_session_of(earlier.id)) then
    add_job_session(job, code_session_of(job.id))
    copy_save(code_session_of(earlier.id), code_session_of(job.id))
  end
end

-- Ends work that no role has finished.
local function withdraw(work, kind, message)
  if work.session and work.state == 'assigned' then
    recall_if_unread(work)
    nudge(work.role, work.id)
  end
  if work.target == 'caller' and work.once then
    kind, message = 'outcome_unknown', "The caller's function began, and its process gave no answer, so it was " ..
      'not run again. Check what happened before repeating it.'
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
