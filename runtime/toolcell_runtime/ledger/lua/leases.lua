-- What the holder of a lease can do. Each operation first checks the token, so a former holder can do nothing.

local OUTPUT_SECONDS = 120

local function leased(operation)
  return function(options, blob)
    if r('HGET', key('work', options.id), 'token') ~= options.token then return false end
    return operation(read_work(options.id), options, blob) or true
  end
end

-- The calls that wait for this worker choose again, since their session may have left it.
local function reroute(role_id)
  local waiting = {}
  local work = next_in_queue(role_id)  -- The queue that is named after the role.
  while work do
    leave_lane(work)
    waiting[#waiting + 1] = work
    work = next_in_queue(role_id)
  end
  for _, each in ipairs(waiting) do enqueue(each) end
end

local function stop_hosting(role_id)
  if r('HDEL', key('role', role_id), 'hosts') == 1 then reroute(role_id) end
end

local function record_retry(work, error, delay_seconds, spans)
  if work.kind ~= 'call' or not work.job then return end
  add_event(work.job, '{"type":"tool_retry","call_id":' .. cjson.encode(work.id) .. ',"name":' ..
    cjson.encode(work.name) .. ',"attempt":' .. work.attempt .. ',"delay_seconds":' .. delay_seconds ..
    ',"error":' .. error .. ',"spans":' .. spans .. '}')
end

-- Deals with work whose role will not finish it. With `max_lost`, this counts as a lost attempt.
local function take_back(work, max_lost)
  recall_if_unread(work)
  if work.once then
    work.is_lost = true
    return settle(work, failed_result(work, 'outcome_unknown', 'The worker went away after this call may ' ..
      'have had an effect, so it was not run again. Check what happened before repeating it.'))
  end
  if max_lost then work.lost = r('HINCRBY', key('work', work.id), 'lost', 1) end
  if max_lost and work.lost >= max_lost then
    local message = 'Given up: ' .. max_lost .. ' processes in a row were lost while running this. See their logs.'
    if work.kind ~= 'step' then return settle(work, failed_result(work, 'crashed', message)) end
    local job = read_job(work.job)
    if job.finished then return close_job(job) end
    return stop_job(job, 'failed', {finish_reason = 'error', error = message})
  end
  unschedule(work)
  record_retry(work, '{"kind":"unavailable","message":"The worker went away."}', 0, '[]')
  enqueue(work)
end

-- A role that reports an outage loses its slots at once, or it would be given the same work again.
ops.give_back = leased(function(work, options)
  if options.outage then
    r('HSET', key('role', work.role), 'slots', 0, 'outage', options.outage)
    stop_hosting(work.role)
    drop_presumption(work)  -- An outage is reported only before a call has begun.
  end
  take_back(work, options.max_lost)
end)

ops.report_waiting = leased(function(work, options)
  r('HSET', key('work', work.id), 'waiting', options.reason, 'since', now_us)
end)

-- Each batch has a number, so that one sent again after a broken connection is not shown twice.
ops.emit = leased(function(work, options)
  if options.number <= tonumber(r('HGET', key('work', work.id), 'emitted') or 0) then return end
  r('HSET', key('work', work.id), 'emitted', options.number)
  for _, event in ipairs(options.events) do
    if work.job then add_event(work.job, event) else r('RPUSH', key('output', work.id), event) end
  end
  if work.job then return end
  r('EXPIRE', key('output', work.id), OUTPUT_SECONDS)
  notify(work.id)
end)

-- A call's effect is also the effect of the calls above it, which would repeat it if they ran again.
ops.begin_effect = leased(function(work, options)
  local whose = 'own'
  while options.once and work do
    if work.once ~= 'child' then r('HSET', key('work', work.id), 'once', whose) end
    work, whose = work.parent and read_work(work.parent), 'child'
  end
end)

-- A workspace's new manifest lands with the result.
ops.finish = leased(function(work, options, result)
  if options.manifest then r('HSET', key('workspaces'), work.workspace, options.manifest) end
  if options.had_no_effect and work.once ~= 'child' then work.once = nil end
  if options.never_began then drop_presumption(work) end
  if options.inventory and read_session(work.session) then
    r('HSET', key('session', work.session), 'inventory', options.inventory)
  end
  work.void, work.is_lost = options.failed, options.lost_sandbox
  settle(work, result, options.spans)
end)

ops.retry = leased(function(work, options)
  -- A tool can vouch that its own effect did not happen, but not for its children's.
  if work.once == 'child' then return take_back(work) end
  unschedule(work)
  r('HINCRBY', key('work', work.id), 'failures', 1)
  r('HDEL', key('work', work.id), 'once')
  record_retry(work, options.error, options.seconds, options.spans)
  delay(work, now + options.seconds * 1000, options.reason)
end)

ops.read_step = leased(function(work)
  local job = read_job(work.job)
  return {
    r('HGET', key('job', job.id), 'spec'),
    r('LRANGE', key('job', job.id, 'messages'), 0, -1),
    current_turn(job),
    job.cursor and {} or r('XRANGE', key('job', job.id, 'inherited'), '-', '+'),
    job.finished and 1 or 0,
  }
end)

ops.begin_request = leased(function(work, options)
  local job = read_job(work.job)
  if job.finished or not admit(work, options.interval_ms) then return 0 end
  set_status(job, 'running')
  if r('HSETNX', key('work', work.id), 'announced', 1) == 1 then
    add_event(work.job, options.event)
  end
end)

ops.postpone = leased(function(work, options)
  local until_ms = math.ceil(now + options.seconds * 1000)
  if options.pause_model then pause_model(work.name, until_ms) end
  for _, event in ipairs(options.events) do add_event(work.job, event) end
  unschedule(work)
  r('HINCRBY', key('work', work.id), 'failures', 1)
  delay(work, until_ms, options.reason)
end)

local function append_event(job, event)
  if event.status then
    job.finished = now
    return finish_job(job, event.status, event.json)
  end
  if event.type == 'tool_call' then r('HSET', key('job', job.id, 'open'), event.call_id, event.name) end
  if event.type == 'tool_result' then r('HDEL', key('job', job.id, 'open'), event.call_id) end
  if event.type == 'approval' then r('HSET', key('job', job.id, 'pending'), event.call_id, event.json) end
  if event.usage then r('HSET', key('job', job.id), 'usage', event.usage) end
  return add_event(job.id, event.json)
end

-- Records a step and what follows it. The step that finishes a job keeps its lease until the trace is exported.
ops.commit = leased(function(work, options)
  local job = read_job(work.job)
  if job.finished then return end
  for _, message in ipairs(options.messages) do r('RPUSH', key('job', job.id, 'messages'), message) end
  for position, event in ipairs(options.events) do
    local id = append_event(job, event)
    if position == 1 and id and #options.messages > 0 then r('HSET', key('job', job.id), 'cursor', id) end
  end
  if job.finished then return end
  remove_work(work)
  if r('EXISTS', key('job', job.id, 'pending')) == 1 then return set_status(job, 'waiting') end
  set_status(job, 'running')
  if #options.calls == 0 then return queue_step(job) end
  for _, call in ipairs(options.calls) do
    r('SADD', key('job', job.id, 'running'), call.id)
    add_job_work(job, call.id, call.work)
  end
end)

ops.release = leased(function(work)
  close_job(read_job(work.job))
end)
