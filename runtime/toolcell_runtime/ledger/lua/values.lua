-- Large values, of which a record holds only a reference. values.py writes and reads them.
--
-- Each belongs to an account: a job's, a direct call's result's, or a draft's. A draft holds the values of one attempt
-- to submit, and becomes the job's account or lasts as long as the call. An account also counts the bytes that its
-- owner has in Redis, so that closing it takes them all off its tenant's usage.

local MARK = '\31'  -- It stands on both sides of a reference.
local IN_REDIS = 'redis'  -- In place of a store's identity.
local DRAFT_SECONDS = 120
local UNCLAIMED_SECONDS = 3600  -- How long a role's value is kept if the record that refers to it never comes.
local RELAY_SECONDS = 60
local RELAY_FREELY = 0.7  -- In a Redis that is fuller, values are relayed one at a time.
local ASK_AGAIN_SECONDS = 10
local SETTLING_MS = 130000  -- By then, a deleted job's briefly kept results and late writes are gone too.

local function has_reference(text)
  return string.find(text, MARK, 1, true) ~= nil
end

-- An account lists a value that has moved from Redis to a store as STORE/NAME.
local function place_of(name)
  return string.match(name, '^%w+')
end

local function open_account(id, tenant)
  r('HSETNX', key('account', id), 'tenant', tenant)
end

-- Admits something of a tenant's that stays in Redis, such as a toolset or a session.
local function admit_record(options, account, bytes)
  if r('EXISTS', key('account', account)) == 1 then return end
  check_intake(options, bytes)
  open_account(account, options.tenant)
  charge(account, bytes)
end

local function expire_now(kind, name)
  r('ZADD', key('expires'), now, kind .. ' ' .. name)
end

-- Keeps the account `id` until the account `holder` closes.
local function keep_with(holder, id)
  r('HSET', key('account', holder), 'keeps ' .. id, 1)
end

-- Redis's log holds what was deleted until it is rewritten. deletion.py sees to that.
local function note_deletion()
  r('SET', key('last_deletion'), now)
end

function ops.note_log_rewritten(options)
  local last = tonumber(r('GET', key('last_deletion')) or 0)
  if last + SETTLING_MS <= options.began_ms then r('DEL', key('last_deletion')) end
end

-- Only the roles can delete from the store, so they are left a list.
local function discard_value(name)
  if place_of(name) == IN_REDIS then return r('UNLINK', key('value', name)) end
  r('SADD', key('discarded', place_of(name)), string.match(name, '[^/]*$'))
end

local function close_account(id)
  local tenant, in_redis, stored = unpack(r('HMGET', key('account', id), 'tenant', 'redis', 'stored'))
  if tenant then
    r('HINCRBY', key('usage', tenant), 'redis', 0 - (in_redis or 0))
    r('HINCRBY', key('usage', tenant), 'stored', 0 - (stored or 0))
  end
  for _, name in ipairs(r('HVALS', key('values', id))) do discard_value(name) end
  for _, field in ipairs(r('HKEYS', key('account', id))) do
    local kept = string.match(field, '^keeps (.*)')
    if kept then expire_now('account', kept) end
  end
  r('UNLINK', key('account', id), key('values', id))
  r('ZREM', key('expires'), 'account ' .. id)
end

-- For an account whose values that were in Redis have all been copied to the store.
local function move_values(account, store)
  local fields = r('HGETALL', key('values', account))
  for i = 1, #fields, 2 do
    local name = fields[i + 1]
    if place_of(name) == IN_REDIS then
      r('HSET', key('values', account), fields[i], store .. '/' .. name)
      r('UNLINK', key('value', name))
      charge(account, -size_of(name))
      charge(account, size_of(name), 'stored')
    end
  end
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

-- Returns the value's name, and whether the account has had the same value before. `admit` is told how much of
-- Redis a new one needs. The name is PLACE-TIME-SIZE-DIGEST. The time keeps it apart from one that is being deleted.
local function reserve_value(options, keep_seconds, admit)
  local place = options.store and is_shared(options.store) and options.store or IN_REDIS
  local values = key('values', options.account)
  local name = r('HGET', values, IN_REDIS .. options.digest) or r('HGET', values, place .. options.digest)
  if name then return {string.match(name, '[^/]*$'), 1} end
  admit(place == IN_REDIS and options.bytes or 0)
  name = table.concat({place, now_us, options.bytes, options.digest}, '-')
  r('HSET', values, place .. options.digest, name)
  if place == IN_REDIS then expect_value(name) end
  open_account(options.account, options.tenant)
  charge(options.account, options.bytes, place ~= IN_REDIS and 'stored')
  keep_for(keep_seconds, 'account', options.account)
  return {name, 0}
end

-- What a role stores belongs to work that has been accepted, so no limit of its tenant's applies.
function ops.reserve_value(options)
  local is_deleted = r('EXISTS', key('deleted', options.account)) == 1
  return reserve_value(options, is_deleted and 0 or UNCLAIMED_SECONDS, function(bytes)
    if bytes > 0 and is_fuller_than(LARGE_VALUES) then refuse('busy') end
  end)
end

-- A job can be deleted while one of its values is being written, which nothing would then delete.
function ops.confirm_value(options)
  local name = options.value
  local listed = r('HGET', key('values', options.account), place_of(name) .. string.match(name, '%x+$'))
  if not listed or string.match(listed, '[^/]*$') ~= name then discard_value(name) end
end

-- A draft is named OWNER/NONCE. The limits are checked before its values are written, unless it repeats a submission.
function ops.reserve_submitted_value(options)
  local id = string.match(options.account, '^[^/]*')
  return reserve_value(options, DRAFT_SECONDS, function(bytes)
    check_room(options.tenant, bytes)
    if r('EXISTS', key('job', id), key('work', id), key('result', id)) > 0 then return end
    check_bytes_held(options.stack, options.tenant, options.bytes)
    if options.kind == 'job' then check_jobs_in_flight(options.stack, options.tenant) end
    if options.kind == 'call' then check_calls_in_flight(options.stack, options.tenant) end
  end)
end

-- A submission that has a draft was admitted with it. Returns whether Redis's memory has a limit.
local function check_submission(options, bytes)
  if not options.draft then return check_intake(options, bytes) end
  if r('EXISTS', key('account', options.draft)) == 0 then refuse('busy') end  -- The next try makes another.
  return read_memory() ~= nil
end

function ops.drop_draft(options)
  local work = read_work(string.match(options.draft, '^[^/]*'))
  if not work or work.draft ~= options.draft then close_account(options.draft) end
end

-- A copy that is being relayed expires by itself.
function ops.write_chunk(options, chunk)
  r('HSET', key('value', options.value), options.number, chunk)
  if options.is_copy then r('EXPIRE', key('value', options.value), RELAY_SECONDS) end
  if options.number == 0 then r('ZREM', key('incoming'), options.value) end
end

-- For a reader that cannot reach the store: has a role that can copy the value into Redis. Returns whether it has.
function ops.relay_value(options)
  local name, able = options.value, {}
  if r('HEXISTS', key('value', name), 0) == 1 then
    r('DEL', key('relaying', name), key('relaying', 'one'))
    return true
  end
  if r('EXISTS', key('relaying', name)) == 1 then return false end
  for role_id, store in pairs(stores_of_roles()) do
    if store == place_of(name) or place_of(name) == IN_REDIS then able[#able + 1] = role_id end
  end
  if #able == 0 then refuse(r('EXISTS', key('last_store')) == 1 and 'no_store' or 'damaged') end
  if is_fuller_than(RELAY_FREELY) and not r('SET', key('relaying', 'one'), 1, 'NX', 'EX', ASK_AGAIN_SECONDS) then
    return false
  end
  r('SET', key('relaying', name), 1, 'EX', ASK_AGAIN_SECONDS)
  expect_value(name)
  send_task(able[now % #able + 1], {task = 'toolcell.relay', title = 'toolcell.relay', id = name, ticket = name})
  return false
end
