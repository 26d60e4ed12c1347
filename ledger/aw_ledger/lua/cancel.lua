local session_key = KEYS[1]
local token, position, only = unpack(ARGV)

local session, queue = load(session_key)
if not session.run or session.asked >= position or (only ~= '' and only ~= session.run) then return {'nothing'} end
if session.progress == 0 and not queue[session.owner] then return {'nothing'} end

session.cancel = 1
redis.call('HSET', session_key, 'cancel', 1)
if session.progress == 0 or (session.leased and session.token ~= token) then return {'asked', run_of(session)} end
redis.call('HSET', session_key, 'token', token, 'expires', now + LEASE * 1000, 'holder', '', 'position', '')
return {'claim', run_of(session)}
