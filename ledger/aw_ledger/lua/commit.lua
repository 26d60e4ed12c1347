local session_key, journal_key, result_key, history_key, records_key = unpack(KEYS)
-- Of these, `progress`, `offset`, `delivery` and the three flags are numbers.
local token, run_id, asked, park, progress, offset, dispatch, position, delivery, final, effects, plain =
  unpack(cjson.decode(ARGV[1]))
local data, turn, body, side, park_ms, hold, route_key, route, notice_id, notice, outcome = unpack(ARGV, 2)

local standing, news, keys_life = fence(session_key, token)
local forgotten, aside, requester, kept, interrupter, notes =
  unpack(redis.call('HMGET', session_key, 'forgotten', 'aside', 'requester', 'keep', 'interrupter', 'notes'))
local cancel = type(news) == 'string' and news
local taken_over = hold == 'interrupted' and route_key ~= '' and route_key == interrupter
if hold == 'interrupted' then hold = taken_over and 'told' or 'once' end
local erased = forgotten and asked < forgotten
local reply = {erased and 1 or 0, aside and redis.call('EXISTS', session_key .. ':aside') or 0, cancel and 1 or 0,
  taken_over and 1 or 0}
if standing == 'lost' and redis.call('HGET', result_key, 'token') ~= token then return 'lost' end
if standing == 'lost' or standing == 'released' then return reply end

allow_when_full()
if erased then
  local tombstone = redis.call('HGET', session_key, 'tombstone')
  redis.call('UNLINK', journal_key)
  redis.call('HSET', session_key, 'erasing', 0)
  turn, park, final, body = '', '', effects, body ~= '' and tombstone or ''
  outcome, hold = (outcome ~= '' or requester) and tombstone or '', hold == 'held' and 'once' or hold
end
local parks, ends = park ~= '', park == '' and side ~= '1'
if parks or ends then keys_life = string.format('%d', SESSION_LIFE + (parks and park_ms or 0)) end
local lifetime = parks and keys_life or RESULT_LIFE
if not erased and not write_journal(journal_key, offset, data, lifetime) then return 'gap' end
if body ~= '' then
  store_result(result_key, lifetime, body, position, delivery, final, effects, plain, token)
  if hold and hold ~= '' then redis.call('HSET', result_key, 'hold', hold, 'route', route_key) end
end
list_records(records_key, lifetime, journal_key, body ~= '' and result_key)

if turn ~= '' and (tonumber(redis.pcall('RPUSH', history_key, turn)) or 0) > MAX_HISTORY then
  redis.call('LTRIM', history_key, -MAX_HISTORY, -1)
  redis.call('HINCRBY', session_key, 'trimmed', 1)
end
redis.call('PEXPIRE', history_key, keys_life)
if notes then redis.call('PEXPIRE', session_key .. ':notes', keys_life) end

if notice_id and notice_id ~= '' then post(notice_id, notice, outcome) end
if ends and requester then tell(requester, run_id, body ~= '' and body or outcome or '', true) end
if parks and hold == 'held' then
  redis.call('HSET', session_key, 'requester', dispatch)
  redis.call('DEL', ROUTES)
  if route ~= '' then redis.call('HSET', ROUTES, route_key, route) end
end
if parks or (ends and kept) then
  for _, key in ipairs(redis.call('ZRANGE', records_key, 0, -1)) do
    if string.find(key, '}:attachment:', 1, true) or (parks and requester and key == session_key .. ':result:' .. requester) then
      if redis.call('PEXPIRE', key, keys_life) == 1 then list_records(records_key, keys_life, key) end
    end
  end
  redis.call('PEXPIRE', ROUTES, keys_life)
end

if side == '1' then
  redis.call('HDEL', session_key, 'q:' .. dispatch, 'heeded')
else
  close_run(session_key, dispatch)
end
if parks then
  redis.call('HSET', session_key, 'run', run_id, 'owner', dispatch, 'asked', asked, 'progress', progress, 'park', park,
    'keep', string.format('%d', now / 1000 + keys_life))
  if cancel then redis.call('HSET', session_key, 'cancel', cancel) end  -- So that no resume can begin a write
end
redis.call('HSET', session_key, 'token', token, 'expires', '0')
redis.call('PEXPIRE', session_key, keys_life)
return reply
