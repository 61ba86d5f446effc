-- A worker is alive. A new instance takes the name over only from the same folder's earlier instance, or from a dead one.
-- Preludes: even_if_full
local known = load('worker', args.name)
if known and known.boot ~= args.instance then
  local same_folder = known.identity == args.folder_id
  if is_alive(known.boot) and not same_folder then return false end
  end_instance(known.boot, same_folder)
end

if not is_alive(args.instance) or not known or known.digest ~= args.digest then wake_dispatcher() end
call('HSET', key('worker', args.name), 'boot', args.instance, 'identity', args.folder_id, 'advert', args.worker, 'digest', args.digest)
if args.pool then call('HSET', key('worker', args.name), 'pool', args.pool) else call('HDEL', key('worker', args.name), 'pool') end
call('ZADD', key('boots'), now + lease_ms(), args.instance)
call('ZADD', key('seen'), now, args.name)
return 1
