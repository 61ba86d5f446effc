-- Forgets the instances that have gone, and those whose token has been revoked. Returns the others, as JSON.
-- A revoked one cannot hand its jobs back, so each lease runs out, and does not count against its job.
-- Preludes: even_if_full
local GONE_AFTER, joined = 600 * 1000, {}
for instance, text in pairs(load('joined') or {}) do
  local entry, leases = cjson.decode(text), call('SMEMBERS', key('boot-leases', instance))
  if call('HEXISTS', args.tokens, entry.token) == 0 then
    end_instance(instance, false)
    for _, lease_id in ipairs(leases) do call('HSET', key('lease', lease_id), 'excused', 1) end
  elseif is_alive(instance) or #leases > 0 or now < entry.at + GONE_AFTER then
    joined[instance] = entry
  end
  if not joined[instance] then call('HDEL', key('joined'), instance) end
end
return cjson.encode(joined)
