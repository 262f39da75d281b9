-- What the holder of a lease can do. Each operation first checks the token, so a former holder can do nothing.

local OUTPUT_SECONDS = 120
local SUSPECT_AFTER = 2  -- Lost attempts. One is usual, since a role that dies loses all that it holds.

local function leased(operation)
  return function(options, blob)
    local work = read_work(options.id)
    if not work or work.token ~= options.token then return false end
    return operation(work, options, blob) or true
  end
end

local function leased_step(operation)
  return function(options)
    local work = read_work(options.id)
    local job = work and work.token == options.token and job_of(work)
    return job and (operation(work, job, options) or true) or false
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
  for _, each in ipairs(waiting) do
    choose_host(each)
    if each.host == role_id then join_lane(each) else enqueue(each) end  -- One that stays keeps its reservation.
  end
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
    local job = job_of(work)
    if job and job.finished then return close_job(job) end
    return job and stop_job(job, 'failed', {finish_reason = 'error', error = message})
  end
  unschedule(work)
  if max_lost and work.lost >= math.min(SUSPECT_AFTER, max_lost - 1) then
    work.lane = work.tenant .. (work.parent and NESTED or '') .. SUSPECT
    r('HSET', key('work', work.id), 'lane', work.lane)
  end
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

-- The work has not begun, and the fault is not its own, so this counts against nothing.
ops.put_off = leased(function(work, options)
  drop_presumption(work)
  r('HINCRBY', key('work', work.id), 'attempt', -1)
  unschedule(work)
  delay(work, now + options.seconds * 1000, options.reason)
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
  extend_expiry(key('output', work.id), OUTPUT_SECONDS)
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
  if work.workspace and work.keep and not work.parent then file_result(work) end
end)

ops.retry = leased(function(work, options)
  -- A tool can vouch that its own effect did not happen, but not for its children's.
  if work.once == 'child' then return take_back(work) end
  unschedule(work)
  r('HINCRBY', key('work', work.id), options.count, 1)
  r('HDEL', key('work', work.id), 'once')
  record_retry(work, options.error, options.seconds, options.spans)
  delay(work, now + options.seconds * 1000, options.reason)
end)

-- Returns replies.py's `StepReply`.
ops.read_step = leased_step(function(_, job)
  local spec, cursor = r('HGET', key('job', job.id), 'spec'), job.cursor or '-'
  if job.finished then return {spec, 1} end
  local skipped = r('LRANGE', key('job', job.id, 'skipped'), 0, -1)
  local turn = r('XRANGE', key('job', job.id, 'events'), cursor, skipped[1] or '+', 'COUNT', PAGE)
  local usage = r('HGET', key('job', job.id), 'usage') or '{}'
  local totals = {}
  for i, each in ipairs(lineage_of(job)) do totals[i] = cjson.encode(job_usage(each.id)) end
  local inherited = not job.cursor and inherited_turn(job.id)
  local agents_usage = r('HGET', key('job', job.id), 'agents_usage') or '{}'
  return {spec, 0, read_context(job.id), turn, inherited, usage, skipped, totals, agents_usage}
end)

ops.begin_request = leased_step(function(work, job, options)
  if job.finished or stop_for_group(job) or not admit(work, options.interval_ms) then return 0 end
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

ops.report_usage = leased_step(function(_, job, options)
  if not job.finished then record_usage(job, options.usage) end
end)

local function append_event(job, event)
  if event.status then return finish_job(job, event.status, event.json, event.answer) end
  if event.type == 'tool_call' then r('HSET', key('job', job.id, 'open'), event.call_id, event.name) end
  if event.type == 'tool_result' then r('HDEL', key('job', job.id, 'open'), event.call_id) end
  if event.usage then record_usage(job, event.usage) end
  local id = add_event(job.id, event.json)
  if event.type == 'approval' or event.type == 'tool_request' then open_request(job, event.call_id, event.json, id) end
  return id
end

-- Records a summary, or progress towards one. The step goes on.
ops.save_summary = leased_step(function(_, job, options)
  if job.finished then return 0 end
  if save_summary(job.id, options.progress, options.summary) then append_event(job, options.event) end
end)

-- Records a step and what follows it. The step that finishes a job keeps its lease until `release`.
ops.commit = leased_step(function(work, job, options)
  if job.finished then return end
  r('HDEL', key('job', job.id), 'aside')
  for _, message in ipairs(options.messages) do add_message(job.id, message) end
  for position, event in ipairs(options.events) do
    local id = append_event(job, event)
    if position == 1 and id and #options.messages > 0 then
      r('HSET', key('job', job.id), 'cursor', id)
      r('DEL', key('job', job.id, 'skipped'))
    end
  end
  if job.finished then return end
  remove_work(work)
  if r('EXISTS', key('job', job.id, 'pending')) == 0 then
    set_status(job, 'running')
    if #options.calls == 0 then return queue_step(job) end
  end
  for _, call in ipairs(options.calls) do
    r('SADD', key('job', job.id, 'running'), call.id)
    add_job_work(job, call.id, call.work)
    if call.agent then start_agent(job, call.id, call.agent) end
  end
end)

-- Given a store, it keeps the lease and returns 0 if the job should first be archived there.
ops.release = leased_step(function(_, job, options)
  if options.store and is_worth_archiving(job.id, options.store) then return 0 end
  if options.archive then archive(job.id, options.archive) end
  queue_export(job.id)  -- In case its stack had no collector yet when it finished.
  close_job(job)
end)
