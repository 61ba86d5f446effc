-- A name has one token.
local taken = call('HGET', args.keys.by_name, args.name)
if taken then return taken == args.digest end

call('HSET', args.keys.by_name, args.name, args.digest)
call('HSET', args.keys.by_hash, args.digest, args.token)
return 1
