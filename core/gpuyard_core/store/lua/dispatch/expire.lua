-- running -> queued or failed, for a lease that is still overdue. It counts only if the job may be to blame.
-- Preludes: even_if_full
local lease = load('lease', args.lease)
if not lease or tonumber(call('ZSCORE', key('leases'), args.lease)) > now then return false end

-- A dead worker's last heartbeat may be a little later than its last renewal, and must not win it the job again.
call('ZADD', key('boots'), 'XX', 'LT', now, lease.boot)
release(args.lease, lease)
if is_current(lease) then fail_attempt(lease, args.report, true, lease.nonce and not lease.excused) end
return 1
