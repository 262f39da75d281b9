check_format(r('GET', key('format')) or nil)
local reply = ops[ARGV[1]](cjson.decode(ARGV[2]), ARGV[3])
for role_id in pairs(freed) do fill_slots(role_id) end
return reply
