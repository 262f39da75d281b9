-- What a client can do. A job, toolset or workspace that it names belongs to its tenant, or is not found.
-- The ids of direct calls and uploads are never taken from users.

local BRIEF_SECONDS = 120  -- How long a result is kept if its call can simply be made again.
local WORKSPACE_BYTES = 512
local STACK_START_MS = 10000  -- How long an embedded stack is given to start its worker.

local function find_job(options, id)
  local job = read_job(id or options.job)
  if not job or job.tenant ~= options.tenant then refuse('no_job', id or options.job) end
  return job
end

local function find_session(options, id)
  local session = read_session(id)
  if not session or session.ended or session.tenant ~= options.tenant then refuse('no_session', id) end
  return session
end

-- The first chunk is stored last, so a bundle that has it is whole.
local check_bundle = once_per_operation(function(bundle)
  if r('HEXISTS', key('bundle', bundle), '0') == 0 then refuse('no_bundle') end
end)

-- A job's workspace has no expiry of its own: it goes with the job.
local function use_workspace(workspace, retention)
  local id = string.match(workspace, '[^/]*$')
  if r('HEXISTS', key('workspaces'), workspace) == 0 then refuse('no_workspace', id) end
  local is_a_jobs = r('EXISTS', key('job', id)) == 1
  if not is_a_jobs then keep_for(retention, 'workspace', workspace) end
end

-- An embedded stack dies with its client, and a call of its own at the front of a line would hold up the rest.
-- A direct call is dropped. A job's call moves to the stack of the client that waits behind it.
local function free_front_of_line(line, stack)
  local work = read_work(r('LINDEX', key('line', line), 0) or '')
  released[line] = not work or nil  -- Its record is lost.
  if not work or work.state ~= 'ready' or work.stack == '' or work.stack == stack then return end
  if now - work.rank / 1000 < STACK_START_MS or stack_is_alive(work.stack) then return end
  if work.job then move_work(work, stack) else drop_unwanted(work.id) end
end

local function describe_work(work)
  local served, outage = is_served(queue_of(work))
  if work.host and not served then served, outage = is_served(work.stack .. '/' .. work.queue) end
  return {
    id = work.id,
    name = work.name,
    state = true_state(work),
    queue = work.queue,
    reason = work.waiting,
    since_us = work.since,
    embedded = work.stack ~= '',
    served = served,
    outage = outage,
    memory = describe_memory_wait(work),
  }
end

-- Returns how many chunks of the bundle are there.
function ops.reserve_bundle(options)
  local chunks = r('HLEN', key('bundle', options.bundle))
  if chunks < options.chunks then admit_record(options, 'bundle ' .. options.bundle, options.bytes) end
  keep_for(retention_seconds(options.stack, options.retention), 'bundle', options.bundle)
  return chunks
end

function ops.forget_results(options)
  for _, id in ipairs(options.ids) do
    if r('UNLINK', key('result', id)) == 1 and r('EXISTS', key('account', id)) == 1 then close_account(id) end
  end
end

function ops.save_toolset(options, spec)
  local account = 'toolset ' .. options.toolset
  admit_record(options, account, #spec)
  keep_for(retention_seconds(options.stack, options.retention), 'account', account)
  r('SET', key('toolset', options.toolset), spec, 'KEEPTTL')
  return ops.find_toolset(options)
end

function ops.find_toolset(options)
  extend_expiry(key('toolset', options.toolset), retention_seconds(options.stack, options.retention))
  return r('GET', key('toolset', options.toolset))
end

-- A resent submission has no record. It is accepted only if the first one's record could not have expired yet.
local function check_never_accepted(first_sent_ms, keep_seconds)
  if first_sent_ms and now - first_sent_ms >= keep_seconds * 1000 then refuse('in_doubt') end
end

local retention_for = once_per_operation(retention_seconds)
local keep_bundle = once_per_operation(function(bundle, seconds) keep_for(seconds, 'bundle', bundle) end)

-- Returns the id of the work, which is an earlier call's if that has used the key.
function ops.submit_work(options, payload)
  local id, work, use = options.id, options.work, options.key_use
  local retention = retention_for(options.stack, options.retention)
  local earlier = use and find_keyed_call(use)
  if earlier and earlier ~= use.key then record_key(use, earlier, retention) end
  if earlier then return earlier end
  if not use and r('EXISTS', key('work', id), key('result', id)) > 0 then return id end
  work.keep = options.harmless and math.min(BRIEF_SECONDS, retention) or retention
  if not options.harmless then check_never_accepted(options.first_sent_ms, work.keep) end
  local has_memory_limit = check_submission(options, #payload)
  local is_counted = work.kind == 'call' and check_calls_in_flight(options.stack, options.tenant)
  check_bundle(options.bundle)
  if work.session then find_session(options, work.session) end
  if work.workspace then use_workspace(work.workspace, retention) end
  if use then
    if is_on_record(id) then return id end  -- Still on record, though key:ID has expired.
    if r('DEL', key('void', id), key('result', id)) > 0 then close_account(id) end
    record_key(use, id, retention)
    work.key = use.key
  end
  keep_bundle(options.bundle, retention)
  work.tenant, work.stack, work.payload, work.rank = options.tenant, options.stack, payload, now_us
  work.lane = work.tenant .. ' direct ' .. work.toolset .. work.name
  work.bytes, work.draft = has_memory_limit and #payload or nil, options.draft
  if work.bytes then r('HINCRBY', key('usage', work.tenant), 'redis', work.bytes) end
  if is_counted then r('SADD', key('direct', work.tenant), id) end
  add_work(id, work)
  return id
end

-- Asked now and then by a caller that is still waiting.
function ops.inspect_work(options)
  local work = read_work(options.id)
  if not work then return false end
  if r('ZSCORE', key('wanted'), work.id) then expect_caller(work) end
  if work.stack ~= options.stack and not stack_is_alive(work.stack) then move_work(work, options.stack) end
  if work.state == 'blocked' then free_front_of_line(line_of(work), options.stack) end
  return cjson.encode(describe_work(read_work(work.id)))
end

function ops.withdraw_work(options)
  local work = read_work(options.id)
  if not work or true_state(work) == 'assigned' then return end
  if work.once then return take_back(work) end
  withdraw(work, 'unavailable', options.message)
end

function ops.cancel_work(options)
  for _, each in ipairs(options.work) do
    local work, spares_running = read_work(each[1]), each[2]
    local is_spared = work and spares_running and work.state == 'assigned'
    if work and not is_spared then withdraw(work, 'cancelled', 'The caller was interrupted.') end
  end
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

-- With `origin`, it starts from that session's save and files. Returns false if the save is not current.
function ops.create_session(options, toolset)
  if read_session(options.id) then return true end
  local origin = options.origin and find_session(options, options.origin)
  if origin and not has_current_save(origin) then return false end
  admit_record(options, 'session ' .. options.id, #toolset)
  local retention = retention_seconds(options.stack, options.retention)
  r('HSET', key('session', options.id), 'tenant', options.tenant, 'toolset', toolset)
  keep_for(retention, 'session', options.id)  -- Until its first call, when a worker sets its life.
  if origin then
    local workspace = options.tenant .. '/' .. options.id
    r('HSET', key('workspaces'), workspace, r('HGET', key('workspaces'), options.tenant .. '/' .. origin.id) or '')
    use_workspace(workspace, retention)
    copy_save(origin.id, options.id)
  end
  return true
end

function ops.find_session(options)
  return r('HGET', key('session', find_session(options, options.id).id), 'toolset')
end

function ops.list_sessions(options)
  local ids = {}
  for _, id in ipairs(r('SMEMBERS', key('sessions', options.tenant))) do
    if not r('HGET', key('session', id), 'job') then ids[#ids + 1] = id end
  end
  return ids
end

function ops.is_session_awake(options)
  local session = read_session(options.id)
  return session and session.tenant == options.tenant and is_hosted(session) and true or false
end

function ops.end_session(options)
  local session = read_session(options.id)
  if not session or session.tenant ~= options.tenant or session.job then return end
  close_session(session, 'The session was closed.')
end

-- A job's workspace goes with the job, so it is only emptied.
function ops.delete_workspace(options)
  local workspace, job = options.tenant .. '/' .. options.id, read_job(options.id)
  if r('HEXISTS', key('workspaces'), workspace) == 0 then return end
  if r('EXISTS', key('line', workspace)) == 1 or (job and not job.finished) then refuse('in_use') end
  ops.end_session(options)
  close_account('workspace ' .. workspace)
  delete_results(workspace)
  note_deletion()
  if not job then return r('HDEL', key('workspaces'), workspace) end
  r('HSET', key('workspaces'), workspace, '')
  delete_session(code_session_of(job.id))
end

function ops.create_workspace(options)
  admit_record(options, 'workspace ' .. options.workspace, WORKSPACE_BYTES)
  r('HSETNX', key('workspaces'), options.workspace, options.manifest or '')
  use_workspace(options.workspace, retention_seconds(options.stack, options.retention))
end

-- An upload waits in the workspace's line as a writer. Asked again, this returns the manifest to add
-- the files to once the upload is at the front. Like a direct call, it is dropped if its client stops asking.
function ops.begin_upload(options)
  local workspace = options.workspace
  use_workspace(workspace, retention_seconds(options.stack, options.retention))
  if not read_work(options.id) then
    local upload = {kind = 'upload', target = 'caller', workspace = workspace, writes = 1, keep = BRIEF_SECONDS}
    add_work(options.id, upload)
  end
  expect_caller(read_work(options.id))
  free_front_of_line(workspace, options.stack)
  return r('HGET', key('workspaces'), 'call ' .. options.id)
end

function ops.finish_upload(options)
  local upload = read_work(options.id)
  if not upload or upload.state ~= 'external' then return r('EXISTS', key('uploaded', options.id)) end
  r('SET', key('uploaded', upload.id), 1, 'EX', retention_seconds(options.stack, options.retention))
  r('HSET', key('workspaces'), upload.workspace, options.manifest)
  r('ZREM', key('wanted'), upload.id)
  remove_work(upload)
  return true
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
