-- Ends silent instances. Returns the overdue leases, and the assignments that have lain unclaimed for a while.
-- Preludes: even_if_full
if call('GET', key('leader')) ~= args.dispatcher then return {{}, {}} end

local RESEND_MS = math.min(2000, lease_ms() / 4)
for _, instance in ipairs(call('ZRANGEBYSCORE', key('boots'), '-inf', now)) do end_instance(instance, false) end
-- A worker is remembered for a day. A pool's get new names as they come and go, so for an hour.
-- One that is drained is remembered until that is undone.
local HOUR = 3600 * 1000
for _, name in ipairs(call('ZRANGEBYSCORE', key('seen'), '-inf', now - HOUR)) do
  local pool, instance, drained, expected_until = unpack(call('HMGET', key('worker', name), 'pool', 'boot', 'drained', 'expected_until'))
  local is_awaited = drained or tonumber(expected_until or 0) > now or call('EXISTS', key('boot-leases', instance)) == 1
  if not is_awaited and (pool or tonumber(call('ZSCORE', key('seen'), name)) <= now - 24 * HOUR) then forget_worker(name) end
end

local overdue, unclaimed = {}, {}
for _, lease_id in ipairs(call('ZRANGEBYSCORE', key('leases'), '-inf', now)) do
  local lease = load('lease', lease_id)
  table.insert(overdue, {lease_id, lease.worker, lease.nonce and 1 or 0})
end
for _, lease_id in ipairs(call('ZRANGEBYSCORE', key('unclaimed'), '-inf', now - RESEND_MS)) do
  local instance = call('HGET', key('lease', lease_id), 'boot')
  call('ZADD', key('unclaimed'), now, lease_id)
  if is_alive(instance) then table.insert(unclaimed, {instance, lease_id}) end
end
return {overdue, unclaimed}
