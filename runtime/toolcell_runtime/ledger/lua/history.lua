-- What a job has written: its events and its messages. They outlive the job for as long as a later job continues it.
--
-- A job's list has only its own messages, and its account names the job before it. So a conversation holds each
-- turn once, however it branches.
--
-- A summary is an item of that list too. It holds all that a step needs of what came before it.

local PAGE = 128  -- Of events or messages, in one reply.
local SUMMARY, PROGRESS = '\29', '\28'  -- What such items begin with, as in history.py.
local ARCHIVE_BYTES = 16384  -- A finished job that has less than this in Redis stays there,
local ARCHIVE_ALL = 0.25  -- unless Redis is fuller than this.

local function add_message(job_id, message)
  r('RPUSH', key('job', job_id, 'messages'), message)
  charge(job_id, #message)
end

-- A page of a conversation, newest first, without the last `skip` of this job's own messages.
-- Returns replies.py's `MessagePage`.
local function read_messages(id, skip, ends_at_summary)
  local page = {}
  for _ = 1, PAGE do
    local list = key('job', id, 'messages')
    local left = r('LLEN', list) - skip
    if skip > 0 and left <= 0 then return false end  -- The job was archived between two pages.
    local messages = left > 0 and r('LRANGE', list, math.max(0, left - (PAGE - #page)), left - 1) or {}
    for i = #messages, 1, -1 do
      page[#page + 1] = messages[i]
      if ends_at_summary and string.sub(messages[i], 1, 1) == SUMMARY then return {page, '', 0} end
    end
    if #messages < left then return {page, id, skip + #messages} end
    local earlier, cursor = unpack(r('HMGET', key('account', id), 'earlier', 'cursor'))
    local has_lost_link = not earlier and r('HEXISTS', key('job', id), 'continues') == 1
    if has_lost_link or (cursor and left == 0) or (earlier and r('EXISTS', key('account', earlier)) == 0) then
      refuse('damaged')
    end
    id, skip = earlier, 0
    if not id or #page == PAGE then break end
  end
  return {page, id or '', 0}
end

function ops.read_messages(options)
  return read_messages(options.job, options.skip, options.ends_at_summary)
end

-- The first page of what a step needs: its own progress with a summary, and the messages back to the last one.
local function read_context(id)
  local reply, progress = read_messages(id, 0, true), r('HGET', key('work', id), 'summarising')
  if progress then table.insert(reply[1], 1, PROGRESS .. progress) end
  return reply
end

-- The progress goes with the step's work, and so ends with the step. Returns false if this is a repeat.
local function save_summary(id, progress, summary)
  if r('HGET', key('work', id), 'summarising') == progress then return false end
  r('HSET', key('work', id), 'summarising', progress, 'failures', 0)
  if summary then add_message(id, SUMMARY .. summary) end
  return true
end

-- The last turn before this job's first reply: the stream that holds it, and the id at which it begins.
local function inherited_turn(id)
  local cursor
  while not cursor do
    local earlier = r('HGET', key('account', id), 'earlier')
    if not earlier then return {key('job', id, 'inherited'), '-'} end  -- Formats 1 and 2 kept a copy.
    id, cursor = earlier, r('HGET', key('account', earlier), 'cursor')
  end
  return {key('job', id, 'events'), cursor}
end

local function link(id, earlier_id)
  r('HSET', key('account', id), 'earlier', earlier_id)
  r('SADD', key('continuations', earlier_id), id)
end

local function continue_history(id, earlier)
  link(id, earlier.id)
  r('HSET', key('job', id), 'continues', 1)
  open_account(earlier.id, earlier.tenant)
  if earlier.cursor then r('HSET', key('account', earlier.id), 'cursor', earlier.cursor) end
end

local function history_keys(id)
  return {key('job', id, 'events'), key('job', id, 'messages'), key('job', id, 'inherited')}
end

-- A key gives the same id again once its job has expired. What a conversation still needs of that job moves aside.
local function make_way_for(id)
  if r('EXISTS', key('job', id)) == 1 or r('EXISTS', key('job', id, 'events')) == 0 then return end
  local aside, earlier = id .. '-' .. now_us, r('HGET', key('account', id), 'earlier')
  for i, name in ipairs(history_keys(id)) do redis.pcall('RENAME', name, history_keys(aside)[i]) end
  for _, kind in ipairs({'account', 'values'}) do redis.pcall('RENAME', key(kind, id), key(kind, aside)) end
  for _, later in ipairs(r('SMEMBERS', key('continuations', id))) do link(later, aside) end
  r('DEL', key('continuations', id))
  if earlier then
    r('SREM', key('continuations', earlier), id)
    link(aside, earlier)
  end
  keep_for(0, 'account', aside)
end

-- Closes an account if nothing needs it, and then those of the turns that only it kept alive.
local function expire_account(id)
  -- A parent's events hold copies of its sub-agents' requests, which may refer to their values.
  local parent = string.match(r('HGET', key('account', id), 'call') or '', '^[^.]+')
  if parent and r('EXISTS', key('account', parent)) == 1 then return keep_with(parent, id) end
  if r('EXISTS', key('work', string.match(id, '^[^/]*')), key('result', id)) > 0 then
    return keep_for(r('TTL', key('result', id)) + 60, 'account', id)
  end
  for _ = 1, PAGE do
    if r('EXISTS', key('job', id), key('continuations', id)) > 0 then return end
    local earlier = r('HGET', key('account', id), 'earlier')
    r('UNLINK', unpack(history_keys(id)))
    close_account(id)
    if not earlier then return end
    r('SREM', key('continuations', earlier), id)
    id = earlier
  end
  expire_now('account', id)
end

local function is_worth_archiving(job_id, store)
  local bytes, archived = unpack(r('HMGET', key('account', job_id), 'redis', 'archived'))
  local is_large = tonumber(bytes or 0) > ARCHIVE_BYTES
  return not archived and (is_large or is_fuller_than(ARCHIVE_ALL)) and is_shared(store)
end

-- Puts references in the place of a finished job's records. Its last event stays, under the same id, and names
-- the value that holds those before it.
local function archive(job_id, parts)
  local events, messages = key('job', job_id, 'events'), key('job', job_id, 'messages')
  r('UNLINK', events, messages)
  r('XADD', events, parts.last_id, 'event', parts.last_event, 'earlier', parts.events)
  for _, item in ipairs(parts.messages) do r('RPUSH', messages, item) end
  r('HSET', key('job', job_id), 'spec', parts.spec)
  charge(job_id, 0 - parts.freed_bytes)
  move_values(job_id, parts.store)
  r('HSET', key('account', job_id), 'archived', 1)
end
