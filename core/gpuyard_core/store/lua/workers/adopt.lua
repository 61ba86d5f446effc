-- A new instance in a worker's folder takes over those of the last one's leases that it has kept. The rest are over.
-- Preludes: even_if_full
local known = load('worker', args.name)
if not known or known.identity ~= args.folder_id or known.boot == args.instance then return end
for _, lease_id in ipairs(args.leases) do
  local expired = call('HGET', key('expired', known.boot), lease_id)
  if expired then
    keep_expired(args.instance, lease_id, expired)
  elseif call('SMOVE', key('boot-leases', known.boot), key('boot-leases', args.instance), lease_id) == 1 then
    call('HSET', key('lease', lease_id), 'boot', args.instance)
    extend(lease_id)
  end
end
end_instance(known.boot, true)
call('HSET', key('worker', args.name), 'boot', args.instance)
