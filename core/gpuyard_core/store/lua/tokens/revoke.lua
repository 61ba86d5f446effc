-- The hash is remembered, so that a server's own admin token does not come back at its next start.
local digest = call('HGET', args.keys.by_name, args.name)
if not digest then return false end

call('HDEL', args.keys.by_name, args.name)
call('HDEL', args.keys.by_hash, digest)
call('SADD', args.keys.revoked, digest)
announce('tokens')
return 1
