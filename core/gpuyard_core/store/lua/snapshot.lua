-- Reads at one instant the bookings, the head of each lane, and owners' recent usage.
-- With `before`, each lane also counts its jobs of a smaller order than that.
local lanes, owners, usage = {}, {[args.owner or ''] = true}, {}
for lane, needs in pairs(load('lanes') or {}) do
  local owner, heads = string.match(lane, '%S+'), {}
  local found = call('ZRANGE', key('lane', lane), 0, args.depth - 1, 'WITHSCORES')
  for i = 1, #found, 2 do table.insert(heads, {found[i], found[i + 1], call('HGET', key('job', found[i]), 'queued_at')}) end
  local before = args.before and call('ZCOUNT', key('lane', lane), '-inf', '(' .. args.before) or 0
  table.insert(lanes, {owner, needs, heads, call('ZCARD', key('lane', lane)), before})
  owners[owner] = true
end
for owner in pairs(owners) do table.insert(usage, {owner, tostring(usage_of(owner))}) end
return {tonumber(call('GET', key('assignments')) or 0), now, call('HVALS', key('bookings')), lanes, usage}
