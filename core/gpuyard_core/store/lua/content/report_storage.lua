-- Keeps the servers that reach file storage, each until its report lapses, and counts them.
-- A server takes itself out before it counts, so in an outage the last one to notice counts none.
-- Preludes: even_if_full
local servers = key('storage', 'reached-by')
call('ZREMRANGEBYSCORE', servers, '-inf', now)
-- These were made before a step back of the clock.
call('ZREMRANGEBYSCORE', servers, '(' .. now + args.ms, '+inf')
if args.up then call('ZADD', servers, now + args.ms, args.server) else call('ZREM', servers, args.server) end
return call('ZCARD', servers)
