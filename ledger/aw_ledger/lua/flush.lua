local session_key, journal_key, records_key = unpack(KEYS)
local token, dispatch, position, delivery, run_id, progress, offset, data, side, asked = unpack(ARGV)

local standing, news, keys_life = fence(session_key, token)
if standing == 'lost' or standing == 'released' then return 'lost' end
if standing == 'vacant' then  -- A failover has dropped the lease, so a forget or a cancel since then has missed it.
  local cancelled = redis.pcall('HGET', session_key .. ':result:' .. dispatch, 'cancelled')
  if asked < (redis.call('HGET', session_key, 'forgotten') or '') then return 'lost' end
  if type(cancelled) == 'string' and position <= cancelled then return 'lost' end
end
if not write_journal(journal_key, offset, data, side == '1' and RESULT_LIFE or keys_life) then return 'gap' end

local expires = now + LEASE * 1000
if standing == 'vacant' then
  redis.call('HSET', session_key, 'format', FORMAT, 'token', token, 'holder', dispatch, 'position', position,
    'delivery', delivery, 'q:' .. dispatch, packed({position = position, expires = expires, crashes = 0, progress = 0}))
end
if side == '1' then  -- The session's run stays the parked one.
  redis.call('HSET', session_key, 'expires', string.format('%d', expires))
  list_records(records_key, RESULT_LIFE, journal_key)
else
  redis.call('HSET', session_key, 'expires', string.format('%d', expires),
    'run', run_id, 'owner', dispatch, 'asked', asked, 'progress', progress)
  redis.call('HDEL', session_key, 'park')
end
redis.call('PEXPIRE', session_key, keys_life)
return news
