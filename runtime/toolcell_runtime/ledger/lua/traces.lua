-- Which jobs have spans to export, and how far each has been exported. traces.py is the other half.
--
-- While a stack has a collector, `queue_export` (base.lua) puts a job in `untraced:STACK` at each event that can end a
-- span. An orchestrator claims the job, exports, and only then moves its cursor. A claim lasts as long as its role.

local CLAIM_MS = 1000  -- How often it is asked whether the holder of a claim is alive.
local COLLECTING_MS = 15000  -- A stack that has made no claim for this long is said to have no collector.
local CLAIMS = 50

local function claim_from(stack, options, claims)
  local queue, due = key('untraced', stack), options.is_last and '+inf' or now
  for _, id in ipairs(r('ZRANGE', queue, '-inf', due, 'BYSCORE', 'LIMIT', 0, CLAIMS - #claims)) do
    local job = read_record('job', id, {'tenant', 'exporter', 'traced', 'traced_turn', 'trace_failures'})
    if job then r('ZADD', queue, now + CLAIM_MS, id) else r('ZREM', queue, id) end
    local is_claimed = job and job.exporter and job.exporter ~= options.role
      and tonumber(r('ZSCORE', key('roles'), job.exporter) or 0) > now
    -- A job that has moved between stacks is in the queues of both.
    if job and not is_claimed and not claims[id] then
      claims[id] = true
      r('HSET', key('job', id), 'exporter', options.role)
      r('HDEL', key('job', id), 'untraced')
      claims[#claims + 1] = cjson.encode({
        id = id, stack = stack, cursor = job.traced, turn = job.traced_turn, failures = job.trace_failures,
      })
    end
  end
end

-- Also says that the stack has a collector. Takes over what an embedded stack has left. Returns traces.py's `Claim`s.
function ops.claim_exports(options)
  local claims = {}
  if now - tonumber(r('ZSCORE', key('tracing'), options.stack) or 0) > CLAIM_MS then
    r('ZADD', key('tracing'), now, options.stack)
    r('PEXPIRE', key('tracing'), TRACING_MS)
  end
  claim_from(options.stack, options, claims)
  for _, stack in ipairs(r('ZRANGE', key('tracing'), '-inf', now - 3 * CLAIM_MS, 'BYSCORE')) do
    if stack ~= '' and not stack_is_alive(stack) then
      claim_from(stack, options, claims)
      if r('EXISTS', key('untraced', stack)) == 0 then r('ZREM', key('tracing'), stack) end
    end
  end
  return claims
end

-- Each export has the job's new `fields`. With `again_ms`, the job is looked at again after that long, and no sooner.
function ops.end_exports(options)
  for _, export in ipairs(options.exports) do
    local job, queue = read_record('job', export.id, {'exporter', 'untraced'}), key('untraced', export.stack)
    if job and job.exporter == options.role then
      r('HDEL', key('job', job.id), 'exporter')
      write_hash(key('job', job.id), export.fields)
      if export.again_ms or job.untraced then
        r('ZADD', queue, 'XX', now + (export.again_ms or 0), job.id)
      else
        r('ZREM', queue, job.id)
      end
    end
  end
end

-- Returns traces.py's `TraceState`.
function ops.read_trace_state(options)
  local job = find_job(options)
  local state, failures = unpack(r('HMGET', key('job', job.id), 'trace_state', 'trace_failures'))
  if state then return state end
  local is_collecting = now - tonumber(r('ZSCORE', key('tracing'), job.stack or '') or 0) < COLLECTING_MS
  local is_due = not job.finished or r('ZSCORE', key('untraced', job.stack or ''), job.id) or read_work(job.id)
  return is_collecting and is_due and tonumber(failures or 0) == 0 and 'not_exported' or 'no_collector'
end
