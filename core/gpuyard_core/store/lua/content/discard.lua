-- Takes the pins off content, and deletes that which has no holder. Returns the paths that this frees.
-- Preludes: content, even_if_full
for _, content in ipairs(args.contents) do
  local path = path_of(content)
  if path then call('ZREM', key('trash'), path) end
  collect(content)
end
return freed
