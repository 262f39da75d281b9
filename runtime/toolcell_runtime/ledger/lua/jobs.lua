-- A job's life. An unfinished job always has exactly one of these: a step, running calls, or calls of its model's
-- that wait for approval.
--
-- A request is an approval, or a call of one of the caller's tools. It is pending until it is decided or its call has
-- a result, on its own job and on each of that job's ancestors. A job is `waiting` while it has any.

local COUNTED_BYTES = 1024  -- A smaller result that is soon read is not charged to its tenant, to save the writes.
local JOB_OVERHEAD_BYTES = 4096  -- About what a job's keys take in Redis, beside its records.

local JOB_PARTS = {  -- Beside its events and its messages (history.lua).
  'open',  -- The calls that have no result.
  'running',  -- Those of them that the model made, and that have been started.
  'pending', 'decided',  -- Requests, and what has closed them.
  'skipped',  -- Pairs of event ids, between which a step has nothing to read.
  'agents',  -- The job of each call of a sub-agent.
  'sessions',  -- The sessions that end with the job.
  'over',  -- A list that gets an item at the end, for callers that wait for the result alone.
}
local JOB_FIELDS = {
  'format', 'tenant', 'stack', 'group', 'model', 'status', 'created', 'finished', 'retention',
  'cursor',  -- The id of the event that begins the current turn.
  'ancestors', 'call',  -- Of a sub-agent: the jobs above it, nearest first, and its parent's call.
  'rank',  -- Of a sub-agent: when the job at the top was created. It takes that job's place in a lane.
}

local function read_job(id)
  local job = read_record('job', id, JOB_FIELDS)
  check_format(job and job.format)
  return job and job.tenant and job.model and job.created and job or nil
end

-- The ids of a job's calls and of its step begin with the job's.
local function job_id_of(work_id)
  return string.match(work_id, '^[^.]*')
end

-- The job, and then its ancestors.
local function lineage_of(job)
  local jobs = {job}
  for id in string.gmatch(job and job.ancestors or '', '%S+') do jobs[#jobs + 1] = read_job(id) end
  return jobs
end

-- A sub-agent is a part of its parent: it is in no list, and does not count against the tenant's limit on jobs.
local function lists_of(job, status)
  if job.ancestors then return {} end
  return {key('jobs', job.tenant, status, ''), job.group and key('jobs', job.tenant, status, job.group)}
end

-- The only place where a job's status changes.
local function set_status(job, status)
  job.status = r('HGET', key('job', job.id), 'status')  -- A sub-agent may have changed it in this operation.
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
local function assign_to_job(job, work)
  work.tenant, work.stack, work.job, work.rank = job.tenant, job.stack, job.id, job.rank or job.created
  work.lane = job.tenant .. ' ' .. (job.group and 'bulk ' or 'job ') .. (work.toolset or '') .. work.name
  if job.finished then work.lane = job.tenant .. ' closing' end  -- Or new jobs would wait behind cancelled ones.
  if work.session and string.find(work.session, job.id .. '.', 1, true) then add_job_session(job, work.session) end
  return work
end

local function add_job_work(job, id, work)
  add_work(id, assign_to_job(job, work))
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

-- For an event that the loop has no use for: one of a nested call, or of a sub-agent. From it to the next result
-- of one of the model's own calls, there can be only such events and prints, so a step skips them all.
local function add_aside(job_id, event)
  local id = add_event(job_id, event, true)
  if read_record('job', job_id, {'tenant'}) then r('HSETNX', key('job', job_id), 'aside', id) end
end

local function end_aside(job_id, event_id)
  local job = read_record('job', job_id, {'aside'})
  if not job then return end
  r('RPUSH', key('job', job_id, 'skipped'), job.aside, event_id)
  r('HDEL', key('job', job_id), 'aside')
end

-- These two add the event to the job's ancestors. Its own job's copy is the caller's to add.
local function open_request(job, call_id, event)
  for depth, each in ipairs(lineage_of(job)) do
    if depth > 1 then add_aside(each.id, event) end
    r('HSET', key('job', each.id, 'pending'), call_id, event)
    r('HINCRBY', key('job', each.id), 'requests', 1)
    notify(each.id)
    announce(each, 'pending')
    set_status(each, 'waiting')
  end
end

local function close_request(call_id, event)
  if r('HEXISTS', key('job', job_id_of(call_id), 'pending'), call_id) == 0 then return end
  r('ZREM', key('expires'), 'approval ' .. call_id)
  r('ZREM', key('wanted'), call_id)
  notify(call_id)
  for depth, each in ipairs(lineage_of(read_job(job_id_of(call_id)))) do
    if depth > 1 then add_aside(each.id, event) end
    r('HDEL', key('job', each.id, 'pending'), call_id)
    if not each.finished then
      announce(each, 'pending')
      if r('EXISTS', key('job', each.id, 'pending')) == 0 then set_status(each, 'running') end
    end
  end
end

local function record_result(call, result, spans)
  local event = '{"type":"tool_result","call_id":' .. cjson.encode(call.id) .. ',"name":' ..
    cjson.encode(call.name) .. ',"spans":' .. (spans or '[]') .. ',"result":' .. result .. '}'
  if call.parent then add_aside(call.job, event) else end_aside(call.job, add_event(call.job, event)) end
  r('HDEL', key('job', call.job, 'open'), call.id)
  close_request(call.id, event)
end

local function failed_result(work, kind, message)
  return cjson.encode({
    error = {kind = kind, message = message, may_have_run = work.once ~= nil},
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
  r('DEL', key('job', job.id, 'running'), key('job', job.id, 'pending'))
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
  local answer = failed_result({}, status, 'The sub-agent gave no answer, and what it did is not undone. ' ..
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
  add_aside(job.id, approval.event)
  open_request(job, id, approval.event)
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
