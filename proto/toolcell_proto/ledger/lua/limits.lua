-- A model's rate limit, shared by all orchestrators. Each request has a moment of its own.
--
-- Moments are given out only just ahead. Until then steps wait in the lanes of the queue MODEL/limited,
-- so tenants take turns there too, and a cancelled backlog holds nobody up.

local RESERVE_MS = 1500  -- Longer than a heartbeat, which is what gives them out.
local RESERVE_BATCH = 200

local function end_of_pause(model)
  return math.max(now, tonumber(r('GET', key('paused', model)) or 0))
end

local function next_moment(model)
  return math.max(end_of_pause(model), tonumber(r('GET', key('reserved', model)) or 0))
end

local function take_moment(model, interval_ms)
  local moment = next_moment(model)
  local following = math.ceil(moment + interval_ms)
  r('SET', key('reserved', model), following, 'PXAT', following + 1)
  return moment
end

local function pause_model(model, until_ms)
  if until_ms > end_of_pause(model) then r('SET', key('paused', model), until_ms, 'PXAT', until_ms + 1) end
end

-- Whether the step may ask its model now. If not, it is put aside until it may.
local function admit(work, interval_ms)
  local model, reason = work.name, 'the rate limit of ' .. work.name
  local has_moment = r('HDEL', key('work', work.id), 'reserved') == 1 or not interval_ms
  if has_moment and end_of_pause(model) == now then return true end
  if not has_moment and next_moment(model) == now then return take_moment(model, interval_ms) end
  unschedule(work)
  if not interval_ms then
    delay(work, end_of_pause(model), reason)
    return false
  end
  work.state = 'limited'
  r('HSET', key('work', work.id), 'state', 'limited', 'since', now_us, 'waiting', reason, 'interval', interval_ms)
  join_lane(work)
  return false
end

local function give_out_moments(queue)
  local model = string.match(queue, '^(.*)/limited$')
  for _ = 1, RESERVE_BATCH do
    local work = model and next_moment(model) <= now + RESERVE_MS and next_in_line(queue)
    if not work then return end
    leave_lane(work)
    r('HSET', key('work', work.id), 'reserved', 1)
    delay(work, take_moment(model, work.interval), work.waiting)
  end
end
