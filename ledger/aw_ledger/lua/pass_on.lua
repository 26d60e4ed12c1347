allow_when_full()
local first = tonumber(redis.pcall('GET', KEYS[1])) or now
redis.call('SET', KEYS[1], string.format('%d', first), 'PX', 2 * MAX_PASSED)
return now - first
