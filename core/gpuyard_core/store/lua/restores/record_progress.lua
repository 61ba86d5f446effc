-- Notes how far a restore has come. A late repeat must not bring back one that has ended.
if call('HGET', key('restoring'), 'backup') == args.backup then call('HSET', key('restoring'), args.field, args.value) end
