-- Giving a role its lease on a piece of work, and the Celery message that tells it so.

local INLINE_BYTES = 16384  -- Only formats 1 and 2 stored larger payloads, which the worker fetches.

-- Each role has Celery write a message whose blanks, such as "<id>", are filled in here.
-- Returns its text and the names of its blanks, in turn.
local parse_template = cached(function(template)
  local parts = {}
  for text, blank in string.gmatch(template .. '"<>"', '(.-)"<(%a*)>"') do
    parts[#parts + 1], parts[#parts + 2] = text, blank ~= '' and blank or nil
  end
  return parts
end)

local template_of = once_per_operation(function(role_id)
  return parse_template(r('HGET', key('role', role_id), 'message'))
end)

local function send_task(role_id, blanks)
  blanks.tag = blanks.id .. '@' .. now_us
  local parts = {unpack(template_of(role_id))}
  for i = 2, #parts, 2 do parts[i] = cjson.encode(blanks[parts[i]]) end
  r('LPUSH', key('inbox', role_id), table.concat(parts))
end

-- A session that moves gets a new generation, after which its former worker can record nothing of it.
-- No call in a session may run twice. Where the session is awake, the call is presumed to begin at once, which
-- saves the worker a write.
local function enter_session(work, role)
  local name = key('session', work.session)
  local tenant, host, generation, awake = unpack(r('HMGET', name, 'tenant', 'role', 'generation', 'awake'))
  if tenant ~= work.tenant then  -- It has ended, or is another's. No session has this generation.
    generation, awake = '', nil
  elseif host ~= role.id or not generation then
    generation, awake = now_us, nil
    r('HSET', name, 'role', role.id, 'generation', generation)
    r('HDEL', name, 'awake')
  end
  awake = awake and r('EXISTS', key('replicas', 'count')) == 0  -- A failover could undo the presumption.
  if awake then r('HSET', key('work', work.id), 'once', 'presumed') end
  return {id = work.session, generation = generation, is_presumed_begun = awake and true or false}
end

local function assign(work, role)
  local name, attempt = key('work', work.id), (work.attempt or 0) + 1
  set_state(work, 'assigned', 'role', role.id, 'token', now_us, 'attempt', attempt, 'waiting', '')
  local allotment = allot(role, work, queue_of(work))
  add_holder(role, work, allotment.total_bytes)
  r('ZADD', key('leases'), now + role.lease, work.id)
  if work.toolset and work.toolset ~= role.warm then r('SADD', key('warm', role.id), work.toolset) end
  role.warm = work.toolset
  local payload = work.payload or r('HGET', name, 'payload')
  local ticket = {  -- replies.py's `Ticket`.
    id = work.id,
    token = now_us,
    attempt = attempt,
    failures = work.failures,
    early_reruns = attempt > 1 and r('HGET', name, 'early_reruns') or nil,
    late_reruns = attempt > 1 and r('HGET', name, 'late_reruns') or nil,
    lost = work.lost,
    tenant = work.tenant,
    job_id = work.job,
    session = not work.is_sent_for_check and work.session and enter_session(work, role) or nil,
    submitted_us = work.rank,
    queued_us = work.since,
    memory = role.memory and allotment,
    manifest = work.workspace and r('HGET', key('workspaces'), 'call ' .. work.id) or nil,
    payload = payload and #payload <= INLINE_BYTES and payload or nil,
  }
  local task = 'toolcell.' .. work.kind
  local id = work.kind == 'step' and work.id .. '@' .. now_us or work.id  -- All steps of a job have one id.
  send_task(role.id, {task = task, id = id, title = work.kind == 'call' and work.name or task, ticket = ticket})
end
