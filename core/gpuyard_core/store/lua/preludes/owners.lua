-- An owner's field holds UID:GID.
local function owners_by_uid()
  local found = {}
  for owner, user in pairs(load('owners') or {}) do found[tonumber(string.match(user, '^%d+'))] = owner end
  return found
end

local function set_user(uid, gid)
  call('HSET', key('owners'), args.owner, string.format('%d:%d', uid, gid))
end

