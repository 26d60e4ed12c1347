local value, life = unpack(ARGV)

local first = redis.call('GET', KEYS[1]) or value
if first == value then redis.call('SET', KEYS[1], value, 'PX', life) end
return first
