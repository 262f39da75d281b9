-- How work enters and leaves the ledger.
--
-- Calls use a workspace in the order in which they were submitted. Each joins the workspace's line. At the front
-- it is given the current version, and keeps that through every wait and retry. A reader then leaves the line.
-- A writer stays at the front until it has its result. A session's calls all stay, and those at the front share it.
-- The children of a cell at the front take their turns within the cell's, in a line of their own.

-- Lines that lost a call in this operation. They move on after the work that waits for a slot has had its chance,
-- or a long line of writers would keep one slot to itself.
local released

-- Tenants of which a call that counts against their limit ended in this operation.
local relieved

local RELEASE_BATCH = 200
local MAX_SHARING = 16  -- How many of a session's calls can be at the front together.

local function line_of(work)
  return work.line or work.workspace or work.session
end

local function children_line(workspace)
  return workspace .. '/children'
end

-- Recorded beside the workspaces' own manifests, which keeps its files from being collected.
local function pin_version(work)
  r('HSET', key('workspaces'), 'call ' .. work.id, r('HGET', key('workspaces'), work.workspace) or '')
end

-- Whether the tenant's limit on calls lets this one in. One that a call has made shares its parent's place.
local function count_in(work)
  local most = work.kind == 'call' and not work.parent and limit_of(work.stack, work.tenant, 'calls')
  if not most then return true end
  known.uncounted = nil
  return count_calls(key('calls', work.tenant)) < most and r('SADD', key('calls', work.tenant), work.id)
end

-- The calls over a tenant's limit wait in the lanes of the queue TENANT/calls.
local function release_calls(queue)
  for _ = 1, RELEASE_BATCH do
    local work = next_in_queue(queue)
    if not work then return end
    local lanes = key('lanes', queue, work.tenant)
    if not count_in(work) then return r('LMOVE', lanes, lanes, 'RIGHT', 'LEFT') end  -- Its lane keeps its turn.
    leave_lane(work)
    enqueue(work)
  end
end

-- No earlier call holds the work back any more.
local function start_work(work)
  if work.workspace then pin_version(work) end
  if work.parent then
    work.lane = work.lane .. NESTED
    r('HSET', key('work', work.id), 'lane', work.lane)
  end
  if work.target then
    set_state(work, 'external', 'since', now_us, 'waiting', 'the ' .. work.target)
    if work.kind == 'upload' then notify(work.id) end
  elseif count_in(work) then
    return enqueue(work)
  else
    set_state(work, 'limited', 'since', now_us, 'waiting', 'another call of its tenant to end, at the limit `calls`')
    join_lane(work)
  end
  expect_caller(work)
end

-- The `Overlap` of sessions.py says which of a session's calls wait for which.
local function share_front(line, first)
  local is_held = false
  for _, id in ipairs(r('LRANGE', key('line', line), 0, MAX_SHARING - 1)) do
    local work = id == first.id and first or read_work(id)
    if not work or work.session ~= first.session then return end
    if work.state == 'blocked' and (not is_held or work.overlap == 'all') then start_work(work) end
    is_held = is_held or not work.overlap
  end
end

local function advance_line(line)
  for _ = 1, RELEASE_BATCH do
    local id = r('LINDEX', key('line', line), 0)
    if not id then return end
    local work = require_work(id)
    if work and work.session then return share_front(line, work) end
    if work and work.state ~= 'blocked' then return end
    if work then start_work(work) end
    if work and work.writes then return end
    r('LPOP', key('line', line))
  end
  keep_for(0, 'line', line)  -- The next heartbeat goes on with it.
end

local function join_line(work)
  set_state(work, 'blocked', 'since', now_us)
  if r('RPUSH', key('line', line_of(work)), work.id) > 1 then expect_caller(work) end
  advance_line(line_of(work))
end

local function add_work(id, work)
  write_hash(key('work', id), work)
  work.id = id
  if work.parent then r('SADD', key('children', work.parent), id) end
  if line_of(work) then join_line(work) else start_work(work) end
end

-- Any call that may have run outdates its session's save, unless the call's worker was lost with all that it did.
local function count_session_call(work)
  local name = key('session', work.session)
  if not work.once or r('HGET', name, 'tenant') ~= work.tenant then return end
  if work.is_lost then return r('HSET', name, 'interrupted', 1) end
  if work.writes or not work.workspace then r('HINCRBY', name, 'calls', 1) end
end

local function count_out(work)
  if known.uncounted ~= work.tenant and r('EXISTS', key('calls', work.tenant), key('direct', work.tenant)) > 0 then
    if r('SREM', key('calls', work.tenant), work.id) == 1 then relieved[work.tenant] = true end
    r('SREM', key('direct', work.tenant), work.id)
  else
    known.uncounted = work.tenant
  end
  if work.bytes then r('HINCRBY', key('usage', work.tenant), 'redis', 0 - work.bytes) end
  if work.draft then close_account(work.draft) end
end

local function remove_work(work)
  if work.tenant then count_out(work) end
  if work.session then count_session_call(work) end
  unschedule(work, true)
  r('UNLINK', key('work', work.id))
  if work.parent then r('SREM', key('children', work.parent), work.id) end
  if work.workspace then r('HDEL', key('workspaces'), 'call ' .. work.id) end
  local line = line_of(work)
  if line and r('LREM', key('line', line), 1, work.id) == 1 then released[line] = true end
end
