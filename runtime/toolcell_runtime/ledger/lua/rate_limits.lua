-- A model's rate limit, shared by all orchestrators. Each request reserves a start time of its own.
--
-- Times are reserved only a little ahead. Until then, steps wait in the lanes of the queue MODEL/limited,
-- so that it is fair to tenants too, and cancelled jobs leave no unused reservations behind.

local RESERVE_MS = 1500  -- How far ahead. Heartbeats make the reservations, so it is longer than one.
local RESERVE_BATCH = 200
local TOKENS_MS = 60000  -- How often a job that is out of tokens looks again. The operator may have raised the limit.

local function end_of_pause(model)
  return math.max(now, tonumber(r('GET', key('paused', model)) or 0))
end

local function next_start(model)
  return math.max(end_of_pause(model), tonumber(r('GET', key('reserved', model)) or 0))
end

local function reserve_start(model, interval_ms)
  local start = next_start(model)
  local following = math.ceil(start + interval_ms)
  r('SET', key('reserved', model), following, 'PXAT', following + 1)
  return start
end

local function pause_model(model, until_ms)
  if until_ms > end_of_pause(model) then r('SET', key('paused', model), until_ms, 'PXAT', until_ms + 1) end
end

-- Jobs that have begun go on when Redis is nearly full, since that is what frees its memory.
local function lacks_room(step)
  local job = is_fuller_than(STARTING) and read_job(step.job)
  return job and job.status == 'queued' and not job.ancestors
end

local function hold_back(step, reason, interval_ms)
  unschedule(step)
  set_state(step, 'limited', 'since', now_us, 'waiting', reason, 'interval', interval_ms)
  join_lane(step)
end

-- Whether the step may ask its model now. If not, it gives up its slot until it may.
local function admit(work, interval_ms)
  if lacks_room(work) then return hold_back(work, 'room in Redis, which is near its maxmemory', interval_ms or 0) end
  if has_spent_tokens(work.stack, work.tenant) then
    unschedule(work)
    return delay(work, now + TOKENS_MS, 'the next day (UTC), since its tenant has used its `daily_tokens`')
  end
  local model, reason = work.name, 'the rate limit of ' .. work.name
  local has_reservation = r('HDEL', key('work', work.id), 'reserved') == 1 or not interval_ms
  if has_reservation and end_of_pause(model) == now then return true end
  if not has_reservation and next_start(model) == now then return reserve_start(model, interval_ms) end
  if interval_ms then return hold_back(work, reason, interval_ms) end
  unschedule(work)
  delay(work, end_of_pause(model), reason)
end

local function make_reservations(queue, model)
  for _ = 1, RESERVE_BATCH do
    local work = next_start(model) <= now + RESERVE_MS and next_in_queue(queue)
    if not work or lacks_room(work) then return end
    leave_lane(work)
    r('HSET', key('work', work.id), 'reserved', 1)
    delay(work, reserve_start(model, work.interval), work.waiting)
  end
end
