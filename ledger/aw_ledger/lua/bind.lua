-- Gives a name a value, unless it has another. See `Ledger.bind`.

local first = not args.anew and redis.call('GET', keys.name) or args.value
if first == args.value then redis.call('SET', keys.name, args.value, 'PX', digits(args.milliseconds)) end
return answer {value = first}
