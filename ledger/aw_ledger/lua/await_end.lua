local session_key, result_key = unpack(KEYS)
local dispatch, route_key, route = unpack(ARGV)

local requester, keep = unpack(redis.call('HMGET', session_key, 'requester', 'keep'))
if requester ~= dispatch or redis.call('HGET', result_key, 'hold') ~= 'held' or redis.call('HLEN', ROUTES) >= MAX_WAITING then
  return redis.call('HGET', result_key, 'body') or ''
end
redis.call('HSET', ROUTES, route_key, route)
if redis.call('HGET', result_key, 'route') == '' then redis.call('HSET', result_key, 'route', route_key) end
redis.call('PEXPIRE', ROUTES, life(keep))
return ''
