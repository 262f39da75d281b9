-- A job's record: its status, the lists that it is in, and its work.

local JOB_PARTS = {  -- Beside its events and its messages (history.lua).
  'open',  -- The calls that have no result.
  'running',  -- Those of them that the model made, and that have been started.
  'pending', 'decided',  -- Requests, and what has closed them.
  'opened',  -- The id of each pending request's event.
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
