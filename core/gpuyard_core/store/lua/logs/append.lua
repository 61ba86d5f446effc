-- A rank may log for as long as it holds its lease, so the last words of a cancelled job are kept.
-- Preludes: even_if_full
local lease = load('lease', args.lease)
if not lease or call('EXISTS', key('job', lease.job)) == 0 then return false end

local fresh = string.sub(ARGV[2], math.max(0, lease.logged - args.offset) + 1)
if #fresh > 0 then
  call('HSET', key('lease', args.lease), 'logged', args.offset + #ARGV[2])
  call('APPEND', key('log', lease.job), fresh)
  announce('log:' .. lease.job)
end
return call('STRLEN', key('log', lease.job))
