-- Gives an owner that has no id the first free one from `uid` on. A claim needs it, also when Redis is full.
-- Preludes: even_if_full, owners
if call('HEXISTS', key('owners'), args.owner) == 0 then
  local taken, uid = owners_by_uid(), args.uid
  while taken[uid] do uid = uid + 1 end
  set_user(uid, uid)
end
return call('HGET', key('owners'), args.owner)
