local session = load(KEYS[1])
if session.newer then return 'newer' end
local lasting = redis.call('GET', KEYS[1] .. ':forgotten') or ''
local forgotten = lasting > session.forgotten and lasting or session.forgotten
return {run_of(session), session.leased and 1 or 0, forgotten, session.scope or ''}
