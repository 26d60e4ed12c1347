-- Takes the lease of a run that nobody is running, so as to close it. See `Ledger.seize`.
-- uses: session

local session = load_session()
if session.run ~= args.run_id or session.progress == 0 then return {} end
allow_when_full()
if session.token ~= args.token and session.expires > 0 then
  if session.leased or (args.patient and not is_gone(session, session.expires)) then return {} end
end
set('token', args.token, 'expires', digits(lease_end()), 'holder', '', 'position', '')
return answer {run = describe_run(session)}
