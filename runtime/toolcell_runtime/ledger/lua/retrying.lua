-- Opening a failed or cancelled job again. It goes on from where it stopped, so none of its calls is repeated.

-- Returns why this job cannot be retried, if that is so. The ids of its calls and its messages stay as they are.
local function obstacle_to_retry(job)
  if job.ancestors then return 'it is a sub-agent, whose parent has had its answer' end
  if not job.finished then return 'it is ' .. job.status end
  if job.status == 'succeeded' then return 'it has succeeded' end
  local later = r('SRANDMEMBER', key('continuations', job.id))
  if later then return 'job ' .. later .. ' has continued it, and depends on how it ended' end
  for _, bundle in ipairs(cjson.decode(r('HGET', key('job', job.id), 'bundles'))) do
    if r('HEXISTS', key('bundle', bundle), 0) == 0 then return "its tools' code has expired. Submit it anew" end
  end
end

-- The `finish` event gives way to this one, so that a job's events still have only one, at their end.
local function replace_last_event(job_id, last, event)
  local stream, fields = key('job', job_id, 'events'), last[2]
  charge(job_id, #event - #fields[2])
  fields[2] = event  -- The other fields, if any, name the archive of the earlier events.
  r('XADD', stream, '*', unpack(fields))
  r('XDEL', stream, last[1])
  r('HDEL', key('account', job_id), 'archived')
  notify(job_id)
end

function ops.find_obstacle_to_retry(options)
  return obstacle_to_retry(find_job(options))
end

-- `options.ending` is the id of the `finish` event that the client has seen. `spec` replaces the job's.
-- Returns 1 once it is retried, 0 while a worker is still saving one of its sessions, or else the obstacle.
function ops.retry_job(options, spec)
  local job = find_job(options)
  local name, sessions = key('job', job.id), r('SMEMBERS', key('job', job.id, 'sessions'))
  local last = r('XREVRANGE', key('job', job.id, 'events'), '+', '-', 'COUNT', 1)[1]
  if last[1] ~= options.ending then return 1 end  -- This was sent twice, or another client came first.
  local obstacle = obstacle_to_retry(job)
  if obstacle then return obstacle end
  for _, id in ipairs(options.sessions) do
    local session = read_session(id)
    if not session or session.ended then return 'its session ' .. id .. ' has ended. Submit it anew, with an open one' end
  end
  check_group_is_open(job.tenant, job.group)
  local spent = spent_budget(job.tenant, job.group)
  if spent then refuse('budget_spent', spent) end
  check_intake(options, #options.event)
  check_jobs_in_flight(options.stack, job.tenant)
  for _, id in ipairs(sessions) do
    if is_hosted(read_session(id) or {}) then return 0 end
  end

  if tonumber(job.format) ~= FORMAT then count_earlier_job(job) end
  close_job(job)  -- Its last step may not have ended yet.
  for _, id in ipairs(sessions) do r('HDEL', key('session', id), 'ended', 'role', 'generation', 'awake') end
  charge(job.id, #spec - r('HSTRLEN', name, 'spec'))
  job.finished, job.stack = nil, options.stack
  r('HDEL', name, 'finished')
  r('HSET', name, 'stack', job.stack, 'spec', spec)
  r('SADD', key('stacks'), job.stack)
  r('SADD', key('stack', job.stack), job.id)
  r('DEL', key('job', job.id, 'over'))
  r('ZREM', key('expires'), 'job ' .. job.id)
  pin_bundles(job, 1)
  replace_last_event(job.id, last, options.event)
  set_status(job, 'queued')
  queue_step(job)
  return 1
end
