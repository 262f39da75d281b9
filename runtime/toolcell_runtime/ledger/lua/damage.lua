-- A record that is missing or unreadable costs its own job or call, which ends and says why. All else goes on.

local MISSING = "The ledger's record of %s is missing or damaged. Redis may have evicted it, or someone deleted it."

local function fail_damaged(id, message)
  local job_id = job_id_of(id)
  local job, work = read_job(job_id), read_work(id)
  if work and work.kind ~= 'step' then return withdraw(work, 'unavailable', message) end
  if work then remove_work(work) else r('UNLINK', key('work', id)) end
  local unknown = failed_result({once = true}, 'outcome_unknown', message)
  if job and job.finished then
    if id == job_id then close_job(job) end
  elseif job then
    local name = r('HGET', key('job', job_id, 'open'), id)
    if name then record_result({id = id, job = job_id, name = name}, unknown) end
    stop_job(job, 'failed', {finish_reason = 'error', error = message})
  elseif id == job_id and r('EXISTS', key('job', id, 'events'), key('result', id)) == 0 then
    keep_result({id = id, keep = DEFAULT_RETENTION_SECONDS}, unknown)  -- It may have had a key.
  end
end

-- For work that something refers to, and that has no record.
local function fail_missing(id)
  r('ZREM', key('leases'), id)
  r('ZREM', key('delayed'), id)
  r('HDEL', key('workspaces'), 'call ' .. id)
  for _, role_id in ipairs(r('ZRANGE', key('roles'), 0, -1)) do
    if r('HDEL', key('held', role_id), id) == 1 then freed[role_id] = true end
  end
  report_damage(id)
  fail_damaged(id, string.format(MISSING, id))
end

-- The holder of a lease has found that the work's records cannot be read.
ops.abandon = leased(function(work, options)
  drop_presumption(work)
  fail_damaged(work.id, options.message or string.format(MISSING, work.id))
end)
