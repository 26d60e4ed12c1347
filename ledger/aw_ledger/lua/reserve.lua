-- Keeps a session from further turns for a lease's time, and stops the user's own. See `Users.reserve`.
-- uses: session

allow_when_full()
local session = load_session()
if is_later_format(session.format) then return LATER_FORMAT end
set('reserved', digits(lease_end()))
expire(keys.session, lifetime(session.keep))
if session.expires == 0 or is_gone(session, session.expires) then
  return answer {last_lease = (session.token or '') .. ' ' .. (redis.call('HGET', keys.session, 'expires') or '')}
end
local stops = run_precedes(session, args.position) and not session.park and session.user == args.user
if stops then redis.call('HSETNX', keys.session, 'cancel', 1) end
return answer {stopping = stops and session.run}
