-- No file is removed from storage while a backup holds them. A hold that has lapsed cannot be renewed.
call('ZREMRANGEBYSCORE', key('backups'), '-inf', now)
if call('EXISTS', key('backups')) == 0 then call('UNLINK', key('backups', 'changed')) end
if args.renew and not call('ZSCORE', key('backups'), args.backup) then return false end

call('ZADD', key('backups'), now + args.seconds * 1000, args.backup)
call('SET', key('lineage'), args.backup, 'NX')
return call('GET', key('lineage'))
