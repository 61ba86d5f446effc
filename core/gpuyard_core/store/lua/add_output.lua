-- Names a stored file as an output of the running attempt. Users see it once that attempt has committed.
local lease = load('lease', args.lease)
if not lease or not (is_current(lease) or was_cancelled(lease)) then return false end

call('HSET', key('job', lease.job), 'output:' .. lease.attempt .. ':' .. args.name, args.output)
return 1
