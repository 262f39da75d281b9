-- What a client can do with sessions. One that it names belongs to its tenant, or is not found.

local function find_session(options, id)
  local session = read_session(id)
  if not session or session.ended or session.tenant ~= options.tenant then refuse('no_session', id) end
  return session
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
