local session_key = KEYS[1]
local token, run_id, patient, calm = unpack(ARGV)

local session = load(session_key)
if session.run ~= run_id or session.progress == 0 then return {} end
allow_when_full()
if session.token ~= token then
  if session.leased then return {} end
  if patient == '1' and session.expires > 0 and not is_gone(session_key, session, session.expires, tonumber(calm)) then
    return {}
  end
end
redis.call('HSET', session_key, 'token', token, 'expires', string.format('%d', now + LEASE * 1000), 'holder', '', 'position', '')
return run_of(session)
