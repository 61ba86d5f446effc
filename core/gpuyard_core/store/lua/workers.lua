-- Every known worker's advert, state and last beat, by name.
local names, reply = call('ZRANGE', key('seen'), 0, -1), {}
table.sort(names)
for i, name in ipairs(names) do
  local worker = load('worker', name)
  local state = not is_alive(worker.boot) and 'offline' or worker.drained and 'draining' or 'online'
  reply[i] = {worker.advert, state, call('ZSCORE', key('seen'), name)}
end
return reply
