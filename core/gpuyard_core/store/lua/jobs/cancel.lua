-- queued or running -> cancelled. A job that has ended stays as it is.
-- Preludes: even_if_full
for _, id in ipairs(args.jobs) do
  local state = call('HGET', key('job', id), 'state')
  if state == 'queued' then
    move(id, 'cancelled')
  elseif state == 'running' then
    end_attempt(id, 'cancelled')
  end
end
