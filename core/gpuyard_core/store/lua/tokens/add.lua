-- A name has one token.
local taken = call('HGET', args.keys.by_name, args.name)
if taken and not args.replace then return taken == args.digest end

if taken then
  call('HDEL', args.keys.by_hash, taken)
  announce('tokens')
end
call('HSET', args.keys.by_name, args.name, args.digest)
call('HSET', args.keys.by_hash, args.digest, args.token)
return 1
