-- Admits work by memory. The workers of one engine share a budget. Running work counts for all that its sandbox
-- may take (its claim), and idle sandboxes and sessions for what their workers last measured.
--
-- Work that does not fit when its turn comes gets its worker's reservation. The oldest reservation on an engine
-- holds back any other work that could delay it, so a stream of small calls cannot starve a large one.
--
-- Keys, each after "toolcell:":
--   engine:ID     set: the workers that use this Docker engine
--   measured:ID   hash: the bytes that each of the worker's awake sessions holds
-- A worker's record has `memory` (status.py's `MemoryStatus`), `peers` (its engine's workers) and `reserved`.

local URGENT_MS = 10000  -- After this wait, room may be made by ending an idle session's background processes.
local URGENT_SHARE = 1.05  -- The same, once what is idle has grown this far past the budget.

local function decode_if_set(text)
  return text and cjson.decode(text) or nil
end

local function read_worker(id)
  local memory, reserved = unpack(r('HMGET', key('role', id), 'memory', 'reserved'))
  return {id = id, memory = decode_if_set(memory), reserved = decode_if_set(reserved)}
end

-- The role itself is among them.
local function peers_of(role)
  return decode_if_set(role.peers) or {role.id}
end

-- The parts of memory.py's `Footprint`. Work from formats 1 and 2 has none, until a worker has stated it.
local function read_footprint(work)
  local fixed, memory, files = string.match(work.footprint or '', '^(%d+) (%d+) (%d+)$')
  return tonumber(fixed) or 0, tonumber(memory) or 0, tonumber(files) or 0
end

local function largest_budget(queue)
  local largest = 0
  for _, id in ipairs(r('SMEMBERS', key('servers', queue))) do
    local memory = read_worker(id).memory
    largest = math.max(largest, memory and memory.budget_bytes or math.huge)
  end
  return largest
end

-- Returns memory.py's `Allotment`, or nil if the work must be left to a larger worker.
-- Work that no worker could hold is allotted nothing, and any worker refuses it, as it does all that breaks a limit.
local function allot(role, work, queue)
  local memory = role.memory
  if not memory then return {total_bytes = 0} end
  local fixed, processes, files = read_footprint(work)
  if fixed <= memory.budget_bytes then
    local defaults = math.min(processes, memory.process_share_bytes) + math.min(files, memory.file_share_bytes)
    return {total_bytes = math.min(fixed + defaults, memory.budget_bytes), is_restated = work.restated ~= nil}
  end
  local largest = largest_budget(queue)
  if fixed > largest then return {total_bytes = 0, largest_budget_bytes = largest} end
end

local function measured_bytes(role_id, session_id)
  return session_id and tonumber(r('HGET', key('measured', role_id), session_id)) or 0
end

-- An entry of held:ID.
local function write_holder(work, bytes)
  return string.format('%.0f %.0f %s %s', now, bytes, bytes > 0 and work.session or '', work.lane)
end

local function read_holder(holder)
  local since, bytes, session, lane = string.match(holder, '^(%d+) (%d+) (%S*) (.*)')
  return tonumber(since) or 0, lane, tonumber(bytes) or 0, session ~= '' and session or nil
end

-- The worker's reservation, unless its work has been started or withdrawn since.
local function reservation_of(worker)
  local reserved = worker.reserved
  if not reserved then return nil end
  local state, since = unpack(r('HMGET', key('work', reserved.id), 'state', 'since'))
  if state == 'ready' and since == reserved.since then return reserved end
  worker.reserved = nil
  r('HDEL', key('role', worker.id), 'reserved')
end

local function reserve_memory(role, work, allotment)
  role.engine, role.reserved = nil, {
    id = work.id,
    since = work.since,
    session = work.session,
    bytes = allotment.total_bytes,
    budget = role.memory.budget_bytes,
    made = now,
    rank = now_us .. role.id,
  }
  r('HSET', key('role', role.id), 'reserved', cjson.encode(role.reserved))
end

local function add_claims(engine, worker)
  if worker.slots and worker.free == worker.slots then return end  -- It is known to hold nothing.
  for _, holder in ipairs(r('HVALS', key('held', worker.id))) do
    local since, _, bytes, session = read_holder(holder)
    local claim = session and engine.sessions[session]  -- A session's overlapping calls share one sandbox.
    if claim then
      claim.since = math.min(claim.since, since)
    else
      claim = {since = since, bytes = bytes}
      engine.claims[#engine.claims + 1] = claim
      engine.busy, engine.idle = engine.busy + bytes, engine.idle - measured_bytes(worker.id, session)
      if session then engine.sessions[session] = claim end
    end
  end
end

-- How the role's engine stands. The sums are made anew from the leases, so none can drift when a role is lost.
local function survey_engine(role)
  if role.engine then return role.engine end
  local engine = {busy = 0, idle = 0, precious = 0, stuck = 0, claims = {}, sessions = {}}
  for _, id in ipairs(peers_of(role)) do
    local worker = id == role.id and role or read_worker(id)
    if worker.memory then
      engine.idle = engine.idle + worker.memory.idle_bytes
      engine.precious = engine.precious + worker.memory.precious_bytes
      engine.stuck = engine.stuck + worker.memory.stuck_bytes
      add_claims(engine, worker)
      local reserved = reservation_of(worker)
      if reserved and (not engine.first or reserved.rank < engine.first.rank) then engine.first = reserved end
    end
  end
  role.engine = engine
  return engine
end

-- While work that began before the reservation keeps it waiting anyway, later work may use the free memory,
-- but only so much that the reservation fits once the earlier work has ended.
local function may_pass(first, engine, bytes)
  local earlier, room = 0, first.budget - first.bytes
  if engine.precious <= room then room = room - engine.precious end
  for _, claim in ipairs(engine.claims) do
    if claim.since < first.made then earlier = earlier + claim.bytes end
  end
  return earlier > room and engine.busy - earlier + bytes <= room
end

local function has_memory_for(role, work, allotment)
  if not allotment or allotment.total_bytes == 0 then return allotment ~= nil end
  local engine = survey_engine(role)
  if work.session and engine.sessions[work.session] then return true end
  local used = engine.busy + engine.idle + allotment.total_bytes - measured_bytes(role.id, work.session)
  if used > role.memory.budget_bytes then return false end
  local first = engine.first
  if not first or first.id == work.id or used + first.bytes <= first.budget then return true end
  -- A reservation that cannot be met for now holds nothing back.
  return engine.stuck + first.bytes > first.budget or may_pass(first, engine, allotment.total_bytes)
end

-- Returns memory.py's `Shortfall`. Nothing is evicted for work that would not fit even then.
local function shortfall_of(role)
  if not role.memory then return {} end
  local engine, budget = survey_engine(role), role.memory.budget_bytes
  local used, first = engine.busy + engine.idle, engine.first
  local bytes, is_urgent = used - budget, used > URGENT_SHARE * budget
  if first and engine.busy + first.bytes <= first.budget then
    local room = first.budget - first.bytes
    for _, id in ipairs(peers_of(role)) do room = room + measured_bytes(id, first.session) end
    bytes = math.max(bytes, used - room)
    -- No session loses anything for work that will fit once some running work has ended.
    is_urgent = is_urgent or (now - first.made > URGENT_MS and (engine.precious > room or engine.busy == 0))
  end
  return {math.max(0, bytes), is_urgent and 1 or 0, first and first.session or ''}
end

-- Each worker's record lists its peers, which saves a look-up on the path of every call.
local function list_peers(engine_id)
  local peers = {}
  for _, id in ipairs(r('SMEMBERS', key('engine', engine_id))) do
    local is_present = r('ZSCORE', key('roles'), id) and read_worker(id).memory
    if is_present then peers[#peers + 1] = id else r('SREM', key('engine', engine_id), id) end
  end
  for _, id in ipairs(peers) do r('HSET', key('role', id), 'peers', cjson.encode(peers)) end
end

local function record_memory(role_id, memory, sessions)
  r('HSET', key('role', role_id), 'memory', cjson.encode(memory))
  r('DEL', key('measured', role_id))
  for id, bytes in pairs(sessions) do r('HSET', key('measured', role_id), id, bytes) end
  r('SADD', key('engine', memory.engine), role_id)
  list_peers(memory.engine)
end

-- For a role that is no longer in `roles`.
local function forget_memory(role_id)
  local memory = read_worker(role_id).memory
  r('DEL', key('measured', role_id))
  if memory then list_peers(memory.engine) end
end
