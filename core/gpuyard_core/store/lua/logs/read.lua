-- A log from `offset` on: whether more may come, where its segments end, and what of its tail lies past the offset.
local ended, leases = unpack(call('HMGET', key('job', args.job), 'ended_at', 'leases'))
local ends = key('log-ends', args.job)
local stored = tonumber(call('LINDEX', ends, -1) or 0)
local tail = call('GETRANGE', key('log', args.job), string.format('%d', math.max(0, args.offset - stored)), -1)
local open = leases and (leases ~= '0' or not ended)
return {open and 1 or 0, stored, args.offset < stored and call('LRANGE', ends, 0, -1) or {}, tail}
