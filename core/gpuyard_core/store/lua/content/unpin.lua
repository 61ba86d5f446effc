-- Makes the pins of content due that would be so within this time. What has a holder stays all the same.
for _, path in ipairs(call('ZRANGEBYSCORE', key('trash'), now, now + args.seconds * 1000)) do
  if call('EXISTS', key('path', path)) == 1 then call('ZADD', key('trash'), now, path) end
end
