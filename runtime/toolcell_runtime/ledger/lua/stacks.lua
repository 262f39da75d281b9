-- Taking over the jobs of an embedded stack that has ended.

-- For a server on the embedded stack, whose callers do not wait at their jobs as a client does. It takes over
-- every tenant's, a batch at a time. Returns whether the stack has jobs to run.
function ops.adopt_jobs(options)
  -- Just after Redis has been away, a live stack may not yet have renewed its leases.
  local can_tell = stack_is_alive(options.stack) and r('EXISTS', key('grace')) == 0
  for _, stack in ipairs(can_tell and r('SMEMBERS', key('stacks')) or {}) do
    if not stack_is_alive(stack) then
      for _, id in ipairs(r('SRANDMEMBER', key('stack', stack), SWEEP_BATCH)) do
        leave_stack({id = id, stack = stack})
        pcall(function() move_job(read_job(id), options.stack) end)  -- A damaged job must not hold up the rest.
      end
    end
  end
  return r('EXISTS', key('stack', options.stack))
end
