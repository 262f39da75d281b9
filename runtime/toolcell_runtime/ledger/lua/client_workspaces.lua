-- What a client can do with workspaces. One that it names belongs to its tenant, or is not found.
-- The ids of uploads are never taken from users.

local WORKSPACE_BYTES = 512
local STACK_START_MS = 10000  -- How long an embedded stack is given to start its worker.

-- A job's workspace has no expiry of its own: it goes with the job.
local function use_workspace(workspace, retention)
  local id = string.match(workspace, '[^/]*$')
  if r('HEXISTS', key('workspaces'), workspace) == 0 then refuse('no_workspace', id) end
  local is_a_jobs = r('EXISTS', key('job', id)) == 1
  if not is_a_jobs then keep_for(retention, 'workspace', workspace) end
end

-- An embedded stack dies with its client, and a call of its own at the front of a line would hold up the rest.
-- A direct call is dropped. A job's call moves to the stack of the client that waits behind it.
local function free_front_of_line(line, stack)
  local work = read_work(r('LINDEX', key('line', line), 0) or '')
  released[line] = not work or nil  -- Its record is lost.
  if not work or work.state ~= 'ready' or work.stack == '' or work.stack == stack then return end
  if now - work.rank / 1000 < STACK_START_MS or stack_is_alive(work.stack) then return end
  if work.job then move_work(work, stack) else drop_unwanted(work.id) end
end

-- A job's workspace goes with the job, so it is only emptied.
function ops.delete_workspace(options)
  local workspace, job = options.tenant .. '/' .. options.id, read_job(options.id)
  if r('HEXISTS', key('workspaces'), workspace) == 0 then return end
  if r('EXISTS', key('line', workspace)) == 1 or (job and not job.finished) then refuse('in_use') end
  ops.end_session(options)
  close_account('workspace ' .. workspace)
  delete_results(workspace)
  note_deletion()
  if not job then return r('HDEL', key('workspaces'), workspace) end
  r('HSET', key('workspaces'), workspace, '')
  delete_session(code_session_of(job.id))
end

function ops.create_workspace(options)
  admit_record(options, 'workspace ' .. options.workspace, WORKSPACE_BYTES)
  r('HSETNX', key('workspaces'), options.workspace, options.manifest or '')
  use_workspace(options.workspace, retention_seconds(options.stack, options.retention))
end

-- An upload waits in the workspace's line as a writer. Asked again, this returns the manifest to add
-- the files to once the upload is at the front. Like a direct call, it is dropped if its client stops asking.
function ops.begin_upload(options)
  local workspace = options.workspace
  use_workspace(workspace, retention_seconds(options.stack, options.retention))
  if not read_work(options.id) then
    local upload = {kind = 'upload', target = 'caller', workspace = workspace, writes = 1, keep = BRIEF_SECONDS}
    add_work(options.id, upload)
  end
  expect_caller(read_work(options.id))
  free_front_of_line(workspace, options.stack)
  return r('HGET', key('workspaces'), 'call ' .. options.id)
end

function ops.finish_upload(options)
  local upload = read_work(options.id)
  if not upload or upload.state ~= 'external' then return r('EXISTS', key('uploaded', options.id)) end
  r('SET', key('uploaded', upload.id), 1, 'EX', retention_seconds(options.stack, options.retention))
  r('HSET', key('workspaces'), upload.workspace, options.manifest)
  r('ZREM', key('wanted'), upload.id)
  remove_work(upload)
  return true
end
