-- How far a job has come, for those who watch it. It changes nothing.

local MAX_DESCRIBED = 1024  -- More than a step's calls and those that their code can have open at once.

-- Returns progress.py's `_Reply`.
function ops.read_progress(options)
  local job, rows = find_job(options), {}
  local ids = job.finished and {} or r('HKEYS', key('job', job.id, 'open'))
  if not job.finished then table.insert(ids, 1, job.id) end  -- Its step.
  for i = 1, math.min(#ids, MAX_DESCRIBED) do
    local work = read_work(ids[i])
    local row = work and describe_work(work)
    if row and row.state == 'assigned' then row.started_us = work.token end  -- A token is the time of its lease.
    if row then rows[#rows + 1] = cjson.encode(row) end
  end
  local last = r('XREVRANGE', key('job', job.id, 'events'), '+', '-', 'COUNT', 1)[1] or {'0-0', {}}
  return {cjson.encode(describe_job(job)), rows, last[1], job.status == 'failed' and last[2][2] or ''}
end
