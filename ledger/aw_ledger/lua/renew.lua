local session_key = KEYS[1]
local token = unpack(ARGV)

local standing, cancel = fence(session_key, token)
if standing == 'lost' then return 'lost' end
if standing == 'held' then redis.call('HSET', session_key, 'expires', now + LEASE * 1000) end
return cancel or 0
