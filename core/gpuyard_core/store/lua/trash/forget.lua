-- These paths have been removed. One that is due later stays, since something may yet be stored there.
for _, path in ipairs(args.paths) do
  if tonumber(call('ZSCORE', key('trash'), path) or now) <= now then call('ZREM', key('trash'), path) end
end
