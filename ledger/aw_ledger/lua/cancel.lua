-- The cancel's own result key notes the run that it found, so that a redelivery knows what it did.
local session_key, own_key = unpack(KEYS)
local position, only = unpack(ARGV)

local session, queue = load(session_key)
if session.newer then return {'newer'} end
local open = session.run and (session.progress > 0 or queue[session.owner])
local found, first_park = unpack(redis.call('HMGET', own_key, 'run', 'park'))
if found and not (open and session.run == found) then return {'ended'} end
if not found and (not open or session.asked >= position or (only ~= '' and only ~= session.run)) then return {'nothing'} end

allow_when_full()
if not found then
  first_park = session.park or ''
  redis.call('HSET', own_key, 'run', session.run, 'park', first_park)
  redis.call('PEXPIRE', own_key, RESULT_LIFE)
end
session.cancel = 1
redis.call('HSET', session_key, 'cancel', 1)
return {'asked', run_of(session), session.leased and 1 or 0, session.heeded == session.token and 1 or 0, first_park}
