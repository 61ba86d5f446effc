-- Reads at one instant the workers, the bookings, the head of each lane, and owners' recent usage, as JSON.
-- With `before`, each lane also counts its jobs of a smaller order than that.
local lanes, usage = {}, {}
if args.owner then usage[args.owner] = usage_of(args.owner) end
for lane, needs in pairs(load('lanes') or {}) do
  local owner, heads, queue = string.match(lane, '%S+'), {}, key('lane', lane)
  local found = call('ZRANGE', queue, 0, args.depth - 1, 'WITHSCORES')
  for i = 1, #found, 2 do table.insert(heads, {found[i], found[i + 1], call('HGET', key('job', found[i]), 'queued_at')}) end
  local before = args.before and call('ZCOUNT', queue, '-inf', '(' .. args.before) or 0
  table.insert(lanes, {owner, needs, heads, call('ZCARD', queue), before})
  usage[owner] = usage[owner] or usage_of(owner)
end
local counts = {tonumber(call('GET', key('assignments')) or 0), now, call('EXISTS', key('unblocked'))}
return {counts, cjson.encode({list_workers(), lanes, usage}), table.concat(call('HVALS', key('bookings')), '\n')}
