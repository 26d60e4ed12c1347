-- Counts a customer's request in the last minute, unless they have had their share. See `Users.admit`.

redis.call('ZREMRANGEBYSCORE', keys.requests, 0, digits(now_ms - RATE_WINDOW_MS))
if redis.call('ZCARD', keys.requests) >= args.most then return answer {refused = true} end
redis.call('ZADD', keys.requests, digits(now_ms), args.id)
expire(keys.requests, RATE_WINDOW_MS)
return {}
