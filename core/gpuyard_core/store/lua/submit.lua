-- A new job enters the queue, unless the request repeats an earlier one or an input has gone.
local id, once = args.job, args.key and key('once', args.owner, args.key)
if call('EXISTS', key('job', id)) == 1 then return {'ok', id} end
if once then
  local earlier, fingerprint = unpack(call('HMGET', once, 'job', 'fingerprint'))
  if earlier then return {fingerprint == args.fingerprint and 'ok' or 'key_reused', earlier} end
end
for _, file in ipairs(args.files) do
  if not args.attached[file] and call('EXISTS', key('file', file)) == 0 then return {'no_file', file} end
end

for file, record in pairs(args.attached) do call('HSET', key('file', file), 'record', record, 'attached', 1) end
for _, file in ipairs(args.files) do call('SADD', key('file-jobs', file), id) end
if once then
  call('HSET', once, 'job', id, 'fingerprint', args.fingerprint)
  call('EXPIRE', once, 24 * 3600)
end
local seq = call('INCR', key('seq'))
call('HSET', key('job', id),
  'owner', args.owner, 'spec', args.spec, 'needs', args.needs, 'inputs', args.inputs,
  'files', cjson.encode(args.files), 'indexes', cjson.encode(args.indexes), 'max_attempts', args.max_attempts,
  'seq', seq, 'order', seq - args.priority * 2 ^ 40, 'created_at', now, 'attempt', 0, 'spent', 0, 'leases', 0)
for _, name in ipairs(args.indexes) do index(id, name, true) end
move(id, 'queued')
return {'ok', id}
