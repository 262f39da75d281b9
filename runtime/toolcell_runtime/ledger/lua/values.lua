-- Large values, of which a record holds only a reference. values.py writes and reads them.
--
-- Each belongs to an account: a job's, a direct call's request or result, or a bundle's. An account also counts the
-- bytes that its owner has in Redis, so that closing it takes them all off its tenant's usage.

local MARK = '\31'  -- It stands on both sides of a reference.
local IN_REDIS = 'redis'  -- In place of a store's identity.
local UNCLAIMED_SECONDS = 3600  -- How long a value is kept if the record that refers to it never comes.
local RELAY_SECONDS = 60
local ASK_AGAIN_SECONDS = 10

local function has_reference(text)
  return string.find(text, MARK, 1, true) ~= nil
end

local function open_account(id, tenant)
  r('HSETNX', key('account', id), 'tenant', tenant)
end

local function request_account(work_id)
  return work_id .. '/request'
end

-- Only the roles can delete from the store, so they are left a list.
local function close_account(id)
  local tenant, in_redis, stored = unpack(r('HMGET', key('account', id), 'tenant', 'redis', 'stored'))
  if tenant then
    r('HINCRBY', key('usage', tenant), 'redis', 0 - (in_redis or 0))
    r('HINCRBY', key('usage', tenant), 'stored', 0 - (stored or 0))
  end
  for _, name in ipairs(r('HVALS', key('values', id))) do
    local place = string.match(name, '^%w+')
    if place == IN_REDIS then r('UNLINK', key('value', name)) else r('SADD', key('discarded', place), name) end
  end
  r('UNLINK', key('account', id), key('values', id))
  r('ZREM', key('expires'), 'account ' .. id)
end

-- Each live role that has a store, with that store's identity.
local function stores_of_roles()
  local stores = {}
  for _, id in ipairs(r('ZRANGE', key('roles'), now, '+inf', 'BYSCORE')) do
    local store = r('HGET', key('role', id), 'store')
    if store and store ~= '' then stores[id] = store end
  end
  return stores
end

-- Roles that each have a store of their own would take their values with them when they end.
local function is_shared(store)
  local stores = stores_of_roles()
  for _, other in pairs(stores) do
    if other ~= store then return false end
  end
  return next(stores) ~= nil or r('GET', key('last_store')) == store
end

-- Returns the value's name, and whether the account has had the same value before.
-- The name begins with its place and ends with its digest. The time keeps it apart from one that is being deleted.
local function reserve_value(options, is_submitted)
  local place = options.store and is_shared(options.store) and options.store or IN_REDIS
  local values, field = key('values', options.account), place .. options.digest
  local name = r('HGET', values, field)
  if name then return {name, 1} end
  if is_submitted then
    check_bytes_held(options.stack, options.tenant, options.bytes)
    check_room(options.tenant, place == IN_REDIS and options.bytes or 0)
  end
  name = place .. '-' .. now_us .. '-' .. options.digest
  r('HSET', values, field, name)
  open_account(options.account, options.tenant)
  charge(options.account, options.bytes, place ~= IN_REDIS and 'stored')
  keep_for(UNCLAIMED_SECONDS, 'account', options.account)
  return {name, 0}
end

-- What a role stores belongs to work that has been accepted, so it is never refused.
function ops.reserve_value(options)
  return reserve_value(options)
end

-- A copy that is being relayed expires by itself.
function ops.write_chunk(options, chunk)
  r('HSET', key('value', options.value), options.number, chunk)
  if options.is_copy then r('EXPIRE', key('value', options.value), RELAY_SECONDS) end
end

-- For a reader that cannot reach the store: has a role that can copy the value into Redis. Returns whether it has.
function ops.relay_value(options)
  local name, able = options.value, {}
  if r('HEXISTS', key('value', name), 0) == 1 then
    r('DEL', key('relaying', name))
    return true
  end
  for role_id, store in pairs(stores_of_roles()) do
    if store == string.match(name, '^%w+') then able[#able + 1] = role_id end
  end
  if #able == 0 then refuse('no_store') end
  if not is_fuller_than(STARTING) and r('SET', key('relaying', name), 1, 'NX', 'EX', ASK_AGAIN_SECONDS) then
    send_task(able[now % #able + 1], {task = 'toolcell.relay', title = 'toolcell.relay', id = name, ticket = name})
  end
  return false
end
