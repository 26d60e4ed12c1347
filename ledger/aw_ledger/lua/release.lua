local session_key = KEYS[1]
local token, dispatch, keep_place = unpack(ARGV)

local standing = fence(session_key, token)
if standing == 'lost' then return 'lost' end
if standing ~= 'held' then return 0 end

allow_when_full()
local session, queue = load(session_key)
if keep_place == '1' and queue[dispatch] then
  queue[dispatch].expires = now + LEASE * 1000
  redis.call('HSET', session_key, 'q:' .. dispatch, packed(queue[dispatch]))
else
  leave_queue(session_key, session, dispatch, true)
end
redis.call('HSET', session_key, 'expires', 0)
return 0
