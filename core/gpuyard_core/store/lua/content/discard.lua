-- Deletes content that has no holder, although it is pinned. Returns the paths that this frees.
-- Preludes: content, even_if_full
for _, content in ipairs(args.contents) do
  local path = path_of(content)
  if path and not is_held(content) then
    call('ZREM', key('trash'), path)
    collect(content)
  end
end
return freed
