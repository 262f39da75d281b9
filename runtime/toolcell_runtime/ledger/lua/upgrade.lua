-- Brings what format 1 stored up to date. Finished jobs and results are read as they are, and so is all of format 2.

local function rename_field(name, old, new)
  r('HSETNX', name, new, r('HGET', name, old) or '')
  r('HDEL', name, old)
end

local function add_session(job_id, toolset)
  local id = job_id .. '.' .. toolset
  add_job_session(read_job(job_id), id)
  return id
end

local function unfinished_work()
  local sets, found = {key('leases'), key('delayed')}, {}
  for _, queue in ipairs(r('SMEMBERS', key('queues'))) do
    for _, tenant in ipairs(r('LRANGE', key('tenants', queue), 0, -1)) do
      for _, lane in ipairs(r('LRANGE', key('lanes', queue, tenant), 0, -1)) do
        sets[#sets + 1] = key('lane', queue, lane)
      end
    end
  end
  for _, set in ipairs(sets) do
    for _, id in ipairs(r('ZRANGE', set, 0, -1)) do
      if r('EXISTS', key('work', id)) == 1 then rename_field(key('work', id), 'site', 'stack') end
      found[#found + 1] = read_work(id)
    end
  end
  table.sort(found, function(one, other) return one.rank .. one.id < other.rank .. other.id end)
  return found
end

-- Format 1 did not record which calls write, so each joins its workspace's line as a writer.
local function upgrade_work(work)
  local mcp = r('HGET', key('work', work.id), 'mcp')
  if mcp then r('HSET', key('work', work.id), 'session', add_session(work.job, mcp)) end
  if work.keep then r('HSET', key('work', work.id), 'key', work.id) end
  -- A call that has begun an effect will end as outcome_unknown, so it needs no place in line.
  if not work.workspace or work.once then return end
  unschedule(work)
  r('HSET', key('work', work.id), 'writes', 1)
  join_line(work)
end

-- Format 1 counted the calls to a job's MCP server in the job itself.
local function upgrade_job(id)
  rename_field(key('job', id), 'site', 'stack')
  for _, field in ipairs(r('HKEYS', key('job', id))) do
    local toolset = string.match(field, '^turn:(.*)')
    if toolset then r('HSET', key('session', add_session(id, toolset)), 'calls', r('HGET', key('job', id), field)) end
  end
end

local function upgrade_format_1()
  for _, work in ipairs(unfinished_work()) do pcall(upgrade_work, work) end  -- A damaged record must not stop the rest.
  for _, stack in ipairs(r('SMEMBERS', key('sites'))) do
    for _, id in ipairs(r('SMEMBERS', key('site', stack))) do upgrade_job(id) end
    redis.pcall('RENAME', key('site', stack), key('stack', stack))
    r('SMOVE', key('sites'), key('stacks'), stack)
  end
end

local function upgrade(format)
  if not format then return r('SET', key('format'), FORMAT) end
  check_format(format)
  if r('ZCOUNT', key('roles'), now, '+inf') > 0 then refuse('older_roles') end
  if format ~= '2' then upgrade_format_1() end
  r('SET', key('format'), FORMAT)
end
