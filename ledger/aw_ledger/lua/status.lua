local session = load(KEYS[1])
return {run_of(session), session.leased and 1 or 0}
