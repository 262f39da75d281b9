-- Taking over the jobs of an embedded stack that has ended.

-- For a server on the embedded stack, whose callers do not wait at their jobs as a client does. It takes over
-- every tenant's, a batch at a time. Returns whether the stack has jobs to run.
function ops.adopt_jobs(options)
  faults = {}
  -- Just after Redis has been away, a live stack may not yet have renewed its leases.
  if stack_is_alive(options.stack) and r('EXISTS', key('grace')) == 0 then adopt_orphans(options.stack) end
  return r('EXISTS', key('stack', options.stack))
end
