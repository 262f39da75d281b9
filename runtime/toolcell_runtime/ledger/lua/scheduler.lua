-- Matches work with roles. After every operation, no waiting work fits a free slot and the free memory.

local WANTED_MS = 60000  -- How long a direct call waits for a slot after its caller last asked about it.

-- Of the roles with room, one that has the toolset warm, and then the least busy.
-- If none has the memory, one that has a slot reserves it. A child may take over other work's reservation.
local function best_role(work)
  local queue, crowded = queue_of(work), known.crowded or {}
  if crowded[queue] == work.lane then return nil end
  crowded[queue] = work.lane
  local best, best_score, reserver, wanted
  for _, id in ipairs(r('SMEMBERS', key('servers', queue))) do
    local role = read_role(id)
    if fits(role, work.lane) then
      crowded[queue] = nil
      local free = role.slots > 0 and free_for(role, work.lane) or -1
      local warm = free > 0 and work.toolset and r('SISMEMBER', key('warm', id), work.toolset) or 0
      role.warm = warm == 1 and work.toolset
      local score = warm + free / (role.slots + 1)
      local allotment = (not best or score > best_score) and allot(role, work, queue) or nil
      if has_memory_for(role, work, allotment) then
        best, best_score = role, score
      elseif allotment and (not role.reserved or (work.parent and not role.reserved.is_child)) then
        reserver, wanted = role, allotment
      end
    end
  end
  if reserver and not best and not reserve_memory(reserver, work, wanted) then return reserver end
  return best
end

-- A direct call that has to wait is dropped unless its caller keeps asking about it. A child ends with its parent.
local function expect_caller(work)
  if not work.keep or work.parent then return end
  r('ZADD', key('wanted'), now + math.min(WANTED_MS, work.keep * 1000), work.id)
end

local function holds_call_of(role_id, session_id)
  for _, id in ipairs(r('HKEYS', key('held', role_id))) do
    if r('HGET', key('work', id), 'session') == session_id then return true end
  end
  return false
end

-- A session's call waits for the worker that has the session, in the queue that is named after that worker.
-- A session never moves while one of its calls is running.
local function choose_host(work)
  local id = r('HGET', key('session', work.session), 'role')
  local stays = id and (r('HEXISTS', key('role', id), 'hosts') == 1 or holds_call_of(id, work.session))
  work.host = stays and id or nil
  if work.host then r('HSET', key('work', work.id), 'host', id) else r('HDEL', key('work', work.id), 'host') end
end

local function enqueue(work, since)
  work.since = since or now_us
  set_state(work, 'ready', 'since', work.since)
  if work.session then choose_host(work) end
  local role = best_role(work)
  if role then return assign(work, role) end
  join_lane(work)
  expect_caller(work)
end

local function delay(work, until_ms, reason)
  set_state(work, 'delayed', 'since', now_us, 'waiting', reason)
  r('ZADD', key('delayed'), until_ms, work.id)
end

local MAX_LOOKS = 32  -- How many lanes one search out of turn reads, however many are waiting.

-- A role takes from its queues in rotation.
local function next_in_turn(role, queues)
  role.has_work = role.has_work or r('SMISMEMBER', key('queues'), unpack(queues))
  local position = role.position
  for _ = 1, #queues do
    position = position % #queues + 1
    local work = role.has_work[position] == 1 and next_in_queue(queues[position], role)
    if work then
      if position ~= role.position then r('HSET', key('role', role.id), 'position', position) end
      role.position = position
      return work
    end
  end
end

local function can_start(role, work)
  return work and fits(role, work.lane) and has_memory_for(role, work, allot(role, work, queue_of(work)))
end

-- Goes once round a list from a place that the clock picks, so that no member is always first.
local function from_anywhere(list)
  local start, count = tonumber(string.sub(now_us, -6)), 0
  return function()
    count = count + 1
    return count <= #list and list[(start + count) % #list + 1] or nil
  end
end

local function could_start_soon(role, work)
  local allotment = fits(role, work.lane) and allot(role, work, queue_of(work))
  return allotment and not is_blocked(role, survey_engine(role), new_reservation(role, work, allotment))
end

local function is_child_with_slot(role, work)
  return work.parent and could_start_soon(role, work)
end

-- Work that passes a test, while the role's reservation waits. Nobody's turn moves.
local function next_out_of_turn(role, queues, test)
  local looks = 0
  for queue in from_anywhere(queues) do
    for tenant in from_anywhere(r('LRANGE', key('tenants', queue), 0, -1)) do
      for lane in from_anywhere(r('LRANGE', key('lanes', queue, tenant), 0, -1)) do
        local work = read_work(r('ZRANGE', key('lane', queue, lane), 0, 0)[1] or '')
        if work and work.state == 'ready' and test(role, work) then return work end
        looks = looks + 1
        if looks == MAX_LOOKS then return nil end
      end
    end
  end
end

-- Returns other work for the role to take, if there is any. Otherwise a blocked reservation goes to work that can
-- use it, since idle memory is freed only for a reservation. One that may be waiting for a parent goes to a child.
local function pass_reservation(role, queues)
  local work = next_out_of_turn(role, queues, can_start)
  if work then return work end
  if is_blocked(role, survey_engine(role), role.reserved) then
    work = next_out_of_turn(role, queues, could_start_soon)
  elseif role.engine.parents > 0 and not role.reserved.is_child then
    work = next_out_of_turn(role, queues, is_child_with_slot)
  end
  if work and not reserve_memory(role, work, allot(role, work, queue_of(work))) then return work end
end

-- Work whose turn has come, and that has no room, keeps its turn as the role's reservation.
local function next_for(role, queues)
  local reserved = reservation_of(role)
  local work = reserved and read_work(reserved.id) or next_in_turn(role, queues)
  if work and not can_start(role, work) then
    if not reserved and not reserve_memory(role, work, allot(role, work, queue_of(work))) then return work end
    return pass_reservation(role, queues)
  end
  if work and reserved then  -- Those who came while it waited are next.
    send_to_back(key('tenants', queue_of(work)), work.tenant)
    send_to_back(key('lanes', queue_of(work), work.tenant), work.lane)
  end
  return work
end

-- Returns whether any work has left its lane.
local function fill_role(role)
  local has_moved, queues = false, (role.slots > 0 or free_for_children(role) > 0) and decode(role.queues)
  -- No lane has this name, and children fit wherever others do. So this asks whether there is room for any lane.
  while queues and fits(role, NESTED) do
    local work = next_for(role, queues)
    if not work then break end
    leave_lane(work)
    if work.session then choose_host(work) end  -- Another call may have woken its session meanwhile.
    if work.host and work.host ~= role.id then
      enqueue(work)
      role.engine = nil
    else
      assign(work, role)
    end
    has_moved = true
  end
  if not queues and role.reserved then r('HDEL', key('role', role.id), 'reserved') end
  return has_moved
end

-- Memory that one worker frees may go to any worker of its engine, and each start may end a reservation.
local function fill_slots(role_id)
  if r('EXISTS', key('queues')) == 0 then return end
  local role = read_role(role_id)
  local peers = peers_of(role)
  if #peers == 1 then return fill_role(role) end
  repeat
    local has_moved = false
    for _, id in ipairs(peers) do has_moved = fill_role(read_role(id)) or has_moved end
  until not has_moved or r('EXISTS', key('queues')) == 0
end

-- Roles that got a slot back in this operation. They are given more work when it ends, and its changes are whole.
local freed
-- Calls whose attempt ended in this operation. Their children are cancelled when it ends.
local ended
-- Workers on which a session's call ended in this operation. Calls that waited only for that then move on.
local vacated

-- Takes work from wherever it waits or runs. A role that held it can no longer write its result.
local function unschedule(work, is_being_removed)
  if work.state == 'assigned' then
    r('HDEL', key('held', work.role), work.id)
    if not is_being_removed then r('HDEL', key('work', work.id), 'token', 'emitted') end
    r('ZREM', key('leases'), work.id)
    freed[work.role], ended[work.id] = true, true
    if work.session then vacated[work.role] = true end
  elseif work.state == 'delayed' then
    r('ZREM', key('delayed'), work.id)
  elseif work.state == 'ready' or work.state == 'limited' then
    leave_lane(work)
  end
end
