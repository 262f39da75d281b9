-- A request is an approval, or a call of one of the caller's tools. It is pending until it is decided or its call has
-- a result, on its own job and on each of that job's ancestors. A job is `waiting` while it has any.

-- For an event that the loop has no use for: one of a nested call, or of a sub-agent. From it to the next result
-- of one of the model's own calls, there can be only such events and prints, so a step skips them all.
local function add_aside(job_id, event)
  local id = add_event(job_id, event, true)
  if read_record('job', job_id, {'tenant'}) then r('HSETNX', key('job', job_id), 'aside', id) end
  return id
end

local function end_aside(job_id, event_id)
  local job = read_record('job', job_id, {'aside'})
  if not job then return end
  r('RPUSH', key('job', job_id, 'skipped'), job.aside, event_id)
  r('HDEL', key('job', job_id), 'aside')
end

-- These two add the event to the job's ancestors. Its own job's copy is the caller's to add.
local function open_request(job, call_id, event, event_id)
  for depth, each in ipairs(lineage_of(job)) do
    r('HSET', key('job', each.id, 'opened'), call_id, depth > 1 and add_aside(each.id, event) or event_id)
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
    for _, part in ipairs({'pending', 'opened'}) do r('HDEL', key('job', each.id, part), call_id) end
    if not each.finished then
      announce(each, 'pending')
      if r('EXISTS', key('job', each.id, 'pending')) == 0 then set_status(each, 'running') end
    end
  end
end
