-- Whether there is room for more: in Redis's memory, and within the limits of a tenant.

-- Shares of Redis's `maxmemory`. What lies above the last is kept for heartbeats, results and cancels.
local LIGHT_TENANT = 0.05  -- A tenant that holds less than this is not the reason why Redis is full.
local INTAKE = 0.8  -- Above this, only such tenants may submit.
local LIGHT_INTAKE = 0.85  -- Above this, nobody may.
local STARTING = 0.9  -- Above this, jobs that have been accepted wait to start.
local LARGE_VALUES = 0.95  -- Above this, a large result that cannot go to the store waits.

local SOON_MS = 130000  -- By then, every result that is kept only briefly has expired.
local INCOMING_MS = 10000
local DAY_MS = 24 * 3600 * 1000

local function size_of(value_name)
  return tonumber(string.match(value_name, '(%d+)-%x+$'))
end

-- Redis's used and most memory, or nothing if it has no limit or its ACL forbids asking.
-- INFO is slow, so "nothing" is remembered for a second.
local function read_memory()
  known.is_unlimited = known.is_unlimited or r('EXISTS', key('unlimited')) == 1
  if known.is_unlimited then return end
  local info = redis.pcall('INFO', 'memory')
  local most = type(info) == 'string' and tonumber(string.match(info, '\nmaxmemory:(%d+)')) or 0
  if most == 0 then
    r('SET', key('unlimited'), 1, 'EX', 1)
    return
  end
  local used = tonumber(string.match(info, 'used_memory:(%d+)'))
  for _, name in ipairs(r('ZRANGE', key('incoming'), now, '+inf', 'BYSCORE')) do used = used + size_of(name) end
  return used, most
end

-- A value counts from the moment that it is let in, or many could be let into the same room.
local function expect_value(name)
  r('ZREMRANGEBYSCORE', key('incoming'), '-inf', now)
  r('ZADD', key('incoming'), now + INCOMING_MS, name)
end

local function is_fuller_than(share)
  local used, most = read_memory()
  return most and used > share * most
end

local function will_free_memory()
  for _, queue in ipairs(r('SMEMBERS', key('queues'))) do
    if not string.find(queue, '/limited$') then return true end  -- Those may be waiting for room themselves.
  end
  local soon = now + SOON_MS
  return r('EXISTS', key('leases')) + r('ZCOUNT', key('delayed'), 0, soon) + r('ZCOUNT', key('expires'), 0, soon) > 0
end

-- Refuses to put `bytes` more into Redis if it is too full. Returns whether its memory has a limit.
local function check_room(tenant, bytes)
  local used, most = read_memory()
  if not most then return false end
  local is_light = (r('HGET', key('usage', tenant), 'redis') or 0) + bytes < LIGHT_TENANT * most
  if used + bytes <= (is_light and LIGHT_INTAKE or INTAKE) * most then return true end
  refuse(bytes < INTAKE * most and will_free_memory() and 'busy' or 'full')
end

local read_limits = once_per_operation(function(stack) return r('ZRANGE', key('limits', stack), '0', '-1') end)

-- The lowest that any of the stack's roles has set. `name` is a field of the settings' `Ceiling`.
local function limit_of(stack, tenant, name)
  local lowest
  for _, text in ipairs(read_limits(stack)) do
    local limits = decode(text)
    local limit = (limits[tenant] or limits[''])[name]
    if limit then lowest = math.min(limit, lowest or limit) end
  end
  return lowest
end

-- A role's limits hold for a lease's time after its last heartbeat, and then until another role runs.
local function announce_limits(role)
  r('ZREMRANGEBYSCORE', key('limits', role.stack), '-inf', now)
  if not role.limits then return end
  r('ZADD', key('limits', role.stack), now + role.lease, role.limits)
  if role.stack ~= '' then r('PEXPIRE', key('limits', role.stack), DAY_MS) end  -- An embedded stack never returns.
end

local function check_bytes_held(stack, tenant, bytes)
  local most = limit_of(stack, tenant, 'held')
  if not most then return end
  local held = r('HGET', key('file_bytes'), tenant) or 0
  for _, part in ipairs(r('HVALS', key('usage', tenant))) do held = held + part end
  if held + bytes > most then
    local text = '%s may hold %.1f MB. It holds %.1f MB, and this needs %.1f'
    refuse('bytes_held', string.format(text, tenant, most / 2^20, held / 2^20, bytes / 2^20))
  end
end

-- For a submission that puts `bytes` into Redis. Returns what `check_room` does.
local function check_intake(options, bytes)
  check_bytes_held(options.stack, options.tenant, bytes)
  return check_room(options.tenant, bytes)
end

local function tokens_today(tenant)
  return key('tokens', tenant, math.floor(now / DAY_MS))
end

local function count_tokens(tenant, tokens)
  r('INCRBY', tokens_today(tenant), tokens)
  r('PEXPIRE', tokens_today(tenant), DAY_MS)
end

-- Returns the limit, if the tenant has reached it.
local function has_spent_tokens(stack, tenant)
  local most = limit_of(stack, tenant, 'daily_tokens')
  return most and tonumber(r('GET', tokens_today(tenant)) or 0) >= most and most
end

local function check_jobs_in_flight(stack, tenant)
  local tokens, most = has_spent_tokens(stack, tenant), limit_of(stack, tenant, 'jobs')
  if tokens then refuse('tokens_spent', tenant .. ' has used its ' .. tokens) end
  if not most then return end
  local count = 0
  for _, status in ipairs({'queued', 'running', 'waiting'}) do
    local list = key('jobs', tenant, status, '')
    local id = r('ZRANDMEMBER', list)
    if id and r('EXISTS', key('job', id)) == 0 then r('ZREM', list, id) end  -- Its record is lost.
    count = count + r('ZCARD', list)
  end
  if count >= most then refuse('too_many', tenant .. ' has its most jobs in flight, ' .. most) end
end

-- A call whose record was lost would otherwise keep its place for ever.
local function count_calls(set)
  local id = r('SRANDMEMBER', set)
  if id and r('EXISTS', key('work', id)) == 0 then r('SREM', set, id) end
  return r('SCARD', set)
end

-- Returns whether the tenant has a limit.
local function check_calls_in_flight(stack, tenant)
  local most = limit_of(stack, tenant, 'calls')
  if most and count_calls(key('direct', tenant)) >= most then
    refuse('too_many', tenant .. ' has its most calls in flight, ' .. most)
  end
  return most ~= nil
end

-- Asked before files are stored.
function ops.check_bytes_held(options)
  check_bytes_held(options.stack, options.tenant, 0)
end

function ops.count_files(options)
  r('DEL', key('file_bytes'))
  for tenant, bytes in pairs(options.bytes) do r('HSET', key('file_bytes'), tenant, bytes) end
end
