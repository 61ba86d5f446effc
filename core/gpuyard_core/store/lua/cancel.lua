-- queued or running -> cancelled. A job that has ended stays as it is.
local state = call('HGET', key('job', args.job), 'state')
if state == 'queued' then
  move(args.job, 'cancelled')
elseif state == 'running' then
  end_attempt(args.job, 'cancelled')
end
