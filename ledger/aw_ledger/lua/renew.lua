local session_key = KEYS[1]
local token, lease = unpack(ARGV)

local standing, cancel = fence(session_key, token)
if standing == 'lost' then return 'lost' end
if standing == 'held' then redis.call('HSET', session_key, 'expires', now + lease * 1000) end
return cancel or 0
