-- What jobs and groups have spent. Each sum is kept as it grows, as the JSON of a `Usage`, so reading adds nothing up.

local COUNTS = {'requests', 'input_tokens', 'output_tokens', 'cached_tokens', 'thinking_tokens'}
local COUNT_BATCH = 100

local function read_usage(name, field)
  local usage = cjson.decode(r('HGET', name, field) or '{}')
  for _, count in ipairs(COUNTS) do usage[count] = usage[count] or 0 end
  usage.cost = tonumber(usage.cost)
  return usage
end

local function known_cost(usage)
  return usage.cost or usage.requests == 0 and 0
end

-- With `sign` -1, the difference. One request of unknown cost leaves the whole cost unknown.
local function sum_usage(one, other, sign)
  local sum, cost, other_cost = {}, known_cost(one), known_cost(other)
  for _, count in ipairs(COUNTS) do sum[count] = one[count] + sign * other[count] end
  if (one.cost or other.cost) and cost and other_cost then sum.cost = cost + sign * other_cost end
  return sum
end

local function add_usage(name, field, more)
  if r('EXISTS', name) == 0 then return end
  r('HSET', name, field, cjson.encode(sum_usage(read_usage(name, field), more, 1)))
end

-- With that of its sub-agents.
local function job_usage(id)
  return sum_usage(read_usage(key('job', id), 'usage'), read_usage(key('job', id), 'agents_usage'), 1)
end

local function jobs_of_group(tenant, name)
  return key('jobs', tenant, '', name)
end

-- A group is as old as its first job or its budget.
local function open_group(tenant, name, created)
  r('ZADD', key('groups', tenant), 'LT', created, name)
  r('HSETNX', key('group', tenant, name), 'usage', '{}')
end

local function join_group(job)
  if job.group then open_group(job.tenant, job.group, job.created) end
end

-- Takes the job's own total so far, so that a repeat adds nothing.
local function record_usage(job, total)
  local name = key('job', job.id)
  local before = read_usage(name, 'usage')
  r('HSET', name, 'usage', total)
  local after = read_usage(name, 'usage')
  local growth = sum_usage(after, before, -1)
  count_tokens(job.tenant, growth.input_tokens + growth.output_tokens)
  for id in string.gmatch(job.ancestors or '', '%S+') do add_usage(key('job', id), 'agents_usage', growth) end
  if tonumber(job.format) ~= FORMAT then join_group(job) end
  if job.group then add_usage(key('group', job.tenant, job.group), 'usage', growth) end
end

local function drop_group(tenant, name)
  r('ZREM', key('groups', tenant), name)
  r('ZREM', key('expires'), 'group ' .. tenant .. ' ' .. name)
  r('UNLINK', key('group', tenant, name))
end

-- What a deleted job spent stays in its group's sum. A budget outlasts the last job by its `retention`, or else a
-- caller who deletes each job once it has the result would never reach it.
local function drop_group_if_empty(tenant, name)
  if not name or r('EXISTS', jobs_of_group(tenant, name)) == 1 then return false end
  local retention = r('HGET', key('group', tenant, name), 'retention')
  if retention then keep_for(retention, 'group', tenant .. ' ' .. name) else drop_group(tenant, name) end
  return not retention
end

-- Earlier formats kept no sums and no list of groups. A finished job's usage is in its last event.
local function count_earlier_job(job)
  join_group(job)
  local name = key('job', job.id)
  if not job.finished or r('HEXISTS', name, 'usage') == 1 then return end
  local is_readable, usage = pcall(function()
    local last = r('XREVRANGE', key('job', job.id, 'events'), '+', '-', 'COUNT', 1)[1]
    return cjson.encode(cjson.decode(last[2][2]).result.usage or {})
  end)
  if not is_readable then return end
  r('HSET', name, 'usage', usage)
  if job.group then add_usage(key('group', job.tenant, job.group), 'usage', read_usage(name, 'usage')) end
end

-- Such jobs are a tenant's oldest. Counts a batch of them, and returns whether there may be more.
local function count_earlier_jobs(tenant)
  local list, cursor = key('jobs', tenant, '', ''), key('counted', tenant)
  local from = '(' .. (r('GET', cursor) or 0)
  local rows = r('ZRANGE', list, from, '+inf', 'BYSCORE', 'LIMIT', 0, COUNT_BATCH, 'WITHSCORES')
  for i = 1, #rows, 2 do
    local job = read_record('job', rows[i], {'tenant', 'format', 'group', 'created', 'finished'})
    if job and tonumber(job.format) == FORMAT then return false end
    if job then count_earlier_job(job) end
    r('SET', cursor, rows[i + 1], 'EX', DEFAULT_RETENTION_SECONDS)
  end
  return #rows > 0
end

-- A group whose record is lost still has its jobs.
local function group_created(tenant, name)
  local oldest_job = r('ZRANGE', jobs_of_group(tenant, name), 0, 0, 'WITHSCORES')[2]
  return r('ZSCORE', key('groups', tenant), name) or oldest_job or refuse('no_group', name)
end

-- Returns groups.py's `GroupSummary`.
local function describe_group(options, name)
  local counts = {}
  for _, status in ipairs(options.statuses) do
    counts[status] = r('ZCARD', key('jobs', options.tenant, status, name))
  end
  return cjson.encode({
    name = name,
    created = string.format('%.6f', group_created(options.tenant, name) / 1e6),
    counts = counts,
    usage = read_usage(key('group', options.tenant, name), 'usage'),
    budget = cjson.decode(r('HGET', key('group', options.tenant, name), 'budget') or '{}'),
  })
end

-- These two return false if they have to be sent again.
function ops.read_group(options)
  if count_earlier_jobs(options.tenant) then return false end
  return describe_group(options, options.group)
end

-- Newest first.
function ops.list_groups(options)
  if count_earlier_jobs(options.tenant) then return false end
  local list, groups = key('groups', options.tenant), {}
  local from = options.before and '(' .. group_created(options.tenant, options.before) or '+inf'
  for i, name in ipairs(r('ZRANGE', list, from, '-inf', 'BYSCORE', 'REV', 'LIMIT', 0, options.limit)) do
    -- Its last job may have been lost.
    local has_budget = r('HEXISTS', key('group', options.tenant, name), 'budget') == 1
    if not has_budget and drop_group_if_empty(options.tenant, name) then return ops.list_groups(options) end
    groups[i] = describe_group(options, name)
  end
  return groups
end
