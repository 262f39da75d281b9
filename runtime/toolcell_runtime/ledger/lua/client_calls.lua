-- What a client can do with direct calls and loads. Their ids are never taken from users.

-- A resent submission has no record. It is accepted only if the first one's record could not have expired yet.
local function check_never_accepted(first_sent_ms, keep_seconds)
  if first_sent_ms and now - first_sent_ms >= keep_seconds * 1000 then refuse('in_doubt') end
end

local retention_for = once_per_operation(retention_seconds)
local keep_bundle = once_per_operation(function(bundle, seconds) keep_for(seconds, 'bundle', bundle) end)

-- Returns the id of the work, which is an earlier call's if that has used the key.
function ops.submit_work(options, payload)
  local id, work, use = options.id, options.work, options.key_use
  local retention = retention_for(options.stack, options.retention)
  local earlier = use and find_keyed_call(use)
  if earlier and earlier ~= use.key then record_key(use, earlier, retention) end
  if earlier then return earlier end
  if not use and r('EXISTS', key('work', id), key('result', id)) > 0 then return id end
  work.keep = options.harmless and math.min(BRIEF_SECONDS, retention) or retention
  if not options.harmless then check_never_accepted(options.first_sent_ms, work.keep) end
  local has_memory_limit = check_submission(options, #payload)
  local is_counted = work.kind == 'call' and check_calls_in_flight(options.stack, options.tenant)
  check_bundle(options.bundle)
  if work.session then find_session(options, work.session) end
  if work.workspace then use_workspace(work.workspace, retention) end
  if use then
    if is_on_record(id) then return id end  -- Still on record, though key:ID has expired.
    if r('DEL', key('void', id), key('result', id)) > 0 then close_account(id) end
    record_key(use, id, retention)
    work.key = use.key
  end
  keep_bundle(options.bundle, retention)
  work.tenant, work.stack, work.payload, work.rank = options.tenant, options.stack, payload, now_us
  work.lane = work.tenant .. ' direct ' .. work.toolset .. work.name
  work.bytes, work.draft = has_memory_limit and #payload or nil, options.draft
  if work.bytes then r('HINCRBY', key('usage', work.tenant), 'redis', work.bytes) end
  if is_counted then r('SADD', key('direct', work.tenant), id) end
  add_work(id, work)
  return id
end

-- Asked now and then by a caller that is still waiting.
function ops.inspect_work(options)
  local work = read_work(options.id)
  if not work then return false end
  if r('ZSCORE', key('wanted'), work.id) then expect_caller(work) end
  if work.stack ~= options.stack and not stack_is_alive(work.stack) then move_work(work, options.stack) end
  if work.state == 'blocked' then free_front_of_line(line_of(work), options.stack) end
  return cjson.encode(describe_work(read_work(work.id)))
end

function ops.withdraw_work(options)
  local work = read_work(options.id)
  if not work or true_state(work) == 'assigned' then return end
  if work.once then return take_back(work) end
  withdraw(work, 'unavailable', options.message)
end

function ops.cancel_work(options)
  for _, each in ipairs(options.work) do
    local work, spares_running = read_work(each[1]), each[2]
    local is_spared = work and spares_running and work.state == 'assigned'
    if work and not is_spared then withdraw(work, 'cancelled', 'The caller was interrupted.') end
  end
end

function ops.forget_results(options)
  for _, id in ipairs(options.ids) do
    if r('UNLINK', key('result', id)) == 1 and r('EXISTS', key('account', id)) == 1 then close_account(id) end
  end
end
