local function take_any(set)
  local member = next(set)
  if member then set[member] = nil end
  return member
end

-- Ends work that must not outlast what the operation has done so far. Returns whether there was any.
local function end_dependents()
  if next(missing) then
    fail_missing(take_any(missing))
  elseif next(ended) then
    cancel_children(take_any(ended))
  else
    return false
  end
  return true
end

-- Does one of the things that an operation has left for its end, each of which may leave more.
local function follow_up()
  if end_dependents() then
    return true
  elseif next(vacated) then
    local role_id = take_any(vacated)
    if r('HEXISTS', key('role', role_id), 'hosts') == 0 then reroute(role_id) end
  elseif next(freed) then
    fill_slots(take_any(freed))
  elseif next(relieved) then
    release_calls(take_any(relieved) .. '/calls')
  elseif next(released) then
    advance_line(take_any(released))
  else
    return false
  end
  return true
end

-- Runs an operation with each pair of options and a blob, and returns the replies. Slots are filled after the last.
-- It stops at one that fails. A refusal has changed nothing and gets no reply, so its sender tries it again alone.
-- Any other failure may be half done, which a repeat would take for success, so its reply is the error.
local function run_batch(operation, arguments)
  local replies = {}
  known.crowded = {}  -- By queue, a lane that no role has a slot for.
  for i = 2, #arguments, 2 do
    local is_done, reply = pcall(operation, cjson.decode(arguments[i]), arguments[i + 1])
    if not is_done then
      local fault = type(reply) == 'table' and reply.err or tostring(reply)
      if not string.find(fault, '^TOOLCELL ') then replies[i / 2] = {err = fault} end
      break
    end
    replies[i / 2] = reply or false
    repeat until not end_dependents()
    now_us = string.format('%.0f', now_us + 1)  -- Work waits in the order of this time.
  end
  known.crowded = nil
  return replies
end

-- The arguments are an operation's name, its options as JSON, and a blob. A batch has several of the last two.
local function run_operation(_, arguments)
  r, known, missing, ended, vacated, freed, relieved, released = redis.call, {}, {}, {}, {}, {}, {}, {}
  local clock = r('TIME')
  now = clock[1] * 1000 + math.floor(clock[2] / 1000)
  now_us = clock[1] .. string.format('%06d', clock[2])  -- As text, since Lua prints only 14 digits of a number.

  local format = r('GET', key('format'))
  if tonumber(format) ~= FORMAT then upgrade(format) end

  local operation = ops[arguments[1]]
  local reply = arguments[4] and run_batch(operation, arguments) or operation(cjson.decode(arguments[2]), arguments[3])
  local fault
  repeat  -- One that fails must not keep the rest, which may be other tenants', from being done.
    local is_done, outcome = pcall(follow_up)
    if not is_done then fault = fault or outcome end
  until is_done and not outcome
  if fault and not arguments[4] then error(fault, 0) end
  if fault then  -- Raising it would lose the replies of a batch that has been done.
    redis.log(redis.LOG_WARNING, 'toolcell: ' .. (type(fault) == 'table' and fault.err or tostring(fault)))
  end
  return reply
end

-- At Redis's memory limit, heartbeats and results must still get through, or nothing would ever free memory.
redis.register_function({function_name = '<name>', callback = run_operation, flags = {'allow-oom'}})
-- Submissions have no such flag, so Redis refuses them at its limit even where its ACL hides that from the ledger.
redis.register_function('<name>_intake', run_operation)
