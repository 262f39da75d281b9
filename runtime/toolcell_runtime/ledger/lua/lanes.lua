-- Where work waits for a slot.
--
-- A lane is one tool, or one model, of one tenant. A free slot takes the tenants in rotation, and a tenant's lanes
-- in rotation, so no backlog delays another by more than a round.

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

local function send_to_back(list, member)
  if r('LREM', list, 1, member) == 1 then r('RPUSH', list, member) end
end
