-- running -> queued or failed, for a lease that is still overdue. It counts only if the job may be to blame.
-- Preludes: even_if_full
local LAST_ATTEMPT_TERMS = 6
local lease = load('lease', args.lease)
if not lease or tonumber(call('ZSCORE', key('leases'), args.lease)) > now then return false end
-- A dead worker's last heartbeat may be a little later than its last renewal, and must not win it the job again.
if lease.nonce then call('ZADD', key('boots'), 'XX', 'LT', now, lease.boot) end
lease.counted = lease.nonce and not lease.excused or nil
if lease.nonce and not lease.dead and is_current(lease) then
  -- Its worker may only be cut off. A job with no attempt left has nowhere else to go, so it waits longer.
  local spent, most = unpack(call('HMGET', key('job', lease.job), 'spent', 'max_attempts'))
  if lease.counted and spent + 1 >= tonumber(most) and call('HINCRBY', key('lease', args.lease), 'terms', 1) < LAST_ATTEMPT_TERMS then
    extend(args.lease)
    return false
  end
  lease.booking = call('HGET', key('bookings'), args.lease)
  keep_expired(lease.boot, args.lease, cjson.encode(lease))
end
release(args.lease, lease)
if is_current(lease) then fail_attempt(lease, args.report, true, lease.counted) end
return 1
