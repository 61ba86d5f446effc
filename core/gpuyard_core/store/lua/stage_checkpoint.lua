-- Holds a stored file ready to become a checkpoint. Returns the one that it displaces.
local lease = load('lease', args.lease)
if not lease or not is_current(lease) then return false end

local displaced = call('HGET', key('staged', lease.job), args.name)
call('HSET', key('staged', lease.job), args.name, args.file)
return {displaced ~= args.file and displaced or nil}
