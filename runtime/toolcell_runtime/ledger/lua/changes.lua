-- One stream of the changes of all a tenant's jobs. changes.py is the other half.
--
-- A listener makes the stream and keeps it alive, so a tenant that nobody listens to stores nothing. Every id that a
-- listener is given is that of an entry, and entries go only from the old end. So while a listener's last entry is
-- there, so is everything after it. If it is not, whether trimmed, expired or lost in a failover, that is a gap.

local KEPT_CHANGES = 10000
local LISTENER_SECONDS = 7 * 24 * 3600  -- How long the stream outlasts its last listener.
local CHANGES_PER_READING = 200

-- `what` is 'status', 'pending' or 'deleted'. A sub-agent is in no list of jobs, so its changes are not told either.
local function announce(job, what)
  if job.ancestors then return end
  local stream = key('changes', job.tenant)
  if r('XADD', stream, 'NOMKSTREAM', 'MAXLEN', '~', KEPT_CHANGES, '*', 'job', job.id, what, job.status) then
    notify('changes ' .. job.tenant)
  end
end

local function newest_change(tenant)
  return (r('XREVRANGE', key('changes', tenant), '+', '-', 'COUNT', 1)[1] or {})[1]
end

-- Returns the changes that follow `after`. Without that entry, returns the id from which to listen instead.
function ops.read_changes(options)
  local stream, changes = key('changes', options.tenant), {}
  local entries = options.after and r('XRANGE', stream, options.after, '+', 'COUNT', CHANGES_PER_READING + 1) or {}
  local start = not (entries[1] and entries[1][1] == options.after)
    and (newest_change(options.tenant) or r('XADD', stream, '*', 'start', ''))
  -- Each write is flushed to disk, so most readings make none.
  if r('TTL', stream) < LISTENER_SECONDS - 60 then r('EXPIRE', stream, LISTENER_SECONDS) end
  if start then return start end
  for i = 2, #entries do
    local id, _, job_id, what, status = entries[i][1], unpack(entries[i][2])
    -- The group is looked up, so that a deleted job leaves no word of its user's here.
    local job = read_record('job', job_id, {'group'}) or {}
    changes[i - 1] = cjson.encode({type = what, id = id, job_id = job_id, status = status, group = job.group})
  end
  return changes
end
