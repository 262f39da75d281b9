-- Whether a role has a slot for a piece of work.
--
-- A parent, which is a cell that can call tools, holds a slot. Children, the calls that parents make, may use that slot
-- as well, so a worker whose slots are all held by parents still runs them.

local SUSPECT = ' suspect'  -- Ends the name of the lane for work that may be what kills its role.
local NESTED = ' nested'  -- Ends the name of a lane of children, or comes just before SUSPECT.
local LONG_MS = 1000  -- Work that has held its slot for this long lets a quick call borrow another.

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
