local session_key, history_key = unpack(KEYS)
local before, count = tonumber(ARGV[1]), tonumber(ARGV[2])

local trimmed = tonumber(redis.call('HGET', session_key, 'trimmed')) or 0
local last = math.min(before - trimmed - 1, redis.call('LLEN', history_key))
local first = math.max(1, last - count + 1)
return {trimmed + first, last < 1 and {} or redis.call('LRANGE', history_key, first - 1, last - 1)}
