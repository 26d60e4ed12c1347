local session = load(KEYS[1])
if session.newer then return 'newer' end
return {run_of(session), session.leased and 1 or 0, session.forgotten, session.scope or ''}
