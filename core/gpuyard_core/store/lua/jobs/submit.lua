-- New jobs enter the queue, all or none: not if the request repeats an earlier one, their owner has too many, or an
-- input has gone. They have the same files and wait for the same jobs. Returns the first one's id.
-- Preludes: content
local first, once = args.jobs[1].id, args.key and key('once', args.owner, args.key)
if call('EXISTS', key('job', first)) == 1 then return {'ok', first} end
if once then
  local earlier, fingerprint = unpack(call('HMGET', once, 'job', 'fingerprint'))
  if earlier then return {fingerprint == args.fingerprint and 'ok' or 'key_reused', earlier} end
end
if args.most_queued and call('ZCARD', key('index', args.owner, 'state:queued')) + #args.jobs > args.most_queued then
  return {'queue_full', ''}
end
for _, file in ipairs(args.files) do
  if not args.attached[file] and call('EXISTS', key('file', file)) == 0 then return {'no_file', file} end
end
for _, content in ipairs(args.contents) do
  if not path_of(content) then return {'no_content', content} end
end
for _, other in ipairs(args.after) do
  if call('EXISTS', key('job', other)) == 0 then return {'no_job', other} end
end

for file, record in pairs(args.attached) do
  call('HSET', key('file', file), 'record', record, 'attached', 1)
  hold(cjson.decode(record).content, file)
end
if once then
  call('HSET', once, 'job', first, 'fingerprint', args.fingerprint)
  call('EXPIRE', once, 24 * 3600)
  call('HSET', key('job', first), 'once', once)
end
for _, job in ipairs(args.jobs) do
  local id, seq = job.id, call('INCR', key('seq'))
  for _, other in ipairs(args.after) do call('SADD', key('dependants', other), id) end
  for _, file in ipairs(args.files) do call('SADD', key('file-jobs', file), id) end
  call('HSET', key('job', id),
    'owner', args.owner, 'role', args.role, 'after', cjson.encode(args.after), 'files', cjson.encode(args.files),
    'indexes', cjson.encode(job.indexes), 'seq', seq, 'order', seq - job.head_start, 'created_at', now,
    'attempt', 0, 'spent', 0, 'leases', 0, unpack(job.fields))
  for name, tree in pairs(job.trees) do set_tree(id, name, tree) end
  for _, name in ipairs(job.indexes) do index(id, name, true) end
  move(id, 'queued')
  review(id)
end
wake_dispatcher()
return {'ok', first}
