local session_key, history_key, records_key = unpack(KEYS)
local position, tombstone = unpack(ARGV)

local session = load(session_key)
if session.run and session.asked < position and (session.leased or session.progress > 0) then return -1 end

-- The listed keys carry this session's hash tag, so they are on this node of a cluster. The session's
-- hash stays: it has no user's text, and its token fences a stalled holder.
local erased = redis.call('UNLINK', history_key)
for _, key in ipairs(redis.call('ZRANGE', records_key, 0, -1)) do
  if string.find(key, '}:journal:', 1, true) then
    if key ~= session_key .. ':journal:' .. (session.run or '') then erased = erased + redis.call('UNLINK', key) end
  else
    local stored_position, effects = unpack(redis.call('HMGET', key, 'position', 'effects'))
    if stored_position and stored_position < position then
      redis.call('HSET', key, 'body', tombstone, 'final', effects, 'through', position)
    end
  end
end
return erased
