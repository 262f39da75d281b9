-- The calls that a running cell makes: its children. children.py is the other half.
--
-- A child is ordinary work with a parent. The parent's worker waits for its result as a client does for a direct
-- call's. slots.lua and memory.lua see to it that a parent never keeps its child from starting.

local CHILD_RESULT_SECONDS = 120
local REQUESTS_SECONDS = 24 * 3600  -- A caller counts the pieces that it has read, so they must outlast the cell.

-- Returns whether the parent may make this child now, and has not made it already.
local function is_new_child(parent, id)
  local name = key('work', parent.id)
  return r('HGET', name, 'last_child_of') ~= parent.token and r('HSETNX', name, 'child ' .. id, 1) == 1
end

local function explain_lack_of_memory(work, bytes, room_bytes)
  local text = '%s needs %d MB for its sandbox, but only %d MB is left beside the code that calls it. ' ..
    "Lower `memory` or `disk`, of the tool or of the code tools, or give Docker more memory."
  return string.format(text, work.name, bytes / 2^20, room_bytes / 2^20)
end

-- Returns why the child could never start while the parents that are now running wait, if that is so.
local function find_lack_of_memory(work, stack)
  local queue, reason = stack .. '/' .. work.queue, nil
  for _, id in ipairs(r('SMEMBERS', key('servers', queue))) do
    local role = read_role(id)
    if not role.memory then return nil end
    local bytes = allotted_bytes(role.memory, read_footprint(work))
    local room_bytes = role.memory.budget_bytes - survey_engine(role).parents
    if bytes <= room_bytes then return nil end
    reason = explain_lack_of_memory(work, bytes, room_bytes)
  end
  return reason
end

-- With no job, the request goes to the parent's caller, among the parent's prints.
local function add_direct_child(parent, id, work, approval)
  work.tenant, work.stack, work.rank = parent.tenant, parent.stack, parent.rank
  work.lane = work.tenant .. ' direct ' .. work.toolset .. work.name
  if not approval then return add_work(id, work) end
  write_hash(key('work', id), work)
  work.id = id
  r('SADD', key('children', parent.id), id)
  set_state(work, 'external', 'since', now_us)
  keep_for(approval.seconds, 'approval', id)
  r('RPUSH', key('output', parent.id), approval.event)
  r('EXPIRE', key('output', parent.id), REQUESTS_SECONDS)
  notify(parent.id)
end

local function record_refusal(parent, child, result)
  if not parent.job then return end
  add_aside(parent.job, child.called)
  record_result({id = child.id, job = parent.job, name = child.name, parent = parent.id}, result)
end

-- For a call that the worker has refused. A job still shows it.
ops.refuse_child = leased(function(parent, options, result)
  if is_new_child(parent, options.child.id) then record_refusal(parent, options.child, result) end
end)

ops.submit_child = leased(function(parent, options, payload)
  local child, job = options.child, parent.job and job_of(parent)
  if (parent.job and not job) or not is_new_child(parent, child.id) then return end
  local work = child.work
  work.payload, work.keep = payload, CHILD_RESULT_SECONDS
  r('UNLINK', key('result', child.id))  -- A deleted job with the same key has had the same ids.

  local has_lost_files = work.workspace and r('HEXISTS', key('workspaces'), work.workspace) == 0
  local refusal = has_lost_files and "The tool's own files have expired. Load it again." or
    find_lack_of_memory(work, parent.stack)
  if refusal then
    local result = failed_result({}, 'denied', refusal)
    record_refusal(parent, child, result)
    return keep_result({id = child.id, keep = work.keep}, result)
  end
  -- What the child changes in a session or a workspace stays changed, so the parent must not run again.
  if work.session or work.writes then r('HSET', key('work', parent.id), 'once', 'child') end
  if work.workspace and work.workspace == parent.workspace then work.line = children_line(work.workspace) end
  if job then return add_nested_call(job, child.id, work, child.called, child.approval) end
  keep_for(retention_seconds(parent.stack), 'bundle', child.bundle)
  if work.workspace then keep_for(retention_seconds(parent.stack), 'workspace', work.workspace) end
  add_direct_child(parent, child.id, work, child.approval)
end)

-- Cancels those that are left, and admits no more in this attempt. Returns 1 if any had an effect, and otherwise 0.
ops.end_children = leased(function(parent)
  r('HSET', key('work', parent.id), 'last_child_of', parent.token)
  cancel_children(parent.id)
  r('EXPIRE', key('output', parent.id), CHILD_RESULT_SECONDS)
  return parent.once == 'child' and 1 or 0
end)

-- For the child of a direct call. It is approved unless there is a `denial`. Only the first decision counts.
function ops.decide_child(options)
  local work = read_work(options.id)
  if not work or work.tenant ~= options.tenant or work.job or not is_held(work) then return end
  r('ZREM', key('expires'), 'approval ' .. work.id)
  if options.denial then return deny(work, options.denial) end
  if line_of(work) then join_line(work) else start_work(work) end
end
