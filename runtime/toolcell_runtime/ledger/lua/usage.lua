-- What jobs and groups have spent. Each sum is kept as it grows, as the JSON of a `Usage`, so reading adds nothing up.

local COUNTS = {'requests', 'input_tokens', 'output_tokens', 'cached_tokens', 'thinking_tokens'}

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

-- Takes the job's own total so far, so that a repeat adds nothing.
local function record_usage(job, total)
  local name = key('job', job.id)
  local before = read_usage(name, 'usage')
  r('HSET', name, 'usage', total)
  local after = read_usage(name, 'usage')
  local growth = sum_usage(after, before, -1)
  count_tokens(job.tenant, growth.input_tokens + growth.output_tokens)
  for id in string.gmatch(job.ancestors or '', '%S+') do add_usage(key('job', id), 'agents_usage', growth) end
  if job.group then add_usage(key('group', job.tenant, job.group), 'usage', growth) end
end

local function jobs_of_group(tenant, name)
  return key('jobs', tenant, '', name)
end

local function join_group(job)
  if not job.group then return end
  r('ZADD', key('groups', job.tenant), 'NX', job.created, job.group)
  r('HSETNX', key('group', job.tenant, job.group), 'usage', '{}')
end

-- What a deleted job spent stays in its group's sum, until the group has no job left.
local function drop_group_if_empty(tenant, name)
  if not name or r('EXISTS', jobs_of_group(tenant, name)) == 1 then return false end
  r('ZREM', key('groups', tenant), name)
  r('UNLINK', key('group', tenant, name))
  return true
end

-- A group that an earlier version stored has jobs, but no record.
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

function ops.read_group(options)
  return describe_group(options, options.group)
end

-- Newest first.
function ops.list_groups(options)
  local list, groups = key('groups', options.tenant), {}
  local from = options.before and '(' .. group_created(options.tenant, options.before) or '+inf'
  for i, name in ipairs(r('ZRANGE', list, from, '-inf', 'BYSCORE', 'REV', 'LIMIT', 0, options.limit)) do
    if drop_group_if_empty(options.tenant, name) then return ops.list_groups(options) end  -- Its last job was lost.
    groups[i] = describe_group(options, name)
  end
  return groups
end
