-- Extends a lease that has not expired, and gives the reason for which its attempt is to stop, if there is one.
-- Preludes: even_if_full
local lease = held_lease()
if not lease then return false end

call('ZADD', key('leases'), now + lease_ms(), args.lease)
call('HDEL', key('lease', args.lease), 'excused')
charge(args.lease, lease)
return {lease_ms(), is_current(lease) and '' or was_cancelled(lease) and 'cancelled' or 'attempt_over'}
