local session_key, journal_key = unpack(KEYS)
local token, dispatch, position, delivery, run_id, progress, offset, data = unpack(ARGV)

local standing, cancel = fence(session_key, token)
if standing == 'lost' or standing == 'released' then return 'lost' end
if not write_journal(journal_key, offset, data, SESSION_LIFE) then return 'gap' end

local expires = now + LEASE * 1000
if standing == 'vacant' then
  redis.call('HSET', session_key, 'format', FORMAT, 'token', token, 'holder', dispatch, 'position', position,
    'delivery', delivery, 'q:' .. dispatch, packed({position = position, expires = expires, crashes = 0, progress = 0}))
end
redis.call('HSET', session_key, 'expires', string.format('%d', expires),
  'run', run_id, 'owner', dispatch, 'asked', position, 'progress', progress)
redis.call('HDEL', session_key, 'park')
redis.call('PEXPIRE', session_key, SESSION_LIFE)
return cancel or 0
