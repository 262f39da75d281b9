-- What stops a group's jobs from asking their model: its budget, and its deletion. Both are in the group's hash.

local function is_being_deleted(tenant, group)
  return group and r('HEXISTS', key('group', tenant, group), 'deleting') == 1
end

local function check_group_is_open(tenant, group)
  if is_being_deleted(tenant, group) then refuse('deleting', group) end
end

-- Why the group may spend no more, if that is so.
local function spent_budget(tenant, group)
  local text = group and r('HGET', key('group', tenant, group), 'budget')
  if not text then return end
  local budget, usage = cjson.decode(text), read_usage(key('group', tenant, group), 'usage')
  local tokens, cost = usage.input_tokens + usage.output_tokens, known_cost(usage)
  if budget.max_tokens and tokens >= budget.max_tokens then
    return string.format('The group has used %.0f tokens, and its budget is %.0f.', tokens, budget.max_tokens)
  elseif budget.max_cost and not cost then
    return "The group's budget is in dollars, and the cost of one of its requests is not known. Give it one in tokens."
  elseif budget.max_cost and cost >= budget.max_cost then
    return string.format('The group has spent $%g, and its budget is $%g.', cost, budget.max_cost)
  end
end

-- For a job that is about to ask its model. Returns whether it was ended instead.
local function stop_for_group(job)
  local spent = spent_budget(job.tenant, job.group)
  if is_being_deleted(job.tenant, job.group) then
    cancel_job(job)
  elseif spent then
    stop_job(job, 'failed', {finish_reason = 'group_budget', error = spent .. ' Raise the budget, and then retry.'})
  end
  return job.finished ~= nil
end

-- A budget may come before the group's first job. If none follows, it expires.
function ops.set_budget(options, budget)
  check_group_is_open(options.tenant, options.group)
  local name = key('group', options.tenant, options.group)
  if budget == '{}' then
    r('HDEL', name, 'budget', 'retention')
  else
    if r('EXISTS', name) == 0 then check_room(options.tenant, #budget) end
    open_group(options.tenant, options.group, now_us)
    r('HSET', name, 'budget', budget, 'retention', retention_seconds(options.stack, options.retention))
  end
  drop_group_if_empty(options.tenant, options.group)
end
