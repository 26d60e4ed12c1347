-- Put ahead of every script, after the constants that redis_ledger.py sets.
-- Times are microseconds by Redis's clock; lifetimes are milliseconds.
--
-- A session is one hash:
--   format
--   token, expires, holder, position, delivery   the last lease; `expires` is 0 once it is released
--   run, owner, asked, progress, park, cancel    the open run, its dispatch and that one's position
--                                                `cancel` is 1, followed by any words on who asked
--   heeded                                       the token of a holder that has seen `cancel`
--   noticed                                      when a lease or queue entry was last found to have lapsed
--   forgotten, tombstone                         what was requested before that position ends with that body
--   erased, erasing                              that forget found something; it is waiting for a holder
--   unlisted                                     `records` was damaged, so it lacks some keys
--   aside, hurry                                 it has requests set aside; the position of a resume among them
--   scope                                        the tenant and env
--   keep                                         a park's keys last until then, in milliseconds
--   requester                                    the dispatch that is owed the open run's end: see `notices.lua`
--   interrupt, interrupter                       turns from before that position are to end; its message's route
--   spared                                       ... but not the holder's, a resume that was only waiting then
--   trimmed                                      how many turns the history has dropped
--   notes                                        it has some, whose life each commit renews
--   q:<dispatch>                                 a queue entry: "position expires crashes progress"

local clock = redis.call('TIME')
local now = clock[1] * 1000000 + clock[2]

local function is_newer(format)
  return (tonumber(format) or 0) > tonumber(FORMAT)
end

-- A full Redis refuses a script's first write if that needs memory, and none after it. For scripts that
-- end work or erase it.
local function allow_when_full()
  redis.call('DEL', KEYS[1] .. ':mark')
end

local function life(keep)
  local left = (tonumber(keep) or 0) - now / 1000
  return left > tonumber(SESSION_LIFE) and string.format('%d', left) or SESSION_LIFE
end

local function failed(reply)
  return type(reply) == 'table' and reply.err
end

local function unpacked(entry)
  local position, expires, crashes, progress = string.match(entry, '(%S+) (%d+) (%d+) (%d+)')
  return position and {
    position = position, expires = tonumber(expires), crashes = tonumber(crashes), progress = tonumber(progress),
  }
end

local function hash_part(key, first)
  local flat, found = redis.pcall('HGETALL', key), {}
  for i = first, #flat, 2 do found[#found + 1] = flat[i] end
  return found
end

local function load(key)
  local session, queue, flat = {}, {}, redis.call('HGETALL', key)
  for i = 1, #flat, 2 do
    if string.sub(flat[i], 1, 2) == 'q:' then
      queue[string.sub(flat[i], 3)] = assert(unpacked(flat[i + 1]), 'a queue entry is damaged')
    else
      session[flat[i]] = flat[i + 1]
    end
  end
  session.expires = tonumber(session.expires) or 0
  session.progress = tonumber(session.progress) or 0
  session.noticed = tonumber(session.noticed) or 0
  session.forgotten = session.forgotten or ''
  session.newer = is_newer(session.format)
  assert(not session.run or (session.owner and session.asked), 'the open run is damaged')
  assert(session.run or session.progress == 0, 'the open run is damaged')
  session.leased = session.expires > now
  session.unfinished = session.progress > 0 and not session.park
  return session, queue
end

local function packed(entry)
  return string.format('%s %d %d %d', entry.position, entry.expires, entry.crashes, entry.progress)
end

local function run_of(session)
  if not session.run then return {} end
  return {session.run, session.owner, session.asked, session.park or '', session.progress, session.cancel or ''}
end

-- Whether someone whose lease or entry ran out at `lapsed` has had a lease's time to renew it since that was
-- noticed. Until then, Redis itself may have been away. `calm` is how long the caller has found it there.
local function is_gone(key, session, lapsed, calm)
  if lapsed > now then return false end
  if session.noticed < lapsed then
    session.noticed = now
    redis.call('HSET', key, 'noticed', string.format('%d', now))
  end
  return now >= session.noticed + LEASE * 1000 and calm >= LEASE
end

-- A run with no journal is nothing once its dispatch has gone. So a holder that stalled on it mustn't go on.
local function leave_queue(key, session, dispatch, releasing)
  redis.call('HDEL', key, 'q:' .. dispatch)
  if session.owner ~= dispatch or session.progress > 0 then return end
  redis.call('HDEL', key, 'run', 'owner', 'asked', 'cancel')
  if session.expires > 0 and session.holder == dispatch and not releasing then redis.call('HSET', key, 'token', '-', 'expires', 0) end
end

local function close_run(key, dispatch)
  redis.call('HDEL', key, 'q:' .. dispatch, 'run', 'owner', 'asked', 'progress', 'park', 'cancel', 'heeded', 'keep')
end

-- A session with no token at all means that Redis has lost its data, not that the lease has moved.
-- It also gives the news, which is `cancel`'s text, or 2 for an interruption, or 0, and how long the keys are to last.
local function fence(key, token)
  local lease = redis.call('HMGET', key, 'token', 'expires', 'cancel', 'position', 'interrupt', 'keep', 'spared')
  if not lease[1] then return 'vacant', 0, SESSION_LIFE end
  if lease[1] ~= token then return 'lost' end
  local news = lease[3] or (lease[4] and lease[4] < (lease[5] or '') and lease[5] ~= lease[7]) and 2 or 0
  return lease[2] == '0' and 'released' or 'held', news, life(lease[6])
end

local function write_journal(key, offset, data, lifetime)
  if tonumber(offset) == 0 and data ~= '' and redis.call('SET', key, data, 'NX', 'PX', lifetime) then return true end
  local length = redis.pcall('STRLEN', key)
  if failed(length) then
    redis.call('DEL', key)
    length = 0
  end
  if length < tonumber(offset) then return false end
  if data ~= '' then redis.call('SETRANGE', key, offset, data) end
  redis.call('PEXPIRE', key, lifetime)
  return true
end

-- `records` lists the session's results, journals and attachments until they expire, so that it can be erased.
local function list_records(records, lifetime, first, second)
  local expires = string.format('%d', now / 1000 + lifetime)
  if failed(redis.pcall('ZREMRANGEBYSCORE', records, '0', clock[1] .. '000')) then
    redis.call('DEL', records)
    redis.call('HSET', KEYS[1], 'unlisted', 1)
  end
  redis.call('ZADD', records, expires, first, expires, second or first)
  local longest = math.max(RESULT_LIFE, SESSION_LIFE, lifetime)
  if redis.call('PTTL', records) < longest then redis.call('PEXPIRE', records, string.format('%d', longest)) end
end

-- A result that isn't final is for the messages up to `through`, and for those that were waiting at `at`.
-- After a cancel, which leaves its position here as `cancelled`, that is all copies sent before the cancel.
-- One that is `plain` tells of no effect and no park, so it may be sent before Redis's replicas have it.
local function store_result(key, lifetime, body, position, delivery, final, effects, plain, token)
  local cancelled = redis.pcall('HGET', key, 'cancelled')
  local through = type(cancelled) == 'string' and cancelled > position and cancelled or position
  redis.call('DEL', key)
  redis.call('HSET', key, 'format', FORMAT, 'body', body, 'position', position, 'through', through, 'delivery', delivery,
    'final', final, 'effects', effects, 'plain', plain, 'token', token, 'at', string.format('%d', now))
  redis.call('PEXPIRE', key, lifetime)
  if tostring(final) == '1' then  -- See `letter.lua`.
    redis.call('SET', (string.gsub(key, '}:result:', '}:letter:')), position, 'XX', 'KEEPTTL')
  end
end
