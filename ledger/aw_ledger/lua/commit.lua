local session_key, journal_key, result_key, history_key, records_key = unpack(KEYS)
local token, run_id, asked, park, progress, offset, data, turn,
  dispatch, position, delivery, body, final, effects, plain = unpack(ARGV)

local standing, cancel = fence(session_key, token)
local forgotten, aside = unpack(redis.call('HMGET', session_key, 'forgotten', 'aside'))
local erased = forgotten and asked < forgotten
local reply = {erased and 1 or 0, aside and redis.call('EXISTS', session_key .. ':aside') or 0}
if standing == 'lost' and redis.call('HGET', result_key, 'token') ~= token then return 'lost' end
if standing == 'lost' or standing == 'released' then return reply end

allow_when_full()
local lifetime = (park == '' or erased) and RESULT_LIFE or SESSION_LIFE
if erased then
  redis.call('UNLINK', journal_key)
  redis.call('HSET', session_key, 'erasing', 0)
  turn, park, final, body = '', '', effects, body ~= '' and redis.call('HGET', session_key, 'tombstone') or ''
elseif not write_journal(journal_key, offset, data, lifetime) then
  return 'gap'
end
if body ~= '' then store_result(result_key, lifetime, body, position, delivery, final, effects, plain, token) end
list_records(records_key, lifetime, journal_key, body ~= '' and result_key)

if turn ~= '' and (tonumber(redis.pcall('RPUSH', history_key, turn)) or 0) > MAX_HISTORY then
  redis.call('LTRIM', history_key, -MAX_HISTORY, -1)
end
redis.call('PEXPIRE', history_key, SESSION_LIFE)

close_run(session_key, dispatch)
if park ~= '' then
  redis.call('HSET', session_key, 'run', run_id, 'owner', dispatch, 'asked', asked, 'progress', progress, 'park', park)
  if cancel == 1 then redis.call('HSET', session_key, 'cancel', 1) end  -- So that no resume can begin a write
end
redis.call('HSET', session_key, 'token', token, 'expires', '0')
redis.call('PEXPIRE', session_key, SESSION_LIFE)
return reply
