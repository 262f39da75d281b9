local function take_any(set)
  local member = next(set)
  if member then set[member] = nil end
  return member
end

-- Does one of the things that an operation has left for its end, each of which may leave more.
local function follow_up()
  if next(missing) then
    fail_missing(take_any(missing))
  elseif next(ended) then
    cancel_children(take_any(ended))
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

-- The arguments are an operation's name, its options as JSON, and a blob.
local function run_operation(_, arguments)
  r, missing, ended, vacated, freed, relieved, released = redis.call, {}, {}, {}, {}, {}, {}
  local clock = r('TIME')
  now = clock[1] * 1000 + math.floor(clock[2] / 1000)
  now_us = clock[1] .. string.format('%06d', clock[2])  -- As text, since Lua prints only 14 digits of a number.

  local format = r('GET', key('format'))
  if format ~= tostring(FORMAT) then upgrade(format) end

  local reply = ops[arguments[1]](cjson.decode(arguments[2]), arguments[3])
  repeat until not follow_up()
  return reply
end

-- At Redis's memory limit, heartbeats and results must still get through, or nothing would ever free memory.
redis.register_function({function_name = '<name>', callback = run_operation, flags = {'allow-oom'}})
-- Submissions have no such flag, so Redis refuses them at its limit even where its ACL hides that from the ledger.
redis.register_function('<name>_intake', run_operation)
