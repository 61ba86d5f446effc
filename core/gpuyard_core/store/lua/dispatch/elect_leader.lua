-- Elects one dispatcher. A lead that lapsed may mean that Redis was out of reach, when no worker could renew:
-- every lease then gets one more full term, and does not count against its job unless it is renewed again.
-- A step of Redis's clock is met in the same way: one forward ends the lead, and one back shows against `led_at`.
-- Preludes: even_if_full
local stepped_back = now < tonumber(call('GET', key('led_at')) or 0)
local leader = not stepped_back and call('GET', key('leader'))
if leader and leader ~= args.dispatcher then return false end

call('SET', key('leader'), args.dispatcher, 'PX', args.ms)
call('SET', key('led_at'), now)
if not leader then
  local leases = call('ZRANGE', key('leases'), 0, -1, 'WITHSCORES')
  for i = 1, #leases, 2 do
    call('HSET', key('lease', leases[i]), 'excused', 1)
    if leases[i + 1] ~= '0' then call('ZADD', key('leases'), now + lease_ms(), leases[i]) end
  end
end
if stepped_back then
  for name, latest in pairs({boots = now + lease_ms(), unclaimed = now}) do
    for _, member in ipairs(call('ZRANGE', key(name), 0, -1)) do call('ZADD', key(name), 'LT', latest, member) end
  end
end
return 1
