local session_key, journal_key, result_key, history_key, records_key = unpack(KEYS)
local token, run_id, asked, park, progress, offset, data, turn,
  dispatch, position, delivery, body, final, effects = unpack(ARGV)

local standing = fence(session_key, token)
if standing == 'released' then return 0 end
if standing == 'lost' then return redis.call('HGET', result_key, 'token') == token and 0 or 'lost' end

local lifetime = park == '' and RESULT_LIFE or SESSION_LIFE
if not write_journal(journal_key, offset, data, lifetime) then return 'gap' end
if body ~= '' then store_result(result_key, lifetime, body, position, delivery, final, effects, token) end
list_records(records_key, lifetime, journal_key, body ~= '' and result_key)

if turn ~= '' and redis.call('RPUSH', history_key, turn) > MAX_HISTORY then
  redis.call('LTRIM', history_key, -MAX_HISTORY, -1)
end
redis.call('PEXPIRE', history_key, SESSION_LIFE)

redis.call('HDEL', session_key, 'q:' .. dispatch, 'run', 'owner', 'asked', 'progress', 'park', 'cancel')
if park ~= '' then
  redis.call('HSET', session_key, 'run', run_id, 'owner', dispatch, 'asked', asked, 'progress', progress, 'park', park)
end
redis.call('HSET', session_key, 'token', token, 'expires', '0')
redis.call('PEXPIRE', session_key, SESSION_LIFE)
return 0
