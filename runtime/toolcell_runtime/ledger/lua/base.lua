-- The files of this folder are joined into one Redis function, in the order that script.py gives.
-- docs/ledger.md explains the whole.
--
-- Keys, each after "toolcell:":
--   work:ID                    hash: a call, a load, an upload or a model step that has no result yet
--   children:ID                set: the unfinished calls that this call has made
--   result:ID                  list of one: the result of a direct call or a load
--   results:WORKSPACE          hash: the direct calls whose results are deleted with a workspace or a session
--   output:ID                  list: what a direct call has printed so far, if its caller reads along
--   watchers:ID                set: the mailboxes to tell when a job, a call or a session next changes (mailboxes.lua)
--   mailbox:ID, receipt:ID     stream: the ids that one client has yet to hear of; and the mark of its last reading
--   void:ID                    present if that result does not use up its idempotency key
--   key:ID                     hash: the direct calls that have used one idempotency key (idempotency.lua)
--   queues                     set: the queues in which work waits for a slot (lanes.lua)
--   tenants:Q, lanes:Q:TENANT  lists: who has work in queue Q, next to be served first
--   lane:Q:LANE                sorted set: the work itself, oldest first
--   leases, delayed, wanted    sorted sets of work, by when its lease, its delay or its caller's patience ends
--   roles                      sorted set: the workers and orchestrators, by when each counts as dead
--   role:ID                    hash: what the role's last heartbeat offered
--   held:ID, warm:ID           the work that the role holds, and the toolsets that it has sandboxes for
--   inbox:ID                   list: the role's Celery queue
--   servers:Q                  set: the roles that take work from queue Q
--   session:ID                 hash: where a session lives, and whether its save is current (sessions.lua)
--   sessions:TENANT            set: the sessions that count against the tenant's limit
--   job:ID, job:ID:PART        a job (job_records.lua)
--   jobs:TENANT:STATUS:GROUP   sorted set: jobs by age. An empty status or group stands for all
--   changes:TENANT             stream: the latest changes of the tenant's jobs, if anyone listens (changes.lua)
--   groups:TENANT, group:TENANT:NAME  sorted set: groups by age; hash: what one has spent (usage.lua)
--   tracing, untraced:STACK    sorted sets: the stacks that have a collector, and their jobs to export (traces.lua)
--   stacks, stack:STACK           sets: the stacks that have open jobs, and those jobs
--   paused:M, reserved:M       when model M may next be asked (rate_limits.lua)
--   bundle:TENANT/DIGEST       hash: a toolset's code, in chunks
--   pins                       hash: how many unfinished jobs need each bundle
--   toolset:TENANT/ID          a loaded toolset's description
--   workspaces                 hash: the manifest of each workspace and saved session, and each call's first
--   line:ID                    list: the calls that wait for a workspace or a session (work.lua)
--   expires                    sorted set: jobs, sessions, workspaces and bundles, by when they are deleted
--   retentions:STACK            sorted set: roles, by their retention period
--   last_retention:STACK       the period that holds while no role is running
--   uploaded:ID                present once an upload has landed
--   account:ID                 hash: the bytes that a job, a direct call or a bundle holds (values.lua)
--   values:ID, value:NAME      the account's large values; and one that is in Redis, in chunks
--   discarded:STORE            set: the values that are to be deleted from a store
--   deleted:ID                 for a while, in the place of a job that a user has deleted (deletion.lua)
--   last_deletion              when a user last deleted something that Redis's own log may still hold
--   incoming                   sorted set: the values that are about to be written to Redis
--   last_store, relaying:NAME  the store that the roles last shared; a value that is on its way to a reader
--   continuations:ID           set: the jobs that continue this one (history.lua)
--   usage:TENANT               hash: the bytes that a tenant holds in Redis, and as values in the store (room.lua)
--   file_bytes                 hash: the size of each tenant's files, as a worker last measured it
--   limits:STACK               sorted set: the tenants' limits as each role has them, by when they lapse
--   calls:TENANT, direct:TENANT  sets: the calls that count against the tenant's limit, if it has one
--   tokens:TENANT:DAY          the tokens that a tenant has used on one day
--   faults                     list: the damaged records that no role has logged yet (damage.lua)
--   engine:ID, measured:ID     a Docker engine's workers, and the memory of a worker's sessions (memory.lua)
--   replicas:count, :missing   how many replicas are waited for, and since when one is missing (replicas.lua)
--   swept, grace               when the last sweep was, and a pause in expiring leases after a silence (roles.lua)
--   format, id                 this ledger's stored format, and its name in the file store
--   unlimited, chore:NAME      short-lived notes: Redis has no memory limit; some role has this chore
--   expiring                   what format 1 had in place of `expires`

local FORMAT = 3
local DEFAULT_RETENTION_SECONDS = 7 * 24 * 3600

local ops = {}
local expirers = {}  -- By kind, for the entries of `expires` that parts after roles.lua deal with.

-- main.lua sets these for each operation: `redis.call`, and the time in milliseconds and in microseconds.
local r, now, now_us

local function key(kind, first, second, third)
  if third then return 'toolcell:' .. kind .. ':' .. first .. ':' .. second .. ':' .. third end
  if second then return 'toolcell:' .. kind .. ':' .. first .. ':' .. second end
  return first and 'toolcell:' .. kind .. ':' .. first or 'toolcell:' .. kind
end

-- What this operation has found out or done already. main.lua empties it.
local known

-- Wraps a function so that an operation runs it only once for each first argument.
local function once_per_operation(run)
  return function(name, ...)
    local answers = known[run] or {}
    if answers[name] == nil then answers[name], known[run] = run(name, ...) or false, answers end
    return answers[name]
  end
end

local MAX_CACHED = 1024

-- Wraps a parser so that later operations reuse its results, which therefore must not be changed.
local function cached(parse)
  local results, count = {}, 0
  return function(text)
    if not text then return nil end
    if not results[text] then
      if count == MAX_CACHED then results, count = {}, 0 end
      results[text], count = parse(text), count + 1
    end
    return results[text]
  end
end

local decode = cached(function(text) return cjson.decode(text) end)

-- Only the named fields, since others may be large. Returns nil if the first is missing, or the key is no hash.
local function read_record(kind, id, fields)
  local values = redis.pcall('HMGET', key(kind, id), unpack(fields))
  if not values[1] then return nil end
  local record = {id = id}
  for i = 1, #fields do
    if values[i] then record[fields[i]] = values[i] end
  end
  return record
end

local function write_hash(name, fields)
  local flat, count = {}, 0
  for field, value in pairs(fields) do
    flat[count + 1], flat[count + 2], count = field, value, count + 2
  end
  r('HSET', name, unpack(flat))
end

-- Redis does not roll a script back, so an operation refuses only before its first write.
local function refuse(code, detail)
  error({err = 'TOOLCELL ' .. code .. ' ' .. (detail or '') .. ';'})
end

local function check_format(format)
  if tonumber(format or FORMAT) > FORMAT then refuse('newer_format', format) end
end

-- The next heartbeat carries this to a role's log.
local function report_damage(id)
  r('RPUSH', key('faults'), id .. ' has no record, so it was ended.')
  r('LTRIM', key('faults'), -100, -1)
end

-- How long a submission is kept: the period that its client names, or else the longest among the stack's roles.
local function retention_seconds(stack, named)
  local seconds = named or r('ZRANGE', key('retentions', stack), '-1', '-1', 'WITHSCORES')[2]
  return tonumber(seconds or r('GET', key('last_retention', stack)) or DEFAULT_RETENTION_SECONDS)
end

-- These two only ever lengthen a life, so nobody can shorten the time that another has asked for.
local function keep_for(seconds, kind, name)
  r('ZADD', key('expires'), 'GT', now + seconds * 1000, kind .. ' ' .. name)
end

local function extend_expiry(name, seconds)
  if r('EXPIRE', name, seconds, 'GT') == 0 then r('EXPIRE', name, seconds, 'NX') end
end

local WATCH_SECONDS = '1200'  -- How long a watch or a notice outlasts its client.

local keep_mailbox = once_per_operation(function(mailbox) r('EXPIRE', key('mailbox', mailbox), WATCH_SECONDS) end)

local function post(mailbox, id)
  r('XADD', key('mailbox', mailbox), '*', 'id', id)
  keep_mailbox(mailbox)
end

local NO_ASIDES = '!'  -- Follows the name of a mailbox that waits only for a job's end or its requests.

-- For a job's event, a direct call's output or result, an upload's turn, and a session's release.
local function notify(id, is_aside)
  local watchers = key('watchers', id)
  for _, watcher in ipairs(r('SMEMBERS', watchers)) do
    local skips_asides = string.sub(watcher, -1) == NO_ASIDES
    if not (is_aside and skips_asides) then
      post(skips_asides and string.sub(watcher, 1, -2) or watcher, id)
      r('SREM', watchers, watcher)
    end
  end
end

-- Counts bytes in Redis, or else in the store, against an account and its tenant. Formats 1 and 2 kept no accounts.
local function charge(account, bytes, place)
  local tenant = r('HGET', key('account', account), 'tenant')
  if not tenant then return end
  r('HINCRBY', key('account', account), place or 'redis', bytes)
  r('HINCRBY', key('usage', tenant), place or 'redis', bytes)
end

local TRACING_MS = 24 * 3600 * 1000  -- How long jobs go on being queued for a stack's collector that is away.
local STREAMED = {text = true, thinking = true, tool_output = true}  -- These events end no span.

-- traces.lua takes it from here.
local function queue_export(job_id)
  if r('EXISTS', key('tracing')) == 0 then return end
  local job = read_record('job', job_id, {'stack', 'trace_state'})
  local seen = job and job.trace_state ~= 'not_sampled' and r('ZSCORE', key('tracing'), job.stack)
  if not seen or now - seen > TRACING_MS then return end
  r('HSET', key('job', job_id), 'untraced', 1)
  r('ZADD', key('untraced', job.stack), 'NX', now, job_id)
  r('PEXPIRE', key('untraced', job.stack), TRACING_MS)
end

local function add_event(job_id, event, is_aside)
  if not STREAMED[string.match(event, '^{"type":"([%a_]+)') or ''] then queue_export(job_id) end
  charge(job_id, #event)
  notify(job_id, is_aside)
  return r('XADD', key('job', job_id, 'events'), '*', 'event', event)
end
