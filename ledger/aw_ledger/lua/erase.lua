-- The other keys carry this session's hash tag, so they are on this node of a cluster. The session's hash
-- stays: it has no user's text, and it fences a stalled holder.
local session_key, history_key, records_key = unpack(KEYS)
local token, position, tombstone, expected, notice, scanned = unpack(ARGV, 1, 6)

allow_when_full()
local readable, session, queue = pcall(load, session_key)
if is_newer(redis.pcall('HGET', session_key, 'format')) then return 'newer' end

-- After damage, the caller finds the session's keys by a scan, and they are the rest of the arguments.
local records = redis.pcall('ZRANGE', records_key, 0, -1)
local damaged = not readable or failed(records) or session.unlisted
if damaged and scanned == '0' then return 'scan' end
if damaged then
  if failed(records) then records = {} end
  for i = 7, #ARGV do records[#records + 1] = ARGV[i] end
  for _, field in ipairs(hash_part(session_key, 1)) do
    if string.sub(field, 1, 2) == 'q:' and not unpacked(redis.call('HGET', session_key, field)) then
      redis.call('HDEL', session_key, field)
    end
  end
  readable, session, queue = pcall(load, session_key)
end
if not readable then
  redis.call('DEL', session_key)
  redis.call('HSET', session_key, 'token', token, 'expires', '0')
  session, queue = load(session_key)
end
if session.forgotten > position then position = session.forgotten end
local earlier = session.run and session.asked < position
local closes = earlier and not session.leased and session.progress > 0 and session.run .. ' ' .. session.progress
if closes and expected ~= '' and expected ~= closes then return 'changed' end
local repeated = session.forgotten == position
local erased = (repeated and session.erased == '1') or damaged

local function erase(key)
  if redis.call('UNLINK', key) > 0 then erased = true end
end

local at_work = earlier and session.leased
if at_work then
  erased = true
  redis.call('HSETNX', session_key, 'cancel', 1)
elseif earlier then
  erased = true
  erase(session_key .. ':journal:' .. session.run)
  if session.unfinished then  -- It may have had an effect.
    local result_key = session_key .. ':result:' .. session.owner
    store_result(result_key, RESULT_LIFE, tombstone, session.asked, 0, '1', '1', '0', token)
    list_records(records_key, RESULT_LIFE, result_key)
  end
  if closes and notice ~= '' then post(closes, notice, tombstone) end
  if session.requester then tell(session.requester, session.run, tombstone, true) end
  close_run(session_key, session.owner)
  session.keep = nil
  redis.call('HSET', session_key, 'token', token, 'expires', '0')
end

for dispatch, entry in pairs(queue) do
  if entry.position < position and not (session.leased and dispatch == session.holder) then
    erased = true
    redis.call('HDEL', session_key, 'q:' .. dispatch)
  end
end

-- Once it has been through with nobody at work, what is stored came after it.
if not (repeated and session.erasing == '0') then
  erase(history_key)
  erase(session_key .. ':notes')
  erase(session_key .. ':facts')
  redis.call('HDEL', session_key, 'trimmed', 'notes')
  for _, field in ipairs(hash_part(OUTBOX, 1)) do
    if string.sub(field, 1, 2) == 'b:' then redis.call('HSET', OUTBOX, field, tombstone) end
  end
  for _, key in ipairs(records) do
    if string.find(key, '}:journal:', 1, true) then
      if key ~= session_key .. ':journal:' .. (session.run or '') then erase(key) end
    else
      local stored = redis.pcall('HMGET', key, 'position', 'effects')
      if failed(stored) then
        erase(key)
      elseif stored[1] and stored[1] < position and string.find(key, '}:attachment:', 1, true) then
        erase(key)
      elseif stored[1] and stored[1] < position then
        redis.call('HSET', key, 'body', tombstone, 'final', stored[2] or '1', 'through', position)
      elseif not stored[1] then
        redis.call('HDEL', key, 'why')
      end
    end
  end
  if damaged then
    for _, key in ipairs(records) do list_records(records_key, SESSION_LIFE, key) end
    redis.call('HDEL', session_key, 'unlisted')
  end
end

redis.call('HSET', session_key, 'forgotten', position, 'tombstone', tombstone, 'erased', erased and 1 or 0,
  'erasing', at_work and 1 or 0)
redis.call('PEXPIRE', session_key, life(session.keep))
local lasting = session_key .. ':forgotten'  -- For dead letters, which may outlast the session
if position > (redis.call('GET', lasting) or '') then redis.call('SET', lasting, position, 'PX', RETRY_SECONDS * 1000) end
return at_work and 'at work' or erased and 1 or 0
