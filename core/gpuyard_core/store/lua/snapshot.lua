-- Reads at one instant the bookings, the head of each lane, and the recent usage of each owner who waits.
local lanes, owners, usage = {}, {}, {}
for lane, needs in pairs(load('lanes') or {}) do
  local owner, heads = string.match(lane, '%S+'), {}
  local found = call('ZRANGE', key('lane', lane), 0, args.depth - 1, 'WITHSCORES')
  for i = 1, #found, 2 do table.insert(heads, {found[i], found[i + 1]}) end
  table.insert(lanes, {owner, needs, heads})
  owners[owner] = true
end
for owner in pairs(owners) do table.insert(usage, {owner, tostring(usage_of(owner))}) end
return {tonumber(call('GET', key('assignments')) or 0), call('HVALS', key('bookings')), lanes, usage}
