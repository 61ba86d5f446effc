-- Every known worker's advert, state and last beat, by name.
local names, reply = call('ZRANGE', key('seen'), 0, -1), {}
table.sort(names)
for i, name in ipairs(names) do
  local worker = load('worker', name)
  reply[i] = {worker.advert, is_alive(worker.boot) and 'online' or 'offline', call('ZSCORE', key('seen'), name)}
end
return reply
