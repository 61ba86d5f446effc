-- Elects one dispatcher. A lead that has lapsed may mean that no worker could reach a server, so that time counts
-- against none. If one does not report afterwards, the loss of its leases does not count against their jobs.
-- A step of Redis's clock is met in the same way: one forward ends the lead, and one back shows against `led_at`.
-- Preludes: even_if_full
local led_at = tonumber(call('GET', key('led_at')) or 0)
local leader = now >= led_at and call('GET', key('leader'))
if leader and leader ~= args.dispatcher then return false end
call('SET', key('leader'), args.dispatcher, 'PX', args.ms)
call('SET', key('led_at'), now)
if leader then return 1 end

local term = lease_ms()
-- Nothing tells a deadline from before a step back from one that was set after it.
local time_to_report = now < led_at and term or math.min(term, CLAIM_WITHIN)

-- A deadline keeps the time that it had left. One that has been set since the lapse keeps no more than its `length`.
local function postponed(deadline, length)
  return now + math.max(time_to_report, math.min(deadline - led_at, length))
end

local leases = call('ZRANGE', key('leases'), 0, -1, 'WITHSCORES')
for i = 1, #leases, 2 do
  local lease_id, deadline = leases[i], leases[i + 1]
  call('HSET', key('lease', lease_id), 'excused', 1)
  if call('ZSCORE', key('unclaimed'), lease_id) and deadline ~= '0' then
    call('ZADD', key('leases'), now + math.min(term, CLAIM_WITHIN), lease_id)
  elseif deadline ~= '0' then
    call('ZADD', key('leases'), postponed(deadline, call('HGET', key('lease', lease_id), 'length') or term), lease_id)
  end
end
local instances = call('ZRANGE', key('boots'), 0, -1, 'WITHSCORES')
for i = 1, #instances, 2 do call('ZADD', key('boots'), postponed(instances[i + 1], term), instances[i]) end
for _, name in ipairs(call('ZRANGE', key('seen'), 0, -1)) do
  local expected_until = tonumber(call('HGET', key('worker', name), 'expected_until') or 0)
  if expected_until > led_at then call('HSET', key('worker', name), 'expected_until', postponed(expected_until, term)) end
end
for _, name in ipairs({'seen', 'unclaimed'}) do
  for _, member in ipairs(call('ZRANGEBYSCORE', key(name), '(' .. now, '+inf')) do call('ZADD', key(name), now, member) end
end
return 1
