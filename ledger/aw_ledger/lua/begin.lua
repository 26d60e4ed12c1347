local session_key, result_key, history_key = unpack(KEYS)
local dispatch, position, delivery, token, run_id, since, mode, turns, grace, behind = unpack(ARGV)
delivery, since = tonumber(delivery), tonumber(since)

local body, stored_position, stored_delivery, final, through, stored_at =
  unpack(redis.call('HMGET', result_key, 'body', 'position', 'delivery', 'final', 'through', 'at'))
if body and (final == '1' or position <= through or (since > 0 and since <= tonumber(stored_at))) then
  if position == stored_position and delivery < tonumber(stored_delivery) then return {'stale'} end
  return {'stored', body, stored_position}
end

local session, queue = load(session_key)
local mine = queue[dispatch]

local function claim()
  return {'claim', run_of(session), mine.crashes, redis.call('LRANGE', history_key, '-' .. turns, '-1')}
end

if session.token == token and session.leased and mine then return claim() end
if session.position == position and session.token ~= token then
  if delivery < tonumber(session.delivery) then return {'stale'} end
  if session.leased then return {'held', session.expires - now} end
end
local resuming = session.unfinished and session.owner == dispatch
if mode == 'own_run_only' and (session.leased or not resuming) then return {'nothing'} end

if not mine then
  local waiting = 0
  for other in pairs(queue) do
    if not (session.leased and other == session.holder) then waiting = waiting + 1 end
  end
  if waiting >= MAX_WAITING and not resuming then return {'full'} end
  mine = {position = position, crashes = 0, progress = 0}
end
if position < mine.position then mine.position = position end
mine.expires = now + LEASE * 1000
if since == 0 then since = now end

local ahead = 0
if not resuming then
  for other, entry in pairs(queue) do
    if other ~= dispatch and (entry.position < mine.position or (session.unfinished and other == session.owner)) then
      local last_seen = math.max(entry.expires, since, other == session.holder and session.expires or 0)
      if now - behind * 1000 >= last_seen + grace * 1000 then
        redis.call('HDEL', session_key, 'q:' .. other)
      else
        ahead = ahead + 1
      end
    end
  end
end

local ready = ahead == 0 and not session.leased
if not ready or mode == 'queue' then
  redis.call('HSET', session_key, 'q:' .. dispatch, packed(mine))
  redis.call('PEXPIRE', session_key, SESSION_LIFE)
  return {'wait', ready and 1 or 0, ahead, since}
end

if session.progress ~= mine.progress then mine.crashes = 0 end
if session.expires > 0 and session.holder == dispatch and session.token ~= token then mine.crashes = mine.crashes + 1 end
mine.progress = session.progress
if session.progress == 0 then
  if session.cancel and session.owner ~= dispatch then
    session.cancel = nil
    redis.call('HDEL', session_key, 'cancel')
  end
  session.run, session.owner, session.asked = run_id, dispatch, position
end
redis.call('HSET', session_key, 'format', FORMAT, 'q:' .. dispatch, packed(mine),
  'token', token, 'expires', string.format('%d', mine.expires), 'holder', dispatch, 'position', position, 'delivery', ARGV[3],
  'run', session.run, 'owner', session.owner, 'asked', session.asked)
redis.call('PEXPIRE', session_key, SESSION_LIFE)
return claim()
