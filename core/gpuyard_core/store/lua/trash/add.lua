-- Notes paths in file storage that are to be removed after a time, unless a record names them by then.
-- Preludes: even_if_full
for _, path in ipairs(args.paths) do call('ZADD', key('trash'), now + args.after * 1000, path) end
