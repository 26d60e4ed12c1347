-- The cancel's own result key notes the run that it found, so that a redelivery or a duplicate knows what it did.
local session_key, own_key, records_key = unpack(KEYS)
local position, only, held_dispatch, held_position, why = unpack(ARGV)

local session, queue = load(session_key)
if session.newer then return {'newer'} end
local open = session.run and (session.progress > 0 or queue[session.owner])
local found, first_park, final = unpack(redis.call('HMGET', own_key, 'run', 'park', 'final'))
if final == '1' or (found and not (open and session.run == found)) then return {'ended'} end

local function note(run, park)
  allow_when_full()
  redis.call('HSET', own_key, 'run', run, 'park', park)
  redis.call('PEXPIRE', own_key, RESULT_LIFE)
end

-- Any copy of the dispatch that was sent by now is to end `cancelled`, whenever it comes.
local function mark(dispatch, asked)
  local key = session_key .. ':result:' .. dispatch
  if not failed(redis.pcall('HSET', key, 'cancelled', asked > position and asked or position)) then
    redis.call('HSETNX', key, 'why', why)
    redis.call('PEXPIRE', key, RESULT_LIFE)
    list_records(records_key, RESULT_LIFE, key)
  end
end

local function is_ended(dispatch, asked)
  local stored = redis.pcall('HMGET', session_key .. ':result:' .. dispatch, 'final', 'through', 'cancelled')
  return stored[1] == '1' or asked <= (stored[2] or '') or asked <= (stored[3] or '')
end

-- The first of those that came before the cancel, have yet to begin, and have had no cancel of their own.
local function next_in_line()
  local first, first_position = nil, position
  local function consider(dispatch, asked)
    if asked < first_position and asked >= session.forgotten and not is_ended(dispatch, asked) then
      first, first_position = dispatch, asked
    end
  end
  for dispatch, entry in pairs(queue) do consider(dispatch, entry.position) end
  for _, item in ipairs(session.aside and list_aside('-', 2 * MAX_WAITING) or {}) do
    if item.overflow then consider(item.dispatch, item.position) end
  end
  if held_dispatch ~= '' then consider(held_dispatch, held_position) end
  return first
end

if not found then
  if only ~= '' and not (open and only == session.run) then return {'nothing'} end
  local earlier = open and session.asked < position
  local dispatch = only == '' and (not earlier or (session.cancel and not session.park)) and next_in_line()
  if only == '' and not earlier and not dispatch then return {'nothing'} end
  if dispatch then
    note('none', '')
    mark(dispatch, position)
    return {'ended'}
  end
  first_park = session.park or ''
  note(session.run, first_park)
  if not session.park then
    mark(session.owner, session.asked)
  elseif session.expires > 0 and queue[session.holder or ''] and session.position < position then
    mark(session.holder, session.position)  -- A side turn, which is to end even if its replica has died
  end
end
allow_when_full()
session.cancel = session.cancel or '1' .. why
redis.call('HSET', session_key, 'cancel', session.cancel)
return {'asked', run_of(session), session.leased and 1 or 0, session.heeded == session.token and 1 or 0, first_park}
