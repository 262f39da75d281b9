-- Gives work to roles. After every operation, no waiting work fits a free slot and the free memory.
--
-- Work waits in a lane: one tool, or one model, of one tenant. A free slot takes the tenants in rotation,
-- and a tenant's lanes in rotation, so no backlog delays another by more than a round.
--
-- A parent, which is a cell that can call tools, holds a slot. Children, the calls that parents make, may use that slot
-- as well, so a worker whose slots are all held by parents still runs them.

local INLINE_BYTES = 16384  -- Only formats 1 and 2 stored larger payloads, which the worker fetches.
local SUSPECT = ' suspect'  -- Ends the name of the lane for work that may be what kills its role.
local NESTED = ' nested'  -- Ends the name of a lane of children, or comes just before SUSPECT.
local LONG_MS = 1000  -- Work that has held its slot for this long lets a quick call borrow another.
local WANTED_MS = 60000  -- How long a direct call waits for a slot after its caller last asked about it.

-- records.py's `WorkFields` explains those that are given with the work.
local WORK_FIELDS = {
  'kind', 'queue', 'name', 'toolset', 'workspace', 'writes', 'session', 'overlap', 'target', 'parent',
  'tenant', 'stack', 'job',
  'line',  -- Of a child that shares its parent's workspace: the line that it joins in place of the workspace's.
  'key', 'keep',  -- Of a direct call: its idempotency key, and the seconds for which its result is kept.
  'footprint', 'restated',  -- The memory that it needs, and whether a worker has changed that.
  'lane', 'rank',  -- Where it waits, and its place there.
  'state', 'since', 'waiting',  -- One of states.py's, since when, and the reason that people are given.
  'role', 'token',  -- Who holds its lease.
  'attempt', 'failures', 'lost',  -- Counts of attempts: all, those that failed, and those whose role was lost.
  'once',  -- Set when it begins an effect that must not be repeated, or is `presumed` to.
  'host',  -- The worker that it waits for, because its session lives there.
  'interval',  -- The milliseconds between its model's requests.
  'bytes', 'draft',  -- Of a direct call: what its tenant is charged for it, and the account of its large values.
}

-- A record that lacks what the scheduler needs counts as missing.
local function read_work(id)
  local work = read_record('work', id, WORK_FIELDS)
  local is_whole = work and work.state and work.queue and work.tenant and work.stack and work.lane and work.rank
  return (is_whole or (work and work.kind == 'upload')) and work or nil
end

-- Work that something referred to in this operation, and that has no record. damage.lua ends it.
local missing

local function require_work(id)
  local work = read_work(id)
  if not work then missing[id] = true end
  return work
end

-- The only place where the state of work changes. Any other fields and values to write follow the state.
local function set_state(work, state, ...)
  work.state = state
  r('HSET', key('work', work.id), 'state', state, ...)
end

local function queue_of(work)
  if work.state == 'limited' then return work.kind == 'step' and work.name .. '/limited' or work.tenant .. '/calls' end
  return work.host or work.stack .. '/' .. work.queue
end

local function read_role(id)
  local slots, fresh_until, lease, queues, memory, reserved, peers, hosts, position = unpack(r('HMGET', key('role', id),
    'slots', 'fresh_until', 'lease', 'queues', 'memory', 'reserved', 'peers', 'hosts', 'position'))
  local is_fresh, held = fresh_until and tonumber(fresh_until) >= now, r('HLEN', key('held', id))
  slots = is_fresh and tonumber(slots) or 0
  return {
    id = id, slots = slots, held = held, free = slots - held, lease = lease, queues = queues,
    memory = decode(memory), reserved = decode(reserved), peers = peers, position = tonumber(position) or 0,
    is_draining = is_fresh and slots == 0 and hosts,
  }
end

local function is_suspect(lane)
  return string.sub(lane, -#SUSPECT) == SUSPECT
end

-- A role runs one suspect at a time, so that a call that kills it takes no other suspect along.
local function holds_suspect(role)
  for _, holder in ipairs(holders_of(role)) do
    if is_suspect(holder.lane) then return true end
  end
end

local function is_nested(lane)
  return string.sub(lane, -#NESTED) == NESTED or string.sub(lane, -#NESTED - #SUSPECT) == NESTED .. SUSPECT
end

-- A draining worker takes children for as long as it holds parents, which could not end otherwise.
local function free_for_children(role)
  if role.slots == 0 and not role.is_draining then return 0 end
  local parents, children = 0, 0
  for _, holder in ipairs(holders_of(role)) do
    if holder.spare then parents = parents + 1 end
  end
  for _, holder in ipairs(parents > 0 and role.holders or {}) do
    if is_nested(holder.lane) then children = children + 1 end
  end
  return math.max(role.free + parents, parents - children)
end

local function free_for(role, lane)
  return is_nested(lane) and free_for_children(role) or role.free
end

-- A role whose slots have all been held for long lends one more, to a lane that holds none of them.
local function fits(role, lane)
  if is_suspect(lane) and holds_suspect(role) then return false end
  if role.free > 0 or free_for(role, lane) > 0 then return true end
  if role.free < 0 or role.slots == 0 then return false end
  for _, holder in ipairs(holders_of(role)) do
    if holder.lane == lane or now - holder.since < LONG_MS then return false end
  end
  return true
end

-- Each role has Celery write a message whose blanks, such as "<id>", are filled in here.
-- Returns its text and the names of its blanks, in turn.
local parse_template = cached(function(template)
  local parts = {}
  for text, blank in string.gmatch(template .. '"<>"', '(.-)"<(%a*)>"') do
    parts[#parts + 1], parts[#parts + 2] = text, blank ~= '' and blank or nil
  end
  return parts
end)

local template_of = once_per_operation(function(role_id)
  return parse_template(r('HGET', key('role', role_id), 'message'))
end)

local function send_task(role_id, blanks)
  blanks.tag = blanks.id .. '@' .. now_us
  local parts = {unpack(template_of(role_id))}
  for i = 2, #parts, 2 do parts[i] = cjson.encode(blanks[parts[i]]) end
  r('LPUSH', key('inbox', role_id), table.concat(parts))
end

-- A session that moves gets a new generation, after which its former worker can record nothing of it.
-- No call in a session may run twice. Where the session is awake, the call is presumed to begin at once, which
-- saves the worker a write.
local function enter_session(work, role)
  local name = key('session', work.session)
  local tenant, host, generation, awake = unpack(r('HMGET', name, 'tenant', 'role', 'generation', 'awake'))
  if tenant ~= work.tenant then  -- It has ended, or is another's. No session has this generation.
    generation, awake = '', nil
  elseif host ~= role.id or not generation then
    generation, awake = now_us, nil
    r('HSET', name, 'role', role.id, 'generation', generation)
    r('HDEL', name, 'awake')
  end
  awake = awake and r('EXISTS', key('replicas', 'count')) == 0  -- A failover could undo the presumption.
  if awake then r('HSET', key('work', work.id), 'once', 'presumed') end
  return {id = work.session, generation = generation, is_presumed_begun = awake and true or false}
end

local function assign(work, role)
  local name, attempt = key('work', work.id), (work.attempt or 0) + 1
  set_state(work, 'assigned', 'role', role.id, 'token', now_us, 'attempt', attempt, 'waiting', '')
  local allotment = allot(role, work, queue_of(work))
  add_holder(role, work, allotment.total_bytes)
  r('ZADD', key('leases'), now + role.lease, work.id)
  if work.toolset and work.toolset ~= role.warm then r('SADD', key('warm', role.id), work.toolset) end
  role.warm = work.toolset
  local payload = work.payload or r('HGET', name, 'payload')
  local ticket = {  -- replies.py's `Ticket`.
    id = work.id,
    token = now_us,
    attempt = attempt,
    failures = work.failures,
    early_reruns = attempt > 1 and r('HGET', name, 'early_reruns') or nil,
    late_reruns = attempt > 1 and r('HGET', name, 'late_reruns') or nil,
    lost = work.lost,
    tenant = work.tenant,
    job_id = work.job,
    session = not work.is_sent_for_check and work.session and enter_session(work, role) or nil,
    submitted_us = work.rank,
    queued_us = work.since,
    memory = role.memory and allotment,
    manifest = work.workspace and r('HGET', key('workspaces'), 'call ' .. work.id) or nil,
    payload = payload and #payload <= INLINE_BYTES and payload or nil,
  }
  local task = 'toolcell.' .. work.kind
  local id = work.kind == 'step' and work.id .. '@' .. now_us or work.id  -- All steps of a job have one id.
  send_task(role.id, {task = task, id = id, title = work.kind == 'call' and work.name or task, ticket = ticket})
end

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

-- A new lane joins at the back. If new lanes went first, two busy callers could starve a long lane.
local function join_lane(work)
  local queue = queue_of(work)
  local lane = key('lane', queue, work.lane)
  if r('EXISTS', lane) == 0 then
    if r('RPUSH', key('lanes', queue, work.tenant), work.lane) == 1 then
      r('RPUSH', key('tenants', queue), work.tenant)
      r('SADD', key('queues'), queue)
    end
  end
  r('ZADD', lane, work.rank, work.id)
end

local function close_if_empty(queue, tenant, lane)
  if r('EXISTS', key('lane', queue, lane)) == 1 then return end
  local lanes = key('lanes', queue, tenant)
  r('LREM', lanes, -1, lane)
  if r('EXISTS', lanes) == 1 then return end
  r('LREM', key('tenants', queue), -1, tenant)
  if r('EXISTS', key('tenants', queue)) == 0 then r('SREM', key('queues'), queue) end
end

local function leave_lane(work)
  local queue = queue_of(work)
  if r('ZREM', key('lane', queue, work.lane), work.id) == 1 then close_if_empty(queue, work.tenant, work.lane) end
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

local function rotate(list)
  return r('LMOVE', list, list, 'LEFT', 'RIGHT')
end

-- A list's length and, if that is 1, its member, which needs no rotating.
local function measure(list)
  local head = r('LRANGE', list, '0', '1')
  if head[2] then return r('LLEN', list) end
  return #head, head[1]
end

-- An entry that is not that of waiting work is removed, and then this returns nothing.
local function first_in_lane(queue, lane)
  local id = r('ZRANGE', key('lane', queue, lane), '0', '0')[1]
  local work = id and require_work(id)
  if work and work.lane == lane and work.state ~= 'assigned' and queue_of(work) == queue then return work end
  if id then r('ZREM', key('lane', queue, lane), id) end
  close_if_empty(queue, string.match(lane, '%S*'), lane)
end

-- The next work in a queue's rotation. Given a role, it passes over lanes that the role has no room for.
local function next_in_queue(queue, role)
  local tenants = key('tenants', queue)
  local tenant_count, only_tenant = measure(tenants)
  for _ = 1, tenant_count do
    local lanes = key('lanes', queue, only_tenant or rotate(tenants))
    local lane_count, only_lane = measure(lanes)
    for _ = 1, lane_count do
      local lane = only_lane or rotate(lanes)
      if not role or fits(role, lane) then
        local work = first_in_lane(queue, lane)
        if not work then return next_in_queue(queue, role) end
        if not role or allot(role, work, queue) then return work end
      end
    end
  end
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

local function send_to_back(list, member)
  if r('LREM', list, 1, member) == 1 then r('RPUSH', list, member) end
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

-- Whether any role takes work from a queue. If none does, it also returns the outage that one has reported.
local function is_served(queue)
  local outage
  for _, id in ipairs(r('SMEMBERS', key('servers', queue))) do
    if read_role(id).slots > 0 then return true end
    local own = r('HGET', key('role', id), 'outage')
    if own and own ~= '' then outage = own end
  end
  return false, outage
end

-- Returns status.py's `MemoryWait`, if a worker has a slot for the work but not the memory.
local function describe_memory_wait(work)
  for _, id in ipairs(work.state == 'ready' and r('SMEMBERS', key('servers', queue_of(work))) or {}) do
    local role = read_role(id)
    local allotment = role.free > 0 and allot(role, work, queue_of(work))
    if allotment and not has_memory_for(role, work, allotment) then
      local used = role.engine.busy + role.engine.idle
      return {needed_bytes = allotment.total_bytes, used_bytes = used, budget_bytes = role.memory.budget_bytes}
    end
  end
end

-- Work whose lease or delay has run out is as good as ready, though no role may be left to sweep it.
local function true_state(work)
  local until_ms = r('ZSCORE', key(work.state == 'assigned' and 'leases' or 'delayed'), work.id)
  return until_ms and tonumber(until_ms) < now and 'ready' or work.state
end
