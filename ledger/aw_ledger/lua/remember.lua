-- Saves one of a session's notes, under its lease. See `Notebook.remember`.
-- uses: session

local lease, session = check_lease()
if lease == 'lost' or lease == 'released' then return LEASE_LOST end
if args.position < (session.forgotten or '') then return {} end
if not redis.call('HGET', keys.notes, args.key) and redis.call('HLEN', keys.notes) >= MAX_NOTES then
  return answer {full = true}
end
redis.call('HSET', keys.notes, args.key, args.value)
set('notes', 1)
expire(keys.notes, lifetime(session.keep))
expire(keys.session, lifetime(session.keep))
return {}
