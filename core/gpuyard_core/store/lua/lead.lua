-- Elects one dispatcher. A lead that lapsed may mean that Redis was out of reach, when no worker could renew:
-- every lease then gets one more full term, and does not count against its job unless it is renewed again.
local leader = call('GET', key('leader'))
if leader and leader ~= args.dispatcher then return false end

call('SET', key('leader'), args.dispatcher, 'PX', args.ms)
if not leader then
  local leases = call('ZRANGE', key('leases'), 0, -1, 'WITHSCORES')
  for i = 1, #leases, 2 do
    call('HSET', key('lease', leases[i]), 'excused', 1)
    if leases[i + 1] ~= '0' then call('ZADD', key('leases'), now + lease_ms(), leases[i]) end
  end
end
return 1
