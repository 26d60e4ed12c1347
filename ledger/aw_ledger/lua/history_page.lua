-- Reads the last turns before a given number. See `Ledger.history_page`.

local trimmed = tonumber(redis.call('HGET', keys.session, 'trimmed')) or 0
local last = math.min(args.before - trimmed - 1, redis.call('LLEN', keys.history))
local first = math.max(1, last - args.count + 1)
return answer {first = trimmed + first, turns = last < 1 and {} or redis.call('LRANGE', keys.history, first - 1, last - 1)}
