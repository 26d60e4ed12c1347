-- Reads a session's open run, and where its last forget fell. See `Ledger.status`.
-- uses: session

local session = load_session()
if is_later_format(session.format) then return LATER_FORMAT end
local lasting = redis.call('GET', keys.session .. ':forgotten') or ''
return answer {
  run = describe_run(session), leased = session.leased, scope = session.scope,
  forgotten = lasting > session.forgotten and lasting or session.forgotten,
}
