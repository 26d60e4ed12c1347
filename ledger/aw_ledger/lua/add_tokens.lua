-- See `UsageBook.add_tokens`.

redis.call('INCRBY', keys.counter, digits(args.tokens))
expire(keys.counter, args.life_ms)
return {}
