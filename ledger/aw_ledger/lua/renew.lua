local session_key = KEYS[1]
local token, heeded = unpack(ARGV)

local standing, news = fence(session_key, token)
if standing == 'lost' then return 'lost' end
if standing == 'held' then
  allow_when_full()
  redis.call('HSET', session_key, 'expires', string.format('%d', now + LEASE * 1000))
  if heeded == '1' then redis.call('HSET', session_key, 'heeded', token) end
end
return news
