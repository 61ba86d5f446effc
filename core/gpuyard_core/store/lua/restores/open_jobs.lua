-- Lists and queues restored jobs. running -> queued, at no cost to max_attempts, since no worker has them any more.
for _, id in ipairs(args.jobs) do
  local job = load('job', id)
  if job and not call('ZSCORE', key('index', '*', 'all'), id) then
    for _, name in ipairs(cjson.decode(job.indexes)) do index(id, name, true) end
    index(id, 'state:' .. job.state, true)
    for _, other in ipairs(cjson.decode(job.after)) do
      if call('EXISTS', key('job', other)) == 1 then call('SADD', key('dependants', other), id) end
    end
    for _, file in ipairs(cjson.decode(job.files)) do
      if call('EXISTS', key('file', file)) == 1 then call('SADD', key('file-jobs', file), id) end
    end
    call('HSET', key('job', id), 'leases', 0)
    if job.state == 'running' then
      call('HSET', key('job', id), 'report:' .. job.attempt, args.report, 'ended_at:' .. job.attempt, now)
      move(id, 'queued')
    elseif job.state == 'queued' and job.blocked then
      review(id)
      wake_dispatcher()
    elseif job.state == 'queued' then
      enqueue(id)
    end
  end
end
