-- Of the content and the uploads that a restore has loaded, those that nothing uses go after a time, as anywhere else.
-- Preludes: content
for _, content in ipairs(args.contents) do
  local path = path_of(content)
  if path then
    call('SET', key('path', path), content)
    if is_held(content) then call('ZREM', key('trash'), path) else pin(path, args.seconds) end
  end
end
for _, file in ipairs(args.files) do
  if call('HEXISTS', key('file', file), 'attached') == 1 then pin('files/' .. file, args.seconds) end
end
