-- Forgets an ended job. Its log goes in the trash, with the content and the files that came with a job and have
-- lost their last user. Returns their paths.
-- Preludes: content
local id, job = args.job, load('job', args.job)
if not job then return {'ok', {}} end
if not job.ended_at then return {'unfinished'} end
for _, dependant in ipairs(call('SMEMBERS', key('dependants', id))) do
  if not has_ended(dependant) then return {'awaited', dependant} end
end

-- A full Redis lets a script add to it once the script has deleted.
call('DEL', key('dependants', id))
for _, other in ipairs(cjson.decode(job.after)) do call('SREM', key('dependants', other), id) end
if job.once and call('HGET', job.once, 'job') == id then call('DEL', job.once) end
drop_trees(id, job, '')
for _, file in ipairs(cjson.decode(job.files)) do
  call('SREM', key('file-jobs', file), id)
  local record = load('file', file)
  if record and record.attached and call('EXISTS', key('file-jobs', file)) == 0 then
    forget_file(file)
  elseif record then
    call('HSET', key('file', file), 'used_at', now)
  end
end
local folder, start = 'jobs/' .. id .. '/', 0
if job.folder_has_content then
  for _, stop in ipairs(call('LRANGE', key('log-ends', id), 0, -1)) do
    free(folder .. 'log-' .. start .. '-' .. stop)
    start = stop
  end
else
  free(folder)
  -- A cancelled job's worker may yet be storing its log, so its folder is removed once more, later.
  if job.leases ~= '0' then pin(folder, args.later) end
end
for _, name in ipairs(cjson.decode(job.indexes)) do index(id, name, false) end
index(id, 'state:' .. job.state, false)
call('DEL', key('job', id), key('log', id), key('log-ends', id), key('metrics', id))
announce(id)
tell_backups(key('job', id))
return {'ok', freed}
