-- Adds runs to a list, and drops the oldest. `entries` alternates scores and labels. See `RunLists.add`.
-- The first write needs no memory, so a full Redis allows the rest.

if failed(redis.pcall('ZREMRANGEBYSCORE', keys.list, 0, args.oldest)) then redis.call('DEL', keys.list) end
redis.call('ZADD', keys.list, unpack(args.entries))
if args.most then redis.call('ZREMRANGEBYRANK', keys.list, 0, -args.most - 1) end
expire(keys.list, args.milliseconds)
return {}
