-- Admits work by memory. The workers of one engine share a budget. Running work counts for all that its sandbox
-- may take (its claim), and idle sandboxes and sessions for what their workers last measured.
--
-- Work that does not fit when its turn comes gets its worker's reservation. The oldest reservation on an engine
-- holds back any other work that could delay it, so a stream of small calls cannot starve a large one.
-- It holds back nothing while it is blocked: kept waiting by memory that is unlikely to be free soon.
--
-- A parent, which is a cell that can call tools, keeps its claim while it waits for them. So a parent starts only if
-- the largest child of any parent on its engine would still fit beside them all, and no reservation holds a child back.
--
-- Keys, each after "toolcell:":
--   engine:ID     set: the workers that use this Docker engine
--   measured:ID   hash: the bytes that each of the worker's awake sessions holds
-- A worker's record has `memory` (status.py's `MemoryStatus`), `peers` (its engine's workers) and `reserved`.

local URGENT_MS = 10000  -- After this wait, room may be made by ending an idle session's background processes.
local SPARING_MS = 600000  -- The same, for work of over half the budget and the session of another tenant.
local URGENT_SHARE = 1.05  -- The same, once what is idle has grown this far past the budget.
local HOLD_MS = 5000  -- Running work that is younger than this is expected to end soon.
local HOLD_SHARE = 0.25  -- So is work that is younger than this share of a reservation's wait.
local WARN_MS = 60000
local FAMILY_SHARE = 0.9  -- With default limits, two parents and a child fit in this share of the budget,
local LEAST_PARENT_SHARE = 0.3  -- unless that would leave each parent less than this.

local function read_worker(id)
  local memory, reserved = unpack(r('HMGET', key('role', id), 'memory', 'reserved'))
  return {id = id, memory = decode(memory), reserved = decode(reserved)}
end

-- The role itself is among them.
local function peers_of(role)
  return decode(role.peers) or {role.id}
end

local function parse_sizes(fixed, memory, files)
  return {fixed = tonumber(fixed) or 0, memory = tonumber(memory) or 0, files = tonumber(files) or 0}
end

local parse_footprint = cached(function(text)
  local footprint = parse_sizes(string.match(text, '^(%d+) (%d+) (%d+)'))
  footprint.is_parent, footprint.callees = string.find(text, 'parent'), {}
  for fixed, memory, files in string.gmatch(text, 'callee (%d+) (%d+) (%d+)') do
    table.insert(footprint.callees, parse_sizes(fixed, memory, files))
  end
  return footprint
end)

-- memory.py's `Footprint`. Work from formats 1 and 2 has none, until a worker has stated it.
local function read_footprint(work)
  return parse_footprint(work.footprint or '')
end

local function allotted_bytes(memory, sizes)
  local defaults = math.min(sizes.memory, memory.process_share_bytes) + math.min(sizes.files, memory.file_share_bytes)
  return math.max(sizes.fixed, math.min(sizes.fixed + defaults, memory.budget_bytes))
end

-- What the largest of the tools that the work's code can call would be allotted. Nothing if there are none.
local function largest_child_bytes(memory, footprint)
  local largest
  for _, callee in ipairs(footprint.callees) do largest = math.max(largest or 0, allotted_bytes(memory, callee)) end
  return largest
end

-- For a parent: the memory that must be left for its children.
local function spare_bytes(role, work, total_bytes)
  local footprint = read_footprint(work)
  if not role.memory or not footprint.is_parent then return nil end
  return math.min(largest_child_bytes(role.memory, footprint), role.memory.budget_bytes - total_bytes)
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
  if not memory or work.is_sent_for_check then return {total_bytes = 0} end
  local footprint = read_footprint(work)
  local fixed = footprint.fixed
  if fixed <= memory.budget_bytes then
    local total, child_bytes = allotted_bytes(memory, footprint), largest_child_bytes(memory, footprint)
    local share = child_bytes and math.floor((FAMILY_SHARE * memory.budget_bytes - child_bytes) / 2^21) * 2^20
    if share and share >= math.max(fixed, LEAST_PARENT_SHARE * memory.budget_bytes) then
      total = math.min(total, share)
    end
    local is_whole_budget = total == memory.budget_bytes or nil
    return {total_bytes = total, is_restated = work.restated ~= nil, is_whole_budget = is_whole_budget}
  end
  local largest = largest_budget(queue)
  if fixed > largest then return {total_bytes = 0, largest_budget_bytes = largest} end
end

local function measured_bytes(role_id, session_id)
  return session_id and tonumber(r('HGET', key('measured', role_id), session_id)) or 0
end

local parse_holder = cached(function(text)
  local since, bytes, spare, session, lane = string.match(text, '^(%d+) (%d+)%+?(%d*) (%S*) (.*)')
  return {
    since = tonumber(since) or 0, bytes = tonumber(bytes) or 0, spare = tonumber(spare),
    session = session ~= '' and session or nil, lane = lane or text,
  }
end)

-- The entries of held:ID. A parent's also has its spare bytes.
local function holders_of(role)
  if not role.holders then
    role.holders = role.held == 0 and {} or r('HVALS', key('held', role.id))
    for i, text in ipairs(role.holders) do role.holders[i] = parse_holder(text) end
  end
  return role.holders
end

local function add_holder(role, work, bytes)
  local spare = spare_bytes(role, work, bytes)
  local claim = spare and string.format('%.0f+%.0f', bytes, spare) or string.format('%.0f', bytes)
  local text = string.sub(now_us, 1, -4) .. ' ' .. claim .. ' ' .. (bytes > 0 and work.session or '') .. ' ' .. work.lane
  r('HSET', key('held', role.id), work.id, text)
  if role.holders then table.insert(role.holders, parse_holder(text)) end
  role.held, role.free, role.engine = role.held + 1, role.free - 1, nil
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

local function new_reservation(role, work, allotment)
  local turn = r('HGET', key('work', work.id), 'turn')  -- Work that has had to give one up keeps its age.
  if not turn or turn < work.since then turn = now_us end
  return {
    id = work.id,
    since = work.since,
    tenant = work.tenant,
    session = work.session,
    bytes = allotment.total_bytes,
    budget = role.memory.budget_bytes,
    turn = turn,
    made = math.floor(turn / 1000),
    rank = (work.parent and '0' or '') .. turn .. role.id,
    is_child = work.parent ~= nil,
    spare = spare_bytes(role, work, allotment.total_bytes),
  }
end

-- Returns false if the work must first be assigned with no memory, so that a worker can refuse it.
local function reserve_memory(role, work, allotment)
  work.is_sent_for_check = string.find(work.footprint, 'unchecked') ~= nil
  if work.is_sent_for_check then return false end
  role.engine, role.reserved = nil, new_reservation(role, work, allotment)
  r('HSET', key('work', work.id), 'turn', role.reserved.turn)
  r('HSET', key('role', role.id), 'reserved', cjson.encode(role.reserved))
  return true
end

-- Whether idle sessions are, for now, to keep their background processes whatever this reservation needs.
local function spares_sessions(role, reserved)
  if 2 * reserved.bytes <= reserved.budget or now - reserved.made > SPARING_MS then return false end
  for _, id in ipairs(peers_of(role)) do
    for _, session in ipairs(r('HKEYS', key('measured', id))) do
      local tenant = r('HGET', key('session', session), 'tenant')
      if tenant and tenant ~= reserved.tenant then return true end
    end
  end
  return false
end

-- Whether one more parent could leave a child with no memory.
local function crowds_children(engine, bytes, spare, budget)
  return spare and engine.parents + bytes + math.max(spare, engine.spare) > budget
end

-- The longer a reservation has waited, the older the running work that it waits out, so in the end it is met.
local function is_blocked(role, engine, reserved)
  if crowds_children(engine, reserved.bytes, reserved.spare, reserved.budget) then return true end
  local lasting, hold_ms = engine.stuck, math.max(HOLD_MS, HOLD_SHARE * (now - reserved.made))
  if engine.precious > lasting and spares_sessions(role, reserved) then
    lasting = math.max(lasting, engine.precious - measured_bytes(role.id, reserved.session))
  end
  for _, claim in ipairs(engine.claims) do
    if now - claim.since > hold_ms and claim ~= engine.sessions[reserved.session] then
      lasting = lasting + claim.bytes
    end
  end
  return lasting + reserved.bytes > reserved.budget
end

local function add_claims(engine, worker)
  local claims = engine.claims
  for _, holder in ipairs(holders_of(worker)) do
    local session, bytes = holder.session, holder.bytes
    local claim = session and engine.sessions[session]  -- A session's overlapping calls share one sandbox.
    if claim then
      claim.since = math.min(claim.since, holder.since)
    elseif session then
      claim = {since = holder.since, bytes = bytes}
      claims[#claims + 1], engine.sessions[session] = claim, claim
      engine.busy, engine.idle = engine.busy + bytes, engine.idle - measured_bytes(worker.id, session)
    else
      claims[#claims + 1], engine.busy = holder, engine.busy + bytes
    end
    if holder.spare then engine.parents, engine.spare = engine.parents + bytes, math.max(engine.spare, holder.spare) end
  end
end

-- How the role's engine stands. The sums are made anew from the leases, so none can drift when a role is lost.
--   busy, idle   the bytes that running work claims, and that idle sandboxes and sessions hold
--   precious     of the idle, those of sessions that would lose something, such as a process, if put away
--   stuck        those of sessions that cannot be put away for now, because their save fails or is slow
--   parents      of the busy, those of parents
--   spare        the most that any of those parents needs for a child
--   first        the oldest reservation that is not blocked
local function survey_engine(role)
  if role.engine then return role.engine end
  local engine = {busy = 0, idle = 0, precious = 0, stuck = 0, parents = 0, spare = 0, claims = {}, sessions = {}}
  local reservations = {}
  for _, id in ipairs(peers_of(role)) do
    local worker = id == role.id and role or read_worker(id)
    if worker.memory then
      engine.idle = engine.idle + worker.memory.idle_bytes
      engine.precious = engine.precious + worker.memory.precious_bytes
      engine.stuck = engine.stuck + worker.memory.stuck_bytes
      add_claims(engine, worker)
      reservations[#reservations + 1] = reservation_of(worker)
    end
  end
  for _, reserved in ipairs(reservations) do
    local is_older = not engine.first or reserved.rank < engine.first.rank
    if is_older and not is_blocked(role, engine, reserved) then engine.first = reserved end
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
  local first, used, bytes = engine.first, engine.busy + engine.idle, 0
  local spare = spare_bytes(role, work, allotment.total_bytes)
  if crowds_children(engine, allotment.total_bytes, spare, role.memory.budget_bytes) then return false end
  if work.parent and first and not first.is_child then first = nil end
  -- A call that joins its session's running calls takes no more memory, but does keep it for longer.
  if not engine.sessions[work.session] then
    bytes = allotment.total_bytes
    used = used + bytes - measured_bytes(role.id, work.session)
    if used > role.memory.budget_bytes then return false end
  end
  return not first or first.id == work.id or used + first.bytes <= first.budget or may_pass(first, engine, bytes)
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
    local is_overdue = now - first.made > URGENT_MS and not spares_sessions(role, first)
    local staying = first.is_child and engine.parents or 0
    is_urgent = is_urgent or (is_overdue and (engine.precious > room - staying or engine.busy == staying))
  end
  return {math.max(0, bytes), is_urgent and 1 or 0, first and first.session or ''}
end

-- Returns a line for the worker's log, once for each piece of work.
local function warn_of_long_wait(role)
  local reserved = reservation_of(role)
  if not reserved or now - reserved.made < WARN_MS then return nil end
  if r('HSETNX', key('work', reserved.id), 'warned', 1) == 0 then return nil end
  local engine, mb = survey_engine(role), 2 ^ 20
  return string.format(
    "%s has waited over a minute for %d MB of the engine's %d MB. Running work has %d MB. What is idle has %d MB, " ..
    'of which %d MB is in sessions that would lose something, and %d MB in sessions that cannot be saved.',
    reserved.id, reserved.bytes / mb, reserved.budget / mb, engine.busy / mb, engine.idle / mb,
    engine.precious / mb, engine.stuck / mb)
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
