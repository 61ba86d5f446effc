-- Elects one dispatcher. A lead that has lapsed may mean that no worker could reach a server, so each gets a full term
-- to report. If it does not, the loss of its leases does not count against their jobs.
-- A step of Redis's clock is met in the same way: one forward ends the lead, and one back shows against `led_at`.
-- Preludes: even_if_full
local led_at = tonumber(call('GET', key('led_at')) or 0)
local leader = now >= led_at and call('GET', key('leader'))
if leader and leader ~= args.dispatcher then return false end
call('SET', key('leader'), args.dispatcher, 'PX', args.ms)
call('SET', key('led_at'), now)
if leader then return 1 end

local term = lease_ms()
local leases = call('ZRANGE', key('leases'), 0, -1, 'WITHSCORES')
for i = 1, #leases, 2 do
  local lease_id, left = leases[i], leases[i + 1] - led_at
  call('HSET', key('lease', lease_id), 'excused', 1)
  if leases[i + 1] ~= '0' then
    local is_claimed = not call('ZSCORE', key('unclaimed'), lease_id)
    call('ZADD', key('leases'), now + (is_claimed and math.max(term, left) or math.min(term, CLAIM_WITHIN)), lease_id)
  end
end
for _, instance in ipairs(call('ZRANGE', key('boots'), 0, -1)) do call('ZADD', key('boots'), now + term, instance) end
for _, name in ipairs(call('ZRANGE', key('seen'), 0, -1)) do
  if tonumber(call('HGET', key('worker', name), 'expected_until') or 0) > led_at then
    call('HSET', key('worker', name), 'expected_until', now + term)
  end
end
for _, name in ipairs({'seen', 'unclaimed'}) do
  for _, member in ipairs(call('ZRANGEBYSCORE', key(name), '(' .. now, '+inf')) do call('ZADD', key(name), now, member) end
end
return 1
