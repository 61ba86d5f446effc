-- Adds restored tokens to the server's own, which stay as they are. One that either has revoked is not added.
local by_hash, by_name, revoked = args.keys.by_hash, args.keys.by_name, args.keys.revoked
for _, digest in ipairs(args.revoked) do
  if call('HEXISTS', by_hash, digest) == 0 then call('SADD', revoked, digest) end
end
for digest, text in pairs(args.tokens) do
  local token = cjson.decode(text)
  local known = call('HEXISTS', by_hash, digest) == 1 or call('SISMEMBER', revoked, digest) == 1
  local taken = call('HEXISTS', by_name, token.name) == 1
  -- A setting's new value takes the old one's place.
  if not known and not (taken and string.find(token.name, '^GPUYARD_%u+_TOKEN$')) then
    if taken then
      token.name = token.name .. '-restored-' .. string.sub(digest, 1, 6)
      text = cjson.encode(token)
    end
    call('HSET', by_name, token.name, digest)
    call('HSET', by_hash, digest, text)
  end
end
