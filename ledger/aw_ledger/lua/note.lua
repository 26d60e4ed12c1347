local session_key, notes_key = unpack(KEYS)
local token, position, key, value = unpack(ARGV)

local standing, _, keys_life = fence(session_key, token)
if standing == 'lost' or standing == 'released' then return 'lost' end
if position < (redis.call('HGET', session_key, 'forgotten') or '') then return 1 end
if not redis.call('HGET', notes_key, key) and redis.call('HLEN', notes_key) >= MAX_NOTES then return 0 end
redis.call('HSET', notes_key, key, value)
redis.call('PEXPIRE', notes_key, keys_life)
redis.call('HSET', session_key, 'notes', 1)
redis.call('PEXPIRE', session_key, keys_life)
return 1
