-- A rank posts something for the others of its attempt, unless one has already and it is not to be replaced.
-- Returns all that has been posted.
-- Preludes: even_if_full, lease
local lease = held_lease()
if not lease or not is_current(lease) then return false end

local posted = key('gang', lease.job, lease.attempt)
if args.field then call(args.replace and 'HSET' or 'HSETNX', posted, args.field, args.value) end
return call('HGETALL', posted)
