-- running -> queued or failed, for a lease that is still overdue. It counts only if the job may be to blame.
local lease = load('lease', args.lease)
if not lease or tonumber(call('ZSCORE', key('leases'), args.lease)) > now then return false end

release(args.lease, lease)
if is_current(lease) then fail_attempt(lease, args.report, true, lease.nonce and not lease.excused) end
return 1
