-- An admin says that a worker is dead. Its jobs are queued again at once, at no cost to their attempts.
-- Preludes: even_if_full
local instance = call('HGET', key('worker', args.name), 'boot')
if not instance then return 'unknown' end
if is_online(instance, args.name) then return 'answers' end
local leases = call('SMEMBERS', key('boot-leases', instance))
for _, lease_id in ipairs(leases) do
  local lease = load('lease', lease_id)
  if lease.nonce and not silent_since(lease) then return 'answers' end
end
for _, lease_id in ipairs(leases) do call('HSET', key('lease', lease_id), 'excused', 1) end
end_instance(instance, true)
forget_worker(args.name)
return 'ok'
