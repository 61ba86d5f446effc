-- Replaces the declared pools. A worker that has left says nothing of a pool that has since changed.
local before = load('pools') or {}
call('DEL', key('pools'))
for name, pool in pairs(args.pools) do call('HSET', key('pools'), name, pool) end
for _, name in ipairs(call('ZRANGE', key('seen'), 0, -1)) do
  local pool, instance, drained = unpack(call('HMGET', key('worker', name), 'pool', 'boot', 'drained'))
  if pool and before[pool] ~= args.pools[pool] and not is_alive(instance) and not drained then forget_worker(name) end
end
wake_dispatcher()
