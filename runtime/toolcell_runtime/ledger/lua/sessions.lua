-- A session's record. Its sandbox lives on one worker at a time, and its save in the file store.

local SESSION_FIELDS = {
  'tenant',
  'job',  -- The job that it ends with, unless a caller owns it.
  'workspace',
  'role', 'generation', 'awake',  -- Its worker, if it has one; since when; and whether its sandbox has started.
  'calls', 'saved_calls',  -- How many calls have changed it, and how many of those its save includes.
  'interrupted',  -- Since its save, a call was lost with its worker.
  'ended',
}
-- With its manifest, these make up a save. Only workers read the last two.
local SAVE_FIELDS = {'calls', 'saved_calls', 'interrupted', 'inventory', 'unsaved'}

local function read_session(id)
  return read_record('session', id, SESSION_FIELDS)
end

local function is_hosted(session)
  return session.awake and tonumber(r('ZSCORE', key('roles'), session.role) or 0) >= now
end

local function has_current_save(session)
  return (session.calls or '0') == (session.saved_calls or '0')
end

local function code_session_of(job_id)
  return job_id .. '.code'
end

-- The manifest is recorded beside the workspaces' own, which keeps its files from being collected.
local function save_field(session_id)
  return 'session ' .. session_id
end

local function delete_session(id)
  local tenant = r('HGET', key('session', id), 'tenant')
  if tenant then r('SREM', key('sessions', tenant), id) end
  r('DEL', key('session', id))
  r('HDEL', key('workspaces'), save_field(id))
  r('ZREM', key('expires'), 'session ' .. id)
  close_account('session ' .. id)
end

local function copy_save(from_id, to_id)
  for i, value in ipairs(r('HMGET', key('session', from_id), unpack(SAVE_FIELDS))) do
    if value then r('HSET', key('session', to_id), SAVE_FIELDS[i], value) end
  end
  local manifest = r('HGET', key('workspaces'), save_field(from_id))
  if manifest then r('HSET', key('workspaces'), save_field(to_id), manifest) end
end

-- An ended session's record lasts until its worker lets go, or for as long as a later job could continue it.
local function delete_if_done(session)
  local is_continuable = session.job and session.id == code_session_of(session.job)
  if session.ended and not is_hosted(session) and not is_continuable then delete_session(session.id) end
end

local function drop_presumption(work)
  if work.once ~= 'presumed' then return end
  work.once = nil
  r('HDEL', key('work', work.id), 'once')
end

-- A call that is presumed to have begun has not, if its message is still in its worker's queue.
local function recall_if_unread(work)
  for _, message in ipairs(work.once == 'presumed' and r('LRANGE', key('inbox', work.role), 0, -1) or {}) do
    if string.find(message, '"' .. work.id .. '@' .. work.token .. '"', 1, true) then
      r('LREM', key('inbox', work.role), 1, message)
      return drop_presumption(work)
    end
  end
end

-- Has a worker look at its leases and sessions now, and not at its next heartbeat.
local function nudge(role_id, id)
  if r('EXISTS', key('role', role_id)) == 0 then return end
  send_task(role_id, {task = 'toolcell.tend', title = 'toolcell.tend', id = id .. '@end', ticket = id})
end

local function end_session(id)
  local session = read_session(id)
  if not session then return delete_session(id) end
  session.ended = 1
  r('HSET', key('session', id), 'ended', 1)
  r('SREM', key('sessions', session.tenant), id)
  if is_hosted(session) then nudge(session.role, id) end
  delete_if_done(session)
end
