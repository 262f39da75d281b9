-- The arguments are an operation's name, its options as JSON, and a blob.
local function run_operation(_, arguments)
  r, freed, ended, vacated, released = redis.call, {}, {}, {}, {}
  local clock = r('TIME')
  now = clock[1] * 1000 + math.floor(clock[2] / 1000)
  now_us = clock[1] .. string.format('%06d', clock[2])  -- As text, since Lua prints only 14 digits of a number.

  local format = r('GET', key('format'))
  if format ~= tostring(FORMAT) then upgrade(format) end

  local reply = ops[arguments[1]](cjson.decode(arguments[2]), arguments[3])
  while next(ended) do
    local id = next(ended)
    ended[id] = nil
    cancel_children(id)
  end
  for role_id in pairs(vacated) do
    if r('HEXISTS', key('role', role_id), 'hosts') == 0 then reroute(role_id) end
  end
  for role_id in pairs(freed) do fill_slots(role_id) end
  for line in pairs(released) do advance_line(line) end
  return reply
end

-- At Redis's memory limit, heartbeats and results must still get through, or nothing would ever free memory.
redis.register_function({function_name = '<name>', callback = run_operation, flags = {'allow-oom'}})
