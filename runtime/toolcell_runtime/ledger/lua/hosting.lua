-- What a worker does with the sessions that it hosts. Each operation checks the session's generation, as those
-- on a lease check its token.

local EXPIRED = '-1'  -- In place of `saved_calls`.
local CANCEL_BATCH = 500  -- Of a closed session's calls. A worker refuses the rest, each in its turn.
local RELEASE_SECONDS = 60  -- How long an expired session's record waits for its worker to let go.

local function hosted(operation)
  return function(options)
    local session = read_session(options.session)
    if not session or session.generation ~= options.generation then return false end
    return operation(session, options) or true
  end
end

-- Admits the call's session if it is new. Returns replies.py's `SavedSession`, or why it may not wake.
ops.wake_session = leased(function(work, options)
  local name, open, session = key('session', work.session), key('sessions', work.tenant), read_session(work.session)
  if not session or session.ended or session.generation ~= options.generation then return 'ended' end
  if options.limits and r('SISMEMBER', open, session.id) == 0 then
    if r('SCARD', open) >= options.limits.sessions then return 'too_many' end
    r('SADD', open, session.id)
    r('ZADD', key('expires'), now + options.limits.life_ms, 'session ' .. session.id)
  end
  r('HSET', name, 'awake', 1, 'workspace', work.workspace or '')
  return cjson.encode({
    manifest = r('HGET', key('workspaces'), save_field(session.id)) or nil,
    is_current = has_current_save(session),
    was_interrupted = session.interrupted ~= nil,
    has_expired = session.saved_calls == EXPIRED,
    inventory = r('HGET', name, 'inventory') or nil,
    unsaved = r('HGET', name, 'unsaved') or nil,
  })
end)

-- Returns replies.py's `SessionState`.
ops.read_hosted = hosted(function(session)
  return {r('HGET', key('workspaces'), session.workspace or '') or '', session.calls or 0}
end)

-- Returns 0 if another writer has changed the workspace, or is about to.
ops.commit_files = hosted(function(session, options)
  if r('HGET', key('workspaces'), session.workspace) == options.manifest then return end  -- It was sent twice.
  local front = read_work(r('LINDEX', key('line', session.workspace), 0) or '')
  if front and front.session ~= session.id then return 0 end
  if r('EXISTS', key('line', children_line(session.workspace))) == 1 then return 0 end
  if r('HGET', key('workspaces'), session.workspace) ~= options.base then return 0 end
  r('HSET', key('workspaces'), session.workspace, options.manifest)
end)

-- `calls` is the count from before the save began.
ops.save_session = hosted(function(session, options)
  local name = key('session', session.id)
  r('HSET', key('workspaces'), save_field(session.id), options.manifest)
  r('HSET', name, 'saved_calls', options.calls, 'inventory', options.inventory, 'unsaved', options.unsaved)
  r('HDEL', name, 'interrupted')
end)

-- Returns 0 if a call is on its way to the session, which must then stay.
ops.release_session = hosted(function(session, options)
  local name = key('session', session.id)
  if not session.ended and holds_call_of(session.role, session.id) then return 0 end
  -- A call that was cancelled on its way has been counted, though it changed nothing.
  if options.is_saved then r('HSET', name, 'saved_calls', session.calls or 0) end
  r('HDEL', name, 'role', 'generation', 'awake')
  session.awake = nil
  delete_if_done(session)
  reroute(session.role)
  notify(session.id)
end)

-- Returns a `Standing` of hosting.py for each session.
function ops.check_sessions(options)
  local standings = {}
  for i, each in ipairs(options.sessions) do
    local session = read_session(each.id)
    if not session or session.generation ~= each.generation then
      standings[i] = 'gone'
    else
      standings[i] = not session.ended and 'open' or session.job and 'job_ended' or 'closed'
    end
  end
  return standings
end

-- For a session that a caller owns. A job cancels its own calls.
local function close_session(session, message)
  for _, line in ipairs({session.id, session.tenant .. '/' .. session.id}) do
    for _, id in ipairs(r('LRANGE', key('line', line), 0, CANCEL_BATCH - 1)) do
      local work = read_work(id)
      if work and work.session == session.id then withdraw(work, 'cancelled', message) end
    end
  end
  end_session(session.id)
end

-- A caller's session ends with its life. A job's starts anew, and its next call is told what was lost.
local function expire_session(id)
  local session = read_session(id)
  if not session or (session.ended and not session.job) then return delete_session(id) end
  if not session.job then
    keep_for(RELEASE_SECONDS, 'session', id)
    close_session(session, 'The session has reached the end of its life.')
  elseif not session.ended then
    r('SREM', key('sessions', session.tenant), id)
    r('HDEL', key('session', id), 'role', 'generation', 'awake')
    r('HSET', key('session', id), 'saved_calls', EXPIRED)
    r('HDEL', key('workspaces'), save_field(id))
  end
end
