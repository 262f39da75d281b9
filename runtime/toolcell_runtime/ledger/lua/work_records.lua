-- The record of a piece of work.

local BRIEF_SECONDS = 120  -- How long a result is kept if its call can simply be made again.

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
