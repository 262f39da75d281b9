-- What a client can do with toolsets and their code. The names that it gives begin with its tenant.

-- The first chunk is stored last, so a bundle that has it is whole.
local check_bundle = once_per_operation(function(bundle)
  if r('HEXISTS', key('bundle', bundle), '0') == 0 then refuse('no_bundle') end
end)

-- Returns how many chunks of the bundle are there.
function ops.reserve_bundle(options)
  local chunks = r('HLEN', key('bundle', options.bundle))
  if chunks < options.chunks then admit_record(options, 'bundle ' .. options.bundle, options.bytes) end
  keep_for(retention_seconds(options.stack, options.retention), 'bundle', options.bundle)
  return chunks
end

function ops.save_toolset(options, spec)
  local account = 'toolset ' .. options.toolset
  admit_record(options, account, #spec)
  keep_for(retention_seconds(options.stack, options.retention), 'account', account)
  r('SET', key('toolset', options.toolset), spec, 'KEEPTTL')
  return ops.find_toolset(options)
end

function ops.find_toolset(options)
  extend_expiry(key('toolset', options.toolset), retention_seconds(options.stack, options.retention))
  return r('GET', key('toolset', options.toolset))
end
