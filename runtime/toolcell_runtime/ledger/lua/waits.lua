-- Why a piece of work is waiting, for those who ask.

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

local function describe_work(work)
  local served, outage = is_served(queue_of(work))
  if work.host and not served then served, outage = is_served(work.stack .. '/' .. work.queue) end
  return {
    id = work.id,
    name = work.name,
    state = true_state(work),
    queue = work.queue,
    reason = work.waiting,
    since_us = work.since,
    embedded = work.stack ~= '',
    served = served,
    outage = outage,
    memory = describe_memory_wait(work),
  }
end
