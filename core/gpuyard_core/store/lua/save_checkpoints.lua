-- Makes staged files the job's checkpoints and drops others, all at once. Returns the files that they displace.
local lease = load('lease', args.lease)
if not lease or not is_current(lease) then return false end

local saved, staged, displaced = key('checkpoints', lease.job), key('staged', lease.job), {}
local function drop(name)
  displaced[#displaced + 1] = call('HGET', saved, name) or nil
  call('HDEL', saved, name)
end
for _, name in ipairs(args.removed) do drop(name) end
for _, name in ipairs(args.fresh) do
  local file = call('HGET', staged, name)
  if file then
    drop(name)
    call('HSET', saved, name, file)
    call('HDEL', staged, name)
  end
end
return displaced
