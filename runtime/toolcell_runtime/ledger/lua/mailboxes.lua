-- Telling a client which of the things that it waits for have changed. mailbox.py is the other half.
--
-- A watch puts a client's mailbox among the watchers of one id. `notify` (base.lua) posts the id to each of them,
-- and removes them all. The client then has its watch looked at again.

local MAX_NOTICES = 200  -- For one operation to take.
local OVER, CHANGED = 0, 1  -- mailbox.py's `Outcome`.

-- A large result, or one that refers to large values, is left for its caller to read when it has room.
local function is_small(result)
  return #result <= INLINE_BYTES and not has_reference(result)
end

-- For each kind of watch: its outcome, or nothing while it must go on waiting.
local outcomes = {}

function outcomes.result(watch)
  watch.keep = tonumber(r('HGET', key('work', watch.id), 'keep'))
  if not watch.keep then
    local result = r('LINDEX', key('result', watch.id), '0')
    if result then return is_small(result) and result or CHANGED end
    if r('EXISTS', key('work', watch.id)) == 0 then return OVER end
  end
  if watch.after and r('LLEN', key('output', watch.id)) > watch.after then return CHANGED end
end

function outcomes.upload(watch)
  if r('HGET', key('work', watch.id), 'state') ~= 'blocked' then return CHANGED end
end

function outcomes.finish(watch)
  local job = read_job(watch.id)
  if not job or job.finished then return OVER end
end

function outcomes.request(watch)
  if tonumber(r('HGET', key('job', watch.id), 'requests') or 0) > watch.after then return CHANGED end
  return outcomes.finish(watch)
end

function outcomes.event(watch)
  if r('XRANGE', key('job', watch.id, 'events'), '(' .. watch.after, '+', 'COUNT', 1)[1] then return CHANGED end
  return outcomes.finish(watch)
end

function outcomes.changes(watch)
  if newest_change(watch.tenant) ~= watch.after then return CHANGED end
end

function outcomes.release(watch)
  local session = read_session(watch.id)
  if not (session and session.tenant == watch.tenant and is_hosted(session)) then return OVER end
end

-- Returns their ids and, for each that is a call's with a small result, that result.
local function take_notices(mailbox)
  local ids, results, entries = {}, {}, r('XRANGE', key('mailbox', mailbox), '-', '+', 'COUNT', MAX_NOTICES)
  for i, entry in ipairs(entries) do
    local result = redis.pcall('LINDEX', key('result', entry[2][2]), '0')
    ids[i], results[i] = entry[2][2], type(result) == 'string' and is_small(result) and result
  end
  if #entries == MAX_NOTICES then
    r('XTRIM', key('mailbox', mailbox), 'MAXLEN', r('XLEN', key('mailbox', mailbox)) - MAX_NOTICES)
  elseif #entries > 0 then
    r('DEL', key('mailbox', mailbox))
  end
  return ids, results
end

-- A cell may make a thousand calls, and their events need not wake a client that waits for the job's result.
local function watcher_name(watch, mailbox)
  return (watch.kind == 'finish' or watch.kind == 'request') and mailbox .. NO_ASIDES or mailbox
end

local function add_watcher(watch, mailbox)
  local watchers = key('watchers', watch.id)
  r('SADD', watchers, watcher_name(watch, mailbox))
  r('EXPIRE', watchers, WATCH_SECONDS)
end

local function keep_wanted(ids, ms)
  local scores, until_ms = {}, tostring(now + ms)
  for i, id in ipairs(ids) do scores[2 * i - 1], scores[2 * i] = until_ms, id end
  r('ZADD', key('wanted'), 'XX', 'GT', unpack(scores))
end

-- Looks at each watch, and takes the notices. Returns mailbox.py's `_Reading`.
--
-- Each reading that changes anything leaves a new receipt, which the client shows at the next. If the two differ,
-- a reply was lost or Redis has lost writes, and the client has all its watches looked at. A receipt expires before
-- any watch does, so the same rule renews them.
function ops.read_mailbox(options)
  local mailbox, name = options.mailbox, key('receipt', options.mailbox)
  local receipt, found, wanted_ms = r('GET', name) or '', {}, WANTED_MS
  local has_missed, has_watched, calls_by_keep = receipt ~= options.receipt, false, {}
  for i, watch in ipairs(options.watches) do
    local is_sound, outcome = pcall(outcomes[watch.kind], watch)
    found[i] = not is_sound and CHANGED or outcome or false  -- Only its own waiter meets a damaged record.
    local is_watched = options.is_check and
      r('SISMEMBER', key('watchers', watch.id), watcher_name(watch, mailbox)) == 1
    -- No notice comes when a worker dies, for one. What happened to this may have happened to others.
    has_missed = has_missed or (found[i] and is_watched)
    if not found[i] and not is_watched then
      add_watcher(watch, mailbox)
      has_watched = true
      if watch.keep then
        calls_by_keep[watch.keep] = calls_by_keep[watch.keep] or {}
        table.insert(calls_by_keep[watch.keep], watch.id)
      end
    end
  end
  for keep, ids in pairs(calls_by_keep) do
    keep_wanted(ids, math.min(WANTED_MS, keep * 1000))
    wanted_ms = math.min(wanted_ms, keep * 1000)
  end
  local notices, results = take_notices(mailbox)
  if has_watched or #notices > 0 then
    receipt = now_us
    r('SET', name, receipt, 'KEEPTTL')
    r('EXPIRE', name, WATCH_SECONDS / 2, 'NX')
  end
  return {found, notices, results, receipt, has_missed and 1 or 0, wanted_ms}
end

-- Wakes the mailbox's reader, which has new watches to bring.
function ops.wake_mailbox(options)
  post(options.mailbox, '')
end

function ops.keep_wanted(options)
  keep_wanted(options.ids, options.ms)
end
