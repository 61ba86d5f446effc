-- Raises the store's format, so that no server of an earlier release starts on it, unless one still leads.
-- running -> queued for every job, at no cost to max_attempts. Their workers can no longer write to this store.
-- Preludes: even_if_full
local format = tonumber(call('GET', key('format')))
if format >= args.format then return 1 end
if call('PTTL', key('leader')) > 0 then return false end

call('SET', key('upgrading'), format, 'NX')
call('SET', key('format'), args.format)
for _, instance in ipairs(call('ZRANGE', key('boots'), 0, -1)) do end_instance(instance, false) end
for _, lease_id in ipairs(call('ZRANGE', key('leases'), 0, -1)) do
  local lease = load('lease', lease_id)
  if lease then
    release(lease_id, lease)
    if is_current(lease) then fail_attempt(lease, args.report, true, false) end
  end
end
return 1
