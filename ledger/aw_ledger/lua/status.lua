-- Reads a session's open run, and where its last forget fell. See `Ledger.status`.
-- uses: session unrecorded

local session = load_session()
if is_later_format(session.format) then return LATER_FORMAT end
return answer {
  run = describe_run(session), leased = session.leased, scope = session.scope,
  forgotten = last_forget(session),
}
