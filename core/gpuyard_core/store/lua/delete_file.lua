-- Forgets a file, or returns a job that still needs it.
for _, id in ipairs(call('SMEMBERS', key('file-jobs', args.file))) do
  if not has_ended(id) then return id end
end
call('DEL', key('file', args.file), key('file-jobs', args.file))
