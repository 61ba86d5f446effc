-- No two owners have one user id. Returns the other owner that has this one, if there is any.
-- Preludes: owners
local holder = owners_by_uid()[args.uid]
if holder and holder ~= args.owner then return holder end

set_user(args.uid, args.gid)
return false
