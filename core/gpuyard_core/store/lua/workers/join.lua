-- Records an instance of a worker, with the hashes of its token and of its Redis password.
-- Preludes: even_if_full
call('HSET', key('joined'), args.instance, cjson.encode({token = args.token, password = args.password, at = now}))
