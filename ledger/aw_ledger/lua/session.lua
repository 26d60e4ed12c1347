-- Put ahead of every script, after the constants that redis_ledger.py sets.
-- Times are microseconds by Redis's clock; lifetimes are milliseconds.
--
-- A session is one hash:
--   format
--   token, expires, holder, position, delivery   the last lease; `expires` is 0 once it is released
--   run, owner, asked, progress, park, cancel    the open run, its dispatch and that one's position
--   q:<dispatch>                                 a queue entry: "position expires crashes progress"

local clock = redis.call('TIME')
local now = clock[1] * 1000000 + clock[2]

local function load(key)
  local session, queue, flat = {}, {}, redis.call('HGETALL', key)
  for i = 1, #flat, 2 do
    if string.sub(flat[i], 1, 2) == 'q:' then
      local position, expires, crashes, progress = string.match(flat[i + 1], '(%S+) (%d+) (%d+) (%d+)')
      queue[string.sub(flat[i], 3)] = {
        position = position, expires = tonumber(expires), crashes = tonumber(crashes), progress = tonumber(progress),
      }
    else
      session[flat[i]] = flat[i + 1]
    end
  end
  session.expires = tonumber(session.expires) or 0
  session.progress = tonumber(session.progress) or 0
  session.leased = session.expires > now
  session.unfinished = session.progress > 0 and not session.park
  return session, queue
end

local function packed(entry)
  return string.format('%s %d %d %d', entry.position, entry.expires, entry.crashes, entry.progress)
end

local function run_of(session)
  if not session.run then return {} end
  return {session.run, session.owner, session.asked, session.park or '', session.progress, session.cancel and 1 or 0}
end

-- A run with no journal is nothing once its dispatch has gone.
local function leave_queue(key, session, dispatch)
  redis.call('HDEL', key, 'q:' .. dispatch)
  if session.owner == dispatch and session.progress == 0 then redis.call('HDEL', key, 'run', 'owner', 'asked', 'cancel') end
end

-- A session with no token at all means that Redis has lost its data, not that the lease has moved.
local function fence(key, token)
  local lease = redis.call('HMGET', key, 'token', 'expires', 'cancel')
  if not lease[1] then return 'vacant' end
  if lease[1] ~= token then return 'lost' end
  return lease[2] == '0' and 'released' or 'held', lease[3] and 1 or 0
end

local function write_journal(key, offset, data, lifetime)
  if offset == '0' and data ~= '' and redis.call('SET', key, data, 'NX', 'PX', lifetime) then return true end
  if redis.call('STRLEN', key) < tonumber(offset) then return false end
  if data ~= '' then redis.call('SETRANGE', key, offset, data) end
  redis.call('PEXPIRE', key, lifetime)
  return true
end

-- `records` lists the session's results and journals until they expire, so that it can be erased.
local function list_records(records, lifetime, first, second)
  local expires = string.format('%d', now / 1000 + lifetime)
  redis.call('ZADD', records, expires, first, expires, second or first)
  redis.call('ZREMRANGEBYSCORE', records, '0', clock[1] .. '000')
  redis.call('PEXPIRE', records, tonumber(RESULT_LIFE) > tonumber(SESSION_LIFE) and RESULT_LIFE or SESSION_LIFE)
end

-- A result that isn't final is for the messages up to `through`, and for those that were waiting at `at`.
local function store_result(key, lifetime, body, position, delivery, final, effects, token)
  redis.call('HSET', key, 'format', FORMAT, 'body', body, 'position', position, 'through', position,
    'delivery', delivery, 'final', final, 'effects', effects, 'token', token, 'at', string.format('%d', now))
  redis.call('PEXPIRE', key, lifetime)
end
