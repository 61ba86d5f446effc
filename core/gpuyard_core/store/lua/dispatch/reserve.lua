-- Queued jobs keep these standings of their owners, until they leave the queue.
for id, standing in pairs(args.standings) do
  if call('HGET', key('job', id), 'state') == 'queued' then call('HSETNX', key('reservations'), id, standing .. ' ' .. now) end
end
