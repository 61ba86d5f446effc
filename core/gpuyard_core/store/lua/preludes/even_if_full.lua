-- A Redis at its `maxmemory` lets a script write once it has deleted. So running jobs can go on and end.
call('DEL', key('nothing'))
