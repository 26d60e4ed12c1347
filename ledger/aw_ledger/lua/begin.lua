local session_key, result_key, history_key = unpack(KEYS)
local recalled, dispatch, position, delivery, token, run_id, since, turns, ack_wait, behind, calm,
  scope, route_key, role, mode, reference, delay, latest_ms, kind = unpack(cjson.decode(ARGV[1]))

local was_aside = (recalled or delivery > 1) and find_aside(position)
if recalled and not was_aside then return {'stale'} end
if was_aside then since = was_aside.since end

-- It is in hand, whatever comes of it. This is done last, since a full Redis is to refuse the first write.
local function reply(answer)
  if was_aside then
    redis.call('ZREM', ASIDE, was_aside.member)
    if redis.call('EXISTS', ASIDE) == 0 then redis.call('HDEL', session_key, 'aside') end
  end
  return answer
end

local body, stored_position, stored_delivery, final, through, stored_at, plain, cancelled, format, hold, queued, route =
  unpack(redis.call('HMGET', result_key, 'body', 'position', 'delivery', 'final', 'through', 'at', 'plain', 'cancelled', 'format', 'hold', 'queued', 'route'))
if is_newer(format) then return {'newer'} end
if body and (final == '1' or position <= through or (since > 0 and since <= tonumber(stored_at))) then
  if position == stored_position and delivery < tonumber(stored_delivery) then return {'stale'} end
  if final ~= '1' and position > through then  -- Should its message be delivered again, it is to get the same.
    allow_when_full()
    redis.call('HSET', result_key, 'through', position)
  end
  return reply({'stored', body, stored_position, plain == '1' and 1 or 0, hold or '', stored_at or '0', route or ''})
end

local session, queue = load(session_key)
if session.newer then return {'newer'} end
local mine = queue[dispatch]
if session.aside and not was_aside then was_aside = find_aside(position) end

-- A long history is left for a call of its own, and only its size is given.
local function claim()
  local history, size = redis.pcall('LRANGE', history_key, '-' .. turns, '-1'), 0
  for _, turn in ipairs(history) do size = size + #turn end
  return reply({'claim', run_of(session), mine.crashes, (failed(history) or size > MAX_INLINE) and size or history,
    position < (session.interrupt or '') and session.interrupt ~= session.spared and 1 or 0})
end

if session.token == token and session.leased and mine then return claim() end
if session.position == position and session.token ~= token then
  if delivery < tonumber(session.delivery) then return {'stale'} end
  if session.leased then return reply({'held', session.expires - now}) end
end
local resuming = session.unfinished and session.owner == dispatch
if position < session.forgotten and not resuming then
  if mine and mine.position < session.forgotten and not (session.leased and session.holder == dispatch) then
    leave_queue(session_key, session, dispatch)
  end
  return reply({'forgotten'})
end

-- A lease that has lapsed may have a live holder, which couldn't reach Redis. That is in no doubt if its own
-- message has come again while Redis was there, since its heartbeats to NATS have stopped too.
local taken = session.leased
if not taken and session.expires > 0 and session.token ~= token then
  if session.position == position then
    taken = calm < LEASE
  else
    taken = not is_gone(session_key, session, session.expires, calm)
  end
end
if mode == 'own_run_only' and (taken or not resuming) then
  return reply(resuming and session.position == position and {'held', 0} or {'nothing'})
end

local joined, overflow = not mine and not was_aside and not resuming and not queued, false
if not mine then
  local waiting = 0
  for other in pairs(queue) do
    if not (session.leased and other == session.holder) then waiting = waiting + 1 end
  end
  overflow = waiting >= MAX_WAITING and not resuming
  if overflow and joined and mode ~= 'aside' and not (session.aside and first_aside('', 0)) then return {'full'} end
  mine = {position = position, crashes = 0, progress = 0}
end
if position < mine.position or mine.position < session.forgotten then mine.position = position end
mine.expires = math.max(now + LEASE * 1000, mine.position ~= position and mine.expires or 0)
if since == 0 then since = now end

if session.requester and route_key ~= '' then redis.pcall('HDEL', session_key .. ':routes', route_key) end
local interrupted = ''
if role == 'interrupts' and mine.position == position and not resuming and next(queue) and position > (session.interrupt or '') then
  session.interrupt, interrupted = position, session.leased and session.run or ''
  redis.call('HSET', session_key, 'interrupt', position, 'interrupter', route_key)
end

local ahead, behind_aside = 0, false
if not resuming then
  local grace, latest, orphans = ack_wait * 1000 + LEASE * 1000, 0, {}
  for other, entry in pairs(queue) do
    if other ~= dispatch and (entry.position < mine.position or (session.unfinished and other == session.owner)) then
      ahead = ahead + 1
      local lapsed = math.max(entry.expires, other == session.holder and session.expires or 0)
      if lapsed + ack_wait * 1000 <= now then latest = math.max(latest, lapsed) end
      if now - behind * 1000 >= lapsed + grace and calm * 1000 >= grace then orphans[#orphans + 1] = other end
    end
  end
  if latest > 0 and is_gone(session_key, session, latest, calm) then
    for _, other in ipairs(orphans) do redis.call('HDEL', session_key, 'q:' .. other) end
    ahead = ahead - #orphans
  end
  local first = session.aside and first_aside(position, ms - behind - ack_wait - 2 * LEASE)
  behind_aside = first and first.position <= mine.position
  if behind_aside then ahead = math.max(ahead, 1) end
end

local ready = ahead == 0 and not taken
local recovers = resuming or (session.holder == dispatch and session.position == position)
-- One that has been cancelled runs nothing, so it waits for no slot and no limit.
if ready and cancelled and position <= cancelled and session.progress == 0 and mine.crashes == 0 then mode = 'take' end
if mode == 'aside' then
  -- With no queue entry, this is how its duplicates are known. Nor may a cancel be forgotten while it waits.
  if overflow and not queued then redis.call('HSET', result_key, 'queued', position) end
  if (overflow or cancelled) and redis.call('PTTL', result_key) < HINT_LIFE then redis.call('PEXPIRE', result_key, HINT_LIFE) end
  queue[dispatch] = not overflow and mine or nil
  local item = {
    member = was_aside and was_aside.member, position = position, dispatch = dispatch, latest = ms + latest_ms,
    since = since, kind = recovers and kind == 'turn' and 'exempt' or kind, overflow = overflow, reference = reference,
  }
  -- Whoever holds the one ahead of it may be of the first release, or dead, and then won't list it.
  delay = (ready or behind_aside) and delay or math.min(delay, ack_wait)
  local answer = set_aside(item, delay, not ready and BLOCKED or nil, session, queue)
  redis.call('PEXPIRE', session_key, life(session.keep))
  return answer
end
if not ready or mode == 'queue' then
  if not (overflow and behind_aside) then redis.call('HSET', session_key, 'q:' .. dispatch, packed(mine)) end
  redis.call('PEXPIRE', session_key, life(session.keep))
  return reply({'wait', ready and 1 or 0, ahead, since, joined and 1 or 0, behind_aside and 1 or 0, recovers and 1 or 0, interrupted})
end

if session.progress ~= mine.progress then mine.crashes = 0 end
if session.expires > 0 and session.holder == dispatch and session.token ~= token then mine.crashes = mine.crashes + 1 end
mine.progress = session.progress
if session.interrupt and not resuming then
  session.spared = role == 'resumes' and session.interrupt or ''
  redis.call('HSET', session_key, 'spared', session.spared)
end
if session.progress == 0 then
  if cancelled and position <= cancelled then
    session.cancel = '1' .. (redis.call('HGET', result_key, 'why') or '')
    redis.call('HSET', session_key, 'cancel', session.cancel)
  elseif session.cancel and session.owner ~= dispatch then
    session.cancel = nil
    redis.call('HDEL', session_key, 'cancel')
  end
  session.run, session.owner, session.asked = run_id, dispatch, position
end
redis.call('HSET', session_key, 'format', FORMAT, 'q:' .. dispatch, packed(mine),
  'token', token, 'expires', string.format('%d', mine.expires), 'holder', dispatch, 'position', position, 'delivery', delivery,
  'scope', scope, 'run', session.run, 'owner', session.owner, 'asked', session.asked)
redis.call('PEXPIRE', session_key, life(session.keep))
return claim()
