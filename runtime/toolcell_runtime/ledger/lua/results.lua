-- The results of a workspace's or a session's direct calls, which are deleted with it.

local RESULTS_BATCH = 500
local DELETED_RESULT = '{"error":{"kind":"outcome_unknown","may_have_run":true,"message":"The call with this key ' ..
  'has run, and its result was deleted with its workspace. To run it again, give it another key."}}'

-- Each new result drops up to two that have gone, so the hash stays about as large as those that are kept.
local function file_result(work)
  local results = key('results', work.workspace)
  for _, id in ipairs(r('HRANDFIELD', results, 2)) do
    if r('EXISTS', key('result', id)) == 0 then r('HDEL', results, id) end
  end
  r('HSET', results, work.id, work.key and 'keyed' or '')
  extend_expiry(results, work.keep)
end

-- A key stays used, or tidying up a workspace would let its calls' effects happen again.
local function delete_results(workspace)
  local results = key('results', workspace)
  local found = r('HRANDFIELD', results, RESULTS_BATCH, 'WITHVALUES')
  for i = 1, #found, 2 do
    local id, result = found[i], key('result', found[i])
    if found[i + 1] == 'keyed' then redis.pcall('LSET', result, 0, DELETED_RESULT) else r('UNLINK', result) end
    r('UNLINK', key('output', id))
    r('HDEL', results, id)
    close_account(id)
  end
  if r('EXISTS', results) == 1 then expire_now('results', workspace) end
end

expirers.results = delete_results
