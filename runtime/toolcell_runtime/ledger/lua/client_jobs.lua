-- What a client can do with jobs. One that it names belongs to its tenant, or is not found.

local function find_job(options, id)
  local job = read_job(id or options.job)
  if not job or job.tenant ~= options.tenant then refuse('no_job', id or options.job) end
  return job
end

local function describe_job(job)
  local summary = r('HMGET', key('job', job.id), 'trace_id', 'title', 'key')
  local ancestor_ids = {}
  for id in string.gmatch(job.ancestors or '', '%S+') do ancestor_ids[#ancestor_ids + 1] = id end
  return {
    id = job.id,
    status = job.status,
    group = job.group,
    model = job.model,
    created = string.format('%.6f', job.created / 1e6),
    finished = job.finished and string.format('%.3f', job.finished / 1e3),
    trace_id = summary[1],
    title = summary[2],
    key = summary[3] or nil,
    usage = job_usage(job.id),
    ancestor_ids = ancestor_ids[1] and ancestor_ids,
  }
end

-- Returns the job of that id, which an earlier submission of the same key may have made.
function ops.submit_job(options, spec)
  check_group_is_open(options.tenant, options.fields.group)
  if read_job(options.job) then return cjson.encode(describe_job(find_job(options))) end
  local retention = retention_seconds(options.stack, options.retention)
  check_never_accepted(options.first_sent_ms, retention)
  local earlier = options.after and find_job(options, options.after)
  if earlier and not earlier.finished then refuse('unfinished', earlier.id) end
  for _, session in ipairs(options.sessions) do find_session(options, session) end
  check_submission(options, #spec)
  check_jobs_in_flight(options.stack, options.tenant)
  for _, bundle in ipairs(options.bundles) do check_bundle(bundle) end

  make_way_for(options.job)
  if options.draft then
    close_account(options.job)
    for _, kind in ipairs({'account', 'values'}) do r('RENAME', key(kind, options.draft), key(kind, options.job)) end
  end
  options.fields.retention = retention
  local job = create_job(options, spec)
  if earlier then inherit(job, earlier) end
  if options.history then add_message(job.id, options.history) end
  r('HSET', key('workspaces'), job.tenant .. '/' .. job.id, options.manifest or '')
  join_group(job)
  return cjson.encode(describe_job(job))
end

-- A sub-agent's work stands in the place of the call that waits for it.
local function describe_work_of(job, rows)
  for _, work in ipairs(work_of(job)) do
    if #rows == PAGE then break end
    local agent = agent_of(work)
    if agent then describe_work_of(agent, rows) else rows[#rows + 1] = cjson.encode(describe_work(work)) end
  end
  return rows
end

-- Returns replies.py's `JobReply`.
function ops.read_job(options)
  local job = find_job(options)
  local last_event = (r('XREVRANGE', key('job', job.id, 'events'), '+', '-', 'COUNT', 1)[1] or {'0-0'})[1]
  return {
    cjson.encode(describe_job(job)),
    job.finished and {} or describe_work_of(job, {}),
    r('HVALS', key('job', job.id, 'pending')),
    r('HGETALL', key('job', job.id, 'opened')),
    last_event,
    r('HGET', key('job', job.id), 'requests') or 0,
  }
end

function ops.read_spec(options)
  return r('HGET', key('job', find_job(options).id), 'spec')
end

function ops.read_result(options)
  local job = find_job(options)
  if not job.finished then return false end
  return {r('XREVRANGE', key('job', job.id, 'events'), '+', '-', 'COUNT', 1), read_messages(job.id, 0)}
end

-- Newest first.
function ops.list_jobs(options)
  local list, jobs = key('jobs', options.tenant, options.status or '', options.group or ''), {}
  local from = options.before and '(' .. find_job(options, options.before).created or '+inf'
  for i, id in ipairs(r('ZRANGE', list, from, '-inf', 'BYSCORE', 'REV', 'LIMIT', 0, options.limit)) do
    local job = read_job(id)
    if not job then return r('ZREM', list, id) and ops.list_jobs(options) end  -- Its record is lost.
    jobs[i] = cjson.encode(describe_job(job))
  end
  return jobs
end

function ops.count_jobs(options)
  local counts = {}
  for i, status in ipairs(options.statuses) do
    counts[i] = r('ZCARD', key('jobs', options.tenant, status, options.group or ''))
  end
  return counts
end

-- Takes the job over if its stack is gone. Returns whether it is now this stack's to run.
function ops.adopt_job(options)
  local job = table.remove(lineage_of(find_job(options)))
  if job.finished or (job.stack ~= options.stack and stack_is_alive(job.stack)) then return false end
  if job.stack ~= options.stack then move_job(job, options.stack) end
  return true
end

function ops.cancel_job(options)
  cancel_job(find_job(options))
end

local function find_callers_call(options)
  local work = read_work(options.id)
  local is_callers = work and work.kind == 'call' and work.target == 'caller' and work.state == 'external'
  return is_callers and work.tenant == options.tenant and work
end

-- Gives one process the right to run the call's function. It must then keep the call wanted until it answers.
function ops.claim_work(options)
  local work = find_callers_call(options)
  if not work then return false end
  if work.once then return work.once == options.token end
  r('HSET', key('work', work.id), 'once', options.token)
  r('ZADD', key('wanted'), now + WANTED_MS, work.id)
  return true
end

-- Gives its result to a call of the caller's. Only the first answer counts.
function ops.answer_work(options, result)
  local work, decided = find_callers_call(options), key('job', job_id_of(options.id), 'decided')
  if not work then return r('HGET', decided, 'answer ' .. options.id) == options.token end
  r('HSET', decided, 'answer ' .. work.id, options.token)
  settle(work, result)
  return true
end

-- `options.job` is the call's own job. A denied call of the model's gets its result from the next step.
function ops.decide(options)
  local job, id = find_job(options), options.call_id
  local pending, decided, work = key('job', job.id, 'pending'), key('job', job.id, 'decided'), read_work(id)
  if r('HGET', decided, id) == options.verdict then return end
  if r('HEXISTS', pending, id) == 0 or (work and not is_held(work)) then refuse('not_pending', id) end
  r('HSET', decided, id, options.verdict)
  add_event(job.id, options.event)
  close_request(id, options.event)
  if not work then
    if r('EXISTS', pending, key('job', job.id, 'running')) == 0 then queue_step(job) end
  elseif options.verdict == 'denied' then
    deny(work, options.denial)
  elseif line_of(work) then
    join_line(work)
  else
    start_work(work)
  end
end
