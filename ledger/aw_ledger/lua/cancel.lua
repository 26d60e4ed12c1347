-- The cancel's own result key notes the run that it found, so that a redelivery knows what it did.
local session_key, own_key = unpack(KEYS)
local position, only, held_dispatch, held_position = unpack(ARGV)

local session, queue = load(session_key)
if session.newer then return {'newer'} end
local open = session.run and (session.progress > 0 or queue[session.owner])
local found, first_park = unpack(redis.call('HMGET', own_key, 'run', 'park'))
if found and not (open and session.run == found) then return {'ended'} end

local function note(run, park)
  allow_when_full()
  redis.call('HSET', own_key, 'run', run, 'park', park)
  redis.call('PEXPIRE', own_key, RESULT_LIFE)
end

-- Any copy of the dispatch that was sent by now is to end `cancelled`, whenever it comes.
local function mark(dispatch, asked)
  local key = session_key .. ':result:' .. dispatch
  if not failed(redis.pcall('HSET', key, 'cancelled', asked > position and asked or position)) then
    redis.call('PEXPIRE', key, RESULT_LIFE)
  end
end

-- The first of those that came before the cancel and have yet to begin.
local function next_in_line()
  local first, first_position = nil, position
  for dispatch, entry in pairs(queue) do
    if entry.position < first_position then first, first_position = dispatch, entry.position end
  end
  local aside = session.aside and first_aside('', 0)
  if aside and aside.overflow and aside.position < first_position and aside.position >= session.forgotten then
    first, first_position = aside.dispatch, aside.position
  end
  if held_dispatch ~= '' and held_position < first_position then
    local stored = redis.pcall('HMGET', session_key .. ':result:' .. held_dispatch, 'final', 'through')
    if stored[1] ~= '1' and not (stored[2] and held_position <= stored[2]) then first = held_dispatch end
  end
  return first
end

if not found then
  if only ~= '' and not (open and only == session.run) then return {'nothing'} end
  if only == '' and not (open and session.asked < position) then
    local dispatch = next_in_line()
    if not dispatch then return {'nothing'} end
    note('none', '')
    mark(dispatch, position)
    return {'ended'}
  end
  first_park = session.park or ''
  note(session.run, first_park)
  if not session.park then mark(session.owner, session.asked) end
end
allow_when_full()
session.cancel = 1
redis.call('HSET', session_key, 'cancel', 1)
return {'asked', run_of(session), session.leased and 1 or 0, session.heeded == session.token and 1 or 0, first_park}
