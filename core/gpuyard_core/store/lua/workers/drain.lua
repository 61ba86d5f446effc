-- A drained worker takes no new job, also after a restart, until this is undone.
if call('EXISTS', key('worker', args.name)) == 0 then return false end

if args.drained then call('HSET', key('worker', args.name), 'drained', 1) else call('HDEL', key('worker', args.name), 'drained') end
wake_dispatcher()
return 1
