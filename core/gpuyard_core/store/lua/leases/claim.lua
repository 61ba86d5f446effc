-- The first claim of a rank wins. Only the same caller, known by its nonce, may make it again.
-- Preludes: even_if_full, lease
local lease = held_lease()
if not lease or call('EXISTS', key('job', lease.job)) == 0 then return false end
if lease.nonce and lease.nonce ~= args.nonce then return false end

call('HSET', key('lease', args.lease), 'nonce', args.nonce)
call('ZREM', key('unclaimed'), args.lease)
extend(args.lease)
return {call('HGETALL', key('job', lease.job)), call('HGET', key('bookings'), args.lease), lease_ms()}
