-- Keeps content for a while, whatever else lets go of it. Returns each one's record, or false where there is none.
-- Preludes: content, even_if_full
local records = {}
for i, content in ipairs(args.contents) do
  records[i] = call('HGET', key('content', content), 'record')
  if records[i] then pin(cjson.decode(records[i]).path, args.seconds) end
end
return records
