-- Each worker that holds a lease on a job's last attempt, since when it has been silent or else 0, and the lease's end.
local attempt, ranks = unpack(call('HMGET', key('job', args.job), 'attempt', 'ranks'))
local holders = {}
for rank = 0, (ranks or 0) - 1 do
  local lease_id = table.concat({args.job, attempt, rank}, '.')
  local lease = load('lease', lease_id)
  if lease then table.insert(holders, {lease.worker, silent_since(lease) or 0, call('ZSCORE', key('leases'), lease_id)}) end
end
return holders
