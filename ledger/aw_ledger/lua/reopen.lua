-- Lets later copies of a dispatch run again. See `Letters.reopen`.

if redis.call('HGET', keys.result, 'position') == args.position then redis.call('HSET', keys.result, 'final', '0') end
return {}
