-- How many replicas must have a change before anyone acts on it. connection.py does the waiting.
--
--   replicas:count     hash: that count, since when, and for which primary. Absent on a Redis that has none
--   replicas:missing   since when fewer have answered. It lasts only while processes keep saying so

local MISSING_MS = 5000
local FORGET_REPLICAS_MS = 3600 * 1000

-- A replica that does not answer may be taking this primary's place, so the count falls only after a timeout,
-- and never without one. No lease ends meanwhile, since its holder is being kept waiting.
local function is_still_awaited(timeout_ms)
  local name = key('replicas', 'missing')
  local since = r('GET', name) or now
  r('SET', name, since, 'PX', MISSING_MS)
  r('SET', key('grace'), 1, 'PX', GRACE_MS)
  return not timeout_ms or now - since < timeout_ms
end

-- A process says how many replicas have answered its WAIT. Returns how many are needed from now on.
function ops.report_replicas(report)
  local counted = read_record('replicas', 'count', {'count', 'since', 'primary'}) or {count = 0, since = now}
  local count = tonumber(counted.count)
  -- A primary that was just promoted does not wait for the replicas of the one before.
  local is_promoted = report.primary and counted.primary and report.primary ~= counted.primary
  if report.answered < count and not is_promoted and is_still_awaited(report.timeout_ms) then return count end
  r('DEL', key('replicas', 'missing'))
  if report.answered ~= count or (report.primary or counted.primary) ~= counted.primary then
    write_hash(key('replicas', 'count'), {count = report.answered, since = now, primary = report.primary})
  elseif count == 0 and now - counted.since > FORGET_REPLICAS_MS then
    r('DEL', key('replicas', 'count'))
  end
  return report.answered
end
